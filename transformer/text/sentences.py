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

TERMINATORS = ".?!。．？！｡‼⁇⁈⁉؟۔।॥։።፧။។"
# A false split damages two sentences, so these cases overrule sentencex, which cuts at nearly every full stop.
ABBREVIATIONS = frozenset(["Ms", "Mx", "Ft", "Cllr", "Atty", "Amb", "Vol", "Abs", "approx", "inkl", "Mme", "Sra"])
MAX_ABBREVIATION_LETTERS = 4  # Before a small letter, a word this short is taken for an abbreviation.
CONTEXT = 40  # This many characters on each side of a cut are enough to judge it.
_BEFORE_CUT = re.compile(r"(\w*)(\W*)$")
_AFTER_CUT = re.compile(r"\W*(\w)")
# A sentence goes on after a German ordinal, and after an initial in Cyrillic or Greek.
_NO_END = re.compile(r"\b(?:(?i:d(?:e[mnrs]|ie|as)|[ai]m|zu[mr]|vom|beim|(?:sein|ihr)(?:e[mnrs]?)?) \d{1,3}|[Α-Я])\. $")
_JAPANESE_LINKS = "とっのをがはに-～"  # After a quotation or an unsure date, these carry the sentence on.
_SPEAKER = re.compile(r"(?:[A-Z][\w.]* ){1,3}(?:said|says|asked|asks|replied|answered|shouted|cried|exclaimed)[.,]")
# English rules, the default, would cut German at its abbreviations and dates. These words tell the two apart.
_GERMAN = re.compile(r"(?i)\b(?:der|die|das|de[nm]|und|ist|ein(?:e[mnr]?)?|nicht|mit|von|zu[mr]?|im|am|sich|auf|für)\b")
_ENGLISH = re.compile(r"(?i)\b(?:the|an?d?|is|are|was|of|to|not|with|for|i|you|it|he|she|we|they|that|at|on|by)\b")
_MISSING_SPACE = re.compile(r"(?<![^ ])[a-z]{2,}[.?!][A-Z][a-z]* ")  # This is a typing mistake, unlike System.Text.


def base_language(code: str) -> str:
    """Reduce de-DE, DE or deu to de. Given the longer codes, sentencex would silently use English rules."""
    if code == "en":  # The default skips the slow import of langcodes.
        return code
    return validate_language(code, "--language").language


def split_sentences(text: str, language: str) -> list[str]:
    cuts = [0, *sentence_starts(text, language), len(text)]
    return list(filter(None, (text[start:end].strip() for start, end in itertools.pairwise(cuts))))


def sentence_starts(text: str, language: str) -> list[int]:
    """Return the offset of each sentence but the first."""
    if language == "en" and (german := _GERMAN.findall(text)) and len(german) > len(_ENGLISH.findall(text)):
        language = "de"
    starts = sorted({*_candidate_starts(text, language), *_starts_in_quotations(text, language)})
    has_capitals = not text.lstrip()[:1].islower()
    ends = [*starts[1:], len(text)]
    return [start for start, end in zip(starts, ends, strict=False) if _is_start(text, start, end, has_capitals)]


def _is_start(text: str, start: int, end: int, has_capitals: bool) -> bool:
    before, after = _BEFORE_CUT.search(text[max(start - CONTEXT, 0) : start]), _AFTER_CUT.match(text, start, end)
    if not before or not after:
        return False
    word, marks = before.groups()
    if marks.isascii() and marks and not any(map(str.isspace, marks)) and after[1].isascii() and word.isascii():
        return _MISSING_SPACE.match(text, start - len(before[0])) is not None
    if (marks.strip() == "." and word in ABBREVIATIONS) or _NO_END.search(before.string):
        return False
    if marks.endswith(tuple("」』）？")) and text[start] in _JAPANESE_LINKS:
        return False
    if not after[1].islower():
        return not (_QUOTED_QUESTION_OR_EXCLAMATION.search(marks) and _SPEAKER.match(text, start))
    is_short = word != "" and len(word) <= MAX_ABBREVIATION_LETTERS and (has_capitals or not word.islower())
    return not (is_short and marks.strip().startswith(".")) and not _QUOTED_QUESTION_OR_EXCLAMATION.search(marks)


def _candidate_starts(text: str, language: str) -> list[int]:
    """Return sentencex's cuts as offsets. Cutting at offsets loses no text, whatever sentencex does."""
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
    for start in _candidate_starts(unquoted, language) if unquoted != text else ():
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
