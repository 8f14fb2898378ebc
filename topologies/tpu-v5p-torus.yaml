# 256 TPU v5p chips in a 4 x 8 x 8 torus. Each chip forwards its neighbours' packets.
gpus: 256
accelerator: tpu-v5p
caveat: the TPU interconnect's packet format and protocols are not public; they are assumed
fabric:
  layout: {kind: torus, dims: [4, 8, 8]}
  link: {rate: 90 GB/s, latency: 250 ns}
  switch: {latency: 750 ns, forwarding: cut-through}   # the router on each chip
  endpoint: {latency: 375 ns, access: dma}
  framing: {overhead: 32 B, max_payload: 4096 B}
  link_retry: true
  flow_control: credit
  transport: none
  routing: adaptive
sources:
  gpus: "assumed: the size of the study"
  fabric.layout: "published: slices made of 4 x 4 x 4 cubes wrap around (jax-ml/scaling-book)"
  fabric.link.rate: "published: jax-ml/scaling-book, tpus.md"
  fabric.link.latency: &hop "assumed: a part of about 1 us a hop (jax-ml/scaling-book)"
  fabric.switch.latency: *hop
  fabric.endpoint.latency: *hop
  fabric.framing: "assumed: not public"
ranges:
  fabric.link.latency: [65 ns, 500 ns]
  fabric.switch.latency: [400 ns, 1 us]
  fabric.endpoint.latency: [100 ns, 1 us]
  fabric.framing.overhead: [16 B, 64 B]
  fabric.framing.max_payload: [512 B, 8192 B]
