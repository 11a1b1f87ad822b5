"""Greedy decoding, beam search and sampling. They know a model only as a function that predicts the next token."""
