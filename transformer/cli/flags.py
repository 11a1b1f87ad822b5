"""Parses flags into a dataclass, and declares those that several commands share."""

import contextlib
import difflib
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, TypeVar

import tyro

from transformer.decoding.options import SAMPLING, DecodeOptions, Precision
from transformer.errors import TransformerError
from transformer.settings import Count, allowed, checked, flag

if TYPE_CHECKING:
    from transformer.decoding.translator import ReadyModel, Translator

Flags = TypeVar("Flags")
# For these, a value of None leaves the setting to the model.
MAY_BE_NONE = (
    *("--beam", "--alpha", "--length-penalty", "--stopping", "--temperature", "--top-k", "--top-p"),
    *("--prefix", "--min-length", "--no-repeat-ngram", "--repetition-penalty"),
    *("--source-language", "--target-language"),
)


@dataclass(frozen=True, kw_only=True)
class WeightFlags:
    model: str
    """One of our runs, or a Hugging Face name or folder."""
    checkpoint: str = "best"
    """Which of a run's weights: best, latest, or a step."""


@dataclass(frozen=True, kw_only=True)
class ModelFlags(WeightFlags):
    precision: Precision = "auto"
    """auto is the fastest mode that keeps quality on this hardware."""
    devices: Count | None = None
    """How many devices to use; by default, all."""
    encoding: str | None = None
    """The input's encoding, if not UTF-8. Output is always UTF-8."""

    def load(self, precision: Any = None) -> "Translator":
        from transformer.loading import load_for_command

        return load_for_command(self.model, precision or self.precision, self.devices, self.checkpoint)

    def ready(self, precision: str | None = None) -> "ReadyModel":
        from transformer.decoding.translator import ready_model

        return ready_model(self.load(precision))


@dataclass(frozen=True, kw_only=True)
class TaskFlags:
    prefix: str | None = None
    """Text put before each source; by default, the run's own."""
    source_language: str | None = None
    """The model's own code, or a plain one such as de; by default, the run's own. NLLB, M2M100 and mBART need it."""
    target_language: str | None = None
    """The same, for the target."""

    @property
    def task(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(TaskFlags)}


def parse_decoding(declared: type[Flags], command: str, arguments: Sequence[str]) -> tuple[Flags, dict[str, Any]]:
    """The flags, and the options of decoding that the user chose. The rest are left to the model."""
    kept: list[str] = []
    for argument in arguments:
        name, _, value = argument.partition("=")
        if value == "None" and name.replace("_", "-") in MAY_BE_NONE:
            continue
        if argument == "None" and kept and kept[-1].replace("_", "-") in MAY_BE_NONE:
            kept.pop()
        else:
            kept.append(argument)
    flags = parse(declared, command, kept)
    options = chosen(flags, DecodeOptions, kept)
    if options.get("sample") is False and any(map(options.get, SAMPLING)):
        raise TransformerError("--no-sample can't go with --temperature, --top-k or --top-p.")
    if options.get("glossary") is not None:
        from transformer.decoding.constraints import read_glossary

        # Now, so that its faults are found before the model is loaded.
        columns = options.pop("glossary_columns", None)
        options["glossary"] = read_glossary(options["glossary"], columns, getattr(flags, "encoding", None))
    return flags, options


def chosen(flags: Any, declaring: type, arguments: Sequence[str]) -> dict[str, Any]:
    """The values of those fields of `declaring` that the arguments name."""
    given = given_flags(arguments)
    given += [name.replace("--no-", "--") for name in given]
    return {field.name: getattr(flags, field.name) for field in fields(declaring) if flag(field.name) in given}


def parse(declared: type[Flags], command: str, arguments: Sequence[str]) -> Flags:
    names = [flag(field.name) for field in fields(declared)]  # type: ignore[arg-type]
    given = given_flags(arguments)
    for name in given:
        if name not in (*names, "--help") and name.replace("--no-", "--") not in names:
            close = difflib.get_close_matches(name, names, n=1)
            raise TransformerError(f"unknown flag {name}. " + (f"Did you mean {close[0]}?" if close else "See --help."))
        if given.count(name) > 1:
            raise TransformerError(f"{name} is given twice. List all its values after one {name}.")
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            flags = tyro.cli(declared, args=list(arguments), prog=f"transformer {command}")
    except SystemExit as ending:
        if not ending.code:
            raise
        raise TransformerError(_in_plain_words(declared, _unboxed(complaint.getvalue()))) from None
    checked(declared, vars(flags))
    return flags


def given_flags(arguments: Sequence[str]) -> list[str]:
    found = (re.match(r"--[a-z][\w-]*(?==|$)", argument) for argument in arguments)
    return [match[0].replace("_", "-") for match in found if match]


def _in_plain_words(declared: type, complaint: str) -> str:
    """Tyro describes a wrong value in Python's types."""
    named = re.search(r"(?:Error parsing|invalid choice .* for argument) '?--([\w-]+)", complaint)
    if not named:
        return complaint
    value = re.search(r"(?:from \[|invalid choice |base 10: |to float: )('.*?')", complaint)
    given = value[1] if value else "that"
    return f"--{named[1]} can't be {given}. It takes {allowed(declared, named[1].replace('-', '_'))}."


def _unboxed(complaint: str) -> str:
    """Tyro draws a box around its errors, and adds a usage text."""
    lines = re.sub(r"\x1b\[[\d;]*m", "", complaint).splitlines()
    inside = " ".join(line.strip("│ ") for line in lines if line.startswith("│"))
    return " ".join(re.split("──|For full helptext", inside)[0].split()) or complaint.strip()
