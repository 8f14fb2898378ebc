# Llama-3.1 70B chat on 8 GPUs, of which one also receives another tenant's 7-to-1 incast for about 0.2 s.
kind: mix
jobs:
  - name: chat
    gpus: 0-7
    workload:
      extends: llama-70b-chat
      requests: {count: 64, prompt_tokens: 16, output_tokens: 128}
      sources:
        requests: "assumed: a full batch that does little but decode"
  - name: neighbour
    gpus: 0,8-14
    start: 200 ms
    class: bulk
    workload:
      extends: incast
      size: 12 GB
      sources:
        size: "assumed: a checkpoint that is gathered on one GPU"
