"""Language identification for one side of a corpus."""

import functools
import itertools
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from transformer.cleaning.matching import SCRIPTS, Texts, script_named
from transformer.text.languages import parse_language, writing_in

MAX_BYTES = 120  # Of each text. More would seldom change the answer.
# Scores are added as 16-bit integers: MAX_BYTES * STEPS_IN_A_NAT * -LOWEST_LOG_PROB must fit.
STEPS_IN_A_NAT, LOWEST_LOG_PROB = 10, -27
DIGITS = b"0123456789"
ASCII_LETTERS = bytes(code for code in range(128) if chr(code).isalpha())

# Languages that one sentence seldom tells apart. Each is taken for the others in its group.
KIN = (
    *(("zh", "yue", "wuu"), ("ar", "ary", "arz"), ("hr", "bs", "sr"), ("id", "ms"), ("no", "nb", "nn")),
    *(("en", "pcm"), ("he", "hbo"), ("el", "grc"), ("uz", "uzs"), ("tl", "fil"), ("ku", "sdh")),
)
SEVERAL_SCRIPTS = ("sr", "bs", "uz", "az", "kk", "ku", "pa", "mn", "tt", "crh", "ug", "sd", "ks")
NO_LANGUAGE = "zxx"
MIN_SCRIPT_SHARE = 0.15  # Of a text's letters. The rest may be names and terms.
MIN_LANGUAGE_SHARE = 0.4  # Of a side. With less, it is mixed, or in a language that the identifier lacks.
# Neighbouring features overlap, so naive Bayes is too sure, and the more so the longer the text.
TEMPERATURE = 0.17
MIN_PRIOR = 1e-3
MIN_ODDS = 1.0  # In nats, by which another language must be likelier.
HALF_TRUSTED_FEATURES = 20_000  # With so many in the sample, its own frequencies get half of their full weight.
CORPUS_WEIGHT = 0.25


# py3langid's model of languages, run on thousands of texts at once. Its own loop takes one byte at a time.
# The model is naive Bayes. Its features are short runs of bytes, of which an automaton finds one at each byte.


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


class LanguageIdentifier:
    def __init__(self) -> None:
        from py3langid import langid

        model = langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE)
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
        joined = " \n ".join([_as_modelled(text[:MAX_BYTES]) for text in texts])
        encoded = f" {unicodedata.normalize('NFC', joined)} \n".encode()
        data = np.frombuffer(encoded.translate(None, DIGITS if is_latin else DIGITS + ASCII_LETTERS), np.uint8)
        ends = np.flatnonzero(data == ord("\n"))
        starts = np.append(0, ends[:-1] + 1)
        sizes = np.minimum(ends - starts, MAX_BYTES)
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
def identifier() -> LanguageIdentifier:
    return LanguageIdentifier()


def _as_modelled(text: str) -> str:
    return (text.lower() if text.isupper() else text).replace("\n", " ")


# The language and the script of one side of a corpus, and which texts are in others.


@dataclass(frozen=True)
class LanguageFilter:
    """What a side should be written in. Without `log_probs`, only the script is checked."""

    code: str | None
    script: str | None
    log_probs: np.ndarray | None = None  # Of each feature, from the identifier's model and the corpus together.
    log_odds: np.ndarray | None = None  # Of each other language against this one, before a text is seen.

    def other_script(self, texts: Texts) -> np.ndarray:
        if self.script is None:
            return np.zeros(len(texts.texts), bool)
        return texts.letters[:, SCRIPTS.index(self.script)] < MIN_SCRIPT_SHARE * texts.letters.sum(1)

    def other_language(self, texts: Texts) -> np.ndarray:
        """A short text gives little evidence, so it is kept unless the language that it fits is common here."""
        if self.log_probs is None or self.log_odds is None:
            return np.zeros(len(texts.texts), bool)
        features = identifier().features(texts.texts, self.script == "Latn")
        evidence = identifier().scores(features) - features.summed(self.log_probs)[:, None]
        found = texts.has_letters & ((evidence / _temperatures(features) + self.log_odds).max(1) > MIN_ODDS)
        if writing_in(self.script or "") == "spaced":
            # A single word may be a name or a loan in any language.
            found[found] = [len(text.split(None, 1)) > 1 for text in itertools.compress(texts.texts, found)]
        return found

    def misfits(self, texts: Texts) -> np.ndarray:
        return self.other_script(texts) | self.other_language(texts)

    def fits(self, texts: Texts) -> np.ndarray:
        return texts.has_letters & ~self.misfits(texts)

    def is_like(self, other: "LanguageFilter") -> bool:
        one, another = (related_languages(code) or code for code in (self.code, other.code))
        return self.code is not None and (one, self.script) == (another, other.script)


def related_languages(code: str | None) -> tuple[str, ...]:
    """The identifier's names for a language."""
    if not code or not (named := parse_language(code)):
        return ()
    names = [named.as_named, named.language, named.group]
    groups = [next((group for group in KIN if name in group), (name,)) for name in names if name]
    return next((group for group in groups if set(group) & set(identifier().languages)), ())


def fit_language(texts: Texts, code: str | None = None) -> LanguageFilter:
    """From a sample of a side. Unless `code` names it, it is the commonest."""
    script = _script(texts, code)
    written = texts.has_letters & ~LanguageFilter(code, script).other_script(texts)
    if not written.any() or _is_transliterated(code):
        return LanguageFilter(code, script)
    model = identifier()
    features = model.features([texts.texts[place] for place in np.flatnonzero(written).tolist()], script == "Latn")
    chances = _chances(model.scores(features) / _temperatures(features))
    shares = chances.mean(0)
    if code is None:
        by_name = {name: shares[np.isin(model.languages, related_languages(name))].sum() for name in _commonest(shares)}
        code = max(by_name, key=by_name.__getitem__)
        if code == NO_LANGUAGE or by_name[code] < MIN_LANGUAGE_SHARE:
            return LanguageFilter(None, script)
    own = np.isin(model.languages, related_languages(code))
    if not own.any():
        return LanguageFilter(code, script)

    # The corpus's own names and turns of phrase are what tells its short texts from those of other languages.
    general = model.log_probs(int(np.where(own, shares, -1).argmax()))
    counts = features.counts(chances[:, own].sum(1) > 0.5, len(general))[:-1]
    weight = CORPUS_WEIGHT * counts.sum() / (counts.sum() + HALF_TRUSTED_FEATURES)
    mixed = (1 - weight) * np.exp(general[:-1]) + weight * counts / max(counts.sum(), 1)
    log_odds = np.where(own, -np.inf, np.log(np.clip(shares / max(shares[own].sum(), MIN_PRIOR), MIN_PRIOR, 1)))
    return LanguageFilter(code, script, np.append(np.log(mixed), 0).astype(np.float32), log_odds.astype(np.float32))


def _script(texts: Texts, code: str | None) -> str | None:
    """The one that a code names or leaves no doubt of, or else the side's commonest."""
    named = parse_language(code) if code else None
    if named and (named.script or named.language not in SEVERAL_SCRIPTS):
        return script_named(named.written_in)
    if not texts.has_letters.any():
        return None
    return SCRIPTS[np.bincount(texts.letters[texts.has_letters].argmax(1)).argmax()]


def _is_transliterated(code: str | None) -> bool:
    """As hi-Latn is. The identifier knows a language only in its usual scripts."""
    named = parse_language(code) if code else None
    if not named or named.language in SEVERAL_SCRIPTS or not (plain := parse_language(named.language)):
        return False
    return named.script is not None and script_named(named.script) != script_named(plain.written_in)


def _commonest(shares: np.ndarray) -> list[str]:
    return [identifier().languages[place] for place in np.argsort(-shares)[:4]]


def _temperatures(features: Features) -> np.ndarray:
    return (TEMPERATURE * np.sqrt(features.sizes, dtype=np.float32))[:, None]


def _chances(scores: np.ndarray) -> np.ndarray:
    """p(language | text). How common each language is comes from the texts themselves, by expectation-maximisation."""
    likelihoods = np.exp(np.maximum(scores - scores.max(1, keepdims=True), -50))
    shares = np.ones(scores.shape[1], np.float32)
    for _ in range(8):
        chances = likelihoods * (shares + 1e-6)
        chances /= chances.sum(1, keepdims=True)
        shares = chances.mean(0)
    return chances
