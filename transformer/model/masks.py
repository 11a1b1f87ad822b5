"""What each position may attend to (paper §3.2.3).

A row of a batch may hold several sentences, end to end. `segments` gives each token its sentence's number in
the row, and gives padding 0.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer.model.positions import Rotation


class Mask(NamedTuple):
    visible: Bool[Array, "batch 1 queries keys"]
    bias: Float[Array, "heads queries keys"] | None = None  # Added to the scores. Only relative positions have one.
    rotation: Rotation | None = None  # It rotates the queries and keys. Only rotary positions have one.


def same_sentence(
    query_segments: Int[Array, "batch queries"], key_segments: Int[Array, "batch keys"]
) -> Bool[Array, "batch 1 queries keys"]:
    return (query_segments[:, :, None] == key_segments[:, None, :])[:, None]


def not_later(length: int) -> Bool[Array, "queries keys"]:
    """The decoder's causal mask, with which no position sees its future."""
    return distances(length) <= 0


def distances(length: int) -> Int[Array, "queries keys"]:
    """The key's index in the row, minus the query's."""
    places = jnp.arange(length)
    return places - places[:, None]
