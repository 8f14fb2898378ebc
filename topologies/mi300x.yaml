# 8 MI300X in a full mesh with no switch. With more `gpus`, servers are joined by RoCE.
gpus: 8
domain: 8
accelerator: mi300x
fabric:
  layout: full-mesh
  link: {rate: 64 GB/s, latency: 65 ns}
  endpoint: {latency: 175 ns, access: store}
  framing: infinity-fabric
  link_retry: true
  flow_control: credit
  transport: none
scale_out: roce-400
sources:
  gpus: "published: stas00/ml-engineering"
  domain: "published: stas00/ml-engineering"
  fabric.link.rate: "published: 7 links of 64 GB/s (stas00/ml-engineering)"
  fabric.link.latency: "assumed: as on the other scale-up presets"
  fabric.endpoint.latency: "assumed: so that a round trip matches NVLink's"
ranges:
  fabric.link.latency: [50 ns, 120 ns]
  fabric.endpoint.latency: [50 ns, 500 ns]
