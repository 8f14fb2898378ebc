# Study: 256 H100s on Ultra Ethernet, with selective retransmit, trimming and a window in place of PFC.
extends: roce-256
caveat: we know of no public measurement of Ultra Ethernet; its NIC latency is assumed to be RoCE's
fabric:
  framing: uet
  link_retry: true
  flow_control: none
  # Packets are trimmed only when the shared buffer is full; `trim_above` sets a limit per queue.
  transport: {kind: selective, congestion_control: nscc, trimming: true, timeout: 100 us, probe: true}
  routing: spray
sources:
  fabric.transport.timeout: "assumed: a few times what a window's queue takes"
  fabric.transport.probe: "assumed: as sue-256"
ranges:
  fabric.transport.timeout: [20 us, 8.4 ms]
  fabric.transport.probe: [false, true]
