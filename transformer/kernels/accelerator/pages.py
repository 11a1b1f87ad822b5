"""The paged cache on GPUs and TPUs. No sum is a scatter, which a GPU adds up in no fixed order."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer.kernels.accelerator.logsumexp import logsumexp
from transformer.kernels.hardware import Hardware
from transformer.kernels.pages import PagedMask, scattered
from transformer.kernels.products import einsum
from transformer.model.attention import MASKED, Heads
from transformer.model.config import ModelConfig

# Keys lie as values do. With their entries last, a GPU's compiler transposes them all at each call.
Pages = Float[Array, "pages heads entries depth"]
# Up to this many, a page's products are written out as sums. cuBLAS would have them padded, and their inputs stored.
FEW_BEAMS = 4
Runs = Int[Array, " runs"]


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
    normalisers = logsumexp(jnp.moveaxis(by_slot(logsumexp(scores), MASKED), 1, -1))
    # Without the barrier, XLA stores these in float32.
    weights = jax.lax.optimization_barrier(jnp.exp(scores - normalisers[mask.owner][..., None]).astype(values.dtype))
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
