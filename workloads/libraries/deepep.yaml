# DeepEP for expert dispatch and combine, and NCCL for the rest.
extends: nccl
protocols:
  # A message for each token and expert, then a count.
  low-latency-dispatch:
    operations: [dispatch]
    algorithms: [low-latency]
    max_tokens: 256
    signal: flag
    setup: 13.3 us
    network_sync: 4.73 us
    network_efficiency: 0.926
    copy_rate: 285 GB/s
  low-latency-combine:
    operations: [combine]
    algorithms: [low-latency]
    max_tokens: 256
    signal: flag
    setup: 9.82 us
    network_sync: 11.4 us
    network_efficiency: 0.92
    copy_rate: 238 GB/s
  # A token crosses the network once for each domain. The notify kernel that comes first is left out.
  normal-dispatch:
    operations: [dispatch]
    algorithms: [normal]
    min_tokens: 257
    chunk: 128 KiB
    signal: fence
    setup: 29 us
    network_efficiency: 0.782
    copy_rate: 329 GB/s
  normal-combine:
    operations: [combine]
    algorithms: [normal]
    min_tokens: 257
    chunk: 128 KiB
    signal: fence
    setup: 48.2 us
    network_efficiency: 0.605
    copy_rate: 338 GB/s
sources:
  protocols: "fitted: to DeepEP on H100 and H800 (docs/validation.md)"
  protocols.low-latency-dispatch.max_tokens: &limit "assumed: decode batches, up to the largest measured across nodes"
  protocols.low-latency-combine.max_tokens: *limit
  protocols.normal-dispatch.min_tokens: *limit
  protocols.normal-combine.min_tokens: *limit
  protocols.normal-dispatch.chunk: &chunk "assumed: 10 to 20 tokens"
  protocols.normal-combine.chunk: *chunk
ranges:
  protocols.low-latency-dispatch.max_tokens: [128, 512]
  protocols.low-latency-combine.max_tokens: [128, 512]
  protocols.normal-dispatch.min_tokens: [129, 513]
  protocols.normal-combine.min_tokens: [129, 513]
  protocols.normal-dispatch.chunk: [64 KiB, 256 KiB]
  protocols.normal-combine.chunk: [64 KiB, 256 KiB]
