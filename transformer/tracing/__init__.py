"""One sentence's way through the model, as data and as a page."""
