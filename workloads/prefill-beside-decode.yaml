# Llama-3.1 70B decodes on 8 GPUs, while three prefill replicas send those GPUs KV caches.
kind: mix
jobs:
  - name: decode
    gpus: 0-7
    workload:
      extends: llama-70b-chat
      requests: {count: 64, prompt_tokens: 16, output_tokens: 256}
      sources:
        requests: "assumed: a full batch that does little but decode"
  - name: prefill
    gpus: 0-31
    class: kv
    workload:
      kind: traffic
      pattern: incast
      receivers: 8
      size: 80 MiB
      load: 30%
      sources:
        size: "assumed: one GPU's eighth of an FP8 cache of 4,096 tokens"
        load: "assumed: a burst of long prompts"
