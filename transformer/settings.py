"""Checks settings against the annotations of the dataclass that declares them."""

import difflib
import functools
import os
import typing
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from transformer.errors import TransformerError

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Natural = Annotated[int, Meta(ge=0, lt=2**31)]
Seed = Annotated[int, Meta(ge=0, lt=2**32)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
# The upper bounds are there to refuse infinity.
Positive = Annotated[float, Meta(gt=0, le=1e12)]
NonNegative = Annotated[float, Meta(ge=0, le=1e12)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked(
    declaring: type, settings: Mapping[str, Any], origin: str = "", none_is_absent: bool = False
) -> dict[str, Any]:
    """The settings, converted to their declared types. A misspelt or impossible one is refused."""
    hints = _hints(declaring)
    where = f"{origin}: " if origin else ""
    converted = {}
    for name, value in settings.items():
        if name not in hints:
            close = difflib.get_close_matches(name, hints, n=1)
            advice = f" Did you mean {close[0]!r}?" if close else ""
            raise TransformerError(f"{where}unknown setting {name!r}.{advice}")
        if value is None and none_is_absent:
            continue
        try:
            converted[name] = msgspec.convert(_plain(value), hints[name])
        except msgspec.ValidationError as error:
            choices = typing.get_args(hints[name]) if typing.get_origin(hints[name]) is typing.Literal else ()
            reason = f"Choose from {', '.join(choices)}" if choices else error
            raise TransformerError(f"{where}{name} can't be {value!r}. {reason}.") from error
    return converted


@functools.cache
def _hints(declaring: type) -> dict[str, Any]:
    return typing.get_type_hints(declaring, include_extras=True)


def _plain(value: Any) -> Any:
    """Paths, numpy numbers and nested settings, as a TOML file would give them."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
