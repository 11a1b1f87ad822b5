"""What depends on the script that a text is written in."""

import re
from collections.abc import Iterable
from typing import Literal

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
