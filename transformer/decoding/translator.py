"""A model that is ready to decode: text in, text out."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from transformer.data.streams import chunked
from transformer.decoding.engine import Engine
from transformer.decoding.options import WINDOW_LINES
from transformer.decoding.request import Request
from transformer.decoding.results import Translation
from transformer.devices import Devices
from transformer.errors import TransformerError
from transformer.storage.arrays import checksum
from transformer.storage.folder import StoredModel


class Translator:
    """The keywords of its methods are the fields of DecodeOptions, such as `beam=4` and `prefix="…"`."""

    def __init__(self, stored: StoredModel, precision: str, devices: Devices) -> None:
        self.config = stored.config
        self._tokenizer, self._usage = stored.tokenizer, stored.usage
        self._blank_ids = tuple(stored.tokenizer.blank_ids())
        self._engine = Engine(stored.config, stored.params, precision, devices)
        self.precision = self._engine.precision

    def translate(self, lines: Iterable[str], **options: Any) -> list[str]:
        """One output for each line, in order."""
        return [translation.text for translation in self.stream(lines, **options)]

    def translate_detailed(self, lines: Iterable[str], **options: Any) -> list[Translation]:
        """The same, with scores, token counts and flags."""
        return list(self.stream(lines, **options))

    def stream(self, lines: Iterable[str], **options: Any) -> Iterator[Translation]:
        """The same, lazily: it reads one window of lines at a time."""
        if isinstance(lines, str | bytes | os.PathLike):
            raise TransformerError("Give a list of lines, even for one: translate([text]).")
        request = self._request(options)

        def translations() -> Iterator[Translation]:
            for index, window in enumerate(chunked(lines, WINDOW_LINES)):
                # Iterating over an open file leaves the line ends on.
                texts = [text.rstrip("\r\n") if isinstance(text, str) else text for text in window]
                yield from request.translate(request.prepare(texts, index * WINDOW_LINES))

        return translations()

    def _request(self, options: dict[str, Any]) -> Request:
        return Request(self._engine, self._tokenizer, self._usage, self._blank_ids, options)

    def _fingerprint(self) -> list[Any]:
        """Changes with anything about the model that could change its output."""
        weights = checksum(self._engine.params)
        return [weights, self._tokenizer.identity(), asdict(self.config), asdict(self._usage)]
