"""Exports a model, and checks that the other toolkit gives our scores and our text."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from transformer.data.batching import Batch, RowShape
from transformer.data.store import Sentences, TokenStore
from transformer.decoding.tasks import stored_task, with_task
from transformer.errors import TransformerError
from transformer.files import check_unused, new_folder
from transformer.interop import ctranslate2, huggingface
from transformer.interop.ctranslate2 import rounded_params
from transformer.model.config import ModelConfig
from transformer.model.network import Params, Transformer
from transformer.storage.folder import StoredModel
from transformer.terminal import note

TOLERANCE = 1e-3  # In log-probability, for each token.
MAX_WRITTEN = 16  # Tokens of each output.
MAX_BANS_CHECKED = 64
BANNED_SCORE = -1000  # No token is this unlikely unless it is shut out.
Scorer = Callable[[Sentences, Sentences], list[float]]  # Another toolkit's log p(target | source) for each pair.

TARGETS: dict[str, Any] = {"ctranslate2": ctranslate2, "huggingface": huggingface}
CHECK_PAIRS = [
    ("The house is small.", "Das Haus ist klein."),
    ("We will buy two books at school tomorrow.", "我们明天会在学校买两本书。"),
    ("Where is the station?", "Where is the station?"),
]
COSTLY_ROUNDING = 1.0  # In log-probability, for each token.


# Checks an export in the other toolkit: it must give our scores, and write our text.


def check_scores(model: StoredModel, target: Any, folder: Path, sources: Sentences, targets: Sentences) -> float:
    """Returns the largest difference, for each token."""
    banned = model.banned_ids if target.BANS_IN_WEIGHTS else ()
    difference = _difference(model, functools.partial(target.score, model, folder), sources, targets, banned)
    if not difference <= TOLERANCE:
        raise _failure(f"scores in {target.TOOLKIT[0]} differ from ours by {difference:.3g} a token")
    return difference


def check_text(model: StoredModel, target: Any, folder: Path, sources: Sentences, first: Sequence[int]) -> None:
    """After the `first` tokens, each that the toolkit writes greedily must be our choice too, or tie with it."""
    most = min(MAX_WRITTEN, model.config.max_positions or MAX_WRITTEN)
    outputs, start = target.decode(model, folder, sources, first, most), len(first)
    for logits, ids in zip(_logits(model, sources, outputs, model.banned_ids), outputs, strict=True):
        if ids[:start] != list(first):
            raise _failure(f"{target.TOOLKIT[0]} doesn't begin with {model.tokenizer.piece(first[0])!r}")
        logits[start : start + 1, model.config.end_id] = -np.inf  # No output is empty.
        for row, token in zip(logits[start:], ids[start:], strict=True):
            if not row[token] >= row.max() - TOLERANCE:
                theirs, ours = model.tokenizer.piece(token), model.tokenizer.piece(int(row.argmax()))
                raise _failure(f"{target.TOOLKIT[0]} writes other text, with {theirs!r} where we write {ours!r}")


def check_bans(model: StoredModel, score: Scorer, source: Sequence[int]) -> None:
    """For a toolkit that has the bans in its weights."""
    banned = model.banned_ids[:MAX_BANS_CHECKED]
    scores = score([source] * len(banned), [[token, model.config.end_id] for token in banned]) if banned else []
    for token, found in zip(banned, scores, strict=True):
        if not found < BANNED_SCORE:
            raise _failure(f"the banned token {model.tokenizer.piece(token)!r} could be written")


def rounding_cost(model: StoredModel, score: Scorer, sources: Sentences, targets: Sentences) -> float:
    """How far a toolkit's scores in fewer bits are from ours, for each token."""
    cost = _difference(model, score, sources, targets, model.banned_ids)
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
    longest = max(MAX_WRITTEN * 4, *map(len, sources), *map(len, targets))  # Both checks then share a program.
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


# Exports a model, and checks the result in the other toolkit.


def check_request(to: str, output: Path, quantization: str | None) -> None:
    """What can be refused before a model is read."""
    if quantization and (quantization, to) != ("int8", "ctranslate2"):
        raise TransformerError(f"--quantization {quantization} can't go with --to {to}. Only ctranslate2 takes int8.")
    check_unused(output)


def export(model: StoredModel, to: str, output: Path, quantization: str | None = None) -> None:
    """The folder appears only once it is whole and has passed the check."""
    check_request(to, output, quantization)
    target, (speaking, first) = TARGETS[to], _in_languages(model)
    with new_folder(output) as folder:
        if quantization:
            ctranslate2.write(model, folder, in_int8=True)
            checked = _check_int8(speaking, folder, first)
        else:
            target.write(model, folder)
            checked = _check(speaking, target, folder, first)
    note(f"Wrote {output}. {checked}")
    _note_what_to_add(model)
    if target is ctranslate2:
        ctranslate2.note_what_to_give(speaking, first)


def _in_languages(model: StoredModel) -> tuple[StoredModel, Sequence[int]]:
    """The model with its own languages, or any two if it has none, and the tokens with which its outputs begin."""
    task, tokenizer = stored_task(model), model.tokenizer
    if tokenizer.needs_languages:
        source, target = task.source_language or tokenizer.languages[0], task.target_language or tokenizer.languages[-1]
        task = task._replace(source_language=source, target_language=target)
    return replace(model, tokenizer=task.tokenizer(model)), with_task(task, model).forced_first


def _note_what_to_add(model: StoredModel) -> None:
    task = stored_task(model)
    tag = (
        model.tokenizer.language_tag(task.target_language) if task.target_language and model.tokenizer.languages else ""
    )
    if tag or task.prefix:
        note(f"The other toolkit won't add the run's prefix. Put {tag + task.prefix!r} before each source.")


def _check(model: StoredModel, target: Any, folder: Path, first: Sequence[int]) -> str:
    if not all(map(importlib.util.find_spec, target.TOOLKIT)):
        return f"It wasn't checked, which needs {' and '.join(target.TOOLKIT)}."
    sources, targets = _check_pairs(model)
    difference = check_scores(model, target, folder, sources, targets)
    check_text(model, target, folder, sources, first)
    return f"{target.TOOLKIT[0]} gives the same scores, to {difference:.0e} a token, and writes the same text."


def _check_int8(model: StoredModel, folder: Path, first: Sequence[int]) -> str:
    """With the weights rounded on both sides, the check is as strict as ever. Then it is run as users will run it."""
    checked = _check(replace(model, params=rounded_params(model.params)), ctranslate2, folder, first)
    sources, targets = _check_pairs(model)

    def score_in_int8(sources: Sentences, targets: Sentences) -> list[float]:
        return ctranslate2.score(model, folder, sources, targets, compute_type="default")

    check_bans(model, score_in_int8, sources[0])
    cost = rounding_cost(model, score_in_int8, sources, targets)
    if cost > COSTLY_ROUNDING:
        note("Warning: this model loses much in int8. Compare its output with that of an export without it.")
    return f"With the weights rounded on both sides, {checked} In all, int8 moves scores by up to {cost:.2g} a token."


def _check_pairs(model: StoredModel) -> tuple[Sentences, Sentences]:
    def fitting(sentences: Sentences) -> Sentences:
        return [[*ids[: min(model.config.max_positions or len(ids), len(ids)) - 1], ids[-1]] for ids in sentences]

    sources, targets = zip(*CHECK_PAIRS, strict=True)
    return fitting(model.tokenizer.encode_source(sources)), fitting(model.tokenizer.encode_target(targets))
