# The step of llama-70b-decode, with a kernel for each PyTorch call.
# fabricsim capture llama-3.1-70b --tp 8 --batch 64 --precision fp8 --kernels unfused
extends: llama-70b-decode
trace: traces/llama-70b-decode-unfused.trace.json
