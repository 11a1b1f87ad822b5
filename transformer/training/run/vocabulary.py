"""--extend-vocabulary: gives a model the characters that its corpus has and it lacks."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from transformer.data.selection import Selection
from transformer.data.store import TokenStore
from transformer.data.streams import CHUNK_CHARACTERS, chunked_by_size
from transformer.data.tally import CHARACTERS_NAMED
from transformer.decoding.task import Task, own_task
from transformer.hosts import note_once
from transformer.storage.folder import StoredModel
from transformer.text import wide_marks
from transformer.text.extension import extension_of
from transformer.text.tokenizer import Tokenizer
from transformer.training.config import TrainConfig
from transformer.training.run.first_model import check_architecture

# How far new rows lie from the old rows' mean, as a share of how far those do. At 0 they couldn't be told apart.
SPREAD = 0.5
ROWS_SAMPLED = 20_000
TARGETS_SAMPLED = 1_000_000
MANY_UNKNOWN = 0.01  # As a share of the targets.


def extended(
    model: StoredModel, config: TrainConfig, selection: Selection, tasks: list[Task], earlier: StoredModel | None
) -> StoredModel:
    """`earlier` is from a start with the same data and initial model. It saves reading the corpus again."""
    if earlier and own_task(earlier).prefix == own_task(model).prefix and _is_extension(earlier, model.tokenizer):
        tokenizer = earlier.tokenizer
    else:
        tokenizer = _extended_tokenizer(model.tokenizer, selection, [task.prefix for task in tasks])
    model = _with_tokenizer(model, tokenizer, config.seed)
    check_architecture(config, model.config, "the extended model")
    return model


def unknown_advice(config: TrainConfig, tokenizer: Tokenizer, store: TokenStore) -> list[str]:
    if tokenizer.unknown_id is None:
        return []
    lengths = store.target.lengths[:TARGETS_SAMPLED]
    is_unknown = store.target.tokens[: lengths.sum()] == tokenizer.unknown_id
    share = np.logical_or.reduceat(is_unknown, np.cumsum(lengths) - lengths).mean()
    if share < MANY_UNKNOWN:
        return []
    remedy = "--extend-vocabulary adds the characters that it lacks."
    if config.tokenizer:
        remedy = "Without --tokenizer, it gets a vocabulary that spells any text."
    return [f"Warning: {share:.0%} of the targets have <unk>, so the model can't learn to write them. {remedy}"]


def _is_extension(earlier: StoredModel, tokenizer: Tokenizer) -> bool:
    """The same weights may have come with another tokenizer."""
    old = range(earlier.tokenizer.size - len(earlier.usage.added_rows))
    return list(map(earlier.tokenizer.piece, old)) == list(map(tokenizer.piece, range(tokenizer.size)))


def _extended_tokenizer(tokenizer: Tokenizer, selection: Selection, prefixes: list[str]) -> Tokenizer:
    extension = extension_of(tokenizer)
    if extension is None:
        return tokenizer
    marks: Counter[str] = Counter()
    for pairs in chunked_by_size(selection.placed_pairs(), lambda placed: sum(map(len, placed[1])), CHUNK_CHARACTERS):
        targets = [target for _, (_, target) in pairs]
        extension.read([prefixes[place] + source for place, (source, _) in pairs], targets)
        marks += wide_marks.count_marks(targets)
    larger = extension.tokenizer()
    if not (lost := wide_marks.lost_marks(larger, marks)):
        return larger
    if not wide_marks.can_widen(tokenizer):
        note_once(f"Warning: the tokenizer turns {' '.join(lost)} into ASCII, so the model will write those.")
        return larger
    note_once(
        f"The tokenizer turns {' '.join(lost)} into ASCII. Beside Chinese or Japanese, decoding widens them again."
    )
    return wide_marks.widening(larger, lost)


def _with_tokenizer(model: StoredModel, tokenizer: Tokenizer, seed: int) -> StoredModel:
    """The model, with a first embedding for each token that the extended tokenizer has beyond its own."""
    added = range(model.tokenizer.size, tokenizer.size)
    if not added:
        note_once("The vocabulary lacks no character of the training data, so no token was added.")
        return replace(model, tokenizer=tokenizer)
    commonest = " ".join(repr(tokenizer.piece(token))[1:-1] for token in added[:CHARACTERS_NAMED])
    note_once(f"Added {len(added):,} tokens to the vocabulary. The commonest: {commonest}")
    random = np.random.default_rng([seed, added.start])
    embedding = {name: _grown(weight, added, random) for name, weight in sorted(model.params["embedding"].items())}
    # Spare rows past the tokenizer's end are used first, and a model may have banned them.
    banned = tuple(token for token in model.usage.banned_ids if token not in added)
    return replace(
        model,
        config=replace(model.config, vocab_size=len(embedding["table"])),
        tokenizer=tokenizer,
        usage=replace(model.usage, added_rows=tuple(added), banned_ids=banned),
        params=model.params | {"embedding": embedding},
    )


def _grown(weight: Any, added: range, random: np.random.Generator) -> np.ndarray:
    """A row near the mean gets about the mean logit, far below those of the tokens that the model would write."""
    weight = np.asarray(weight)
    old = weight[: added.start : added.start // ROWS_SAMPLED + 1].astype(np.float64)
    if weight.ndim == 1:
        new = np.full(len(added), np.median(old))  # The bias. A few of its numbers may be huge, to ban a token.
    else:
        new = old.mean(0) + SPREAD * old.std(0) * random.standard_normal((len(added), weight.shape[1]))
    return np.concatenate([weight[: added.start], new.astype(weight.dtype), weight[added.stop :]])
