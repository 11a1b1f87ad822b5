"""Corpora that have a prefix or languages of their own: the task of each, and which of them the run remembers."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from transformer.data.corpus import AnyCorpus
from transformer.decoding.task import ANY_LANGUAGE, Task, check_complete, own_task, remembering, settled_task
from transformer.errors import TransformerError
from transformer.storage.folder import StoredModel
from transformer.text.bpe import BpeTokenizer
from transformer.text.language_codes import same_language
from transformer.training.config import TrainConfig
from transformer.training.run.languages import languages_in_words

TAG = ">>{}<< "


def is_mixed(corpora: Sequence[AnyCorpus]) -> bool:
    return any(corpus.task for corpus in corpora)


def main_corpus(corpora: Sequence[AnyCorpus]) -> AnyCorpus:
    """The one whose task the run remembers. Back-translations have a prefix of their own, wherever they are listed."""
    return next((corpus for corpus in corpora if not corpus.task), corpora[0])


def with_tasks(config: TrainConfig, corpora: Sequence[AnyCorpus], model: StoredModel) -> tuple[StoredModel, list[Task]]:
    """The model, remembering the task that it is to be trained for, and the task of each corpus."""
    shared = settled_task(model, config.task, learning=True)
    if not is_mixed(corpora):
        check_complete(shared, model)
        return replace(model, usage=remembering(shared, model)), [shared] * len(corpora)

    usage = remembering(shared, model)
    if not shared.prefix and config.prefix is None:
        usage.options.pop("prefix")  # Nobody chose it, so a corpus's languages may still choose one of T5's.
    tasks = [_task_of(corpus, shared, replace(model, usage=usage)) for corpus in corpora]
    if isinstance(model.tokenizer, BpeTokenizer) and config.prefix is None:
        tasks = _tagged(corpora, tasks)
    _check_told_apart(corpora, tasks, model)
    place = corpora.index(main_corpus(corpora))
    if not (tasks[place].target_language or model.tokenizer.languages):
        tasks[place] = tasks[place]._replace(target_language=config.target_language)
    usage = remembering(tasks[place], model)
    if not model.tokenizer.languages:
        usage = replace(usage, prefixes=_prefixes(tasks, tasks[place], usage.prefixes))
    return replace(model, usage=usage), tasks


def signal_of(task: Task, model: StoredModel) -> tuple[int, ...]:
    """All that the model is told of a task."""
    tokenizer = task.tokenizer(model)
    return *tokenizer.encode_source([task.prefix])[0], *tokenizer.target_start


def described_mix(corpora: Sequence[AnyCorpus], tasks: Sequence[Task], model: StoredModel) -> list[str]:
    lines = [f"{corpus.name}: is trained with {_in_words(task)}." for corpus, task in zip(corpora, tasks, strict=True)]
    lines.append(f"Unless told otherwise, validation and decoding use {_in_words(own_task(model))}.")
    # A corpus that names no target may be in any language, so this can't be refused.
    named = {signal_of(task, model): task.target_language for task in tasks if task.target_language}
    for corpus, task in zip(corpora, tasks, strict=True):
        is_unnamed = not task.target_language and "prefix" not in corpus.task
        if is_unnamed and (language := named.get(signal_of(task, model))):
            lines.append(
                f"Warning: nothing tells the model that {corpus.name} isn't to {language}. "
                "If it has another target language, give its [[corpus]] a target_language."
            )
    return lines


def _task_of(corpus: AnyCorpus, shared: Task, model: StoredModel) -> Task:
    try:
        task = settled_task(model, corpus.task, learning=True) if corpus.task else shared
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
            and signal_of(task, model) == signal_of(other, model)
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
