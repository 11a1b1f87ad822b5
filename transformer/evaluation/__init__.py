"""BLEU and chrF, and the scoring of given pairs."""
