# Replay of a DeepSeek-V3 decode step for one request of 4096 tokens on 8 GPUs, with the megakernel.
# fabricsim capture deepseek-v3 --tp 8 --ep 8 --batch 1 --precision fp8 --skew 0.8
kind: replay
trace: traces/deepseek-v3-one-request.trace.json
