"""Tokenizers that replace a family's usual one: BERT's WordPiece in the Chinese BART and T5, and ByT5's bytes."""

import itertools
import re
from collections.abc import Mapping, Sequence

import msgspec
import regex
import tokenizers

from transformer.tokenizers.base import REPLACEMENT_CHARACTER, sentinel_name
from transformer.tokenizers.huggingface import (
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    ImportedTokenizer,
    read_tokenizer_config,
)

VOCABULARY_FILE = "vocab.txt"
BERT_CONTROL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")
_SPACED = r"[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\uff00-\uffef]]"
# WordPiece forgets where spaces were. One is kept only where a script with spaces would have it, but not within 3.5.
_STRAY_SPACE = regex.compile(rf"(?V1)(?<=\d [.,:]) (?=\d)|(?<!{_SPACED}(?: [,.;:!?)%])*) | (?!{_SPACED}|\()")
BYTE_OFFSET = 3  # ByT5's first ids are padding, end-of-sentence and <unk>.
BYTE_IDS = range(BYTE_OFFSET, BYTE_OFFSET + 256)


class WordPieceTokenizer(ImportedTokenizer):
    """Each text begins with [CLS], and ends with [SEP]."""

    kind = "wordpiece"
    hugging_face_class = "BertTokenizer"
    file_choices = ((VOCABULARY_FILE,), (TOKENIZER_FILE,))

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        if VOCABULARY_FILE in files:  # Only a line feed ends a line, since some pieces are Unicode's other separators.
            lines = files[VOCABULARY_FILE].decode("utf-8-sig").removesuffix("\n").split("\n")
            self._pieces = {token: line.removesuffix("\r") for token, line in enumerate(lines)}
        else:
            vocabulary = msgspec.json.decode(files[TOKENIZER_FILE])["model"]["vocab"]
            self._pieces = {token: piece for piece, token in vocabulary.items()}
        self._pieces |= {token.id: token.content for token in self.added}
        ids, settings = {piece: token for token, piece in self._pieces.items()}, read_tokenizer_config(files)
        self._tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
        self._tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        self._tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case", True),
        )
        matched = {"[MASK]": False} if "[MASK]" in ids else {}
        matched |= {each.content: each.normalized for each in self.added if each.content not in BERT_CONTROL_TOKENS}
        self._tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=how) for text, how in matched.items()])

        special = {*BERT_CONTROL_TOKENS, "[MASK]", *(token.content for token in self.added if token.special)}
        self._skipped_ids = {ids[piece] for piece in special & ids.keys()}
        self.size, self.end_id, self.unknown_id = max(self._pieces) + 1, ids["[SEP]"], ids["[UNK]"]
        self.source_start = self.target_start = (ids["[CLS]"],)

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*self.source_start, *each.ids, self.end_id] for each in self._tokenizer.encode_batch_fast(list(texts))]

    def decode(self, ids: Sequence[int]) -> str:
        return self._decode_with_unknown([token for token in ids if token != self.unknown_id])

    def _decode_with_unknown(self, ids: Sequence[int]) -> str:
        shown = (token for token in ids if token == self.unknown_id or token not in self._skipped_ids)
        pieces = (REPLACEMENT_CHARACTER if token == self.unknown_id else self._pieces.get(token) for token in shown)
        return _STRAY_SPACE.sub("", "".join(f" {piece}" for piece in pieces if piece).replace(" ##", ""))

    def piece(self, token: int) -> str:
        return self._pieces.get(token) or f"<unused {token}>"

    def blank_ids(self) -> list[int]:
        return sorted(self._skipped_ids | {token for token, piece in self._pieces.items() if not piece.strip()})


class ByteTokenizer(ImportedTokenizer):
    """Each byte of UTF-8 is a token."""

    kind = "byt5"
    hugging_face_class = "ByT5Tokenizer"
    file_choices = ((TOKENIZER_CONFIG_FILE,),)
    end_id = 1

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files)
        sentinels = range(read_tokenizer_config(files).get("extra_ids", 125))
        pieces = ["<pad>", "</s>", "<unk>", *map(chr, range(256)), *map(sentinel_name, sentinels)]
        self._pieces = dict(enumerate(pieces)) | {token.id: token.content for token in self.added}
        self._added_ids = {piece: token for token, piece in self._pieces.items() if token >= BYTE_IDS.stop}
        longest_first = sorted(self._added_ids, key=len, reverse=True)
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._bytes = {token: bytes([token - BYTE_OFFSET]) for token in BYTE_IDS}
        self._bytes |= {token.id: token.content.encode() for token in self.added if not token.special}
        self.size = max(self._pieces) + 1

    def encode_source(self, texts: Sequence[str]) -> list[list[int]]:
        def ids(index: int, part: str) -> list[int]:
            return [self._added_ids[part]] if index % 2 else [byte + BYTE_OFFSET for byte in part.encode()]

        split = (itertools.starmap(ids, enumerate(self._added_pattern.split(text))) for text in texts)
        return [[*itertools.chain.from_iterable(parts), self.end_id] for parts in split]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self._bytes.get(token, b"") for token in ids).decode(errors="replace").strip(" ")

    def piece(self, token: int) -> str:
        return self._pieces.get(token) or f"<unused {token}>"

    def readable_piece(self, token: int) -> str:
        return f"<0x{token - BYTE_OFFSET:02X}>" if token in BYTE_IDS[128:] else self.piece(token)

    def blank_ids(self) -> list[int]:
        return [token for token in self._pieces if not self._bytes.get(token, b"").strip()]


BY_CLASS = {each.hugging_face_class: each for each in (WordPieceTokenizer, ByteTokenizer)}
