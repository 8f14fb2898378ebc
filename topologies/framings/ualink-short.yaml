# UALink with every field compressed, which its specification puts at 95.2% before link flits.
extends: ualink
fields: {credits and padding: 0 B}
command: 9 B                # 8 B, and its share of a credit return
request: 9 B
response: 4 B
sources:
  fields: &specification "published: UALink 200G 1.0, evaluation copy"
  command: *specification
  request: *specification
  response: *specification
