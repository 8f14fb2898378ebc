# UALink with no field compressed, which its specification puts at 88.9% before link flits.
extends: ualink
fields: {credits and padding: 4 B}
command: 16 B
request: 16 B
response: 8 B
sources:
  fields: &specification "published: UALink 200G 1.0, evaluation copy"
  command: *specification
  request: *specification
  response: *specification
