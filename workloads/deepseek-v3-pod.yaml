# DeepSeek-V3 chat on eight replicas of 32 GPUs, which leaves a 288-GPU pod 32 spares.
extends: deepseek-v3-chat
parallel: {ep: 32, replicas: 8}
restart: 90 s
sources:
  restart: "assumed: to notice, load the weights from a local disk and capture graphs"
ranges:
  restart: [10 s, 15 min]
