"""A loaded model."""

import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transformer.data.batching import Batch, RowShape, power_of_two
from transformer.data.store import TokenStore
from transformer.decoding.constraints import ConstrainedPipeline, GlossaryCache, PhraseEncoder
from transformer.decoding.options import WINDOW_LINES, DecodeOptions, max_tokens, resolve
from transformer.decoding.pipeline import Line, Pipeline
from transformer.decoding.results import Translation
from transformer.decoding.scoring import encode_sources, score_pairs
from transformer.decoding.tasks import LANGUAGES, Task, check_complete, ignores_target_language, resolve_task, with_task
from transformer.engine.engine import Engine
from transformer.engine.model import DeviceModel
from transformer.errors import TransformerError
from transformer.formats.lines import check_text
from transformer.model.network import Params, Transformer
from transformer.parallel.devices import Devices
from transformer.search.state import SpecialTokens
from transformer.settings import checked, flag
from transformer.storage.folder import StoredModel
from transformer.storage.params import checked_params
from transformer.streams import chunked
from transformer.terminal import note
from transformer.text.languages import parse_language
from transformer.text.normalize import CorpusStatistics
from transformer.tokenizers.bpe import BpeTokenizer

# What an imported model's files call our options.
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

# One code for all lines, or one for each. None leaves it to the model.
Codes = str | Iterable[str | None] | None
_END = object()

SHORTEST_BATCH = 16


# A model that is ready for work, as the package itself uses it. Translator is its public face.


class ReadyModel:
    def __init__(self, stored: StoredModel, precision: str, devices: Devices) -> None:
        config, tokenizer = stored.config, stored.tokenizer
        self.config, self.tokenizer, self.generation_config = config, tokenizer, stored.generation_config
        self._normalize = tokenizer.normalizer(stored.generation_config.source_habits or CorpusStatistics())
        self.device_model = DeviceModel(config, stored.params, precision, devices)
        self.asked_precision, self.precision = precision, self.device_model.model_def.backend.precision
        self.arithmetic = f"{self.precision}, with {self.device_model.model_def.backend.description}"
        self._without_weights = replace(stored, params={})
        # The ids that fill an imported model's table past its tokenizer's end stand for no text.
        blank = (*tokenizer.blank_ids(), *range(tokenizer.size, config.vocab_size))
        special = SpecialTokens(
            config.start_id,
            config.end_id,
            banned_ids(stored),
            blank,
            self.generation_config.renormalises,
            self.generation_config.forces_end,
        )
        self._engine = Engine(self.device_model, special)
        self._phrase_encoder, self._glossaries = PhraseEncoder(tokenizer, config.vocab_size), GlossaryCache()
        self._faults = _faulty_options(stored)
        self._warned_of_language = False

    @functools.cached_property
    def scoring_model(self) -> DeviceModel:
        """For scores and states. They are read as numbers, so `auto` doesn't round them to 8 bits."""
        if (self.asked_precision, self.precision) != ("auto", "int8"):
            return self.device_model
        return DeviceModel(self.config, self.device_model.unread_params(), "float32", self.device_model.devices)

    @property
    def window_multiple(self) -> int:
        """A window has this many times WINDOW_LINES. It takes that many lines to fill one accelerator's slots."""
        return 1 if self.device_model.model_def.backend.hardware.is_cpu else len(self.device_model.devices)

    def stored(self) -> StoredModel:
        return replace(self._without_weights, params=self.device_model.params())

    def unread(self) -> StoredModel:
        """For callers who need no weights, or one at a time."""
        return replace(self._without_weights, params=self.device_model.unread_params())

    def options(self, given: Mapping[str, Any]) -> DecodeOptions:
        for name, fault in self._faults.items():
            if given.get(name) is None:
                raise TransformerError(fault)
        if isinstance(given.get("glossary"), Mapping):
            given = {**given, "glossary": None}
        options, model = resolve(given, self.generation_config.options), self._without_weights
        task = resolve_task(model, given)
        if ignores_target_language(given, task, model) and not self._warned_of_language:
            self._warned_of_language = True
            note(
                "Warning: this model has no language tokens, so --target-language doesn't change what it writes. "
                "If it takes an instruction, give --prefix."
            )
        if task.source_language and given.get("language") is None and (known := parse_language(task.source_language)):
            options = replace(options, language=known.language)
        return replace(options, **task._asdict())

    def request(self, given: Mapping[str, Any], writes: bool = True) -> Pipeline:
        """One that never `writes` or reads a target needs no language for it."""
        glossary = self._glossaries.chosen(given)
        # The options say which glossary it is, so that a file is resumed only with the same.
        given = {**given, "glossary": glossary and glossary.identity, "glossary_columns": None}
        options, model = self.options(given), self._without_weights
        task = Task(options.prefix, options.source_language, options.target_language)
        check_complete(task, model, writes)
        arguments = (
            self._engine,
            task.tokenizer(model),
            self.device_model,
            with_task(task, model),
            self._normalize,
            options,
        )
        if options.protect or glossary:
            return ConstrainedPipeline(*arguments, phrase_encoder=self._phrase_encoder, glossary=glossary)
        return Pipeline(*arguments)


def banned_ids(model: StoredModel) -> tuple[int, ...]:
    """The tokens that are never written. In our own vocabularies, padding and the start are in no target."""
    config = model.config
    control = (config.pad_id, config.start_id) if isinstance(model.tokenizer, BpeTokenizer) else ()
    return tuple(token for token in (*model.generation_config.banned_ids, *control) if token < config.vocab_size)


def _faulty_options(model: StoredModel) -> dict[str, str]:
    """A message for each of the model's own options that can't be followed. A caller may still replace it."""
    faults = {}
    for name, value in model.generation_config.options.items():
        try:
            checked(DecodeOptions, {name: value})
        except TransformerError as error:
            faults[name] = (
                f"The model ({model.origin}) has the generation setting {GENERATION_NAMES.get(name, name)}, "
                f"which can't be followed: {error} Give {flag(name)} to replace it."
            )
    return faults


# Languages that are given line by line. Each pair has a request of its own, and all share the engine's pool.


def with_requests(
    model: ReadyModel, texts: Iterable[str], given: Mapping[str, Any], count: int | None, writes: bool = True
) -> Iterator[tuple[Pipeline, str]]:
    """Each text with its request, lazily. `count` is the number of texts, if known. Lists are checked at once."""
    listed = {name: given[name] for name in LANGUAGES if _is_listed(given.get(name))}
    if not listed:
        return zip(itertools.repeat(model.request(given, writes)), texts)

    @functools.cache
    def request(*codes: str | None) -> Pipeline:
        return model.request({**given, **dict(zip(listed, codes, strict=True))}, writes)

    def request_of(number: int, codes: Iterable[Any]) -> Pipeline:
        try:
            return request(*(code if code is None else str(code) for code in codes))
        except TransformerError as error:
            raise TransformerError(f"Line {number:,}: {error}") from error

    for name, codes in listed.items():
        if isinstance(codes, Sized) and count not in (None, len(codes)):
            raise TransformerError(f"There are {count:,} lines, but {name} has {len(codes):,} codes.")
    if all(isinstance(codes, Sized) for codes in listed.values()):
        for number, codes in enumerate(zip(*listed.values(), strict=False), 1):
            request_of(number, codes)

    def paired() -> Iterator[tuple[Pipeline, str]]:
        rows: Iterator[tuple[Any, ...]] = itertools.zip_longest(texts, *listed.values(), fillvalue=_END)
        for number, (text, *codes) in enumerate(rows, 1):
            # An iterator of codes may be endless.
            if text is _END and not any(isinstance(each, Sized) and len(each) >= number for each in listed.values()):
                return
            if any(each is _END for each in (text, *codes)):
                raise TransformerError(f"{' and '.join(listed)} must have as many codes as there are lines.")
            yield request_of(number, codes), text

    return paired()


def in_runs(paired: Iterable[tuple[Pipeline, str]]) -> Iterator[tuple[Pipeline, list[str]]]:
    """Neighbours that share a request are tokenised together."""
    for request, run in itertools.groupby(paired, lambda each: each[0]):
        yield request, [text for _, text in run]


def _is_listed(codes: Any) -> bool:
    return isinstance(codes, Iterable) and not isinstance(codes, str | bytes | Mapping | Set)


# A loaded model, as users see it.


class Translator:
    """What `load` gives. Any number of threads may use it at once.

    The keywords of `translate` and its kin are the fields of DecodeOptions, such as `beam=4` and `prefix="…"`.
    `source_language` and `target_language` take one code, or a list with one for each line.
    """

    def __init__(self, stored: StoredModel, precision: str, devices: Devices) -> None:
        self._model = ReadyModel(stored, precision, devices)
        self.config, self.tokenizer, self.precision = stored.config, stored.tokenizer, self._model.precision
        self.module = Transformer(stored.config)
        self._params: Params | None = None

    def translate(self, lines: Iterable[str], **options: Any) -> list[str]:
        """One output for each line, in order."""
        return [translation.text for translation in self.stream(lines, **options)]

    def translate_detailed(self, lines: Iterable[str], **options: Any) -> list[Translation]:
        """The same, with scores, token counts and flags."""
        return list(self.stream(lines, **options))

    def stream(self, lines: Iterable[str], **options: Any) -> Iterator[Translation]:
        """The same, lazily: it reads one window of lines at a time."""
        texts = _without_line_ends(lines, "translate([text])")
        paired = with_requests(self._model, texts, options, len(lines) if isinstance(lines, Sized) else None)

        def translations() -> Iterator[Translation]:
            size = WINDOW_LINES * self._model.window_multiple
            for index, window in enumerate(chunked(paired, size)):
                prepared: list[Line] = []
                for request, run in in_runs(window):
                    prepared += request.prepare(run, index * size + len(prepared))
                # The requests differ only in what is now among the tokens, so any of them can do the rest.
                yield from window[0][0].translate(prepared)

        return translations()

    def score(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        *,
        prefix: str | None = None,
        source_language: Codes = None,
        target_language: Codes = None,
    ) -> list[float]:
        """log p(target | source), for each pair. One with a blank side gets nan, since it would score best."""
        sources, targets = _texts(sources, "Line"), _texts(targets, "Target")
        store = self._pairs(sources, targets, _task(prefix, source_language, target_language))
        pairs = zip(sources, targets, score_pairs(self._model.scoring_model, store).tolist(), strict=True)
        return [score if source.strip() and target.strip() else math.nan for source, target, score in pairs]

    def encode(
        self,
        lines: Iterable[str],
        *,
        prefix: str | None = None,
        source_language: Codes = None,
        target_language: Codes = None,
    ) -> list[np.ndarray]:
        """The encoder's output for each line: (tokens, width), with the language, the prefix and end-of-sentence."""
        texts, task = _texts(lines, "Line"), _task(prefix, source_language, target_language)
        runs = in_runs(with_requests(self._model, texts, task, len(texts), writes=False))
        sources = [ids for request, run in runs for ids in request.source_ids(run)]
        return encode_sources(self._model.scoring_model, self._within_limit(sources, "Line"))

    def batch(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        *,
        prefix: str | None = None,
        source_language: Codes = None,
        target_language: Codes = None,
    ) -> Batch:
        """What `module` takes, with a row for each pair. Rows are padded to a power of two, so few shapes compile."""
        task = _task(prefix, source_language, target_language)
        pairs = self._pairs(_texts(sources, "Line"), _texts(targets, "Target"), task)
        if not len(pairs):
            raise TransformerError("A batch needs at least one pair.")
        lengths = (power_of_two(max(side.lengths.max(), SHORTEST_BATCH)) for side in (pairs.source, pairs.target))
        return pairs.batch([[pair] for pair in range(len(pairs))], RowShape(*lengths), self.config.start_id)

    @property
    def params(self) -> Params:
        """A copy of the float32 weights, under their stored names. `with_params` makes a model of changed ones."""
        # JAX's arrays can't be changed, so they are copied again only if a caller has donated them.
        if self._params is None or any(leaf.is_deleted() for leaf in jax.tree.leaves(self._params)):
            self._params = jax.tree.map(
                lambda leaf: jnp.array(np.asarray(leaf)), self._model.device_model.unread_params()
            )
        return jax.tree.map(lambda leaf: leaf, self._params)

    def with_params(self, params: Mapping[str, Any]) -> "Translator":
        """A model like this one, with these weights."""
        stored = self._model.unread()
        changed = replace(stored, params=checked_params(params, like=stored.params))
        return Translator(changed, self._model.asked_precision, self._model.device_model.devices)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model to a new folder, which `load`, `--model` and `--init-from` then take."""
        from transformer.storage.checkpoints import write_model  # Orbax is slow to import.

        write_model(Path(folder).expanduser(), self._model.stored(), "saved from Python")

    def _pairs(self, sources: list[str], targets: list[str], task: Mapping[str, Any]) -> TokenStore:
        if len(sources) != len(targets):
            raise TransformerError(f"There are {len(sources):,} sources, but {len(targets):,} targets.")
        source_ids: list[list[int]] = []
        target_ids: list[list[int]] = []
        for request, run in in_runs(with_requests(self._model, sources, task, len(sources))):
            source_ids += request.source_ids(run)
            target_ids += request.target_ids(targets[len(target_ids) : len(source_ids)])
        return TokenStore.of(self._within_limit(source_ids, "Line"), self._within_limit(target_ids, "Target"))

    def _within_limit(self, sentences: list[list[int]], what: str) -> list[list[int]]:
        limit = max_tokens(self.config)
        for number, ids in enumerate(sentences, 1):
            if len(ids) > limit:
                raise TransformerError(f"{what} {number} has {len(ids):,} tokens, and the limit is {limit:,}.")
        return sentences


def ready_model(translator: Translator) -> ReadyModel:
    """For the parts of the package to which users hand a Translator."""
    return translator._model  # noqa: SLF001


def _task(prefix: str | None, source_language: Codes, target_language: Codes) -> dict[str, Any]:
    return {"prefix": prefix, "source_language": source_language, "target_language": target_language}


def _without_line_ends(lines: Iterable[str], example: str = "[text]") -> Iterator[str]:
    if isinstance(lines, str | bytes | os.PathLike):
        raise TransformerError(f"Give a list of lines, even for one: {example}.")
    # Iterating over an open file leaves them on.
    return (text.rstrip("\r\n") if isinstance(text, str) else text for text in lines)


def _texts(lines: Iterable[str], what: str) -> list[str]:
    return [check_text(text, f"{what} {number}") for number, text in enumerate(_without_line_ends(lines), 1)]
