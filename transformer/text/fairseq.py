"""What the tokenizers of NLLB and mBART share: a definition whose language tokens follow the pieces."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from transformer.text.added_tokens import AddedToken, listed_tokens
from transformer.text.definition import DEFINITION, DefinedTokenizer
from transformer.text.from_sentencepiece import FAIRSEQ_CONTROL, special_tokens
from transformer.text.multilingual import WithLanguageTokens

SENTENCEPIECE = "sentencepiece.bpe.model"
# Such as deu_Latn and de_DE. A token of this form that a fine-tuner has added is a language too.
LANGUAGE_CODE = re.compile(r"[a-z]{2,3}_(?:[A-Z][a-z]{3}|[A-Z]{2})")


class FairseqTokenizer(DefinedTokenizer, WithLanguageTokens):
    file_choices = ((DEFINITION,), (SENTENCEPIECE,))
    published: ClassVar[tuple[str, ...]]

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        by_id = sorted(self._control_ids.items(), key=lambda each: each[1])
        self.language_ids = {piece: token for piece, token in by_id if LANGUAGE_CODE.fullmatch(piece)}
        self.languages = tuple(self.language_ids)
        if not self.languages:
            raise ValueError("it has no language tokens.")

    def _find_control_tokens(self) -> Collection[int]:
        added = (token.content for token in self.added if LANGUAGE_CODE.fullmatch(token.content))
        control = {*FAIRSEQ_CONTROL, *self.published, *added}
        return [token for token, piece in self._pieces.items() if piece in control]


def tokens_around(files: Mapping[str, bytes], pieces: int, languages: Sequence[str]) -> list[AddedToken]:
    """Those before and after so many pieces. Where the files give no ids, the published models' hold."""
    listed = [token for token in listed_tokens(files) if token.id >= pieces]
    if any(token.content in languages for token in listed):
        later = [replace(token, special=True) if token.content in languages else token for token in listed]
    else:
        later = special_tokens([*languages, "<mask>"], pieces)
    return special_tokens(FAIRSEQ_CONTROL) + later
