"""Checks an export in the other toolkit: it must give our scores, and write our text."""

import functools
from collections.abc import Callable, Sequence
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
MOST_BANS_CHECKED = 64
BANNED_SCORE = -1000  # No token is this unlikely unless it is shut out.
Scorer = Callable[[Sentences, Sentences], list[float]]  # Another toolkit's log p(target | source) for each pair.


def check_scores(model: StoredModel, target: Any, folder: Path, sources: Sentences, targets: Sentences) -> float:
    """Returns the largest difference, for each token."""
    banned = banned_ids(model) if target.BANS_IN_WEIGHTS else ()
    difference = _difference(model, functools.partial(target.score, model, folder), sources, targets, banned)
    if not difference <= TOLERANCE:
        raise _failure(f"scores in {target.TOOLKIT[0]} differ from ours by {difference:.3g} a token")
    return difference


def check_text(model: StoredModel, target: Any, folder: Path, sources: Sentences, first: Sequence[int]) -> None:
    """After the `first` tokens, each that the toolkit writes greedily must be our choice too, or tie with it."""
    most = min(MOST_WRITTEN, model.config.max_positions or MOST_WRITTEN)
    outputs, start = target.decode(model, folder, sources, first, most), len(first)
    for logits, ids in zip(_logits(model, sources, outputs, banned_ids(model)), outputs, strict=True):
        if ids[:start] != list(first):
            raise _failure(f"{target.TOOLKIT[0]} doesn't begin with {model.tokenizer.piece(first[0])!r}")
        logits[start : start + 1, model.config.end_id] = -np.inf  # No output is empty.
        for row, token in zip(logits[start:], ids[start:], strict=True):
            if not row[token] >= row.max() - TOLERANCE:
                theirs, ours = model.tokenizer.piece(token), model.tokenizer.piece(int(row.argmax()))
                raise _failure(f"{target.TOOLKIT[0]} writes other text, with {theirs!r} where we write {ours!r}")


def check_bans(model: StoredModel, score: Scorer, source: Sequence[int]) -> None:
    """For a toolkit that has the bans in its weights."""
    banned = banned_ids(model)[:MOST_BANS_CHECKED]
    scores = score([source] * len(banned), [[token, model.config.end_id] for token in banned]) if banned else []
    for token, found in zip(banned, scores, strict=True):
        if not found < BANNED_SCORE:
            raise _failure(f"the banned token {model.tokenizer.piece(token)!r} could be written")


def rounding_cost(model: StoredModel, score: Scorer, sources: Sentences, targets: Sentences) -> float:
    """How far a toolkit's scores in fewer bits are from ours, for each token."""
    cost = _difference(model, score, sources, targets, banned_ids(model))
    if not np.isfinite(cost):
        raise _failure("its scores in int8 aren't finite")
    return cost


def _difference(
    model: StoredModel, score: Scorer, sources: Sentences, targets: Sentences, banned: Sequence[int]
) -> float:
    # A banned token has no score there to compare.
    targets = [[token for token in ids[:-1] if token not in banned] + [ids[-1]] for ids in targets]
    ours = [
        (logits[np.arange(len(ids)), ids] - np.logaddexp.reduce(logits, axis=1)).sum()
        for logits, ids in zip(_logits(model, sources, targets, banned), targets, strict=True)
    ]
    return float(np.max(np.abs(np.subtract(ours, score(sources, targets))) / list(map(len, targets))))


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
