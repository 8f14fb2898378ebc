"""A file for each kind of attention, which gives its ops, its parameters and what a request keeps in it."""
