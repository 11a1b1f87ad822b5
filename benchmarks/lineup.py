"""The decoders that are compared, each in a worker that is started when it is first needed."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness import CORES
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


@dataclass
class Lineup:
    subject: Subject
    precisions: tuple[str, ...]
    plain: bool
    tuned: bool
    converted: Path | None  # CTranslate2's model, which is made if it is missing. None leaves that peer out.
    stack: contextlib.ExitStack  # Ends the workers.
    _workers: dict[str, Worker] = field(default_factory=dict)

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

    def _worker(self, name: str, decoder: str, *arguments: Any, **keywords: Any) -> Worker:
        if name not in self._workers:
            self._workers[name] = self.stack.enter_context(Worker(decoder, self.subject, *arguments, **keywords))
        return self._workers[name]
