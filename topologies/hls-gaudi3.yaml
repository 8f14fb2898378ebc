# 8 Gaudi 3s, wired as Gaudi 2 with ports of twice the rate.
extends: hls-gaudi2
accelerator: {name: gaudi3, memory: 128 GB, memory_bandwidth: 3.7 TB/s, bf16: 1677 TFLOP/s, fp8: 1677 TFLOP/s}
caveat: Gaudi 3 is taken to frame its packets as Gaudi 2 does; its latency and library costs are assumed
fabric:
  link: {rate: 200 Gb/s}
scale_out:
  link: {rate: 200 Gb/s}
sources:
  accelerator: "published: stas00/ml-engineering"
  fabric.link.rate: &intel "published: docs.habana.ai, Network Configuration"
  scale_out.link.rate: *intel
