# Kimi-K2: DeepSeek-V3's layers with half the heads, and 8 of 384 experts.
layers: 61
hidden: 7168
heads: 64
kv_heads: 64
head_size: 128
width: 18432
vocabulary: 163840
positions: 262144
experts: {count: 384, top_k: 8, width: 2048, shared_width: 2048, dense_layers: 1}
latent: {query_rank: 1536, kv_rank: 512, rope_size: 64, value_size: 128}
block_scales: true
checkpoint: {weights: fp8}
sources:
  layers: &config "published: the model's config.json, in a copy"
  hidden: *config
  heads: *config
  kv_heads: *config
  head_size: *config
  width: *config
  vocabulary: *config
  positions: *config
  experts: *config
  latent: *config
  block_scales: *config
  checkpoint: *config
