"""Faster forms of the model's product, attention and output layer, chosen from a description of the hardware."""
