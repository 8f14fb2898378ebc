# DeepSeek-V3 and R1 as NVIDIA quantised them, for `precision: fp4`: attention stays BF16, but for its output.
extends: deepseek-v3
precisions: [{matrices: [attention_in]}]
checkpoint: {weights: fp4, cache: fp8}
sources:
  precisions: &config "published: the hf_quant_config.json of nvidia/DeepSeek-V3.1-NVFP4"
  checkpoint: *config
