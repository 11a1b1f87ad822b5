"""The tokenizer of Marian models: a SentencePiece model for each side, and one table of ids."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformer.errors import import_extra
from transformer.text.added_tokens import CONTROL_PIECES, AddedToken, ImportedTokenizer

LANGUAGE_TAG = re.compile(r"\s*(>>[^<>\s]+<<)\s*")


class MarianTokenizer(ImportedTokenizer):
    kind = "marian"

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        processor = import_extra("sentencepiece", "marian", "A Marian model").SentencePieceProcessor
        self._source, self._target = (processor(model_proto=files[name]) for name in ("source.spm", "target.spm"))
        ids: dict[str, int] = json.loads(files["vocab.json"])
        ids |= {token.content: token.id for token in self.added}
        self._pieces = {token: piece for piece, token in ids.items()}
        self._text_ids = {piece: token for piece, token in ids.items() if piece not in CONTROL_PIECES}
        self._shown = self._text_ids.keys() - {token.content for token in self.added if token.special}
        longest_first = sorted(self.added, key=lambda token: -len(token.content))
        self._added_pattern = re.compile(f"({'|'.join(map(_pattern, longest_first))})") if self.added else None
        self.size = max(self._pieces) + 1
        self.end_id, self.unknown_id = ids["</s>"], ids["<unk>"]

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(self._source, *self.split_language_tag(text)) for text in texts]

    def encode_target(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(self._target, "", text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        pieces = [piece for piece in map(self.piece, ids) if piece in self._shown]
        # Pieces that only the source's model knows come back with their marks on.
        return self._target.decode_pieces(pieces).replace("▁", " ").strip()

    def piece(self, token: int) -> str:
        return self._pieces.get(token, f"<unused {token}>")

    def blank_ids(self) -> list[int]:
        pieces = enumerate(map(self.piece, range(self.size)))
        return [token for token, piece in pieces if piece not in self._shown or not piece.replace("▁", "").strip()]

    def split_language_tag(self, text: str) -> tuple[str, str]:
        tag = LANGUAGE_TAG.match(text)
        return (tag[1] + " ", text[tag.end() :]) if tag else ("", text)

    def _encode(self, processor: Any, tag: str, text: str) -> list[int]:
        pieces = tag.split()
        # Every second part is an added token. SentencePiece drops the spaces beside it.
        for place, part in enumerate(self._added_pattern.split(text) if self._added_pattern else [text]):
            pieces += [part] if place % 2 else processor.encode(part, out_type=str)
        return [*(self._text_ids.get(piece, self.unknown_id or 0) for piece in pieces), self.end_id]


def _pattern(token: AddedToken) -> str:
    spelling = re.escape(token.content)
    return f"(?<![^ ]){spelling}(?![^ ])" if token.single_word else spelling
