"""Records the activations of one sentence, and shows them as text or as an interactive page."""
