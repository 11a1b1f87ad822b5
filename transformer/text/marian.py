"""The tokenizer of Marian models: a SentencePiece model for each side, and one table of ids."""

import json
import re
from collections.abc import Mapping, Sequence

from transformer.errors import import_extra
from transformer.text.added_tokens import CONTROL_PIECES
from transformer.text.multilingual import WithLanguageTags
from transformer.text.piece_table import PieceTableTokenizer


class MarianTokenizer(PieceTableTokenizer, WithLanguageTags):
    kind = "marian"
    file_choices = (("source.spm", "target.spm", "vocab.json"),)
    tag_form = ">>{}<<"
    typed_tag = re.compile(r"\s*(>>[^<>\s]+<<)\s*")

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        processor = import_extra("sentencepiece", "sentencepiece", "A Marian model").SentencePieceProcessor
        self._source, self._target = (processor(model_proto=files[name]) for name in ("source.spm", "target.spm"))
        self._use_table(json.loads(files["vocab.json"]), CONTROL_PIECES)
        self.languages = tuple(piece[2:-2] for piece in self._text_ids if self.typed_tag.fullmatch(piece))

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        parts = (self.split_language_tag(self._tagged(text)) for text in texts)
        return [self._encode(self._source, rest, tag.split()) for tag, rest in parts]

    def encode_target(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(self._target, text) for text in texts]
