"""The tokenizer of NLLB-200."""

from collections.abc import Mapping

from transformer.errors import TransformerError
from transformer.text.added_tokens import settings_of
from transformer.text.definition import DEFINITION, with_definition
from transformer.text.fairseq import SENTENCEPIECE, FairseqTokenizer, tokens_around
from transformer.text.from_sentencepiece import (
    ONE_SPACE,
    bpe_model,
    definition_of,
    in_fairseq_order,
    read_sentencepiece,
)
from transformer.text.published_languages import NLLB_200


class NllbTokenizer(FairseqTokenizer):
    kind = "nllb"
    published = NLLB_200

    @classmethod
    def completed(cls, files: Mapping[str, bytes], rows: int | None) -> Mapping[str, bytes]:
        if settings_of(files).get("legacy_behaviour"):
            raise TransformerError(
                "The tokenizer's setting legacy_behaviour = true isn't supported: it puts the language after the text. "
                "NLLB-200 was trained without it, so unless this model was fine-tuned with it, set it to false."
            )
        if DEFINITION in files:
            return files
        proto = read_sentencepiece(files[SENTENCEPIECE], SENTENCEPIECE, "BPE")
        pieces = in_fairseq_order(proto)
        added = tokens_around(files, len(pieces), NLLB_200)
        return with_definition(files, definition_of(proto, bpe_model(proto, pieces), added, [ONE_SPACE]))
