# UALink 200G 1.0: requests of up to 256 B, each with a response, inside 640 B link flits.
# Its 22 B a transaction lie halfway between the short fields of `ualink-short` and the full ones of `ualink-full`.
fields: {credits and padding: 2 B}
max_payload: 256 B
pad_to: 64 B
command: 12 B
request: 12 B
response: 6 B
flit: 640 B
flit_payload: 628 B
signal: 0 B                 # link ACKs and credits ride in the flits, and are counted above
sources:
  fields: &halfway "assumed: half of the fields are short (UALink 200G 1.0, evaluation copy)"
  command: *halfway
  request: *halfway
  response: *halfway
  max_payload: "published: UALink 200G 1.0, evaluation copy"
  pad_to: "published: UALink 200G 1.0, evaluation copy"
  flit: "published: Teledyne LeCroy's UALink 1.0 course"
  flit_payload: "published: one third-party model, rosslwheeler/ualink_private"
  signal: "published: credit returns are fields of the transaction layer"
ranges:
  fields.credits and padding: [0 B, 4 B]
  command: [8 B, 16 B]
  request: [8 B, 16 B]
  response: [4 B, 8 B]
