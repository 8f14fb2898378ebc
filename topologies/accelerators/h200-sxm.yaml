# NVIDIA H200 SXM.
like: h200-sxm
memory: 141 GiB
memory_bandwidth: 4.8 TB/s
bf16: 989 TFLOP/s
fp8: 1979 TFLOP/s
sources:
  memory: &datasheet "published: dense datasheet figures, as tabled in stas00/ml-engineering"
  memory_bandwidth: *datasheet
  bf16: *datasheet
  fp8: *datasheet
