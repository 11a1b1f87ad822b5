"""Where words begin and end. In a script without spaces, that may be anywhere."""

import regex

from transformer.text.scripts import UNSPACED

LETTER = rf"(?:(?![{UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}])"  # Or a digit, in a script with spaces.
_LETTER = regex.compile(LETTER)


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
