"""The tokenizer of T5, Flan-T5, mT5 and MADLAD-400."""

import re
from collections.abc import Collection, Mapping, Sequence

from transformer.text.added_tokens import CONTROL_PIECES, AddedToken, settings_of
from transformer.text.definition import DEFINITION, DefinedTokenizer, Listed, with_definition
from transformer.text.from_sentencepiece import (
    METASPACE,
    definition_of,
    pieces_of,
    read_sentencepiece,
    special_tokens,
    unigram_model,
)
from transformer.text.multilingual import WithLanguageTags

SENTENCEPIECE = "spiece.model"
USUAL_SENTINELS = 100
WORDS = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, METASPACE]}
LANGUAGE_TAG = re.compile(r"<2([a-z]{2,3}(?:[_-]\w+)?)>")  # MADLAD-400's.


class T5Tokenizer(DefinedTokenizer, WithLanguageTags):
    kind = "t5"
    file_choices = ((DEFINITION,), (SENTENCEPIECE,))
    tag_form = "<2{}>"
    typed_tag = re.compile(r"\s*(<2\w[\w-]*>)\s*")

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        tags = (LANGUAGE_TAG.fullmatch(piece.lstrip("▁")) for piece in self._pieces.values() if "<2" in piece)
        self.languages = tuple(dict.fromkeys(tag[1] for tag in tags if tag))

    @classmethod
    def completed(cls, files: Mapping[str, bytes], rows: int | None) -> Mapping[str, bytes]:
        if DEFINITION in files:
            return files
        proto = read_sentencepiece(files[SENTENCEPIECE], SENTENCEPIECE, "UNIGRAM")
        pieces, unknown_id = pieces_of(proto), proto.trainer_spec.unk_id
        count = settings_of(files).get("extra_ids", USUAL_SENTINELS)
        if rows is not None and len(pieces) + count > rows:
            count = 0  # transformers would give them ids that the model has no rows for.
        sentinels = special_tokens((f"<extra_id_{number}>" for number in reversed(range(count))), len(pieces))
        control = [
            AddedToken(token, entry.piece, special=True)
            for token, entry in enumerate(proto.pieces)
            if entry.type in (entry.CONTROL, entry.UNKNOWN) or entry.piece in CONTROL_PIECES
        ]
        model = unigram_model(proto, pieces + [(token.content, 0.0) for token in sentinels], unknown_id)
        return with_definition(files, definition_of(proto, model, control + sentinels, pre_tokenizer=WORDS))

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        return self.encode_target([self._tagged(text) for text in texts])

    def encode_target(self, texts: Sequence[str]) -> list[list[int]]:
        # SentencePiece, which the model was trained with, drops spaces at the ends. Some of these files don't.
        return super().encode_target([text.strip() for text in texts])

    def translates(self, prefix: str) -> bool:
        return bool(self.languages) or "translat" in prefix.lower()

    def split_language_tag(self, text: str) -> tuple[str, str]:
        return super().split_language_tag(text) if self.languages else ("", text)

    def _gathered(self) -> Listed:
        # A token takes the spaces before it, which some of these files would otherwise make a piece of.
        return {number: token | {"lstrip": True} for number, token in super()._gathered().items()}

    def _find_control_tokens(self) -> Collection[int]:
        # MADLAD-400 pads with <s>. One that was added to a T5 later is there to be typed.
        return [token for token in range(3) if self.piece(token) in ("<s>", *CONTROL_PIECES)]
