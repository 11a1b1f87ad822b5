"""Builds one source text from several parts of a record: by a template, from Alpaca's fields, or from a chat."""

import json
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformer.errors import TransformerError
from transformer.terminal import excerpt

ESCAPES = {r"\n": "\n", r"\t": "\t", "\\\\": "\\"}  # A shell passes these on as they were typed.
INDEX = re.compile(r"\[(\d+)\]")

INSTRUCTION = "instruction"
INSTRUCTION_FIELDS = ("system", "history", INSTRUCTION, "input", "context")  # Dolly calls its input "context".
CHAT_FIELDS = ("messages", "conversations", "conversation")
ROLES = {"human": "user", "developer": "system", **dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant")}

Turn = tuple[str, str]  # A turn is a role and its text.


@dataclass(frozen=True)
class Template:
    """The value of --source-template. A field is `{name}`, `{name.key}` or `{name[0]}`."""

    text: str
    parts: tuple[tuple[str, str | None], ...]  # Each is a literal text, and the field that follows it.

    @classmethod
    def parse(cls, text: str) -> "Template":
        try:
            parts = list(string.Formatter().parse(re.sub(r"\\[nt\\]", lambda match: ESCAPES[match[0]], text)))
        except ValueError:
            parts = []
        fields = [name for _, name, _, _ in parts if name is not None]
        if not fields or not all(fields) or any(spec or conversion for _, _, spec, conversion in parts):
            raise TransformerError(
                f"--source-template can't be '{excerpt(text)}'. It takes text with the names of fields in braces, "
                "as in '{instruction}\\n\\n{input}'. Write {{ and }} for braces that are text."
            )
        return cls(text, tuple((literal, name and name.strip()) for literal, name, _, _ in parts))

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in self.parts if name))

    def fill(self, values: Mapping[str, str]) -> str:
        return "".join(literal + (values[name] if name else "") for literal, name in self.parts)


def field_path(name: str) -> list[str]:
    return INDEX.sub(r".\1", name).split(".")


def field_text(record: Any, path: Sequence[str], where: str) -> str:
    """Return the text of a template's field. A number is written out, and null is empty."""
    value = record
    try:
        for key in path:
            value = value[int(key) if isinstance(value, list) else key]
    except (LookupError, TypeError, ValueError) as error:
        raise TransformerError(f"{where}: has no field '{excerpt('.'.join(path))}' for the template.") from error
    if isinstance(value, str | None):
        return value or ""
    if not isinstance(value, int | float):
        raise TransformerError(
            f"{where}: '{excerpt('.'.join(path))}' is not text. The template can name a part of it, "
            "as in {answers.text} or {choices[0]}."
        )
    return json.dumps(value)


def instruction_prompt(record: Mapping[str, Any], where: str) -> str:
    """Build the source of an Alpaca record, whose optional fields may be missing or blank."""
    fields = {name.strip().casefold(): value for name, value in record.items()}
    system, history, *request = (fields.get(name) or "" for name in INSTRUCTION_FIELDS)
    if INSTRUCTION not in fields:
        raise TransformerError(f"{where}: has no text field '{INSTRUCTION}'.")
    turns: list[Turn] = [("system", system if isinstance(system, str) else "")]
    for exchange in history if isinstance(history, list) else ():
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise TransformerError(f"{where}: each entry of its history must be a question and an answer.")
        turns += zip(("user", "assistant"), (_content(text, where) for text in exchange), strict=True)
    return _chat_prompt([*turns, ("user", _paragraphs(_content(text, where) for text in request))])


def chat_fields(record: Mapping[str, Any], where: str) -> dict[str, str] | None:
    """Split a chat into the assistant's last answer, if it ends with one, and all that comes before it."""
    messages = next((record[name] for name in CHAT_FIELDS if isinstance(record.get(name), list)), None)
    if messages is None or not all(isinstance(each, dict) and ("role" in each or "from" in each) for each in messages):
        return None
    turns = [("system", _content(record.get("system"), where))]
    for message in messages:
        role = str(message.get("role") or message.get("from")).lower()
        turns.append((ROLES.get(role, role), _content(message.get("content", message.get("value")), where)))
    answer = turns.pop()[1] if turns[-1][0] == "assistant" else ""
    return {"user": _chat_prompt(turns), "assistant": answer}


def _chat_prompt(turns: Sequence[Turn]) -> str:
    """A single question is given as it is. In a longer chat, the model has to be told who said what."""
    if sum(role != "system" for role, _ in turns) <= 1:
        return _paragraphs(text for _, text in turns)
    return _paragraphs(text if role == "system" else f"{role.capitalize()}: {text}" for role, text in turns)


def _paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(str.strip, texts))


def _content(value: Any, where: str) -> str:
    if isinstance(value, str | int | float | None):
        return "" if value is None else str(value)
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        return "\n".join(part["text"] for part in value)
    raise TransformerError(f"{where}: a part of its prompt is not text, so the model can't read it.")
