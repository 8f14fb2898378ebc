"""A persistent kernel that decodes 1 to 16 tokens of a model: a block of a layer, or all layers, at once."""
