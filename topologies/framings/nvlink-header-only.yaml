# NVLink with only its 16 B header flit: the best case, to test a verdict against.
extends: nvlink
fields: {header flit: 16 B}
request: 0                  # a load's request is a bare header
overhead_holds_answers: false
sources:
  fields: "published: NVLink 1's header flit; assumed for later generations"
  request: "published: NVLink 1's header flit"
