"""The texts that --exclude names."""

from collections.abc import Iterator, Sequence

import numpy as np

from transformer.data.cleaning.characters import CHUNK_CHARACTERS, Texts
from transformer.data.cleaning.keys import KeySet, keys_of
from transformer.data.formats.delimited import read_tsv, split_csv
from transformer.data.formats.records import select_fields, text_fields
from transformer.data.formats.suffixes import read_records, reader_for, records_of
from transformer.data.lines import InputFile, is_stream
from transformer.data.streams import chunked_by_size
from transformer.errors import TransformerError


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
    elif reader is read_records:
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
