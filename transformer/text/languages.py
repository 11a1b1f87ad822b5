"""Language codes, scripts and word boundaries."""

import difflib
import functools
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

import regex

from transformer.errors import TransformerError

NEAREST = 3
# The written standard that models mean by the wider code.
WIDER = {"nb": "no"}

_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_KANA = "\u3040-\u30ff\uff66-\uff9f"
# Thai, Lao, Tibetan and Myanmar; Khmer; the Tai scripts; Balinese; Yi; Javanese.
_OTHER_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\ua000-\ua4cf\ua980-\ua9df"
_WIDE_PUNCTUATION = "\u3000-\u303f\uff00-\uffef"
HAN_OR_KANA = _HAN + _KANA
UNSPACED = HAN_OR_KANA + _OTHER_UNSPACED
_HAN_CHARACTER = re.compile(f"[{_HAN}]")
_UNSPACED_END = re.compile(f"[{HAN_OR_KANA}{_WIDE_PUNCTUATION}][”’\"')….?!]*$")
_CHINESE_SCRIPTS = ("Hans", "Hant", "Hani")
_UNSPACED_SCRIPTS = (
    *("Jpan", "Hira", "Kana", "Thai", "Laoo", "Tibt", "Mymr", "Khmr"),
    *("Tale", "Talu", "Lana", "Bali", "Yiii", "Java"),
)
Writing = Literal["spaced", "chinese", "unspaced"]


LETTER = rf"(?:(?![{UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}])"  # Or a digit, in a script with spaces.
_LETTER = regex.compile(LETTER)


# Finds the one of a model's own language codes that a user means.


class Language(NamedTuple):
    """A code's meaning. deu_Latn, de_DE and de have one `language`, and so do arb and ar."""

    language: str
    script: str | None  # As the code names it.
    territory: str | None
    written_in: str | None  # The script that it names or implies.
    group: str | None  # The macrolanguage that it belongs to, such as no for nb and nn.
    as_named: str | None  # The language, before a macrolanguage took its place.


@functools.lru_cache(4096)
def parse_language(code: str) -> Language | None:
    import langcodes  # It is slow to import.
    from langcodes.data_dicts import MACROLANGUAGES

    if not langcodes.tag_is_valid(code):
        return None
    tag = langcodes.get(code).prefer_macrolanguage()
    if not tag.language or not tag.language.isalpha():
        return None
    script = tag.maximize().script
    written_in = "Kore" if script == "Hang" else script  # NLLB's Korean is in the one, and ko implies the other.
    group = MACROLANGUAGES.get(tag.language)
    return Language(tag.language, tag.script, tag.territory, written_in, group, langcodes.get(code).language)


def checked_code(code: str, setting: str) -> Language:
    if not (language := parse_language(code)):
        raise TransformerError(f"{setting} can't be {code!r}. It takes a language's code, such as de, zh or pt-BR.")
    return language


def same_language(one: str | None, other: str | None) -> bool:
    """Whether two codes name one language in one script."""
    first, second = (parse_language(code) if code else None for code in (one, other))
    if not first or not second:
        return one == other
    return (first.language, first.written_in) == (second.language, second.written_in)


@functools.lru_cache(4096)
def model_language_code(code: str, own: tuple[str, ...], setting: str) -> str:
    """`own` are the model's codes. `setting` is named in errors."""
    if code in own:
        return code
    fitting = [each for each in own if _spelling(each) == _spelling(code)] or _fitting(code, own)
    if len(fitting) > 1:
        raise TransformerError(
            f"{setting} {code} fits several of the model's languages: {', '.join(fitting)}. Name one."
        )
    if not fitting:
        nearest = ", ".join(_nearest(code, own))
        raise TransformerError(f"{setting} can't be {code!r}: the model has no such language. Its nearest: {nearest}.")
    return fitting[0]


def _spelling(code: str) -> str:
    return code.casefold().replace("-", "_")


def _related(wanted: Language, own: tuple[str, ...]) -> dict[str, Language]:
    """The codes of that language, in any script. Failing those, the codes of its kinds."""
    known = {code: language for code in own if (language := parse_language(code))}
    same = {code: each for code, each in known.items() if each.language == wanted.language}
    wider = WIDER.get(wanted.language)
    return same or {
        code: each for code, each in known.items() if wanted.language == each.group or wider == each.language
    }


def _fitting(code: str, own: tuple[str, ...]) -> list[str]:
    if not (wanted := parse_language(code)):
        return []
    found = _related(wanted, own)
    if wanted.script or wanted.territory:
        found = {name: each for name, each in found.items() if each.written_in == wanted.written_in}
    # Of pt and pt_BR, each is the better fit for itself, and pt for pt-PT. So it is with scripts.
    for field in ("territory", "script"):
        for value in (getattr(wanted, field), None):
            if closer := {name: each for name, each in found.items() if getattr(each, field) == value}:
                found = closer
                break
    return [name for name, each in found.items() if each.as_named == wanted.as_named] or list(found)


def _nearest(code: str, own: tuple[str, ...]) -> list[str]:
    if (wanted := parse_language(code)) and (related := _related(wanted, own)):
        return list(related)

    def likeness(each: str) -> float:
        plain = parse_language(each)
        forms = (each, each.partition("_")[0], plain.language if plain else each)
        return max(difflib.SequenceMatcher(None, _spelling(code), _spelling(form)).ratio() for form in forms)

    return sorted(own, key=likeness, reverse=True)[:NEAREST]


# What depends on the script that a text is written in.


def count_han(text: str) -> int:
    return len(_HAN_CHARACTER.findall(text))


def writing_in(script: str) -> Writing:
    """By the script's code in ISO 15924."""
    return "chinese" if script in _CHINESE_SCRIPTS else "unspaced" if script in _UNSPACED_SCRIPTS else "spaced"


def writing_of(texts: Iterable[str]) -> Writing:
    """By whether the characters of scripts without spaces outnumber the words in other scripts."""
    text = " ".join(texts)
    han, others = count_han(text), len(re.findall(f"[{_KANA}{_OTHER_UNSPACED}]", text))
    if han + others <= len(re.findall(rf"[^\W\d_{HAN_OR_KANA}{_OTHER_UNSPACED}]+", text)):
        return "spaced"
    return "chinese" if han > 10 * others else "unspaced"


def join_sentences(sentences: Iterable[str]) -> str:
    """Join with spaces, except after Chinese and Japanese."""
    joined = ""
    for sentence in filter(None, map(str.strip, sentences)):
        joined += sentence if not joined or _UNSPACED_END.search(joined[-8:]) else " " + sentence
    return joined


# Where words begin and end. In a script without spaces, that may be anywhere.


def is_letter(character: str) -> bool:
    return _LETTER.match(character) is not None


def run_together(left: str, right: str) -> bool:
    """Whether one word would span the two, if nothing stood between them."""
    return is_letter(left[-1:]) and is_letter(right[:1])


def holds_whole(text: str, phrase: str) -> bool:
    start = text.find(phrase)
    while start >= 0:
        if not run_together(text[:start], phrase) and not run_together(phrase, text[start + len(phrase) :]):
            return True
        start = text.find(phrase, start + 1)
    return False
