# Replay of a DeepSeek-V3 prefill step: experts over 32 GPUs, four prompts of 4096 tokens on each.
# fabricsim capture deepseek-v3 --phase prefill --ep 32 --batch 4 --precision fp8 --cache bf16
kind: replay
trace: traces/deepseek-v3-prefill.trace.json
skew: 0.1
sources:
  skew: "assumed: experts that a load balancer keeps nearly even"
