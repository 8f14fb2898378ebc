# MiniMax-M2 to M2.5 as NVIDIA quantised them, for `precision: fp4`: attention stays BF16.
extends: minimax-m2
precisions: [{matrices: [attention_in, attention_out]}]
checkpoint: {weights: fp4, cache: fp8}
sources:
  precisions: &config "published: NVIDIA's checkpoint of MiniMax-M2.5"
  checkpoint: *config
