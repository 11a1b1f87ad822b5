"""Decoding on GPUs and TPUs: bfloat16 activations, paged attention and top-k.

Matmul accumulators, norm statistics and logits stay float32. No sum is a scatter-add, whose order on a GPU
isn't deterministic.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from transformer.data.batching import round_up
from transformer.kernels.attention import PagedMask, by_key_value_head, scatter_runs
from transformer.kernels.hardware import Hardware
from transformer.kernels.logits import Candidates, Columns, TokenLists, is_allowed
from transformer.kernels.matmul import einsum, mixed_precision_einsum
from transformer.model import residual
from transformer.model.attention import MASKED, Heads
from transformer.model.config import ModelConfig

# Up to this many beams, a page's matmuls are written as plain sums. cuBLAS would pad them and store their inputs.
FEW_BEAMS = 4
BLOCK = 256  # The vocabulary is reduced in blocks of this many tokens.
WORD_BITS = 32  # A bitset of tokens is an array of uint32 words.

# Keys have the same layout as values. If their entries came last, a GPU's compiler would transpose them at each call.
Pages = Float[Array, "pages heads entries depth"]
Runs = Int[Array, " runs"]
Blocks = Float[Array, "rows blocks block"]
RunningSum = tuple[Array, Array]  # The maximum x so far, and Σ exp(x - maximum).


def matmul(x: Float[Array, "... inputs"], kernel: Float[Array, "outputs inputs"]) -> Float[Array, "... outputs"]:
    rows = x.astype(jnp.bfloat16).reshape(-1, x.shape[-1])
    return mixed_precision_einsum("ri,oi->ro", rows, kernel, jnp.bfloat16).reshape(*x.shape[:-1], -1)


def normalize(x: Array, scale: Array, shift: Array | None, epsilon: float) -> Array:
    """Decoding has no backward pass, so this needs none of the barriers of training's norm, and is one kernel."""
    return residual.normalize(x.astype(jnp.float32), scale, shift, epsilon).astype(jnp.bfloat16)


def logsumexp(x: Float[Array, "... summed"]) -> Float[Array, "..."]:
    """log Σ exp(x) in one pass. The usual implementation reads x twice: for the maximum, and then for the sum."""
    # MASKED replaces -inf, since the difference of two infinities is NaN.
    terms = jnp.maximum(x, MASKED), jnp.ones_like(x)
    maximum, total = jax.lax.reduce(terms, (np.float32(MASKED), np.float32(0)), _merge_sums, [x.ndim - 1])
    return maximum + jnp.log(total)


def _merge_sums(a: RunningSum, b: RunningSum) -> RunningSum:
    maximum = jnp.maximum(a[0], b[0])
    return maximum, a[1] * jnp.exp(a[0] - maximum) + b[1] * jnp.exp(b[0] - maximum)


def empty_pages(config: ModelConfig, dtype: Any, pages: int, entries: int) -> tuple[Pages, Pages]:
    empty: Any = np.broadcast_to(np.zeros((), dtype), (pages, config.key_value_heads, entries, config.head_width))
    return empty, empty


def paged_attention(
    hardware: Hardware, queries: Heads, keys: Pages, values: Pages, mask: PagedMask, scaled: bool
) -> tuple[Heads, None]:
    """`dot_product_attention` for queries of (slots, beams, heads, depth), each over the pages of its slot."""

    def gather_by_slot(per_page: Array, missing: float) -> Float[Array, "slots max_pages ..."]:
        return per_page.at[mask.owned].get(mode="fill", fill_value=missing)

    scores = by_key_value_head(partial(_scores, hardware), queries.swapaxes(1, 2)[mask.owner], keys)
    if scaled:
        scores = scores * queries.shape[-1] ** -0.5
    if mask.bias is not None:
        scores = scores + mask.bias.swapaxes(0, 1)[:, :, None]
    scores = jnp.where(mask.visible[:, None], scores, MASKED)
    # The softmax runs over all the pages of one owner.
    log_normalizers = logsumexp(jnp.moveaxis(gather_by_slot(logsumexp(scores), MASKED), 1, -1))
    # Without the barrier, XLA stores these in float32.
    weights = jax.lax.optimization_barrier(
        jnp.exp(scores - log_normalizers[mask.owner][..., None]).astype(values.dtype)
    )
    per_page = by_key_value_head(partial(_weighted_values, hardware), weights, values).astype(values.dtype)
    return gather_by_slot(per_page, 0).sum(axis=1, dtype=jnp.float32).swapaxes(1, 2), None


def _scores(hardware: Hardware, queries: Float[Array, "pages heads beams depth"], keys: Pages) -> Array:
    if queries.shape[2] > FEW_BEAMS:
        return einsum(hardware, "phbd,phed->phbe", queries, keys)
    return (queries.astype(jnp.float32)[:, :, :, None] * keys[:, :, None]).sum(axis=-1)


def _weighted_values(hardware: Hardware, weights: Float[Array, "pages heads beams entries"], values: Pages) -> Array:
    if weights.shape[2] > FEW_BEAMS:
        return einsum(hardware, "phbe,phed->phbd", weights, values)
    return (weights.astype(jnp.float32)[..., None] * values[:, :, None]).sum(axis=-2)


def store(
    hardware: Hardware, stored: tuple[Pages, Pages], page: Runs, first: Runs, new: tuple[Heads, Heads]
) -> tuple[Pages, Pages]:
    """Write runs of consecutive keys and values to their pages, from entry `first` on.

    A run whose page is out of range is dropped.
    """
    write = _store_by_gather if hardware.is_tpu else scatter_runs
    return write(stored[0], page, first, new[0]), write(stored[1], page, first, new[1])


def store_aligned(
    stored: tuple[Pages, Pages], page: Runs, first: Runs, new: tuple[Heads, Heads]
) -> tuple[Pages, Pages]:
    """A faster `store` for TPUs, if each run has a page to itself and begins at a multiple of its length.

    It gathers one run for each page, where `store` gathers one vector for each entry.
    """
    (pages, _, entries, _), (runs, length, _, _) = stored[0].shape, new[0].shape
    run = _inverse_indices(page, pages)
    is_new = (run < runs)[:, None] & (jnp.arange(entries) // length == first[run][:, None] // length)

    def write(old: Pages, heads: Heads) -> Pages:
        repeated = jnp.tile(heads.astype(old.dtype)[run].swapaxes(1, 2), (1, 1, entries // length, 1))
        return jnp.where(is_new[:, None, :, None], repeated, old)

    return write(stored[0], new[0]), write(stored[1], new[1])


def _store_by_gather(stored: Pages, page: Runs, first: Runs, new: Heads) -> Pages:
    """A TPU turns a scatter of windows into a serial loop, so each entry instead gathers its new or old vector."""
    pages, heads, entries, depth = stored.shape
    vectors = new.astype(stored.dtype).reshape(-1, heads, depth)
    indices = (page * entries + first)[:, None] + jnp.arange(new.shape[1])
    origin = _inverse_indices(indices.ravel(), pages * entries).reshape(pages, entries)
    return jnp.where((origin < len(vectors))[:, None, :, None], vectors[origin].swapaxes(1, 2), stored)


def _inverse_indices(indices: Int[Array, " count"], size: int) -> Int[Array, " size"]:
    """For each number below `size`, return its position in `indices`, or `len(indices)` if it is absent."""
    return jnp.full(size, len(indices)).at[indices].set(jnp.arange(len(indices)), mode="drop")


class SinglePassLogits(NamedTuple):
    """A Prediction for accelerators, where reading the logits takes longer than computing them.

    It never writes to the logits, and all its reductions have one shape, so XLA fuses them into one pass.
    """

    rows: Float[Array, "rows vocab"]

    def candidates(self, count: int, banned: TokenLists, requested: TokenLists, sum_rest: bool = False) -> Candidates:
        rows, vocab = self.rows.shape
        logits = jnp.pad(self.rows, ((0, 0), (0, -vocab % BLOCK)), constant_values=-jnp.inf).reshape(rows, -1, BLOCK)
        listed = _to_bitsets(jnp.hstack([banned, requested]), round_up(vocab, BLOCK))
        is_listed = (listed[..., None] & _bits(jnp.arange(WORD_BITS))) != 0
        rest = jnp.where(is_listed.reshape(logits.shape), -jnp.inf, logits)
        if count == requested.shape[1] == 1:
            tokens, best, requested_logits = _top_1(logits, rest, requested)
        else:
            tokens, best, requested_logits = self._top_k(rest.max(axis=-1), listed, min(count, vocab), requested)
        return Candidates(
            jnp.hstack([tokens, requested]),
            jnp.hstack([best, jnp.where(is_allowed(requested, banned), requested_logits, -jnp.inf)]),
            logsumexp(logsumexp(logits)),
            logsumexp(logsumexp(rest)) if sum_rest else None,
        )

    def logits(self) -> Columns:
        return self.rows.T

    def _top_k(
        self,
        maxima: Float[Array, "rows blocks"],
        listed: UInt32[Array, "rows words"],
        count: int,
        requested: TokenLists,
    ) -> tuple[Array, Array, Array]:
        """The best `count` tokens lie in the `count` blocks with the highest maxima."""
        rows, vocab = self.rows.shape
        blocks = jnp.sort(jax.lax.top_k(maxima, min(count, maxima.shape[1]))[1])  # So that ties go to the lowest id.
        tokens = (blocks[..., None] * BLOCK + jnp.arange(BLOCK)).reshape(rows, -1)
        # The barrier stops XLA from repeating the gather for each use.
        found = jax.lax.optimization_barrier(jnp.take_along_axis(self.rows, jnp.hstack([tokens, requested]), axis=1))
        logits, requested_logits = jnp.split(found, [tokens.shape[1]], axis=1)
        in_rest = (tokens < vocab) & ~_contains(listed, tokens)
        best, indices = jax.lax.top_k(jnp.where(in_rest, logits, -jnp.inf), count)
        return jnp.take_along_axis(tokens, indices, axis=1), best, requested_logits


def _top_1(logits: Blocks, rest: Blocks, requested: TokenLists) -> tuple[Array, Array, Array]:
    """Greedy decoding needs only the best token and a forced one, and so no sorting."""
    ids = jnp.arange(logits[0].size).reshape(logits.shape[1:])
    only_requested = jnp.where(ids == requested[..., None], logits, -jnp.inf)
    # The barrier stops XLA from reducing over the blocks as well, which would take a second pass.
    maxima, indices, requested_logits = jax.lax.optimization_barrier(
        (rest.max(axis=-1), rest.argmax(axis=-1), only_requested.max(axis=-1))
    )
    block = maxima.argmax(axis=1, keepdims=True)
    tokens = block * BLOCK + jnp.take_along_axis(indices, block, axis=1)
    return tokens, maxima.max(axis=1, keepdims=True), requested_logits.max(axis=1, keepdims=True)


def _to_bitsets(tokens: TokenLists, size: int) -> UInt32[Array, "rows words"]:
    in_word = tokens[:, None] // WORD_BITS == jnp.arange(size // WORD_BITS)[:, None]
    return jax.lax.reduce(jnp.where(in_word, _bits(tokens)[:, None], 0), np.uint32(0), jax.lax.bitwise_or, [2])


def _contains(bitsets: UInt32[Array, "rows words"], tokens: TokenLists) -> Bool[Array, "rows listed"]:
    return (jnp.take_along_axis(bitsets, tokens // WORD_BITS, axis=1) & _bits(tokens)) != 0


def _bits(tokens: Int[Array, "..."]) -> UInt32[Array, "..."]:
    return np.uint32(1) << (tokens % WORD_BITS).astype(jnp.uint32)
