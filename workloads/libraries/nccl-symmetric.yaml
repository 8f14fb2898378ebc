# NCCL 2.30's all-reduces on registered symmetric memory, with `custom`'s expert kernels.
extends: custom
protocols:
  one-shot: null
  two-shot: null
  # Stores that carry their own flags, so no rank waits at a barrier.
  barrier-free:
    operations: [all_reduce]
    algorithms: [one-shot]
    reach: domain
    setup: 0.4 us
    efficiency: 0.5
  # Loads from every peer, between barriers.
  loads:
    operations: [all_reduce]
    algorithms: [two-shot]
    reach: domain
    direction: pull
    setup: &setup 4.3 us
  # Loads that the switches sum, and stores that they copy.
  multimem:
    operations: [all_reduce]
    algorithms: [in-switch]
    reach: domain
    direction: pull
    handshake: true
    setup: *setup
    efficiency: 0.778
sources:
  protocols.barrier-free.setup: "fitted: to 2.37 us on 4 GB200s (arXiv 2607.16100, second-hand)"
  protocols.barrier-free.efficiency: "published: half of NCCL's LL protocol is flags"
  protocols.loads.setup: &model "assumed: NCCL's own cost model has 7.8 us in all (src/sym_kernels.cc)"
  protocols.multimem.setup: *model
  protocols.multimem.efficiency: "fitted: that of vllm's multimem"
ranges:
  protocols.loads.setup: [2 us, 12 us]
  protocols.multimem.setup: [2 us, 12 us]
