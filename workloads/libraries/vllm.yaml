# vLLM's own all-reduce, with DeepEP and NCCL.
extends: custom
protocols:
  one-shot: {handshake: true, signal: fence, setup: 1.69 us, peer: 49.1 ns, reduce_rate: 927 GB/s}
  two-shot: {handshake: true, setup: 8.43 us, efficiency: 1.0, reduce_rate: 2.11 TB/s}
  # Loads that the switch sums and stores that it copies, on symmetric memory, between two barriers.
  multimem:
    operations: [all_reduce]
    algorithms: [in-switch]
    reach: domain
    only_when_asked: true
    signal: fence
    handshake: true
    setup: 11.4 us
    efficiency: 0.778
    gpu_share: 0.06
  one-sided-dispatch: {only_when_asked: true}
  one-sided-combine: {only_when_asked: true}
generations:
  blackwell:
    factors:
      one-shot: {setup: 1.69, rates: 0.211}
sources:
  protocols: &fit "fitted: to vLLM 0.24 on H100 and B200 (docs/validation.md)"
  protocols.multimem: "fitted: to TokenWeave's multimem all-reduce on 8 H100s, from 1 to 512 MiB"
  protocols.multimem.gpu_share: "measured: on an H200, beside a copy on the 8 multiprocessors that saturate this kernel"
  generations: *fit
