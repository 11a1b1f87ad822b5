"""Tokenizers imported from Hugging Face: their added tokens, and those that run from `tokenizer.json`.

transformers lists added tokens in several files. An import collects them into one file of ours, and a tokenizer reads
only that file. So a run that was stored without it keeps the ids that it was trained on.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import msgspec
import tokenizers
from tokenizers import decoders

from transformer.tokenizers.base import REPLACEMENT_CHARACTER, SENTINEL, Tokenizer

TOKENIZER_FILE = "tokenizer.json"
COLLECTED_TOKENS_FILE = "gathered_tokens.json"
ADDED_TOKENS_FILE = "added_tokens.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"

CONTROL_TOKENS = ("</s>", "<unk>", "<pad>")  # In input, these strings are treated as ordinary text.
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")

Definition = dict[str, Any]  # The contents of `tokenizer.json`, or a part of them.
AddedTokensById = dict[int, dict[str, Any]]  # Each value is an entry of the definition's `added_tokens`.


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched whole, before the text is split. The fields are those of the tokenizers library."""

    id: int
    content: str
    special: bool = False  # Special tokens are left out of decoded text.
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


class _WithoutVocabulary(msgspec.Struct):
    """Reads the small parts of `tokenizer.json`, and skips its long vocabulary."""

    added_tokens: list[dict[str, Any]] = msgspec.field(default_factory=list)
    post_processor: Definition | None = None


def with_definition(files: Mapping[str, bytes], definition: Definition) -> dict[str, bytes]:
    return {**files, TOKENIZER_FILE: msgspec.json.encode(definition)}


def read_tokenizer_config(files: Mapping[str, bytes]) -> dict[str, Any]:
    return json.loads(files.get(TOKENIZER_CONFIG_FILE, b"{}"))


def read_start_ids(files: Mapping[str, bytes]) -> list[int]:
    """Return the ids that the post-processor of `tokenizer.json` puts before every text."""
    post_processor = msgspec.json.decode(files[TOKENIZER_FILE], type=_WithoutVocabulary).post_processor
    definition = {"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}, "post_processor": post_processor}
    encoding = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(definition)).encode("a")
    text = encoding.special_tokens_mask.index(0)
    if (end := encoding.tokens[text + 1 :]) not in ([], ["</s>"]):
        raise ValueError(f"its post-processor ends each text with {' '.join(end)}, and only </s> is supported.")
    return encoding.ids[:text]


def with_added_tokens(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the files to store: the model's own, and our list of its added tokens."""
    tokens = [token for token in read_added_tokens(files) if token.content and token.content not in CONTROL_TOKENS]
    stored = dict(files)
    if all(SENTINEL.fullmatch(token.content) for token in tokens):
        stored.pop(ADDED_TOKENS_FILE, None)  # It adds nothing, and would change the tokenizer's hash.
    return stored | ({COLLECTED_TOKENS_FILE: msgspec.json.encode(tokens)} if tokens else {})


def read_added_tokens(files: Mapping[str, bytes]) -> list[AddedToken]:
    """Read the added tokens from every file where some version of transformers lists them. Later lists win."""

    def read(name: str) -> dict[str, Any]:
        return json.loads(files.get(name, b"{}"))

    settings = read_tokenizer_config(files)
    special = _special_names(settings)
    listed: list[dict[str, Any]] = []
    if "added_tokens_decoder" not in settings:
        special |= _special_names(read("special_tokens_map.json"))
        listed += [
            {"id": token, "content": text, "normalized": True} for text, token in read(ADDED_TOKENS_FILE).items()
        ]
    listed += msgspec.json.decode(files.get("tokenizer.json", b"{}"), type=_WithoutVocabulary).added_tokens
    listed += [entry | {"id": int(token)} for token, entry in settings.get("added_tokens_decoder", {}).items()]

    by_id = {token: AddedToken(token, text) for text, token in read("vocab.json").items() if text in special}
    by_id |= {token.id: token for token in msgspec.convert(listed, list[AddedToken])}
    return [replace(token, special=token.special or token.content in special) for _, token in sorted(by_id.items())]


def _special_names(settings: dict[str, Any]) -> set[str]:
    entries = [entry for name, entry in settings.items() if name.endswith("_token")]
    for name in ("additional_special_tokens", "extra_special_tokens"):
        extra = settings.get(name) or []
        entries += extra.values() if isinstance(extra, dict) else extra
    return {entry["content"] if isinstance(entry, dict) else entry for entry in entries}


class ImportedTokenizer(Tokenizer):
    file_choices: ClassVar[tuple[tuple[str, ...], ...]]  # The sets of files that it can be built from, best first.

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        self.added = msgspec.json.decode(files.get(COLLECTED_TOKENS_FILE, b"[]"), type=list[AddedToken])

    @classmethod
    def complete_files(cls, files: Mapping[str, bytes], rows: int | None) -> Mapping[str, bytes]:
        """Return the model's files, plus any that an import derives from them. `rows` is its embedding table's size."""
        return files

    def identity(self) -> str:
        if not all(SENTINEL.fullmatch(token.content) for token in self.added):
            return super().identity()
        # Every T5 has sentinels, so listing them must not change its hash, or interrupted decoding couldn't resume.
        original = [contents for name, contents in sorted(self.files.items()) if name != COLLECTED_TOKENS_FILE]
        return hashlib.sha256(b"".join(original)).hexdigest()


class FastTokenizer(ImportedTokenizer):
    """An imported tokenizer that the tokenizers library runs from `tokenizer.json`."""

    space_marks: ClassVar[str] = "▁"  # The characters that stand for white space in pieces.

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        definition = msgspec.json.decode(files[TOKENIZER_FILE])
        model = definition["model"]
        is_unigram = isinstance(model["vocab"], list)
        pieces = {token: entry[0] for token, entry in enumerate(model["vocab"])} if is_unigram else _pieces_by_id(model)
        added = {token["id"]: token for token in definition["added_tokens"]} | self._collected_tokens()
        self._pieces: dict[int, str] = pieces | {token_id: token["content"] for token_id, token in added.items()}

        collected = {token.id for token in self.added}
        special = {token_id for token_id, token in added.items() if token["special"]}
        control = (special - collected) | set(self._find_control_tokens())
        self._skipped_ids = special | control
        (_patch_unigram if is_unigram else _patch_bpe)(model, added, control)
        self._control_ids = {self._pieces[token]: token for token in control}
        if is_unigram:  # transformers saves 2 for every T5, though in MADLAD-400 that is end-of-sentence.
            model["unk_id"] = self._control_ids.get("<unk>", model["unk_id"])
        matchable = [token for token_id, token in sorted(added.items()) if token_id not in control]
        definition |= {"added_tokens": matchable, "post_processor": None, "truncation": None, "padding": None}
        self._tokenizer = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(definition))

        self.size = max(self._pieces) + 1
        self.end_id = self._control_ids["</s>"]
        self.unknown_id = model["unk_id"] if is_unigram else model["vocab"].get(model.get("unk_token"))

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode(texts, self.source_start)

    def encode_target(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode(texts, self.target_start)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in ids if token not in self._skipped_ids]).strip(" ")

    def decode_outputs(self, outputs: Sequence[Sequence[int]]) -> list[str]:
        visible = [list(itertools.filterfalse(self._skipped_ids.__contains__, ids)) for ids in outputs]
        return [
            self._decode_with_unknown(ids) if self.unknown_id in ids else text.strip(" ")
            for ids, text in zip(outputs, self._tokenizer.decode_batch(visible), strict=True)
        ]

    def _decode_with_unknown(self, ids: Sequence[int]) -> str:
        visible = {token: self._pieces.get(token) for token in ids if token not in self._skipped_ids}
        pieces = [REPLACEMENT_CHARACTER if token == self.unknown_id else visible.get(token) for token in ids]
        return (self._tokenizer.decoder or decoders.Fuse()).decode(list(filter(None, pieces))).strip(" ")

    def piece(self, token: int) -> str:
        return self._pieces.get(token) or f"<unused {token}>"

    def blank_ids(self) -> list[int]:
        # Only likely tokens are decoded, since the vocabulary may have 250,000.
        likely = [
            token
            for token, piece in self._pieces.items()
            if not piece.strip(self.space_marks).strip() or BYTE_TOKEN.fullmatch(piece)
        ]
        return sorted(self._skipped_ids.union(token for token in likely if not self.decode([token]).strip()))

    def _collected_tokens(self) -> AddedTokensById:
        return {token.id: asdict(token) for token in self.added}

    def _find_control_tokens(self) -> Collection[int]:
        """Return the tokens that no input text may produce, and that decoded text leaves out."""
        control = {"<s>", *CONTROL_TOKENS}
        return [token for token, piece in self._pieces.items() if piece in control]

    def _encode(self, texts: Sequence[str], start: tuple[int, ...]) -> list[list[int]]:
        return [[*start, *encoding.ids, self.end_id] for encoding in self._tokenizer.encode_batch_fast(list(texts))]


def _pieces_by_id(model: Definition) -> dict[int, str]:
    return {token: piece for piece, token in model["vocab"].items()}


def _patch_unigram(model: Definition, added: AddedTokensById, control_ids: set[int]) -> None:
    """Put each added token at its id, and rename the control tokens so that no text can produce them."""
    vocabulary = model["vocab"]
    for token_id in sorted(added.keys() | control_ids):
        vocabulary += [[f"<unused {unused}>", 0.0] for unused in range(len(vocabulary), token_id)]
        if token_id == len(vocabulary):
            vocabulary.append([added[token_id]["content"], 0.0 if token_id in control_ids else -1e9])
        if token_id in control_ids:
            vocabulary[token_id][0] = f"control {token_id}"  # Pre-tokenized words never contain a space.


def _patch_bpe(model: Definition, added: AddedTokensById, control_ids: set[int]) -> None:
    """Put each added token at its id, and remove the merges that would produce a control token."""
    vocabulary = model["vocab"]
    vocabulary |= {token["content"]: token_id for token_id, token in added.items()}
    control = {piece for piece, token in vocabulary.items() if token in control_ids}
    merges = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    model["merges"] = [merge for merge in merges if merge[0] + merge[1] not in control]
