"""The native form of each operation of decoding."""

import functools
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, Bool, Float

from transformer.kernels.cpu import attention
from transformer.kernels.cpu.library import Library
from transformer.kernels.cpu.prediction import PackedTable, RunningBest, pack_table
from transformer.kernels.cpu.products import Packed, pack, product
from transformer.kernels.forms import Kernels
from transformer.kernels.hardware import Hardware
from transformer.model.attention import Attention, KeysAndValues
from transformer.model.config import ModelConfig

Live = Bool[Array, "..."] | None  # Which rows of an input count. The others get zeros. None is all.


@dataclass(frozen=True)
class NativeKernels:
    """What Kernels is for XLA's own forms. Its products take only what `converted` has made."""

    hardware: Hardware
    precision: str  # "float32" or "int8".
    library: Library
    attends: bool  # Whether the heads have a depth that native attention takes.
    joins_projections: ClassVar[bool] = False
    skips_idle_rows: ClassVar[bool] = True

    @property
    def description(self) -> str:
        return self.library.description

    @property
    def attention_dtype(self) -> Any:
        """Of the cache."""
        return np.int8 if self.attends and self.precision == "int8" else np.float32

    def with_threads(self, threads: int) -> "NativeKernels":
        return replace(self, library=replace(self.library, threads=threads))

    def converted(self, kernel: Float[np.ndarray, "outputs inputs"]) -> Packed:
        return pack(self.library, self.precision, kernel)

    def converted_output(self, kernel: Float[np.ndarray, "vocab width"]) -> PackedTable:
        return pack_table(self.library, self.precision, kernel)

    def product(self, x: Float[Array, "... inputs"], kernel: Packed, live: Live = None) -> Float[Array, "... outputs"]:
        return product(self.library, *_rows(x, live), kernel).reshape(*x.shape[:-1], -1)

    def attention(self, live: Live = None) -> Attention:
        if self.attends:
            return functools.partial(attention.row_attention, self.library, live)
        return self._plain.attention()

    def empty_pages(self, config: ModelConfig, count: int, entries: int) -> tuple[Any, Any]:
        if not self.attends:
            return self._plain.empty_pages(config, count, entries)
        pages = attention.empty_pages(self.attention_dtype, count, entries, config.heads, config.head_width)
        return pages, pages

    def store(self, stored: tuple[Any, Any], page: Array, first: Array, new: KeysAndValues) -> tuple[Any, Any]:
        if not self.attends:
            return self._plain.store(stored, page, first, new)
        (keys, values), entries = stored, page * stored[0].shape[1] + first
        write = functools.partial(attention.store, self.library)
        return write(keys, entries, new[0]), write(values, entries, new[1])

    def paged_attention(self, live: Any) -> Any:
        if self.attends:
            return functools.partial(attention.paged_attention, self.library, live)
        return self._plain.paged_attention(live)

    def output_layer(self, x: Array, kernel: PackedTable, bias: Array | None) -> Float[Array, "... vocab"]:
        return self.prediction(x, kernel, bias).rows_of_logits().reshape(*x.shape[:-1], -1)

    def prediction(self, x: Array, kernel: PackedTable, bias: Array | None, live: Live = None) -> RunningBest:
        return RunningBest(self.library, *_rows(x, live), kernel, bias)

    @property
    def _plain(self) -> Kernels:
        return Kernels(self.hardware, "float32")


def _rows(x: Array, live: Live) -> tuple[Array, Any]:
    rows = x.reshape(-1, x.shape[-1])
    return rows, np.ones(len(rows), bool) if live is None else live.reshape(len(rows))
