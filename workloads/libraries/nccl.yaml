# NCCL 2.29, as nccl-tests launches it.
# Values hold for Hopper; `generations` scales them for other GPUs. docs/collectives.md explains the keys.
launch: 1 us
protocols:
  # A flag in every 8 bytes.
  ll:
    operations: &collectives [all_reduce, all_gather, reduce_scatter, broadcast, reduce]
    algorithms: [ring]
    setup: 4.69 us
    sync: 397 ns
    efficiency: 0.5
    reduce_rate: 198 GB/s
  # A flag in every 128 bytes.
  ll128:
    operations: *collectives
    algorithms: [ring]
    setup: 13.2 us
    sync: 273 ns
    network_sync: 3.17 us
    efficiency: 0.715
    network_efficiency: 0.793
    reduce_rate: 1.96 TB/s
  # Plain data, then a fence and a flag.
  simple:
    operations: *collectives
    algorithms: [ring]
    signal: fence
    setup: 21.5 us
    sync: 137 ns
    network_sync: 1.06 us
    efficiency: 1.0
    network_efficiency: 0.856
    reduce_rate: 896 GB/s
  tree-ll:
    operations: [all_reduce]
    algorithms: [tree]
    reach: across
    setup: 4.48 us
    sync: 426 ns
    network_sync: 5.28 us
    efficiency: 0.164
    network_efficiency: 0.103
  tree:
    operations: [all_reduce]
    algorithms: [tree]
    reach: across
    setup: 3.73 us
    sync: 333 ns
    network_sync: 24.3 us
    network_efficiency: 0.64
    reduce_rate: 63.7 GB/s
    buffer: 63.9 MB
  # NVLink SHARP.
  nvls:
    operations: [all_reduce]
    algorithms: [in-switch]
    reach: domain
    min_ranks: 5
    direction: pull
    handshake: true
    setup: 36.7 us
    efficiency: 0.779
    reduce_rate: 232 GB/s
    buffer: 29.1 MB
  nvls-tree:
    operations: [all_reduce]
    algorithms: [in-switch]
    reach: across
    signal: flag
    setup: 34.9 us
    network_sync: 32.3 us
    efficiency: 0.797
    network_efficiency: 0.87
    reduce_rate: 300 GB/s
    buffer: 27.8 MB
  # Send and receive, which all-to-all is made of.
  p2p-ll:
    operations: [all_to_all, send_recv]
    algorithms: [direct]
    setup: 5.63 us
    peer: 180 ns
    network_sync: 10 us
    efficiency: 0.5
    reduce_rate: 18 GB/s
  p2p:
    operations: [all_to_all, send_recv]
    algorithms: [direct]
    signal: fence
    setup: 8.75 us
    peer: 186 ns
    network_sync: 14 us
    efficiency: 0.947
    network_efficiency: 0.9
    copy_rate: 572 GB/s
    reduce_rate: 959 GB/s
    buffer: 36.6 MB
generations:
  ampere:
    accelerators: [a100-sxm]
    factors:
      all: {setup: 1.75, sync: 1.33, rates: 0.605, efficiency: 0.917}
  blackwell:
    accelerators: [b200, gb200, gb300]
    factors:
      all: {setup: 1.4, sync: 1.55, rates: 1.28}
      nvls: {efficiency: 0.806}
      nvls-tree: {efficiency: 0.8}
      p2p: {efficiency: 0.898}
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
ranges:
  launch: [0.5 us, 2 us]
  protocols.p2p-ll.network_sync: [3 us, 20 us]
  protocols.p2p.network_sync: [5 us, 25 us]
  protocols.nvls-tree.network_efficiency: [0.7, 0.95]
  generations.blackwell.factors.nvls-tree.efficiency: [0.7, 1.0]
