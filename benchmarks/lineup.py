"""The decoders that are compared, each in a worker that is started when it is first needed."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from decoders import Pass
from harness import CORES, timed
from subject import Subject
from workers import Worker, in_own_process

PEER_PRECISION = {"auto": "int8", "float32": "float32"}
# CTranslate2's own setting doesn't reach the libraries that do its products.
HELD_TO_AVX2 = {
    "TRANSFORMER_KERNELS": "avx2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}
F32 = {"INFERENCE_PRECISION_HINT": "f32"}
# Each peer that runs through optimum has a decoder, and some variants of it to choose among.
OPTIMUM = {
    "openvino": (
        "decoders.OpenVino",
        {"": {}, ", f32": F32, ", f32 with an f32 cache": F32 | {"KV_CACHE_PRECISION": "f32"}},
    ),
    "onnxruntime": ("decoders.OnnxRuntime", {"": {}}),
}


class Installed(NamedTuple):
    """Where a peer that runs through optimum is."""

    python: Path
    folder: Path  # Its int8 model, which is made if it is missing.


class Replicas(contextlib.ExitStack):
    """Workers that share out the lines, and are called like one. As threads, they would wait for Python's lock."""

    def __init__(self, count: int, make: Callable[[], Worker]) -> None:
        super().__init__()
        self._workers = [self.enter_context(make()) for _ in range(count)]

    def call(self, method: str, lines: Sequence[str], *arguments: Any) -> Pass | None:
        order, count = sorted(range(len(lines)), key=lambda index: len(lines[index])), len(self._workers)
        shares = [order[first::count] for first in range(min(count, len(lines)))]

        def work(worker: Worker, share: list[int]) -> Pass | None:
            return worker.call(method, [lines[index] for index in share], *arguments)

        with ThreadPoolExecutor(count) as threads:
            seconds, passes = timed(lambda: list(threads.map(work, self._workers, shares)))
        if method == "warm_up":
            return None
        texts = {}
        for share, each in zip(shares, passes, strict=True):
            texts |= zip(share, each.texts, strict=True)
        return Pass([texts[index] for index in range(len(lines))], sum(each.tokens for each in passes), seconds)


@dataclass
class Lineup:
    subject: Subject
    precisions: tuple[str, ...]
    plain: bool
    tuned: bool
    converted: Path | None  # CTranslate2's model, which is made if it is missing. None leaves that peer out.
    stack: contextlib.ExitStack  # Ends the workers.
    optimum: dict[str, Installed] = field(default_factory=dict)
    _workers: dict[str, Worker | Replicas] = field(default_factory=dict)

    def ours(self, precision: str) -> dict[str, Worker]:
        paths = {f"ours {precision}": {}}
        if self.plain:
            paths[f"ours {precision}, kernels off"] = {"TRANSFORMER_KERNELS": "off"}
        return {
            name: self._worker(name, "decoders.Ours", self.tuned, precision, environment=environment)
            for name, environment in paths.items()
        }

    def ctranslate2(self, our_precision: str, replicas: int = CORES) -> dict[str, Worker]:
        if self.converted is None:
            return {}
        if not self.converted.exists():
            in_own_process("decoders.convert_for_ctranslate2", self.subject, self.converted)
        precision = PEER_PRECISION[our_precision]
        name = f"ctranslate2 {precision}" + ("" if replicas == CORES else f", {CORES // replicas} threads")
        return {name: self._worker(name, "decoders.CTranslate2", self.tuned, precision, self.converted, replicas)}

    def transformers(self) -> dict[str, Worker]:
        return {"transformers float32": self._worker("transformers float32", "decoders.Transformers")}

    def optimum_variants(self, peer: str) -> dict[str, Callable[[], Replicas]]:
        """Ways to start a peer: with one replica on all the cores, or with one on each. They take much memory."""
        (python, folder), (decoder, variants) = self.optimum[peer], OPTIMUM[peer]
        if not folder.exists():
            # A conversion that fails must not leave a folder that looks whole.
            unfinished = folder.with_name(f"{folder.name}.partial")
            in_own_process(f"decoders.convert_for_{peer}", self.subject, unfinished, python=python)
            unfinished.rename(folder)
        make = partial(Worker, decoder, self.subject, folder=folder, python=python)
        return {
            f"{count} × {CORES // count} threads{name}": partial(
                Replicas, count, partial(make, threads=CORES // count, **settings)
            )
            for count in sorted({1, CORES})
            for name, settings in variants.items()
        }

    def optimum_variant(self, peer: str, variant: str) -> Replicas:
        if (name := f"{peer}, {variant}") not in self._workers:
            self._workers[name] = self.stack.enter_context(self.optimum_variants(peer)[variant]())
        return self._workers[name]

    def _worker(self, name: str, decoder: str, *arguments: Any, **keywords: Any) -> Worker:
        if name not in self._workers:
            self._workers[name] = self.stack.enter_context(Worker(decoder, self.subject, *arguments, **keywords))
        return self._workers[name]
