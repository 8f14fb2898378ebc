# SGLang: waiting prompts are prefilled first, while decoding pauses.
library: sglang
step_tokens: 8192
sequences: 1024
mixed_steps: false
cache_transfer: chunk
schedule_ahead: true
collective_share: 0.165
step_time: 770 us
sequence_time: 28 us
kernel_gap: 0
launch_time: 150 us
request_time: 10 ms
token_time: 4 us
prefill_factor: 1.15
unpack_factor: 1.18
sources:
  step_tokens: &defaults "assumed: the server's default on an H100"
  sequences: *defaults
  mixed_steps: *defaults
  cache_transfer: "published: SGLang 1.0.1 sends each chunk's cache while the next is prefilled"
  schedule_ahead: *defaults
  collective_share: "measured: on an H200, beside a copy on 20 of 132 multiprocessors, as DeepEP takes; see docs/kernels/interference.md"
  step_time: &fit "fitted: to H100 and H200 runs published with NVIDIA's aiconfigurator; see docs/validation-serving.md"
  sequence_time: *fit
  kernel_gap: *fit
  launch_time: *fit
  request_time: *fit
  token_time: *fit
  prefill_factor: *fit
  unpack_factor: "assumed: as under vLLM, since no SGLang run has FP4 experts on Hopper"
