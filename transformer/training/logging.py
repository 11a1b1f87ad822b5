"""The run's logs: throughput, `metrics.jsonl`, TensorBoard events and a picture of the curves."""

import contextlib
import importlib.util
import io
import json
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from transformer import buckets
from transformer.errors import os_errors_for
from transformer.evaluation import SCORE_TITLES
from transformer.files import write_atomically
from transformer.model.config import ModelConfig
from transformer.terminal import note
from transformer.training.record import ValidationScores
from transformer.training.spec import Callback

METRICS = "metrics.jsonl"
SECONDS_BETWEEN_UPLOADS = 60


class Work(NamedTuple):
    """The work in one or more steps. Only `padded_tokens` counts padding."""

    source_tokens: int = 0
    target_tokens: int = 0
    padded_tokens: int = 0
    flops: float = 0.0


def step_work(
    config: ModelConfig,
    sources: np.ndarray,
    targets: np.ndarray,
    padded_tokens: int,
    multipliers: tuple[float, float, float] = (3, 3, 3),
) -> Work:
    """Count a step's work from the lengths of its sentences. A multiply-add is 2 FLOPs.

    `multipliers` scale the forward FLOPs of the encoder, the decoder and the output layer. Each is 3 for a part that is
    fully trained, since the backward pass costs twice as much as the forward pass.
    """
    sources, targets = sources.astype(np.float64), targets.astype(np.float64)
    inner = config.heads * config.head_width
    projection, keys_and_values = config.width * inner, 2 * config.width * config.key_value_heads * config.head_width
    feed_forward = (3 if config.gated else 2) * config.width * config.feed_forward
    encoder = sources * (2 * projection + keys_and_values + feed_forward + 2 * inner * sources)
    decoder = targets * (4 * projection + keys_and_values + feed_forward + inner * (targets + 2 * sources))
    decoder += sources * keys_and_values
    output = targets * config.width * config.vocab_size
    forward = config.encoder_layers * encoder.sum(), config.decoder_layers * decoder.sum(), output.sum()
    return Work(int(sources.sum()), int(targets.sum()), padded_tokens, 2 * float(np.dot(multipliers, forward)))


class ThroughputMeter:
    """Measures throughput since the last reset."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._work, self._since = Work(), time.perf_counter()

    def add(self, work: Work) -> None:
        self._work = Work._make(map(sum, zip(self._work, work, strict=True)))

    def exclude(self, seconds: float) -> None:
        self._since += seconds

    def throughput(self) -> dict[str, float]:
        work, seconds = self._work, time.perf_counter() - self._since
        return {
            "tokens_per_second": work.target_tokens / seconds,
            "padding_share": 1 - (work.source_tokens + work.target_tokens) / work.padded_tokens,
            "model_flops_per_second": work.flops / seconds,
        }


class MetricsLogger:
    """A bucket can't append. So a run in one keeps its logs on the local disk, and uploads them from time to time."""

    def __init__(
        self,
        folder: Path,
        resumed_step: int,
        set_names: Sequence[str],
        metric: str | None = "bleu",
        callbacks: Sequence[Callback] = (),
    ) -> None:
        """Lines past `resumed_step` are dropped, since those steps are about to be run again.

        `set_names` names the validation sets. The first name may be empty. `metric` is the score to draw, if any.
        """
        self._folder, self._set_names, self._metric, self._callbacks = folder, set_names, metric, callbacks
        self._stack = contextlib.ExitStack()
        self._local = self._stack.enter_context(buckets.on_local_disk(folder, [METRICS]))
        self._path = self._local / METRICS
        self._uploaded_at, self._has_changed = time.monotonic(), True
        self._rewrite([line for line in _read_metrics(self._path) if line["step"] <= resumed_step])
        self._events = None
        if all(map(importlib.util.find_spec, ("tensorboardX", "matplotlib"))):
            self._events = _TensorBoardWriter(self._local / "tensorboard", resumed_step + 1)
            self._stack.callback(self._events.close)
        else:
            note('For TensorBoard events and curves.png, install the plots extra: pip install ".[plots]"')

    def write(self, step: int, **values: float) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        line = {"step": step} | dict.fromkeys(values) | finite  # JSON has no NaN.
        self._lines.append(line)
        with os_errors_for(self._path), self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        if self._events:
            self._events.add(step, finite)
        self._has_changed = True
        if "valid_loss" in line or time.monotonic() - self._uploaded_at >= SECONDS_BETWEEN_UPLOADS:
            self.flush()
        for callback in self._callbacks:
            callback(dict(line))

    def flush(self) -> None:
        """Call this before a step is saved, since a resumed run never logs the steps before its checkpoint again."""
        if not buckets.is_bucket(self._folder):
            return
        buckets.check_lock(self._folder)
        if self._has_changed:
            for file in (self._path, *self._local.glob("tensorboard/*")):
                buckets.upload(file, self._folder / file.relative_to(self._local))
        self._uploaded_at, self._has_changed = time.monotonic(), False

    def write_validation(self, step: int, scores: Sequence[ValidationScores]) -> None:
        # A run that was killed just after it logged this step's scores validates that step again.
        if self._lines and self._lines[-1]["step"] == step and "valid_loss" in self._lines[-1]:
            self._rewrite(self._lines[:-1])
        named = [(f"/{name}", each) for name, each in zip(self._set_names, scores, strict=True) if name]
        sets = [("", scores[0]), *named]
        self.write(
            step, **{f"valid_{key}{name}": value for name, each in sets for key, value in each.measured().items()}
        )

    def _rewrite(self, lines: list[dict[str, Any]]) -> None:
        self._lines = lines
        write_atomically(self._path, "".join(json.dumps(line) + "\n" for line in lines).encode())

    def draw(self) -> None:
        if not self._events:
            return
        from matplotlib.figure import Figure

        figure = Figure(figsize=(10, 3.8))
        panels = {"Loss per token": self._curves("valid_loss") | {"loss": "training, smoothed labels"}}
        if self._metric:
            panels[f"{SCORE_TITLES[self._metric]}, greedy"] = self._curves(f"valid_{self._metric}")
        for place, (title, curves) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), place)
            for name, label in curves.items():
                lines = [line for line in self._lines if line.get(name) is not None]
                marker = "" if name == "loss" else "o"
                axes.plot([line["step"] for line in lines], [line[name] for line in lines], marker=marker, label=label)
            axes.set(title=title, xlabel="step")
            if curves:
                axes.legend()
        figure.subplots_adjust(left=0.06, right=0.98, bottom=0.14)
        picture = io.BytesIO()
        figure.savefig(picture, format="png")
        write_atomically(self._folder / "curves.png", picture.getvalue())

    def _curves(self, field: str) -> dict[str, str]:
        """Map the key of each validation set's `field` in the metrics to the label of its curve."""
        names = enumerate(self._set_names)
        return {(f"{field}/{name}" if index else field): name or "validation" for index, name in names}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        # After an error, the last lines may explain it, but a failure to upload them must not hide it.
        with self._stack, contextlib.suppress(*([Exception] if error_type else [])):
            self.flush()


class _TensorBoardWriter:
    """Writes events directly. SummaryWriter uses a thread, which dies on a full disk and leaves the run hanging."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        folder.mkdir(exist_ok=True)
        self._folder, self._writer = folder, EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        self._write(first_step, session_log={"status": "START"})  # TensorBoard then hides older events past it.

    def add(self, step: int, values: dict[str, float]) -> None:
        self._write(step, summary={"value": [{"tag": name, "simple_value": value} for name, value in values.items()]})

    def close(self) -> None:
        with contextlib.suppress(OSError):  # The write that failed has been reported.
            self._writer.close()

    def _write(self, step: int, **contents: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with os_errors_for(self._folder):
            self._writer.write_event(Event(step=step, wall_time=time.time(), **contents))
            self._writer.flush()


def _read_metrics(path: Path) -> list[dict[str, Any]]:
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):  # A kill may have cut the last line short.
            lines.append(json.loads(text))
    return lines
