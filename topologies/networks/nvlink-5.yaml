# Fifth-generation NVLink.
extends: nvlink-4
link: {rate: 400 Gb/s}
switch: {ports: 72}
endpoint: {latency: 241 ns, outstanding: 9 MiB}
sources:
  link.rate: "published: 50 GB/s a link (jax-ml/scaling-book)"
  switch.ports: "published: NVL72 has 72 GPUs on each of 18 chips"
  endpoint.latency: "fitted: so that a remote store takes the 792 ns measured on GB200 (arXiv 2607.16100, second-hand). Only the sum is known; the switch is taken to be Hopper's"
  endpoint.outstanding: "assumed: twice NVLink 4's, as its rate is"
ranges:
  endpoint.outstanding: [2 MiB, 18 MiB]
