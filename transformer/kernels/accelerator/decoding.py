"""Decoding on GPUs and TPUs: bfloat16 activations, paged attention and top-k."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from transformer.data.batching import round_up
from transformer.kernels.attention import PagedMask, scattered
from transformer.kernels.hardware import Hardware
from transformer.kernels.logits import NO_TOKEN, Candidates, Columns, TokenLists
from transformer.kernels.matmul import einsum, summed_in_float32
from transformer.model import residual
from transformer.model.attention import MASKED, Heads
from transformer.model.config import ModelConfig

Sum = tuple[Array, Array]  # The highest x so far, and Σ exp(x - highest).

# Keys lie as values do. With their entries last, a GPU's compiler transposes them all at each call.
Pages = Float[Array, "pages heads entries depth"]
# Up to this many, a page's products are written out as sums. cuBLAS would have them padded, and their inputs stored.
FEW_BEAMS = 4
Runs = Int[Array, " runs"]

BLOCK = 256  # Tokens that are summed up together.
WORD = 32  # Tokens in a word of a set, at a bit each.
Blocks = Float[Array, "rows blocks block"]


# Decoding with bfloat16 activations. Products' sums, norms' statistics and the logits are float32.


def matmul(x: Float[Array, "... inputs"], kernel: Float[Array, "outputs inputs"]) -> Float[Array, "... outputs"]:
    rows = x.astype(jnp.bfloat16).reshape(-1, x.shape[-1])
    return summed_in_float32("ri,oi->ro", rows, kernel, jnp.bfloat16).reshape(*x.shape[:-1], -1)


def normalise(x: Array, scale: Array, shift: Array | None, epsilon: float) -> Array:
    """With no backward pass, it needs none of the barriers of training's norm, and is one kernel."""
    return residual.normalise(x.astype(jnp.float32), scale, shift, epsilon).astype(jnp.bfloat16)


# log Σ exp in one pass. The usual form reads its input twice: for the maximum, and then for the sum.


def logsumexp(x: Float[Array, "... summed"]) -> Float[Array, "..."]:
    # With MASKED for -inf, since the difference of two infinities is NaN.
    each = jnp.maximum(x, MASKED), jnp.ones_like(x)
    highest, total = jax.lax.reduce(each, (np.float32(MASKED), np.float32(0)), _joined, [x.ndim - 1])
    return highest + jnp.log(total)


def _joined(a: Sum, b: Sum) -> Sum:
    highest = jnp.maximum(a[0], b[0])
    return highest, a[1] * jnp.exp(a[0] - highest) + b[1] * jnp.exp(b[0] - highest)


# The paged cache on GPUs and TPUs. No sum is a scatter, which a GPU adds up in no fixed order.


def empty_pages(config: ModelConfig, dtype: Any, pages: int, entries: int) -> tuple[Pages, Pages]:
    empty: Any = np.broadcast_to(np.zeros((), dtype), (pages, config.heads, entries, config.head_width))
    return empty, empty


def paged_attention(
    hardware: Hardware, queries: Heads, keys: Pages, values: Pages, mask: PagedMask, scaled: bool
) -> tuple[Heads, None]:
    """`dot_product_attention` for queries of (slots, beams, heads, depth), each over the pages of its slot."""

    def by_slot(by_page: Array, missing: float) -> Float[Array, "slots most ..."]:
        return by_page.at[mask.owned].get(mode="fill", fill_value=missing)

    scores = _scores(hardware, queries.swapaxes(1, 2)[mask.owner], keys)
    if scaled:
        scores = scores * queries.shape[-1] ** -0.5
    if mask.bias is not None:
        scores = scores + mask.bias.swapaxes(0, 1)[:, :, None]
    scores = jnp.where(mask.visible[:, None], scores, MASKED)
    # The softmax runs over all the pages of one owner.
    log_normalizers = logsumexp(jnp.moveaxis(by_slot(logsumexp(scores), MASKED), 1, -1))
    # Without the barrier, XLA stores these in float32.
    weights = jax.lax.optimization_barrier(
        jnp.exp(scores - log_normalizers[mask.owner][..., None]).astype(values.dtype)
    )
    by_page = _weighted(hardware, weights, values).astype(values.dtype)
    return by_slot(by_page, 0).sum(axis=1, dtype=jnp.float32).swapaxes(1, 2), None


def _scores(hardware: Hardware, queries: Float[Array, "pages heads beams depth"], keys: Pages) -> Array:
    if queries.shape[2] > FEW_BEAMS:
        return einsum(hardware, "phbd,phed->phbe", queries, keys)
    return (queries.astype(jnp.float32)[:, :, :, None] * keys[:, :, None]).sum(axis=-1)


def _weighted(hardware: Hardware, weights: Float[Array, "pages heads beams entries"], values: Pages) -> Array:
    if weights.shape[2] > FEW_BEAMS:
        return einsum(hardware, "phbe,phed->phbd", weights, values)
    return (weights.astype(jnp.float32)[..., None] * values[:, :, None]).sum(axis=-2)


def store(
    hardware: Hardware, stored: tuple[Pages, Pages], page: Runs, first: Runs, new: tuple[Heads, Heads]
) -> tuple[Pages, Pages]:
    """Write runs of keys and values to their pages, from entry `first` on. Pages past the end are dropped."""
    write = _gathered if hardware.is_tpu else scattered
    return write(stored[0], page, first, new[0]), write(stored[1], page, first, new[1])


def store_apart(stored: tuple[Pages, Pages], page: Runs, first: Runs, new: tuple[Heads, Heads]) -> tuple[Pages, Pages]:
    """A TPU's `store` for runs that each have a page to themselves, and begin at a multiple of their length.

    It looks up a run for each page, where the other looks up a vector for each entry.
    """
    (pages, _, entries, _), (runs, length, _, _) = stored[0].shape, new[0].shape
    run = _inverse(page, pages)
    is_new = (run < runs)[:, None] & (jnp.arange(entries) // length == first[run][:, None] // length)

    def write(old: Pages, heads: Heads) -> Pages:
        repeated = jnp.tile(heads.astype(old.dtype)[run].swapaxes(1, 2), (1, 1, entries // length, 1))
        return jnp.where(is_new[:, None, :, None], repeated, old)

    return write(stored[0], new[0]), write(stored[1], new[1])


def _gathered(stored: Pages, page: Runs, first: Runs, new: Heads) -> Pages:
    """A TPU turns a scatter of windows into a serial loop. So each entry takes its new vector, or keeps its old one."""
    pages, heads, entries, depth = stored.shape
    vectors = new.astype(stored.dtype).reshape(-1, heads, depth)
    places = (page * entries + first)[:, None] + jnp.arange(new.shape[1])
    origin = _inverse(places.ravel(), pages * entries).reshape(pages, entries)
    return jnp.where((origin < len(vectors))[:, None, :, None], vectors[origin].swapaxes(1, 2), stored)


def _inverse(places: Int[Array, " count"], size: int) -> Int[Array, " size"]:
    """For each place below `size`, where it is in `places`, or else their number."""
    return jnp.full(size, len(places)).at[places].set(jnp.arange(len(places)), mode="drop")


# The output layer for a search on GPUs and TPUs, where reading the logits takes longer than computing them.


class SinglePassLogits(NamedTuple):
    """A Prediction that never changes the logits, and whose reductions all have one shape. XLA makes them one pass."""

    rows: Float[Array, "rows vocab"]

    def candidates(self, count: int, banned: TokenLists, named: TokenLists, sums_unnamed: bool = False) -> Candidates:
        rows, vocab = self.rows.shape
        logits = jnp.pad(self.rows, ((0, 0), (0, -vocab % BLOCK)), constant_values=-jnp.inf).reshape(rows, -1, BLOCK)
        listed = _as_sets(jnp.hstack([banned, named]), round_up(vocab, BLOCK))
        is_listed = (listed[..., None] & _bits(jnp.arange(WORD))) != 0
        unnamed = jnp.where(is_listed.reshape(logits.shape), -jnp.inf, logits)
        if count == named.shape[1] == 1:
            tokens, best, named_logits = _found_in_passing(logits, unnamed, named)
        else:
            tokens, best, named_logits = self._looked_up(unnamed.max(axis=-1), listed, min(count, vocab), named)
        is_allowed = (named != NO_TOKEN) & (named[..., None] != banned[:, None]).all(axis=-1)
        return Candidates(
            jnp.hstack([tokens, named]),
            jnp.hstack([best, jnp.where(is_allowed, named_logits, -jnp.inf)]),
            logsumexp(logsumexp(logits)),
            logsumexp(logsumexp(unnamed)) if sums_unnamed else None,
        )

    def logits(self) -> Columns:
        return self.rows.T

    def _looked_up(
        self, maxima: Float[Array, "rows blocks"], listed: UInt32[Array, "rows words"], count: int, named: TokenLists
    ) -> tuple[Array, Array, Array]:
        """The best `count` tokens lie in the `count` blocks with the best maxima."""
        rows, vocab = self.rows.shape
        blocks = jnp.sort(jax.lax.top_k(maxima, min(count, maxima.shape[1]))[1])  # So that ties go to the lowest id.
        tokens = (blocks[..., None] * BLOCK + jnp.arange(BLOCK)).reshape(rows, -1)
        # The barrier stops XLA from looking up again for each use.
        found = jax.lax.optimization_barrier(jnp.take_along_axis(self.rows, jnp.hstack([tokens, named]), axis=1))
        logits, named_logits = jnp.split(found, [tokens.shape[1]], axis=1)
        is_unnamed = (tokens < vocab) & ~_holds(listed, tokens)
        best, places = jax.lax.top_k(jnp.where(is_unnamed, logits, -jnp.inf), count)
        return jnp.take_along_axis(tokens, places, axis=1), best, named_logits


def _found_in_passing(logits: Blocks, unnamed: Blocks, named: TokenLists) -> tuple[Array, Array, Array]:
    """Greedy decoding needs only the best token and a forced one, and so no sorting."""
    ids = jnp.arange(logits[0].size).reshape(logits.shape[1:])
    only_named = jnp.where(ids == named[..., None], logits, -jnp.inf)
    # The barrier stops XLA from reducing over the blocks as well, which would take a pass of its own.
    maxima, places, named_logits = jax.lax.optimization_barrier(
        (unnamed.max(axis=-1), unnamed.argmax(axis=-1), only_named.max(axis=-1))
    )
    block = maxima.argmax(axis=1, keepdims=True)
    tokens = block * BLOCK + jnp.take_along_axis(places, block, axis=1)
    return tokens, maxima.max(axis=1, keepdims=True), named_logits.max(axis=1, keepdims=True)


def _as_sets(tokens: TokenLists, size: int) -> UInt32[Array, "rows words"]:
    in_word = tokens[:, None] // WORD == jnp.arange(size // WORD)[:, None]
    return jax.lax.reduce(jnp.where(in_word, _bits(tokens)[:, None], 0), np.uint32(0), jax.lax.bitwise_or, [2])


def _holds(sets: UInt32[Array, "rows words"], tokens: TokenLists) -> Bool[Array, "rows listed"]:
    return (jnp.take_along_axis(sets, tokens // WORD, axis=1) & _bits(tokens)) != 0


def _bits(tokens: Int[Array, "..."]) -> UInt32[Array, "..."]:
    return np.uint32(1) << (tokens % WORD).astype(jnp.uint32)
