# GLM-5 for `precision: fp4`: attention stays BF16.
extends: glm-5
precisions: [{matrices: [attention_in, attention_out]}]
checkpoint: {weights: fp4, cache: fp8}
sources:
  precisions: &config "assumed: as in NVIDIA's checkpoints of Kimi-K2.6, MiniMax-M2.5 and Gemma 4"
  checkpoint: *config
