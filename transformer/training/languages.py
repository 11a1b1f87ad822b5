"""The task of a run, and of each corpus in a mix. A task is a prefix and two languages.

The model stores one task, which validation and decoding use by default. It is fixed when the run begins.
"""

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

LANGUAGE_TAG = ">>{}<< "


def check_same_languages(spec: RunSpec, model: StoredModel, settings: dict[str, Any]) -> None:
    """Refuse to resume with other languages or corpus prefixes. Language codes are compared by their meaning."""
    before = stored_task(model)
    now = resolve_task(model, {name: getattr(spec, name) for name in LANGUAGES}, training=True)
    tables = settings["corpus"]
    for name in LANGUAGES:
        # The stored task may have one corpus's own language. The shared language is then only in the settings.
        is_shared = any(table.get(name) for table in tables) and settings.get(name)
        old, new = settings[name] if is_shared else getattr(before, name), getattr(now, name)
        if getattr(spec, name) not in (None, settings.get(name)) and not _is_equivalent(name, old, new, model):
            raise TransformerError(
                f"{spec.out} holds a different run: {flag(name)} was {old!r} and is now {new!r}. "
                "Leave it out, or choose another --out."
            )
    for corpus, table in zip(spec.corpora, tables or [{}], strict=True):
        for name in TASK:
            if not _is_equivalent(name, old := table.get(name), new := corpus.task.get(name), model):
                raise TransformerError(
                    f"{spec.out} holds a different run: the {name} of the [[corpus]] {corpus.name} was {old!r} and "
                    f"is now {new!r}. Put it back, or choose another --out."
                )


def _is_equivalent(name: str, old: str | None, new: str | None, model: StoredModel) -> bool:
    if name not in LANGUAGES or None in (old, new) or old == new:
        return old == new
    old, new = (getattr(resolve_task(model, {name: code}, training=True), name) for code in (old, new))
    # Two of a model's own codes may be for one language.
    return old == new if old in model.tokenizer.languages else same_language(old, new)


def check_direction(corpus: AnyCorpus, task: Task, model: StoredModel) -> None:
    if "prefix" in corpus.task and not model.tokenizer.needs_languages:
        task = Task(**corpus.task)  # Its prefix may ask for the other direction.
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
    source, target = _base_language(task.source_language), _base_language(task.target_language)
    if source == target or not (names := corpus.read().names):
        return ()
    first, second = map(_base_language, names)
    are_languages = first and second and first != second
    return names if are_languages and source in (None, second) and target in (None, first) else ()


def describe_languages(task: Task) -> list[str]:
    return [f"Languages: {words}."] if (words := _language_pair(task)) else []


def _language_pair(task: Task) -> str:
    sides = ("from", task.source_language), ("to", task.target_language)
    return " ".join(f"{side} {code}" for side, code in sides if code)


def _base_language(code: str | None) -> str | None:
    known = parse_language(code) if code else None
    return known.language if known else None


def has_corpus_tasks(corpora: Sequence[AnyCorpus]) -> bool:
    return any(corpus.task for corpus in corpora)


def main_corpus(corpora: Sequence[AnyCorpus]) -> AnyCorpus:
    """The corpus whose task is stored. One without its own task is preferred, so tagged back-translations aren't."""
    return next((corpus for corpus in corpora if not corpus.task), corpora[0])


def with_tasks(spec: RunSpec, corpora: Sequence[AnyCorpus], model: StoredModel) -> tuple[StoredModel, list[Task]]:
    """Return the model with its stored task set, and the task of each corpus."""
    shared = resolve_task(model, spec.task, training=True)
    if not has_corpus_tasks(corpora):
        check_complete(shared, model)
        return replace(model, generation_config=with_task(shared, model)), [shared] * len(corpora)

    generation_config = with_task(shared, model)
    if not shared.prefix and spec.prefix is None:
        # No prefix was given, so a corpus's languages may still select one of T5's.
        generation_config.options.pop("prefix")
    tasks = [_corpus_task(corpus, shared, replace(model, generation_config=generation_config)) for corpus in corpora]
    if isinstance(model.tokenizer, BpeTokenizer) and spec.prefix is None:
        tasks = _add_language_tags(corpora, tasks)
    _check_distinguishable(corpora, tasks, model)
    main = corpora.index(main_corpus(corpora))
    if not (tasks[main].target_language or model.tokenizer.languages):
        tasks[main] = tasks[main]._replace(target_language=spec.target_language)
    generation_config = with_task(tasks[main], model)
    if not model.tokenizer.languages:
        prefixes = _prefix_table(tasks, tasks[main], generation_config.prefixes)
        generation_config = replace(generation_config, prefixes=prefixes)
    return replace(model, generation_config=generation_config), tasks


def task_tokens(task: Task, model: StoredModel) -> tuple[int, ...]:
    """The tokens by which the model can recognise a task."""
    tokenizer = task.tokenizer(model)
    return *tokenizer.encode_source([task.prefix])[0], *tokenizer.target_start


def describe_mix(corpora: Sequence[AnyCorpus], tasks: Sequence[Task], model: StoredModel) -> list[str]:
    lines = [f"{corpus.name}: uses {_describe_task(task)}." for corpus, task in zip(corpora, tasks, strict=True)]
    lines.append(f"By default, validation and decoding use {_describe_task(stored_task(model))}.")
    # A corpus that names no target may be in any language, so this is only a warning.
    target_by_tokens = {task_tokens(task, model): task.target_language for task in tasks if task.target_language}
    for corpus, task in zip(corpora, tasks, strict=True):
        is_unnamed = not task.target_language and "prefix" not in corpus.task
        if is_unnamed and (language := target_by_tokens.get(task_tokens(task, model))):
            lines.append(
                f"Warning: the model can't tell {corpus.name} from a corpus with the target language {language}. "
                "If it has another target language, give its [[corpus]] a target_language."
            )
    return lines


def _corpus_task(corpus: AnyCorpus, shared: Task, model: StoredModel) -> Task:
    try:
        task = resolve_task(model, corpus.task, training=True) if corpus.task else shared
        check_complete(task, model)
    except TransformerError as error:
        raise TransformerError(f"The [[corpus]] {corpus.name}: {error}") from error
    return task


def _add_language_tags(corpora: Sequence[AnyCorpus], tasks: list[Task]) -> list[Task]:
    """A vocabulary that we train has no language tokens, so with several target languages, a prefix names each."""
    codes = [task.target_language for task in tasks if task.target_language]
    spellings = {code: next(first for first in codes if same_language(first, code)) for code in codes}
    if len(set(spellings.values())) < 2:
        return tasks
    return [
        task._replace(prefix=LANGUAGE_TAG.format(spellings[task.target_language]))
        if task.target_language and not task.prefix and "prefix" not in corpus.task
        else task
        for corpus, task in zip(corpora, tasks, strict=True)
    ]


def _check_distinguishable(corpora: Sequence[AnyCorpus], tasks: Sequence[Task], model: StoredModel) -> None:
    def differ(first: str | None, second: str | None) -> bool:
        return bool(first and second) and not same_language(first, second)

    for (corpus, task), (other_corpus, other) in itertools.combinations(zip(corpora, tasks, strict=True), 2):
        if (
            differ(task.target_language, other.target_language)
            and not differ(task.source_language, other.source_language)
            and task_tokens(task, model) == task_tokens(other, model)
        ):
            raise TransformerError(
                f"The model has no way to know that it must write {task.target_language} for {corpus.name}, but "
                f"{other.target_language} for {other_corpus.name}. Give each [[corpus]] a prefix of its own."
            )


def _prefix_table(tasks: Sequence[Task], main: Task, known: dict[str, str]) -> dict[str, str]:
    """Map each language pair to its prefix. Of two, the longer is taken to mark back-translations, and is left out."""
    trained: dict[str, str] = {}
    for task in sorted(tasks, key=lambda task: (task != main, len(task.prefix))):
        if task.target_language:
            trained.setdefault(f"{task.source_language or ANY_LANGUAGE} to {task.target_language}", task.prefix)
    if len(trained) < 2 and not known:
        return {}
    return trained | {pair: prefix for pair, prefix in known.items() if pair not in trained}


def _describe_task(task: Task) -> str:
    prefix = f"the prefix {task.prefix!r}" if task.prefix else "no prefix"
    return ", ".join(filter(None, (prefix, _language_pair(task))))
