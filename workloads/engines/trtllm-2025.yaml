# TensorRT-LLM up to 1.1, which hid less of the host's work and fused less into its collectives.
extends: trtllm
last_version: "1.1"
last_month: "2025-12"
sequence_time: 20 us
collective_gap: 6 us
sources:
  last_version: &last "assumed: its last release of 2025"
  last_month: *last
  sequence_time: &fit "fitted: to published runs of those releases; see docs/validation-serving.md"
  collective_gap: *fit
