"""A model that is ready for work, as the package itself uses it. Translator is its public face."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformer.decoding.engine.queue import Engine
from transformer.decoding.options import DecodeOptions, resolve
from transformer.decoding.request import Request
from transformer.decoding.search.settings import SpecialTokens
from transformer.devices import Devices
from transformer.inference.placed import PlacedModel
from transformer.storage.folder import StoredModel
from transformer.text.tidying import SourceHabits


class ReadyModel:
    def __init__(self, stored: StoredModel, precision: str, devices: Devices) -> None:
        config, tokenizer = stored.config, stored.tokenizer
        self.config, self.tokenizer, self.usage = config, tokenizer, stored.usage
        self._tidy = tokenizer.tidier(stored.usage.source_habits or SourceHabits())
        self.placed = PlacedModel(config, stored.params, precision, devices)
        self.precision = self.placed.network.kernels.precision
        self._without_weights = replace(stored, params={})
        # The ids that fill an imported model's table past its tokenizer's end stand for no text.
        blank = (*tokenizer.blank_ids(), *range(tokenizer.size, config.vocab_size))
        self._engine = Engine(self.placed, SpecialTokens(config.start_id, config.end_id, self.usage.banned_ids, blank))

    def stored(self) -> StoredModel:
        return replace(self._without_weights, params=self.placed.params())

    def options(self, given: Mapping[str, Any]) -> DecodeOptions:
        return resolve(given, self.usage.options)

    def request(self, given: Mapping[str, Any]) -> Request:
        return Request(self._engine, self.tokenizer, self.usage, self._tidy, self.options(given))
