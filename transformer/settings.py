"""Checks settings against the annotations of the dataclass that declares them."""

import difflib
import functools
import os
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, inspect

from transformer.errors import TransformerError

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Natural = Annotated[int, Meta(ge=0, lt=2**31)]
Seed = Annotated[int, Meta(ge=0, lt=2**32)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
# The upper bounds are there to refuse infinity.
Positive = Annotated[float, Meta(gt=0, le=1e12)]
NonNegative = Annotated[float, Meta(ge=0, le=1e12)]

# A string in an annotation is what `--help` shows in place of the flag's value.
File = Annotated[str, "FILE"]
Folder = Annotated[str, "FOLDER"]
ModelName = Annotated[str, "MODEL"]
LanguageCode = Annotated[str, "CODE"]
Encoding = Annotated[str, "ENCODING"]
NO_FLAG = "no flag"  # It marks a setting that only a TOML file or Python can give.


def flag(name: str) -> str:
    """Return a setting's command-line flag: --batch-tokens for batch_tokens."""
    return "--" + name.replace("_", "-")


def check_settings(
    settings_class: type, settings: Mapping[str, Any], origin: str = "", spell: Callable[[str], str] = str
) -> dict[str, Any]:
    """Convert the settings to their declared types, and refuse any that is unknown or out of range.

    `origin` is the file that they came from, and `spell` returns a setting's name as the user wrote it.
    """
    hints = type_hints(settings_class)
    where = f"{origin}: " if origin else ""
    converted = {}
    for name, value in settings.items():
        if name not in hints:
            similar = difflib.get_close_matches(name, hints, n=1)
            advice = f" Did you mean {similar[0]!r}?" if similar else ""
            raise TransformerError(f"{where}unknown setting {name!r}.{advice}")
        try:
            converted[name] = msgspec.convert(_to_builtins(value), hints[name])
        except msgspec.ValidationError as error:
            _check_tables(inspect.type_info(hints[name]), _to_builtins(value), f"{where}[[{name}]]")
            expected = _describe_type(inspect.type_info(hints[name]))
            raise TransformerError(
                f"{where}{spell(name)} can't be {repr(value)[:200]}. It takes {expected}."
            ) from error
    return converted


@functools.cache
def type_hints(settings_class: type) -> dict[str, Any]:
    return typing.get_type_hints(settings_class, include_extras=True)


def _to_builtins(value: Any) -> Any:
    """Convert paths, numpy numbers and nested settings to the types that a TOML file would give."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_to_builtins(item) for item in value]
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, Mapping):
        return {name: _to_builtins(item) for name, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _check_tables(info: inspect.Type, tables: Any, origin: str) -> None:
    """If the setting is a list of TOML tables, raise an error that names the bad key inside the table."""
    if isinstance(item_info := getattr(info, "item_type", None), inspect.StructType) and isinstance(tables, list):
        for table in tables:
            if isinstance(table, Mapping):
                check_settings(item_info.cls, table, origin)


def _describe_type(info: inspect.Type) -> str:
    """Say which values a type accepts, for an error message."""
    match info:
        case inspect.UnionType(types=members):
            return " or ".join(_describe_type(each) for each in members if not isinstance(each, inspect.NoneType))
        case inspect.LiteralType(values=choices):
            return f"one of {', '.join(map(str, choices))}"
        case inspect.IntType():
            return ("an even number" if info.multiple_of == 2 else "a whole number") + _describe_range(info)
        case inspect.FloatType():
            return "a number" + _describe_range(info)
        case inspect.BoolType():
            return "true or false"
        case inspect.VarTupleType(item_type=item):
            return f"a list, each of whose entries is {_describe_type(item)}"
        case inspect.TupleType(item_types=items):
            return f"{len(items)} values"
        case inspect.StructType(fields=fields):
            return f"a table with {' and '.join(field.name for field in fields if field.required)}"
    return "text"


def _describe_range(info: inspect.IntType | inspect.FloatType) -> str:
    bounds = {"at least": info.ge, "above": info.gt, "at most": info.le, "below": info.lt}
    limits = [f"{words} {bound:,.15g}" for words, bound in bounds.items() if bound is not None]
    return f" that is {' and '.join(limits)}" if limits else ""
