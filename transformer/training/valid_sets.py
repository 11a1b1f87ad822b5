"""The validation sets that the setting `valid` names, in each of its forms."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from transformer.data.corpus import TASK, Corpus, given_task
from transformer.errors import TransformerError
from transformer.settings import checked

NAME = re.compile(r"\w[\w.-]*")
UNNAMED, HELD_OUT = "valid", "held_out"


class ValidSet(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A `[[valid]]` table. What it leaves out is as in training."""

    files: tuple[str, ...] | str
    name: str = ""
    columns: tuple[str | int, ...] | None = None
    encoding: str | None = None
    prefix: str | None = None
    source_language: str | None = None
    target_language: str | None = None

    @property
    def corpus(self) -> Corpus:
        return Corpus(self.files, 1.0, self.columns, self.encoding)

    @property
    def task(self) -> dict[str, str]:
        """Its own options of decoding."""
        return given_task(self)


def as_entries(valid: Any, origin: str = "") -> Any:
    """The setting as a list, whose tables have been checked. It may be one path, or a table of sets by name."""
    if isinstance(valid, Mapping):
        valid = [valid] if "files" in valid else [_table(name, value) for name, value in valid.items()]
    if isinstance(valid, str | os.PathLike):
        return [valid]
    if not isinstance(valid, list | tuple):
        return valid
    return [_checked_table(entry, origin) if isinstance(entry, Mapping) else entry for entry in valid]


def valid_sets(entries: Sequence[str | ValidSet]) -> tuple[ValidSet, ...]:
    """From tables, and from words as the flag takes them: FILE, NAME=FILE, NAME=SOURCE,TARGET and NAME.KEY=VALUE."""
    sets: list[ValidSet] = []
    for entry in entries:
        if isinstance(entry, ValidSet):
            sets.append(entry)
            continue
        name, equals, value = entry.partition("=")
        owner, _, key = name.rpartition(".")
        if not (equals and NAME.fullmatch(name)) or os.path.exists(entry):
            last = sets.pop() if sets else ValidSet(())
            sets.append(msgspec.structs.replace(last, files=(*last.corpus.paths, entry)))
        elif owner and (key := key.replace("-", "_")) in ("columns", "encoding", *TASK):
            if owner not in (names := [each.name for each in sets]):
                raise TransformerError(f"--valid {name}=… must follow {owner}=FILE.")
            place, setting = names.index(owner), tuple(value.split(",")) if key == "columns" else value
            sets[place] = msgspec.structs.replace(sets[place], **{key: setting})
        else:
            sets.append(ValidSet(_files(value), name))
    _check(sets)
    return tuple(sets)


def _table(name: Any, value: Any) -> Mapping[str, Any]:
    return {"name": name} | (dict(value) if isinstance(value, Mapping) else {"files": value})


def _checked_table(table: Mapping[str, Any], origin: str) -> dict[str, Any]:
    where = f"{origin}: [[valid]]" if origin else "[[valid]]"
    if "files" not in table:
        raise TransformerError(f'{where}: each set needs its files, as in files = "dev.tsv".')
    return checked(ValidSet, {str(key).replace("-", "_"): value for key, value in table.items()}, where)


def _files(value: str) -> tuple[str, ...]:
    """A comma may also be part of a file's name, or of an address."""
    is_one = os.path.exists(os.path.expanduser(value)) or value.count("://") == 1
    return (value,) if is_one else tuple(value.split(","))


def _check(sets: Sequence[ValidSet]) -> None:
    names = [each.name or UNNAMED for each in sets]
    for place, (each, name) in enumerate(zip(sets, names, strict=True)):
        paths = each.corpus.paths
        if len(paths) not in (1, 2) or not all(paths):
            raise TransformerError(
                f"A validation set is one file of pairs or two aligned files, not {list(paths)}. "
                "Several sets need names: --valid news=a.tsv captions=b.en,b.de"
            )
        if place and not each.name:
            raise TransformerError(f"The validation set {each.corpus.name} needs a name, since it isn't the first.")
        if not NAME.fullmatch(name):
            raise TransformerError(f"A validation set can't be named {name!r}. Use letters, digits, _, - and dots.")
        if name in names[:place]:
            raise TransformerError(f"Two validation sets are named {name}.")
