"""Identifies the language and the script of one side of a corpus, and finds the texts that differ from them.

It uses py3langid's naive Bayes model, whose features are byte n-grams. An automaton finds one feature at each byte. The
library steps through one text at a time, so we run the automaton with numpy, on thousands of texts at once.
Chinese and Japanese are told apart by their characters instead.
"""

import functools
import itertools
import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import regex

from transformer.cleaning.matching import SCRIPTS, Texts, covering_script
from transformer.text.languages import parse_language, script_writing_system

MAX_BYTES = 120  # Only the start of each text is read. More would seldom change the answer.
# Scores are summed as 16-bit integers, so MAX_BYTES * STEPS_PER_NAT * -MIN_LOG_PROB must fit in one.
STEPS_PER_NAT, MIN_LOG_PROB = 10, -27
DIGITS = b"0123456789"
ASCII_LETTERS = bytes(code for code in range(128) if chr(code).isalpha())

# One sentence seldom tells these languages apart, so each group counts as one language.
SIMILAR_LANGUAGES = (
    *(("zh", "yue", "wuu"), ("ar", "ary", "arz"), ("hr", "bs", "sr"), ("id", "ms"), ("no", "nb", "nn")),
    *(("en", "pcm"), ("he", "hbo"), ("el", "grc"), ("uz", "uzs"), ("tl", "fil"), ("ku", "sdh")),
)
MULTI_SCRIPT_LANGUAGES = ("sr", "bs", "uz", "az", "kk", "ku", "pa", "mn", "tt", "crh", "ug", "sd", "ks")
NO_LANGUAGE = "zxx"
MIN_SCRIPT_SHARE = 0.15  # This share of a text's letters must be in the script. The rest may be names and terms.
MIN_LANGUAGE_SHARE = 0.4  # Below this share, a side is mixed, or in a language that the identifier lacks.
# Neighbouring features overlap, so naive Bayes is overconfident, especially on long texts.
TEMPERATURE = 0.17
MIN_PRIOR, MIN_PRIOR_BYTES = 1e-3, 30
MIN_LOG_ODDS = 1.0  # Another language must be likelier by this many nats for a text to be rejected.
# A short text needs these log odds, divided by a power of its number of ordinary words. A text that doesn't end like
# a sentence needs more, since it is often a title or a term.
SENTENCE_LOG_ODDS, PHRASE_LOG_ODDS, WORDS_POWER = 8.0, 48.0, 1.5
MIN_LOG_ODDS_WITHOUT_NAMES = -4.0  # Below this, the ordinary words are clearly in the right language.
# A name has a capital that doesn't begin the text. Placeholders, paths and identifiers count as names too.
NAME = regex.compile(r"(?<!\S)(?:\p{P}*\p{Lu}(?<=^\W*.))?+[^\s\p{Lu}\d%_/<=@{]*+\S++")
WORD = regex.compile(r"[\p{L}\p{M}]+(?:[-'’]\p{L}+)*")
SENTENCE_END = regex.compile(r"(?r)\p{Sentence_Terminal}\W{0,3}$")
HALF_WEIGHT_FEATURES = 20_000  # With this many features in the sample, its frequencies get half of CORPUS_WEIGHT.
CORPUS_WEIGHT = 0.25

# Japanese also uses these characters, but seldom in a text without kana.
CHINESE_FUNCTION_WORDS = "我他的了是不在有這很那也就把被到要得個為或此該請並於"
MIN_HAN_EVIDENCE = 2  # One character that a language never uses reaches this, and so do two that it seldom uses.
HIRAGANA, KATAKANA, HAN = range(0x3041, 0x3097), range(0x30A1, 0x30FB), range(0x4E00, 0xA000)
# These national character sets put the common characters first. The rare ones start at the given bytes.
FIRST_RARE_CHARACTERS = {"cp932": b"\x98\x80", "gb2312": b"\xd8", "big5": b"\xc6\x80"}


@dataclass(frozen=True)
class Features:
    """The features of a batch of texts, sorted with the longest text first."""

    order: np.ndarray  # The original index of each sorted text.
    columns: list[np.ndarray]  # For each byte position, the feature of every text that reaches it.
    sizes: np.ndarray  # The texts' lengths in bytes, in their original order.

    def sum_rows(self, table: np.ndarray) -> np.ndarray:
        """For each text, sum the rows of `table` that its features select."""
        sums = np.zeros((len(self.order), *table.shape[1:]), table.dtype)
        for column in self.columns:
            sums[: len(column)] += table.take(column, axis=0)
        return sums[np.argsort(self.order)]

    def counts(self, mask: np.ndarray, size: int) -> np.ndarray:
        """Count each feature over the texts where `mask` is true."""
        mask = mask[self.order]
        return np.bincount(np.concatenate([column[mask[: len(column)]] for column in self.columns]), minlength=size)


class LanguageIdentifier:
    def __init__(self) -> None:
        from py3langid import langid

        model = langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE)
        self.languages: list[str] = model.nb_classes  # A language with two scripts is listed twice.
        self._transitions, self._rows = np.asarray(model.tk_nextmove), np.asarray(model.tk_row).astype(np.int32) * 256
        # The last row is for the bytes at which no feature ends.
        self._table = np.zeros((len(model.nb_ptc) + 1, len(self.languages)), np.int16)
        self._outputs = np.array(model.tk_output, np.int32) % len(self._table)
        # There are only 65,536 float16 values, and a look-up table is faster than float16 arithmetic.
        float16_values = np.nan_to_num(np.arange(2**16, dtype=np.uint16).view(np.float16)).astype(np.float32)
        quantized = np.rint(float16_values.clip(MIN_LOG_PROB, 0) * STEPS_PER_NAT).astype(np.int16)
        self._table[:-1] = quantized[model.nb_ptc.view(np.uint16)]

    def features(self, texts: Sequence[str], is_latin: bool) -> Features:
        """Unless `is_latin`, ASCII letters are dropped: they are names and terms, which don't show the language."""
        joined = " \n ".join([_preprocess(text[:MAX_BYTES]) for text in texts])
        encoded = f" {unicodedata.normalize('NFC', joined)} \n".encode()
        data = np.frombuffer(encoded.translate(None, DIGITS if is_latin else DIGITS + ASCII_LETTERS), np.uint8)
        ends = np.flatnonzero(data == ord("\n"))
        starts = np.append(0, ends[:-1] + 1)
        sizes = np.minimum(ends - starts, MAX_BYTES)
        order = np.argsort(-sizes, kind="stable")
        starts, states, columns = starts[order], np.zeros(len(texts), np.int32), []
        for position, count in enumerate(len(texts) - np.cumsum(np.bincount(sizes))[:-1]):
            states = self._transitions.take(self._rows.take(states[:count]) + data.take(starts[:count] + position))
            columns.append(self._outputs.take(states))
        return Features(order, columns, sizes)

    def scores(self, features: Features) -> np.ndarray:
        """Return log p(text | language), with shape (texts, languages)."""
        return features.sum_rows(self._table) / np.float32(STEPS_PER_NAT)

    def log_probs(self, language: int) -> np.ndarray:
        """Return log p(feature | language), with a final 0 for "no feature"."""
        return self._table[:, language] / np.float32(STEPS_PER_NAT)


@functools.cache
def load_identifier() -> LanguageIdentifier:
    return LanguageIdentifier()


def _preprocess(text: str) -> str:
    return (text.lower() if text.isupper() else text).replace("\n", " ")


@dataclass(frozen=True)
class LanguageFilter:
    """The language and script that a side should be in. Without `log_probs`, only the script is checked."""

    code: str | None
    script: str | None
    log_probs: np.ndarray | None = None  # For each feature, mixed from the identifier's model and the corpus.
    log_odds: np.ndarray | None = None  # The prior log odds of each other language against this one.

    @property
    def checks_language(self) -> bool:
        return self.log_probs is not None

    def wrong_script(self, texts: Texts) -> np.ndarray:
        if self.script is None:
            return np.zeros(len(texts.texts), bool)
        return texts.letters[:, SCRIPTS.index(self.script)] < MIN_SCRIPT_SHARE * texts.letters.sum(1)

    def wrong_language(self, texts: Texts) -> np.ndarray:
        if not self.checks_language:
            return np.zeros(len(texts.texts), bool)
        odds = self._foreign_log_odds(texts.texts)
        is_wrong = texts.has_letters & (odds > MIN_LOG_ODDS)
        if is_wrong.any() and script_writing_system(self.script or "") == "spaced":
            # Few texts get this far, so a closer look at their words costs little.
            suspects = list(itertools.compress(texts.texts, is_wrong))
            without_names = [NAME.sub("", _preprocess(text[:MAX_BYTES])) for text in suspects]
            is_clear = odds[is_wrong] > list(map(_required_log_odds, suspects, without_names))
            is_wrong[is_wrong] = is_clear & (self._foreign_log_odds(without_names) > MIN_LOG_ODDS_WITHOUT_NAMES)
        return is_wrong

    def _foreign_log_odds(self, texts: Sequence[str]) -> np.ndarray:
        """For each text, return the log odds of the likeliest other language against this one."""
        assert self.log_probs is not None
        features = load_identifier().features(texts, self.script == "Latn")
        evidence = load_identifier().scores(features) - features.sum_rows(self.log_probs)[:, None]
        return (evidence / _temperatures(features) + self.log_odds).max(1)

    def rejects(self, texts: Texts) -> np.ndarray:
        return self.wrong_script(texts) | self.wrong_language(texts)

    def accepts(self, texts: Texts) -> np.ndarray:
        return texts.has_letters & ~self.rejects(texts)

    def same_language(self, other: "LanguageFilter") -> bool:
        one, another = (related_languages(code) or code for code in (self.code, other.code))
        return self.code is not None and (one, self.script) == (another, other.script)


def _required_log_odds(text: str, without_names: str) -> float:
    """The fewer ordinary words a text has, the stronger the evidence against it must be."""
    if len(text.split(None, 1)) < 2:
        return math.inf  # A single word may be a name or a loanword in any language.
    one_word = SENTENCE_LOG_ODDS if SENTENCE_END.search(text) else PHRASE_LOG_ODDS
    return one_word / max(len(WORD.findall(without_names)), 1) ** WORDS_POWER


class HanFilter(LanguageFilter):
    """Tells Chinese from Japanese by their characters. The identifier takes all Japanese without kana for Chinese."""

    @property
    def checks_language(self) -> bool:
        return True

    def wrong_language(self, texts: Texts) -> np.ndarray:
        evidence = texts.sum_weights(_japanese_evidence())
        return (-evidence if related_languages(self.code) == ("ja",) else evidence) >= MIN_HAN_EVIDENCE


@functools.cache
def _japanese_evidence() -> np.ndarray:
    """Return a weight for each code point: positive if it suggests Japanese, and negative if it suggests Chinese."""
    weights = np.zeros(HAN.stop + 1, np.int8)
    weights[HIRAGANA], weights[KATAKANA] = 2, 1  # Katakana may be a name that a Chinese text quotes.
    japanese, simplified, traditional = map(_han_levels, FIRST_RARE_CHARACTERS)
    chinese = np.maximum(simplified, traditional)
    # Only a character that is common in one language counts. Rare ones occur in the names of both.
    weights[HAN] = np.where((chinese == 2) | ((chinese == 0) & (japanese == 2)), japanese - chinese, 0)
    weights[list(map(ord, CHINESE_FUNCTION_WORDS))] -= 1
    return weights


def _han_levels(charset: str) -> np.ndarray:
    """For each Han character, return 2 if it is common in this character set, 1 if it is rare, and 0 if absent."""
    encoded = (chr(code).encode(charset, "ignore") for code in HAN)
    return np.array([bool(each) + (b"" < each < FIRST_RARE_CHARACTERS[charset]) for each in encoded])


def related_languages(code: str | None) -> tuple[str, ...]:
    """Return the identifier's labels that count as this language."""
    if not code or not (parsed := parse_language(code)):
        return ()
    names = [parsed.exact_language, parsed.language, parsed.macrolanguage]
    groups = [next((group for group in SIMILAR_LANGUAGES if name in group), (name,)) for name in names if name]
    return next((group for group in groups if set(group) & set(load_identifier().languages)), ())


def fit_language(texts: Texts, code: str | None = None) -> LanguageFilter:
    """Fit a filter to a sample of one side. The language is `code` if given, and otherwise the most common one."""
    script = _choose_script(texts, code)
    in_script = texts.has_letters & ~LanguageFilter(code, script).wrong_script(texts)
    if not in_script.any() or _is_transliterated(code):
        return LanguageFilter(code, script)
    if script == "Hani":
        code = code or ("ja" if np.sign(texts.sum_weights(_japanese_evidence())).sum() > 0 else "zh")
        return (HanFilter if {"ja", "zh"} & set(related_languages(code)) else LanguageFilter)(code, script)
    model = load_identifier()
    features = model.features([texts.texts[index] for index in np.flatnonzero(in_script).tolist()], script == "Latn")
    posteriors = _posteriors(model.scores(features) / _temperatures(features))
    shares = posteriors.mean(0)
    if code is None:
        by_name = {
            name: shares[np.isin(model.languages, related_languages(name))].sum()
            for name in _most_common_languages(shares)
        }
        code = max(by_name, key=by_name.__getitem__)
        if code == NO_LANGUAGE or by_name[code] < MIN_LANGUAGE_SHARE:
            return LanguageFilter(None, script)
    is_related = np.isin(model.languages, related_languages(code))
    if not is_related.any():
        return LanguageFilter(code, script)

    # Mixing in the corpus's own frequencies helps to recognise its short texts by their names and phrases.
    general = model.log_probs(int(np.where(is_related, shares, -1).argmax()))
    counts = features.counts(posteriors[:, is_related].sum(1) > 0.5, len(general))[:-1]
    weight = CORPUS_WEIGHT * counts.sum() / (counts.sum() + HALF_WEIGHT_FEATURES)
    mixed = (1 - weight) * np.exp(general[:-1]) + weight * counts / max(counts.sum(), 1)
    # Short texts are often misidentified, so only long ones show which other languages really occur.
    found = posteriors[features.sizes >= MIN_PRIOR_BYTES].sum(0)
    log_odds = np.where(is_related, -np.inf, np.log(np.clip(found / (found[is_related].sum() + 1), MIN_PRIOR, 1)))
    return LanguageFilter(code, script, np.append(np.log(mixed), 0).astype(np.float32), log_odds.astype(np.float32))


def _choose_script(texts: Texts, code: str | None) -> str | None:
    """Return the script that the code names or clearly implies, or else the most common script in the texts."""
    parsed = parse_language(code) if code else None
    if parsed and (parsed.script or parsed.language not in MULTI_SCRIPT_LANGUAGES):
        return covering_script(parsed.effective_script)
    if not texts.has_letters.any():
        return None
    return SCRIPTS[np.bincount(texts.letters[texts.has_letters].argmax(1)).argmax()]


def _is_transliterated(code: str | None) -> bool:
    """Whether the code names an unusual script, as hi-Latn does. The identifier knows only the usual scripts."""
    parsed = parse_language(code) if code else None
    if not parsed or parsed.language in MULTI_SCRIPT_LANGUAGES or not (default := parse_language(parsed.language)):
        return False
    return parsed.script is not None and covering_script(parsed.script) != covering_script(default.effective_script)


def _most_common_languages(shares: np.ndarray) -> list[str]:
    return [load_identifier().languages[index] for index in np.argsort(-shares)[:4]]


def _temperatures(features: Features) -> np.ndarray:
    return (TEMPERATURE * np.sqrt(features.sizes, dtype=np.float32))[:, None]


def _posteriors(scores: np.ndarray) -> np.ndarray:
    """Return p(language | text). The languages' priors are estimated from the texts, by expectation-maximisation."""
    likelihoods = np.exp(np.maximum(scores - scores.max(1, keepdims=True), -50))
    priors = np.ones(scores.shape[1], np.float32)
    for _ in range(8):
        posteriors = likelihoods * (priors + 1e-6)
        posteriors /= posteriors.sum(1, keepdims=True)
        priors = posteriors.mean(0)
    return posteriors
