"""The model folder and its checkpoints."""
