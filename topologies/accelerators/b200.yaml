# NVIDIA B200 in an HGX board.
like: b200
memory: 180 GiB
memory_bandwidth: 7.7 TB/s
bf16: 2250 TFLOP/s
fp8: 4500 TFLOP/s
fp4: 9000 TFLOP/s
sources:
  memory: &datasheet "published: dense datasheet figures, as tabled in stas00/ml-engineering"
  memory_bandwidth: *datasheet
  bf16: *datasheet
  fp8: *datasheet
  fp4: *datasheet
