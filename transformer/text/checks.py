"""Checks of a translation that need no knowledge of its language: untranslated text, and numbers that differ."""

import decimal
import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import NamedTuple

from transformer.text.languages import HAN_OR_KANA

# Names and titles are rightly copied, so a copied stretch counts by its words that have no capital.
COPIED_WORDS = 4
CHARACTERS_IN_A_WORD = 3  # A little more than in Chinese, some of whose phrases are also Japanese.
_UNSPACED = re.compile(f"[{HAN_OR_KANA}]")
_CHUNK = re.compile(rf"[{HAN_OR_KANA}]|[^\s{HAN_OR_KANA}]+")
_MARKS = ".,;:!?¡¿\"'“”„‘’«»()。、「」《》"

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
_SMALL += "seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {
    **{word: value for value, word in enumerate(_SMALL.split())},
    **{word: 10 * value for value, word in enumerate(_TENS.split(), 2)},
    **{numeral: value for value, numeral in enumerate("零一二三四五六七八九")},
    **{"〇": 0, "两": 2, "兩": 2},
}
_UNITS = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_UNITS |= {"十": 10, "百": 100, "千": 10**3, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
_ENGLISH = "|".join(word for word in _WORDS | _UNITS if word.isascii())
_CHINESE = "".join(word for word in _WORDS | _UNITS if not word.isascii())
_SPELT = re.compile(rf"\b(?:{_ENGLISH})(?:(?:[ -]| and )(?:{_ENGLISH}))*\b|[{_CHINESE}]+")
_ATOM = re.compile(rf"\b(?:{_ENGLISH})\b|[{_CHINESE}]|\d+(?:\.\d+)?")

_DIGITS = r"\d{1,3}(?:[ '’]\d{3}(?!\d))+(?:[.,]\d+)?|\d+(?:[.,]\d+)*"
# 3万5000 and 1亿2000万 are one number each. 百分点 and 千米 are units of measure.
_CHINESE_UNITS = r"(?: ?[多余]?(?:[十万萬亿億]|百(?!分)|千(?![米克瓦卡]))+\d*)+"
_NUMBER = re.compile(rf"({_DIGITS})({_CHINESE_UNITS})?")
# The words that may follow a number, and the powers of ten that they stand for. A billion is either.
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
# What any language may write as a word: small and round numbers, ordinals, months and hours.
_OFTEN_SPELT = {*range(21), *range(30, 101, 10), 1000}


# Whether a translation has left its source as it was, without knowing the language of either.


def is_untranslated(source: str, output: str) -> bool:
    """Whether the output has all the source's words and no others, or a long stretch of them."""
    ours, theirs = _words(source), _words(output)
    folded = [word.casefold() for word in theirs]
    if ours and [word.casefold() for word in ours] == folded:
        return True
    triples = set(zip(folded, folded[1:], folded[2:], strict=False))
    copied, counted = 0, 0  # In parts of a word, and the number of the source's words that have been counted.
    for first in range(len(ours) - 2):
        if tuple(word.casefold() for word in ours[first : first + 3]) not in triples:
            copied, counted = 0, first + 1
            continue
        copied, counted = copied + sum(map(_weight, ours[counted : first + 3])), first + 3
        if copied >= COPIED_WORDS * CHARACTERS_IN_A_WORD:
            return True
    return False


def _weight(word: str) -> int:
    return 1 if _UNSPACED.match(word) else CHARACTERS_IN_A_WORD * (word == word.lower())


def _words(text: str) -> list[str]:
    """Numbers, addresses, placeholders and code are no words."""
    chunks = (chunk.strip(_MARKS).replace("’", "'") for chunk in _CHUNK.findall(unicodedata.normalize("NFKC", text)))
    return [chunk for chunk in chunks if chunk.isalpha() or _is_word(chunk)]


def _is_word(chunk: str) -> bool:
    letters = chunk.replace("'", "").replace("-", "")
    return chunk[:1].isalpha() and all(unicodedata.category(character)[0] in "LM" for character in letters)


# Whether a translation has its source's numbers, without knowing the language of either.
# So a number has several readings, such as 1.5 and 1500 for 1.500, and any of them may be the one that is found.


class _Number(NamedTuple):
    readings: frozenset[Decimal]
    unscaled: frozenset[Decimal] = frozenset()  # Without a word such as million, if it has one.
    groups: tuple[Decimal, ...] = ()  # If it may be several numbers, as in a date or a list.


def numbers_differ(source: str, output: str) -> bool:
    """Whether either has a number in digits that the other lacks."""
    texts = _plain(source), _plain(output)
    if not any(map(_NUMBER.search, texts)):
        return False
    with decimal.localcontext(prec=max(map(len, texts)) + 28, Emax=decimal.MAX_EMAX):
        ours, theirs = (list(_in_digits(text)) for text in texts)
        our_words, their_words = (list(_in_words(text)) for text in texts)
    # If both were taken apart, 1.5 would equal 5.1.
    versions = (ours, theirs), (_taken_apart(ours, theirs), theirs), (ours, _taken_apart(theirs, ours))
    return all(_differ(one, our_words, other, their_words) for one, other in versions)


def _differ(ours: list[_Number], our_words: list[_Number], theirs: list[_Number], their_words: list[_Number]) -> bool:
    lost, added = _unmet(ours, theirs + their_words), _unmet(theirs, ours + our_words)
    if not lost and not added:
        return False
    if (lost and added) or not all(number.readings & _OFTEN_SPELT for number in lost + added):
        return True
    # It may be in words that we can't read, unless we read another number there. "One" is often no number.
    words, others = (their_words, ours + our_words) if lost else (our_words, theirs + their_words)
    return any(1 < min(word.readings) < 100 for word in _unmet(words, others))


def _unmet(numbers: list[_Number], others: list[_Number]) -> list[_Number]:
    readings = {reading for other in others for reading in other.readings}
    unscaled = {reading for other in others for reading in other.unscaled}
    bare = {reading for other in others if not other.unscaled for reading in other.readings}

    def is_met(number: _Number) -> bool:
        # "2 million" meets a bare 2, which may be followed by a word that we don't know.
        by_digits = number.unscaled & bare if number.unscaled else number.readings & unscaled
        return bool(number.readings & readings or by_digits)

    return [number for number in numbers if not is_met(number)]


def _taken_apart(numbers: list[_Number], others: list[_Number]) -> list[_Number]:
    compound = {number for number in _unmet(numbers, others) if number.groups}
    groups = [_Number(frozenset([group])) for number in compound for group in number.groups]
    return [number for number in numbers if number not in compound] + groups


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).lower().replace("\u066b", ".").replace("\u066c", ",")
    return _DOTTED_TIME.sub(r"\1:\2", text)


def _in_digits(text: str) -> Iterator[_Number]:
    found = list(_NUMBER.finditer(text))
    for match, following in zip(found, [*found[1:], None], strict=False):
        digits, end = match[1], match.end()
        if digits == "00" and text[match.start() - 1 : match.start()] == ":":  # 9:00 is 9 o'clock.
            continue
        bare = set(_values(digits))
        if scaled := _scaled(bare, match):
            yield _Number(frozenset(scaled), frozenset() if match[2] else frozenset(bare))
            continue
        readings = set(bare)
        if following and _RANGE.fullmatch(text, end, following.start()):  # 2 to 3 million.
            readings |= _scaled(bare, following)
        if _AFTERNOON.match(text, end):
            readings |= {value + 12 for value in bare}
        if _CLOCK.match(text, end):
            readings |= {value - 12 for value in bare if 12 < value <= 24}
        if len(digits) == 4 and text.startswith(("s", "er", "年代"), end):  # The 1990s, or the 90s.
            readings |= {value % 100 for value in bare}
        groups = re.findall(r"\d+", digits)
        is_compound = len(groups) > 1 and not any(len(group) == 3 and group[0] == "0" for group in groups[1:])
        # One with no reading, such as 1.2.10, can only be taken apart, or be met by its digits in the same order.
        readings = readings or {-Decimal("".join(groups))}
        yield _Number(frozenset(readings), groups=tuple(map(Decimal, groups)) if is_compound else ())


def _values(digits: str) -> Iterator[Decimal]:
    """With either mark as the decimal one."""
    for point, comma in (".,", ",."):
        whole, _, fraction = digits.partition(point)
        first, *groups = re.split(f"[{comma} '’]", whole)
        # India groups in twos, but for the last three.
        is_grouped = not groups or (len(first) <= 3 and len(groups[-1]) == 3 and {*map(len, groups)} <= {2, 3})
        if is_grouped and (not fraction or fraction.isdecimal()) and fraction != "000":
            yield Decimal(f"{first}{''.join(groups)}.{fraction}")


def _scaled(values: set[Decimal], number: re.Match[str]) -> set[Decimal]:
    """The values, times whatever follows this number. There are none if nothing does."""
    if number[2]:
        return {_total([f"{value:f}", *_ATOM.findall(number[2])]) for value in values}
    powers = (power for words, powers in _SCALES if words.match(number.string, number.end()) for power in powers)
    return {value * 10**power for power in powers for value in values}


def _in_words(text: str) -> Iterator[_Number]:
    """English and Chinese. These only answer for digits, since many such words are no numbers."""
    for match in _SPELT.finditer(_NUMBER.sub(" ", text)):
        atoms = _ATOM.findall(match[0])
        readings = {_total(atoms)}
        if not match[0].isascii() and all(atom in _WORDS for atom in atoms):  # 二〇一四 is a year, and 三四 a guess.
            digits = [str(_WORDS[atom]) for atom in atoms]
            readings = {Decimal("".join(digits)), *map(Decimal, digits if len(digits) == 2 else ())}
        yield _Number(frozenset(readings))


def _total(atoms: Iterable[str]) -> Decimal:
    """A unit multiplies all the smaller terms before it, as in two hundred and five thousand, or 二十万五千."""
    terms: list[tuple[Decimal, int]] = []  # Each with its unit.
    for atom in atoms:
        if unit := _UNITS.get(atom):
            count = Decimal(0)
            while terms and terms[-1][1] < unit:
                count += terms.pop()[0]
            terms.append(((count or Decimal(1)) * unit, unit))
        else:
            terms.append((Decimal(_WORDS.get(atom, atom)), 1))
    return sum((value for value, _ in terms), Decimal(0))
