# Huawei's CloudMatrix384: 48 nodes of 16 dies on seven planes of two tiers. It is no Ethernet, and a rank is a die.
gpus: 768
accelerator: {name: ascend-910c-die, memory: 64 GB, memory_bandwidth: 1.6 TB/s, bf16: 376 TFLOP/s, fp8: 752 TFLOP/s}
caveat: CloudMatrix384's figures are second-hand, from notes on arXiv 2506.12708 and 2607.06202; its frames are assumed, and INT8 stands as FP8
libraries:
  deepep: &ascend
    extends: deepep
    generations: null
    protocols:
      low-latency-dispatch: {setup: 92 us, copy_rate: null}
      low-latency-combine: {setup: 50 us, copy_rate: null}
  custom: *ascend
  vllm: *ascend
  sglang: *ascend
  trtllm: *ascend
fabric:
  layout: {kind: leaf-spine, planes: 7, gpus_per_leaf: 16, spines: 16, uplink: {medium: optical, latency: 158 ns}}
  link: {rate: 28 GB/s, latency: 65 ns}
  switch: {latency: 235 ns}
  endpoint: {latency: 50 ns, access: store, store_size: 256 B}
  framing: nvlink
  link_retry: true
  flow_control: credit
  transport: none
  routing: spray
sources:
  gpus: &paper "published: arXiv 2506.12708, second-hand"
  accelerator: "assumed: recalled from the same paper"
  libraries: "fitted: to SGLang's kernels on 8 dies (sgl-project/sgl-kernel-npu)"
  fabric: *paper
  fabric.layout.uplink.latency: "fitted: to 2,500 ns for an access through two tiers (arXiv 2607.06202, second-hand)"
  fabric.switch.latency: "fitted: to 929 ns for an access through one tier (the same)"
  fabric.link.latency: &nvlink "assumed: as NVLink, with a copy engine's packets"
  fabric.endpoint: *nvlink
ranges:
  accelerator.memory: [60 GB, 64 GiB]
  accelerator.memory_bandwidth: [1.4 TB/s, 1.8 TB/s]
  accelerator.bf16: [320 TFLOP/s, 400 TFLOP/s]
  accelerator.fp8: [640 TFLOP/s, 800 TFLOP/s]
  fabric.link.latency: [50 ns, 120 ns]
  fabric.endpoint.latency: [25 ns, 100 ns]
  fabric.endpoint.store_size: [128 B, 256 B]
