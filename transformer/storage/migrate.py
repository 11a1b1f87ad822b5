"""Turns a folder of an earlier format version into today's form, as it is read. No other module knows those formats.

Version 1 is release 0.1's, and version 2 is release 0.2's. Release 0.2 also wrote the number 1 on folders that
release 0.1 could read, so each step below looks at the fields that a folder has, and not at its number.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformer.data.store import MANIFEST, Side, open_store, store_checksums
from transformer.text.normalize import INVISIBLE_CHARACTERS, MARKS, CorpusStatistics, corpus_statistics
from transformer.tokenizers.base import Tokenizer
from transformer.tokenizers.bpe import RESERVED_TOKENS, BpeTokenizer

SAMPLED_SOURCES, SAMPLED_SPAN = 4000, 2**20  # The sample is spread evenly over the first SAMPLED_SPAN sources.
# Release 0.1 and later releases read different pairs from files with these suffixes.
READ_DIFFERENTLY = (".tmx", ".po", ".pot", ".xlf", ".xliff")


def recover_statistics(folder: Path, tokenizer: Tokenizer, prefix: str) -> CorpusStatistics | None:
    """Release 0.1 stored no statistics of the sources. Estimate them from `data/`, or else from the vocabulary."""
    if not isinstance(tokenizer, BpeTokenizer):
        return None
    if sources := _sample_sources(folder / "data", tokenizer.size):
        return corpus_statistics(tokenizer.decode(ids).removeprefix(prefix) for ids in sources)
    return statistics_from_vocabulary(map(tokenizer.piece, range(RESERVED_TOKENS, tokenizer.size)))


def _sample_sources(data: Path, vocab_size: int) -> list[list[int]]:
    """Sample the stored sources. The sample is empty if the token store is missing or clearly damaged."""
    try:
        sources = open_store(data, vocab_size).source
    except (OSError, ValueError):
        return []
    side = Side(sources.tokens, sources.lengths[:SAMPLED_SPAN])
    sample = [side.sentence(index) for index in range(0, len(side.lengths), len(side.lengths) // SAMPLED_SOURCES + 1)]
    return sample if all(ids and min(ids) > 0 and max(ids) < vocab_size for ids in sample) else []


def statistics_from_vocabulary(tokens: Iterable[str]) -> CorpusStatistics:
    """Estimate the statistics from tokens, which show the corpus's punctuation but not its frequency or its side."""
    tokens = list(tokens)
    marks = {
        token: 1 for token in tokens if token in MARKS and token not in INVISIBLE_CHARACTERS and not token.isspace()
    }
    marks |= {"\u200c": 1} if "\u200c" in tokens and "ی" in tokens else {}  # Persian needs its non-joiner.
    if "'" in marks:
        marks["'"] = 2
    merged = [token for token in tokens if len(token) > 1]
    numbers = sum(token.strip().isdigit() for token in merged)
    return CorpusStatistics(1, int(numbers > len(merged) / 50), marks)


def migrate_record(folder: Path, record: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    """Add the fields of version 3 to the `training` part of `config.json`."""
    from_first_release = record.get("reading_rules", 1) == 1
    checksums = _data_checksums(folder / "data", record["identities"]["training_data"], model)
    if checksums is None and from_first_release and _is_read_differently(record["settings"]):
        checksums = {}  # None would let the run go on with new data of the same size. No data matches this.
    settings = record["settings"]
    if not settings["init_from"]:
        settings = {name: model[name] for name in ("activation", "positions")} | settings  # Release 0.1 had no choice.
    return record | {"settings": settings, "normalizes_sources": not from_first_release, "data_checksums": checksums}


def _data_checksums(data: Path, fingerprints: list[str], model: dict[str, Any]) -> dict[str, int] | None:
    """Return the checksums of the tokens that the run was trained on, or None if `data/` no longer holds them."""
    try:
        manifest = json.loads((data / MANIFEST).read_bytes())
        if manifest["key"][: len(fingerprints)] != fingerprints:
            return None
        if manifest.get("checksums"):
            return manifest["checksums"]
        # Release 0.1 stored only the files' sizes. A zeroed region shows up as a sentence without its end token.
        has_sizes = all((data / name).stat().st_size == size for name, size in manifest["sizes"].items())
        store = open_store(data, model["vocab_size"])
        last_tokens = [side.tokens[side.lengths.cumsum() - 1] for side in (store.source, store.target)]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    has_lengths = store.source.lengths.all() and store.target.lengths.all()
    has_ends = all((last == model["end_id"]).all() for last in last_tokens)
    return store_checksums(data) if has_sizes and has_lengths and has_ends else None


def _is_read_differently(settings: dict[str, Any]) -> bool:
    corpora = [settings["train"], *(table["train"] for table in settings["corpus"])]
    names = [name for files in corpora for name in ([files] if isinstance(files, str) else files)]
    return any(suffix in READ_DIFFERENTLY for name in names for suffix in Path(name.lower()).suffixes)
