# One Blackwell Ultra GPU of a GB300.
like: gb300
memory: 288 GB
memory_bandwidth: 8 TB/s
bf16: 2500 TFLOP/s
fp8: 5000 TFLOP/s
fp4: 15000 TFLOP/s
sources:
  memory_bandwidth: &datasheet "published: dense datasheet figures, as tabled in stas00/ml-engineering"
  memory: "published: 288 GB (stas00/ml-engineering), taken as decimal since part of it is held back"
  bf16: *datasheet
  fp8: *datasheet
  fp4: *datasheet
