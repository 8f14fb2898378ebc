# Study: 256 H100s on Scale-Up Ethernet, with short headers, link retry and 250 ns switches.
extends: roce-256
caveat: we know of no public measurement of Scale-Up Ethernet itself, only of RDMA fabrics; its figures come from specifications and vendors
fabric:
  switch: {latency: 250 ns, buffer: 64 MB, ports: 256, reduction: true, reduction_rate: 3.2 TB/s}
  endpoint: {latency: 50 ns, access: store, store_size: 128 B, outstanding: 4608 KiB}
  framing: sue
  link_retry: {max_replays: 15}
  flow_control: credit
  transport: {kind: go-back-n, timeout: 20 us, probe: true, congestion_control: none}
  steering: true
sources:
  fabric.switch: "published: Broadcom's figures for Tomahawk Ultra"
  fabric.switch.buffer: "assumed: Tomahawk Ultra's is not published"
  fabric.endpoint.latency: "published: the SUE framework's 100 ns of on-chip bridge, both ends together"
  fabric.endpoint.store_size: "assumed: a warp's coalesced store; it depends on the kernel and the GPU"
  fabric.switch.reduction_rate: "assumed: half of the chip's line rate; none is published"
  fabric.endpoint.outstanding: "assumed: as UALink's tags allow on 18 ports"
  fabric.link_retry.max_replays: "assumed: those that fit in the timeout; SAI's default is 1, and 255 is no limit"
  fabric.transport.timeout: "assumed: as one model of SUE-T, ravindra123987/esun-sue-simulator; none is specified"
  fabric.transport.probe: "assumed: a full queue outlasts the timeout, which must then not resend everything"
  fabric.steering: "assumed: an endpoint that can leave a dead plane can leave a slow one"
ranges:
  fabric.switch.buffer: [32 MB, 165 MB]
  fabric.switch.reduction_rate: [0.8 TB/s, 6.4 TB/s]
  fabric.endpoint.store_size: [64 B, 256 B]
  fabric.endpoint.outstanding: [1 MiB, 9 MiB]
  fabric.link_retry.max_replays: [1, 255]
  fabric.transport.timeout: [4 us, 8.4 ms]
  fabric.transport.probe: [false, true]
  fabric.steering: [false, true]
