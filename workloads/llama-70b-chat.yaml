# Llama-3.1 70B chat on 8 GPUs, with 64 users. Set parallel.replicas to fill a larger system.
kind: serving
model: llama-3.1-70b
precision: fp8
engine: {extends: trtllm, graph_tokens: 8192}   # prompts run from graphs too
parallel: {tp: 8, replicas: 1}
requests:
  count: 512
  concurrency: 64
  prompt_tokens: {mean: 1024, cv: 0.5, max: 4096}
  output_tokens: {min: 256, max: 768}
targets: {ttft: 2 s, tpot: 30 ms}
sources:
  engine.graph_tokens: "assumed: a tuned deployment; the framework's default leaves short prefills waiting for the host"
  requests: "assumed: chat turns with some history"
  targets: "assumed: an interactive service"
