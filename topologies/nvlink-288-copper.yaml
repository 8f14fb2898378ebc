# Study: a pod of 288 Blackwell GPUs on NVLink 5, all on copper, that fails at the rates of sue-288-copper.
extends: nvlink-gb200-288
fabric:
  layout: {uplink: {medium: copper, length: 3 m}}
failures: sue-288-copper
sources:
  fabric.layout.uplink: "assumed: racks that stand side by side"
ranges:
  fabric.layout.uplink.length: [1 m, 5 m]
