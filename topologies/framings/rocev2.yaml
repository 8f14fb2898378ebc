# RDMA over UDP and IPv4 on standard Ethernet.
fields: {preamble and gap: 20 B, mac: 14 B, ipv4: 20 B, udp: 8 B, bth: 12 B, icrc: 4 B, fcs: 4 B}
max_payload: 4096 B
min_wire: 84 B
pad_to: 4 B
command: 16 B               # the RETH, which opens each write
dma_commands: first-packet
ack: 86 B
sources:
  fields: "published: Linux include/rdma/ib_pack.h and drivers/infiniband/sw/rxe/rxe_hdr.h; Ethernet framing"
  max_payload: "published: the largest MTU of libibverbs"
  min_wire: "published: Ethernet's 64 B frame with preamble and gap"
  pad_to: "assumed: recalled from the InfiniBand specification"
  command: "published: Linux rxe_hdr.h"
  ack: "published: the fields above and a 4 B AETH"
ranges:
  pad_to: [1 B, 4 B]
