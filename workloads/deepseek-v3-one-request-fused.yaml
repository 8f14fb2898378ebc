# The step of deepseek-v3-one-request, with a kernel for each op.
# fabricsim capture deepseek-v3 --tp 8 --ep 8 --batch 1 --precision fp8 --skew 0.8 --kernels fused
extends: deepseek-v3-one-request
trace: traces/deepseek-v3-one-request-fused.trace.json
