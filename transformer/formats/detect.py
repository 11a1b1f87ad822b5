"""Detects a file's format from its suffix, and reads a command's input as pairs, as sources or to write it back."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Generic, Protocol, TypeVar

import msgspec

from transformer.errors import TransformerError
from transformer.formats.base import Format, Reader, Record, Table, select_fields, text_fields
from transformer.formats.columns import HEAD_ROWS, NO_OPTIONS, ReadOptions
from transformer.formats.delimited import Csv, Tsv, csv_rows, read_tsv
from transformer.formats.grid import SEPARATORS
from transformer.formats.json import JsonArray, JsonLines, JsonStrings, json_format, json_records
from transformer.formats.lines import InputFile, canonical_encoding, check_text, describe_files, display_name, is_stream
from transformer.formats.markdown import Markdown
from transformer.formats.parquet import Parquet, parquet_records
from transformer.formats.po import Po
from transformer.formats.prompts import Template
from transformer.formats.subtitles import Srt, WebVtt
from transformer.formats.translation_memory import Tmx, Xliff
from transformer.formats.writers import TABLE_FORMATS, Converted, check_writable, output_suffix
from transformer.formats.xlsx import Xlsx
from transformer.iterators import chunked

FORMATS = {
    suffix: kind
    for kind in (Csv, Tsv, JsonStrings, JsonArray, JsonLines, Parquet, Xlsx, Po, Markdown, Srt, WebVtt, Tmx, Xliff)
    for suffix in kind.suffixes
}
JSON_SUFFIXES = (*JsonLines.suffixes, *JsonArray.suffixes)
# These would be ruined if they were read as lines. Each has its name, and the format to save it in.
UNSUPPORTED = {
    **dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers"), ("This kind of spreadsheet", "XLSX or CSV")),
    **dict.fromkeys((".arrow", ".feather"), ("Arrow", "Parquet or JSON Lines")),
    **dict.fromkeys(
        (".pkl", ".pickle", ".sqlite", ".avro", ".orc"), ("This kind of data file", "Parquet or JSON Lines")
    ),
    **dict.fromkeys((".ass", ".ssa"), ("ASS or SSA", "SRT or WebVTT")),
    **dict.fromkeys((".sbv", ".ttml", ".lrc"), ("This kind of subtitle file", "SRT or WebVTT")),
    **dict.fromkeys(
        (".docx", ".odt", ".rtf", ".pdf", ".pptx", ".epub", ".ipynb"), ("This kind of document", "Markdown or text")
    ),
    **dict.fromkeys((".yaml", ".yml", ".properties", ".strings", ".mo"), ("This kind of catalogue", "JSON or PO")),
}

# A sentence may hold a tab, so a file without a table's suffix is a table only if this share of its lines are pairs.
MIN_PAIR_SHARE = 0.8
BLOCK_ROWS = 256  # InputRows keeps one checksum for this many rows.

Row = TypeVar("Row", covariant=True)


def reader_for(file: InputFile) -> Reader | None:
    """Return the reader for the file's suffix, or None if the file is plain lines."""
    if file.suffix in UNSUPPORTED:
        kind, instead = UNSUPPORTED[file.suffix]
        raise TransformerError(f"{file.name}: {kind} ({file.suffix}) can't be read. Save it as {instead}.")
    return FORMATS[file.suffix].read if file.suffix in FORMATS else None


def is_table(path: str) -> bool:
    return reader_for(InputFile(path)) is not None


def read_records(file: InputFile) -> Iterator[Record]:
    return parquet_records(file) if file.suffix in Parquet.suffixes else json_records(file)


def read_options(
    source_template: str | None = None, task: str | None = None, stored_template: str | None = None
) -> ReadOptions:
    """`stored_template` is the one that the model was trained with."""
    template = stored_template if source_template is None else source_template
    return ReadOptions(None if template is None else Template.parse(template), source_template is None, task)


def read_column(
    path: str, column: str | None = None, encoding: str | None = None, source_template: str | None = None
) -> Table:
    """Read the lines of a text file, or one column of a table. The default column is the table's source."""
    return read_sources(InputFile(path, encoding), [column] if column else None, 1, read_options(source_template))


def read_sources(
    file: InputFile, columns: Sequence[str] | None, count: int = 1, options: ReadOptions = NO_OPTIONS
) -> Table:
    """Read the texts to decode. A file without a table's suffix is TSV only if several of its fields are named."""
    if reader := _table_reader(file, columns, options):
        return reader(file, columns, count, options)
    if not (template := options.template) or len(template.fields) > 1:
        return Table(None, ((line,) for line in file.lines()))
    sources = (line.strip() and template.fill({template.fields[0]: line}) for line in file.lines())
    return Table(None, ((check_text(text, f"{file.name}, line {number}"),) for number, text in enumerate(sources, 1)))


def _table_reader(file: InputFile, columns: Sequence[str] | None, options: ReadOptions) -> Reader | None:
    names_fields = columns or (options.explicit_template and len(options.explicit_template.fields) > 1)
    return reader_for(file) or (read_tsv if names_fields else None)


def read_pairs(
    paths: Sequence[str],
    columns: Sequence[str] | None = None,
    encoding: str | None = None,
    source_template: str | None = None,
    task: str | None = None,
    *,
    stored_template: str | None = None,
    languages: tuple[str | None, str | None] = (None, None),
    whole_records: bool = False,
) -> Table:
    """Read two aligned files, or one file of pairs, which is TSV unless its suffix says otherwise.

    With a template, the last of `columns` is the target. A summariser's source is the longer side, unless names say.
    """
    files = [InputFile(path, encoding) for path in paths]
    options = read_options(source_template, task, stored_template)
    options = replace(options, languages=languages, whole_records=whole_records)
    if len(files) == 2:
        options.refuse_template(files[0].name, "a pair of aligned files")
        return Table(None, zip_aligned(paths, _read_sides(files)))
    (file,) = files
    if columns and len(columns) != 2:
        if len(columns) > 2 or not options.template:
            raise TransformerError("--columns takes two columns: the source's and the target's.")
        options = replace(options, template_is_stored=False)
    return (reader_for(file) or read_tsv)(file, columns, 2, options)


def zip_aligned(paths: Sequence[str], files: Sequence[Iterator[str]]) -> Iterator[tuple[str, ...]]:
    """Zip the lines of several files. Their lengths must agree, except for blank lines at the end."""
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


def input_format(file: InputFile, columns: Sequence[str] | None, options: ReadOptions) -> type[Format] | None:
    """Return the file's format, or None if it is plain lines."""
    reader = _table_reader(file, columns, options)
    if file.suffix in JSON_SUFFIXES and not is_stream(file.path):
        return json_format(file, bool(columns or options.explicit_template))
    if file.suffix in JSON_SUFFIXES:
        return JsonLines
    return FORMATS.get(file.suffix) or (Tsv if reader else None)


def detect_format(
    path: str,
    columns: Sequence[str] | None,
    encoding: str | None,
    output: str = "",
    options: ReadOptions = NO_OPTIONS,
    keep_format: bool = True,
) -> Format | None:
    """Return the Format that decodes this input to the format of the output's suffix, or None for plain lines.

    If the suffix names no format, a table gives plain lines unless `keep_format` is true. A document has no such form.
    """
    file, suffix = InputFile(path, canonical_encoding(encoding) or None), output_suffix(output)
    kind = input_format(file, columns, options)
    if suffix in FORMATS or suffix in UNSUPPORTED:
        is_same = kind and kind.writable and (suffix == file.suffix or suffix in kind.suffixes)
        if not is_same or (kind is Xlsx and suffix != file.suffix):
            if suffix not in TABLE_FORMATS or (kind and not kind.read):
                raise _conversion_error(output, kind)
            options = replace(options, whole_records=True)
            return Converted(file, columns, options, read_sources, TABLE_FORMATS[suffix], output)
    elif not keep_format and (kind is None or kind.read):
        return None
    if kind is None or not kind.writable:
        raise TransformerError(
            f"{file.name}: --keep-format detects the format from the input's suffix, and takes "
            f"{', '.join(suffix for suffix, each in FORMATS.items() if each.writable)}. Plain lines don't need it."
        )
    if is_stream(path) and not kind.appendable:
        raise TransformerError(f"{file.name}: {kind.name} is read more than once, so --input must be a real file.")
    check_writable(kind, output)
    return kind(file, columns, options)


def _conversion_error(output: str, kind: type[Format] | None) -> TransformerError:
    own = kind.suffixes[:1] if kind and kind.writable else ()
    suffixes = dict.fromkeys([*own, *(TABLE_FORMATS if not kind or kind.read else ()), ".txt"])
    return TransformerError(
        f"{output}: {kind.name if kind else 'plain lines'} can't be written as {output_suffix(output)}. "
        f"End the name in one of {', '.join(suffixes)}, or give --no-keep-format for plain lines."
    )


class InputPass(Protocol[Row]):
    """One pass over the input, such as a Table."""

    @property
    def rows(self) -> Iterator[Row]: ...

    @property
    def notes(self) -> Callable[[str], list[str]]: ...


class InputRows(Generic[Row]):
    """A command's input. A file is read twice: once to find its errors and its length, and once to process it.

    The second pass fails if the rows have changed. `contents` returns the part of a row to compare, by default all.
    A stream is read only once.
    """

    def __init__(
        self, paths: Sequence[str], read: Callable[[], InputPass[Row]], contents: Callable[[Row], object] | None = None
    ) -> None:
        self._name, self._read, self._contents = describe_files(paths), read, contents
        self.count: int | None = None  # It stays None for a stream.
        self._first_pass: InputPass[Row] | None = None
        self._checksums: list[int] = []
        if not any(map(is_stream, paths)):
            self._first_pass, self.count = read(), 0
            for block in chunked(self._first_pass.rows, BLOCK_ROWS):
                self.count += len(block)
                self._checksums.append(self._checksum(block))

    def between(self, first: int = 0, stop: int | None = None) -> Iterator[Row]:
        # The last shard reads to the end of the file, to notice if the file has grown.
        rows = self._read_stream() if self.count is None else self._read_again()
        return itertools.islice(rows, first, None if stop == self.count else stop)

    def warnings(self) -> list[str]:
        """Return the lines to print. For a stream, they are complete only after its rows have been read."""
        return self._first_pass.notes(self._name) if self._first_pass else []

    def _read_stream(self) -> Iterator[Row]:
        self._first_pass = self._read()
        yield from self._first_pass.rows

    def _read_again(self) -> Iterator[Row]:
        for block, checksum in itertools.zip_longest(chunked(self._read().rows, BLOCK_ROWS), self._checksums):
            if block is None or self._checksum(block) != checksum:
                raise TransformerError(f"{self._name}: changed while it was being read, so the output is incomplete.")
            yield from block

    def _checksum(self, rows: list[Row]) -> int:
        return zlib.crc32(msgspec.json.encode(list(map(self._contents, rows)) if self._contents else rows))


def holds_pairs(file: InputFile) -> bool | None:
    """Whether the file is a table of pairs and not one side of a corpus. It is None if the file has no text."""
    try:
        (texts,) = _read_sides([file])
    except _TableAsSide:
        return True
    return False if any(map(str.strip, texts)) else None


def _read_sides(files: Sequence[InputFile]) -> list[Iterator[str]]:
    """Read a corpus's sources and targets from one file each. A file that holds both is refused."""
    sides = [_side_texts(file) for file in files]
    heads = [list(itertools.islice(side, HEAD_ROWS)) for side in sides]
    for file, head in zip(files, heads, strict=True):
        if (file.suffix == ".tsv" and _is_tsv_table(head)) or (
            file.suffix == ".csv" and _is_csv_table(head, file.name)
        ):
            raise _TableAsSide(file)
    if all(map(_looks_like_pairs, heads)):
        raise _TableAsSide(files[0])
    return [itertools.chain(head, rest) for head, rest in zip(heads, sides, strict=True)]


def _side_texts(file: InputFile) -> Iterator[str]:
    if _is_plain_text(file):
        return file.lines()
    if file.suffix not in (*JSON_SUFFIXES, *Parquet.suffixes):
        raise _TableAsSide(file)
    records, lookahead = itertools.tee(read_records(file))
    first = next((record for _, record in itertools.islice(lookahead, HEAD_ROWS) if record), {})
    if len(text_fields(first)) > 1:
        raise _TableAsSide(file)
    return (text for (text,) in select_fields(records, file.name, text_fields(first) or None, 1).rows)


def _is_plain_text(file: InputFile) -> bool:
    """Plain text may have a format's suffix by chance, as when .po stands for a language."""
    if file.suffix in JSON_SUFFIXES:
        return not file.opening().startswith(("{", "["))
    if file.suffix in Po.suffixes:
        return not file.opening().startswith(("#", "msgid", "msgctxt"))
    return file.suffix in (".tsv", ".csv") or reader_for(file) is None


class _TableAsSide(TransformerError):
    def __init__(self, file: InputFile) -> None:
        super().__init__(
            f"{file.name}: is a table, but these two files are read as the sources and their targets, line by line. "
            "Give one file of pairs at a time, or join them. To train on both, give each a [[corpus]] in --config."
        )


def _is_tsv_table(lines: Sequence[str]) -> bool:
    return _share_true([_count_nonblank(line.split("\t")) > 1 for line in lines if line.strip()]) > 0.5


def _is_csv_table(lines: Sequence[str], path: str) -> bool:
    """In prose a space follows a comma. Such separators make a table only if every line has the same number."""
    for separator in SEPARATORS:
        widths = _row_widths(lines, separator, path)
        unspaced = _row_widths([line.replace(separator + " ", " ") for line in lines], separator, path)
        if _share_true([width > 1 for width in unspaced]) > 0.5 or (len(set(widths)) == 1 and widths[0] > 1):
            return True
    return False


def _looks_like_pairs(lines: Sequence[str]) -> bool:
    """Whether tabs separate words from words, and not just an indent or a number from its sentence."""
    rows = [line.split("\t") for line in lines if line.strip()]
    are_pairs = [sum(any(map(str.isalpha, cell)) for cell in cells) > 1 for cells in rows]
    return len(rows) > 1 and _share_true(are_pairs) >= MIN_PAIR_SHARE


def _row_widths(lines: Sequence[str], separator: str, path: str) -> list[int]:
    return [width for _, cells in csv_rows(lines, separator, path, strict=False) if (width := _count_nonblank(cells))]


def _count_nonblank(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _share_true(values: Sequence[bool]) -> float:
    return sum(values) / len(values) if values else 0.0
