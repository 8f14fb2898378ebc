# SGLang 1.0.1: waiting prompts are prefilled first, while decoding pauses.
library: sglang
operators: sglang
step_tokens: 8192
step_tokens_on: {b200: 16384, gb200: 16384, gb300: 16384, mi300x: 16384, mi355x: 16384}
sequences: 1024
block_tokens: 1
mixed_steps: false
cache_transfer: chunk
schedule_ahead: true
graph_sizes: [1, 2, 4, 8, 12, 16, 24, 32, 40, 48, 56, 64, 72, 80, 88, 96, 104, 112, 120, 128, 136, 144, 152, 160, 168,
  176, 184, 192, 200, 208, 216, 224, 232, 240, 248, 256, 272]
graph_tokens: 8192
graph_tokens_on: {b200: 16384, gb200: 16384, gb300: 16384, mi300x: 16384, mi355x: 16384}
pad_ranks: true
all_gather_gpus: 8
side_stream_tokens: 1024
collective_share: 0.165
step_time: 16 us
sequence_time: 2.7 us
rank_sync_time: 300 us
kernel_gap: 0.14 us
launch_time: 90 us
request_time: 33 ms
token_time: 1.2 us
prefill_factor: 1.01
sources:
  step_tokens: &source "published: SGLang 1.0.1's source"
  step_tokens_on: *source
  block_tokens: *source
  graph_tokens: *source
  graph_tokens_on: *source
  sequences: &defaults "assumed: the server's default on an H100"
  mixed_steps: *defaults
  cache_transfer: "published: SGLang 1.0.1 sends each chunk's cache while the next is prefilled"
  schedule_ahead: *defaults
  graph_sizes: *source
  pad_ranks: &recalled "assumed: recalled from its source"
  side_stream_tokens: *recalled
  all_gather_gpus: "assumed: its default exchange within a server; wider deployments ask for DeepEP"
  collective_share: "measured: on an H200, beside a copy on 20 of 132 multiprocessors, as DeepEP takes; see docs/kernels/interference.md"
  step_time: &fit "fitted: to published Hopper and Blackwell runs; see docs/validation-serving.md"
  sequence_time: *fit
  rank_sync_time: *fit
  kernel_gap: *fit
  launch_time: *fit
  request_time: *fit
  token_time: *fit
  prefill_factor: *fit
