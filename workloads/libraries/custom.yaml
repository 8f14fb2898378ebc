# A serving framework's own kernels inside a CUDA graph, with DeepEP and NCCL where they do not reach.
extends: deepep
protocols:
  one-shot:
    operations: [all_reduce]
    algorithms: [one-shot]
    reach: host
    max_size: 16 MiB
    setup: 1.75 us
    peer: 165 ns
    reduce_rate: 1.24 TB/s
  two-shot:
    operations: [all_reduce]
    algorithms: [two-shot]
    reach: host
    max_size: 16 MiB
    signal: fence
    setup: 5.72 us
    reduce_rate: 689 GB/s
  # Stores into the peers' memory, once for each token and rank.
  one-sided-dispatch:
    operations: [dispatch]
    algorithms: [one-sided]
    reach: domain
    max_ranks: 128
    signal: fence
    setup: 7.42 us
    peer: 515 ns
    efficiency: 0.91
    copy_rate: 600 GB/s
  # Flags among all ranks, then loads from the ranks that hold a token's experts.
  one-sided-combine:
    operations: [combine]
    algorithms: [one-sided]
    reach: domain
    max_ranks: 128
    direction: pull
    setup: 9.23 us
    peer: 979 ns
    efficiency: 0.925
  # Through a queue at each end. The prepare kernel that comes first is left out.
  two-sided-dispatch:
    operations: [dispatch]
    algorithms: [two-sided]
    only_when_asked: true
    setup: 6.27 us
    peer: 220 ns
    efficiency: 0.726
    copy_rate: 437 GB/s
  two-sided-combine:
    operations: [combine]
    algorithms: [two-sided]
    only_when_asked: true
    setup: 7.37 us
    peer: 261 ns
    efficiency: 0.75
    copy_rate: 410 GB/s
sources:
  protocols: "fitted: to vLLM's, SGLang's and TensorRT-LLM's all-reduce together, and to TensorRT-LLM's expert kernels on GB200"
  protocols.one-shot.max_size: &limit "assumed: the frameworks hand over to NCCL between 8 and 64 MiB"
  protocols.two-shot.max_size: *limit
  protocols.one-sided-dispatch.max_ranks: &ranks "published: TensorRT-LLM's moeAlltoAllKernels.h; 64 in earlier versions"
  protocols.one-sided-combine.max_ranks: *ranks
ranges:
  protocols.one-shot.max_size: &sizes [8 MiB, 64 MiB]
  protocols.two-shot.max_size: *sizes
