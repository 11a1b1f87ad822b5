"""Text in, text out: the options, the searches, the engine that runs them, and whole files."""
