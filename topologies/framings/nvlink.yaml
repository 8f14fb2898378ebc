# NVLink flits, with 32 B a packet: a fit that already holds responses and credits.
fields: {header flit: 16 B, responses and credits: 16 B}
max_payload: 256 B          # copy engines; SM stores are 128 B
pad_to: 16 B
signal: 0 B
request: 16 B
overhead_holds_answers: true
sources:
  fields: "fitted: to 80% for SM stores (nccl-tests issue 149) and 88% for copy engines (stas00/ml-engineering)"
  max_payload: "published: nccl-tests issue 149"
  pad_to: "published: NVLink 1's flit; assumed for later generations"
  signal: "fitted: held in the 32 B"
  request: "published: NVLink 1's header flit; held in the 32 B"
