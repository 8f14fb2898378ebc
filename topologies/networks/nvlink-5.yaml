# Fifth-generation NVLink.
extends: nvlink-4
link: {rate: 400 Gb/s}
switch: {latency: 562 ns, ports: 72}
sources:
  link.rate: "published: 50 GB/s a link (jax-ml/scaling-book)"
  switch.ports: "published: NVL72 has 72 GPUs on each of 18 chips"
  switch.latency: "fitted: so that a remote store takes the 792 ns measured on GB200 (arXiv 2607.16100, second-hand)"
