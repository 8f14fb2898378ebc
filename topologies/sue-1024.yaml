# Study: 1024 H100s on Scale-Up Ethernet. The 250 ns chip has 256 ports, so it takes two tiers.
extends: sue-256
gpus: 1024
fabric:
  layout: {kind: leaf-spine, gpus_per_leaf: 128, links_per_spine: 32, uplink: {medium: optical, length: 20 m}}
sources:
  gpus: "published: the SUE framework's largest size"
  fabric.layout: "assumed: the fewest chips with no taper"
  fabric.layout.uplink: "assumed: fibre between racks"
ranges:
  fabric.layout.uplink.length: [5 m, 50 m]
