"""Reads many files as one corpus. Each shard is a file of pairs, or two aligned files."""

import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from transformer.errors import TransformerError
from transformer.formats.base import Table
from transformer.formats.detect import holds_pairs
from transformer.formats.lines import InputFile, describe_files, display_name, is_stream
from transformer.formats.names import is_language, names_language, normalize_name, role
from transformer.formats.paths import in_order, relative_parts, without_compression
from transformer.iterators import CHUNK_CHARACTERS, chunked_by_size
from transformer.parallel.workers import stream_from_workers
from transformer.terminal import excerpts

Shard = tuple[str, ...]
Languages = tuple[str | None, str | None]
# It takes a shard, and any columns to read in place of those that it would choose.
ShardReader = Callable[[Shard, Sequence[str] | None], Table]
# A side's tag is a whole suffix or folder, as in a.zh-CN and en/a.txt, or else a word, as in src-train.txt.
TAG_SEPARATORS = (r"[./]", r"[./_-]")
MIN_BYTES_FOR_WORKERS = 2**22
MAX_READERS = 8  # The process that takes the rows can't keep up with more.
SEVERAL_CORPORA = "To train on files of several layouts, give each a [[corpus]] in --config."


class NeedsLanguages(TransformerError):
    """Files could be read in several ways, among which the source's and the target's language would choose."""


def are_tables(files: Sequence[str], encoding: str | None) -> bool:
    """Whether two files are two shards of pairs, and not the two sides of one."""
    if any(map(is_stream, files)):
        return False
    verdicts = [holds_pairs(InputFile(file, encoding)) for file in files]
    return True in verdicts and False not in verdicts


def group_shards(
    files: Sequence[str], encoding: str | None, languages: Languages, source_is_first: bool
) -> list[Shard]:
    """Sort the files, and pair up those that hold one side each. `source_is_first` tells whether their order counts."""
    verdicts: dict[str, bool | None] = {}
    examples = {}
    for file in files:
        # One file stands for all that end as it does, since opening thousands would be slow.
        ending = re.sub(r"\d", "", os.path.basename(file)).partition(".")[2]
        if verdicts.get(ending) is None:
            verdicts[ending] = is_stream(file) or holds_pairs(InputFile(file, encoding))
            examples[verdicts[ending]] = display_name(file)
    if False not in examples:
        return [(file,) for file in in_order(files)]
    if True in examples:
        raise TransformerError(
            f"{examples[True]}: holds pairs, but {examples[False]} holds one side. {SEVERAL_CORPORA}"
        )
    pairs = _pair_up(files, languages, source_is_first)
    return [(source, pairs[source]) for source in in_order(pairs)]


def _pair_up(files: Sequence[str], languages: Languages, source_is_first: bool) -> dict[str, str]:
    """Map each file of sources to its file of targets."""
    if not (by_tag := _by_side_tag(files)):
        raise TransformerError(
            f"{describe_files(files)}: these hold one side each, but their names don't pair up. "
            "Name aligned files alike but for the language, as in a.en a.de b.en b.de."
        )
    source, target = (by_tag[tag] for tag in _direction(list(by_tag), languages, source_is_first, files))
    for key in sorted(source.keys() ^ target.keys()):
        raise TransformerError(
            f"{display_name(source.get(key) or target[key])}: holds one side of a corpus, but no file has the other."
        )
    return {source[key]: target[key] for key in source}


def has_side_tags(files: Sequence[str]) -> bool:
    """Whether the files' names say that they are of several languages or sides."""
    return bool(_by_side_tag(files))


def _by_side_tag(files: Sequence[str]) -> dict[str, dict[tuple[str, ...], str]]:
    """Map each side's tag to its files, whose keys are the rest of their names."""
    names = [without_compression("/".join(parts)) for parts in relative_parts(files)]
    candidates = []
    for separators in TAG_SEPARATORS:
        words = [re.split(separators, name)[::-1] for name in names]
        for position in range(min(map(len, words))):
            by_tag: dict[str, dict[tuple[str, ...], str]] = {}
            for file, each in zip(files, words, strict=True):
                by_tag.setdefault(each[position], {})[*each[:position], *each[position + 1 :]] = file
            candidates.append(by_tag)
    usable = [each for each in candidates if len(each) > 1 and sum(map(len, each.values())) == len(files)]
    named = [each for each in usable if sum(map(_names_a_side, each)) > 1]
    # Other tags count only as the last suffix, as in a.complex and a.simple.
    suffixes = [each for each in usable[:1] if each is candidates[0] and len(each) == 2 and all(map(str.isalpha, each))]
    return next(iter(named or suffixes), {})


def _names_a_side(tag: str) -> bool:
    return not any(map(str.isdigit, tag)) and (is_language(tag) or bool(role(tag)))


def _direction(tags: list[str], languages: Languages, source_is_first: bool, files: Sequence[str]) -> Sequence[str]:
    """Return the source's tag and the target's."""
    source, target = ([tag for tag in tags if names_language(tag, code)] for code in languages)
    if len(tags) == 2 and bool(source) != bool(target):
        source, target = (known or [tag for tag in tags if tag not in source + target] for known in (source, target))
    if len(source) == len(target) == 1 and source != target:
        return source + target
    if len(tags) == 2 and role(tags[0]) * role(tags[1]) < 0:
        return sorted(tags, key=role, reverse=True)
    if len(tags) == 2 and source_is_first:
        return tags
    raise NeedsLanguages(
        f"{describe_files(files)}: these are aligned files for {excerpts(tags)}. Choose the direction with "
        "--source-language and --target-language, or list the files, each source before its target."
    )


def read_shards(shards: Sequence[Shard], read: ShardReader, workers: int = 1) -> Table:
    """Join the rows of all the shards. With several workers, `read` must be picklable, and the table has no records."""
    if len(shards) == 1:
        return read(shards[0], None)
    files = [file for shard in shards for file in shard]
    for path in filter(is_stream, files):
        raise TransformerError(f"{display_name(path)}: one of several shards must be a real file.")
    # The first shard with text decides the columns, since an empty one may have none.
    for first in shards:
        if any(map(any, (table := read(first, None)).rows)):
            break
    read_one = functools.partial(_read_like, first=first, names=table.names, read=read)
    skipped, warnings = Counter[str](), list[str]()
    row: tuple[str, ...] = ()

    def rows() -> Iterator[tuple[str, ...]]:
        nonlocal table, row
        for shard in shards:
            table = read_one(shard)
            for row in table.rows:  # noqa: UP028
                yield row
            skipped.update(table.skipped)
            warnings.extend(table.warnings())

    def record() -> dict[str, Any]:
        return table.record() if table.record else dict(zip(table.names or ("source", "target"), row, strict=False))

    def rows_from_workers() -> Iterator[tuple[str, ...]]:
        for part in stream_from_workers(functools.partial(_in_parts, read_one), shards, min(workers, MAX_READERS)):
            yield from part.rows
            skipped.update(part.skipped)
            warnings.extend(part.warnings)

    # A worker would lack any credentials and file systems that the program has given to fsspec.
    if workers > 1 and all(map(os.path.isfile, files)) and sum(map(os.path.getsize, files)) >= MIN_BYTES_FOR_WORKERS:
        return Table(table.names, rows_from_workers(), skipped, lambda: warnings)
    return Table(table.names, rows(), skipped, lambda: warnings, record if table.record else None)


class _Part(NamedTuple):
    rows: list[tuple[str, ...]]
    skipped: Counter[str]
    warnings: list[str]


def _in_parts(read: Callable[[Shard], Table], shard: Shard) -> Iterator[_Part]:
    table = read(shard)
    for rows in chunked_by_size(table.rows, lambda row: sum(map(len, row)) + 1, CHUNK_CHARACTERS):
        yield _Part(rows, Counter(), [])
    yield _Part([], table.skipped, table.warnings())


def _read_like(shard: Shard, first: Shard, names: tuple[str, ...] | None, read: ShardReader) -> Table:
    """Read a shard in the direction of the `first`, whose columns have these names. Its warnings name the shard."""
    table, name = read(shard, None), display_name(shard[0])
    if not _same_columns(table.names, names):
        if table.names and names and _same_columns(table.names[::-1], names):
            table = read(shard, table.names[::-1])
        elif any(map(any, table.rows)):
            own, expected = (f"the columns {excerpts(each)}" if each else "no header" for each in (table.names, names))
            raise TransformerError(f"{name}: has {own}, but {display_name(first[0])} has {expected}. {SEVERAL_CORPORA}")
        else:
            table = read(shard, None)
    warnings = table.warnings
    return replace(table, warnings=lambda: [each if name in each else f"{name}: {each}" for each in warnings()])


def _same_columns(names: Sequence[str] | None, others: Sequence[str] | None) -> bool:
    """An instruction is one column, whether or not a shard has inputs to join to it."""
    if not names or not others:
        return not names and not others
    fields = [[set(map(normalize_name, name.split(" + "))) for name in each] for each in (names, others)]
    return all(own & other for own, other in zip(*fields, strict=True))
