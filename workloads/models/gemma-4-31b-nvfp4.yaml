# Gemma 4 31B as NVIDIA quantised it, for `precision: fp4`: attention stays BF16.
extends: gemma-4-31b
precisions: [{matrices: [attention_in, attention_out]}]
checkpoint: {weights: fp4, cache: fp8}
sources:
  precisions: &config "published: the config.json of nvidia/Gemma-4-31B-IT-NVFP4"
  checkpoint: *config
