# 48 Microsoft Maia 200s: trays of 4 wired to each other, and four switched planes. More `gpus` add spines.
gpus: 48
domain: 4
accelerator: {name: maia-200, memory: 216 GB, memory_bandwidth: 7 TB/s, bf16: 1268 TFLOP/s, fp8: 5072 TFLOP/s, fp4: 10145 TFLOP/s}
caveat: Maia 200's figures are second-hand, from notes on arXiv 2608.24664, and its frames and library costs are assumed
libraries:
  nccl: &own posted-writes
  nccl-symmetric: *own
  custom: *own
  deepep: *own
  vllm: *own
  sglang: *own
  trtllm: *own
fabric:
  layout: {kind: full-mesh, planes: 7}
  link: {rate: 381 Gb/s, latency: 65 ns}   # 20 ports of 400 Gb/s, evened out over three peers
  endpoint: &endpoint {latency: 1.5 us, access: dma}
  framing: uet
  flow_control: pfc
  transport: &transport {kind: selective, congestion_control: none, trimming: false}
  routing: spray
scale_out:
  layout: {kind: leaf-spine, planes: 4, gpus_per_leaf: 48, spines: 16}
  link: {rate: 800 Gb/s, latency: 150 ns}  # two ports to each plane
  switch: {latency: 700 ns}
  endpoint: *endpoint
  framing: uet
  flow_control: pfc
  transport: *transport
  routing: spray
sources:
  gpus: &paper "published: arXiv 2608.24664, second-hand"
  domain: *paper
  accelerator: *paper
  accelerator.bf16: "assumed: a quarter of FP8, as recalled"
  fabric: *paper
  fabric.link.latency: "assumed: as the other scale-up presets"
  fabric.endpoint.latency: &small "fitted: to about 4 us for a small message over the switches (second-hand)"
  scale_out: *paper
  scale_out.link.latency: &switched "assumed: 20 m of cable, and a switch like Tomahawk 5"
  scale_out.switch.latency: *switched
  scale_out.endpoint.latency: *small
ranges:
  accelerator.bf16: [1268 TFLOP/s, 2536 TFLOP/s]
  fabric.link.latency: [50 ns, 120 ns]
  scale_out.link.latency: [65 ns, 300 ns]
  scale_out.switch.latency: [600 ns, 800 ns]
