"""Cuts a line into parts that a model can translate whole."""

import re
from collections.abc import Callable

# Where to cut a sentence that is too long, best first: after a clause, between words, anywhere.
_CUTS = (re.compile(r"(?<=[,;:]\s)|(?<=[，；：、])"), re.compile(r"(?<=\s)"), re.compile(r""))


def split_sentences(text: str, language: str) -> list[str]:
    import sentencex

    sentences = [sentence.strip() for sentence in sentencex.segment(language, text) if sentence.strip()]
    # Nothing may be lost, whatever the splitter makes of odd text.
    return sentences if "".join("".join(sentences).split()) == "".join(text.split()) else [text]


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
