"""A loaded model, as users see it."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transformer.data.lines import check_text
from transformer.data.packing import Batch, RowShape
from transformer.data.store import TokenStore
from transformer.data.streams import chunked
from transformer.decoding.by_line import Codes, in_runs, with_requests
from transformer.decoding.lengths import most_tokens
from transformer.decoding.options import WINDOW_LINES
from transformer.decoding.ready import ReadyModel
from transformer.decoding.request import Line
from transformer.decoding.results import Translation
from transformer.devices import Devices
from transformer.errors import TransformerError
from transformer.inference.encoding import encode_sources
from transformer.inference.scoring import score_pairs
from transformer.model.network import Params, Transformer
from transformer.rounding import power_of_two
from transformer.storage.arrays import checked_params
from transformer.storage.folder import StoredModel

SHORTEST_BATCH = 16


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
        pairs = zip(sources, targets, score_pairs(self._model.for_measuring, store).tolist(), strict=True)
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
        return encode_sources(self._model.for_measuring, self._within_limit(sources, "Line"))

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
            self._params = jax.tree.map(lambda leaf: jnp.array(np.asarray(leaf)), self._model.placed.unread_params())
        return jax.tree.map(lambda leaf: leaf, self._params)

    def with_params(self, params: Mapping[str, Any]) -> "Translator":
        """A model like this one, with these weights."""
        stored = self._model.unread()
        changed = replace(stored, params=checked_params(params, like=stored.params))
        return Translator(changed, self._model.asked_precision, self._model.placed.devices)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model to a new folder, which `load`, `--model` and `--init-from` then take."""
        from transformer.storage.weights import write_model  # Orbax is slow to import.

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
        limit = most_tokens(self.config)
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
