"""What a model is asked to do with a text: its task, its prefix and its two languages."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from transformer.data.tasks import task_of_prefix
from transformer.decoding.options import Task
from transformer.errors import TransformerError
from transformer.storage.folder import GenerationConfig, StoredModel
from transformer.text.languages import model_language_code, same_language, validate_language
from transformer.tokenizers.base import SOURCE_FLAG, TARGET_FLAG, Tokenizer

LANGUAGES = ("source_language", "target_language")
ANY_LANGUAGE = "*"  # In `GenerationConfig.prefixes`, it is the source of a corpus that named only its target.
PROMPTED_FAMILIES = ("t5", "mt5")  # These do whatever their input asks, so they have no task of their own.
SUMMARY_PREFIX = "summarize: "


class Prompt(NamedTuple):
    """The fields are options of decoding. A language is in the model's own code, if it has one."""

    prefix: str = ""
    source_language: str | None = None
    target_language: str | None = None

    def tokenizer(self, model: StoredModel) -> Tokenizer:
        return model.tokenizer.for_languages(self.source_language, self.target_language)


def stored_prompt(model: StoredModel) -> Prompt:
    """The prompt that a run stored, or that an imported model forces. A tokenizer's src_lang is only a default."""
    options, forced = model.generation_config.options, model.generation_config.forced_first
    target = options.get("target_language") or (model.tokenizer.language_of(forced[0]) if forced else None)
    return Prompt(options.get("prefix", ""), options.get("source_language"), target)


def with_prompt(prompt: Prompt, model: StoredModel) -> GenerationConfig:
    """The model's generation config, with `prompt` as its stored prompt."""
    generation = model.generation_config
    options = {name: value for name, value in (generation.options | prompt._asdict()).items() if value is not None}
    forced = prompt.tokenizer(model).target_start if model.tokenizer.needs_languages else generation.forced_first
    return replace(generation, options=options, forced_first=forced)


def resolve_prompt(model: StoredModel, overrides: Mapping[str, Any], training: bool = False) -> Prompt:
    """Apply the caller's settings over the stored prompt. In `training`, a language may be new to the model."""
    tokenizer, generation, stored = model.tokenizer, model.generation_config, stored_prompt(model)
    prefix, source, target = (overrides.get(name) for name in Prompt._fields)
    is_told_by_prefix = model.family in PROMPTED_FAMILIES and not (
        generation.summarises or "task" in generation.options
    )
    if overrides.get("task") == "summarize" and is_told_by_prefix and prefix is None and not training:
        prefix = stored.prefix or SUMMARY_PREFIX
    source = _resolve_code(source, tokenizer.languages if tokenizer.needs_languages else (), SOURCE_FLAG)
    target = _resolve_code(target, tokenizer.languages, TARGET_FLAG)
    languages = source or stored.source_language, target or stored.target_language
    prompt = Prompt(stored.prefix if prefix is None else prefix, *languages)
    if tokenizer.needs_languages:
        return prompt
    if tokenizer.languages:
        return _reconcile_tags(prompt, tokenizer, gave_prefix=prefix is not None, gave_target=target is not None)
    if target is None and prompt.prefix != stored.prefix:
        return prompt._replace(target_language=None)  # Another prefix may well ask for another language.
    if prefix is not None:
        return prompt
    if target is not None and not same_language(target, stored.target_language):
        return _switch_target(prompt, stored, generation, training, any_source=source is None and not training)
    if source and stored.source_language and not same_language(source, stored.source_language):
        return _find_prefix(prompt, stored, generation, any_source=False) or prompt
    return prompt


def infer_task(model: StoredModel, prompt: Prompt) -> Task:
    """The task for a caller who names none. A stored task holds unless another prefix asks for something else."""
    generation, stored_prefix = model.generation_config, stored_prompt(model).prefix
    stored: Task | None = generation.options.get("task") or ("summarize" if generation.summarises else None)
    if stored and prompt.prefix == stored_prefix:
        return stored
    follows_prompts = model.family in PROMPTED_FAMILIES and not model.tokenizer.languages
    if not stored and (model.tokenizer.languages or model.family == "marian"):
        return "translate"
    if instructed := task_of_prefix(prompt.prefix):
        return instructed
    # A task that was learnt under one instruction says nothing about a T5's other prefixes.
    if stored and not (follows_prompts and task_of_prefix(stored_prefix)):
        return stored
    languages = prompt.source_language, prompt.target_language
    changes_language = prompt.prefix in generation.prefixes.values() or (
        all(languages) and not same_language(*languages)
    )
    return "generate" if follows_prompts and not changes_language else "translate"


def check_complete(prompt: Prompt, model: StoredModel, needs_target: bool = True) -> None:
    """Refuse a prompt that lacks a language that the model needs."""
    needed = {SOURCE_FLAG: prompt.source_language} | ({TARGET_FLAG: prompt.target_language} if needs_target else {})
    if model.tokenizer.needs_languages and (missing := [name for name, code in needed.items() if not code]):
        raise TransformerError(
            f"This model needs {' and '.join(missing)}. Give a plain code, such as de, "
            f"or one of its own {len(model.tokenizer.languages)}, such as {model.tokenizer.languages[0]}."
        )


def ignores_target_language(overrides: Mapping[str, Any], prompt: Prompt, model: StoredModel) -> bool:
    """Whether the caller may wrongly expect the target's language to choose what the model writes."""
    target, stored = overrides.get("target_language"), stored_prompt(model)
    if target is None or model.tokenizer.languages or overrides.get("prefix") is not None:
        return False
    if model.family == "transformer" and not (stored.target_language or model.generation_config.prefixes):
        return False  # The run has one direction, which the caller is only naming.
    known_prefixes = model.generation_config.prefixes.values()
    return not same_language(target, stored.target_language) and prompt.prefix not in known_prefixes


def _resolve_code(code: str | None, model_codes: tuple[str, ...], setting: str) -> str | None:
    if code is None:
        return None
    if model_codes:
        return model_language_code(code, model_codes, setting)
    validate_language(code, setting)
    return code


def _reconcile_tags(prompt: Prompt, tokenizer: Tokenizer, gave_prefix: bool, gave_target: bool) -> Prompt:
    """Both the prefix and the target language may set a language tag. The caller's wins over the stored one."""
    tag, rest = tokenizer.split_language_tag(prompt.prefix)
    if not tag:
        return prompt
    if not gave_target:
        return prompt._replace(target_language=None)
    if gave_prefix and tag != tokenizer.language_tag(prompt.target_language or ""):
        raise TransformerError(f"--prefix has the tag {tag.strip()}, but {TARGET_FLAG} is {prompt.target_language}.")
    return prompt._replace(prefix=rest)


def _uses_language_prefixes(stored: Prompt, generation: GenerationConfig) -> bool:
    """T5's config has a prefix for each language pair, and so does a run on corpora in several languages."""
    return bool(generation.prefixes) and (
        "prefix" not in generation.options or stored.prefix in generation.prefixes.values()
    )


def _find_prefix(prompt: Prompt, stored: Prompt, generation: GenerationConfig, any_source: bool) -> Prompt | None:
    """Look up the prefix for the prompt's languages. With `any_source`, another source language will also do."""
    if not _uses_language_prefixes(stored, generation):
        return None
    pairs = [(*pair.split(" to "), prefix) for pair, prefix in generation.prefixes.items()]
    sources = [(source, prefix) for source, target, prefix in pairs if same_language(target, prompt.target_language)]
    for source, prefix in sources:
        if source == ANY_LANGUAGE or same_language(source, prompt.source_language or source):
            return prompt._replace(prefix=prefix)
    return Prompt(sources[0][1], sources[0][0], prompt.target_language) if sources and any_source else None


def _switch_target(
    prompt: Prompt, stored: Prompt, generation: GenerationConfig, training: bool, any_source: bool
) -> Prompt:
    """Change the target language of a model that has no language tokens, or refuse to."""
    if found := _find_prefix(prompt, stored, generation, any_source):
        return found
    if _uses_language_prefixes(stored, generation) and not training:
        raise TransformerError(
            "This model selects its languages with a prefix, and its config has prefixes only for "
            f"{', '.join(generation.prefixes)}. Give --prefix, or other languages."
        )
    if stored.target_language and not training:
        raise TransformerError(
            f"{TARGET_FLAG} can't be {prompt.target_language}: the run was trained to write {stored.target_language}, "
            "and has no token for another language. If a prefix selects one, give --prefix too."
        )
    return prompt
