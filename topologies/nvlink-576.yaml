# The largest NVLink 5 domain: 576 Blackwell GPUs on two tiers of 72-port switches.
gpus: 576
accelerator: gb200
caveat: NVIDIA has not published the wiring of a 576-GPU domain; two tiers with no taper are assumed
fabric:
  extends: nvlink-5
  layout: {kind: leaf-spine, gpus_per_leaf: 36, links_per_spine: 4, uplink: {medium: optical, length: 20 m}}
sources:
  gpus: "published: NVIDIA Mission Control manual"
  fabric.layout: "assumed: two tiers with no taper"
  fabric.layout.uplink: "assumed: fibre between racks"
ranges:
  fabric.layout.uplink.length: [5 m, 50 m]
