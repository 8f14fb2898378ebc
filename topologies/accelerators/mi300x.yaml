# AMD MI300X.
like: mi300x
memory: 192 GiB
memory_bandwidth: 5.3 TB/s
bf16: 1307 TFLOP/s
fp8: 2610 TFLOP/s
sources:
  memory: &datasheet "published: dense datasheet figures, as tabled in stas00/ml-engineering"
  memory_bandwidth: *datasheet
  bf16: *datasheet
  fp8: *datasheet
