"""Cuts a line into parts that a model can translate whole."""

import functools
import itertools
import re
from collections.abc import Callable

from transformer.errors import TransformerError

# Where to cut a sentence that is too long, best first: after a clause, between words, anywhere.
_CUTS = (re.compile(r"(?<=[,;:]\s)|(?<=[，；：、])"), re.compile(r"(?<=\s)"), re.compile(r""))
_ENCLOSING = re.compile(r"""(["“”„«»‹›「」『』()（）\[\]【】]|(?<!\w)['‘’]|['‘’](?!\w))""")
LONG_QUOTATION_BYTES = 30  # In UTF-8, so that a Chinese character counts as a short word.


@functools.lru_cache
def bare_language(code: str) -> str:
    """de for de-DE, DE and deu. Given any of those, the splitter would silently use English rules."""
    if code == "en":  # The default needn't wait for the import.
        return code
    import langcodes

    language = langcodes.get(code).prefer_macrolanguage().language if langcodes.tag_is_valid(code) else None
    if not language or not language.isalpha():
        raise TransformerError(f"--language can't be {code!r}. It takes a language's code, such as de, zh or pt-BR.")
    return language


def split_sentences(text: str, language: str) -> list[str]:
    sentences = [part for sentence in _segments(text, language) for part in _split_quotations(sentence, language)]
    return [sentence.strip() for sentence in sentences if sentence.strip()]


def _segments(text: str, language: str) -> list[str]:
    """They join to the text."""
    import sentencex

    starts, place = [], 0
    for sentence in filter(None, map(str.strip, sentencex.segment(language, text))):
        # Nothing may be lost, whatever the splitter makes of odd text.
        if (start := text.find(sentence, place)) < 0:
            return [text]
        starts.append(start)
        place = start + len(sentence)
    return [text[start:end] for start, end in itertools.pairwise([0, *starts[1:], len(text)])]


def _split_quotations(sentence: str, language: str) -> list[str]:
    """The splitter keeps a quotation or a bracket whole, however many sentences it holds."""
    stretches = _ENCLOSING.split(sentence)
    if len(stretches) == 1:
        return stretches
    parts = [""]
    for stretch in stretches:
        first, *rest = _segments(stretch, language) if len(stretch.encode()) > LONG_QUOTATION_BYTES else [stretch]
        parts[-1] += first
        parts += rest
    return parts


def split_to_fit(sentence: str, fits: Callable[[str], bool]) -> list[str]:
    """Halve the sentence at its best cut near the middle, until every part fits."""
    sentence = sentence.strip()
    if len(sentence) <= 1 or fits(sentence):
        return [sentence] if sentence else []
    middle = len(sentence) / 2
    for pattern in _CUTS:
        cuts = [cut.start() for cut in pattern.finditer(sentence) if abs(cut.start() - middle) < 0.8 * middle]
        if cuts:
            break
    cut = min(cuts, key=lambda place: abs(place - middle))
    return split_to_fit(sentence[:cut], fits) + split_to_fit(sentence[cut:], fits)
