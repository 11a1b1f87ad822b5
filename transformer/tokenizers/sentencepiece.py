"""SentencePiece models: converted for the tokenizers library, or run with the ids of a `vocab.json`."""

import base64
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from tokenizers import processors

from transformer.errors import TransformerError, import_extra
from transformer.tokenizers.huggingface import BYTE_PIECE, AddedToken, Definition, ImportedTokenizer

FAIRSEQ_CONTROL = ("<s>", "<pad>", "</s>", "<unk>")  # The first ids of BART, NLLB, M2M100 and mBART.
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
ONE_SPACE = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
# So that a typed <0x41> is text. A byte is used only where no piece fits, whatever its score.
BYTE_SCORE = -1e4
Pieces = list[tuple[str, float]]


# Makes a definition for the tokenizers library from a SentencePiece model, as transformers does.
# An import stores it beside the model's own files, so runs and exports have one form of tokenizer.


def read_sentencepiece(contents: bytes, name: str, algorithm: str) -> Any:
    """The file's ModelProto. `algorithm` is UNIGRAM or BPE."""
    purpose = f"A tokenizer with {name} and no tokenizer.json"
    schema = import_extra("sentencepiece.sentencepiece_model_pb2", "sentencepiece", purpose)
    proto = schema.ModelProto.FromString(contents)
    if not proto.pieces:
        raise ValueError(f"{name} has no pieces.")
    if (found := schema.TrainerSpec.ModelType.Name(proto.trainer_spec.model_type)) != algorithm:
        raise TransformerError(f"{name}: is a {found} model, and this family's tokenizer needs {algorithm}.")
    return proto


def pieces_of(proto: Any) -> Pieces:
    return [(entry.piece, entry.score) for entry in proto.pieces]


def in_fairseq_order(proto: Any) -> Pieces:
    return [(piece, 0.0) for piece in FAIRSEQ_CONTROL] + [
        (piece, score) for piece, score in pieces_of(proto) if piece not in FAIRSEQ_CONTROL
    ]


def unigram_model(proto: Any, pieces: Pieces, unknown_id: int) -> Definition:
    if has_bytes := proto.trainer_spec.byte_fallback:
        pieces = [(piece, BYTE_SCORE if BYTE_PIECE.fullmatch(piece) else score) for piece, score in pieces]
    return {"type": "Unigram", "unk_id": unknown_id, "vocab": pieces, "byte_fallback": has_bytes}


def bpe_model(proto: Any, pieces: Pieces) -> Definition:
    """SentencePiece stores no merges: any two pieces that make a third are one, and earlier pieces come first."""
    ids = {piece: token for token, (piece, _) in enumerate(pieces)}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in ids
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids and piece not in FAIRSEQ_CONTROL
    ]
    model = {"type": "BPE", "unk_token": "<unk>", "fuse_unk": True, "vocab": ids, "merges": merges}
    return model | {"byte_fallback": proto.trainer_spec.byte_fallback}


def definition_of(
    proto: Any,
    model: Definition,
    added: Sequence[AddedToken],
    spacing: Sequence[Definition] = (),
    pre_tokenizer: Definition = METASPACE,
) -> Definition:
    """`spacing` are the normalisers that follow the model's own."""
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
        "post_processor": adding_end(end),
        "decoder": decoder,
        "model": model,
    }


def adding_end(end_id: int) -> Definition:
    """A post-processor, for whoever reads an export with the library alone."""
    ending = processors.TemplateProcessing(single="$A </s>", pair="$A </s> $B </s>", special_tokens=[("</s>", end_id)])
    return json.loads(ending.__getstate__())


def special_tokens(names: Iterable[str], first_id: int = 0) -> list[AddedToken]:
    return [
        AddedToken(token, name, special=True, lstrip=name == "<mask>") for token, name in enumerate(names, first_id)
    ]


# An imported tokenizer in which SentencePiece cuts the text, and `vocab.json` gives the pieces their ids.


class SentencePieceTokenizer(ImportedTokenizer):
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
