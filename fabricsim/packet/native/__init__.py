"""Compiling `core/` to machine code, and loading that. No mechanism lives here."""
