"""BLEU and chrF, and the scores of the pairs in a file."""
