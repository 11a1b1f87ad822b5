"""Language codes, scripts and word boundaries."""

import difflib
import functools
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

import regex

from transformer.errors import TransformerError

MAX_SUGGESTIONS = 3  # An error suggests this many of the model's codes.
# Models use the broader code for these written standards: no (Norwegian) for nb (Bokmål).
BROADER_CODES = {"nb": "no"}
OPUS_CODES = {"pob": "pt-BR", "zhs": "zh-Hans", "zht": "zh-Hant"}  # Marian's tags have these, which aren't ISO's.

# These are ranges for regular expressions. "Unspaced" scripts put no spaces between words.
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
WritingSystem = Literal["spaced", "chinese", "unspaced"]

LETTER = rf"(?:(?![{UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}])"  # This matches a letter or a digit of a spaced script.
_LETTER = regex.compile(LETTER)


class Language(NamedTuple):
    """A parsed language code. deu_Latn, de_DE and de have the same `language`, and so do arb and ar."""

    language: str
    script: str | None  # This is None unless the code names a script.
    territory: str | None
    effective_script: str | None  # The script that the code names or implies.
    macrolanguage: str | None  # For example, no for nb and nn.
    exact_language: str | None  # The language before it was replaced by its macrolanguage.


@functools.lru_cache(4096)
def parse_language(code: str) -> Language | None:
    import langcodes  # It is slow to import.
    from langcodes.data_dicts import MACROLANGUAGES

    code = OPUS_CODES.get(code, code)
    if not langcodes.tag_is_valid(code):
        return None
    tag = langcodes.get(code).prefer_macrolanguage()
    if not tag.language or not tag.language.isalpha():
        return None
    script = tag.maximize().script
    effective_script = "Kore" if script == "Hang" else script  # NLLB names Hang for Korean, while ko implies Kore.
    macrolanguage = MACROLANGUAGES.get(tag.language)
    return Language(
        tag.language, tag.script, tag.territory, effective_script, macrolanguage, langcodes.get(code).language
    )


def validate_language(code: str, setting: str) -> Language:
    """Parse a code that the user gave for `setting`, or raise an error."""
    if not (language := parse_language(code)):
        raise TransformerError(f"{setting} can't be {code!r}. It takes a language's code, such as de, zh or pt-BR.")
    return language


def same_language(one: str | None, other: str | None) -> bool:
    """Whether two codes name one language in one script."""
    first, second = (parse_language(code) if code else None for code in (one, other))
    if not first or not second:
        return one == other
    return (first.language, first.effective_script) == (second.language, second.effective_script)


@functools.lru_cache(4096)
def model_language_code(code: str, model_codes: tuple[str, ...], setting: str) -> str:
    """Find which of the model's codes the user's `code` means. Errors name `setting`."""
    if exact := next((each for each in (code, code.replace("-", "_")) if each in model_codes), None):
        return exact
    matches = [each for each in model_codes if _normalize_code(each) == _normalize_code(code)] or _matching_codes(
        code, model_codes
    )
    if len(matches) > 1:
        raise TransformerError(
            f"{setting} {code} fits several of the model's languages: {', '.join(matches)}. Name one."
        )
    if not matches:
        nearest = ", ".join(_suggest_codes(code, model_codes))
        raise TransformerError(f"{setting} can't be {code!r}: the model has no such language. Its nearest: {nearest}.")
    return matches[0]


def _normalize_code(code: str) -> str:
    return code.casefold().replace("-", "_")


def _related_codes(wanted: Language, model_codes: tuple[str, ...]) -> dict[str, Language]:
    """Return the model's codes for the language in any script or, if there are none, for its varieties."""
    parsed = {code: language for code in model_codes if (language := parse_language(code))}
    same = {code: each for code, each in parsed.items() if each.language == wanted.language}
    broader = BROADER_CODES.get(wanted.language)
    return same or {
        code: each for code, each in parsed.items() if wanted.language == each.macrolanguage or broader == each.language
    }


def _matching_codes(code: str, model_codes: tuple[str, ...]) -> list[str]:
    if not (wanted := parse_language(code)):
        return []
    matches = _related_codes(wanted, model_codes)
    if wanted.script or wanted.territory:
        matches = {name: each for name, each in matches.items() if each.effective_script == wanted.effective_script}
    # Prefer the same territory, then no territory: pt-BR picks pt_BR, and pt-PT picks pt. Scripts work the same way,
    # and a territory implies one: zh-CN picks cmn_Hans, since the bare cmn mixes both scripts.
    script = wanted.effective_script if wanted.territory else wanted.script
    for field, preferred in (("territory", wanted.territory), ("script", script)):
        for value in (preferred, None):
            if closer := {name: each for name, each in matches.items() if getattr(each, field) == value}:
                matches = closer
                break
    return [name for name, each in matches.items() if each.exact_language == wanted.exact_language] or list(matches)


def _suggest_codes(code: str, model_codes: tuple[str, ...]) -> list[str]:
    if (wanted := parse_language(code)) and (related := _related_codes(wanted, model_codes)):
        return list(related)

    def similarity(each: str) -> float:
        parsed = parse_language(each)
        variants = (each, each.partition("_")[0], parsed.language if parsed else each)
        return max(
            difflib.SequenceMatcher(None, _normalize_code(code), _normalize_code(variant)).ratio()
            for variant in variants
        )

    return sorted(model_codes, key=similarity, reverse=True)[:MAX_SUGGESTIONS]


def count_han(text: str) -> int:
    return len(_HAN_CHARACTER.findall(text))


def script_writing_system(script: str) -> WritingSystem:
    """Classify a script, given its ISO 15924 code."""
    return "chinese" if script in _CHINESE_SCRIPTS else "unspaced" if script in _UNSPACED_SCRIPTS else "spaced"


def detect_writing_system(texts: Iterable[str]) -> WritingSystem:
    """Classify texts by whether the characters of unspaced scripts outnumber the words of other scripts."""
    text = " ".join(texts)
    han, others = count_han(text), len(re.findall(f"[{_KANA}{_OTHER_UNSPACED}]", text))
    if han + others <= len(re.findall(rf"[^\W\d_{HAN_OR_KANA}{_OTHER_UNSPACED}]+", text)):
        return "spaced"
    return "chinese" if han > 10 * others else "unspaced"


def join_sentences(sentences: Iterable[str]) -> str:
    """Join with spaces, except after Chinese and Japanese."""
    joined = ""
    for sentence in filter(None, map(str.strip, sentences)):
        joined += sentence if not joined or ends_unspaced(joined) else " " + sentence
    return joined


def ends_unspaced(text: str) -> bool:
    """Whether the text ends in Chinese or Japanese, so that no space should follow it."""
    return _UNSPACED_END.search(text[-8:]) is not None


def is_letter(character: str) -> bool:
    """Whether this is a letter or a digit of a spaced script. In unspaced scripts, a word may end anywhere."""
    return _LETTER.match(character) is not None


def joins_words(left: str, right: str) -> bool:
    """Whether `left + right` would join two words into one."""
    return is_letter(left[-1:]) and is_letter(right[:1])


def contains_phrase(text: str, phrase: str) -> bool:
    """Whether the phrase occurs in the text as whole words."""
    start = text.find(phrase)
    while start >= 0:
        if not joins_words(text[:start], phrase) and not joins_words(phrase, text[start + len(phrase) :]):
            return True
        start = text.find(phrase, start + 1)
    return False
