# SUE-T 1.0 with the 16 B unified forwarding header, in its operational mode: an ACK answers the stores.
fields: {preamble and gap: 20 B, ufh: 16 B, crc: 4 B, fcs: 4 B}
max_payload: 4096 B
min_wire: 84 B
pad_to: 4 B
command: 12 B
packed_command: 8 B         # with a relative address
max_command_data: 256 B
commands_per_packet: 16
ack: 84 B
request: 8 B
load_header: 4 B
ack_answers: true
ack_wait: 100 ns
sources:
  fields: &third-party "published: one third-party implementation, ravindra123987/esun-sue-simulator"
  max_payload: *third-party
  min_wire: "published: Ethernet's 64 B frame with preamble and gap"
  pad_to: *third-party
  command: *third-party
  packed_command: *third-party
  max_command_data: *third-party
  commands_per_packet: *third-party
  ack: "assumed: the 20 B ACK header in a smallest frame"
  request: *third-party
  load_header: *third-party
  ack_answers: *third-party
  ack_wait: *third-party
ranges:
  ack: [84 B, 102 B]
