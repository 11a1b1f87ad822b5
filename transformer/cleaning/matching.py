"""Matches texts in bulk, to find duplicates and overlap with test sets."""

import functools
import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
import regex

from transformer.errors import TransformerError
from transformer.formats.base import select_fields, text_fields
from transformer.formats.delimited import read_tsv, split_csv
from transformer.formats.detect import reader_for, records_of
from transformer.formats.json import read_json
from transformer.formats.lines import InputFile, is_stream
from transformer.formats.parquet import read_parquet
from transformer.streams import chunked_by_size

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


# Many texts as one array of characters, so that a rule costs a few array operations and not a loop over texts.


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


# Remembers millions of texts in 8 bytes each.


def keys_of(items: Iterable[Hashable]) -> np.ndarray:
    """They hold only within this process. Among five million, two are the same by chance once in a million times."""
    return np.fromiter(map(hash, items), np.int64)


class KeySet:
    """Sorted arrays, each at least twice as long as the next, so that adding and finding both stay cheap."""

    def __init__(self) -> None:
        self._runs: list[np.ndarray] = []

    def __bool__(self) -> bool:
        return bool(self._runs)

    def has(self, keys: np.ndarray) -> np.ndarray:
        found = np.zeros(len(keys), bool)
        for run in self._runs:
            found |= run.take(run.searchsorted(keys), mode="clip") == keys
        return found

    def add(self, keys: np.ndarray) -> np.ndarray:
        """Gives which of them were new. Of several that are the same, only the first is."""
        distinct, firsts = np.unique(keys, return_index=True)
        unseen = ~self.has(distinct)
        run = distinct[unseen]
        while self._runs and len(self._runs[-1]) < 2 * len(run):
            run = np.concatenate([self._runs.pop(), run])
            run.sort(kind="stable")
        if len(run):
            self._runs.append(run)
        is_new = np.zeros(len(keys), bool)
        is_new[firsts[unseen]] = True
        return is_new


# The texts that --exclude names.


class Excluded:
    """A text is found on either side, in any case, spacing and punctuation."""

    def __init__(
        self, paths: Sequence[str] = (), columns: Sequence[str | int] | None = None, encoding: str | None = None
    ) -> None:
        """`columns` and `encoding` are the corpus's. They are used only for a file that can't be read without them."""
        self._keys = KeySet()
        for path in paths:
            self._read(path, list(map(str, columns)) if columns else None, encoding)

    def __bool__(self) -> bool:
        return bool(self._keys)

    def has(self, texts: Texts) -> np.ndarray:
        return self._keys.has(_keys(texts)) if self else np.zeros(len(texts.texts), bool)

    def _read(self, path: str, columns: Sequence[str] | None, encoding: str | None) -> None:
        file = InputFile(path, encoding if encoding and not _is_utf8(path) else None)
        has_text = False
        for chunk in chunked_by_size(filter(str.strip, _texts(file, columns)), len, CHUNK_CHARACTERS):
            self._keys.add(_keys(Texts(chunk)))
            has_text = True
        if not has_text:
            raise TransformerError(f"{file.name}: has no text for --exclude.")


def _keys(texts: Texts) -> np.ndarray:
    wordings = texts.wordings
    if not all(wordings):
        wordings = [wording or spelling for wording, spelling in zip(wordings, texts.spellings, strict=True)]
    return keys_of(wordings)


def _is_utf8(path: str) -> bool:
    if is_stream(path):
        return False
    try:
        return not any("\0" in piece for piece in InputFile(path).pieces(CHUNK_CHARACTERS))  # As UTF-16 would have.
    except TransformerError:
        return False


def _texts(file: InputFile, columns: Sequence[str] | None) -> Iterator[str]:
    """Every cell of a table, so that nobody need say which columns hold the pairs."""
    reader = reader_for(file)
    if reader in (None, read_tsv):
        for line in file.lines():
            yield from (line, *line.split("\t")) if "\t" in line else (line,)
    elif file.suffix == ".csv":
        separator, rows = split_csv(file, columns)
        for _, cells in rows:
            yield from (separator.join(cells), *cells)  # A file of one column may leave its commas unquoted.
    elif reader in (read_json, read_parquet):
        for where, record in records_of(file):
            if names := text_fields(record):
                yield from next(select_fields(iter([(where, record)]), file.name, names, len(names)).rows)
    elif reader is not None:
        try:
            rows_of_pairs = list(reader(file, None, 2).rows)
        except TransformerError:
            if not columns:
                raise
            rows_of_pairs = list(reader(file, columns, 2).rows)
        yield from (text for pair in rows_of_pairs for text in pair)
