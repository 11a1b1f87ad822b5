"""Checks of a translation that need no knowledge of its language: untranslated text, and numbers that differ."""

import decimal
import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import NamedTuple

from transformer.text.languages import HAN_OR_KANA

# A copied run must have this many words. Capitalised words don't count, since names and titles should be copied.
MIN_COPIED_WORDS = 4
CHARACTERS_PER_WORD = 3  # This is a little high for Chinese, because some of its phrases are also valid Japanese.
_UNSPACED = re.compile(f"[{HAN_OR_KANA}]")
_CHUNK = re.compile(rf"[{HAN_OR_KANA}]|[^\s{HAN_OR_KANA}]+")
_PUNCTUATION = ".,;:!?¡¿\"'“”„‘’«»()。、「」《》"

# Numbers are read as words only in English and Chinese.
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
_SMALL += "seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMERALS = {
    **{word: value for value, word in enumerate(_SMALL.split())},
    **{word: 10 * value for value, word in enumerate(_TENS.split(), 2)},
    **{numeral: value for value, numeral in enumerate("零一二三四五六七八九")},
    **{"〇": 0, "两": 2, "兩": 2},
}
_UNITS = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_UNITS |= {"十": 10, "百": 100, "千": 10**3, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
_ENGLISH = "|".join(word for word in _NUMERALS | _UNITS if word.isascii())
_CHINESE = "".join(word for word in _NUMERALS | _UNITS if not word.isascii())
_NUMBER_IN_WORDS = re.compile(rf"\b(?:{_ENGLISH})(?:(?:[ -]| and )(?:{_ENGLISH}))*\b|[{_CHINESE}]+")
_ATOM = re.compile(rf"\b(?:{_ENGLISH})\b|[{_CHINESE}]|\d+(?:\.\d+)?")

_DIGITS = r"\d{1,3}(?:[ '’]\d{3}(?!\d))+(?:[.,]\d+)?|\d+(?:[.,]\d+)*"
# 3万5000 and 1亿2000万 are one number each. 百分点 and 千米 are units of measure.
_CHINESE_UNITS = r"(?: ?[多余]?(?:[十万萬亿億]|百(?!分)|千(?![米克瓦卡]))+\d*)+"
_NUMBER = re.compile(rf"({_DIGITS})({_CHINESE_UNITS})?")
# The words that may follow a number, and the powers of ten that they stand for. "Billion" may be 10^9 or 10^12.
_SCALES = [
    (re.compile(rf"[ -]?(?:{words})"), powers)
    for words, powers in (
        (r"thousand|tausend|mille\b|mila\b|тыс", (3,)),
        (r"mil(?:l?[ij][oó]|lon|lón|h[õã])|mio\b|mln|млн|миллион", (6,)),
        (r"mil+[ij]ard|mil millones|mrd|mld|млрд|миллиард", (9,)),
        (r"billion|bn\b", (9, 12)),
        (r"trillion", (12,)),
        (r"k\b|mil\b", (0, 3)),
        (r"m\b", (0, 6)),
    )
]
_RANGE = re.compile(r" ?(?:[-–—~至到]|to|bis|and|und|or|oder) ?\D?")
_AFTERNOON = re.compile(r"(?::\d\d)? ?p\.?m\b")
_CLOCK = re.compile(r":\d\d| ?(?:uhr|h(?![a-z])|heures|[点點时時])")
_DOTTED_TIME = re.compile(r"(?<![\d.])(\d\d?)\.(\d\d)(?= ?(?:[ap]\.?m\b|uhr))")
# Any language may write these as words: small and round numbers, ordinals, months and hours.
_OFTEN_IN_WORDS = {*range(21), *range(30, 101, 10), 1000}


def is_untranslated(source: str, output: str) -> bool:
    """Whether the output has exactly the source's words, or copies a long run of them."""
    source_words, output_words = _split_words(source), _split_words(output)
    folded = [word.casefold() for word in output_words]
    if source_words and [word.casefold() for word in source_words] == folded:
        return True
    trigrams = set(zip(folded, folded[1:], folded[2:], strict=False))
    # `copied` is the current run's weight, and `counted` is the index of the first source word not yet added to it.
    copied, counted = 0, 0
    for first in range(len(source_words) - 2):
        if tuple(word.casefold() for word in source_words[first : first + 3]) not in trigrams:
            copied, counted = 0, first + 1
            continue
        copied, counted = copied + sum(map(_weight, source_words[counted : first + 3])), first + 3
        if copied >= MIN_COPIED_WORDS * CHARACTERS_PER_WORD:
            return True
    return False


def _weight(word: str) -> int:
    """A lower-case word weighs as much as several Chinese characters. A capitalised word weighs nothing."""
    return 1 if _UNSPACED.match(word) else CHARACTERS_PER_WORD * (word == word.lower())


def _split_words(text: str) -> list[str]:
    """Split the text into words, leaving out numbers, addresses, placeholders and code."""
    text = unicodedata.normalize("NFKC", text)
    chunks = (chunk.strip(_PUNCTUATION).replace("’", "'") for chunk in _CHUNK.findall(text))
    return [chunk for chunk in chunks if chunk.isalpha() or _is_word(chunk)]


def _is_word(chunk: str) -> bool:
    letters = chunk.replace("'", "").replace("-", "")
    return chunk[:1].isalpha() and all(unicodedata.category(character)[0] in "LM" for character in letters)


class _Number(NamedTuple):
    """A number and its possible values. The language is unknown, so "1.500" may be 1.5 or 1500."""

    values: frozenset[Decimal]
    # The values before a scale word such as "million" is applied, if there is one.
    unscaled: frozenset[Decimal] = frozenset()
    groups: tuple[Decimal, ...] = ()  # The separate numbers, if this may be a date or a list.


def numbers_differ(source: str, output: str) -> bool:
    """Whether either text has a number in digits that the other lacks."""
    texts = _normalize(source), _normalize(output)
    if not any(map(_NUMBER.search, texts)):
        return False
    with decimal.localcontext(prec=max(map(len, texts)) + 28, Emax=decimal.MAX_EMAX):
        source_numbers, output_numbers = (list(_find_digit_numbers(text)) for text in texts)
        source_words, output_words = (list(_find_word_numbers(text)) for text in texts)
    # Compound numbers are split on only one side at a time. Otherwise 1.5 would equal 5.1.
    versions = (
        (source_numbers, output_numbers),
        (_split_compounds(source_numbers, output_numbers), output_numbers),
        (source_numbers, _split_compounds(output_numbers, source_numbers)),
    )
    return all(_differ(one, source_words, other, output_words) for one, other in versions)


def _differ(
    source: list[_Number], source_words: list[_Number], output: list[_Number], output_words: list[_Number]
) -> bool:
    lost, added = _unmatched(source, output + output_words), _unmatched(output, source + source_words)
    if not lost and not added:
        return False
    if (lost and added) or not all(number.values & _OFTEN_IN_WORDS for number in lost + added):
        return True
    # The missing number may be a word in a language that we can't read. Assume so, unless that text has another number
    # word without a match. "One" doesn't count, since it is often a pronoun.
    words, others = (output_words, source + source_words) if lost else (source_words, output + output_words)
    return any(1 < min(word.values) < 100 for word in _unmatched(words, others))


def _unmatched(numbers: list[_Number], others: list[_Number]) -> list[_Number]:
    values = {value for other in others for value in other.values}
    unscaled = {value for other in others for value in other.unscaled}
    bare = {value for other in others if not other.unscaled for value in other.values}

    def has_match(number: _Number) -> bool:
        # "2 million" matches a bare 2, which may be followed by a scale word that we don't know.
        by_digits = number.unscaled & bare if number.unscaled else number.values & unscaled
        return bool(number.values & values or by_digits)

    return [number for number in numbers if not has_match(number)]


def _split_compounds(numbers: list[_Number], others: list[_Number]) -> list[_Number]:
    """Replace each unmatched number that may be a date or a list with its separate groups."""
    compound = {number for number in _unmatched(numbers, others) if number.groups}
    groups = [_Number(frozenset([group])) for number in compound for group in number.groups]
    return [number for number in numbers if number not in compound] + groups


def _normalize(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).lower().replace("\u066b", ".").replace("\u066c", ",")
    return _DOTTED_TIME.sub(r"\1:\2", text)


def _find_digit_numbers(text: str) -> Iterator[_Number]:
    matches = list(_NUMBER.finditer(text))
    for match, following in zip(matches, [*matches[1:], None], strict=False):
        digits, end = match[1], match.end()
        if digits == "00" and text[match.start() - 1 : match.start()] == ":":  # 9:00 is 9 o'clock.
            continue
        bare = set(_parse_digits(digits))
        if scaled := _apply_scale(bare, match):
            yield _Number(frozenset(scaled), frozenset() if match[2] else frozenset(bare))
            continue
        values = set(bare)
        # In "2 to 3 million", the scale applies to both.
        if following and _RANGE.fullmatch(text, end, following.start()):
            values |= _apply_scale(bare, following)
        if _AFTERNOON.match(text, end):
            values |= {value + 12 for value in bare}
        if _CLOCK.match(text, end):
            values |= {value - 12 for value in bare if 12 < value <= 24}
        if len(digits) == 4 and text.startswith(("s", "er", "年代"), end):  # "The 1990s" may become "the 90s".
            values |= {value % 100 for value in bare}
        groups = re.findall(r"\d+", digits)
        is_compound = len(groups) > 1 and not any(len(group) == 3 and group[0] == "0" for group in groups[1:])
        # A number with no value, such as 1.2.10, matches only when split, or by the same digits in the same order.
        values = values or {-Decimal("".join(groups))}
        yield _Number(frozenset(values), groups=tuple(map(Decimal, groups)) if is_compound else ())


def _parse_digits(digits: str) -> Iterator[Decimal]:
    """Yield the value with "." as the decimal separator and the value with ",", where each is valid."""
    for point, separator in (".,", ",."):
        whole, _, fraction = digits.partition(point)
        first, *groups = re.split(f"[{separator} '’]", whole)
        # Indian notation groups digits in twos, except for the last three.
        is_grouped = not groups or (len(first) <= 3 and len(groups[-1]) == 3 and {*map(len, groups)} <= {2, 3})
        if is_grouped and (not fraction or fraction.isdecimal()) and fraction != "000":
            yield Decimal(f"{first}{''.join(groups)}.{fraction}")


def _apply_scale(values: set[Decimal], number: re.Match[str]) -> set[Decimal]:
    """Multiply the values by the scale word that follows `number`. The result is empty if there is no such word."""
    if number[2]:
        return {_parse_atoms([f"{value:f}", *_ATOM.findall(number[2])]) for value in values}
    powers = (power for words, powers in _SCALES if words.match(number.string, number.end()) for power in powers)
    return {value * 10**power for power in powers for value in values}


def _find_word_numbers(text: str) -> Iterator[_Number]:
    """Find English and Chinese number words. They only serve to match digits, since many aren't used as numbers."""
    for match in _NUMBER_IN_WORDS.finditer(_NUMBER.sub(" ", text)):
        atoms = _ATOM.findall(match[0])
        values = {_parse_atoms(atoms)}
        # Chinese numerals without units are digits: 二〇一四 is a year, and 三四 means "3 or 4".
        if not match[0].isascii() and all(atom in _NUMERALS for atom in atoms):
            digits = [str(_NUMERALS[atom]) for atom in atoms]
            values = {Decimal("".join(digits)), *map(Decimal, digits if len(digits) == 2 else ())}
        yield _Number(frozenset(values))


def _parse_atoms(atoms: Iterable[str]) -> Decimal:
    """A unit multiplies all the smaller terms before it, as in two hundred and five thousand, or 二十万五千."""
    terms: list[tuple[Decimal, int]] = []  # Each term is a value and its unit.
    for atom in atoms:
        if unit := _UNITS.get(atom):
            count = Decimal(0)
            while terms and terms[-1][1] < unit:
                count += terms.pop()[0]
            terms.append(((count or Decimal(1)) * unit, unit))
        else:
            terms.append((Decimal(_NUMERALS.get(atom, atom)), 1))
    return sum((value for value, _ in terms), Decimal(0))
