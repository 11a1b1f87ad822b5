"""Dropout (paper §5.4), from a hash: several times cheaper than drawing random bits."""

import math
import zlib

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

# A new random number for each row at each step, or None for no dropout. A row's mask depends only on its seed,
# so it is the same however the batch is split over devices and micro-batches.
DropoutSeeds = UInt32[Array, " batch"] | None
GOLDEN_RATIO = np.uint32(0x9E3779B9)  # 2³² divided by the golden ratio. Its multiples spread evenly.


class Dropout(nn.Module):
    """Zeroes each number with probability `rate`, and scales the rest so that the mean stays the same."""

    rate: float

    def __call__(self, x: Float[Array, "batch ..."], seeds: DropoutSeeds) -> Float[Array, "batch ..."]:
        if seeds is None or self.rate == 0:
            return x
        # A resumed run must drop what it would have dropped, so the modules' names must not change.
        return jnp.where(keep_mask(x.shape, self.rate, seeds, "/".join(self.path)), x * (1 / (1 - self.rate)), 0)


def keep_mask(
    shape: tuple[int, ...], rate: float, seeds: UInt32[Array, " batch"], site: str
) -> Bool[Array, "batch ..."]:
    """The dropout mask, which is False with probability `rate`. Each `site` draws independently of the others."""
    places = jnp.arange(math.prod(shape[1:]), dtype=jnp.uint32).reshape(shape[1:])
    starts = _scramble(seeds ^ np.uint32(zlib.crc32(site.encode()))).reshape(-1, *[1] * places.ndim)
    return _scramble(starts + places * GOLDEN_RATIO) >= np.uint32(rate * 2**32)


def _scramble(bits: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """MurmurHash3's finaliser: each input bit flips about half of the output bits."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16
