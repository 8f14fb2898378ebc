# 256 H100s in servers of 8, each server sharing one ordinary 200 Gb/s Ethernet NIC.
extends: hgx-h100
gpus: 256
scale_out:
  extends: roce-400
  layout: {kind: leaf-spine, gpus_per_nic: 8, gpus_per_leaf: 128}
  link: {rate: 200 Gb/s}
sources:
  gpus: "assumed: the size of the study"
  scale_out: "assumed: a data centre's front-end network with no taper"
ranges:
  scale_out.link.rate: [100 Gb/s, 400 Gb/s]
