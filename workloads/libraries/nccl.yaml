# NCCL 2.29, as nccl-tests launches it.
# Values hold for Hopper; `generations` scales them for other GPUs. docs/collectives.md explains the keys.
launch: 1 us
protocols:
  # A flag in every 8 bytes.
  ll:
    operations: &collectives [all_reduce, all_gather, reduce_scatter, broadcast, reduce]
    algorithms: [ring]
    setup: 4.62 us
    sync: 404 ns
    efficiency: 0.5
    reduce_rate: 201 GB/s
  # A flag in every 128 bytes.
  ll128:
    operations: *collectives
    algorithms: [ring]
    setup: 12.9 us
    sync: 335 ns
    network_sync: 2.73 us
    efficiency: 0.722
    network_efficiency: 0.793
    reduce_rate: 1.9 TB/s
  # Plain data, then a fence and a flag.
  simple:
    operations: *collectives
    algorithms: [ring]
    signal: fence
    setup: 23.6 us
    sync: 259 ns
    network_sync: 1.23 us
    efficiency: 1.0
    network_efficiency: 0.858
    reduce_rate: 923 GB/s
  tree-ll:
    operations: [all_reduce]
    algorithms: [tree]
    reach: across
    setup: 4.46 us
    sync: 422 ns
    network_sync: 5.25 us
    efficiency: 0.2
    network_efficiency: 0.0835
  tree:
    operations: [all_reduce]
    algorithms: [tree]
    reach: across
    setup: 4.87 us
    sync: 431 ns
    network_sync: 22.7 us
    network_efficiency: 0.642
    reduce_rate: 63 GB/s
    buffer: 61.4 MB
  # NVLink SHARP.
  nvls:
    operations: [all_reduce]
    algorithms: [in-switch]
    reach: domain
    min_ranks: 5
    signal: fence
    handshake: true
    setup: 36.7 us
    efficiency: 0.78
    reduce_rate: 256 GB/s
    buffer: 33 MB
  nvls-tree:
    operations: [all_reduce]
    algorithms: [in-switch]
    reach: across
    signal: flag
    setup: 34.8 us
    network_sync: 32.3 us
    efficiency: 0.797
    network_efficiency: 0.87
    reduce_rate: 302 GB/s
    buffer: 27.6 MB
  # Send and receive, which all-to-all is made of.
  p2p-ll:
    operations: [all_to_all, send_recv]
    algorithms: [direct]
    setup: 5.7 us
    peer: 176 ns
    network_sync: 10 us
    efficiency: 0.5
    reduce_rate: 18.3 GB/s
  p2p:
    operations: [all_to_all, send_recv]
    algorithms: [direct]
    signal: fence
    setup: 9.11 us
    peer: 174 ns
    network_sync: 14 us
    efficiency: 0.948
    network_efficiency: 0.9
    copy_rate: 576 GB/s
    reduce_rate: 972 GB/s
    buffer: 36.8 MB
generations:
  ampere:
    accelerators: [a100-sxm]
    factors:
      all: {setup: 1.74, sync: 1.34, rates: 0.601, efficiency: 0.919}
  blackwell:
    accelerators: [b200, gb200, gb300]
    factors:
      all: {setup: 1.44, sync: 2.45, rates: 1.26}
      nvls: {efficiency: 0.8}
      nvls-tree: {efficiency: 0.8}
      p2p: {efficiency: 0.894}
sources:
  launch: "assumed: a kernel's launch; only its sum with a protocol's setup is measured"
  protocols: &fit "fitted: to public nccl-tests runs on A100, H100, H200, B200 and GB200 (docs/validation.md)"
  generations: *fit
  protocols.ll.efficiency: &half "published: half of NCCL's LL protocol is flags"
  protocols.p2p-ll.efficiency: *half
  protocols.p2p-ll.network_sync: &proxy "assumed: near the 14 us a network step of NCCL's own cost model"
  protocols.p2p.network_sync: *proxy
  generations.blackwell.factors.nvls-tree: "assumed: as nvls"
  protocols.nvls-tree.network_efficiency: "assumed: so that rings take over at the largest sizes, as in NCCL"
