# InfiniBand inside one subnet.
fields: {lrh: 8 B, bth: 12 B, icrc: 4 B, vcrc: 2 B}
max_payload: 4096 B
pad_to: 4 B
command: 16 B               # the RETH, which opens each write
dma_commands: first-packet
ack: 30 B
sources:
  fields: "published: Linux include/rdma/ib_pack.h; the VCRC is recalled"
  max_payload: "published: the largest MTU of libibverbs"
  pad_to: "assumed: recalled from the InfiniBand specification"
  command: "published: Linux rxe_hdr.h"
  ack: "published: the fields above and a 4 B AETH"
ranges:
  pad_to: [1 B, 4 B]
