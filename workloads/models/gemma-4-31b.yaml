# Gemma 4 31B: dense, with a window in five layers of six and wider heads in the rest.
layers: 60
hidden: 5376
heads: 32
kv_heads: 16
head_size: 256
width: 21504
vocabulary: 262144
positions: 262144
tied_embeddings: true
attention:
  - {kind: grouped, window: 1024}
  - {kind: grouped, kv_heads: 4, head_size: 512, projects: keys, layers: "5-59:6"}
sources:
  layers: &config "published: the config.json of NVIDIA's NVFP4 checkpoint"
  hidden: *config
  heads: *config
  kv_heads: *config
  head_size: *config
  width: *config
  vocabulary: *config
  positions: *config
  tied_embeddings: *config
  attention: *config
