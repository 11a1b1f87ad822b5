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
from transformer.decoding.tasks import stored_prompt, with_prompt
from transformer.errors import TransformerError
from transformer.files import check_unused, new_folder
from transformer.interop import ctranslate2, huggingface_export
from transformer.model.config import ModelConfig
from transformer.model.network import Params, Transformer
from transformer.storage.folder import StoredModel
from transformer.terminal import note

# Each of these modules has `write`, `score`, `decode`, PACKAGES and BANS_IN_WEIGHTS.
TOOLKITS: dict[str, Any] = {"ctranslate2": ctranslate2, "huggingface": huggingface_export}

CHECK_PAIRS = [
    ("The house is small.", "Das Haus ist klein."),
    ("We will buy two books at school tomorrow.", "我们明天会在学校买两本书。"),
    ("Where is the station?", "Where is the station?"),
]
MAX_OUTPUT_TOKENS = 16
MAX_BANS_CHECKED = 64
BANNED_SCORE = -1000  # Only a banned token has a lower log-probability.
TOLERANCE = 1e-3  # The export fails if log-probabilities differ by more than this per token.
MAX_QUANTIZATION_ERROR = 1.0  # It warns if int8 changes them by more than this per token.

Scorer = Callable[[Sentences, Sentences], list[float]]  # It gives a toolkit's log p(target | source) for each pair.


def check_request(to: str, output: Path, quantization: str | None) -> None:
    """Refuse bad arguments. This needs no model, so a command can call it before it reads one."""
    if quantization and (quantization, to) != ("int8", "ctranslate2"):
        raise TransformerError(f"--quantization {quantization} can't go with --to {to}. Only ctranslate2 takes int8.")
    check_unused(output)


def export_model(model: StoredModel, to: str, output: Path, quantization: str | None = None) -> None:
    """Export the model. The output folder appears only after it is complete and has passed the check."""
    check_request(to, output, quantization)
    toolkit = TOOLKITS[to]
    with_languages, forced_first = _with_languages(model)
    with new_folder(output) as folder:
        if quantization:
            ctranslate2.write(model, folder, int8=True)
            summary = _check_int8(with_languages, folder, forced_first)
        else:
            toolkit.write(model, folder)
            summary = _check(with_languages, toolkit, folder, forced_first)
    note(f"Wrote {output}. {summary}")
    print_prefix_note(model)
    if toolkit is ctranslate2:
        ctranslate2.print_usage_notes(with_languages, forced_first)


def _with_languages(model: StoredModel) -> tuple[StoredModel, Sequence[int]]:
    """Return the model set to its stored languages, or to any two, and the tokens that its outputs must begin with."""
    prompt, tokenizer = stored_prompt(model), model.tokenizer
    if tokenizer.needs_languages:
        prompt = prompt._replace(
            source_language=prompt.source_language or tokenizer.languages[0],
            target_language=prompt.target_language or tokenizer.languages[-1],
        )
    return replace(model, tokenizer=prompt.tokenizer(model)), with_prompt(prompt, model).forced_first


def print_prefix_note(model: StoredModel) -> None:
    prompt = stored_prompt(model)
    tag = (
        model.tokenizer.language_tag(prompt.target_language)
        if prompt.target_language and model.tokenizer.languages
        else ""
    )
    if tag or prompt.prefix:
        note(f"The other toolkit won't add the run's prefix. Put {tag + prompt.prefix!r} before each source.")


def _check(model: StoredModel, toolkit: Any, folder: Path, forced_first: Sequence[int]) -> str:
    """Run the checks if the toolkit is installed, and return a summary for the user."""
    if not all(map(importlib.util.find_spec, toolkit.PACKAGES)):
        return f"It wasn't checked, which needs {' and '.join(toolkit.PACKAGES)}."
    sources, targets = _encode_check_pairs(model)
    difference = _check_scores(model, toolkit, folder, sources, targets)
    _check_text(model, toolkit, folder, sources, forced_first)
    return f"{toolkit.PACKAGES[0]} gives the same scores, to {difference:.0e} a token, and writes the same text."


def _check_int8(model: StoredModel, folder: Path, forced_first: Sequence[int]) -> str:
    """Check strictly in float32 with quantized weights on both sides, and then measure the error of int8 inference."""
    summary = _check(replace(model, params=ctranslate2.fake_quantize(model.params)), ctranslate2, folder, forced_first)
    sources, targets = _encode_check_pairs(model)

    def score_in_int8(sources: Sentences, targets: Sentences) -> list[float]:
        return ctranslate2.score(model, folder, sources, targets, compute_type="default")

    _check_bans(model, score_in_int8, sources[0])
    error = _quantization_error(model, score_in_int8, sources, targets)
    if error > MAX_QUANTIZATION_ERROR:
        note("Warning: this model loses much in int8. Compare its output with that of an export without it.")
    return (
        f"With the weights quantized on both sides, {summary} In all, int8 moves scores by up to {error:.2g} a token."
    )


def _encode_check_pairs(model: StoredModel) -> tuple[Sentences, Sentences]:
    def truncate(sentences: Sentences) -> Sentences:
        return [[*ids[: min(model.config.max_positions or len(ids), len(ids)) - 1], ids[-1]] for ids in sentences]

    sources, targets = zip(*CHECK_PAIRS, strict=True)
    return truncate(model.tokenizer.encode_source(sources)), truncate(model.tokenizer.encode_target(targets))


def _check_scores(model: StoredModel, toolkit: Any, folder: Path, sources: Sentences, targets: Sentences) -> float:
    """Check that the toolkit's scores equal ours, and return the largest difference per token."""
    banned = model.banned_ids if toolkit.BANS_IN_WEIGHTS else ()
    difference = _score_difference(model, functools.partial(toolkit.score, model, folder), sources, targets, banned)
    if not difference <= TOLERANCE:
        raise _check_failure(f"scores in {toolkit.PACKAGES[0]} differ from ours by {difference:.3g} a token")
    return difference


def _check_text(
    model: StoredModel, toolkit: Any, folder: Path, sources: Sentences, forced_first: Sequence[int]
) -> None:
    """After the forced tokens, each token that the toolkit picks greedily must be our choice too, or tie with it."""
    max_tokens = min(MAX_OUTPUT_TOKENS, model.config.max_positions or MAX_OUTPUT_TOKENS)
    outputs, start = toolkit.decode(model, folder, sources, forced_first, max_tokens), len(forced_first)
    for logits, ids in zip(_logits(model, sources, outputs, model.banned_ids), outputs, strict=True):
        if ids[:start] != list(forced_first):
            raise _check_failure(f"{toolkit.PACKAGES[0]} doesn't begin with {model.tokenizer.piece(forced_first[0])!r}")
        logits[start : start + 1, model.config.end_id] = -np.inf  # Outputs may not be empty.
        for row, token in zip(logits[start:], ids[start:], strict=True):
            if not row[token] >= row.max() - TOLERANCE:
                theirs, ours = model.tokenizer.piece(token), model.tokenizer.piece(int(row.argmax()))
                raise _check_failure(
                    f"{toolkit.PACKAGES[0]} writes other text, with {theirs!r} where we write {ours!r}"
                )


def _check_bans(model: StoredModel, score: Scorer, source: Sequence[int]) -> None:
    """Check that a toolkit which has the bans in its weights can't write a banned token."""
    banned = model.banned_ids[:MAX_BANS_CHECKED]
    scores = score([source] * len(banned), [[token, model.config.end_id] for token in banned]) if banned else []
    for token, banned_score in zip(banned, scores, strict=True):
        if not banned_score < BANNED_SCORE:
            raise _check_failure(f"the banned token {model.tokenizer.piece(token)!r} could be written")


def _quantization_error(model: StoredModel, score: Scorer, sources: Sentences, targets: Sentences) -> float:
    """Return how far the toolkit's int8 scores are from our float32 scores, per token."""
    error = _score_difference(model, score, sources, targets, model.banned_ids)
    if not np.isfinite(error):
        raise _check_failure("its scores in int8 aren't finite")
    return error


def _score_difference(
    model: StoredModel, score: Scorer, sources: Sentences, targets: Sentences, banned: Sequence[int]
) -> float:
    # Banned tokens are left out, since the toolkit has no meaningful score for them.
    targets = [[token for token in ids[:-1] if token not in banned] + [ids[-1]] for ids in targets]
    ours = [
        (logits[np.arange(len(ids)), ids] - np.logaddexp.reduce(logits, axis=1)).sum()
        for logits, ids in zip(_logits(model, sources, targets, banned), targets, strict=True)
    ]
    return float(np.max(np.abs(np.subtract(ours, score(sources, targets))) / list(map(len, targets))))


def _logits(model: StoredModel, sources: Sentences, targets: Sentences, banned: Sequence[int]) -> list[np.ndarray]:
    """Return our logits for each pair, with the shape (target tokens, vocabulary)."""
    # With a generous minimum length, the checks of scores and of text share one compiled program.
    longest = max(MAX_OUTPUT_TOKENS * 4, *map(len, sources), *map(len, targets))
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


def _check_failure(reason: str) -> TransformerError:
    return TransformerError(f"The export failed its check: {reason}. Nothing was written.")
