"""A month or a year of failures, priced from short simulated episodes and not step by step."""
