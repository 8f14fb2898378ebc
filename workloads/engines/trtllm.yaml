# TensorRT-LLM: prompts join the decoding requests, and are admitted only when their whole output fits.
library: trtllm
step_tokens: 8192
sequences: 2048
block_tokens: 32
reserve_output: true
schedule_ahead: true
collective_share: 0.165
step_time: 0
sequence_time: 0
kernel_gap: 2.3 us
launch_time: 130 us
request_time: 10 ms
token_time: 4 us
prefill_factor: 1.38
unpack_factor: 1.57
sources:
  step_tokens: &defaults "assumed: the server's default on an H100"
  sequences: *defaults
  block_tokens: *defaults
  reserve_output: *defaults
  schedule_ahead: *defaults
  collective_share: "measured: on an H200, beside a copy on 20 of 132 multiprocessors, as DeepEP takes; see docs/kernels/interference.md"
  step_time: &fit "fitted: to H100 and H200 runs published with NVIDIA's aiconfigurator; see docs/validation-serving.md"
  sequence_time: *fit
  kernel_gap: *fit
  launch_time: *fit
  request_time: *fit
  token_time: *fit
  prefill_factor: *fit
  unpack_factor: *fit
