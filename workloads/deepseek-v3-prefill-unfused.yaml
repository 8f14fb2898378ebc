# The step of deepseek-v3-prefill, with a kernel for each PyTorch call.
# fabricsim capture deepseek-v3 --phase prefill --ep 32 --batch 4 --precision fp8 --skew 0.8 --redundant-experts auto --kernels unfused
extends: deepseek-v3-prefill
trace: traces/deepseek-v3-prefill-unfused.trace.json
