"""Text in, text out: the loaded model, its options, the steps around the engine, and decoding of whole files."""
