"""Searches, the batching engine, and text in, text out."""
