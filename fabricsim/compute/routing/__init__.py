"""Which experts a step's tokens pick, and which ranks hold those experts."""
