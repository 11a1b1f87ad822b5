"""Faster forms of the model's operations, chosen from a description of the hardware."""
