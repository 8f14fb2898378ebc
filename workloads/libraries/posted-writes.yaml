# Compute cores that post RDMA writes themselves, by the best algorithm, as on MTIA 300.
launch: 450 ns
sources:
  launch: "measured: posting one write on MTIA 300 (arXiv 2608.00358, second-hand)"
