"""The pairs that --valid-split takes. Choosing them means reading the whole corpus, so later starts read them back."""

import zlib
from pathlib import Path

import msgspec

from transformer.atomic import write_atomically
from transformer.data.corpus import Pair
from transformer.training.run import ownership


def write_held_out(folder: Path, pairs: list[Pair]) -> None:
    ownership.claim(folder, [ownership.HELD_OUT])
    write_atomically(folder / ownership.HELD_OUT, _encoded(pairs))


def held_out_checksum(pairs: list[Pair]) -> int:
    return zlib.crc32(_encoded(pairs))


def read_held_out(folder: Path, checksum: int | None) -> list[Pair]:
    """There are none if the file has been removed or edited."""
    path = folder / ownership.HELD_OUT
    contents = path.read_bytes() if path.is_file() else b""
    if zlib.crc32(contents) != checksum:
        return []
    return [(record["source"], record["target"]) for record in msgspec.json.Decoder().decode_lines(contents)]


def _encoded(pairs: list[Pair]) -> bytes:
    return msgspec.json.Encoder().encode_lines([{"source": source, "target": target} for source, target in pairs])
