"""Text to token ids and back, and sentence splitting."""
