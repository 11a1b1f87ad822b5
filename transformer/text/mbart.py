"""The tokenizer of mBART-50."""

from collections.abc import Mapping

from transformer.errors import TransformerError
from transformer.text.added_tokens import settings_of
from transformer.text.definition import DEFINITION, with_definition
from transformer.text.fairseq import SENTENCEPIECE, FairseqTokenizer, tokens_around
from transformer.text.from_sentencepiece import (
    FAIRSEQ_CONTROL,
    ONE_SPACE,
    definition_of,
    in_fairseq_order,
    read_sentencepiece,
    unigram_model,
)
from transformer.text.published_languages import MBART_50

FIRST_LANGUAGES = frozenset(MBART_50[:25])  # Of the older mBART-25.
NO_SPACE_AT_END = {"type": "Strip", "strip_left": False, "strip_right": True}


class MbartTokenizer(FairseqTokenizer):
    kind = "mbart"
    published = MBART_50

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        named = str(settings_of(files).get("tokenizer_class")).removesuffix("Fast")
        if named == "MBartTokenizer" or (named != "MBart50Tokenizer" and set(self.languages) == FIRST_LANGUAGES):
            raise _older_mbart()

    @classmethod
    def completed(cls, files: Mapping[str, bytes], rows: int | None) -> Mapping[str, bytes]:
        if DEFINITION in files:
            return files
        proto = read_sentencepiece(files[SENTENCEPIECE], SENTENCEPIECE, "UNIGRAM")
        pieces = in_fairseq_order(proto)
        if rows == len(pieces) + len(FIRST_LANGUAGES) + 1:
            raise _older_mbart()
        added = tokens_around(files, len(pieces), MBART_50)
        # transformers looks for the languages among the pieces.
        for token in added:
            if token.id == len(pieces):
                pieces.append((token.content, 0.0))
        model = unigram_model(proto, pieces, FAIRSEQ_CONTROL.index("<unk>"))
        return with_definition(files, definition_of(proto, model, added, [NO_SPACE_AT_END, ONE_SPACE]))


def _older_mbart() -> TransformerError:
    return TransformerError(
        "mBART-25's tokenizer (MBartTokenizer) isn't supported: it puts the language after the text. mBART-50's is."
    )
