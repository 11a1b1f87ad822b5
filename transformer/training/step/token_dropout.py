"""Hides some of the tokens that the model reads, so that it can't learn a small corpus by heart."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, UInt32

from transformer.data.packing import Batch, Packed
from transformer.model.config import ModelConfig
from transformer.model.dropout import kept


class TokenDropout(NamedTuple):
    source: float
    target: float


NO_TOKEN_DROPOUT = TokenDropout(0.0, 0.0)


def with_tokens_dropped(batch: Batch, rates: TokenDropout, config: ModelConfig, seeds: UInt32[Array, " rows"]) -> Batch:
    """The padding token stands in for them. The labels stay, and so do the marks of a sentence's start and end."""

    def dropped(rows: Packed, rate: float, site: str) -> Packed:
        if rate == 0:
            return rows
        is_mark = (rows.tokens == config.start_id) | (rows.tokens == config.end_id)
        stays = is_mark | kept(rows.tokens.shape, rate, seeds, site)
        return rows._replace(tokens=jnp.where(stays, rows.tokens, config.pad_id))

    return batch._replace(
        source=dropped(batch.source, rates.source, "source"), target=dropped(batch.target, rates.target, "target")
    )
