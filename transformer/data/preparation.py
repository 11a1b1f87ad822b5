"""Turns the named files into a token store in the run's folder, or finds that it is already there."""

import json
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from transformer.atomic import write_json
from transformer.data.batches import Share
from transformer.data.corpus import AnyCorpus, Corpus, Pair, PairEncoder, Tally, tokenise_corpora, whole_pairs
from transformer.data.store import Side, TokenStore, open_store
from transformer.errors import TransformerError


@dataclass(frozen=True)
class Manifest:
    """Written last, so that it stands only beside a whole store."""

    key: list[str]
    tallies: list[Tally]
    also_in_validation: int
    sizes: dict[str, int]


@dataclass(frozen=True)
class Prepared:
    store: TokenStore
    shares: list[Share]
    report: str


@dataclass(frozen=True)
class ValidationSet:
    pairs: list[Pair]
    store: TokenStore  # Those within the length limit.
    report: str


def read_validation(corpus: Corpus, training: AnyCorpus) -> tuple[list[Pair], Tally]:
    """Named fields follow the training data's direction, in whatever order this file has them."""
    if corpus.columns is None and (names := training.read().names):
        own = corpus.read().names or ()
        if [name.casefold() for name in own[::-1]] == [name.casefold() for name in names]:
            corpus = msgspec.structs.replace(corpus, columns=own[::-1])
    tally = Tally()
    return list(whole_pairs(corpus, tally)), tally


def encode_validation(name: str, pairs: list[Pair], tally: Tally, encode: PairEncoder) -> ValidationSet:
    store = TokenStore.of(*encode(pairs, tally))
    if not len(store):
        raise TransformerError(tally.describe(name).splitlines()[0])
    return ValidationSet(pairs, store, tally.describe(name))


def prepare(
    folder: Path,
    corpora: tuple[AnyCorpus, ...],
    identities: list[str],
    encode: PairEncoder,
    held_out: list[Pair],
) -> Prepared:
    key = [*identities, encode.tokenizer.identity(), encode.prefix, str(encode.max_length)]
    manifest = _read_manifest(folder)
    lines = []
    if manifest and manifest.key == key and manifest.sizes == _sizes(folder):
        lines.append(f"Reusing the prepared data in {folder}.")
    else:
        (folder / "manifest.json").unlink(missing_ok=True)
        tallies, overlap = tokenise_corpora(corpora, encode, (source for source, _ in held_out), folder)
        manifest = Manifest(key, tallies, overlap, _sizes(folder))
        write_json(folder / "manifest.json", manifest)

    store = open_store(folder, encode.tokenizer.size)
    described = list(zip(corpora, manifest.tallies, strict=True))
    lines += [tally.describe(corpus.name) for corpus, tally in described]
    lines.append(f"Tokens in a sentence: source {_lengths(store.source)}; target {_lengths(store.target)}.")
    if manifest.also_in_validation:
        lines.append(
            f"Warning: {manifest.also_in_validation:,} of {len(held_out):,} validation sentences are also in the "
            "training data, so validation scores will be too high."
        )
    return Prepared(store, [Share(tally.kept, corpus.weight) for corpus, tally in described], "\n".join(lines))


def _read_manifest(folder: Path) -> Manifest | None:
    try:
        return msgspec.convert(json.loads((folder / "manifest.json").read_bytes()), Manifest)
    except (OSError, ValueError):
        return None


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.suffix in (".tokens", ".lengths")}


def _lengths(side: Side) -> str:
    return f"mean {np.mean(side.lengths):.1f}, longest {np.max(side.lengths)}"
