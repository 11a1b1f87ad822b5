"""Finds the noisy pairs of a corpus, for `transformer clean` and `train --clean`."""
