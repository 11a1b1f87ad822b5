"""The encoder-decoder of "Attention Is All You Need", with a file for each of its parts."""
