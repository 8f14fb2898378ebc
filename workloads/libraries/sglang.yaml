# SGLang's own all-reduce, with DeepEP and NCCL.
extends: custom
protocols:
  one-shot: {max_ranks: 8, setup: 1.26 us, peer: 128 ns, reduce_rate: 1.65 TB/s}
  two-shot: {max_ranks: 8, setup: 3.95 us, efficiency: 0.863, reduce_rate: 1.49 TB/s}
  one-sided-dispatch: {only_when_asked: true}
  one-sided-combine: {only_when_asked: true}
sources:
  protocols: "fitted: to SGLang 0.5.14 on H100 and GB300 (docs/validation.md)"
  protocols.one-shot.max_ranks: &ranks "assumed: as vLLM's kernel, from which it comes"
  protocols.two-shot.max_ranks: *ranks
ranges:
  protocols.one-shot.max_ranks: [8, 16]
  protocols.two-shot.max_ranks: [8, 16]
