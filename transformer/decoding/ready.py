"""A model that is ready for work, as the package itself uses it. Translator is its public face."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformer.decoding.engine.queue import Engine
from transformer.decoding.glossaries import Glossaries
from transformer.decoding.options import DecodeOptions, resolve
from transformer.decoding.request import Request
from transformer.decoding.search.settings import SpecialTokens
from transformer.decoding.spelling import Speller
from transformer.decoding.steering import SteeredRequest
from transformer.decoding.task import Task, check_complete, has_no_say, remembering, settled_task
from transformer.devices import Devices
from transformer.errors import TransformerError
from transformer.inference.placed import PlacedModel
from transformer.settings import checked, flag
from transformer.storage.folder import StoredModel
from transformer.terminal import note
from transformer.text.bpe import BpeTokenizer
from transformer.text.language_codes import parsed
from transformer.text.tidying import SourceHabits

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


class ReadyModel:
    def __init__(self, stored: StoredModel, precision: str, devices: Devices) -> None:
        config, tokenizer = stored.config, stored.tokenizer
        self.config, self.tokenizer, self.usage = config, tokenizer, stored.usage
        self._tidy = tokenizer.tidier(stored.usage.source_habits or SourceHabits())
        self.placed = PlacedModel(config, stored.params, precision, devices)
        self.asked_precision, self.precision = precision, self.placed.network.kernels.precision
        self.arithmetic = f"{self.precision}, with {self.placed.network.kernels.description}"
        self._without_weights = replace(stored, params={})
        # The ids that fill an imported model's table past its tokenizer's end stand for no text.
        blank = (*tokenizer.blank_ids(), *range(tokenizer.size, config.vocab_size))
        special = SpecialTokens(
            config.start_id, config.end_id, banned_ids(stored), blank, self.usage.renormalises, self.usage.forces_end
        )
        self._engine = Engine(self.placed, special)
        self._speller, self._glossaries = Speller(tokenizer, config.vocab_size), Glossaries()
        self._faults = _faulty_options(stored)
        self._warned_of_language = False

    @functools.cached_property
    def for_measuring(self) -> PlacedModel:
        """For scores and states. They are read as numbers, so `auto` doesn't round them to 8 bits."""
        if (self.asked_precision, self.precision) != ("auto", "int8"):
            return self.placed
        return PlacedModel(self.config, self.placed.unread_params(), "float32", self.placed.devices)

    @property
    def window_multiple(self) -> int:
        """A window has this many times WINDOW_LINES. It takes that many lines to fill one accelerator's slots."""
        return 1 if self.placed.network.kernels.hardware.is_cpu else len(self.placed.devices)

    def stored(self) -> StoredModel:
        return replace(self._without_weights, params=self.placed.params())

    def unread(self) -> StoredModel:
        """For callers who need no weights, or one at a time."""
        return replace(self._without_weights, params=self.placed.unread_params())

    def options(self, given: Mapping[str, Any]) -> DecodeOptions:
        for name, fault in self._faults.items():
            if given.get(name) is None:
                raise TransformerError(fault)
        if isinstance(given.get("glossary"), Mapping):
            given = {**given, "glossary": None}
        options, model = resolve(given, self.usage.options), self._without_weights
        task = settled_task(model, given)
        if has_no_say(given, task, model) and not self._warned_of_language:
            self._warned_of_language = True
            note(
                "Warning: this model has no language tokens, so --target-language doesn't change what it writes. "
                "If it takes an instruction, give --prefix."
            )
        if task.source_language and given.get("language") is None and (known := parsed(task.source_language)):
            options = replace(options, language=known.language)
        return replace(options, **task._asdict())

    def request(self, given: Mapping[str, Any], writes: bool = True) -> Request:
        """One that never `writes` or reads a target needs no language for it."""
        glossary = self._glossaries.chosen(given)
        # The options say which glossary it is, so that a file is resumed only with the same.
        given = {**given, "glossary": glossary and glossary.identity, "glossary_columns": None}
        options, model = self.options(given), self._without_weights
        task = Task(options.prefix, options.source_language, options.target_language)
        check_complete(task, model, writes)
        arguments = self._engine, task.tokenizer(model), self.placed, remembering(task, model), self._tidy, options
        if options.protect or glossary:
            return SteeredRequest(*arguments, speller=self._speller, glossary=glossary)
        return Request(*arguments)


def banned_ids(model: StoredModel) -> tuple[int, ...]:
    """The tokens that are never written. In our own vocabularies, padding and the start are in no target."""
    config = model.config
    control = (config.pad_id, config.start_id) if isinstance(model.tokenizer, BpeTokenizer) else ()
    return tuple(token for token in (*model.usage.banned_ids, *control) if token < config.vocab_size)


def _faulty_options(model: StoredModel) -> dict[str, str]:
    """A message for each of the model's own options that can't be followed. A caller may still replace it."""
    faults = {}
    for name, value in model.usage.options.items():
        try:
            checked(DecodeOptions, {name: value})
        except TransformerError as error:
            faults[name] = (
                f"The model ({model.origin}) has the generation setting {GENERATION_NAMES.get(name, name)}, "
                f"which can't be followed: {error} Give {flag(name)} to replace it."
            )
    return faults
