"""The two ways in which every command reads text: as pairs, or as single lines."""

import itertools
from collections.abc import Iterator, Sequence

from transformer.data.formats.columns import Table
from transformer.data.formats.delimited import read_csv, read_tsv
from transformer.data.formats.json_lines import read_json_lines
from transformer.data.formats.parquet import read_parquet
from transformer.data.formats.tmx import read_tmx
from transformer.data.lines import display_name, format_suffix, read_lines
from transformer.errors import TransformerError

READERS = {
    ".tsv": read_tsv,
    ".csv": read_csv,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json_lines,
    ".parquet": read_parquet,
    ".tmx": read_tmx,
}
SPREADSHEETS = (".xlsx", ".xls", ".ods")


def read_pairs(paths: Sequence[str], columns: Sequence[str] | None = None, encoding: str | None = None) -> Table:
    """Two aligned files, or one file of pairs, which is TSV unless its suffix says otherwise."""
    if len(paths) == 2:
        return Table(None, aligned(paths, [read_lines(path, encoding) for path in paths]))
    (path,) = paths
    return READERS.get(_suffix(path), read_tsv)(path, columns, 2, encoding)


def read_texts(path: str, column: str | None = None, encoding: str | None = None) -> Iterator[str]:
    """The lines of a text file, or one column of a table: the first, unless another is chosen."""
    reader = READERS.get(_suffix(path), read_tsv if column else None)
    if reader is None:
        return read_lines(path, encoding)
    return (text for (text,) in reader(path, [column] if column else None, 1, encoding).rows)


def is_table(path: str) -> bool:
    return _suffix(path) in READERS


def aligned(paths: Sequence[str], files: Sequence[Iterator[str]]) -> Iterator[tuple[str, ...]]:
    """Line n of every file together. Their lengths must agree, but for blank lines at the end."""
    counts = [0] * len(files)
    uneven = False
    for lines in itertools.zip_longest(*files):
        counts = [count + (line is not None) for count, line in zip(counts, lines, strict=True)]
        if None not in lines:
            yield lines
        elif any(line and line.strip() for line in lines):
            uneven = True
    if uneven:
        found = ", ".join(f"{display_name(path)} has {n:,} lines" for path, n in zip(paths, counts, strict=True))
        raise TransformerError(f"The files aren't aligned: {found}.")


def _suffix(path: str) -> str:
    suffix = format_suffix(path)
    if suffix in SPREADSHEETS:
        raise TransformerError(f"{path}: spreadsheets can't be read. Save it as CSV or TSV.")
    return suffix
