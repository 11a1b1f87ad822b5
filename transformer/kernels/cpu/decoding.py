"""The native backend for decoding: packed matmuls, top-k and paged attention.

These kernels skip the rows that aren't live, and attention reads only the keys that a query can see.
A skipped row, or a query that sees no key, gets zeros.
"""

import ctypes
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from transformer.data.batching import round_up
from transformer.kernels.attention import PagedMask
from transformer.kernels.backend import XlaBackend
from transformer.kernels.cpu.library import Library, load_library
from transformer.kernels.hardware import Hardware
from transformer.kernels.logits import Candidates, Columns, TokenLists
from transformer.model.attention import Attention, Heads, KeysAndValues, repeat_kv
from transformer.model.config import ModelConfig
from transformer.model.masks import Mask
from transformer.parallel.devices import aligned_empty

HEADS_PER_VECTOR = 8

Pages = Shaped[Array, "pages entries size"]  # source/entries.h describes an entry.
Live = Bool[Array, "..."] | None  # The rows of an input that need computing. None means all of them.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedKernel:
    """A kernel packed into panels. In int8, it is `output_scale[:, None] * integers * input_scale`."""

    values: Any  # (panels, words, outputs in a panel, inputs in a word). A word is a float, or four bytes.
    input_scale: Any
    output_scale: Any
    totals: Any  # The sum of each output's integers.
    shape: tuple[int, int] = field(metadata={"static": True})  # The shape before packing.

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.values, self.input_scale, self.output_scale, self.totals


def pack(library: Library, precision: str, kernel: np.ndarray, mean: np.ndarray | None = None) -> PackedKernel:
    """Pack a kernel for `matmul`. In int8, `mean` is subtracted from its rows first."""
    (outputs, inputs), panel = kernel.shape, library.instruction_set.panel
    dtype, inputs_per_word = (np.int8, 4) if precision == "int8" else (np.float32, 1)
    padded_outputs = round_up(outputs, panel)
    packed = PackedKernel(
        aligned_empty((padded_outputs // panel, math.ceil(inputs / inputs_per_word), panel, inputs_per_word), dtype),
        aligned_empty((inputs,), np.float32),
        aligned_empty((padded_outputs,), np.float32),
        aligned_empty((padded_outputs,), np.int32),
        (outputs, inputs),
    )
    for array in (packed.values[-1], *packed.arrays[1:]):  # The last panel may be partly padding.
        array.fill(0)
    operands = [np.ascontiguousarray(each, np.float32) for each in (kernel, np.zeros(inputs) if mean is None else mean)]
    # These are the fields of Packing, in source/packing.h.
    fields = [*(each.ctypes.data for each in operands), outputs, inputs, *(each.ctypes.data for each in packed.arrays)]
    packing = (ctypes.c_int64 * len(fields))(*fields)
    load_library(library.instructions).functions.transformer_pack(packing, precision == "int8")
    return packed


def matmul(
    library: Library, rows: Float[Array, "rows inputs"], live: Bool[Array, " rows"], kernel: PackedKernel
) -> Float[Array, "rows outputs"]:
    result = jax.ShapeDtypeStruct((len(rows), kernel.shape[0]), jnp.float32)
    return library.call("matmul", result, rows, live, *kernel.arrays)


class PackedTable(NamedTuple):
    """An output layer's kernel, as `mean + centered`. In int8, the mean row would use up most of the bits."""

    centered: PackedKernel
    mean: Any
    exact: Any  # The float32 kernel, for rescoring the best candidates.

    @property
    def shape(self) -> tuple[int, int]:
        return self.centered.shape


def pack_table(library: Library, precision: str, table: np.ndarray) -> PackedTable:
    mean = table.mean(axis=0) if precision == "int8" else np.zeros(table.shape[1], np.float32)
    return PackedTable(pack(library, precision, table, mean), mean, table)


class StreamingTopK(NamedTuple):
    """A Prediction that keeps only each row's best tokens as it computes the logits, then rescores them in float32.

    A row that isn't live has no candidates.
    """

    library: Library
    rows: Float[Array, "rows width"]
    live: Bool[Array, " rows"]
    packed: PackedTable
    bias: Float[Array, " vocab"] | None

    def candidates(self, count: int, banned: TokenLists, requested: TokenLists, sum_rest: bool = False) -> Candidates:
        rows, vocab = len(self.rows), self.packed.shape[0]
        count, padded_vocab = min(count, vocab), len(self.packed.centered.output_scale)
        bias: Any = np.where(np.arange(padded_vocab) < vocab, 0, -np.inf).astype(np.float32)
        if self.bias is not None:
            bias = jnp.pad(self.bias, (0, padded_vocab - vocab), constant_values=-jnp.inf)
        results = (
            jax.ShapeDtypeStruct((rows, count), jnp.int32),
            jax.ShapeDtypeStruct((rows, count + requested.shape[1]), jnp.float32),
            jax.ShapeDtypeStruct((rows, 2), jnp.float32),
        )
        table = self.packed
        arrays = self.rows, self.live, banned, requested, table.exact, table.mean, bias, *table.centered.arrays
        tokens, logits, log_normalizers = self.library.call("candidates", results, *arrays)
        rest = log_normalizers[:, 1] if sum_rest else None
        return Candidates(jnp.hstack([tokens, requested]), logits, log_normalizers[:, 0], rest)

    def logits(self) -> Columns:
        return self.logit_rows().T

    def exact_logits(self, tokens: TokenLists) -> Float[Array, "rows listed"]:
        logits = (self.packed.exact[tokens] * self.rows[:, None]).sum(axis=-1)
        return logits if self.bias is None else logits + self.bias[tokens]

    def logit_rows(self) -> Float[Array, "rows vocab"]:
        logits = self.centered_logits() + self.mean_logit()
        return logits if self.bias is None else logits + self.bias

    def centered_logits(self) -> Float[Array, "rows vocab"]:
        """The logits before the bias and `mean_logit` are added."""
        return matmul(self.library, self.rows, self.live, self.packed.centered)

    def mean_logit(self) -> Float[Array, "rows 1"]:
        return (self.rows @ self.packed.mean)[:, None]


def mixture_top_k(
    library: Library,
    logits: Sequence[Float[Array, "rows vocab"]],
    biases: Sequence[Float[Array, " vocab"] | None],
    live: Bool[Array, " rows"],
    excluded: TokenLists,
    count: int,
) -> tuple[TokenLists, Float[Array, "members rows"], Float[Array, " rows"]]:
    """Rank the tokens that aren't excluded by the sum of each member's softmax(logits + bias).

    Returns the best `count` of them, each member's logsumexp, and the total over all tokens that aren't excluded.
    """
    results = (
        jax.ShapeDtypeStruct((len(live), count), jnp.int32),
        jax.ShapeDtypeStruct((len(logits), len(live)), jnp.float32),
        jax.ShapeDtypeStruct((len(live),), jnp.float32),
    )
    members = [(each, _or_empty(bias)) for each, bias in zip(logits, biases, strict=True)]
    return library.call("mixture", results, live, excluded, *itertools.chain(*members))


def supports_head_width(head_width: int) -> bool:
    """Native attention reads a head eight floats at a time."""
    return head_width % 8 == 0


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
    keys, values = repeat_kv(queries, keys, values)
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
    scales = 4 * heads if dtype == np.int8 else 0
    return np.broadcast_to(np.zeros((), dtype), (count, entries, heads * depth + scales))


def store(library: Library, pages: Pages, entries: Int[Array, " runs"], runs: Heads) -> Pages:
    """Write each run in place, from an entry counted across all the pages. A run that is out of range is dropped."""
    return library.call("store", _like(pages), pages, runs, entries, input_output_aliases={0: 0})


def _scale(queries: Heads, scaled: bool) -> np.ndarray:
    return np.array([queries.shape[-1] ** -0.5 if scaled else 1], np.float32)


def _heads_last(bias: Array | None) -> Array:
    if bias is not None:
        bias = jnp.pad(jnp.moveaxis(bias, 0, -1), ((0, 0), (0, 0), (0, -len(bias) % HEADS_PER_VECTOR)))
    return _or_empty(bias)


def _or_empty(array: Array | None) -> Array:
    # An empty numpy array inside pmap crashes the compiler of jax 0.11.2.
    return jnp.zeros(0, jnp.float32) if array is None else array


def _like(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


@dataclass(frozen=True)
class NativeBackend:
    """The native counterpart of XlaBackend, for decoding. Its matmuls take only converted kernels."""

    hardware: Hardware
    precision: str  # "float32" or "int8".
    library: Library
    native_attention: bool  # False if the native kernel doesn't support the head width.
    fuses_qkv: ClassVar[bool] = False
    skips_idle_rows: ClassVar[bool] = True

    @property
    def description(self) -> str:
        return self.library.description

    @property
    def attention_dtype(self) -> Any:
        """The type of the KV cache."""
        return np.int8 if self.native_attention and self.precision == "int8" else np.float32

    def with_threads(self, threads: int) -> "NativeBackend":
        return replace(self, library=replace(self.library, threads=threads))

    def convert_kernel(self, kernel: Float[np.ndarray, "outputs inputs"]) -> PackedKernel:
        return pack(self.library, self.precision, kernel)

    def convert_output_kernel(self, kernel: Float[np.ndarray, "vocab width"]) -> PackedTable:
        return pack_table(self.library, self.precision, kernel)

    def matmul(
        self, x: Float[Array, "... inputs"], kernel: PackedKernel, live: Live = None
    ) -> Float[Array, "... outputs"]:
        return matmul(self.library, *_rows(x, live), kernel).reshape(*x.shape[:-1], -1)

    def attention(self, live: Live = None) -> Attention:
        if self.native_attention:
            return functools.partial(row_attention, self.library, live)
        return self._fallback.attention()

    def empty_pages(self, config: ModelConfig, count: int, entries: int) -> tuple[Any, Any]:
        if not self.native_attention:
            return self._fallback.empty_pages(config, count, entries)
        pages = empty_pages(self.attention_dtype, count, entries, config.key_value_heads, config.head_width)
        return pages, pages

    def store(self, stored: tuple[Any, Any], page: Array, first: Array, new: KeysAndValues) -> tuple[Any, Any]:
        if not self.native_attention:
            return self._fallback.store(stored, page, first, new)
        (keys, values), entries = stored, page * stored[0].shape[1] + first
        write = functools.partial(store, self.library)
        return write(keys, entries, new[0]), write(values, entries, new[1])

    def paged_attention(self, live: Any) -> Any:
        if self.native_attention:
            return functools.partial(paged_attention, self.library, live)
        return self._fallback.paged_attention(live)

    def output_layer(self, x: Array, kernel: PackedTable, bias: Array | None) -> Float[Array, "... vocab"]:
        return self.prediction(x, kernel, bias).logit_rows().reshape(*x.shape[:-1], -1)

    def prediction(self, x: Array, kernel: PackedTable, bias: Array | None, live: Live = None) -> StreamingTopK:
        return StreamingTopK(self.library, *_rows(x, live), kernel, bias)

    @property
    def _fallback(self) -> XlaBackend:
        return XlaBackend(self.hardware, "float32")


def _rows(x: Array, live: Live) -> tuple[Array, Any]:
    rows = x.reshape(-1, x.shape[-1])
    return rows, np.ones(len(rows), bool) if live is None else live.reshape(len(rows))
