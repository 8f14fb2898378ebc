# Study: 288 Blackwell GPUs on UALink, which has only one tier and so needs a larger switch.
extends: ualink-gb200-144
gpus: 288
fabric:
  switch: {ports: 512}
sources:
  gpus: "assumed: the size of the study"
  fabric.switch.ports: "assumed: a 102.4 Tb/s chip that is as quick as the smaller one"
