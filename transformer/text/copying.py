"""Whether a translation has left its source as it was, without knowing the language of either."""

import re
import unicodedata

from transformer.text.scripts import HAN_OR_KANA

# Names and titles are rightly copied, so a copied stretch counts by its words that have no capital.
COPIED_WORDS = 4
CHARACTERS_IN_A_WORD = 3  # A little more than in Chinese, some of whose phrases are also Japanese.
_UNSPACED = re.compile(f"[{HAN_OR_KANA}]")
_CHUNK = re.compile(rf"[{HAN_OR_KANA}]|[^\s{HAN_OR_KANA}]+")
_MARKS = ".,;:!?¡¿\"'“”„‘’«»()。、「」《》"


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
