"""A Hugging Face config.json in the form of a model file. Model families name the same things differently."""
