"""Which format an input has, and whether the output's name fits it."""

import contextlib
import itertools
import json
import re
from pathlib import Path

from transformer.data.formats.suffixes import JSON, READERS, SPREADSHEETS, reader_for
from transformer.data.lines import MAX_LINE_CHARACTERS, InputFile, canonical_encoding, is_stream
from transformer.decoding.files.kept.delimited import Csv, Tsv
from transformer.decoding.files.kept.entries import BOM, Format
from transformer.decoding.files.kept.json_records import JsonArray, JsonLines
from transformer.decoding.files.kept.json_strings import JsonStrings
from transformer.decoding.files.kept.parquet import Parquet
from transformer.decoding.files.kept.po import Po
from transformer.decoding.files.kept.subtitles import Srt, WebVtt
from transformer.errors import TransformerError

BY_SUFFIX = {suffix: kind for kind in (Csv, Tsv, JsonLines, Parquet, Po, Srt, WebVtt) for suffix in kind.suffixes}
KNOWN_SUFFIXES = {*BY_SUFFIX, *READERS, *SPREADSHEETS}


def format_of(path: str, column: str | None, encoding: str | None) -> Format:
    file = InputFile(path, canonical_encoding(encoding) or None)  # utf-8-sig would hide the BOM.
    kind: type[Format] | None = BY_SUFFIX.get(file.suffix)
    if file.suffix in JSON and not is_stream(path):
        kind = _kind_of_json(file, column)
    elif kind is None and reader_for(file) is None and column:
        kind = Tsv
    if kind is None:
        raise TransformerError(
            f"{file.name}: --keep-format goes by the input's suffix, and takes {', '.join(BY_SUFFIX)}. "
            "Plain lines don't need it."
        )
    if is_stream(path) and not kind.grows:
        raise TransformerError(f"--keep-format needs a file for --input, to keep {kind.name}.")
    return kind(file, column)


def check_suffix(kept: Format, output: str) -> None:
    suffix = Path(output).suffix.lower()
    if suffix in KNOWN_SUFFIXES and suffix not in kept.suffixes:
        raise TransformerError(
            f"{output}: --keep-format writes the input's own format, which is {kept.name}. "
            f"End the name in {kept.suffixes[0]}."
        )


def suggests_a_format(output: str, form: str) -> bool:
    """Whether the output's name promises more than it gets without --keep-format."""
    suffix = Path(output).suffix.lower()
    return suffix in BY_SUFFIX and not (form == "jsonl" and suffix in JSON)


def _kind_of_json(file: InputFile, column: str | None) -> type[Format]:
    pieces = (piece.removeprefix(BOM).strip() for piece in file.pieces(MAX_LINE_CHARACTERS))
    lines = list(itertools.islice(filter(None, pieces), 2))
    opening = "".join(lines)
    if opening.startswith("["):
        return JsonArray if re.match(r"\[\s*[{\]]", opening) or file.suffix != ".json" else JsonStrings
    if file.suffix != ".json" or not lines:
        return JsonLines
    # One object on one line is a row only if a column is chosen.
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(json.loads(lines[0]), dict) and (column or len(lines) > 1):
            return JsonLines
    return JsonStrings
