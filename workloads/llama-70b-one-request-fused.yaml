# The step of llama-70b-one-request, with a kernel for each op.
# fabricsim capture llama-3.1-70b --tp 8 --batch 1 --precision fp8 --kernels fused
extends: llama-70b-one-request
trace: traces/llama-70b-one-request-fused.trace.json
