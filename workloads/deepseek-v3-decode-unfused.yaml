# The step of deepseek-v3-decode, with a kernel for each PyTorch call.
# fabricsim capture deepseek-v3 --ep 256 --batch 128 --precision fp8 --skew 0.8 --redundant-experts auto --kernels unfused
extends: deepseek-v3-decode
trace: traces/deepseek-v3-decode-unfused.trace.json
