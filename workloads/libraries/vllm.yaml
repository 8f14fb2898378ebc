# vLLM's own all-reduce, with DeepEP and NCCL.
extends: custom
protocols:
  # A barrier, loads from every peer, and a barrier.
  one-shot:
    direction: pull
    in_flight_per_peer: 288 KiB
    max_ranks: 8
    handshake: true
    setup: 1.67 us
    peer: 65.4 ns
    reduce_rate: 1.03 TB/s
  # A barrier and loads, twice.
  two-shot:
    direction: pull
    in_flight_per_peer: 288 KiB
    max_ranks: 8
    setup: 6.39 us
    reduce_rate: 1.53 TB/s
  # Loads that the switch sums and stores that it copies, on symmetric memory, between two barriers.
  multimem:
    operations: [all_reduce]
    algorithms: [in-switch]
    reach: domain
    only_when_asked: true
    direction: pull
    handshake: true
    setup: &setup 11.4 us
    efficiency: &efficiency 0.778
    gpu_share: 0.06
  # The same as vLLM calls it, with a copy into symmetric memory and one out.
  symmetric:
    operations: [all_reduce]
    algorithms: [in-switch]
    reach: host
    min_ranks: 5
    max_ranks: 8
    max_size: 64 MiB
    direction: pull
    handshake: true
    setup: *setup
    efficiency: *efficiency
    reduce_rate: 750 GB/s
  one-sided-dispatch: {only_when_asked: true}
  one-sided-combine: {only_when_asked: true}
generations:
  blackwell:
    factors:
      one-shot: {setup: 1.17, rates: 0.421}
sources:
  protocols: &fit "fitted: to vLLM 0.24 on H100 and B200 (docs/validation.md)"
  protocols.multimem: "fitted: to TokenWeave's multimem all-reduce on 8 H100s, from 1 to 512 MiB"
  protocols.multimem.gpu_share: "measured: on an H200, beside a copy on the 8 multiprocessors that saturate this kernel"
  generations: *fit
  protocols.one-shot.in_flight_per_peer: &kernel "published: csrc/custom_all_reduce.cuh; 36 blocks of 512 threads load 16 B each"
  protocols.two-shot.in_flight_per_peer: *kernel
  protocols.one-shot.max_ranks: *kernel
  protocols.two-shot.max_ranks: *kernel
  protocols.symmetric: "published: vLLM's all_reduce_utils.py, for Hopper"
  protocols.symmetric.setup: &multimem "fitted: that of multimem"
  protocols.symmetric.efficiency: *multimem
  protocols.symmetric.reduce_rate: "assumed: two copies, each reading and writing at 90% of an H100's memory rate"
ranges:
  protocols.symmetric.reduce_rate: [600 GB/s, 830 GB/s]
