"""Reads and writes a model's folder and its checkpoints."""
