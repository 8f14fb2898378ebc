# InfiniBand NDR: a 400 Gb/s NIC per GPU on a rail-optimised network with no taper.
layout: {kind: rail-optimised, gpus_per_leaf: 32, links_per_spine: 2}
link: {rate: 400 Gb/s, latency: 150 ns, medium: optical}
switch: {latency: 300 ns, forwarding: cut-through}
endpoint: {latency: 1100 ns, access: dma}
framing: infiniband
flow_control: credit
# Adaptive routing reorders packets, and the NICs place them as they come.
transport: {kind: selective, congestion_control: none, trimming: false}
routing: adaptive
sources:
  layout: "published: NVIDIA's reference pod (jax-ml/scaling-book)"
  link.rate: "published: stas00/ml-engineering"
  link.latency: "assumed: a third of the 450 ns measured per switch and cable"
  switch.latency: "fitted: to 450 ns per switch and cable (DeepSeek, arXiv 2505.09343, table 5)"
  endpoint.latency: "fitted: to 2.8 us through one switch (DeepSeek, arXiv 2505.09343, table 5)"
ranges:
  link.latency: [100 ns, 250 ns]
