# A rack of 16 Meta MTIA 300s, each with eight RDMA NICs of 800 Gb/s in its package.
gpus: 16
accelerator: {name: mtia-300, memory: 216 GB, memory_bandwidth: 6.1 TB/s, bf16: 600 TFLOP/s, fp8: 1200 TFLOP/s}
caveat: MTIA 300's figures are second-hand, from notes on arXiv 2608.00358, and its frames and switches are assumed
libraries:
  nccl: &own posted-writes
  nccl-symmetric: *own
  custom: *own
  deepep: *own
  vllm: *own
  sglang: *own
  trtllm: *own
fabric:
  layout: {kind: single-tier, planes: 8}
  link: {rate: 800 Gb/s, latency: 65 ns}
  switch: {latency: 700 ns}
  endpoint: {latency: 2 us, access: dma}
  framing: rocev2
  flow_control: pfc
  transport: go-back-n
sources:
  gpus: &paper "published: arXiv 2608.00358, second-hand"
  accelerator: "assumed: recalled from Meta's announcement"
  fabric: *paper
  fabric.link.latency: "assumed: as the other scale-up presets"
  fabric.switch.latency: "assumed: as Tomahawk 5"
  fabric.endpoint.latency: "fitted: to the 5 to 6 us of a small all-reduce or all-to-all (second-hand)"
ranges:
  accelerator.memory: [192 GB, 288 GB]
  accelerator.memory_bandwidth: [5 TB/s, 7 TB/s]
  accelerator.bf16: [400 TFLOP/s, 1000 TFLOP/s]
  accelerator.fp8: [800 TFLOP/s, 2000 TFLOP/s]
  fabric.link.latency: [50 ns, 120 ns]
  fabric.switch.latency: [250 ns, 800 ns]
