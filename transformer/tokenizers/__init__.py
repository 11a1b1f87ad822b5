"""Tokenizers: our own BPE, and those of imported models. No JAX."""
