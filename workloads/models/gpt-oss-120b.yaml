# gpt-oss-120b: 4 of 128 experts, and a sliding window in every other layer.
layers: 36
hidden: 2880
heads: 64
kv_heads: 8
head_size: 64
vocabulary: 201088
positions: 131072
experts: {count: 128, top_k: 4, width: 2880}
window: 128
window_layers: 18
quantized: experts
checkpoint: {weights: fp4}
sources:
  layers: &config "published: the model's config.json"
  hidden: *config
  heads: *config
  kv_heads: *config
  head_size: *config
  vocabulary: *config
  positions: *config
  experts: *config
  window: *config
  window_layers: *config
  quantized: *config
  checkpoint: *config
