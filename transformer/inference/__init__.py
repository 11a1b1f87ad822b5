"""A model on its devices: its weights joined and converted, its encoder's states, and its scores."""
