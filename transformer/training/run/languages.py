"""A run's languages: settled when it begins, and the same ever after."""

from collections.abc import Sequence
from typing import Any

from transformer.data.corpus import TASK, AnyCorpus
from transformer.decoding.task import LANGUAGES, Task, own_task, settled_task
from transformer.errors import TransformerError
from transformer.settings import flag
from transformer.storage.folder import StoredModel
from transformer.text.language_codes import parsed, same_language
from transformer.training.config import TrainConfig


def check_same_languages(config: TrainConfig, model: StoredModel, settings: dict[str, Any]) -> None:
    """The run's may be left out, and any may be spelt otherwise. So a corpus's prefix is compared here too."""
    before = own_task(model)
    now = settled_task(model, {name: getattr(config, name) for name in LANGUAGES}, learning=True)
    tables = settings["corpus"]
    for name in LANGUAGES:
        # The run remembers a corpus's own language, in place of the one that the other corpora share.
        is_shared = any(table.get(name) for table in tables) and settings.get(name)
        old, new = settings[name] if is_shared else getattr(before, name), getattr(now, name)
        if getattr(config, name) not in (None, settings.get(name)) and not _means_the_same(name, old, new, model):
            raise TransformerError(
                f"{config.out} holds a different run: {flag(name)} was {old!r} and is now {new!r}. "
                "Leave it out, or choose another --out."
            )
    for corpus, table in zip(config.corpora, tables or [{}], strict=True):
        for name in TASK:
            if not _means_the_same(name, old := table.get(name), new := getattr(corpus, name), model):
                raise TransformerError(
                    f"{config.out} holds a different run: the {name} of the [[corpus]] {corpus.name} was {old!r} and "
                    f"is now {new!r}. Put it back, or choose another --out."
                )


def _means_the_same(name: str, old: str | None, new: str | None, model: StoredModel) -> bool:
    if name not in LANGUAGES or None in (old, new) or old == new:
        return old == new
    old, new = (getattr(settled_task(model, {name: code}, learning=True), name) for code in (old, new))
    # Two of a model's own codes may be for one language.
    return old == new if old in model.tokenizer.languages else same_language(old, new)


def check_direction(corpus: AnyCorpus, rules: int, task: Task, model: StoredModel) -> None:
    if "prefix" in corpus.task and not model.tokenizer.needs_languages:
        task = Task(**corpus.task)  # Its prefix may well ask for the other direction.
    if not (names := backward_columns(corpus, rules, task)):
        return
    read = f"{corpus.name}: is read from {names[0]} to {names[1]}"
    if corpus.task:
        raise TransformerError(
            f"{read}, but its languages go the other way. "
            f'Give its [[corpus]] columns = ["{names[1]}", "{names[0]}"], or other languages.'
        )
    raise TransformerError(
        f"{read}, but the run's languages go the other way. "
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
    return [f"Languages: {words}."] if (words := languages_in_words(task)) else []


def languages_in_words(task: Task) -> str:
    sides = ("from", task.source_language), ("to", task.target_language)
    return " ".join(f"{side} {code}" for side, code in sides if code)


def _language(code: str | None) -> str | None:
    known = parsed(code) if code else None
    return known.language if known else None
