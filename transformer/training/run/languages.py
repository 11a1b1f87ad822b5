"""A run's languages: settled when it begins, and the same ever after."""

from collections.abc import Sequence
from dataclasses import replace

from transformer.data.corpus import AnyCorpus
from transformer.decoding.task import LANGUAGES, Task, check_complete, own_task, remembering, settled_task
from transformer.errors import TransformerError
from transformer.settings import flag
from transformer.storage.folder import StoredModel
from transformer.text.language_codes import checked_code, parsed, same_language
from transformer.training.config import TrainConfig


def check_codes(config: TrainConfig) -> None:
    """For a new model, before its vocabulary is learnt."""
    for name in LANGUAGES:
        if (code := getattr(config, name)) is not None:
            checked_code(code, flag(name))


def with_task(config: TrainConfig, model: StoredModel) -> StoredModel:
    """The model, remembering the prefix and the languages that it is to be trained with."""
    task = settled_task(model, {name: getattr(config, name) for name in Task._fields}, learning=True)
    check_complete(task, model)
    return replace(model, usage=remembering(task, model))


def check_same_languages(config: TrainConfig, model: StoredModel) -> None:
    """They may be left out, or spelt otherwise."""
    before = own_task(model)
    now = settled_task(model, {name: getattr(config, name) for name in LANGUAGES}, learning=True)
    for name in LANGUAGES:
        old, new = getattr(before, name), getattr(now, name)
        # Two of a model's own codes may be for one language.
        if getattr(config, name) and not (old == new if old in model.tokenizer.languages else same_language(old, new)):
            raise TransformerError(
                f"{config.out} holds a different run: {flag(name)} was {old!r} and is now {new!r}. "
                "Leave it out, or choose another --out."
            )


def check_direction(corpus: AnyCorpus, rules: int, task: Task) -> None:
    if names := backward_columns(corpus, rules, task):
        raise TransformerError(
            f"{corpus.name}: is read from {names[0]} to {names[1]}, but the run's languages go the other way. "
            f"Give --columns {names[1]} {names[0]}, or change --source-language and --target-language."
        )


def backward_columns(corpus: AnyCorpus, rules: int, task: Task) -> Sequence[str]:
    """The columns that are about to be read, if they are named for the task's languages in the other order."""
    source, target = _language(task.source_language), _language(task.target_language)
    if source == target or not (names := corpus.read(rules).names):
        return ()
    first, second = map(_language, names)
    are_languages = first and second and first != second
    return names if are_languages and source in (None, second) and target in (None, first) else ()


def described(task: Task) -> list[str]:
    sides = [f"{side} {code}" for side, code in (("from", task.source_language), ("to", task.target_language)) if code]
    return [f"Languages: {' '.join(sides)}."] if sides else []


def _language(code: str | None) -> str | None:
    known = parsed(code) if code else None
    return known.language if known else None
