# A rack of 72 Blackwell Ultra GPUs, one hop apart. With more `gpus`, racks are joined by 800 Gb/s InfiniBand.
extends: gb200-nvl72
accelerator: gb300
scale_out:
  link: {rate: 800 Gb/s}
sources:
  scale_out.link.rate: "published: 72 ConnectX-8 in a rack (glennklockwood.com/garden/processors/B300)"
