# Scale-Up Ethernet with the 12 B forwarding header. Commands for one destination share a frame.
fields: {preamble and gap: 20 B, afh: 12 B, ethertype: 2 B, reliability: 8 B, r-crc: 4 B, fcs: 4 B}
max_payload: 4096 B         # under store access this holds the commands' headers too
min_wire: 84 B
command: 12 B
packed_command: 8 B
commands_per_packet: 128
dma_commands: in-payload
ack: 84 B
request: 8 B
load_header: 4 B
ack_wait: 100 ns
sources:
  fields: "published: OCP SUE framework 1.0, read in summaries"
  max_payload: "published: OCP SUE framework 1.0, read in summaries"
  min_wire: "published: Ethernet's 64 B frame with preamble and gap"
  command: "assumed: as SUE-T; the framework leaves commands to the XPU"
  packed_command: "assumed: as SUE-T"
  commands_per_packet: "assumed: limited only by the payload"
  ack: "assumed: a smallest frame"
  request: "assumed: as SUE-T"
  load_header: "assumed: as SUE-T"
  ack_wait: "assumed: as SUE-T; the framework lets ACKs ride on reverse traffic"
ranges:
  command: [8 B, 18 B]
  packed_command: [4 B, 18 B]
  commands_per_packet: [16, 128]
  ack: [84 B, 102 B]
  request: [8 B, 18 B]
  load_header: [4 B, 16 B]
  ack_wait: [50 ns, 500 ns]
