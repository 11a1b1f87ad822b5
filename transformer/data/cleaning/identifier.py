"""py3langid's model of languages, run on thousands of texts at once. Its own loop takes one byte at a time.

The model is naive Bayes. Its features are short runs of bytes, of which an automaton finds one at each byte.
"""

import functools
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

MOST_BYTES = 120  # Of each text. More would seldom change the answer.
# Scores are added as 16-bit integers: MOST_BYTES * STEPS_IN_A_NAT * -LOWEST_LOG_PROB must fit.
STEPS_IN_A_NAT, LOWEST_LOG_PROB = 10, -27
DIGITS = b"0123456789"
ASCII_LETTERS = bytes(code for code in range(128) if chr(code).isalpha())


@dataclass(frozen=True)
class Features:
    """Those of some texts, with the longest text first."""

    order: np.ndarray  # Each one's place among the texts as they were given.
    columns: list[np.ndarray]  # For each byte's position, the feature of every text that is so long.
    sizes: np.ndarray  # In bytes, in the order given.

    def summed(self, table: np.ndarray) -> np.ndarray:
        """For each text, the sum of its features' rows."""
        sums = np.zeros((len(self.order), *table.shape[1:]), table.dtype)
        for column in self.columns:
            sums[: len(column)] += table.take(column, axis=0)
        return sums[np.argsort(self.order)]

    def counts(self, chosen: np.ndarray, size: int) -> np.ndarray:
        """How often the chosen texts have each feature."""
        chosen = chosen[self.order]
        return np.bincount(np.concatenate([column[chosen[: len(column)]] for column in self.columns]), minlength=size)


class Identifier:
    def __init__(self) -> None:
        from py3langid.langid import MODEL_FILE, LanguageIdentifier

        model = LanguageIdentifier.from_model_file(MODEL_FILE)
        self.languages: list[str] = model.nb_classes  # One that has two scripts is here twice.
        self._moves, self._rows = np.asarray(model.tk_nextmove), np.asarray(model.tk_row).astype(np.int32) * 256
        # The last row is for the bytes at which no feature ends.
        self._table = np.zeros((len(model.nb_ptc) + 1, len(self.languages)), np.int16)
        self._outputs = np.array(model.tk_output, np.int32) % len(self._table)
        # There are only 65,536 half-precision numbers, and looking them up is faster than computing with them.
        halves = np.nan_to_num(np.arange(2**16, dtype=np.uint16).view(np.float16)).astype(np.float32)
        steps = np.rint(halves.clip(LOWEST_LOG_PROB, 0) * STEPS_IN_A_NAT).astype(np.int16)
        self._table[:-1] = steps[model.nb_ptc.view(np.uint16)]

    def features(self, texts: Sequence[str], is_latin: bool) -> Features:
        """Among another script, Latin letters are names and terms, which say nothing of the language."""
        joined = " \n ".join([_as_modelled(text[:MOST_BYTES]) for text in texts])
        encoded = f" {unicodedata.normalize('NFC', joined)} \n".encode()
        data = np.frombuffer(encoded.translate(None, DIGITS if is_latin else DIGITS + ASCII_LETTERS), np.uint8)
        ends = np.flatnonzero(data == ord("\n"))
        starts = np.append(0, ends[:-1] + 1)
        sizes = np.minimum(ends - starts, MOST_BYTES)
        order = np.argsort(-sizes, kind="stable")
        starts, states, columns = starts[order], np.zeros(len(texts), np.int32), []
        for position, count in enumerate(len(texts) - np.cumsum(np.bincount(sizes))[:-1]):
            states = self._moves.take(self._rows.take(states[:count]) + data.take(starts[:count] + position))
            columns.append(self._outputs.take(states))
        return Features(order, columns, sizes)

    def scores(self, features: Features) -> np.ndarray:
        """log p(text | language), as (texts, languages)."""
        return features.summed(self._table) / np.float32(STEPS_IN_A_NAT)

    def log_probs(self, language: int) -> np.ndarray:
        """log p(feature | language), and a last 0 for no feature."""
        return self._table[:, language] / np.float32(STEPS_IN_A_NAT)


@functools.cache
def identifier() -> Identifier:
    return Identifier()


def _as_modelled(text: str) -> str:
    return (text.lower() if text.isupper() else text).replace("\n", " ")
