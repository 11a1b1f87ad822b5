"""Splits a line into sentences, and a long sentence into parts that fit a model's length limit."""

import itertools
import re
from collections.abc import Callable, Iterator

from transformer.text.languages import validate_language

# Where to cut a sentence that is too long, best first: after a clause, between words, anywhere.
_CUTS = (re.compile(r"(?<=[,;:]\s)|(?<=[，；：、])"), re.compile(r"(?<=\s)"), re.compile(r""))
_OPENING, _OTHER_MARKS = "“‘„«‹「『(（[【", '"”»›」』)）]】'
_MARKS = re.escape(_OPENING + _OTHER_MARKS)
# This matches a quotation of a few letters (group 1, kept whole), or else any quote or bracket but an apostrophe.
_ENCLOSING = re.compile(rf"([{_MARKS}]\b[ !#-'*-Z^-z]{{1,14}}[{_MARKS}])|[{_MARKS}]|(?<!\w)['’]|['’](?!\w)")
_QUOTED_QUESTION_OR_EXCLAMATION = re.compile(rf"[?!？！][{_MARKS}'’]+\s*$")


def base_language(code: str) -> str:
    """Reduce de-DE, DE or deu to de. Given the longer codes, sentencex would silently use English rules."""
    if code == "en":  # The default skips the slow import of langcodes.
        return code
    return validate_language(code, "--language").language


def split_sentences(text: str, language: str) -> list[str]:
    starts = sorted({0, *_sentence_starts(text, language), *_starts_in_quotations(text, language)})
    sentences = (text[start:end].strip() for start, end in itertools.pairwise([*starts, len(text)]))
    return list(filter(None, sentences))


def _sentence_starts(text: str, language: str) -> list[int]:
    """Return the offset of each sentence but the first. Cutting at offsets loses no text, whatever sentencex does."""
    import sentencex

    starts, offset = [], 0
    for sentence in filter(None, map(str.strip, sentencex.segment(language, text))):
        if (start := text.find(sentence, offset)) < 0:
            return []
        starts.append(start)
        offset = start + len(sentence)
    return starts[1:]


def _starts_in_quotations(text: str, language: str) -> Iterator[int]:
    """sentencex never splits inside quotes or brackets, so run it again with those marks blanked out."""
    unquoted = _ENCLOSING.sub(lambda match: match[1] or " ", text)
    for start in _sentence_starts(unquoted, language) if unquoted != text else ():
        # The sentence continues in a case such as: "Stop!" Tom said.
        if text[start].islower() or _QUOTED_QUESTION_OR_EXCLAMATION.search(text[max(start - 8, 0) : start]):
            continue
        marks_start = start
        while text[marks_start - 1] != unquoted[marks_start - 1]:
            marks_start -= 1
        # Marks after a space open the new sentence. Chinese has no spaces, so there the marks' shapes decide.
        yield marks_start if text[marks_start - 1].isspace() else len(text[:start].rstrip(_OPENING))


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
    cut = min(cuts, key=lambda offset: abs(offset - middle))
    return split_to_fit(sentence[:cut], fits) + split_to_fit(sentence[cut:], fits)
