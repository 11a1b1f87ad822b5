"""What a benchmark finds, which of its settings are best, and its JSON."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from transformer.benchmark.compiled import Bound, Step
from transformer.benchmark.settings import Setting

MIN_P99_SAMPLES = 100  # With fewer, the 99th percentile is only the slowest sample.


@dataclass(frozen=True)
class Spread:
    median: float
    min: float
    max: float
    runs: int

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(statistics.median(values), min(values), max(values), len(values))


@dataclass(frozen=True)
class Speed:
    precision: str
    kernels: str
    tokens_per_second: Spread
    model_flops_per_second: float  # Work on padding isn't counted.
    peak_flops: float
    share_of_peak: float


@dataclass(frozen=True)
class Latency:
    """The time of a training step, or of a request to decode some sentences."""

    median_seconds: float
    p99_seconds: float
    samples: int
    too_few_samples: bool
    request_sentences: int | None

    @classmethod
    def of(cls, seconds: Sequence[float], request_sentences: int | None = None) -> Self:
        # The nearest rank is a time that was seen. Interpolating among few samples would understate the tail.
        p99 = float(np.percentile(seconds, 99, method="inverted_cdf"))
        return cls(statistics.median(seconds), p99, len(seconds), len(seconds) < MIN_P99_SAMPLES, request_sentences)


@dataclass(frozen=True)
class Result:
    """A row of the table. It has either timings or a bound, and may have neither if it is out of memory."""

    setting: Setting
    out_of_memory: bool = False
    precision_used: str | None = None
    memory_bytes: int | None = None
    step: Step | None = None
    speed: Speed | None = None
    latency: Latency | None = None
    sentences_per_second: Spread | None = None
    input_fills_batch: bool | None = None
    task: str | None = None
    batch_size_used: int | None = None
    bound: Bound | None = None
    most_tokens_per_second: float | None = None

    @property
    def tokens_per_second(self) -> float:
        return self.speed.tokens_per_second.median if self.speed else self.most_tokens_per_second or 0

    @property
    def merit(self) -> Spread:
        """Decoding is ranked by sentences, since a precision that made longer outputs would gain in tokens."""
        timed = self.sentences_per_second or (self.speed.tokens_per_second if self.speed else None)
        return timed or Spread.of([self.tokens_per_second])

    def facts(self) -> dict[str, Any]:
        found = asdict(self)
        return {name: value for name, value in (found.pop("setting") | found).items() if value is not None}


def rankings(results: Sequence[Result]) -> dict[str, list[Result]]:
    """For training and for each beam, the settings that fit in memory, with the highest throughput first."""
    ranked: dict[str, list[Result]] = {each.setting.group: [] for each in results}
    for each in sorted(results, key=lambda each: -each.merit.median):
        if not each.out_of_memory:
            ranked[each.setting.group].append(each)
    return ranked


def best(results: Sequence[Result]) -> list[Result]:
    return [ranked[0] for ranked in rankings(results).values() if ranked]


@dataclass(frozen=True)
class Sweep:
    model: str
    device: str
    devices: int
    results: list[Result]
    sentences: int | None = None  # Each timed setting decodes the same ones.
    input: str | None = None
    hlo: str = ""

    @property
    def training(self) -> Result | None:
        """The best of training's settings, or else a compiled one that doesn't fit."""
        return next((each for each in (*best(self.results), *self.results) if each.step), None)

    @property
    def task(self) -> str | None:
        return next((each.task for each in self.results if each.task), None)

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"device": self.device, "devices": self.devices}
        winners, timed = best(self.results), [each for each in self.results if each.speed]
        if (training := self.training) and training.step:
            facts |= asdict(training.step) | (asdict(training.bound) if training.bound else {})
            facts |= {"training": asdict(training.speed)} if training.speed else {}
        if self.sentences:
            beams = {f"beam_{each.setting.beam}": each.speed for each in winners if each.setting.beam}
            facts |= {"input": self.input, "sentences": self.sentences}
            facts["decoding"] = {name: asdict(speed) for name, speed in beams.items() if speed}
            facts["decoding_peak_memory_bytes"] = _most_memory([each for each in timed if each.setting.beam])
        if timed:
            facts["peak_memory_bytes"] = _most_memory(timed)
        return facts | {"settings": [each.facts() | {"best": each in winners} for each in self.results]}


def _most_memory(results: Sequence[Result]) -> int | None:
    return max((each.memory_bytes for each in results if each.memory_bytes), default=None)
