# SUE-T in its delivery mode: an ACK means arrival, and every command draws a response.
extends: sue-t
response: 16 B
load_header: 16 B
ack_answers: false
sources:
  response: &third-party "published: one third-party implementation, ravindra123987/esun-sue-simulator"
  load_header: *third-party
  ack_answers: *third-party
