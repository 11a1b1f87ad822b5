"""Tokens that were added to an imported vocabulary. Text that spells one is never cut into pieces.

An import gathers them from the model's files into one file of ours, and a tokenizer reads only that. So a run
that was stored without the file keeps the ids that it was trained on.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import msgspec

from transformer.text.tokenizer import Tokenizer

GATHERED = "gathered_tokens.json"
OLDER_LIST = "added_tokens.json"
SETTINGS = "tokenizer_config.json"
CONTROL_PIECES = ("</s>", "<unk>", "<pad>")  # Typed, these are ordinary text.
SENTINEL = re.compile(r"<extra_id_\d+>")


@dataclass(frozen=True)
class AddedToken:
    """With the fields that the tokenizers library gives it."""

    id: int
    content: str
    special: bool = False  # Left out of decoded text.
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


class _Definition(msgspec.Struct):
    """Of `tokenizer.json`, without its long vocabulary."""

    added_tokens: list[dict[str, Any]] = msgspec.field(default_factory=list)


class ImportedTokenizer(Tokenizer):
    file_choices: ClassVar[tuple[tuple[str, ...], ...]]  # The sets of files from which it can be made, best first.

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        self.added = msgspec.json.decode(files.get(GATHERED, b"[]"), type=list[AddedToken])

    @classmethod
    def completed(cls, files: Mapping[str, bytes], rows: int | None) -> Mapping[str, bytes]:
        """A model's files, with any that an import makes from them. Its embedding table has this many `rows`."""
        return files

    def identity(self) -> str:
        if not all(SENTINEL.fullmatch(token.content) for token in self.added):
            return super().identity()
        # Every T5 has sentinels, so they make no other tokenizer of it, and its half-done decodes can go on.
        theirs = [contents for name, contents in sorted(self.files.items()) if name != GATHERED]
        return hashlib.sha256(b"".join(theirs)).hexdigest()


def settings_of(files: Mapping[str, bytes]) -> dict[str, Any]:
    return json.loads(files.get(SETTINGS, b"{}"))


def with_added_tokens(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A model's tokenizer files as they are to be stored."""
    tokens = [token for token in listed_tokens(files) if token.content and token.content not in CONTROL_PIECES]
    stored = dict(files)
    if all(SENTINEL.fullmatch(token.content) for token in tokens):
        stored.pop(OLDER_LIST, None)  # It says nothing new, and would change the tokenizer's identity.
    return stored | ({GATHERED: msgspec.json.encode(tokens)} if tokens else {})


def listed_tokens(files: Mapping[str, bytes]) -> list[AddedToken]:
    """Each version of transformers has listed them elsewhere. Later lists here win."""

    def read(name: str) -> dict[str, Any]:
        return json.loads(files.get(name, b"{}"))

    settings = settings_of(files)
    special = _special_names(settings)
    listed: list[dict[str, Any]] = []
    if "added_tokens_decoder" not in settings:
        special |= _special_names(read("special_tokens_map.json"))
        listed += [{"id": token, "content": text, "normalized": True} for text, token in read(OLDER_LIST).items()]
    listed += msgspec.json.decode(files.get("tokenizer.json", b"{}"), type=_Definition).added_tokens
    listed += [entry | {"id": int(token)} for token, entry in settings.get("added_tokens_decoder", {}).items()]

    by_id = {token: AddedToken(token, text) for text, token in read("vocab.json").items() if text in special}
    by_id |= {token.id: token for token in msgspec.convert(listed, list[AddedToken])}
    return [replace(token, special=token.special or token.content in special) for _, token in sorted(by_id.items())]


def _special_names(settings: dict[str, Any]) -> set[str]:
    entries = [entry for name, entry in settings.items() if name.endswith("_token")]
    for name in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(name) or []
        entries += more.values() if isinstance(more, dict) else more
    return {entry["content"] if isinstance(entry, dict) else entry for entry in entries}
