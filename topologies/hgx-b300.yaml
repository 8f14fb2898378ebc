# 8 B300s on NVLink 5. With more `gpus`, servers are joined by 800 Gb/s InfiniBand.
extends: hgx-b200
accelerator: b300
scale_out:
  link: {rate: 800 Gb/s}
sources:
  scale_out.link.rate: "published: a ConnectX-8 for each GPU, read second-hand"
