# Ultra Ethernet Transport 1.0 over UDP and IPv4, with the standard request.
fields: {preamble and gap: 20 B, mac: 14 B, ipv4: 20 B, udp: 8 B, pds: 12 B, crc: 4 B, fcs: 4 B}
max_payload: 4096 B
min_wire: 84 B
command: 44 B               # the semantic (SES) header
ack: 102 B
sources:
  fields: "published: Wireshark's UET dissector (UEC 1.0.1)"
  max_payload: "published: the consortium's reference simulator"
  min_wire: "published: Ethernet's 64 B frame with preamble and gap"
  command: "published: Wireshark's UET dissector"
  ack: "assumed: a 12 B ACK with the published 20 B extension, in place of the request header"
ranges:
  ack: [84 B, 114 B]
