# The H100 NVLink Switch System: 32 servers of 8 GPUs, with half the bandwidth between servers.
extends: nvlink-256
fabric:
  layout: {gpus_per_leaf: 8, links_per_spine: 1, oversubscription: 2, uplink: {medium: optical, length: 20 m}}
sources:
  fabric.layout: "published: 57.6 TB/s all-to-all over 256 GPUs (NVIDIA's third-generation NVSwitch post)"
  fabric.layout.uplink: "assumed: fibre between racks"
ranges:
  fabric.layout.uplink.length: [5 m, 50 m]
