# TensorRT-LLM 1.3: prompts join the decoding requests, and are admitted only when their whole output fits.
library: trtllm
operators: trtllm
step_tokens: 8192
sequences: 2048
block_tokens: 32
reserve_output: true
schedule_ahead: true
graph_sizes: [1, 2, 4, 8, 16]
pad_ranks: true
all_gather_gpus: 8
fused_norm: [1 GiB, 1 GiB, 1 GiB]
side_stream_tokens: 1024
collective_share: 0.165
step_time: 9.1 us
sequence_time: 0
rank_sync_time: 190 us
kernel_gap: 0.44 us
launch_time: 53 us
request_time: 34 ms
token_time: 1.2 us
prefill_factor: 1.11
sources:
  step_tokens: &defaults "assumed: the server's default on an H100"
  sequences: *defaults
  block_tokens: *defaults
  reserve_output: *defaults
  schedule_ahead: *defaults
  graph_sizes: "assumed: with padding turned on, as in tuned deployments; by default only 1 to 32, 64 and 128 have graphs"
  pad_ranks: &recalled "assumed: recalled from its source"
  all_gather_gpus: *recalled
  fused_norm: *recalled
  side_stream_tokens: *recalled
  collective_share: "measured: on an H200, beside a copy on 20 of 132 multiprocessors, as DeepEP takes; see docs/kernels/interference.md"
  step_time: &fit "fitted: to published Hopper and Blackwell runs; see docs/validation-serving.md"
  sequence_time: *fit
  rank_sync_time: *fit
  kernel_gap: *fit
  launch_time: *fit
  request_time: *fit
  token_time: *fit
  prefill_factor: *fit
