"""Numbers rounded so that a reader's own arithmetic comes out right."""

import math

import numpy as np

DIGITS = 5


def per_mille(shares: np.ndarray) -> np.ndarray:
    """Whole numbers that add up to 1,000 along the last axis: those with the largest remainders are rounded up."""
    exact = shares.astype(np.float64)
    exact *= 1000 / exact.sum(axis=-1, keepdims=True)
    whole = np.floor(exact)
    by_remainder = np.argsort(whole - exact, axis=-1, kind="stable")
    ranks = np.argsort(by_remainder, axis=-1)
    missing = 1000 - whole.sum(axis=-1, keepdims=True)
    return (whole + (ranks < missing)).astype(int)


def spelt(values: np.ndarray) -> list[str]:
    """All with the same decimals: enough to give the largest value DIGITS digits, however large the model's grow."""
    largest = float(np.abs(values).max())
    whole_digits = math.floor(math.log10(largest)) + 1 if largest >= 1 else 0
    return [f"{value:z.{max(DIGITS - whole_digits, 0)}f}" for value in values.tolist()]
