# TensorRT-LLM's own all-reduce, which reaches across a whole domain, and its one-sided expert kernels.
extends: custom
protocols:
  one-shot: {reach: domain, setup: 1.36 us, peer: 74.2 ns, reduce_rate: 1.59 TB/s}
  two-shot: {reach: domain, setup: 14.6 us, efficiency: 0.695, reduce_rate: 3.15 TB/s}
generations:
  blackwell:
    factors:
      one-shot: {setup: 1.39}
sources:
  protocols: &fit "fitted: to TensorRT-LLM 1.3 on H100, B200 and GB200 (docs/validation.md)"
  protocols.one-shot.reach: &reach "assumed: no run across trays is public"
  protocols.two-shot.reach: *reach
  generations: *fit
