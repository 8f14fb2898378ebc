# SUE-Lite: no reliability header, so it depends on link retry.
extends: sue
fields: {preamble and gap: 20 B, afh: 6 B, fcs: 4 B}
max_payload: 1024 B
ack_wait: 0
sources:
  fields: "published: OCP SUE framework 1.0, read in a summary"
  max_payload: "published: OCP SUE framework 1.0, read in a summary"
  ack_wait: "published: it has no header for an ACK to ride in"
