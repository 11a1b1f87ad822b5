"""A run: its folder, its plan, what may change when it is resumed, and how far it has come."""
