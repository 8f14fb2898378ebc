# NVIDIA A100 SXM 80 GB.
like: a100-sxm
memory: 80 GiB
memory_bandwidth: 2.0 TB/s
bf16: 312 TFLOP/s
sources:
  memory: &datasheet "published: dense datasheet figures, read second-hand"
  memory_bandwidth: *datasheet
  bf16: *datasheet
