# Google TPU v5p.
like: h100-sxm
memory: 96 GB
memory_bandwidth: 2.8 TB/s
bf16: 459 TFLOP/s
sources:
  memory: &datasheet "published: jax-ml/scaling-book, tpus.md"
  memory_bandwidth: *datasheet
  bf16: *datasheet
