format: 1
layers: 4
hidden: 64
heads: 4
kv_heads: 4
head_size: 16
width: 256
vocabulary: 1000
experts: {count: 8, top_k: 2, width: 32, shared_width: 32, dense_layers: 1}
latent: {query_rank: 32, kv_rank: 16, rope_size: 8, value_size: 16}
