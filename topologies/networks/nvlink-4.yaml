# Fourth-generation NVLink through one tier of NVSwitches, a link to each of 18 planes.
layout: {kind: single-tier, planes: 18}
link: {rate: 200 Gb/s, latency: 65 ns, ber: 2.0e-4, fec: rs544}
switch: {latency: 180 ns, forwarding: cut-through, ports: 64, reduction: true}
endpoint: {latency: 50 ns, access: store, store_size: 128 B, outstanding: 4608 KiB}
framing: nvlink
link_retry: true
flow_control: credit
transport: none
routing: spray
sources:
  layout: "published: 18 links a GPU (jax-ml/scaling-book); a plane per link is a simplification"
  link.rate: "published: 25 GB/s a link (jax-ml/scaling-book)"
  link.latency: "assumed: as Scale-Up Ethernet's PHY and 3 m of copper"
  link.ber: "assumed: the design point of RS(544), as on the Ethernet presets"
  switch.latency: "fitted: so that a round trip is the 825 ns measured for a remote load on 8 H100s"
  switch.ports: "published: jax-ml/scaling-book"
  endpoint.latency: "assumed: as Scale-Up Ethernet's on-chip bridge; only the sum with link and switch is measured"
  endpoint.store_size: "assumed: a warp's coalesced store; it depends on the kernel and the GPU"
  endpoint.outstanding: "assumed: not published; as UALink's tags allow on 18 ports"
ranges:
  link.latency: [50 ns, 120 ns]
  link.ber: [1.0e-6, 2.4e-4]
  endpoint.latency: [25 ns, 100 ns]
  endpoint.store_size: [64 B, 256 B]
  endpoint.outstanding: [1 MiB, 9 MiB]
