"""Turns the named files into a token store in the run's folder, or finds that it is already there."""

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from transformer.atomic import write_json
from transformer.data.batches import Share
from transformer.data.corpus import Pair
from transformer.data.selection import Selection
from transformer.data.store import STORE_FILES, Side, TokenStore, open_store
from transformer.data.tally import Tally
from transformer.data.tokenising import PairEncoder, tokenise_corpora
from transformer.errors import TransformerError

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Manifest:
    """Written last, so that it stands only beside a whole store."""

    key: list[str]
    tallies: list[Tally]
    also_in_validation: int
    checksums: dict[str, int] = field(default_factory=dict)  # Release 0.1 had none.


@dataclass(frozen=True)
class Prepared:
    store: TokenStore
    shares: list[Share]
    report: str


def prepare(
    folder: Path,
    selection: Selection,
    identities: list[str],
    encoders: list[PairEncoder],
    validation: list[Pair],
    how: str,
) -> Prepared:
    """`identities` and `encoders` are the corpora's. `how` names all else that decides the store, with their tasks."""
    encode = encoders[0]
    key = [*identities, encode.tokenizer.identity(), encode.prefix, str(encode.max_length), how]
    manifest = read_manifest(folder)
    lines = []
    if manifest and manifest.key == key and manifest.checksums == _checksums(folder):
        lines.append(f"Reusing the prepared data in {folder}.")
    else:
        if manifest and manifest.key == key:
            lines.append(f"The prepared data in {folder} was damaged, and has been prepared again.")
        (folder / MANIFEST).unlink(missing_ok=True)
        tallies, overlap = tokenise_corpora(selection, encoders, (source for source, _ in validation), folder)
        for corpus, identity in zip(selection.corpora, identities, strict=True):
            if corpus.identity() != identity:
                raise TransformerError(f"{corpus.name}: changed while it was being read.")
        manifest = Manifest(key, tallies, overlap, _checksums(folder))
        write_json(folder / MANIFEST, manifest)

    store = open_store(folder, encode.tokenizer.size)
    described = list(zip(selection.corpora, manifest.tallies, strict=True))
    lines += [tally.describe(corpus.name) for corpus, tally in described]
    lines.append(f"Tokens in a sentence: source {_lengths(store.source)}; target {_lengths(store.target)}.")
    if manifest.also_in_validation:
        lines.append(
            f"Warning: {manifest.also_in_validation:,} of {len(validation):,} validation sentences are also in the "
            "training data, so validation scores will be too high."
        )
    return Prepared(store, [Share(tally.kept, corpus.weight) for corpus, tally in described], "\n".join(lines))


def read_manifest(folder: Path) -> Manifest | None:
    try:
        return msgspec.convert(json.loads((folder / MANIFEST).read_bytes()), Manifest)
    except (OSError, ValueError):
        return None


def _checksums(folder: Path) -> dict[str, int]:
    checksums = {}
    for name in STORE_FILES:
        if (folder / name).is_file():
            checksums[name] = 0
            with (folder / name).open("rb") as file:
                while block := file.read(2**20):
                    checksums[name] = zlib.crc32(block, checksums[name])
    return checksums


def _lengths(side: Side) -> str:
    return f"mean {np.mean(side.lengths):.1f}, longest {np.max(side.lengths)}"
