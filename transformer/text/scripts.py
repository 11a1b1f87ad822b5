"""What depends on the script that a text is written in."""

import re
from collections.abc import Iterable

_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_KANA = "\u3040-\u30ff"
_WIDE_PUNCTUATION = "\u3000-\u303f\uff00-\uffef"
_HAN_CHARACTER = re.compile(f"[{_HAN}]")
_UNSPACED_END = re.compile(f"[{_HAN}{_KANA}{_WIDE_PUNCTUATION}][”’\"')….?!]*$")


def count_han(text: str) -> int:
    return len(_HAN_CHARACTER.findall(text))


def is_chinese(texts: Iterable[str]) -> bool:
    """Whether Chinese characters outnumber the words in other scripts."""
    text = " ".join(texts)
    return count_han(text) > len(re.findall(rf"[^\W\d_{_HAN}]+", text))


def join_sentences(sentences: Iterable[str]) -> str:
    """Join with spaces, except after Chinese and Japanese."""
    joined = ""
    for sentence in filter(None, map(str.strip, sentences)):
        joined += sentence if not joined or _UNSPACED_END.search(joined[-8:]) else " " + sentence
    return joined
