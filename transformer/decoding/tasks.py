"""What a model is asked to do with a text: its prefix and its two languages."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from transformer.errors import TransformerError
from transformer.storage.folder import GenerationConfig, StoredModel
from transformer.text.languages import model_language_code, same_language, validate_language
from transformer.tokenizers.base import SOURCE_FLAG, TARGET_FLAG, Tokenizer

LANGUAGES = ("source_language", "target_language")
ANY_LANGUAGE = "*"  # In `Usage.prefixes`, the source of a corpus that named only its target.


class Task(NamedTuple):
    """The fields are options of decoding. A language is in the model's own code, if it has one."""

    prefix: str = ""
    source_language: str | None = None
    target_language: str | None = None

    def tokenizer(self, model: StoredModel) -> Tokenizer:
        return model.tokenizer.for_languages(self.source_language, self.target_language)


def stored_task(model: StoredModel) -> Task:
    """What a run remembers, or an imported model forces. A tokenizer's src_lang is only a default, so it isn't read."""
    options, forced = model.generation_config.options, model.generation_config.forced_first
    target = options.get("target_language") or (model.tokenizer.language_of(forced[0]) if forced else None)
    return Task(options.get("prefix", ""), options.get("source_language"), target)


def with_task(task: Task, model: StoredModel) -> GenerationConfig:
    """The model's usage, with this as its own task."""
    options = {
        name: value for name, value in (model.generation_config.options | task._asdict()).items() if value is not None
    }
    forced = (
        task.tokenizer(model).target_start if model.tokenizer.needs_languages else model.generation_config.forced_first
    )
    return replace(model.generation_config, options=options, forced_first=forced)


def resolve_task(model: StoredModel, given: Mapping[str, Any], learning: bool = False) -> Task:
    """The caller's settings, then the model's. A model that is `learning` may be given a language that is new to it."""
    tokenizer, own = model.tokenizer, stored_task(model)
    prefix, source, target = (given.get(name) for name in Task._fields)
    source = _code(source, tokenizer.languages if tokenizer.needs_languages else (), SOURCE_FLAG)
    target = _code(target, tokenizer.languages, TARGET_FLAG)
    task = Task(own.prefix if prefix is None else prefix, source or own.source_language, target or own.target_language)
    if tokenizer.needs_languages:
        return task
    if tokenizer.languages:
        return _with_one_tag(task, tokenizer, gave_prefix=prefix is not None, gave_target=target is not None)
    if target is None and task.prefix != own.prefix:
        return task._replace(target_language=None)  # Another prefix may well ask for another language.
    if prefix is not None:
        return task
    if target is not None and not same_language(target, own.target_language):
        return _for_another_target(
            task, own, model.generation_config, learning, any_source=source is None and not learning
        )
    if source and own.source_language and not same_language(source, own.source_language):
        return _with_pairs_prefix(task, own, model.generation_config, any_source=False) or task
    return task


def check_complete(task: Task, model: StoredModel, writes: bool = True) -> None:
    """Only the source's language is needed where no target is written or read."""
    needed = {SOURCE_FLAG: task.source_language} | ({TARGET_FLAG: task.target_language} if writes else {})
    if model.tokenizer.needs_languages and (missing := [name for name, code in needed.items() if not code]):
        raise TransformerError(
            f"This model needs {' and '.join(missing)}. Give a plain code, such as de, "
            f"or one of its own {len(model.tokenizer.languages)}, such as {model.tokenizer.languages[0]}."
        )


def ignores_target_language(given: Mapping[str, Any], task: Task, model: StoredModel) -> bool:
    """Whether the caller may wrongly expect the target's language to choose what the model writes."""
    target, own = given.get("target_language"), stored_task(model)
    if target is None or model.tokenizer.languages or given.get("prefix") is not None:
        return False
    return (
        not same_language(target, own.target_language) and task.prefix not in model.generation_config.prefixes.values()
    )


def _code(code: str | None, own: tuple[str, ...], setting: str) -> str | None:
    if code is None:
        return None
    if own:
        return model_language_code(code, own, setting)
    validate_language(code, setting)
    return code


def _with_one_tag(task: Task, tokenizer: Tokenizer, gave_prefix: bool, gave_target: bool) -> Task:
    """A prefix may hold a tag too. What the caller gave wins over what the run remembers."""
    tag, rest = tokenizer.split_language_tag(task.prefix)
    if not tag:
        return task
    if not gave_target:
        return task._replace(target_language=None)
    if gave_prefix and tag != tokenizer.language_tag(task.target_language or ""):
        raise TransformerError(f"--prefix has the tag {tag.strip()}, but {TARGET_FLAG} is {task.target_language}.")
    return task._replace(prefix=rest)


def _chooses_by_prefix(own: Task, generation_config: GenerationConfig) -> bool:
    """T5's config has a prefix for each pair that it was taught, and so has a run on corpora in several languages."""
    return bool(generation_config.prefixes) and (
        "prefix" not in generation_config.options or own.prefix in generation_config.prefixes.values()
    )


def _with_pairs_prefix(task: Task, own: Task, generation_config: GenerationConfig, any_source: bool) -> Task | None:
    """With `any_source`, the source's language is only remembered, and gives way if no pair has it."""
    if not _chooses_by_prefix(own, generation_config):
        return None
    pairs = [(*pair.split(" to "), prefix) for pair, prefix in generation_config.prefixes.items()]
    sources = [(source, prefix) for source, target, prefix in pairs if same_language(target, task.target_language)]
    for source, prefix in sources:
        if source == ANY_LANGUAGE or same_language(source, task.source_language or source):
            return task._replace(prefix=prefix)
    return Task(sources[0][1], sources[0][0], task.target_language) if sources and any_source else None


def _for_another_target(
    task: Task, own: Task, generation_config: GenerationConfig, learning: bool, any_source: bool
) -> Task:
    """For a model without language tokens."""
    if found := _with_pairs_prefix(task, own, generation_config, any_source):
        return found
    if _chooses_by_prefix(own, generation_config) and not learning:
        raise TransformerError(
            f"This model is told its languages by a prefix, and its config has one only for "
            f"{', '.join(generation_config.prefixes)}. Give --prefix, or other languages."
        )
    if own.target_language and not learning:
        raise TransformerError(
            f"{TARGET_FLAG} can't be {task.target_language}: the run was trained to write {own.target_language}, "
            "and has no token for another language. If a prefix chooses one, give --prefix too."
        )
    return task
