"""Translator: the loaded model. The commands, the Python API and validation all decode through it."""

import functools
import io
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from transformer.data.batching import Batch, RowShape, power_of_two
from transformer.data.store import TokenStore
from transformer.decoding.constraints import GlossaryCache, PhraseEncoder
from transformer.decoding.options import (
    GENERATION_NAMES,
    WINDOW_LINES,
    DecodeOptions,
    max_tokens,
    resolve_options,
    with_task,
)
from transformer.decoding.pipeline import Line, Pipeline
from transformer.decoding.results import Translation
from transformer.decoding.scoring import encode_sources, score_pairs
from transformer.decoding.segmenting import SegmentingPipeline
from transformer.decoding.tasks import (
    LANGUAGES,
    Prompt,
    check_complete,
    ignores_target_language,
    infer_task,
    resolve_prompt,
    with_prompt,
)
from transformer.engine.device_model import DeviceModel
from transformer.engine.engine import Engine
from transformer.errors import TransformerError
from transformer.formats.lines import check_text
from transformer.iterators import chunked, prefetched
from transformer.model.config import ModelConfig
from transformer.model.network import Params, Transformer, param_shapes
from transformer.parallel.devices import PROCESS_ADVICE, Devices, check_not_forked
from transformer.search.state import SpecialTokens
from transformer.settings import check_settings, flag
from transformer.storage.folder import StoredModel
from transformer.storage.params import validate_params
from transformer.terminal import note
from transformer.text.languages import parse_language
from transformer.text.normalize import CorpusStatistics

SHORTEST_BATCH = 16
WARM_UP_TEXT = "One <b>two</b>. Three {four}."
_END = object()

Window = TypeVar("Window")
Codes = str | Iterable[str | None] | None  # One language code for all lines, or one for each. None is the model's.
Runs = Iterable[tuple[Pipeline, list[str]]]  # Consecutive lines that share their languages, and so a pipeline.


class Translator:
    """A model that is loaded for decoding, as `transformer.load` returns it. Any number of threads may use it at once.

    The keywords of `translate`, `translate_detailed` and `stream` are the flags of `transformer decode`, such as
    `beam=4` and `prefix="…"`. `source_language` and `target_language` take one code, or a list with one for each line.

    Attributes:
        config: The model's ModelConfig.
        module: The Flax module, for use with `params`.
        tokenizer: It has `encode_source`, `encode_target`, `decode`, `piece` and `size`.
        precision: The precision of decoding's matmuls: "float32", "bfloat16" or "int8".
    """

    def __init__(
        self, stored: StoredModel, precision: str, devices: Devices, placed: DeviceModel | None = None
    ) -> None:
        config, tokenizer, generation = stored.config, stored.tokenizer, stored.generation_config
        self.config, self.tokenizer, self.generation_config = config, tokenizer, generation
        self.module = Transformer(config)
        self.device_model = placed or DeviceModel(config, stored.params, precision, devices)
        backend = self.device_model.model_def.backend
        self.precision, self.backend_description = backend.precision, f"{backend.precision}, with {backend.description}"
        # An imported model's embedding table may have rows past the tokenizer's last id, which stand for no text.
        blank = (*tokenizer.blank_ids(), *range(tokenizer.size, config.vocab_size))
        special = SpecialTokens(
            config.start_id, config.end_id, stored.banned_ids, blank, generation.renormalises, generation.forces_end
        )
        self.engine = Engine(self.device_model, special)

        self._stored, self._requested_precision = replace(stored, params={}), precision
        self._normalize = tokenizer.normalizer(generation.source_habits or CorpusStatistics())
        self._phrase_encoder, self._glossaries = PhraseEncoder(tokenizer, config.vocab_size), GlossaryCache()
        self._invalid_options = _invalid_options(stored)
        self._warned_of_language = False
        self._params: Params | None = None

    def translate(self, lines: Iterable[str], **options: Any) -> list[str]:
        """Return one output for each line, in order."""
        return [translation.text for translation in self.stream(lines, **options)]

    def translate_detailed(self, lines: Iterable[str], **options: Any) -> list[Translation]:
        """Like `translate`, but each result also has its score, token counts and flags."""
        return list(self.stream(lines, **options))

    def stream(self, lines: Iterable[str], **options: Any) -> Iterator[Translation]:
        """Like `translate_detailed`, but lazy: it reads a few thousand lines at a time, so memory stays flat."""
        _check_lines(lines, "translate([text])")
        with_ends = self._with_pipelines(lines, options, len(lines) if isinstance(lines, Sized) else None)
        # A prompt may be meant to end with a line break, unless it is a line of a file.
        is_file = isinstance(lines, io.IOBase)
        paired = (
            (pipeline, text if pipeline.options.task == "generate" and not is_file else _without_line_end(text))
            for pipeline, text in with_ends
        )
        size = WINDOW_LINES * self.window_multiple
        windows = zip(itertools.count(0, size), chunked(paired, size), strict=False)
        # Another thread may read ahead only in a collection. Reading an iterator runs the caller's code.
        read_ahead = isinstance(lines, list | tuple) and len(lines) > size and not any(map(_is_list, options.values()))
        decoded = self.decode_windows(windows, lambda window: (window[0], _runs(window[1])), read_ahead)
        return (translation for _, translations in decoded for translation in translations)

    def warm_up(self, **options: Any) -> None:
        """Compile now what `translate` needs for these options, so that its calls don't wait for the compiler.

        Later calls with such options use a few fixed batch shapes, whatever their lengths and their number of threads.
        """
        self.compile_searches(options, is_usual=True)

    def score(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        *,
        prefix: str | None = None,
        source_language: Codes = None,
        target_language: Codes = None,
    ) -> list[float]:
        """Return log p(target | source) for each pair. A pair with a blank side gets nan, since it would score best."""
        sources, targets = _texts(sources, "Line"), _texts(targets, "Target")
        store = self._tokenize_pairs(sources, targets, _prompt(prefix, source_language, target_language))
        pairs = zip(sources, targets, score_pairs(self.scoring_model, store).tolist(), strict=True)
        return [score if source.strip() and target.strip() else math.nan for source, target, score in pairs]

    def encode(
        self,
        lines: Iterable[str],
        *,
        prefix: str | None = None,
        source_language: Codes = None,
        target_language: Codes = None,
    ) -> list[np.ndarray]:
        """Return the encoder's output for each line, as a (tokens, width) array.

        The tokens include any language token, the prefix and end-of-sentence.
        """
        texts, prompt = _texts(lines, "Line"), _prompt(prefix, source_language, target_language)
        runs = _runs(self._with_pipelines(texts, prompt, len(texts), needs_target=False))
        sources = [ids for pipeline, run in runs for ids in pipeline.source_ids(run)]
        return encode_sources(self.scoring_model, self._within_limit(sources, "Line"))

    def batch(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        *,
        prefix: str | None = None,
        source_language: Codes = None,
        target_language: Codes = None,
    ) -> Batch:
        """Tokenise pairs into a batch for `module`. Rows are padded to a power of two, so that few shapes compile."""
        prompt = _prompt(prefix, source_language, target_language)
        pairs = self._tokenize_pairs(_texts(sources, "Line"), _texts(targets, "Target"), prompt)
        if not len(pairs):
            raise TransformerError("A batch needs at least one pair.")
        lengths = (power_of_two(max(side.lengths.max(), SHORTEST_BATCH)) for side in (pairs.source, pairs.target))
        return pairs.batch([[pair] for pair in range(len(pairs))], RowShape(*lengths), self.config.start_id)

    @property
    def params(self) -> Params:
        """A float32 copy of the parameters. To decode with changed ones, pass them to `with_params`."""
        # JAX's arrays are immutable, so they are copied again only if a caller has donated them.
        if self._params is None or any(leaf.is_deleted() for leaf in jax.tree.leaves(self._params)):
            self._params = jax.tree.map(lambda leaf: jnp.array(np.asarray(leaf)), self.device_model.lazy_params())
        return jax.tree.map(lambda leaf: leaf, self._params)

    def with_params(self, params: Mapping[str, Any], config: ModelConfig | None = None) -> "Translator":
        """Return a new model with these parameters. They must be finite, with the names and shapes of `params`.

        With `config`, they are instead those of `Transformer(config)`, which gets this model's tokenizer and settings.
        """
        check_not_forked()
        changed = self._stored
        if config and config != self.config:
            check_same_ids(self.config, config, "config")
            changed = replace(changed, family="transformer", config=config)
        changed = replace(changed, params=validate_params(params, like=param_shapes(changed.config)))
        return Translator(changed, self._requested_precision, self.device_model.devices)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model to a new or empty folder, which `load`, `--model` and `--init-from` accept."""
        from transformer.storage.models import write_model  # Orbax is slow to import.

        write_model(Path(folder).expanduser(), self.stored(), "saved from Python")

    # The members below are for the rest of the package, and are not part of the public API.

    def __reduce__(self) -> NoReturn:
        raise TransformerError(f"A loaded model can't be pickled, or sent to another process. {PROCESS_ADVICE}")

    @functools.cached_property
    def scoring_model(self) -> DeviceModel:
        return self.for_scoring(self.device_model)

    def for_scoring(self, model: DeviceModel) -> DeviceModel:
        """The model for scores and encoder states. Users read those as numbers, so `auto` doesn't use int8 for them."""
        if (self._requested_precision, self.precision) != ("auto", "int8"):
            return model
        return DeviceModel(model.model_def.config, model.lazy_params(), "float32", model.devices)

    @property
    def window_multiple(self) -> int:
        """A window has this many times WINDOW_LINES lines, since it takes that many to fill each accelerator."""
        return 1 if self.device_model.model_def.backend.hardware.is_cpu else len(self.device_model.devices)

    def compile_searches(self, overrides: Mapping[str, Any], is_usual: bool) -> None:
        """A search that is not the usual one gets only the shape that takes any request."""
        pipeline = self.pipeline(overrides)
        pipeline.prepare([WARM_UP_TEXT])  # The first text with sentences and placeholders sets their handling up.
        limits = pipeline.max_source_length, self.max_output_tokens(pipeline.options)
        for index, (options, word_edges) in enumerate(pipeline.searches()):
            self.engine.warm_up(options, word_edges, *limits, options.task == "summarize", is_usual and not index)

    def max_output_tokens(self, options: DecodeOptions) -> int:
        usual = max(self.generation_config.max_output_length, options.min_length + 1)
        return min(options.max_length or usual, max_tokens(self.config))

    def stored(self) -> StoredModel:
        return replace(self._stored, params=self.device_model.params())

    def resolve_options(self, overrides: Mapping[str, Any]) -> DecodeOptions:
        """The caller's options, over the model's, over the defaults."""
        for name, message in self._invalid_options.items():
            if overrides.get(name) is None:
                raise TransformerError(message)
        if isinstance(overrides.get("glossary"), Mapping):
            overrides = {**overrides, "glossary": None}
        options = resolve_options(overrides, self.generation_config.options)
        prompt = resolve_prompt(self._stored, overrides)
        options = with_task(options, overrides.get("task") or infer_task(self._stored, prompt))
        if ignores_target_language(overrides, prompt, self._stored) and not self._warned_of_language:
            self._warned_of_language = True
            note(
                "Warning: this model has no language tokens, so --target-language doesn't change what it writes. "
                "If it takes an instruction, give --prefix."
            )
        source_language = prompt.source_language or self.tokenizer.source_language
        language = parse_language(source_language) if source_language else None
        if language and overrides.get("language") is None:
            options = replace(options, language=language.language)
        return replace(options, **prompt._asdict())

    def describe_task(self, overrides: Mapping[str, Any]) -> str:
        if task := overrides.get("task"):
            return f"Task: {task}."
        return f"Task: {infer_task(self._stored, resolve_prompt(self._stored, overrides))}. --task chooses another."

    def pipeline(self, overrides: Mapping[str, Any], needs_target: bool = True) -> Pipeline:
        """The steps before and after the engine, for these options."""
        glossary = self._glossaries.get(overrides)
        # The options hold the glossary's checksum, so that a file is resumed only with the same glossary.
        overrides = {**overrides, "glossary": glossary and glossary.identity, "glossary_columns": None}
        options, model = self.resolve_options(overrides), self._stored
        prompt = Prompt(options.prefix, options.source_language, options.target_language)
        check_complete(prompt, model, needs_target)
        arguments = self.engine, prompt.tokenizer(model), with_prompt(prompt, model), self._normalize, options
        if options.task == "translate" or options.split_sentences or options.protect or glossary:
            return SegmentingPipeline(*arguments, phrase_encoder=self._phrase_encoder, glossary=glossary)
        return Pipeline(*arguments)

    @staticmethod
    def decode_windows(
        windows: Iterable[Window], lines_of: Callable[[Window], tuple[int, Runs]], read_ahead: bool = False
    ) -> Iterator[tuple[Window, Iterator[Translation]]]:
        """Yield each window with its translations, which must be consumed before the next window.

        `lines_of` gives the number of lines before a window, and its lines. With `read_ahead`, another thread reads
        and tokenises the next window while the devices work.
        """

        def tokenize(window: Window) -> tuple[Window, Pipeline, list[Line]]:
            (lines_before, runs), lines = lines_of(window), list[Line]()
            for pipeline, texts in runs:
                lines += pipeline.prepare(texts, lines_before + len(lines))
            # A window's pipelines differ only in their language tokens, so any of them can decode all its lines.
            return window, pipeline, lines

        for window, pipeline, lines in prefetched(windows, tokenize, ahead=1) if read_ahead else map(tokenize, windows):
            yield window, pipeline.translate(lines)

    def _with_pipelines(
        self, texts: Iterable[str], options: Mapping[str, Any], count: int | None, needs_target: bool = True
    ) -> Iterator[tuple[Pipeline, str]]:
        """Lazily pair each text with the pipeline for its languages. `count` is the number of texts, if it is known."""
        by_line = {name: options[name] for name in LANGUAGES if _is_list(options.get(name))}
        if not by_line:
            return zip(itertools.repeat(self.pipeline(options, needs_target)), texts)

        @functools.cache
        def pipeline_for(*codes: str | None) -> Pipeline:
            return self.pipeline({**options, **dict(zip(by_line, codes, strict=True))}, needs_target)

        def pipeline_of_line(number: int, codes: Iterable[Any]) -> Pipeline:
            try:
                return pipeline_for(*(code if code is None else str(code) for code in codes))
            except TransformerError as error:
                raise TransformerError(f"Line {number:,}: {error}") from error

        # Lists of codes are checked at once, and iterators as they are read.
        for name, codes in by_line.items():
            if isinstance(codes, Sized) and count not in (None, len(codes)):
                raise TransformerError(f"There are {count:,} lines, but {name} has {len(codes):,} codes.")
        if all(isinstance(codes, Sized) for codes in by_line.values()):
            for number, codes in enumerate(zip(*by_line.values(), strict=False), 1):
                pipeline_of_line(number, codes)
        return ((pipeline_of_line(number, codes), text) for number, text, codes in _with_codes(texts, by_line))

    def _tokenize_pairs(self, sources: list[str], targets: list[str], prompt: Mapping[str, Any]) -> TokenStore:
        if len(sources) != len(targets):
            raise TransformerError(f"There are {len(sources):,} sources, but {len(targets):,} targets.")
        source_ids: list[list[int]] = []
        target_ids: list[list[int]] = []
        for pipeline, run in _runs(self._with_pipelines(sources, prompt, len(sources))):
            source_ids += pipeline.source_ids(run)
            target_ids += pipeline.target_ids(targets[len(target_ids) : len(source_ids)])
        return TokenStore.of(self._within_limit(source_ids, "Line"), self._within_limit(target_ids, "Target"))

    def _within_limit(self, sentences: list[list[int]], what: str) -> list[list[int]]:
        limit = max_tokens(self.config)
        for number, ids in enumerate(sentences, 1):
            if len(ids) > limit:
                raise TransformerError(f"{what} {number} has {len(ids):,} tokens, and the limit is {limit:,}.")
        return sentences


def check_same_ids(config: ModelConfig, other: ModelConfig, name: str) -> None:
    for setting in ("vocab_size", "pad_id", "start_id", "end_id"):
        if (needed := getattr(config, setting)) != (found := getattr(other, setting)):
            raise TransformerError(f"{name} has the {setting} {found}, but the vocabulary needs {needed}.")


def _invalid_options(model: StoredModel) -> dict[str, str]:
    """A message for each of the model's own options that can't be followed. A caller may still override it."""
    messages = {}
    for name, value in model.generation_config.options.items():
        try:
            check_settings(DecodeOptions, {name: value})
        except TransformerError as error:
            messages[name] = (
                f"The model ({model.origin}) has the generation setting {GENERATION_NAMES.get(name, name)}, "
                f"which can't be followed: {error} Give {flag(name)} to replace it."
            )
    return messages


def _with_codes(texts: Iterable[str], by_line: Mapping[str, Iterable[Any]]) -> Iterator[tuple[int, str, list[Any]]]:
    rows: Iterator[tuple[Any, ...]] = itertools.zip_longest(texts, *by_line.values(), fillvalue=_END)
    for number, (text, *codes) in enumerate(rows, 1):
        # An iterator of codes may be endless, but a list must not be longer than the texts.
        if text is _END and not any(isinstance(each, Sized) and len(each) >= number for each in by_line.values()):
            return
        if any(each is _END for each in (text, *codes)):
            raise TransformerError(f"{' and '.join(by_line)} must have as many codes as there are lines.")
        yield number, text, codes


def _runs(paired: Iterable[tuple[Pipeline, str]]) -> Runs:
    return ((pipeline, [text for _, text in run]) for pipeline, run in itertools.groupby(paired, lambda each: each[0]))


def _is_list(codes: Any) -> bool:
    return isinstance(codes, Iterable) and not isinstance(codes, str | bytes | Mapping | Set)


def _prompt(prefix: str | None, source_language: Codes, target_language: Codes) -> dict[str, Any]:
    return {"prefix": prefix, "source_language": source_language, "target_language": target_language}


def _check_lines(lines: Iterable[str], example: str = "[text]") -> None:
    if isinstance(lines, Mapping):
        raise TransformerError("Give a list of lines, and not a dict. For its values, give list(texts.values()).")
    if isinstance(lines, str | bytes | os.PathLike) or not isinstance(lines, Iterable):
        raise TransformerError(f"Give a list of lines, even for one: {example}.")
    if hasattr(lines, "columns") and hasattr(lines, "shape"):
        raise TransformerError("Give one column of the table, such as table['text'], and not the whole table.")


def _without_line_end(text: str) -> str:
    """The lines of an open file come with their line ends. In a text of several lines, the last end is layout."""
    return line if isinstance(text, str) and "\n" not in (line := text.rstrip("\r\n")) else text


def _texts(lines: Iterable[str], what: str) -> list[str]:
    _check_lines(lines)
    return [check_text(_without_line_end(text), f"{what} {number}") for number, text in enumerate(lines, 1)]
