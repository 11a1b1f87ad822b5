"""Reads a JSON array of objects, without holding all of it."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import ijson

from transformer.data.formats.json_lines import SHAPES
from transformer.data.formats.records import Record
from transformer.data.lines import InputFile
from transformer.errors import TransformerError

PIECE_CHARACTERS = 65_536
PARSING_ERRORS = (ijson.JSONError, ValueError, ArithmeticError)


def json_array_records(file: InputFile) -> Iterator[Record]:
    name = file.name
    for number, item in enumerate(_items(file), 1):
        where = f"{name}, item {number}"
        if not isinstance(item, dict):
            raise TransformerError(f"{where}: not a JSON object. {SHAPES}")
        yield where, item


def _items(file: InputFile) -> Iterator[Any]:
    parsed = ijson.sendable_list()
    # The faster back ends turn half of a surrogate pair into a question mark, and say nothing.
    parser = ijson.get_backend("python").items_coro(parsed, "item")
    line = 1
    try:
        for piece in _pieces(file):
            parser.send(piece.encode())
            line += piece.endswith("\n")
            yield from parsed
            parsed.clear()
        parser.close()
    except PARSING_ERRORS as error:
        problem = "its array is cut short" if isinstance(error, ijson.IncompleteJSONError) else "not valid JSON"
        raise TransformerError(f"{file.name}, line {line}: {problem}.") from error
    finally:
        # A parser that is left in the middle of the array prints a traceback when it is collected.
        with contextlib.suppress(*PARSING_ERRORS):
            parser.close()
    yield from parsed


def _pieces(file: InputFile) -> Iterator[str]:
    pieces = file.pieces(PIECE_CHARACTERS)
    first = next(pieces, "").removeprefix("\ufeff")
    return filter(None, itertools.chain([first], pieces))
