"""Turns a dataclass of settings into command-line flags, and declares the flags that several commands share.

Each field is a flag, its docstring is the help, and the class that declares it is its group in `--help`.
"""

import argparse
import ast
import contextlib
import inspect
import itertools
import re
import textwrap
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import MISSING, Field, dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from transformer.decoding.options import DecodeOptions, Precision
from transformer.errors import TransformerError
from transformer.settings import (
    NO_FLAG,
    Count,
    Encoding,
    LanguageCode,
    ModelName,
    check_settings,
    flag,
    suggest,
    type_hints,
)
from transformer.terminal import note

if TYPE_CHECKING:
    from transformer.decoding.translator import Translator

METAVARS = {int: "N", float: "X", str: "TEXT"}
TASK_OPTIONS = ("task", "prefix", "source_language", "target_language")  # These decide the task.


@dataclass(frozen=True, kw_only=True)
class CheckpointFlags:
    """Model"""

    model: ModelName
    """A run's folder, or a Hugging Face name or folder."""
    checkpoint: typing.Annotated[str, "best|latest|STEP"] = "best"
    """Which of a run's checkpoints to load."""


@dataclass(frozen=True, kw_only=True)
class ModelFlags(CheckpointFlags):
    """Model"""

    ensemble: tuple[ModelName, ...] = ()
    """More models with the same vocabulary. Their probabilities are averaged with those of --model."""
    precision: Precision = "auto"
    """The precision of matmuls. auto is the fastest that keeps quality on this hardware."""
    devices: Count | None = None
    """How many devices to use. The default is all of them."""

    def load(self, precision: Any = None) -> "Translator":
        from transformer.loading import load

        names = [self.model, *self.ensemble]
        model = load(names, precision=precision or self.precision, devices=self.devices, checkpoint=self.checkpoint)
        if isinstance(self, DecodeOptions):
            note(model.describe_task({name: getattr(self, name) for name in TASK_OPTIONS}))
        return model


@dataclass(frozen=True, kw_only=True)
class InputFlags:
    """Input and output"""

    encoding: Encoding | None = None
    """The input's encoding, if it is not UTF-8. Output is always UTF-8."""


@dataclass(frozen=True, kw_only=True)
class PromptFlags:
    """Prefix and languages"""

    prefix: str | None = None
    """Text to put before each source, such as T5's "summarize: ". The default is the run's own prefix."""
    source_language: LanguageCode | None = None
    """The model's own code, or a plain one such as de. NLLB, M2M100 and mBART need it. The default is the run's."""
    target_language: LanguageCode | None = None
    """The language of the output. It also puts MADLAD's or Marian's language tag before each source."""

    @property
    def prompt(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(PromptFlags)}


def describe_default(field: Field[Any]) -> str:
    """Where a default isn't a plain value, the field's docstring explains it."""
    return "" if field.default in (MISSING, None, "", ()) else format_value(field.default)


def format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return " ".join(map(format_value, value))
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def parse(
    declared: Any, command: str, arguments: Sequence[str], default_of: Callable[[Field[Any]], str] = describe_default
) -> dict[str, Any]:
    """The settings that the arguments give, converted and checked. A setting whose flag is absent is left out."""
    parser = _Parser(declared, command, default_of)
    found, unknown = parser.parse_known_args([word for each in arguments for word in _normalize(each)])
    if unknown and not unknown[0].startswith("--"):
        raise TransformerError(f"unexpected argument {unknown[0]!r}. See --help.")
    if unknown:
        name = unknown[0].partition("=")[0]
        known = [each[2:].replace("-", "_") for action in parser.flags.values() for each in action.option_strings]
        meant = suggest(name[2:].replace("-", "_"), known)
        advice = f"Did you mean {flag(meant)}?" if meant else f"{command} has no such option. See --help."
        raise TransformerError(f"unknown flag {name}. {advice}")
    return check_settings(declared, vars(found), spell=flag)


def _normalize(argument: str) -> list[str]:
    """Accept underscores in a flag's name, and more values after `--flag=value`."""
    if not (found := re.fullmatch(r"(--\w[\w-]*)(?:=(.*))?", argument, re.DOTALL)):
        return [argument]
    name, value = found[1].replace("_", "-"), found[2]
    return [name] if value is None else [f"{name}={value}"] if value.startswith("-") else [name, value]


class _Parser(argparse.ArgumentParser):
    def __init__(self, declared: Any, command: str, default_of: Callable[[Field[Any]], str]) -> None:
        summary, _, more = inspect.cleandoc(declared.__doc__).partition("\n\n")
        super().__init__(
            prog=f"transformer {command}",
            usage="%(prog)s [flags]",
            description=f"{summary} {more}",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        # No flag but -h has a single dash, so a word such as "->" is a value, as negative numbers are.
        self._negative_number_matcher = re.compile("-[^-]")
        self._declared, self._default_of = declared, default_of
        self.flags: dict[str, argparse.Action] = {}
        groups: dict[str, Any] = {}
        for owner, field in sorted(_declarations(declared), key=lambda each: each[1].default is not MISSING):
            title = "options" if owner is declared else inspect.cleandoc(owner.__doc__ or "")
            if options := _argument_options(type_hints(declared)[field.name]):
                if title not in groups:
                    groups[title] = self if owner is declared else self.add_argument_group(title)
                required = field.default is MISSING
                self.flags[field.name] = groups[title].add_argument(flag(field.name), required=required, **options)

    def format_help(self) -> str:
        """Reading the docstrings takes a moment, so it is done only for --help."""
        for owner, field in _declarations(self._declared):
            if field.name in self.flags:
                default = self._default_of(field)
                ending = " (required)" if field.default is MISSING else f" (default: {default})" if default else ""
                self.flags[field.name].help = (_docstrings(owner)[field.name] + ending).replace("%", "%%")
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        raise TransformerError(f"{message.rstrip('.')}. See --help.")


class _StoreOnce(argparse.Action):
    """By default, argparse would silently keep only the last value of a repeated flag."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, name: str | None = None) -> None:
        if self.dest in namespace:
            advice = f"List all its values after one {name}." if isinstance(values, list) else "It takes one value."
            if self.dest == "model" and "ensemble" in parser.flags:
                advice += " To decode with several models, give the others after --ensemble."
            raise TransformerError(f"{name} is given twice. {advice}")
        setattr(namespace, self.dest, None if values == [None] else values)


def _declarations(declared: Any) -> Iterator[tuple[type, Field[Any]]]:
    """Each field with the class that declares it, in the order in which the classes are listed as bases."""
    remaining = {field.name: field for field in fields(declared)}
    for owner in declared.__mro__:
        for name in inspect.get_annotations(owner):
            if name in remaining:
                yield owner, remaining.pop(name)


def _argument_options(hint: Any) -> dict[str, Any] | None:
    """The keywords of `add_argument` for a field of this type."""
    parts = list(_flatten(hint))
    if NO_FLAG in parts:
        return None
    if bool in parts:
        return {"action": argparse.BooleanOptionalAction}
    choices = [choice for part in parts if typing.get_origin(part) is Literal for choice in typing.get_args(part)]
    kind = next((kind for kind in (str, int, float) if kind in parts), str)

    def convert(text: str) -> Any:
        if text == "None" and type(None) in parts:
            return None
        with contextlib.suppress(ValueError):
            return kind(text)
        return text  # The check of the settings then says what the flag takes.

    label = next((part for part in parts if isinstance(part, str)), "|".join(choices) or METAVARS[kind])
    items = next((typing.get_args(part) for part in parts if typing.get_origin(part) is tuple), None)
    count = None if items is None else "*" if ... in items else len(items)
    return {"action": _StoreOnce, "type": convert, "metavar": label, "nargs": count}


def _flatten(hint: Any) -> Iterator[Any]:
    """A type and all that is nested in it, including the metadata of `Annotated`."""
    yield hint
    if typing.get_origin(hint) is not Literal:
        for part in typing.get_args(hint):
            yield from _flatten(part)


def _docstrings(owner: type) -> dict[str, str]:
    """Python doesn't keep the docstrings of fields, so they are read from the source."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(following.value).split())
        for field, following in itertools.pairwise(ast.iter_child_nodes(definition))
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }
