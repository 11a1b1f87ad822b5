"""A corpus as token ids on disk, read through memory maps so that it may be larger than memory."""

import contextlib
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from transformer.data.batching import Batch, Packed, RowShape, pack, positions_within, teacher_forcing_batch
from transformer.errors import os_errors_for

SIDES = ("source", "target")
STORE_FILES = tuple(f"{side}.{kind}" for side in SIDES for kind in ("tokens", "lengths"))
MANIFEST = "manifest.json"

Sentences = Sequence[Sequence[int]]


class Side:
    """The sources or the targets: all their tokens concatenated, and the length of each sentence."""

    def __init__(self, tokens: np.ndarray, lengths: np.ndarray) -> None:
        self.tokens = tokens
        self.lengths = lengths
        self._ends = np.cumsum(lengths, dtype=np.int64)

    @classmethod
    def of(cls, sentences: "Sentences | Side") -> "Side":
        if isinstance(sentences, Side):
            return sentences
        tokens = np.array([token for sentence in sentences for token in sentence], np.int32)
        return cls(tokens, np.array([len(sentence) for sentence in sentences], np.int32))

    def sentence(self, index: int) -> list[int]:
        return self.tokens[self._ends[index] - self.lengths[index] : self._ends[index]].tolist()

    def packed(self, rows: Sequence[Sequence[int]], row_length: int) -> Packed:
        indices = np.array([index for row in rows for index in row], np.int64)
        lengths = self.lengths[indices].astype(np.int64)
        offsets = np.repeat(self._ends[indices] - lengths, lengths) + positions_within(lengths)
        return pack(self.tokens[offsets], lengths, [len(row) for row in rows], row_length)


class TokenStore:
    def __init__(self, source: Side, target: Side) -> None:
        self.source = source
        self.target = target

    @classmethod
    def of(cls, sources: Sentences | Side, targets: Sentences | Side) -> "TokenStore":
        return cls(Side.of(sources), Side.of(targets))

    def __len__(self) -> int:
        return len(self.source.lengths)

    def batch(self, rows: Sequence[Sequence[int]], shape: RowShape, start_id: int) -> Batch:
        """Build a batch. `rows` lists the indices of the pairs in each row."""
        source, target = self.source.packed(rows, shape.source), self.target.packed(rows, shape.target)
        return teacher_forcing_batch(source, target, start_id)


def write_store(folder: Path, chunks: Iterable[tuple[Sentences | Side, Sentences | Side]], vocab_size: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with os_errors_for(folder), contextlib.ExitStack() as stack:
        files = [[stack.enter_context(path.open("wb")) for path in _paths(folder, side)] for side in SIDES]
        for chunk in chunks:
            for (tokens, lengths), sentences in zip(files, chunk, strict=True):
                side = Side.of(sentences)
                tokens.write(side.tokens.astype(_token_dtype(vocab_size)).tobytes())
                lengths.write(side.lengths.astype("<i4").tobytes())


def open_store(folder: Path, vocab_size: int) -> TokenStore:
    def open_side(tokens: Path, lengths: Path) -> Side:
        return Side(np.memmap(tokens, _token_dtype(vocab_size), "r"), np.memmap(lengths, "<i4", "r"))

    return TokenStore(*(open_side(*_paths(folder, side)) for side in SIDES))


def store_checksums(folder: Path) -> dict[str, int]:
    checksums = {}
    for name in STORE_FILES:
        if (folder / name).is_file():
            checksums[name] = 0
            with (folder / name).open("rb") as file:
                while block := file.read(2**20):
                    checksums[name] = zlib.crc32(block, checksums[name])
    return checksums


def _paths(folder: Path, side: str) -> tuple[Path, Path]:
    return folder / f"{side}.tokens", folder / f"{side}.lengths"


def _token_dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<i4"
