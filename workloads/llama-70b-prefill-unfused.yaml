# The step of llama-70b-prefill, with a kernel for each PyTorch call.
# fabricsim capture llama-3.1-70b --phase prefill --tp 8 --batch 2 --precision fp8 --kernels unfused
extends: llama-70b-prefill
trace: traces/llama-70b-prefill-unfused.trace.json
