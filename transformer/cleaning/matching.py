"""Compares texts in bulk, to find duplicates and overlap with test sets."""

import functools
import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
import regex

from transformer.data.layout import held_out_files
from transformer.errors import TransformerError
from transformer.formats.base import select_fields, text_fields
from transformer.formats.delimited import read_tsv, split_csv
from transformer.formats.detect import read_records, reader_for
from transformer.formats.json import read_json
from transformer.formats.lines import InputFile, is_stream
from transformer.formats.parquet import read_parquet
from transformer.iterators import chunked_by_size

# These are ISO 15924 codes. Kana count as Han, since Japanese mixes them. Zzzz stands for all the other scripts.
SCRIPTS = (
    *("Latn", "Cyrl", "Grek", "Armn", "Geor", "Hebr", "Arab", "Ethi", "Deva", "Beng", "Guru", "Gujr", "Orya"),
    *("Taml", "Telu", "Knda", "Mlym", "Sinh", "Thai", "Laoo", "Tibt", "Mymr", "Khmr", "Hang", "Hani", "Zzzz"),
)
# A character's kind is one of these, or else the index of its script in SCRIPTS.
KANA, DIGIT, PUNCTUATION, FULL_STOP, SPACE, END = range(len(SCRIPTS), len(SCRIPTS) + 6)
# One character of these scripts counts as this many alphabetic letters in a text's length.
WIDTHS = {"Hani": 3, "Hang": 2, "Ethi": 2}
KANA_WIDTH = 1.5
ASCII_PUNCTUATION = {
    **dict.fromkeys("‘’‚`´", "'"),
    **dict.fromkeys("“”„«»", '"'),
    **dict.fromkeys("‐‑–—", "-"),
    "。": ".",
}
CHUNK_CHARACTERS = 2**19  # This much text is filtered at once.

_KIND_WIDTHS = np.array([*(WIDTHS.get(script, 1) for script in SCRIPTS), KANA_WIDTH, 1, 1, 1, 0, 0], np.float32)
_UNSEEN = 255
# These tables are indexed by code point. They are filled on demand, since all of Unicode would take seconds.
_kinds = np.full(0x110000, _UNSEEN, np.uint8)
_normalized_codes = np.zeros(0x110000, np.uint32)


class Texts:
    """Many texts as one array of characters, so that a filter costs a few array operations instead of a loop.

    Case and typography are normalised, so that they don't affect comparisons.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        joined = "\n".join([*texts, ""])
        if joined.count("\n") > len(texts):
            joined = "".join(text.replace("\n", " ") + "\n" for text in texts)
        codes = np.frombuffer(unicodedata.normalize("NFC", joined).casefold().encode("utf-32-le"), np.uint32)
        kinds = _kinds.take(codes)
        for code in np.unique(codes[kinds == _UNSEEN]).tolist():
            _normalized_codes[code], _kinds[code] = _classify_character(chr(code))
        self._codes, self._kinds = _normalized_codes.take(codes), _kinds.take(codes)

        ends = np.flatnonzero(self._kinds == END)
        sizes = np.diff(ends, prepend=-1)
        self._starts = ends + 1 - sizes
        cells = np.repeat(np.arange(len(texts)) * (END + 1), sizes) + self._kinds
        counts = np.bincount(cells, minlength=len(texts) * (END + 1)).reshape(-1, END + 1).astype(np.float32)
        self.lengths = np.einsum("tk,k->t", counts, _KIND_WIDTHS)
        counts[:, SCRIPTS.index("Hani")] += counts[:, KANA]
        self.letters = counts[:, :KANA] * _KIND_WIDTHS[:KANA]  # (texts, scripts)
        self.has_letters = self.letters.any(1)

    @functools.cached_property
    def without_spaces(self) -> list[str]:
        """Each text without its white space."""
        return self._select(self._kinds != SPACE)

    @functools.cached_property
    def alphanumeric(self) -> list[str]:
        """Each text with only its letters and digits."""
        return self._select((self._kinds <= DIGIT) | (self._kinds == END))

    @functools.cached_property
    def sentence_ends(self) -> np.ndarray:
        """The number of sentence ends in each text. A stop inside a word, a number or an ellipsis is not one."""
        stops = np.flatnonzero(self._kinds == FULL_STOP)
        stops = stops[~np.isin(self._kinds[stops + 1], (SCRIPTS.index("Latn"), DIGIT, FULL_STOP))]
        return np.diff(stops.searchsorted(self._starts), append=len(stops))

    @functools.cached_property
    def lengths_without_asides(self) -> np.ndarray:
        """Each text's length without what stands in parentheses. An unclosed parenthesis hides nothing."""
        lengths = self.lengths.copy()
        marks, owners, opens = self._parentheses
        closed = np.flatnonzero(opens[:-1] & ~opens[1:] & (owners[:-1] == owners[1:]))
        if len(closed):
            bounds = np.stack([marks[closed], marks[closed + 1] + 1], 1).ravel()
            np.subtract.at(lengths, owners[closed], np.add.reduceat(_KIND_WIDTHS.take(self._kinds), bounds)[::2])
        return lengths

    @property
    def open_parentheses(self) -> np.ndarray:
        """The number of parentheses in each text that are never closed."""
        _, owners, opens = self._parentheses
        return np.bincount(owners, np.where(opens, 1, -1), len(self.texts)).clip(0)

    @functools.cached_property
    def _parentheses(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each parenthesis: its position, the index of its text, and whether it opens."""
        marks = np.flatnonzero((self._codes == ord("(")) | (self._codes == ord(")")))
        return marks, self._starts.searchsorted(marks, "right") - 1, self._codes[marks] == ord("(")

    def sum_weights(self, weights: np.ndarray) -> np.ndarray:
        """For each text, sum its characters' weights. They are indexed by code point, and the last is the default."""
        return np.add.reduceat(weights.take(self._codes, mode="clip"), self._starts, dtype=np.int32)

    def _select(self, mask: np.ndarray) -> list[str]:
        return self._codes[mask].tobytes().decode("utf-32-le").split("\n")[:-1]


def covering_script(code: str | None) -> str:
    """Map any ISO 15924 code to the entry of SCRIPTS that covers it."""
    broader = {**dict.fromkeys(("Hans", "Hant", "Jpan", "Hira", "Kana"), "Hani"), "Kore": "Hang"}.get(code or "", code)
    return broader if broader in SCRIPTS else "Zzzz"


def _classify_character(character: str) -> tuple[int, int]:
    """Return a character's normalised code point, and its kind."""
    normalized = ASCII_PUNCTUATION.get(character) or unicodedata.normalize("NFKC", character).casefold()
    normalized = normalized if len(normalized) == 1 else character
    category = unicodedata.category(normalized)
    if normalized == "\n":
        kind = END
    elif normalized.isspace() or category in ("Cc", "Cf"):
        kind = SPACE
    elif category[0] in "LM" and (letter := _script_pattern().match(normalized)):
        kind = KANA if letter.lastgroup == "Kana" else SCRIPTS.index(letter.lastgroup)
    elif regex.match(r"\p{Sentence_Terminal}", normalized):
        kind = FULL_STOP
    else:
        kind = DIGIT if category[0] in "NL" or category == "Mn" else PUNCTUATION
    return ord(normalized), kind


@functools.cache
def _script_pattern() -> regex.Pattern:
    patterns = {script: rf"\p{{Script={script}}}" for script in SCRIPTS[:-1]}
    patterns |= {"Kana": r"[\p{Hiragana}\p{Katakana}ー]", "Zzzz": r"[^\p{Common}\p{Inherited}]"}
    return regex.compile("|".join(f"(?P<{script}>{pattern})" for script, pattern in patterns.items()))


def hash_keys(items: Iterable[Hashable]) -> np.ndarray:
    """Return 64-bit hashes, valid only in this process. Five million items collide about once in a million runs."""
    return np.fromiter(map(hash, items), np.int64)


class KeySet:
    """A set of hashes that takes 8 bytes for each.

    It is a list of sorted arrays, each at least twice as long as the next, so that adding and searching both stay
    cheap.
    """

    def __init__(self) -> None:
        self._runs: list[np.ndarray] = []

    def __bool__(self) -> bool:
        return bool(self._runs)

    def contains(self, keys: np.ndarray) -> np.ndarray:
        found = np.zeros(len(keys), bool)
        for run in self._runs:
            found |= run.take(run.searchsorted(keys), mode="clip") == keys
        return found

    def add(self, keys: np.ndarray) -> np.ndarray:
        """Add the keys, and return a mask of those that were new. Of equal keys, only the first is new."""
        distinct, firsts = np.unique(keys, return_index=True)
        unseen = ~self.contains(distinct)
        run = distinct[unseen]
        while self._runs and len(self._runs[-1]) < 2 * len(run):
            run = np.concatenate([self._runs.pop(), run])
            run.sort(kind="stable")
        if len(run):
            self._runs.append(run)
        is_new = np.zeros(len(keys), bool)
        is_new[firsts[unseen]] = True
        return is_new


class ExcludedTexts:
    """The texts that --exclude names. They match either side of a pair, ignoring case, spacing and punctuation."""

    def __init__(
        self, paths: Sequence[str] = (), columns: Sequence[str | int] | None = None, encoding: str | None = None
    ) -> None:
        """`columns` and `encoding` are the corpus's. They are used only for a file that can't be read without them."""
        self._keys = KeySet()
        for path in held_out_files(paths):
            self._read(path, list(map(str, columns)) if columns else None, encoding)

    def __bool__(self) -> bool:
        return bool(self._keys)

    def contains(self, texts: Texts) -> np.ndarray:
        return self._keys.contains(_exclusion_keys(texts)) if self else np.zeros(len(texts.texts), bool)

    def _read(self, path: str, columns: Sequence[str] | None, encoding: str | None) -> None:
        file = InputFile(path, encoding if encoding and not _is_utf8(path) else None)
        has_text = False
        for chunk in chunked_by_size(filter(str.strip, _read_texts(file, columns)), len, CHUNK_CHARACTERS):
            self._keys.add(_exclusion_keys(Texts(chunk)))
            has_text = True
        if not has_text:
            raise TransformerError(f"{file.name}: has no text for --exclude.")


def _exclusion_keys(texts: Texts) -> np.ndarray:
    """Hash each text's letters and digits or, if it has none, its punctuation."""
    keys = texts.alphanumeric
    if not all(keys):
        keys = [key or fallback for key, fallback in zip(keys, texts.without_spaces, strict=True)]
    return hash_keys(keys)


def _is_utf8(path: str) -> bool:
    if is_stream(path):
        return False
    try:
        # UTF-16 would have NUL bytes.
        return not any("\0" in chunk for chunk in InputFile(path).read_chunks(CHUNK_CHARACTERS))
    except TransformerError:
        return False


def _read_texts(file: InputFile, columns: Sequence[str] | None) -> Iterator[str]:
    """Yield every text in the file, from all columns, so that the user needn't say which ones hold the pairs."""
    reader = reader_for(file)
    if reader in (None, read_tsv):
        for line in file.lines():
            yield from (line, *line.split("\t")) if "\t" in line else (line,)
    elif file.suffix == ".csv":
        separator, rows = split_csv(file, columns)
        for _, cells in rows:
            yield from (separator.join(cells), *cells)  # A file of one column may leave its commas unquoted.
    elif reader in (read_json, read_parquet):
        for where, record in read_records(file):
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
