# SGLang up to 0.5.6, which hid less of the host's work and fused less into its collectives.
extends: sglang-0.5
last_version: "0.5.6"
last_month: "2025-12"
sequence_time: 27 us
collective_gap: 8.2 us
collective_gap_on: {b200: 0, gb200: 0, gb300: 0}
sources:
  last_version: &last "assumed: its last release of 2025"
  last_month: *last
  sequence_time: &fit "fitted: to published runs of those releases; see docs/validation-serving.md"
  collective_gap: *fit
  collective_gap_on: "assumed: FlashInfer's fused all-reduce came to Blackwell first, as in vLLM's pull request 20691"
