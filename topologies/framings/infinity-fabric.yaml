# AMD Infinity Fabric. The format is not public; this matches its measured efficiency.
fields: {all overhead: 21 B}
max_payload: 64 B
signal: 0 B
overhead_holds_answers: true
sources:
  fields: "fitted: to 47.7 of 64 GB/s between two MI300X (stas00/ml-engineering)"
  max_payload: "assumed: a cache line"
  signal: "fitted: held in the overhead"
ranges:
  max_payload: [32 B, 128 B]
