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
skew: 0.1
targets: {ttft: 2 s, tpot: 50 ms}
sources:
  engine.graph_tokens: "assumed: a tuned deployment; the framework's default leaves short prefills waiting for the host"
  requests: "assumed: questions about a few pages of text"
  skew: "assumed: what is left after experts have been balanced"
  targets: "assumed: faster than people read"
