"""An imported tokenizer in which SentencePiece cuts the text, and `vocab.json` gives the pieces their ids."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from transformer.text.added_tokens import AddedToken, ImportedTokenizer


class PieceTableTokenizer(ImportedTokenizer):
    _target: Any  # A SentencePieceProcessor.
    _added_pattern: re.Pattern[str] | None

    def _use_table(self, ids: Mapping[str, int], control: Collection[str]) -> None:
        """`control` pieces are ordinary text when typed, and left out when written."""
        added = [token for token in self.added if token.content not in control]
        ids = {**ids, **{token.content: token.id for token in added}}
        self._pieces = {token: piece for piece, token in ids.items()}
        self._text_ids = {piece: token for piece, token in ids.items() if piece not in control}
        self._shown = self._text_ids.keys() - {token.content for token in added if token.special}
        longest_first = sorted(added, key=lambda token: -len(token.content))
        self._added_pattern = re.compile(f"({'|'.join(map(_pattern, longest_first))})") if added else None
        self.size = max(self._pieces) + 1
        self.end_id, self.unknown_id = ids["</s>"], ids["<unk>"]

    def decode(self, ids: Sequence[int]) -> str:
        pieces = [piece for piece in map(self.piece, ids) if piece in self._shown]
        # Pieces that this SentencePiece model doesn't know come back with their marks on.
        return self._target.decode_pieces(pieces).replace("▁", " ").strip()

    def piece(self, token: int) -> str:
        return self._pieces.get(token) or f"<unused {token}>"

    def blank_ids(self) -> list[int]:
        pieces = enumerate(map(self.piece, range(self.size)))
        return [token for token, piece in pieces if piece not in self._shown or not piece.replace("▁", "").strip()]

    def _encode(self, processor: Any, text: str, first: Sequence[str] = ()) -> list[int]:
        pieces = list(first)
        # Every second part is an added token. SentencePiece drops the spaces beside it.
        for place, part in enumerate(self._added_pattern.split(text) if self._added_pattern else [text]):
            pieces += [part] if place % 2 else processor.encode(part, out_type=str)
        return [*(self._text_ids.get(piece, self.unknown_id or 0) for piece in pieces), self.end_id]


def _pattern(token: AddedToken) -> str:
    spelling = re.escape(token.content)
    return f"(?<![^ ]){spelling}(?![^ ])" if token.single_word else spelling
