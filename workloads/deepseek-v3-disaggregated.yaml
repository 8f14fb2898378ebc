# DeepSeek-V3 on separate prefill and decode pools, with the KV cache sent over the fabric.
kind: serving
model: deepseek-v3
precision: fp8
engine: {extends: sglang, step_tokens: 4096, graph_tokens: 4096}
prefill: {ep: 32, replicas: 4, micro_batches: 2}
parallel: {ep: 128}
requests:
  count: 2048
  rate: 150/s
  prompt_tokens: {mean: 2048, cv: 0.5, max: 8192}
  output_tokens: {min: 128, max: 384}
skew: 0.8
redundant_experts: auto
targets: {ttft: 2 s, tpot: 50 ms}
sources:
  engine.graph_tokens: "assumed: a tuned deployment; the framework's default leaves short prefills waiting for the host"
  requests: "assumed: questions about a few pages of text"
  skew: "fitted: to DeepSeek-R1's load without balancing in TensorRT-LLM's report; see docs/experts.md"
  redundant_experts: "assumed: the fewest with which every GPU of a pool has as many slots"
  targets: "assumed: faster than people read"
