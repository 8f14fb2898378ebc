# NVIDIA H100 SXM.
like: h100-sxm
memory: 80 GiB
memory_bandwidth: 3.35 TB/s
bf16: 989 TFLOP/s
fp8: 1979 TFLOP/s
sources:
  memory: &datasheet "published: dense datasheet figures, as tabled in stas00/ml-engineering"
  memory_bandwidth: *datasheet
  bf16: *datasheet
  fp8: *datasheet
