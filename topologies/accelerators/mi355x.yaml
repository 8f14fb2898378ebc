# AMD MI355X.
like: mi355x
memory: 288 GiB
memory_bandwidth: 8 TB/s
bf16: 2500 TFLOP/s
fp8: 5000 TFLOP/s
fp4: 10100 TFLOP/s
sources:
  memory_bandwidth: &datasheet "published: dense datasheet figures, as tabled in stas00/ml-engineering"
  memory: *datasheet
  bf16: *datasheet
  fp8: *datasheet
  fp4: *datasheet
