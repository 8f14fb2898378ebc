# Replay of a DeepSeek-V3 decode step: experts over 256 GPUs, 128 requests of 4096 tokens on each.
# fabricsim capture deepseek-v3 --ep 256 --batch 128 --precision fp8 --skew 0.8 --redundant-experts auto
kind: replay
trace: traces/deepseek-v3-decode.trace.json
skew: 0.8
redundant_experts: auto
sources:
  skew: "fitted: to DeepSeek-R1's load without balancing in TensorRT-LLM's report; see docs/experts.md"
  redundant_experts: "assumed: two slots a GPU"
