"""The options of decoding. The flags of `decode.py` and the keywords of `translate` are these fields."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from transformer.errors import TransformerError
from transformer.model.config import ModelConfig
from transformer.settings import Natural, Positive, Seed, checked, flag

MAX_BEAM = 64
MAX_LENGTH = 2048
# Lines are decoded in windows, so that memory stays flat. One has this many on a CPU, or for each accelerator.
WINDOW_LINES = 4096
SAMPLING = ("sample", "temperature", "top_k", "top_p")  # Any of them turns it on.
Beam = Annotated[int, Meta(ge=1, le=MAX_BEAM)]
SourceLength = Annotated[int, Meta(ge=2, le=MAX_LENGTH)]
Precision = Literal["auto", "float32", "bfloat16", "int8"]


# The settings of decoding. The flags of `decode.py` and the keywords of `translate` are these fields.


@dataclass(frozen=True, kw_only=True)
class DecodeOptions:
    """The defaults hold where neither the caller nor the model has a setting."""

    beam: Beam = 4
    """Beam width; 1 is greedy."""
    n_best: Beam = 1
    """How many hypotheses to give for each line; at most the beam width."""
    alpha: Annotated[float, Meta(ge=-10, le=10)] = 0.6
    """The length penalty's exponent; 1 for imported models, and 1.3 for the preset tiny."""
    length_penalty: Literal["paper", "average"] = "paper"
    """Divide log p by ((5 + n) / 6)^alpha, or by n^alpha; average for imported models and the preset tiny."""
    stopping: Literal["bound", "finished", "heuristic"] = "bound"
    """Stop when no beam can still win; when `beam` hypotheses have finished, as imported models do; or when that many
    also rank above every live beam, as the preset tiny does."""
    sample: bool = False
    """Draw each token at random instead of searching. Implied by --temperature, --top-k and --top-p."""
    temperature: Positive = 1.0
    """Divides the logits before sampling."""
    top_k: Natural = 0
    """Sample from this many likeliest tokens; 0 is all."""
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    """Sample from the fewest likeliest tokens that hold this much probability."""
    seed: Seed = 0
    """With a line's number, this fixes what is sampled for it."""
    prefix: str = ""
    """Text put before each source, such as T5's task or Marian's language tag. A run remembers its own."""
    source_language: str | None = None
    """The model's own code, or a plain one such as de. NLLB, M2M100 and mBART need it. A run remembers its own."""
    target_language: str | None = None
    """The same, for the output. It also puts MADLAD's or Marian's tag before each source."""
    forced_start: str = ""
    """Text with which every output must begin."""
    min_length: Annotated[int, Meta(ge=0, le=MAX_LENGTH)] = 1
    """The fewest output tokens before end-of-sentence."""
    max_length: Annotated[int, Meta(ge=1, le=MAX_LENGTH)] | None = None
    """The most output tokens, end-of-sentence included. None is twice the source's, plus the model's margin."""
    no_repeat_ngram: Annotated[int, Meta(ge=0, le=16)] = 0
    """Forbid any run of this many tokens to appear twice; 0 is off."""
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    """Above 1, makes tokens that were already written less likely."""
    split_sentences: bool = False
    """Translate each sentence of a line apart. Lines that are too long are split in any case, but for a summariser."""
    max_source_length: SourceLength | None = None
    """Lines with more tokens are split, or for a summariser cut short. None is what the model was trained on."""
    language: str = "en"
    """A language code, such as de or pt-BR, for the sentence splitter. --source-language sets its default."""
    protect: bool = False
    """Keep placeholders, tags, addresses, inline code and escapes exactly."""
    protect_pattern: tuple[str, ...] = ()
    """Regular expressions for more spans to keep. They turn --protect on."""
    glossary: str | None = None
    """A file of pairs: terms, and the translations that the output must use for them."""
    glossary_columns: tuple[str, str] | None = None
    """The glossary's columns of terms and translations, if it has more than two."""
    details: bool = False
    """Add each token's log-probability and place in the source, and flag what a person should check."""
    batch_size: Annotated[int, Meta(ge=1, le=4096)] | None = None
    """The most sentences that a device decodes at once. None suits the model and the hardware."""


def resolve(given: Mapping[str, Any], of_model: Mapping[str, Any]) -> DecodeOptions:
    """The caller's settings, then the model's, then the defaults. A setting of None is as good as not given."""
    given = checked(DecodeOptions, given, none_is_absent=True)
    sampling = [name for name in SAMPLING if given.get(name)]
    if sampling and given.get("sample", True):
        if given.get("beam", 1) > 1:
            raise TransformerError(f"{flag(sampling[0])} is for sampling, which can't go with --beam {given['beam']}.")
        given["sample"] = True
    elif "beam" in given:
        given["sample"] = False
    inherited = {name: value for name, value in of_model.items() if name not in given}
    options = DecodeOptions(**checked(DecodeOptions, inherited), **given)
    if options.sample:
        options = replace(options, beam=1)
    elif "beam" not in given:
        options = replace(options, beam=max(options.beam, options.n_best))
    if options.protect_pattern:
        if given.get("protect") is False:
            raise TransformerError("--protect-pattern can't go with --no-protect.")
        options = replace(options, protect=True)
    if options.n_best > options.beam:
        raise TransformerError(f"--n-best {options.n_best} needs a beam at least as wide, and no sampling.")
    if options.max_length is not None and given.get("min_length", 0) > options.max_length:
        raise TransformerError(f"--min-length {options.min_length} is above --max-length {options.max_length}.")
    return options


# How long a model's sentences may be.


def max_tokens(config: ModelConfig) -> int:
    """In a source or an output of this model."""
    return min(config.max_positions or MAX_LENGTH, MAX_LENGTH)


def check_lengths(config: ModelConfig, **settings: int | None) -> None:
    """Refuse a setting that would take a sentence past the end of a learnt table of positions."""
    for name, length in settings.items():
        if length and 0 < config.max_positions < length:
            raise TransformerError(
                f"{flag(name)} can't be {length:,}: the model has positions for only {config.max_positions:,} tokens."
            )
