"""Counts of the work in a step, and the rates that follow from them."""

import time
from typing import NamedTuple

import numpy as np

from transformer.model.config import ModelConfig


class Work(NamedTuple):
    """Real tokens only, and the places that rows had for them."""

    source_tokens: int = 0
    target_tokens: int = 0
    places: int = 0
    flops: float = 0.0


def step_work(
    config: ModelConfig,
    sources: np.ndarray,
    targets: np.ndarray,
    places: int,
    passes: tuple[float, float, float] = (3, 3, 3),
) -> Work:
    """From the lengths of the step's sentences. A multiply-add is 2 FLOPs.

    The encoder, the decoder and the output layer each cost so many `passes`: unless frozen, one forward and two back.
    """
    sources, targets = sources.astype(np.float64), targets.astype(np.float64)
    inner = config.heads * config.head_width
    projection = config.width * inner
    feed_forward = (3 if config.gated else 2) * config.width * config.feed_forward
    encoder = sources * (4 * projection + feed_forward + 2 * inner * sources)
    decoder = targets * (6 * projection + feed_forward + inner * (targets + 2 * sources)) + sources * 2 * projection
    output = targets * config.width * config.vocab_size
    forward = config.encoder_layers * encoder.sum(), config.decoder_layers * decoder.sum(), output.sum()
    return Work(int(sources.sum()), int(targets.sum()), places, 2 * float(np.dot(passes, forward)))


class Meter:
    """Rates since the last reset."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._work, self._since = Work(), time.perf_counter()

    def add(self, work: Work) -> None:
        self._work = Work._make(map(sum, zip(self._work, work, strict=True)))

    def exclude(self, seconds: float) -> None:
        self._since += seconds

    def rates(self) -> dict[str, float]:
        work, seconds = self._work, time.perf_counter() - self._since
        return {
            "tokens_per_second": work.target_tokens / seconds,
            "padding_share": 1 - (work.source_tokens + work.target_tokens) / work.places,
            "model_flops_per_second": work.flops / seconds,
        }
