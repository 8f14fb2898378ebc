# MiMo-V2-Flash: a short window in most layers, and 8 of 256 experts.
layers: 48
hidden: 4096
heads: 64
kv_heads: 4
head_size: 192
width: 16384
vocabulary: 152576
positions: 262144
experts: {count: 256, top_k: 8, width: 2048, dense_layers: 1}
attention:
  - {kind: grouped, kv_heads: 8, value_size: 128, window: 128}
  - {kind: grouped, value_size: 128, layers: "0,5-47:6"}
block_scales: true
checkpoint: {weights: fp8}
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
  block_scales: *config
  checkpoint: *config
