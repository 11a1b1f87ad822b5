"""Turns a folder of an earlier format version into today's form, as it is read. No other module knows those formats.

Version 1 is release 0.1's, and version 2 is release 0.2's. Release 0.2 also wrote the number 1 on folders that
release 0.1 could read, so each step below looks at the fields that a folder has, and not at its number.
"""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformer.buckets import on_local_disk
from transformer.data.corpus import Pair
from transformer.data.store import MANIFEST, STORE_FILES, Side, open_store, store_checksums
from transformer.data.tasks import SAMPLE_PAIRS, are_paragraphs, has_two_languages, task_of_pairs, task_of_prefix
from transformer.text.languages import same_language
from transformer.text.normalize import INVISIBLE_CHARACTERS, MARKS, CorpusStatistics, corpus_statistics
from transformer.tokenizers.base import Tokenizer
from transformer.tokenizers.bpe import RESERVED_TOKENS, BpeTokenizer

if TYPE_CHECKING:
    from transformer.storage.folder import FolderConfig, GenerationConfig

SAMPLED_SOURCES, SAMPLED_SPAN = 4000, 2**20  # The sample is spread evenly over the first SAMPLED_SPAN sources.
# Release 0.1 and later releases read different pairs from files with these suffixes.
READ_DIFFERENTLY = (".tmx", ".po", ".pot", ".xlf", ".xliff")


def migrate_generation_config(folder: Path, config: "FolderConfig", tokenizer: Tokenizer) -> "GenerationConfig":
    """Add the task, and the statistics that release 0.1 lacked. A saved copy of an imported model needs neither."""
    usage, is_ours = config.usage, isinstance(tokenizer, BpeTokenizer)
    if "task" in usage.options or not (config.training or config.family == "transformer"):
        return usage
    usage = replace(usage, options=usage.options | _recover_task(folder, usage, tokenizer))
    # Release 0.1 trained on sources as they were, so a model that doesn't translate gets them as they are.
    if is_ours and not usage.source_habits and usage.options["task"] != "generate":
        usage = replace(usage, source_habits=_recover_statistics(folder, usage, tokenizer))
    return usage


def _recover_task(folder: Path, usage: "GenerationConfig", tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the options that a new run would store, from the best evidence that the folder still has."""
    options = usage.options
    languages = options.get("source_language"), options.get("target_language")
    pairs = _sample_pairs(folder, usage, tokenizer, SAMPLE_PAIRS) or _held_out_pairs(folder)
    if asked := task_of_prefix(options.get("prefix", "")) or (usage.summarises and "summarize"):
        task = asked
    elif pairs:
        task = task_of_pairs(pairs, languages).task
    elif all(languages):
        task = "generate" if same_language(*languages) else "translate"
    elif isinstance(tokenizer, BpeTokenizer):
        task = "translate" if has_two_languages(_learnt_pieces(tokenizer)) else "generate"
    else:
        task = "translate" if tokenizer.languages or tokenizer.kind == "marian" else "generate"
    has_paragraphs = task == "translate" and are_paragraphs([source for source, _ in pairs], languages[0])
    return {"task": task} | ({"split_sentences": False} if has_paragraphs else {})


def _recover_statistics(folder: Path, usage: "GenerationConfig", tokenizer: Tokenizer) -> CorpusStatistics:
    """Estimate the statistics of the sources from `data/`, or else from the vocabulary."""
    if pairs := _sample_pairs(folder, usage, tokenizer, SAMPLED_SOURCES):
        return corpus_statistics(source for source, _ in pairs)
    return statistics_from_vocabulary(_learnt_pieces(tokenizer))


def _learnt_pieces(tokenizer: Tokenizer) -> list[str]:
    return list(map(tokenizer.piece, range(RESERVED_TOKENS, tokenizer.size)))


def _sample_pairs(folder: Path, usage: "GenerationConfig", tokenizer: Tokenizer, size: int) -> list[Pair]:
    """Sample the stored pairs. The sample is empty if the token store is missing or clearly damaged."""
    try:
        with on_local_disk(folder / "data", STORE_FILES) as data:
            store = open_store(data, tokenizer.size)
    except (OSError, ValueError):
        return []
    count = min(len(store.source.lengths), len(store.target.lengths), SAMPLED_SPAN)
    sides = [Side(side.tokens, side.lengths[:count]) for side in (store.source, store.target)]
    sample = [[side.sentence(index) for side in sides] for index in range(0, count, count // size + 1)]
    if not all(ids and ids[-1] == tokenizer.end_id and max(ids) < tokenizer.size for pair in sample for ids in pair):
        return []
    prefix = usage.options.get("prefix", "")
    pairs = [(tokenizer.decode(source).removeprefix(prefix), tokenizer.decode(target)) for source, target in sample]
    return [pair for pair in pairs if all(pair)]


def _held_out_pairs(folder: Path) -> list[Pair]:
    try:
        records = map(json.loads, (folder / "held_out.jsonl").read_bytes().splitlines()[:SAMPLE_PAIRS])
        return [(record["source"], record["target"]) for record in records]
    except (OSError, ValueError, LookupError, TypeError):
        return []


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
    with on_local_disk(folder / "data", (*STORE_FILES, MANIFEST)) as data:
        checksums = _data_checksums(data, record["identities"]["training_data"], model)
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
