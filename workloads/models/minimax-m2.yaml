# MiniMax-M2 to M2.5: grouped-query attention, and 8 of 256 experts.
layers: 62
hidden: 3072
heads: 48
kv_heads: 8
head_size: 128
vocabulary: 200064
positions: 196608
experts: {count: 256, top_k: 8, width: 1536}
block_scales: true
checkpoint: {weights: fp8}
sources:
  layers: &config "published: the model's config.json, in a copy"
  hidden: *config
  heads: *config
  kv_heads: *config
  head_size: *config
  vocabulary: *config
  positions: *config
  experts: *config
  block_scales: *config
  checkpoint: *config
