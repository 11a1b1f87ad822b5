"""The prefix and the languages of a run, and of each corpus in a mix."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformer.data.corpus import TASK, AnyCorpus
from transformer.decoding.tasks import (
    ANY_LANGUAGE,
    LANGUAGES,
    Task,
    check_complete,
    resolve_task,
    stored_task,
    with_task,
)
from transformer.errors import TransformerError
from transformer.settings import flag
from transformer.storage.folder import StoredModel
from transformer.text.languages import parse_language, same_language
from transformer.tokenizers.bpe import BpeTokenizer
from transformer.training.spec import RunSpec

TAG = ">>{}<< "


# A run's languages: settled when it begins, and the same ever after.


def check_same_languages(spec: RunSpec, model: StoredModel, settings: dict[str, Any]) -> None:
    """The run's may be left out, and any may be spelt otherwise. So a corpus's prefix is compared here too."""
    before = stored_task(model)
    now = resolve_task(model, {name: getattr(spec, name) for name in LANGUAGES}, learning=True)
    tables = settings["corpus"]
    for name in LANGUAGES:
        # The run remembers a corpus's own language, in place of the one that the other corpora share.
        is_shared = any(table.get(name) for table in tables) and settings.get(name)
        old, new = settings[name] if is_shared else getattr(before, name), getattr(now, name)
        if getattr(spec, name) not in (None, settings.get(name)) and not _means_the_same(name, old, new, model):
            raise TransformerError(
                f"{spec.out} holds a different run: {flag(name)} was {old!r} and is now {new!r}. "
                "Leave it out, or choose another --out."
            )
    for corpus, table in zip(spec.corpus, tables, strict=True):
        for name in TASK:
            if not _means_the_same(name, old := table.get(name), new := getattr(corpus, name), model):
                raise TransformerError(
                    f"{spec.out} holds a different run: the {name} of the [[corpus]] {corpus.name} was {old!r} and "
                    f"is now {new!r}. Put it back, or choose another --out."
                )


def _means_the_same(name: str, old: str | None, new: str | None, model: StoredModel) -> bool:
    if name not in LANGUAGES or None in (old, new) or old == new:
        return old == new
    old, new = (getattr(resolve_task(model, {name: code}, learning=True), name) for code in (old, new))
    # Two of a model's own codes may be for one language.
    return old == new if old in model.tokenizer.languages else same_language(old, new)


def check_direction(corpus: AnyCorpus, task: Task, model: StoredModel) -> None:
    if "prefix" in corpus.task and not model.tokenizer.needs_languages:
        task = Task(**corpus.task)  # Its prefix may well ask for the other direction.
    if not (names := reversed_columns(corpus, task)):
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


def reversed_columns(corpus: AnyCorpus, task: Task) -> Sequence[str]:
    """The columns that are about to be read, if they are named for the task's languages in the other order."""
    source, target = _language(task.source_language), _language(task.target_language)
    if source == target or not (names := corpus.read().names):
        return ()
    first, second = map(_language, names)
    are_languages = first and second and first != second
    return names if are_languages and source in (None, second) and target in (None, first) else ()


def describe_languages(task: Task) -> list[str]:
    return [f"Languages: {words}."] if (words := languages_in_words(task)) else []


def languages_in_words(task: Task) -> str:
    sides = ("from", task.source_language), ("to", task.target_language)
    return " ".join(f"{side} {code}" for side, code in sides if code)


def _language(code: str | None) -> str | None:
    known = parse_language(code) if code else None
    return known.language if known else None


# Corpora that have a prefix or languages of their own: the task of each, and which of them the run remembers.


def has_corpus_tasks(corpora: Sequence[AnyCorpus]) -> bool:
    return any(corpus.task for corpus in corpora)


def main_corpus(corpora: Sequence[AnyCorpus]) -> AnyCorpus:
    """The one whose task the run remembers. Back-translations have a prefix of their own, wherever they are listed."""
    return next((corpus for corpus in corpora if not corpus.task), corpora[0])


def with_tasks(spec: RunSpec, corpora: Sequence[AnyCorpus], model: StoredModel) -> tuple[StoredModel, list[Task]]:
    """The model, remembering the task that it is to be trained for, and the task of each corpus."""
    shared = resolve_task(model, spec.task, learning=True)
    if not has_corpus_tasks(corpora):
        check_complete(shared, model)
        return replace(model, generation_config=with_task(shared, model)), [shared] * len(corpora)

    generation_config = with_task(shared, model)
    if not shared.prefix and spec.prefix is None:
        generation_config.options.pop(
            "prefix"
        )  # Nobody chose it, so a corpus's languages may still choose one of T5's.
    tasks = [_task_of(corpus, shared, replace(model, generation_config=generation_config)) for corpus in corpora]
    if isinstance(model.tokenizer, BpeTokenizer) and spec.prefix is None:
        tasks = _tagged(corpora, tasks)
    _check_told_apart(corpora, tasks, model)
    place = corpora.index(main_corpus(corpora))
    if not (tasks[place].target_language or model.tokenizer.languages):
        tasks[place] = tasks[place]._replace(target_language=spec.target_language)
    generation_config = with_task(tasks[place], model)
    if not model.tokenizer.languages:
        generation_config = replace(
            generation_config, prefixes=_prefixes(tasks, tasks[place], generation_config.prefixes)
        )
    return replace(model, generation_config=generation_config), tasks


def task_tokens(task: Task, model: StoredModel) -> tuple[int, ...]:
    """All that the model is told of a task."""
    tokenizer = task.tokenizer(model)
    return *tokenizer.encode_source([task.prefix])[0], *tokenizer.target_start


def describe_mix(corpora: Sequence[AnyCorpus], tasks: Sequence[Task], model: StoredModel) -> list[str]:
    lines = [f"{corpus.name}: is trained with {_in_words(task)}." for corpus, task in zip(corpora, tasks, strict=True)]
    lines.append(f"Unless told otherwise, validation and decoding use {_in_words(stored_task(model))}.")
    # A corpus that names no target may be in any language, so this can't be refused.
    named = {task_tokens(task, model): task.target_language for task in tasks if task.target_language}
    for corpus, task in zip(corpora, tasks, strict=True):
        is_unnamed = not task.target_language and "prefix" not in corpus.task
        if is_unnamed and (language := named.get(task_tokens(task, model))):
            lines.append(
                f"Warning: nothing tells the model that {corpus.name} isn't to {language}. "
                "If it has another target language, give its [[corpus]] a target_language."
            )
    return lines


def _task_of(corpus: AnyCorpus, shared: Task, model: StoredModel) -> Task:
    try:
        task = resolve_task(model, corpus.task, learning=True) if corpus.task else shared
        check_complete(task, model)
    except TransformerError as error:
        raise TransformerError(f"The [[corpus]] {corpus.name}: {error}") from error
    return task


def _tagged(corpora: Sequence[AnyCorpus], tasks: list[Task]) -> list[Task]:
    """Our vocabularies have no language tokens, so where there are several targets, a prefix must name each."""
    codes = [task.target_language for task in tasks if task.target_language]
    spellings = {code: next(first for first in codes if same_language(first, code)) for code in codes}
    if len(set(spellings.values())) < 2:
        return tasks
    return [
        task._replace(prefix=TAG.format(spellings[task.target_language]))
        if task.target_language and not task.prefix and "prefix" not in corpus.task
        else task
        for corpus, task in zip(corpora, tasks, strict=True)
    ]


def _check_told_apart(corpora: Sequence[AnyCorpus], tasks: Sequence[Task], model: StoredModel) -> None:
    def differ(first: str | None, second: str | None) -> bool:
        return bool(first and second) and not same_language(first, second)

    for (corpus, task), (other_corpus, other) in itertools.combinations(zip(corpora, tasks, strict=True), 2):
        if (
            differ(task.target_language, other.target_language)
            and not differ(task.source_language, other.source_language)
            and task_tokens(task, model) == task_tokens(other, model)
        ):
            raise TransformerError(
                f"Nothing would tell the model to write {task.target_language} for {corpus.name}, but "
                f"{other.target_language} for {other_corpus.name}. Give each [[corpus]] a prefix of its own."
            )


def _prefixes(tasks: Sequence[Task], main: Task, known: dict[str, str]) -> dict[str, str]:
    """So that decoding can be asked for languages. Of two prefixes for a pair, the longer marks back-translations."""
    taught: dict[str, str] = {}
    for task in sorted(tasks, key=lambda task: (task != main, len(task.prefix))):
        if task.target_language:
            taught.setdefault(f"{task.source_language or ANY_LANGUAGE} to {task.target_language}", task.prefix)
    if len(taught) < 2 and not known:
        return {}
    return taught | {pair: prefix for pair, prefix in known.items() if pair not in taught}


def _in_words(task: Task) -> str:
    prefix = f"the prefix {task.prefix!r}" if task.prefix else "no prefix"
    return ", ".join(filter(None, (prefix, languages_in_words(task))))
