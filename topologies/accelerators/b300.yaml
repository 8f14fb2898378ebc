# NVIDIA B300 in an HGX board. No operator table has it, so it scales from the same chip in a GB300.
like: gb300
memory: 288 GB
memory_bandwidth: 8 TB/s
bf16: 2250 TFLOP/s
fp8: 4500 TFLOP/s
fp4: 13500 TFLOP/s
sources:
  memory_bandwidth: &datasheet "published: dense datasheet figures, as tabled in stas00/ml-engineering"
  memory: "published: 288 GB (stas00/ml-engineering), taken as decimal since part of it is held back"
  bf16: *datasheet
  fp8: *datasheet
  fp4: *datasheet
