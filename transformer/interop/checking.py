"""Checks an export in the other toolkit: it must give our scores, and write our text."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from transformer.data.packing import Batch, RowShape
from transformer.data.store import Sentences, TokenStore
from transformer.decoding.ready import banned_ids
from transformer.errors import TransformerError
from transformer.model.config import ModelConfig
from transformer.model.network import Params, Transformer
from transformer.storage.folder import StoredModel

TOLERANCE = 1e-3  # In log-probability, for each token.
MOST_WRITTEN = 16  # Tokens of each output.


def check_scores(model: StoredModel, target: Any, folder: Path, sources: Sentences, targets: Sentences) -> float:
    """Returns the largest difference, for each token."""
    banned = banned_ids(model) if target.BANS_IN_WEIGHTS else ()
    # A banned token has no score there to compare.
    targets = [[token for token in ids[:-1] if token not in banned] + [ids[-1]] for ids in targets]
    ours = [
        (logits[np.arange(len(ids)), ids] - np.logaddexp.reduce(logits, axis=1)).sum()
        for logits, ids in zip(_logits(model, sources, targets, banned), targets, strict=True)
    ]
    theirs = target.score(model, folder, sources, targets)
    difference = np.max(np.abs(np.subtract(ours, theirs)) / list(map(len, targets)))
    if not difference <= TOLERANCE:
        raise _failure(f"scores in {target.TOOLKIT[0]} differ from ours by {difference:.3g} a token")
    return float(difference)


def check_text(model: StoredModel, target: Any, folder: Path, sources: Sentences) -> None:
    """Each token that the toolkit writes greedily must be our choice too, or tie with it."""
    outputs = target.decode(model, folder, sources, MOST_WRITTEN)
    for logits, ids in zip(_logits(model, sources, outputs, banned_ids(model)), outputs, strict=True):
        logits[0, model.config.end_id] = -np.inf  # No output is empty.
        for row, token in zip(logits, ids, strict=True):
            if not row[token] >= row.max() - TOLERANCE:
                theirs, ours = model.tokenizer.piece(token), model.tokenizer.piece(int(row.argmax()))
                raise _failure(f"{target.TOOLKIT[0]} writes other text, with {theirs!r} where we write {ours!r}")


def _logits(model: StoredModel, sources: Sentences, targets: Sentences, banned: Sequence[int]) -> list[np.ndarray]:
    """For each pair, a row for each token of its target."""
    longest = max(MOST_WRITTEN * 4, *map(len, sources), *map(len, targets))  # Both checks then share a program.
    rows = [[pair] for pair in range(len(sources))]
    batch = TokenStore.of(sources, targets).batch(rows, RowShape(longest, longest), model.config.start_id)
    with jax.default_matmul_precision("float32"):
        logits = np.asarray(_apply(model.config, model.params, batch))
    bans = np.zeros(model.config.vocab_size)
    bans[list(banned)] = -np.inf
    return [pair[: len(ids)] + bans for pair, ids in zip(logits, targets, strict=True)]


@functools.partial(jax.jit, static_argnums=0)
def _apply(config: ModelConfig, params: Params, batch: Batch) -> Any:
    return Transformer(config).apply({"params": params}, batch.source, batch.target)


def _failure(reason: str) -> TransformerError:
    return TransformerError(f"The export failed its check: {reason}. Nothing was written.")
