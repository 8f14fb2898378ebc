# Study: 256 H100s on today's Ethernet, RoCEv2 through one tier of 700 ns switches.
# The study presets are what-ifs, not products. They share the GPU, 18 planes of 200 Gb/s and the error rate.
gpus: 256
accelerator: h100-sxm
fabric:
  layout: {kind: single-tier, planes: 18}
  link: {rate: 200 Gb/s, latency: 65 ns, ber: 2.0e-4, fec: rs544}
  switch: {latency: 700 ns, forwarding: cut-through, buffer: 165 MB, ports: 256}
  endpoint: {latency: 1385 ns, access: dma}
  framing: rocev2
  link_retry: false
  flow_control: {kind: pfc, reaction: 1160 ns}
  transport: {kind: go-back-n, timeout: 8.4 ms, congestion_control: dcqcn}
  routing: ecmp
sources:
  gpus: "assumed: the size of the study"
  fabric.layout: "assumed: the same 450 GB/s a GPU as NVLink 4"
  fabric.link.rate: "assumed: the same 450 GB/s a GPU as NVLink 4"
  fabric.link.latency: "assumed: 3 m of copper, with the SUE framework's 50 ns of MAC and PHY; 30 m of fibre takes 200 ns"
  fabric.link.ber: "assumed: the design point of RS(544)"
  fabric.switch: "assumed: recalled for Tomahawk 5"
  fabric.switch.ports: "published: Tomahawk 5, 256 ports of 200 Gb/s"
  fabric.endpoint.latency: "measured: what is left of 3.6 us through one switch (DeepSeek, arXiv 2505.09343, table 5)"
  fabric.flow_control: "published: 453 pause quanta at 200 Gb/s (SONiC's headroom formula)"
  fabric.transport.timeout: "assumed: 4.096 us x 2^11, the first setting above a full buffer's drain; NCCL's default is 4.3 s"
ranges:
  fabric.link.rate: [100 Gb/s, 400 Gb/s]
  fabric.link.latency: [65 ns, 200 ns]
  fabric.link.ber: [1.0e-6, 2.4e-4]
  fabric.switch.latency: [600 ns, 800 ns]
  fabric.switch.buffer: [114 MB, 267 MB]
  fabric.transport.timeout: [1 ms, 4.3 s]
