"""The native backend for decoding: packed matmuls, top-k and paged attention."""

import ctypes
import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from transformer.data.batching import round_up
from transformer.kernels.attention import PagedMask
from transformer.kernels.backend import XlaBackend
from transformer.kernels.cpu.library import Library, loaded
from transformer.kernels.hardware import Hardware
from transformer.kernels.logits import Candidates, Columns, TokenLists
from transformer.model.attention import Attention, Heads, KeysAndValues
from transformer.model.config import ModelConfig
from transformer.model.masks import Mask
from transformer.parallel.devices import aligned_empty

DEPTH_MULTIPLE = HEADS_IN_A_VECTOR = 8
Pages = Shaped[Array, "pages entries size"]  # source/entries.h describes an entry.

Live = Bool[Array, "..."] | None  # Which rows of an input count. The others get zeros. None is all.


# Weights packed into panels, and the product that skips idle rows.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A kernel. In 8 bits, it is `output_scale[:, None] * whole numbers * input_scale`."""

    values: Any  # (panels, words, outputs in a panel, inputs in a word). A word is a float, or four bytes.
    input_scale: Any
    output_scale: Any
    totals: Any  # Of each output's whole numbers.
    shape: tuple[int, int] = field(metadata={"static": True})  # The kernel's.

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.values, self.input_scale, self.output_scale, self.totals


def pack(library: Library, precision: str, kernel: np.ndarray, mean: np.ndarray | None = None) -> Packed:
    """In 8 bits, it is `kernel - mean` that is packed."""
    (outputs, inputs), panel = kernel.shape, library.instruction_set.panel
    dtype, in_word = (np.int8, 4) if precision == "int8" else (np.float32, 1)
    places = round_up(outputs, panel)
    packed = Packed(
        aligned_empty((places // panel, math.ceil(inputs / in_word), panel, in_word), dtype),
        aligned_empty((inputs,), np.float32),
        aligned_empty((places,), np.float32),
        aligned_empty((places,), np.int32),
        (outputs, inputs),
    )
    for array in (packed.values[-1], *packed.arrays[1:]):  # The last panel may have unused places.
        array.fill(0)
    given = [np.ascontiguousarray(each, np.float32) for each in (kernel, np.zeros(inputs) if mean is None else mean)]
    # The fields of source/packing.h's Packing.
    words = [*(each.ctypes.data for each in given), outputs, inputs, *(each.ctypes.data for each in packed.arrays)]
    loaded(library.instructions).functions.transformer_pack((ctypes.c_int64 * len(words))(*words), precision == "int8")
    return packed


def matmul(
    library: Library, rows: Float[Array, "rows inputs"], live: Bool[Array, " rows"], kernel: Packed
) -> Float[Array, "rows outputs"]:
    """A row that isn't live costs nothing, and gets zeros."""
    result = jax.ShapeDtypeStruct((len(rows), kernel.shape[0]), jnp.float32)
    return library.call("product", result, rows, live, *kernel.arrays)


# The output layer that keeps only each row's best candidates, and scores them again in float32.


class PackedTable(NamedTuple):
    """An output layer's kernel, as `mean + rest`. In 8 bits, what all tokens share would use up most of the bits."""

    rest: Packed
    mean: Any
    exact: Any  # The kernel itself, from which the best candidates are scored again.

    @property
    def shape(self) -> tuple[int, int]:
        return self.rest.shape


def pack_table(library: Library, precision: str, table: np.ndarray) -> PackedTable:
    mean = table.mean(axis=0) if precision == "int8" else np.zeros(table.shape[1], np.float32)
    return PackedTable(pack(library, precision, table, mean), mean, table)


class StreamingTopK(NamedTuple):
    """A Prediction. A row that isn't live has no candidates."""

    library: Library
    rows: Float[Array, "rows width"]
    live: Bool[Array, " rows"]
    packed: PackedTable
    bias: Float[Array, " vocab"] | None

    def candidates(self, count: int, banned: TokenLists, named: TokenLists, sums_unnamed: bool = False) -> Candidates:
        rows, vocab = len(self.rows), self.packed.shape[0]
        count, places = min(count, vocab), len(self.packed.rest.output_scale)
        bias: Any = np.where(np.arange(places) < vocab, 0, -np.inf).astype(np.float32)
        if self.bias is not None:
            bias = jnp.pad(self.bias, (0, places - vocab), constant_values=-jnp.inf)
        results = (
            jax.ShapeDtypeStruct((rows, count), jnp.int32),
            jax.ShapeDtypeStruct((rows, count + named.shape[1]), jnp.float32),
            jax.ShapeDtypeStruct((rows, 2), jnp.float32),
        )
        arrays = (
            self.rows,
            self.live,
            banned,
            named,
            self.packed.exact,
            self.packed.mean,
            bias,
            *self.packed.rest.arrays,
        )
        tokens, logits, log_normalizers = self.library.call("candidates", results, *arrays)
        unnamed = log_normalizers[:, 1] if sums_unnamed else None
        return Candidates(jnp.hstack([tokens, named]), logits, log_normalizers[:, 0], unnamed)

    def logits(self) -> Columns:
        return self.rows_of_logits().T

    def rows_of_logits(self) -> Float[Array, "rows vocab"]:
        logits = matmul(self.library, self.rows, self.live, self.packed.rest) + (self.rows @ self.packed.mean)[:, None]
        return logits if self.bias is None else logits + self.bias


# Attention that reads only what each query can see. A query that isn't live, or sees nothing, gets zeros.


def row_attention(
    library: Library,
    live: Bool[Array, "batch queries"] | None,
    queries: Heads,
    keys: Heads,
    values: Heads,
    mask: Mask,
    scaled: bool,
) -> tuple[Heads, None]:
    live = jnp.ones(queries.shape[:2], bool) if live is None else live
    return library.call("row_attention", _like(queries), *row_operands(queries, keys, values, mask, scaled), live), None


def row_operands(queries: Heads, keys: Heads, values: Heads, mask: Mask, scaled: bool) -> tuple[Any, ...]:
    visible = jnp.broadcast_to(mask.visible, (len(queries), 1, queries.shape[1], keys.shape[1]))
    return queries, keys, values, _scale(queries, scaled), visible, _heads_last(mask.bias)


def paged_attention(
    library: Library,
    live: Bool[Array, "slots beams"],
    queries: Heads,
    keys: Pages,
    values: Pages,
    mask: PagedMask,
    scaled: bool,
) -> tuple[Heads, None]:
    arrays = queries, keys, values, _scale(queries, scaled), live, mask.owner, mask.visible, _heads_last(mask.bias)
    return library.call("paged_attention", _like(queries), *arrays), None


def empty_pages(dtype: Any, count: int, entries: int, heads: int, depth: int) -> np.ndarray:
    scales = 4 * round_up(heads, HEADS_IN_A_VECTOR) if dtype == np.int8 else 0
    return np.broadcast_to(np.zeros((), dtype), (count, entries, heads * depth + scales))


def store(library: Library, pages: Pages, entries: Int[Array, " runs"], runs: Heads) -> Pages:
    """Write each run in place, from its entry on, counting through the pages. Those past the end are dropped."""
    return library.call("store", _like(pages), pages, runs, entries, input_output_aliases={0: 0})


def _scale(queries: Heads, scaled: bool) -> np.ndarray:
    return np.array([queries.shape[-1] ** -0.5 if scaled else 1], np.float32)


def _heads_last(bias: Array | None) -> Any:
    if bias is None:
        return np.zeros(0, np.float32)
    return jnp.pad(jnp.moveaxis(bias, 0, -1), ((0, 0), (0, 0), (0, -len(bias) % HEADS_IN_A_VECTOR)))


def _like(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


# The native form of each operation of decoding.


@dataclass(frozen=True)
class NativeBackend:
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

    def with_threads(self, threads: int) -> "NativeBackend":
        return replace(self, library=replace(self.library, threads=threads))

    def converted(self, kernel: Float[np.ndarray, "outputs inputs"]) -> Packed:
        return pack(self.library, self.precision, kernel)

    def converted_output(self, kernel: Float[np.ndarray, "vocab width"]) -> PackedTable:
        return pack_table(self.library, self.precision, kernel)

    def matmul(self, x: Float[Array, "... inputs"], kernel: Packed, live: Live = None) -> Float[Array, "... outputs"]:
        return matmul(self.library, *_rows(x, live), kernel).reshape(*x.shape[:-1], -1)

    def attention(self, live: Live = None) -> Attention:
        if self.attends:
            return functools.partial(row_attention, self.library, live)
        return self._plain.attention()

    def empty_pages(self, config: ModelConfig, count: int, entries: int) -> tuple[Any, Any]:
        if not self.attends:
            return self._plain.empty_pages(config, count, entries)
        pages = empty_pages(self.attention_dtype, count, entries, config.heads, config.head_width)
        return pages, pages

    def store(self, stored: tuple[Any, Any], page: Array, first: Array, new: KeysAndValues) -> tuple[Any, Any]:
        if not self.attends:
            return self._plain.store(stored, page, first, new)
        (keys, values), entries = stored, page * stored[0].shape[1] + first
        write = functools.partial(store, self.library)
        return write(keys, entries, new[0]), write(values, entries, new[1])

    def paged_attention(self, live: Any) -> Any:
        if self.attends:
            return functools.partial(paged_attention, self.library, live)
        return self._plain.paged_attention(live)

    def output_layer(self, x: Array, kernel: PackedTable, bias: Array | None) -> Float[Array, "... vocab"]:
        return self.prediction(x, kernel, bias).rows_of_logits().reshape(*x.shape[:-1], -1)

    def prediction(self, x: Array, kernel: PackedTable, bias: Array | None, live: Live = None) -> StreamingTopK:
        return StreamingTopK(self.library, *_rows(x, live), kernel, bias)

    @property
    def _plain(self) -> XlaBackend:
        return XlaBackend(self.hardware, "float32")


def _rows(x: Array, live: Live) -> tuple[Array, Any]:
    rows = x.reshape(-1, x.shape[-1])
    return rows, np.ones(len(rows), bool) if live is None else live.reshape(len(rows))
