"""Finds the pairs in which one side is too long for the other, as when it is cut short or has extra sentences."""

import math
from dataclasses import dataclass

import numpy as np

from transformer.cleaning.matching import Texts

MIN_PAIRS_TO_FIT = 50  # The length ratio isn't fitted to fewer pairs.
# The limit in standard deviations is interpolated from the share of noise on that side of the mean.
NOISE_SHARES, DEVIATIONS = (0.02, 0.15), (3.2, 2.7)
NOISE_DISTANCE = 3.0  # The means of the noise are at least this many standard deviations from the good pairs' mean.
LENGTH_SMOOTHING = 1  # This is added to both lengths, since either may be zero.
REFERENCE_LENGTH = 40
UNRELATED_SPREAD = 0.55  # This is an interquartile range of log ratios. Translations have about half of it.
# A side may always be this factor and this many letters longer than usual. Otherwise a very regular corpus would
# reject too much, and so would a list of short terms.
ALWAYS_PLAUSIBLE_FACTOR, ALWAYS_PLAUSIBLE_LETTERS = 1.6, 4
# Sentence ends tell a lost or an extra sentence from a free translation. The limit is multiplied by the first factor
# if the longer side has more of them, and otherwise by the second if both sides have some.
UNEVEN_FACTOR, EVEN_FACTOR = 0.5, 1.3
MAX_UNEVEN_SHARE = 0.15  # If more of the good pairs are uneven, the sides punctuate differently, as Thai does.


@dataclass(frozen=True)
class LengthRatio:
    """The distribution of log(target length / source length). The defaults allow a ratio of about 3 to 1."""

    mean: float = 0.0
    deviation: float = 0.34  # The standard deviation for texts of REFERENCE_LENGTH.
    below: float = DEVIATIONS[0]  # The limits on either side of the mean, in standard deviations.
    above: float = DEVIATIONS[0]
    is_fitted: bool = False
    counts_sentences: bool = False  # Whether the two sides usually have the same number of sentence ends.

    @property
    def usual(self) -> float:
        return math.exp(self.mean)

    def is_implausible(self, sources: Texts, targets: Texts) -> np.ndarray:
        distances = _closest_log_ratios(sources, targets, self.mean) - self.mean
        limits = np.where(distances < 0, self.below, self.above) * self.deviation * _deviation_scale(sources, targets)
        if self.counts_sentences:
            has_ends = (sources.sentence_ends > 0) & (targets.sentence_ends > 0)
            limits *= np.select([_is_uneven(sources, targets, distances), has_ends], [UNEVEN_FACTOR, EVEN_FACTOR], 1)
        shorter, longer = np.sort([sources.lengths, targets.lengths / self.usual], axis=0)
        return (abs(distances) > limits) & (longer > ALWAYS_PLAUSIBLE_FACTOR * shorter + ALWAYS_PLAUSIBLE_LETTERS)


def fit_length_ratio(sources: Texts, targets: Texts, usable: np.ndarray) -> LengthRatio:
    """Fit a mixture of three Gaussians to the `usable` pairs by EM: good pairs, and noise on each side.

    Noise would widen a single Gaussian.
    """
    if usable.sum() < MIN_PAIRS_TO_FIT:
        return LengthRatio()
    ordered, half = np.sort(_log_ratios(sources.lengths, targets.lengths)[usable]), usable.sum() // 2
    start = (ordered[half:] - ordered[:-half]).argmin()  # The densest half of the ratios starts here.
    means = ordered[start + half // 2] + np.array([-1.0, 0.0, 1.0])
    all_ratios = _closest_log_ratios(sources, targets, means[1])
    ratios, scales = all_ratios[usable], _deviation_scale(sources, targets)[usable]
    deviations, shares = np.array([0.3, 0.2, 0.3]), np.array([0.1, 0.8, 0.1])
    for _ in range(40):
        distances = (ratios - means[:, None]) / scales
        weights = (shares / deviations)[:, None] * np.exp(-0.5 * (distances / deviations[:, None]) ** 2)
        weights += np.array([[1e-9], [1e-30], [1e-9]])  # A pair that fits no component counts as noise.
        weights /= weights.sum(0)
        shares, means = weights.mean(1), weights @ ratios / weights.sum(1)
        deviations = np.sqrt((weights * distances**2).sum(1) / weights.sum(1)).clip(0.02)
        gap = NOISE_DISTANCE * deviations[1]
        means[0], means[2] = min(means[0], means[1] - gap), max(means[2], means[1] + gap)
    below, _, above = np.interp(shares, NOISE_SHARES, DEVIATIONS).tolist()
    uneven_share = np.average(_is_uneven(sources, targets, all_ratios - means[1])[usable], weights=weights[1])
    alike = bool(uneven_share < MAX_UNEVEN_SHARE)
    return LengthRatio(float(means[1]), float(deviations[1]), below, above, is_fitted=True, counts_sentences=alike)


def lengths_are_unrelated(sources: np.ndarray, targets: np.ndarray) -> bool:
    """Whether a source's length says little about its target's, as with questions and answers."""
    return len(sources) > 0 and np.ptp(np.quantile(_log_ratios(sources, targets), [0.25, 0.75])) > UNRELATED_SPREAD


def _log_ratios(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.log((targets + LENGTH_SMOOTHING) / (sources + LENGTH_SMOOTHING))


def _closest_log_ratios(sources: Texts, targets: Texts, usual: float) -> np.ndarray:
    """Translators add glosses in parentheses, so a pair is measured without those if that brings it nearer."""
    whole = _log_ratios(sources.lengths, targets.lengths)
    without_asides = _log_ratios(sources.lengths_without_asides, targets.lengths_without_asides)
    is_balanced = sources.open_parentheses == targets.open_parentheses  # Otherwise a side may be cut within a gloss.
    return np.where(is_balanced & (abs(without_asides - usual) < abs(whole - usual)), without_asides, whole)


def _is_uneven(sources: Texts, targets: Texts, distances: np.ndarray) -> np.ndarray:
    """Whether the side that is longer than usual has more sentence ends, or the other stops inside parentheses."""
    more_ends = (targets.sentence_ends - sources.sentence_ends) * distances > 0
    return more_ends | ((sources.open_parentheses - targets.open_parentheses) * distances > 0)


def _deviation_scale(sources: Texts, targets: Texts) -> np.ndarray:
    """Short texts vary more. The longer side sets the scale, so that a truncated side gets no extra tolerance."""
    longer = np.maximum(sources.lengths, targets.lengths)
    return (REFERENCE_LENGTH / np.clip(longer, 1, 2 * REFERENCE_LENGTH)) ** 0.25
