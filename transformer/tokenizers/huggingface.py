"""Imported tokenizers: their added tokens, and those that the tokenizers library runs from `tokenizer.json`."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import msgspec
import tokenizers

from transformer.tokenizers.base import Tokenizer

GATHERED = "gathered_tokens.json"
OLDER_LIST = "added_tokens.json"
SETTINGS = "tokenizer_config.json"
CONTROL_PIECES = ("</s>", "<unk>", "<pad>")  # Typed, these are ordinary text.
SENTINEL = re.compile(r"<extra_id_\d+>")


DEFINITION = "tokenizer.json"
BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
Definition = dict[str, Any]
Listed = dict[int, dict[str, Any]]  # Added tokens by id, as the definition lists them.


# Tokens that were added to an imported vocabulary. Text that spells one is never cut into pieces.
# An import gathers them from the model's files into one file of ours, and a tokenizer reads only that. So a run
# that was stored without the file keeps the ids that it was trained on.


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


# An imported tokenizer that the tokenizers library runs, from the definition in `tokenizer.json`.


class FastTokenizer(ImportedTokenizer):
    space_marks: ClassVar[str] = "▁"  # The characters with which pieces spell white space.

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        definition = msgspec.json.decode(files[DEFINITION])
        model = definition["model"]
        is_unigram = isinstance(model["vocab"], list)
        pieces = {token: entry[0] for token, entry in enumerate(model["vocab"])} if is_unigram else _by_id(model)
        added = {token["id"]: token for token in definition["added_tokens"]} | self._gathered()
        self._pieces: dict[int, str] = pieces | {number: token["content"] for number, token in added.items()}

        gathered = {token.id for token in self.added}
        special = {number for number, token in added.items() if token["special"]}
        unspellable = (special - gathered) | set(self._find_control_tokens())
        self._hidden = special | unspellable
        (_fit_unigram if is_unigram else _fit_bpe)(model, added, unspellable)
        self._control_ids = {self._pieces[token]: token for token in unspellable}
        if is_unigram:  # transformers saves 2 for every T5, though in MADLAD-400 that is end-of-sentence.
            model["unk_id"] = self._control_ids.get("<unk>", model["unk_id"])
        spellable = [token for number, token in sorted(added.items()) if number not in unspellable]
        definition |= {"added_tokens": spellable, "post_processor": None, "truncation": None, "padding": None}
        self._tokenizer = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(definition))

        self.size = max(self._pieces) + 1
        self.end_id = self._control_ids["</s>"]
        self.unknown_id = model["unk_id"] if is_unigram else model["vocab"].get(model.get("unk_token"))

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode(texts, self.source_start)

    def encode_target(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode(texts, self.target_start)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in ids if token not in self._hidden]).strip()

    def piece(self, token: int) -> str:
        return self._pieces.get(token) or f"<unused {token}>"

    def blank_ids(self) -> list[int]:
        # Only these few are decoded, since there may be a quarter of a million.
        likely = [
            token
            for token, piece in self._pieces.items()
            if not piece.strip(self.space_marks).strip() or BYTE_PIECE.fullmatch(piece)
        ]
        return sorted(self._hidden.union(token for token in likely if not self.decode([token])))

    def _gathered(self) -> Listed:
        return {token.id: asdict(token) for token in self.added}

    def _find_control_tokens(self) -> Collection[int]:
        """Those that are ordinary text when typed, and left out when written."""
        control = {"<s>", *CONTROL_PIECES}
        return [token for token, piece in self._pieces.items() if piece in control]

    def _encode(self, texts: Sequence[str], start: tuple[int, ...]) -> list[list[int]]:
        return [[*start, *encoding.ids, self.end_id] for encoding in self._tokenizer.encode_batch_fast(list(texts))]


def with_definition(files: Mapping[str, bytes], definition: Definition) -> dict[str, bytes]:
    return {**files, DEFINITION: msgspec.json.encode(definition)}


def _by_id(model: Definition) -> dict[int, str]:
    return {token: piece for piece, token in model["vocab"].items()}


def _fit_unigram(model: Definition, added: Listed, unspellable: set[int]) -> None:
    """Give each added token its place, and make the control tokens such that no text can spell them."""
    vocabulary = model["vocab"]
    for number in sorted(added.keys() | unspellable):
        vocabulary += [[f"<unused {unused}>", 0.0] for unused in range(len(vocabulary), number)]
        if number == len(vocabulary):
            vocabulary.append([added[number]["content"], 0.0 if number in unspellable else -1e9])
        if number in unspellable:
            vocabulary[number][0] = f"control {number}"  # Words hold no spaces.


def _fit_bpe(model: Definition, added: Listed, unspellable: set[int]) -> None:
    """The same. Here a piece is out of reach unless a merge makes it."""
    vocabulary = model["vocab"]
    vocabulary |= {token["content"]: number for number, token in added.items()}
    control = {piece for piece, token in vocabulary.items() if token in unspellable}
    merges = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    model["merges"] = [merge for merge in merges if merge[0] + merge[1] not in control]
