# Kimi-K3: fixed-state and latent layers, and 16 of 896 experts at half the hidden size.
layers: 93
hidden: 7168
heads: 96
kv_heads: 96
head_size: 128
width: 33792
vocabulary: 163840
positions: 1048576
experts: {count: 896, top_k: 16, width: 3072, shared_width: 6144, dense_layers: 1, hidden: 3584}
attention:
  - {kind: state, key_size: 128, value_size: 128, decay_rank: 128}
  - {kind: latent, query_rank: 1536, kv_rank: 512, rope_size: 64, value_size: 128, gate: true, layers: "3-91:4,92"}
residual_block: 12
quantized: experts
checkpoint: {weights: fp4}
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
  residual_block: *config
  quantized: *config
  checkpoint: *config
