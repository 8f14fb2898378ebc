# The step of llama-70b-one-request, with a kernel for each PyTorch call.
# fabricsim capture llama-3.1-70b --tp 8 --batch 1 --precision fp8 --kernels unfused
extends: llama-70b-one-request
trace: traces/llama-70b-one-request-unfused.trace.json
