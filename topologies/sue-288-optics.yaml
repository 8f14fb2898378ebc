# Study: the pod of sue-288-copper, with optics on every link.
extends: sue-288-copper
fabric:
  link: {medium: optical, length: 10 m}
  layout: {uplink: {medium: optical, length: 20 m}}
sources:
  fabric.link: "assumed: fibre to a switch in the same row"
  fabric.layout.uplink: "assumed: fibre between racks"
ranges:
  fabric.link.length: [3 m, 30 m]
  fabric.layout.uplink.length: [5 m, 50 m]
