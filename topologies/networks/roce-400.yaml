# RoCEv2: a 400 Gb/s NIC per GPU on a rail-optimised network with no taper.
layout: {kind: rail-optimised, gpus_per_leaf: 32, links_per_spine: 2}
link: {rate: 400 Gb/s, latency: 300 ns, medium: optical}
switch: {latency: 700 ns, forwarding: cut-through, buffer: 165 MB}
endpoint: {latency: 1150 ns, access: dma}
framing: rocev2
flow_control: {kind: pfc, reaction: 1158 ns}
transport: {kind: go-back-n, congestion_control: dcqcn}
routing: ecmp
sources:
  layout: "assumed: as the InfiniBand reference pod"
  link.rate: "published: a ConnectX-7 port"
  link.latency: "fitted: to 1.0 us per switch and cable (DeepSeek, arXiv 2505.09343, table 5)"
  switch: "assumed: recalled for Tomahawk 5"
  endpoint.latency: "fitted: to 3.6 us through one switch (DeepSeek, arXiv 2505.09343, table 5)"
  flow_control: "published: 905 pause quanta at 400 Gb/s (SONiC's headroom formula)"
ranges:
  switch.latency: [600 ns, 800 ns]
  switch.buffer: [114 MB, 267 MB]
