# One Blackwell GPU of a GB200.
like: gb200
memory: 185 GiB
memory_bandwidth: 8 TB/s
bf16: 2500 TFLOP/s
fp8: 5000 TFLOP/s
fp4: 10000 TFLOP/s
sources:
  memory: &datasheet "published: dense datasheet figures, as tabled in stas00/ml-engineering"
  memory_bandwidth: *datasheet
  bf16: *datasheet
  fp8: *datasheet
  fp4: *datasheet
