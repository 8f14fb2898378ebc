# DeepSeek-V3 chat on 256 GPUs: two expert slots on each, data-parallel attention, 16 users a GPU.
kind: serving
model: deepseek-v3
precision: fp8
engine:
  extends: trtllm
  step_tokens: 256    # every rank waits for one that prefills, so the chunks are small enough for graphs
parallel: {tp: 1, ep: 256}
requests:
  count: 8192
  concurrency: 4096
  prompt_tokens: {mean: 512, cv: 0.5, max: 2048}
  output_tokens: {min: 256, max: 768}
skew: 0.8
redundant_experts: auto
targets: {ttft: 5 s, tpot: 100 ms}
sources:
  engine.step_tokens: "assumed: a balance of TTFT and TPOT"
  requests: "assumed: short chat turns"
  skew: "fitted: to DeepSeek-R1's load without balancing in TensorRT-LLM's report; see docs/experts.md"
  redundant_experts: "assumed: the fewest with which every GPU has as many slots; one expert a GPU cannot be balanced"
  targets: "assumed: faster than people read"
