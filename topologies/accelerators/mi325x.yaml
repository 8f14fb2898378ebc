# AMD MI325X: an MI300X with more and faster memory.
like: mi300x
memory: 256 GiB
memory_bandwidth: 6 TB/s
bf16: 1307 TFLOP/s
fp8: 2610 TFLOP/s
sources:
  memory_bandwidth: &datasheet "published: dense datasheet figures, as tabled in stas00/ml-engineering"
  memory: *datasheet
  bf16: *datasheet
  fp8: *datasheet
