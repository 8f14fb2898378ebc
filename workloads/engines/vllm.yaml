# vLLM 0.35: prompts are chunked into steps with the decoding requests, which are preempted when the cache is full.
library: vllm
operators: vllm
step_tokens: 8192
step_tokens_on: {b200: 16384, gb200: 16384, gb300: 16384, mi300x: 16384, mi355x: 16384}
sequences: 1024
block_tokens: 64
memory_share: 0.92
schedule_ahead: true
graph_sizes: [1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 72, 80, 88, 96, 104, 112, 120, 128, 136, 144, 152, 160, 168, 176,
  184, 192, 200, 208, 216, 224, 232, 240, 248, 256, 272]
graph_tokens_on: {b200: 8192, gb200: 8192, gb300: 8192}
pad_ranks: true
all_gather_gpus: 8
fused_norm: [64 MiB, 2 MiB, 512 KiB]
side_stream_tokens: 256
collective_share: 0.165
micro_batch_decode_tokens: 32
micro_batch_prefill_tokens: 512
step_time: 230 us
sequence_time: 0.26 us
rank_sync_time: 250 us
kernel_gap: 0.69 us
launch_time: 56 us
request_time: 30 ms
token_time: 0.91 us
prefill_factor: 1.12
sources:
  step_tokens: &source "published: vLLM 0.35's source"
  step_tokens_on: *source
  sequences: *source
  block_tokens: *source
  memory_share: *source
  schedule_ahead: "published: vLLM's default from 0.14"
  graph_sizes: *source
  graph_tokens_on: *source
  pad_ranks: *source
  fused_norm: "published: vLLM 0.35's limits on Hopper"
  all_gather_gpus: "assumed: its default exchange within a server; wider deployments ask for DeepEP"
  side_stream_tokens: "assumed: recalled from its source"
  collective_share: "measured: on an H200, beside a copy on 20 of 132 multiprocessors, as DeepEP takes; see docs/kernels/interference.md"
  micro_batch_decode_tokens: &split "published: vLLM 0.35's thresholds for dual-batch overlap"
  micro_batch_prefill_tokens: *split
  step_time: &fit "fitted: to published Hopper and Blackwell runs; see docs/validation-serving.md"
  sequence_time: *fit
  rank_sync_time: *fit
  kernel_gap: *fit
  launch_time: *fit
  request_time: *fit
  token_time: *fit
  prefill_factor: *fit
