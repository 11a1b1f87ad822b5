"""Text processing around a model: normalisation, sentence splitting, placeholders, glossaries and checks. No JAX."""
