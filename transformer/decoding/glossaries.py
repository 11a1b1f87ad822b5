"""The glossary that a call names. The last is kept, since a program may send it with every sentence."""

import os
from collections.abc import Mapping
from typing import Any

from transformer.data.glossary import glossary_entries, read_glossary
from transformer.decoding.options import DecodeOptions
from transformer.errors import TransformerError
from transformer.settings import checked
from transformer.text.terms import Glossary


class Glossaries:
    def __init__(self) -> None:
        self._last: tuple[Any, Glossary | None] = None, None

    def chosen(self, given: Mapping[str, Any]) -> Glossary | None:
        glossary, columns = given.get("glossary"), given.get("glossary_columns")
        if columns is not None and (glossary is None or isinstance(glossary, Mapping)):
            raise TransformerError("--glossary-columns needs a file for --glossary.")
        if glossary is None:
            return None
        key, last = self._last
        if isinstance(glossary, Mapping):
            if glossary != key:
                self._last = _, last = dict(glossary), Glossary(glossary_entries(glossary.items(), "glossary"))
            return last
        if not isinstance(glossary, str | os.PathLike):
            raise TransformerError(f"glossary can't be {type(glossary).__name__}. It takes a path or a dict.")
        path, columns = checked(DecodeOptions, {"glossary": glossary, "glossary_columns": columns}).values()
        version = _version(path)
        if version is None or (version, columns) != key:
            self._last = _, last = (version, columns), Glossary(read_glossary(path, columns))
        return last


def _version(path: str) -> tuple[int, ...] | None:
    """Of a local file."""
    try:
        found = os.stat(os.path.expanduser(path))
    except OSError:
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
