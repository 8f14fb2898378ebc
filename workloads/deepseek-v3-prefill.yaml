# Replay of a DeepSeek-V3 prefill step: experts over 32 GPUs, four prompts of 4096 tokens on each.
# fabricsim capture deepseek-v3 --phase prefill --ep 32 --batch 4 --precision fp8 --skew 0.8 --redundant-experts auto
kind: replay
trace: traces/deepseek-v3-prefill.trace.json
skew: 0.8
redundant_experts: auto
sources:
  skew: "fitted: to DeepSeek-R1's load without balancing in TensorRT-LLM's report; see docs/experts.md"
  redundant_experts: "published: DeepSeek's overview of its inference system, nine slots on each of 32 GPUs"
