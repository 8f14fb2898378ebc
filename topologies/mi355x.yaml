# 8 MI355X in a full mesh with no switch. With more `gpus`, servers are joined by RoCE.
extends: mi300x
accelerator: mi355x
fabric:
  link: {rate: 76.5 GB/s}
sources:
  fabric.link.rate: "published: 7 links of 76.5 GB/s (stas00/ml-engineering)"
