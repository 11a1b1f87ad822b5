"""How long a target may be beside its source."""

import math
from dataclasses import dataclass

import numpy as np

LEAST_PAIRS = 50  # Fewer can't be learnt from.
DEVIATIONS = 3.0
TRIMMED_AT = 2.5  # Deviations. Pairs that are further out are left out of the estimate.
SHORT = 4  # Is added to both lengths, since a word more or less is much in a text of one word.
USUAL_LENGTH = 40
SURELY_PLAUSIBLE = 1.6  # Times the usual ratio, or that much less. A very regular corpus would otherwise allow nothing.


@dataclass(frozen=True)
class LengthRatio:
    """The logarithm of target length / source length. The defaults allow about 3 to 1."""

    centre: float = 0.0
    deviation: float = 0.36  # At USUAL_LENGTH.

    @property
    def usual(self) -> float:
        return math.exp(self.centre)

    def implausible(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        limits = np.maximum(DEVIATIONS * self.deviation * _looseness(sources, targets), math.log(SURELY_PLAUSIBLE))
        return abs(_log_ratios(sources, targets) - self.centre) > limits


def learn_ratio(sources: np.ndarray, targets: np.ndarray) -> LengthRatio:
    """It starts from the densest half of the pairs, which the noise can't move as it would a mean or a median."""
    if len(sources) < LEAST_PAIRS:
        return LengthRatio()
    ratios, looseness = _log_ratios(sources, targets), _looseness(sources, targets)
    ordered, half = np.sort(ratios), len(ratios) // 2
    start = (ordered[half:] - ordered[:-half]).argmin()
    centre, deviation = ordered[start : start + half].mean(), (ordered[start + half] - ordered[start]) / 2
    for _ in range(10):
        distances = abs(ratios - centre) / looseness
        near = distances <= max(TRIMMED_AT * deviation, np.median(distances))
        centre, deviation = ratios[near].mean(), math.sqrt(np.mean(distances[near] ** 2)) * 1.07  # Undoes the trimming.
    return LengthRatio(float(centre), deviation)


def _log_ratios(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.log((targets + SHORT) / (sources + SHORT))


def _looseness(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Short texts vary more. It goes by the longer side, so that cutting one short earns nothing."""
    return (USUAL_LENGTH / np.clip(np.maximum(sources, targets), 1, 2 * USUAL_LENGTH)) ** 0.25
