"""The settings that the user gives: those of the TOML file, and over them the flags or arguments."""

import tomllib
from pathlib import Path
from typing import Any

from transformer.errors import TransformerError
from transformer.settings import checked
from transformer.training.valid_sets import as_entries


def given_settings(declaring: type, settings: dict[str, Any]) -> dict[str, Any]:
    """Checked against the fields of the class `declaring`."""
    given = _checked(declaring, settings)
    if given.get("config"):
        from_file = _checked(declaring, _read_toml(given["config"]), origin=given["config"])
        if given.get("train"):
            from_file.pop("corpus", None)
        # A length among the flags replaces the file's, in whichever unit each is.
        for name, other in (("steps", "epochs"), ("epochs", "steps")):
            if given.get(name):
                from_file.pop(other, None)
        if given.get("valid") or given.get("valid_split"):
            from_file = {name: value for name, value in from_file.items() if name not in ("valid", "valid_split")}
        given = from_file | given
    return {name: value for name, value in given.items() if value is not None or name != "preset"}


def _checked(declaring: type, settings: dict[str, Any], origin: str = "") -> dict[str, Any]:
    named = {name.replace("-", "_"): value for name, value in settings.items()}
    lone = {name: [named[name]] for name in ("train", "exclude", "freeze") if isinstance(named.get(name), str | Path)}
    valid = {"valid": as_entries(named["valid"], origin)} if "valid" in named else {}
    return checked(declaring, named | lone | valid, origin)


def _read_toml(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text("utf-8-sig"))
    except OSError as error:
        raise TransformerError(f"{path}: {error.strerror}.") from error
    except ValueError as error:
        raise TransformerError(f"{path}: not valid TOML in UTF-8: {error}") from error
