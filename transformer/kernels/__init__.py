"""Faster forms of the model's product, attention and output layer, and every choice that depends on hardware."""
