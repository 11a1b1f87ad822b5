"""The prompt of a run, and of each corpus in a mix. A prompt is a prefix and two languages.

The model stores one prompt, which validation and decoding use by default. It is fixed when the run begins.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformer.data.corpus import PROMPT_SETTINGS, AnyCorpus, main_corpus
from transformer.decoding.tasks import (
    ANY_LANGUAGE,
    LANGUAGES,
    Prompt,
    check_complete,
    resolve_prompt,
    stored_prompt,
    with_prompt,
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
    before = stored_prompt(model)
    now = resolve_prompt(model, {name: getattr(spec, name) for name in LANGUAGES}, training=True)
    tables = settings["corpus"]
    for name in LANGUAGES:
        # The stored prompt may have one corpus's own language. The shared language is then only in the settings.
        is_shared = any(table.get(name) for table in tables) and settings.get(name)
        old, new = settings[name] if is_shared else getattr(before, name), getattr(now, name)
        if getattr(spec, name) not in (None, settings.get(name)) and not _is_equivalent(name, old, new, model):
            raise TransformerError(
                f"{spec.out} holds a different run: {flag(name)} was {old!r} and is now {new!r}. "
                "Leave it out, or choose another --out."
            )
    for corpus, table in zip(spec.corpora, tables or [{}], strict=True):
        for name in PROMPT_SETTINGS:
            if not _is_equivalent(name, old := table.get(name), new := corpus.prompt.get(name), model):
                raise TransformerError(
                    f"{spec.out} holds a different run: the {name} of the [[corpus]] {corpus.name} was {old!r} and "
                    f"is now {new!r}. Put it back, or choose another --out."
                )


def _is_equivalent(name: str, old: str | None, new: str | None, model: StoredModel) -> bool:
    if name not in LANGUAGES or None in (old, new) or old == new:
        return old == new
    old, new = (getattr(resolve_prompt(model, {name: code}, training=True), name) for code in (old, new))
    # Two of a model's own codes may be for one language.
    return old == new if old in model.tokenizer.languages else same_language(old, new)


def check_direction(corpus: AnyCorpus, prompt: Prompt, model: StoredModel) -> None:
    if "prefix" in corpus.prompt and not model.tokenizer.needs_languages:
        prompt = Prompt(**corpus.prompt)  # Its prefix may ask for the other direction.
    if not (names := reversed_columns(corpus, prompt)):
        return
    read = f"{corpus.name}: is read from {names[0]} to {names[1]}"
    if corpus.prompt:
        raise TransformerError(
            f"{read}, but its languages go the other way. "
            f'Give its [[corpus]] columns = ["{names[1]}", "{names[0]}"], or other languages.'
        )
    raise TransformerError(
        f"{read}, but the run's languages go the other way. "
        f"Give --columns {names[1]} {names[0]}, or change --source-language and --target-language."
    )


def reversed_columns(corpus: AnyCorpus, prompt: Prompt) -> Sequence[str]:
    """The columns that are about to be read, if they are named for the prompt's languages in the other order."""
    source, target = _base_language(prompt.source_language), _base_language(prompt.target_language)
    if source == target or not (names := corpus.read().names):
        return ()
    first, second = map(_base_language, names)
    are_languages = first and second and first != second
    return names if are_languages and source in (None, second) and target in (None, first) else ()


def describe_languages(prompt: Prompt) -> list[str]:
    return [f"Languages: {words}."] if (words := _language_pair(prompt)) else []


def _language_pair(prompt: Prompt) -> str:
    sides = ("from", prompt.source_language), ("to", prompt.target_language)
    return " ".join(f"{side} {code}" for side, code in sides if code)


def _base_language(code: str | None) -> str | None:
    known = parse_language(code) if code else None
    return known.language if known else None


def has_corpus_prompts(corpora: Sequence[AnyCorpus]) -> bool:
    return any(corpus.prompt for corpus in corpora)


def with_prompts(spec: RunSpec, corpora: Sequence[AnyCorpus], model: StoredModel) -> tuple[StoredModel, list[Prompt]]:
    """Return the model with its stored prompt set, and the prompt of each corpus."""
    shared = resolve_prompt(model, spec.prompt, training=True)
    if not has_corpus_prompts(corpora):
        check_complete(shared, model)
        return replace(model, generation_config=with_prompt(shared, model)), [shared] * len(corpora)

    generation_config = with_prompt(shared, model)
    if not shared.prefix and spec.prefix is None:
        # No prefix was given, so a corpus's languages may still select one of T5's.
        generation_config.options.pop("prefix")
    prompts = [
        _corpus_prompt(corpus, shared, replace(model, generation_config=generation_config)) for corpus in corpora
    ]
    if isinstance(model.tokenizer, BpeTokenizer) and spec.prefix is None:
        prompts = _add_language_tags(corpora, prompts)
    _check_distinguishable(corpora, prompts, model)
    main = corpora.index(main_corpus(corpora))
    if not (prompts[main].target_language or model.tokenizer.languages):
        prompts[main] = prompts[main]._replace(target_language=spec.target_language)
    generation_config = with_prompt(prompts[main], model)
    if not model.tokenizer.languages:
        prefixes = _prefix_table(prompts, prompts[main], generation_config.prefixes)
        generation_config = replace(generation_config, prefixes=prefixes)
    return replace(model, generation_config=generation_config), prompts


def prompt_tokens(prompt: Prompt, model: StoredModel) -> tuple[int, ...]:
    """The tokens by which the model can recognise a prompt."""
    tokenizer = prompt.tokenizer(model)
    return *tokenizer.encode_source([prompt.prefix])[0], *tokenizer.target_start


def describe_mix(corpora: Sequence[AnyCorpus], prompts: Sequence[Prompt], model: StoredModel) -> list[str]:
    lines = [
        f"{corpus.name}: uses {_describe_prompt(prompt)}." for corpus, prompt in zip(corpora, prompts, strict=True)
    ]
    lines.append(f"By default, validation and decoding use {_describe_prompt(stored_prompt(model))}.")
    # A corpus that names no target may be in any language, so this is only a warning.
    target_by_tokens = {
        prompt_tokens(prompt, model): prompt.target_language for prompt in prompts if prompt.target_language
    }
    for corpus, prompt in zip(corpora, prompts, strict=True):
        is_unnamed = not prompt.target_language and "prefix" not in corpus.prompt
        if is_unnamed and (language := target_by_tokens.get(prompt_tokens(prompt, model))):
            lines.append(
                f"Warning: the model can't tell {corpus.name} from a corpus with the target language {language}. "
                "If it has another target language, give its [[corpus]] a target_language."
            )
    return lines


def _corpus_prompt(corpus: AnyCorpus, shared: Prompt, model: StoredModel) -> Prompt:
    try:
        prompt = resolve_prompt(model, corpus.prompt, training=True) if corpus.prompt else shared
        check_complete(prompt, model)
    except TransformerError as error:
        raise TransformerError(f"The [[corpus]] {corpus.name}: {error}") from error
    return prompt


def _add_language_tags(corpora: Sequence[AnyCorpus], prompts: list[Prompt]) -> list[Prompt]:
    """A vocabulary that we train has no language tokens, so with several target languages, a prefix names each."""
    codes = [prompt.target_language for prompt in prompts if prompt.target_language]
    spellings = {code: next(first for first in codes if same_language(first, code)) for code in codes}
    if len(set(spellings.values())) < 2:
        return prompts
    return [
        prompt._replace(prefix=LANGUAGE_TAG.format(spellings[prompt.target_language]))
        if prompt.target_language and not prompt.prefix and "prefix" not in corpus.prompt
        else prompt
        for corpus, prompt in zip(corpora, prompts, strict=True)
    ]


def _check_distinguishable(corpora: Sequence[AnyCorpus], prompts: Sequence[Prompt], model: StoredModel) -> None:
    def differ(first: str | None, second: str | None) -> bool:
        return bool(first and second) and not same_language(first, second)

    for (corpus, prompt), (other_corpus, other) in itertools.combinations(zip(corpora, prompts, strict=True), 2):
        if (
            differ(prompt.target_language, other.target_language)
            and not differ(prompt.source_language, other.source_language)
            and prompt_tokens(prompt, model) == prompt_tokens(other, model)
        ):
            raise TransformerError(
                f"The model has no way to know that it must write {prompt.target_language} for {corpus.name}, but "
                f"{other.target_language} for {other_corpus.name}. Give each [[corpus]] a prefix of its own."
            )


def _prefix_table(prompts: Sequence[Prompt], main: Prompt, known: dict[str, str]) -> dict[str, str]:
    """Map each language pair to its prefix. Of two, the longer is taken to mark back-translations, and is left out."""
    trained: dict[str, str] = {}
    for prompt in sorted(prompts, key=lambda prompt: (prompt != main, len(prompt.prefix))):
        if prompt.target_language:
            trained.setdefault(f"{prompt.source_language or ANY_LANGUAGE} to {prompt.target_language}", prompt.prefix)
    if len(trained) < 2 and not known:
        return {}
    return trained | {pair: prefix for pair, prefix in known.items() if pair not in trained}


def _describe_prompt(prompt: Prompt) -> str:
    prefix = f"the prefix {prompt.prefix!r}" if prompt.prefix else "no prefix"
    return ", ".join(filter(None, (prefix, _language_pair(prompt))))
