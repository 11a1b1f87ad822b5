"""Reads corpora of sentence pairs, tokenises them into a store on disk, and packs them into batches. No JAX."""
