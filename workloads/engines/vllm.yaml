# vLLM: prompts are chunked into steps with the decoding requests, which are preempted when the cache is full.
library: vllm
step_tokens: 8192
sequences: 1024
block_tokens: 16
schedule_ahead: true
collective_share: 0.165
micro_batch_decode_tokens: 32
micro_batch_prefill_tokens: 512
step_time: 0
sequence_time: 34 us
kernel_gap: 2 us
launch_time: 38 us
request_time: 10 ms
token_time: 4 us
prefill_factor: 1.23
unpack_factor: 1.18
sources:
  step_tokens: &defaults "assumed: the server's default on an H100"
  sequences: *defaults
  block_tokens: *defaults
  schedule_ahead: *defaults
  collective_share: "measured: on an H200, beside a copy on 20 of 132 multiprocessors, as DeepEP takes; see docs/kernels/interference.md"
  micro_batch_decode_tokens: &split "published: vLLM 0.35's thresholds for dual-batch overlap"
  micro_batch_prefill_tokens: *split
  step_time: &fit "fitted: to H100 and H200 runs published with NVIDIA's aiconfigurator; see docs/validation-serving.md"
  sequence_time: *fit
  kernel_gap: *fit
  launch_time: *fit
  request_time: *fit
  token_time: *fit
  prefill_factor: *fit
  unpack_factor: *fit
