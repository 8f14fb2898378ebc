# SGLang 0.5, whose published runs launch long prompts kernel by kernel.
extends: sglang
last_version: "0.5"
last_month: "2026-06"
graph_tokens: 512
sources:
  last_version: &last "assumed: the last that published runs used"
  last_month: *last
  graph_tokens: "assumed: one prompt of 1,024 tokens takes 160 ms on 8 B200s, as only a host would"
