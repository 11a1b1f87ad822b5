"""The two ways in which every command reads text: as pairs, or as single lines."""

import itertools
from collections.abc import Iterator, Sequence

from transformer.data.formats import first_rules
from transformer.data.formats.columns import Table
from transformer.data.formats.delimited import read_tsv
from transformer.data.formats.sides import read_sides
from transformer.data.formats.suffixes import reader_for
from transformer.data.lines import InputFile, display_name
from transformer.errors import TransformerError

# Goes up whenever a file that was accepted would give other rows, since a run must go on over the same data.
READING_RULES = 2


def read_pairs(
    paths: Sequence[str], columns: Sequence[str] | None = None, encoding: str | None = None, rules: int = READING_RULES
) -> Table:
    """Two aligned files, or one file of pairs, which is TSV unless its suffix says otherwise."""
    if rules == 1:
        return _read_by_first_rules(paths, columns, encoding)
    if rules != READING_RULES:
        raise TransformerError(f"This version has no reading rules {rules}. Was the run begun by a newer one?")
    files = [InputFile(path, encoding) for path in paths]
    if len(files) == 2:
        return Table(None, aligned(paths, read_sides(files)))
    (file,) = files
    return (reader_for(file) or read_tsv)(file, columns, 2)


def read_column(path: str, column: str | None = None, encoding: str | None = None) -> Table:
    """The lines of a text file, or one column of a table: the first, unless another is chosen."""
    file = InputFile(path, encoding)
    reader = reader_for(file)
    if reader is None and not column:
        return Table(None, ((line,) for line in file.lines()))
    return (reader or read_tsv)(file, [column] if column else None, 1)


def is_table(path: str) -> bool:
    return reader_for(InputFile(path)) is not None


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


def _read_by_first_rules(paths: Sequence[str], columns: Sequence[str] | None, encoding: str | None) -> Table:
    files = [first_rules.FirstRulesFile(path, encoding) for path in paths]
    if len(files) == 2:
        return Table(None, aligned(paths, [file.lines() for file in files]))
    (file,) = files
    return first_rules.read_table(file, columns)
