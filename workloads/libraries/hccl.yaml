# Intel's HCCL on Gaudi: every peer at once inside a server, and pipelined along the rails across servers.
launch: 1 us
protocols:
  collectives:
    operations: [all_reduce, all_gather, reduce_scatter, broadcast, reduce, all_to_all, send_recv]
    algorithms: [direct, two-shot, hierarchical]
sources:
  launch: "assumed: as NCCL's. The public runs overlap their operations, and so show nothing of latency"
ranges:
  launch: [0.5 us, 20 us]
