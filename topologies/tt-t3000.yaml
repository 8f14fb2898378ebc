# 8 Tenstorrent Wormholes in a 2 x 4 mesh of Ethernet links. A small core beside each link forwards and resends.
gpus: 8
accelerator: {name: wormhole, memory: 12 GB, memory_bandwidth: 288 GB/s, bf16: 66 TFLOP/s, fp8: 233 TFLOP/s}
caveat: only one hop of Tenstorrent's fabric has been checked against measurements, and none of its collectives
fabric:
  layout:
    kind: graph
    planes: 2
    edges: [[gpu0, gpu1], [gpu1, gpu2], [gpu2, gpu3], [gpu4, gpu5], [gpu5, gpu6], [gpu6, gpu7],
            [gpu0, gpu4], [gpu1, gpu5], [gpu2, gpu6], [gpu3, gpu7]]
  link: {rate: 100 Gb/s, latency: 575 ns}
  switch: {latency: 75 ns, forwarding: store-and-forward}   # the core that forwards
  endpoint: {latency: 140 ns, access: dma, stripe: 8 KiB, packet_time: 75 ns, receive_time: 48 ns, staging_rate: 32 GB/s}
  # A packet is one write, which the link cuts into frames of 1500 B. The last is half full on average.
  framing: {overhead: 25 B, max_payload: 8 KiB, min_wire: 64 B, flit: 1550 B, flit_payload: 1500 B}
  link_retry: true
  flow_control: credit
  transport: none
  routing: ecmp
sources:
  gpus: &guide "published: tenstorrent/tt-metal, BasicEthernetGuide.md"
  accelerator: "assumed: recalled from Tenstorrent's figures for the n300"
  fabric.layout: *guide
  fabric.layout.planes: "assumed: two links between neighbours"
  fabric.link.rate: *guide
  fabric.link.latency: "measured: 530 to 620 ns (the same guide)"
  fabric.switch.latency: "measured: what is left of 650 ns a hop round a ring (the same guide)"
  fabric.endpoint.latency: "fitted: to the round trips of 16 B between cores, in tt-metal's baselines"
  fabric.endpoint.stripe: "assumed: a write keeps to one link"
  fabric.endpoint.packet_time: "fitted: to the rate of 16 B writes into a worker core, in tt-metal's tests"
  fabric.endpoint.receive_time: "fitted: to the same with both ways busy"
  fabric.endpoint.staging_rate: "assumed: a write is first copied whole to the link's core, at 32 B a cycle"
  fabric.framing: "published: tenstorrent/tt-isa-documentation, EthernetTxRx.md"
ranges:
  accelerator.memory: [12 GB, 12 GiB]
  accelerator.memory_bandwidth: [250 GB/s, 336 GB/s]
  accelerator.bf16: [60 TFLOP/s, 74 TFLOP/s]
  accelerator.fp8: [120 TFLOP/s, 262 TFLOP/s]
  fabric.endpoint.stripe: [4 KiB, 16 KiB]
  fabric.endpoint.staging_rate: [16 GB/s, 64 GB/s]
