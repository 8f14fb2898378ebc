# Study: 256 H100s on UALink 2.0, through one tier of 200 ns switches.
extends: sue-256
caveat: we know of no public measurement of UALink; its figures come from the consortium's goals
fabric:
  switch: {latency: 200 ns, buffer: 64 MB, ports: 256, reduction: true}
  endpoint: {outstanding: 4608 KiB, stripe: 256 B}
  link_retry: {max_replays: 254}
  framing: ualink
  transport: none
  routing: spray
  steering: null
sources:
  fabric.switch: "published: the UALink Consortium's goal for a 50 Tb/s switch"
  fabric.switch.buffer: "assumed: as sue-256"
  fabric.switch.reduction: "published: version 2.0 adds collectives in the switch (second-hand)"
  fabric.endpoint: "published: 2,048 tags on each of 18 ports at 128 B, and one port for a region of 256 B"
  fabric.link_retry.max_replays: "assumed: as NVLink, since no transport stands behind it"
ranges:
  fabric.switch.buffer: [32 MB, 165 MB]
  fabric.link_retry.max_replays: [15, 255]
