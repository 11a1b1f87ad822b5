"""Reads the two sides of a corpus from a file each, and refuses a file that holds both."""

import itertools
from collections.abc import Iterator, Sequence

from transformer.data.formats.delimited import FIRST_ROWS, SEPARATORS, csv_rows
from transformer.data.formats.records import select_fields, text_fields
from transformer.data.formats.suffixes import JSON, PO, reader_for, records_of
from transformer.data.lines import InputFile
from transformer.errors import TransformerError

# Without a table's suffix, this share of a file's lines must look like pairs: sentences may hold a tab.
PLAINLY_MOST = 0.8


def read_sides(files: Sequence[InputFile]) -> list[Iterator[str]]:
    sides = [_texts(file) for file in files]
    heads = [list(itertools.islice(side, FIRST_ROWS)) for side in sides]
    for file, head in zip(files, heads, strict=True):
        if (file.suffix == ".tsv" and _is_tsv_table(head)) or (
            file.suffix == ".csv" and _is_csv_table(head, file.name)
        ):
            raise _not_a_side(file)
    if all(map(_is_plainly_pairs, heads)):
        raise _not_a_side(files[0])
    return [itertools.chain(head, rest) for head, rest in zip(heads, sides, strict=True)]


def _texts(file: InputFile) -> Iterator[str]:
    if _is_lines(file):
        return file.lines()
    if file.suffix not in (*JSON, ".parquet"):
        raise _not_a_side(file)
    records, ahead = itertools.tee(records_of(file))
    first = next((record for _, record in itertools.islice(ahead, FIRST_ROWS) if record), {})
    if len(text_fields(first)) > 1:
        raise _not_a_side(file)
    return (text for (text,) in select_fields(records, file.name, None, 1).rows)


def _is_lines(file: InputFile) -> bool:
    """Plain text may have a format's suffix by chance, as when .po stands for a language."""
    if file.suffix in JSON:
        return not file.opening().startswith(("{", "["))
    if file.suffix in PO:
        return not file.opening().startswith(("#", "msgid", "msgctxt"))
    return file.suffix in (".tsv", ".csv") or reader_for(file) is None


def _not_a_side(file: InputFile) -> TransformerError:
    return TransformerError(
        f"{file.name}: is a table, but two files are read as the sources and their targets, line by line. "
        "Give one file of pairs at a time, or join them. To train on several, give each a [[corpus]] in --config."
    )


def _is_tsv_table(lines: Sequence[str]) -> bool:
    return _share([_filled(line.split("\t")) > 1 for line in lines if line.strip()]) > 0.5


def _is_csv_table(lines: Sequence[str], path: str) -> bool:
    """A sentence's comma has a space after it. With spaces, only commas that divide every line alike make a table."""
    for separator in SEPARATORS:
        widths = _widths(lines, separator, path)
        unspaced = _widths([line.replace(separator + " ", " ") for line in lines], separator, path)
        if _share([width > 1 for width in unspaced]) > 0.5 or (len(set(widths)) == 1 and widths[0] > 1):
            return True
    return False


def _is_plainly_pairs(lines: Sequence[str]) -> bool:
    """Whether tabs divide words from words, and not just an indent or a number from its sentence."""
    rows = [line.split("\t") for line in lines if line.strip()]
    worded = [sum(any(map(str.isalpha, cell)) for cell in cells) > 1 for cells in rows]
    return len(rows) > 1 and _share(worded) >= PLAINLY_MOST


def _widths(lines: Sequence[str], separator: str, path: str) -> list[int]:
    return [width for _, cells in csv_rows(lines, separator, path, strict=False) if (width := _filled(cells))]


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _share(answers: Sequence[bool]) -> float:
    return sum(answers) / len(answers) if answers else 0.0
