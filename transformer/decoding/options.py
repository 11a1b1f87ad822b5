"""The options of decoding. The flags of `decode.py` and the keywords of `translate` are these fields."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from transformer.errors import TransformerError
from transformer.model.config import ModelConfig
from transformer.search.options import MAX_LENGTH, SearchOptions
from transformer.settings import File, LanguageCode, check_settings, flag, type_hints

# Lines are decoded in windows, so that memory stays flat. A window has this many on a CPU, or per accelerator.
WINDOW_LINES = 4096
SAMPLING = ("sample", "temperature", "top_k", "top_p")  # Any of these turns sampling on.
# What an imported model's generation_config.json calls our options.
GENERATION_NAMES = {
    "beam": "num_beams",
    "alpha": "length_penalty",
    "min_length": "min_new_tokens",
    "no_repeat_ngram": "no_repeat_ngram_size",
    "repetition_penalty": "repetition_penalty",
    "sample": "do_sample",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}
SourceLength = Annotated[int, Meta(ge=2, le=MAX_LENGTH)]
Task = Literal["translate", "summarize", "generate"]
Precision = Literal["auto", "float32", "bfloat16", "int8"]


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    """Sentences, placeholders and glossaries"""

    task: Task | None = None
    """translate splits text into sentences and keeps its placeholders and layout. summarize reads each record whole.
    generate passes text in and out exactly as it is. The default is inferred from the model and its prefix."""
    prefix: str = ""
    """Text to put before each source, such as T5's task. The default is the prefix that the run was trained with."""
    source_language: LanguageCode | None = None
    """The model's own code, or a plain one such as de. NLLB, M2M100 and mBART need it. The default is the run's."""
    target_language: LanguageCode | None = None
    """The language of the output. It also puts MADLAD's or Marian's language tag before each source."""
    forced_start: str = ""
    """Text with which every output must begin."""
    split_sentences: bool | None = None
    """Translate each sentence separately. It is on for translation, unless the run was trained on whole paragraphs."""
    max_source_length: SourceLength | None = None
    """Translation splits a text with more tokens, and other tasks truncate it. The default is the model's limit."""
    language: LanguageCode = "en"
    """The language for the sentence splitter, such as de or pt-BR. --source-language changes its default."""
    protect: bool | None = None
    """Keep placeholders, tags, addresses, code, and what the vocabulary lacks. It is on for translation."""
    protect_pattern: tuple[Annotated[str, "REGEX"], ...] = ()
    """Regular expressions for more text to keep. They turn --protect on."""
    glossary: File | None = None
    """A file of pairs: terms, and the translations that the output must use for them."""
    glossary_columns: Annotated[tuple[str, str] | None, "COLUMN"] = None
    """The glossary's columns of terms and translations, if it has more than two."""
    details: bool = False
    """Add each token's log-probability and its place in the source, and flag lines that a person should check."""


@dataclass(frozen=True, kw_only=True)
class DecodeOptions(SearchOptions, TextOptions):
    """The keywords of `translate`. A default applies only if neither the caller nor the model sets that option."""

    @property
    def needs_token_log_probs(self) -> bool:
        return self.details


def resolve_options(overrides: Mapping[str, Any], model_options: Mapping[str, Any]) -> DecodeOptions:
    """Apply the caller's options over the model's, over the defaults. An override of None counts as not given."""
    known = type_hints(DecodeOptions)
    overrides = {name: value for name, value in overrides.items() if value is not None or name not in known}
    overrides = check_settings(DecodeOptions, overrides)
    sampling = [name for name in SAMPLING if overrides.get(name)]
    if sampling and overrides.get("sample", True):
        if (beam := overrides.get("beam", 1)) > 1:
            raise TransformerError(f"{flag(sampling[0])} is for sampling, which can't go with --beam {beam}.")
        overrides["sample"] = True
    elif "beam" in overrides:
        overrides["sample"] = False
    inherited = {name: value for name, value in model_options.items() if name not in overrides}
    options = DecodeOptions(**check_settings(DecodeOptions, inherited), **overrides)
    if options.sample:
        options = replace(options, beam=1)
    elif "beam" not in overrides:
        options = replace(options, beam=max(options.beam, options.n_best))
    if options.protect_pattern:
        if overrides.get("protect") is False:
            raise TransformerError("--protect-pattern can't go with --no-protect.")
        options = replace(options, protect=True)
    if options.n_best > options.beam:
        raise TransformerError(f"--n-best {options.n_best} needs a beam at least as wide, and no sampling.")
    if options.max_length is not None and overrides.get("min_length", 0) > options.max_length:
        raise TransformerError(f"--min-length {options.min_length} is above --max-length {options.max_length}.")
    return options


def with_task(options: DecodeOptions, task: Task) -> DecodeOptions:
    """Set the task, and the options that depend on it unless the caller or the model has set them."""
    unset = [name for name in ("split_sentences", "protect") if getattr(options, name) is None]
    return replace(options, task=task, **dict.fromkeys(unset, task == "translate"))  # type: ignore[arg-type]


def max_tokens(config: ModelConfig) -> int:
    """The maximum length of a source or an output for this model."""
    return min(config.max_positions or MAX_LENGTH, MAX_LENGTH)


def check_lengths(config: ModelConfig, **settings: int | None) -> None:
    """Refuse a setting that would take a sentence past the end of a learnt position embedding table."""
    for name, length in settings.items():
        if length and 0 < config.max_positions < length:
            raise TransformerError(
                f"{flag(name)} can't be {length:,}: the model has positions for only {config.max_positions:,} tokens."
            )
