# A serving framework's own kernels inside a CUDA graph, with DeepEP and NCCL where they do not reach.
extends: deepep
protocols:
  one-shot:
    operations: [all_reduce]
    algorithms: [one-shot]
    reach: host
    max_size: 16 MiB
    setup: 1.96 us
    peer: 156 ns
    reduce_rate: 1.27 TB/s
  two-shot:
    operations: [all_reduce]
    algorithms: [two-shot]
    reach: host
    max_size: 16 MiB
    signal: fence
    setup: 6.97 us
    efficiency: 1.0
    reduce_rate: 732 GB/s
  # Stores into the peers' memory, once for each token and rank.
  one-sided-dispatch:
    operations: [dispatch]
    algorithms: [one-sided]
    reach: domain
    signal: fence
    setup: 8.01 us
    peer: 502 ns
    efficiency: 0.91
    copy_rate: 608 GB/s
  one-sided-combine:
    operations: [combine]
    algorithms: [one-sided]
    reach: domain
    signal: fence
    setup: 9.78 us
    peer: 953 ns
    efficiency: 0.925
  # Through a queue at each end. The prepare kernel that comes first is left out.
  two-sided-dispatch:
    operations: [dispatch]
    algorithms: [two-sided]
    only_when_asked: true
    setup: 6.37 us
    peer: 214 ns
    efficiency: 0.726
    copy_rate: 443 GB/s
  two-sided-combine:
    operations: [combine]
    algorithms: [two-sided]
    only_when_asked: true
    setup: 7.43 us
    peer: 255 ns
    efficiency: 0.75
    copy_rate: 415 GB/s
sources:
  protocols: "fitted: to vLLM's, SGLang's and TensorRT-LLM's all-reduce together, and to TensorRT-LLM's expert kernels on GB200"
  protocols.one-shot.max_size: &limit "assumed: the frameworks hand over to NCCL between 8 and 64 MiB"
  protocols.two-shot.max_size: *limit
