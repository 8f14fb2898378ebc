# 8 Gaudi 2s in a full mesh of RoCE ports, with no switch. With more `gpus`, three more ports each join the servers.
gpus: 8
domain: 8
accelerator: {name: gaudi2, memory: 96 GB, memory_bandwidth: 2.46 TB/s, bf16: 432 TFLOP/s, fp8: 865 TFLOP/s}
caveat: only Gaudi's bandwidth has been checked against measurements; its latency and library costs are assumed
libraries:
  nccl: &own hccl
  nccl-symmetric: *own
  custom: *own
  deepep: *own
  vllm: *own
  sglang: *own
  trtllm: *own
fabric:
  layout: {kind: full-mesh, planes: 3}
  link: {rate: 100 Gb/s, latency: 100 ns}
  endpoint: &endpoint {latency: 500 ns, access: dma, stripe: 512 B}
  framing: &framing {extends: rocev2, max_payload: 8192 B}
  flow_control: pfc
  transport: go-back-n
scale_out:
  layout: {kind: single-tier, planes: 3}
  link: {rate: 100 Gb/s, latency: 300 ns, medium: optical}
  switch: {latency: 700 ns}
  endpoint: *endpoint
  framing: *framing
  flow_control: pfc
  transport: go-back-n
sources:
  gpus: &intel "published: docs.habana.ai, Network Configuration"
  domain: *intel
  accelerator: "published: stas00/ml-engineering"
  fabric.layout: *intel
  fabric.link.rate: *intel
  fabric.link.latency: "assumed: a PHY and a board's traces"
  fabric.endpoint.latency: &nic "assumed: a NIC on the chip, with no bus to cross"
  fabric.endpoint.stripe: &even "assumed: a message is cut evenly over a peer's ports"
  fabric.framing: &frames "fitted: the power of two that gives the 98.4% of line rate measured in HCCL's demo"
  scale_out.layout: "published: three ports to three leaves; the switches above them are taken not to block"
  scale_out.link.rate: *intel
  scale_out.link.latency: &roce "assumed: as roce-400"
  scale_out.switch: *roce
  scale_out.endpoint.latency: *nic
  scale_out.endpoint.stripe: *even
  scale_out.framing: *frames
ranges:
  fabric.link.latency: [50 ns, 200 ns]
  fabric.endpoint.latency: &nics [200 ns, 1.5 us]
  scale_out.link.latency: [150 ns, 400 ns]
  scale_out.switch.latency: [600 ns, 800 ns]
  scale_out.endpoint.latency: *nics
  fabric.endpoint.stripe: &stripes [128 B, 8192 B]
  scale_out.endpoint.stripe: *stripes
