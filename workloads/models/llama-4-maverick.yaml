# Llama 4 Maverick: chunked attention in three layers of four, and 1 of 128 experts in every other.
layers: 48
hidden: 5120
heads: 40
kv_heads: 8
head_size: 128
width: 16384
vocabulary: 202048
positions: 1048576
experts: {count: 128, top_k: 1, width: 8192, shared_width: 8192, dense_layers: 24}
attention:
  - {kind: grouped, chunk: 8192}
  - {kind: grouped, layers: "3-47:4"}
mlps:
  - {kind: dense, layers: "0-46:2"}
  - {kind: experts, layers: "1-47:2"}
sources:
  layers: &config "published: the model's config.json"
  hidden: *config
  heads: *config
  kv_heads: *config
  head_size: *config
  width: *config
  vocabulary: *config
  positions: *config
  experts: *config
  attention: *config
  mlps: *config
