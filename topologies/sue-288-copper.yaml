# Study: a pod of 288 Blackwell GPUs on Scale-Up Ethernet, all on copper, that fails at fleet rates.
extends: sue-gb200-288
fabric:
  layout: {uplink: {medium: copper, length: 3 m}}
failures:
  # Measured on 400 training servers over 348 days (InfiniteHBD-Trace), taken to have 8 GPUs and 8 links each.
  - {of: gpu, mtbf: 49000 h, duration: 134 h, cv: 2.6}
  - {name: dead optics, of: link, medium: optical, mtbf: 670000 h, duration: 120 h, cv: 1.7}
  # Assumed. Alibaba sees 5,000 to 60,000 flaps a day, on a fleet of unstated size; try 300 h to 100000 h.
  - {name: optics flap, of: link, medium: optical, mtbf: 3000 h, duration: 2 s}
  # Assumed: a tenth and a hundredth as often as optics; try up to as often.
  - {name: dead copper, of: link, medium: copper, mtbf: 6700000 h, duration: 120 h, cv: 1.7}
  - {name: copper flap, of: link, medium: copper, mtbf: 300000 h, duration: 2 s}
  # Assumed; try 50000 h to 1000000 h.
  - {of: switch, mtbf: 200000 h, duration: 4 h}
sources:
  fabric.layout.uplink: "assumed: racks that stand side by side"
  failures: "assumed: GPUs and dead optics as recorded in a scale-out cluster; nothing has been measured in a scale-up domain"
ranges:
  fabric.layout.uplink.length: [1 m, 5 m]
