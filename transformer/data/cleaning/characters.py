"""Many texts as one array of characters, so that a rule costs a few array operations and not a loop over texts."""

import functools
import unicodedata
from collections.abc import Sequence

import numpy as np
import regex

# In ISO 15924's codes. Kana count as Han, since Japanese mixes them. Zzzz stands for all the other scripts.
SCRIPTS = (
    *("Latn", "Cyrl", "Grek", "Armn", "Geor", "Hebr", "Arab", "Ethi", "Deva", "Beng", "Guru", "Gujr", "Orya"),
    *("Taml", "Telu", "Knda", "Mlym", "Sinh", "Thai", "Laoo", "Tibt", "Mymr", "Khmr", "Hang", "Hani", "Zzzz"),
)
# A character's kind is one of these, or else the place of its script in SCRIPTS.
DIGIT, MARK, SPACE, END = range(len(SCRIPTS), len(SCRIPTS) + 4)
# About how many of an alphabet's letters one character stands for.
WIDTHS = {"Hani": 3, "Hang": 2, "Ethi": 2}
PLAIN_MARKS = {**dict.fromkeys("‘’‚`´", "'"), **dict.fromkeys("“”„«»", '"'), **dict.fromkeys("‐‑–—", "-"), "。": "."}
CHUNK_CHARACTERS = 2**19  # Of text that is judged at once.

_KIND_WIDTHS = np.array([*(WIDTHS.get(script, 1) for script in SCRIPTS), 1, 1, 0, 0])
_UNSEEN = 255
# By code point. They are filled as characters turn up, since all of Unicode would take seconds.
_kinds = np.full(0x110000, _UNSEEN, np.uint8)
_plain = np.zeros(0x110000, np.uint32)


class Texts:
    """They are compared without regard to case, spacing or typography."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        joined = "\n".join([*texts, ""])
        if joined.count("\n") > len(texts):
            joined = "".join(text.replace("\n", " ") + "\n" for text in texts)
        codes = np.frombuffer(unicodedata.normalize("NFC", joined).casefold().encode("utf-32-le"), np.uint32)
        kinds = _kinds.take(codes)
        for code in np.unique(codes[kinds == _UNSEEN]).tolist():
            _plain[code], _kinds[code] = _described(chr(code))
        self._codes, self._kinds = _plain.take(codes), _kinds.take(codes)

        sizes = np.diff(np.flatnonzero(self._kinds == END), prepend=-1)
        cells = np.repeat(np.arange(len(texts)) * (END + 1), sizes) + self._kinds
        widths = np.bincount(cells, minlength=len(texts) * (END + 1)).reshape(-1, END + 1) * _KIND_WIDTHS
        self.letters = widths[:, :DIGIT]  # (texts, scripts)
        self.lengths = widths.sum(1)
        self.has_letters = self.letters.any(1)

    @functools.cached_property
    def spellings(self) -> list[str]:
        """All but the spaces."""
        return self._only(self._kinds != SPACE)

    @functools.cached_property
    def wordings(self) -> list[str]:
        """Only the letters and digits."""
        return self._only((self._kinds != SPACE) & (self._kinds != MARK))

    def _only(self, chosen: np.ndarray) -> list[str]:
        return self._codes[chosen].tobytes().decode("utf-32-le").split("\n")[:-1]


def script_named(code: str | None) -> str:
    """The one of SCRIPTS that holds a script of ISO 15924."""
    wider = {**dict.fromkeys(("Hans", "Hant", "Jpan", "Hira", "Kana"), "Hani"), "Kore": "Hang"}.get(code or "", code)
    return wider if wider in SCRIPTS else "Zzzz"


def _described(character: str) -> tuple[int, int]:
    """Its plain form, and its kind."""
    plain = PLAIN_MARKS.get(character) or unicodedata.normalize("NFKC", character).casefold()
    plain = plain if len(plain) == 1 else character
    category = unicodedata.category(plain)
    if plain == "\n":
        kind = END
    elif plain.isspace() or category in ("Cc", "Cf"):
        kind = SPACE
    elif category[0] in "LM" and (letter := _letters().match(plain)):
        kind = SCRIPTS.index(letter.lastgroup)
    else:
        kind = DIGIT if category[0] in "NL" or category == "Mn" else MARK
    return ord(plain), kind


@functools.cache
def _letters() -> regex.Pattern:
    patterns = {script: rf"\p{{Script={script}}}" for script in SCRIPTS}
    patterns |= {"Hani": r"[\p{Han}\p{Hiragana}\p{Katakana}ー]", "Zzzz": r"[^\p{Common}\p{Inherited}]"}
    return regex.compile("|".join(f"(?P<{script}>{pattern})" for script, pattern in patterns.items()))
