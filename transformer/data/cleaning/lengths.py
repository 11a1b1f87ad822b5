"""How long a target may be beside its source."""

import math
from dataclasses import dataclass

import numpy as np

LEAST_PAIRS = 50  # Fewer can't be learnt from.
# How many deviations from the centre a pair may be, by the share of the corpus that is noise on that side of it.
NOISE_SHARES, DEVIATIONS = (0.02, 0.15), (3.2, 2.7)
NOISE_DISTANCE = 3.0  # The fewest deviations from the centre at which noise can have its own.
SHORT = 4  # Is added to both lengths, since a word more or less is much in a text of one word.
USUAL_LENGTH = 40
UNRELATED_SPREAD = 0.55  # Between the quartiles. Translations have about half of it.
SURELY_PLAUSIBLE = 1.6  # Times the usual ratio, or that much less. A very regular corpus would otherwise allow nothing.


@dataclass(frozen=True)
class LengthRatio:
    """The logarithm of target length / source length. The defaults allow about 3 to 1."""

    centre: float = 0.0
    deviation: float = 0.34  # At USUAL_LENGTH.
    below: float = DEVIATIONS[0]
    above: float = DEVIATIONS[0]
    is_learnt: bool = False

    @property
    def usual(self) -> float:
        return math.exp(self.centre)

    def implausible(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        distances = _log_ratios(sources, targets) - self.centre
        limits = np.where(distances < 0, self.below, self.above) * self.deviation * _looseness(sources, targets)
        return abs(distances) > np.maximum(limits, math.log(SURELY_PLAUSIBLE))


def learn_ratio(sources: np.ndarray, targets: np.ndarray) -> LengthRatio:
    """Fits three normal distributions: the good pairs, and noise on either side, which would widen a single one."""
    if len(sources) < LEAST_PAIRS:
        return LengthRatio()
    ratios, looseness = _log_ratios(sources, targets), _looseness(sources, targets)
    ordered, half = np.sort(ratios), len(ratios) // 2
    start = (ordered[half:] - ordered[:-half]).argmin()  # Of the densest half.
    centres = ordered[start + half // 2] + np.array([-1.0, 0.0, 1.0])
    deviations, shares = np.array([0.3, 0.2, 0.3]), np.array([0.1, 0.8, 0.1])
    for _ in range(40):
        distances = (ratios - centres[:, None]) / looseness
        weights = (shares / deviations)[:, None] * np.exp(-0.5 * (distances / deviations[:, None]) ** 2)
        weights += np.array([[1e-9], [1e-30], [1e-9]])  # What fits none is noise.
        weights /= weights.sum(0)
        shares, centres = weights.mean(1), weights @ ratios / weights.sum(1)
        deviations = np.sqrt((weights * distances**2).sum(1) / weights.sum(1)).clip(0.02)
        gap = NOISE_DISTANCE * deviations[1]
        centres[0], centres[2] = min(centres[0], centres[1] - gap), max(centres[2], centres[1] + gap)
    below, _, above = np.interp(shares, NOISE_SHARES, DEVIATIONS).tolist()
    return LengthRatio(float(centres[1]), float(deviations[1]), below, above, is_learnt=True)


def are_unrelated(sources: np.ndarray, targets: np.ndarray) -> bool:
    """As the lengths of questions and their answers are."""
    return len(sources) > 0 and np.ptp(np.quantile(_log_ratios(sources, targets), [0.25, 0.75])) > UNRELATED_SPREAD


def _log_ratios(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.log((targets + SHORT) / (sources + SHORT))


def _looseness(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Short texts vary more. It goes by the longer side, so that cutting one short earns nothing."""
    return (USUAL_LENGTH / np.clip(np.maximum(sources, targets), 1, 2 * USUAL_LENGTH)) ** 0.25
