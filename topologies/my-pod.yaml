# An example to copy: 128 accelerators of one's own design, on one tier of Scale-Up Ethernet.
#
#   fabricsim show my-pod.yaml                              every value that results, with switches and cables counted
#   fabricsim compare llama-70b-chat my-pod.yaml sue-256    against a preset
#
# What is not given here comes from the preset that this file extends.
extends: sue-256
gpus: 128

accelerator:
  name: my-xpu
  # Whose measured kernels and library costs it scales from. Without this key: the nearest preset by the numbers
  # below. If you have timings of its own kernels, fit them with `fabricsim calibrate --operators`, and give the
  # result to a workload as its `calibration`.
  like: gb200
  memory: 288 GB
  memory_bandwidth: 10 TB/s
  # Dense rates: half of those quoted "with sparsity". Use null for a format that it cannot compute in.
  bf16: 2000 TFLOP/s
  fp8: 4000 TFLOP/s
  fp4: 8000 TFLOP/s

fabric:
  # Each accelerator has one link to each plane, and each plane is one switch: 16 x 400 Gb/s is 800 GB/s each way.
  layout: {kind: single-tier, planes: 16}
  link: {rate: 400 Gb/s}
  # From the first bit in to the first bit out, when idle.
  switch: {latency: 300 ns, ports: 128}

# Results quote these beside each value. Start each with measured, published, fitted or assumed.
sources:
  gpus: &example "assumed: an example"
  accelerator: *example
  fabric: *example
