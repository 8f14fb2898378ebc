# Study: 288 Blackwell GPUs on Scale-Up Ethernet. The chip has 256 ports, so it takes two tiers.
extends: sue-gb200-144
gpus: 288
fabric:
  layout: {kind: leaf-spine, gpus_per_leaf: 96, links_per_spine: 48, uplink: {medium: optical, length: 20 m}}
sources:
  gpus: "assumed: the size of the study"
  fabric.layout: "assumed: the fewest chips with no taper"
  fabric.layout.uplink: "assumed: fibre between racks"
ranges:
  fabric.layout.uplink.length: [5 m, 50 m]
