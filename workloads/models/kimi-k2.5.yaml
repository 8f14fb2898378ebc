# Kimi-K2.5, K2.6 and K2 Thinking: only the routed experts are quantised, to 4-bit integers.
extends: kimi-k2
quantized: experts
fp4: int4
checkpoint: {weights: fp4}
sources:
  quantized: &config "published: the model's config.json, in a copy"
  fp4: *config
  checkpoint: *config
