"""Cuts a line into parts that a model can translate whole."""

import itertools
import re
from collections.abc import Callable, Iterator

from transformer.text.languages import checked_code

# Where to cut a sentence that is too long, best first: after a clause, between words, anywhere.
_CUTS = (re.compile(r"(?<=[,;:]\s)|(?<=[，；：、])"), re.compile(r"(?<=\s)"), re.compile(r""))
_OPENING, _OTHER_MARKS = "“‘„«‹「『(（[【", '"”»›」』)）]】'
_MARKS = re.escape(_OPENING + _OTHER_MARKS)
# A quotation of a few letters stays whole. Otherwise, a mark that isn't an apostrophe.
_ENCLOSING = re.compile(rf"([{_MARKS}]\b[ !#-'*-Z^-z]{{1,14}}[{_MARKS}])|[{_MARKS}]|(?<!\w)['’]|['’](?!\w)")
_ASKS_OR_EXCLAIMS = re.compile(rf"[?!？！][{_MARKS}'’]+\s*$")


def bare_language(code: str) -> str:
    """de for de-DE, DE and deu. Given any of those, the splitter would silently use English rules."""
    if code == "en":  # The default needn't wait for the import.
        return code
    return checked_code(code, "--language").language


def split_sentences(text: str, language: str) -> list[str]:
    starts = sorted({0, *_starts(text, language), *_starts_in_quotations(text, language)})
    sentences = (text[start:end].strip() for start, end in itertools.pairwise([*starts, len(text)]))
    return list(filter(None, sentences))


def _starts(text: str, language: str) -> list[int]:
    """Of each sentence but the first. Cutting at places loses nothing, whatever the splitter makes of odd text."""
    import sentencex

    starts, place = [], 0
    for sentence in filter(None, map(str.strip, sentencex.segment(language, text))):
        if (start := text.find(sentence, place)) < 0:
            return []
        starts.append(start)
        place = start + len(sentence)
    return starts[1:]


def _starts_in_quotations(text: str, language: str) -> Iterator[int]:
    """The splitter keeps a quotation or a bracket whole, however many sentences it holds, so here it sees none."""
    unquoted = _ENCLOSING.sub(lambda found: found[1] or " ", text)
    for start in _starts(unquoted, language) if unquoted != text else ():
        # As in: "Stop!" Tom said.
        if text[start].islower() or _ASKS_OR_EXCLAIMS.search(text[max(start - 8, 0) : start]):
            continue
        marks = start
        while text[marks - 1] != unquoted[marks - 1]:
            marks -= 1
        # Marks after a space open the new sentence. In Chinese, only their shapes tell.
        yield marks if text[marks - 1].isspace() else len(text[:start].rstrip(_OPENING))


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
