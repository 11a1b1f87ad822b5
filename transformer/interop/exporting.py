"""Exports a model, and checks the result in the other toolkit."""

import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformer.data.store import Sentences
from transformer.decoding.task import own_task, remembering
from transformer.errors import TransformerError
from transformer.interop import to_ctranslate2, to_huggingface
from transformer.interop.checking import check_bans, check_scores, check_text, rounding_cost
from transformer.interop.ctranslate2_spec import rounded_params
from transformer.storage.folder import StoredModel, check_unused, new_folder
from transformer.terminal import note

TARGETS: dict[str, Any] = {"ctranslate2": to_ctranslate2, "huggingface": to_huggingface}
CHECK_PAIRS = [
    ("The house is small.", "Das Haus ist klein."),
    ("We will buy two books at school tomorrow.", "我们明天会在学校买两本书。"),
    ("Where is the station?", "Where is the station?"),
]
COSTLY_ROUNDING = 1.0  # In log-probability, for each token.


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
            to_ctranslate2.write(model, folder, in_int8=True)
            checked = _check_int8(speaking, folder, first)
        else:
            target.write(model, folder)
            checked = _check(speaking, target, folder, first)
    note(f"Wrote {output}. {checked}")
    _note_what_to_add(model)
    if target is to_ctranslate2:
        to_ctranslate2.note_what_to_give(speaking, first)


def _in_languages(model: StoredModel) -> tuple[StoredModel, Sequence[int]]:
    """The model with its own languages, or any two if it has none, and the tokens with which its outputs begin."""
    task, tokenizer = own_task(model), model.tokenizer
    if tokenizer.needs_languages:
        source, target = task.source_language or tokenizer.languages[0], task.target_language or tokenizer.languages[-1]
        task = task._replace(source_language=source, target_language=target)
    return replace(model, tokenizer=task.tokenizer(model)), remembering(task, model).forced_first


def _note_what_to_add(model: StoredModel) -> None:
    task = own_task(model)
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
    checked = _check(replace(model, params=rounded_params(model.params)), to_ctranslate2, folder, first)
    sources, targets = _check_pairs(model)

    def score_in_int8(sources: Sentences, targets: Sentences) -> list[float]:
        return to_ctranslate2.score(model, folder, sources, targets, compute_type="default")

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
