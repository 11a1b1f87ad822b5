"""SentencePiece models: converted to a `tokenizer.json`, or run directly with the ids of a `vocab.json`.

The conversion follows transformers. An import stores the result beside the model's own files, so that runs and exports
use the same tokenizer.
"""

import base64
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from tokenizers import processors

from transformer.errors import TransformerError, import_extra
from transformer.tokenizers.base import REPLACEMENT_CHARACTER
from transformer.tokenizers.huggingface import BYTE_TOKEN, AddedToken, Definition, ImportedTokenizer

FAIRSEQ_CONTROL_TOKENS = ("<s>", "<pad>", "</s>", "<unk>")  # The first ids of BART, NLLB, M2M100 and mBART.
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
COLLAPSE_SPACES = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
# This low score keeps a literal "<0x41>" as text. Byte fallback ignores the score, so it still works.
BYTE_SCORE = -1e4
ScoredPieces = list[tuple[str, float]]


def read_sentencepiece(contents: bytes, name: str, algorithm: str) -> Any:
    """Parse the file as a ModelProto, and check that it uses `algorithm`, which is UNIGRAM or BPE."""
    purpose = f"A tokenizer with {name} and no tokenizer.json"
    schema = import_extra("sentencepiece.sentencepiece_model_pb2", "sentencepiece", purpose)
    proto = schema.ModelProto.FromString(contents)
    if not proto.pieces:
        raise ValueError(f"{name} has no pieces.")
    if (found := schema.TrainerSpec.ModelType.Name(proto.trainer_spec.model_type)) != algorithm:
        raise TransformerError(f"{name}: is a {found} model, and this family's tokenizer needs {algorithm}.")
    return proto


def scored_pieces(proto: Any) -> ScoredPieces:
    return [(entry.piece, entry.score) for entry in proto.pieces]


def fairseq_pieces(proto: Any) -> ScoredPieces:
    return [(piece, 0.0) for piece in FAIRSEQ_CONTROL_TOKENS] + [
        (piece, score) for piece, score in scored_pieces(proto) if piece not in FAIRSEQ_CONTROL_TOKENS
    ]


def unigram_model(proto: Any, pieces: ScoredPieces, unknown_id: int) -> Definition:
    if has_bytes := proto.trainer_spec.byte_fallback:
        pieces = [(piece, BYTE_SCORE if BYTE_TOKEN.fullmatch(piece) else score) for piece, score in pieces]
    return {"type": "Unigram", "unk_id": unknown_id, "vocab": pieces, "byte_fallback": has_bytes}


def bpe_model(proto: Any, pieces: ScoredPieces) -> Definition:
    """SentencePiece stores no merges, so derive one from any two pieces that form a third, in vocabulary order."""
    ids = {piece: token for token, (piece, _) in enumerate(pieces)}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in ids
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids and piece not in FAIRSEQ_CONTROL_TOKENS
    ]
    model = {"type": "BPE", "unk_token": "<unk>", "fuse_unk": True, "vocab": ids, "merges": merges}
    return model | {"byte_fallback": proto.trainer_spec.byte_fallback}


def build_definition(
    proto: Any,
    model: Definition,
    added: Sequence[AddedToken],
    spacing: Sequence[Definition] = (),
    pre_tokenizer: Definition = METASPACE,
) -> Definition:
    """Build the contents of `tokenizer.json`. The `spacing` normalizers run after the model's own."""
    normalizers = list(spacing)
    if table := proto.normalizer_spec.precompiled_charsmap:
        normalizers.insert(0, {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()})
    decoder = METASPACE
    if model["byte_fallback"]:
        decoder = {"type": "Sequence", "decoders": [METASPACE, {"type": "ByteFallback"}, {"type": "Fuse"}]}
    end = next(token.id for token in added if token.content == "</s>")
    return {
        "version": "1.0",
        "added_tokens": [asdict(token) for token in added],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": pre_tokenizer,
        "post_processor": eos_post_processor(end),
        "decoder": decoder,
        "model": model,
    }


def eos_post_processor(end_id: int) -> Definition:
    """Build a post-processor that appends `</s>`, for users who load an export with the tokenizers library alone."""
    ending = processors.TemplateProcessing(single="$A </s>", pair="$A </s> $B </s>", special_tokens=[("</s>", end_id)])
    return json.loads(ending.__getstate__())


def special_tokens(names: Iterable[str], first_id: int = 0) -> list[AddedToken]:
    return [
        AddedToken(token, name, special=True, lstrip=name == "<mask>") for token, name in enumerate(names, first_id)
    ]


class SentencePieceTokenizer(ImportedTokenizer):
    """An imported tokenizer in which SentencePiece splits the text, and `vocab.json` gives the pieces their ids."""

    _target: Any  # A SentencePieceProcessor.
    _added_pattern: re.Pattern[str] | None

    def _set_vocabulary(self, ids: Mapping[str, int], control: Collection[str]) -> None:
        """No input text can produce the `control` pieces, and decoded text leaves them out."""
        added = [token for token in self.added if token.content not in control]
        ids = {**ids, **{token.content: token.id for token in added}}
        self._pieces = {token: piece for piece, token in ids.items()}
        self._text_ids = {piece: token for piece, token in ids.items() if piece not in control}
        self._visible_pieces = self._text_ids.keys() - {token.content for token in added if token.special}
        longest_first = sorted(added, key=lambda token: -len(token.content))
        self._added_pattern = re.compile(f"({'|'.join(map(_added_token_pattern, longest_first))})") if added else None
        self.size = max(self._pieces) + 1
        self.end_id, self.unknown_id = ids["</s>"], ids["<unk>"]

    def decode(self, ids: Sequence[int]) -> str:
        return self._join([piece for piece in map(self.piece, ids) if piece in self._visible_pieces])

    def _decode_with_unknown(self, ids: Sequence[int]) -> str:
        visible = (token for token in ids if token == self.unknown_id or self.piece(token) in self._visible_pieces)
        return self._join([REPLACEMENT_CHARACTER if each == self.unknown_id else self.piece(each) for each in visible])

    def _join(self, pieces: list[str]) -> str:
        # Pieces that this SentencePiece model doesn't know are returned with their "▁" still in them.
        return self._target.decode_pieces(pieces).replace("▁", " ").strip()

    def piece(self, token: int) -> str:
        return self._pieces.get(token) or f"<unused {token}>"

    def blank_ids(self) -> list[int]:
        pieces = enumerate(map(self.piece, range(self.size)))
        return [
            token for token, piece in pieces if piece not in self._visible_pieces or not piece.replace("▁", "").strip()
        ]

    def _encode(self, processor: Any, text: str, prefix: Sequence[str] = ()) -> list[int]:
        pieces = list(prefix)
        # Every second part is an added token. SentencePiece drops the spaces beside it.
        for index, part in enumerate(self._added_pattern.split(text) if self._added_pattern else [text]):
            pieces += [part] if index % 2 else processor.encode(part, out_type=str)
        return [*(self._text_ids.get(piece, self.unknown_id or 0) for piece in pieces), self.end_id]


def _added_token_pattern(token: AddedToken) -> str:
    spelling = re.escape(token.content)
    return f"(?<![^ ]){spelling}(?![^ ])" if token.single_word else spelling
