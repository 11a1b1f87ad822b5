"""The tokenizer of M2M100: one SentencePiece model, and a table of ids that the languages follow."""

import json
import re
from collections.abc import Mapping, Sequence

from transformer.errors import TransformerError, import_extra
from transformer.text.added_tokens import settings_of
from transformer.text.fairseq import SENTENCEPIECE
from transformer.text.from_sentencepiece import FAIRSEQ_CONTROL
from transformer.text.multilingual import WithLanguageTokens
from transformer.text.piece_table import PieceTableTokenizer
from transformer.text.published_languages import M2M_100, WMT_21

LANGUAGE_SETS = {"m2m100": M2M_100, "wmt21": WMT_21}
LANGUAGE_TOKEN = re.compile(r"__([a-z]{2,3}(?:[_-][A-Za-z]+)?)__")


class M2m100Tokenizer(PieceTableTokenizer, WithLanguageTokens):
    kind = "m2m100"
    file_choices = ((SENTENCEPIECE, "vocab.json"),)

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        processor = import_extra("sentencepiece", "sentencepiece", "An M2M100 model").SentencePieceProcessor
        self._target = processor(model_proto=files[SENTENCEPIECE])
        ids: dict[str, int] = json.loads(files["vocab.json"])
        if (named := settings_of(files).get("language_codes", "m2m100")) not in LANGUAGE_SETS:
            raise TransformerError(f"The tokenizer's setting language_codes = {named!r} isn't supported.")
        # In transformers these ids follow from the table's length, whatever the lists of added tokens say.
        published = {code: token for token, code in enumerate(LANGUAGE_SETS[named], len(ids))}
        added = {found[1]: token.id for token in self.added if (found := LANGUAGE_TOKEN.fullmatch(token.content))}
        self.language_ids = published | {code: token for code, token in added.items() if code not in published}
        self.languages = tuple(self.language_ids)
        tokens = {f"__{code}__": token for code, token in self.language_ids.items()}
        self._use_table(ids | tokens, {*FAIRSEQ_CONTROL, *tokens})
        if settings_of(files).get("split_special_tokens"):
            self._added_pattern = None  # SentencePiece then cuts all the text, and added tokens only give ids.

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*self.source_start, *self._encode(self._target, text)] for text in texts]

    def encode_target(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*self.target_start, *self._encode(self._target, text)] for text in texts]
