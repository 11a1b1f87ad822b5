"""The corpora and validation sets that training reads, and the counts of the pairs that it keeps and skips."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from transformer.data.demo import demo_pairs
from transformer.data.layout import DataFiles, Split, find_split, find_texts, validation_beside, validation_files
from transformer.data.store import SIDES
from transformer.errors import TransformerError
from transformer.formats.base import Table
from transformer.formats.columns import ReadOptions
from transformer.formats.detect import read_pairs, read_sources
from transformer.formats.lines import InputFile, check_text, describe_files, fingerprint, is_stream
from transformer.formats.shards import Languages, Shard, read_shards
from transformer.iterators import CHUNK_CHARACTERS, chunked_by_size
from transformer.settings import Positive, check_settings
from transformer.terminal import excerpt, plural

DEMO = "demo:"  # "demo:train" and "demo:valid" can be given in place of a path.
PROMPT_SETTINGS = ("prefix", "source_language", "target_language")
MAX_CHARACTERS_LISTED = 10  # A message lists at most this many characters.
SET_NAME = re.compile(r"\w[\w.-]*")
UNNAMED_SET, HELD_OUT_SET = "valid", "held_out"

Pair = tuple[str, ...]


class CorpusTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A `[[corpus]]` table, whose missing keys default to the run's settings."""

    train: tuple[str, ...] | str
    weight: Positive = 1.0
    columns: tuple[str | int, ...] | None = None
    encoding: str | None = None
    prefix: str | None = None
    source_language: str | None = None
    target_language: str | None = None

    @property
    def prompt(self) -> dict[str, str]:
        return prompt_settings(self)


class Corpus(CorpusTable, frozen=True):
    """A corpus in files, or the demo, with all that decides how it is read."""

    source_template: str | None = None
    task: str | None = None
    languages: Languages = (None, None)  # They choose among the columns and files that are named for languages.
    split: Split = "train"  # This part is read, if the paths hold several.

    def for_task(self, task: str | None) -> "Corpus":
        return msgspec.structs.replace(self, task=task)

    @property
    def paths(self) -> tuple[str, ...]:
        """The files, folders and patterns, as they were given."""
        return (self.train,) if isinstance(self.train, str) else self.train

    @property
    def name(self) -> str:
        return describe_files(self.paths)

    @property
    def is_demo(self) -> bool:
        return self.name in (DEMO + "train", DEMO + "valid")

    def find_files(self) -> DataFiles:
        """Folders are listed anew each time, so that a change in them is noticed."""
        return find_split(self.paths, self.split, *self._how_to_find)

    def validation_files(self) -> tuple[str, ...]:
        """The validation split that lies beside this training data, if there is one."""
        return validation_beside(self.paths, *self._how_to_find)

    @property
    def _how_to_find(self) -> tuple[str | None, Languages, bool]:
        return self.encoding, self.languages, self.source_template is not None

    def read(self, workers: int = 1) -> Table:
        return read_shards(self.find_files().shards, self.read_shard, workers)

    def read_shard(self, shard: Shard, columns: Sequence[str] | None = None, whole_records: bool = False) -> Table:
        if self.is_demo:
            return Table(None, iter(demo_pairs(self.name.removeprefix(DEMO))))
        columns = columns or (tuple(map(str, self.columns)) if self.columns else None)
        settings = self.encoding, self.source_template, self.task
        return read_pairs(shard, columns, *settings, languages=self.languages, whole_records=whole_records)

    def identity(self) -> str:
        """Return a fingerprint of the contents and of how they are read. Moving the files leaves it the same."""
        if self.is_demo:
            return self.name
        for path in filter(is_stream, self.paths):
            raise TransformerError(f"{path}: training reads its data more than once, so it needs a real file.")
        with ThreadPoolExecutor() as threads:
            contents = list(threads.map(fingerprint, self.find_files().files))
        columns = [str(column).casefold() for column in self.columns or ()]
        return " ".join([*contents, *columns, self.encoding or "", str(self.weight)])


class TextCorpus(Corpus, frozen=True):
    """Plain text for pre-training. Each line or cell is the source of a pair that has no target."""

    def find_files(self) -> DataFiles:
        return find_texts(self.paths, self.split)

    def validation_files(self) -> tuple[str, ...]:
        return tuple(validation_files(self.paths))

    def read_shard(self, shard: Shard, columns: Sequence[str] | None = None, whole_records: bool = False) -> Table:
        columns = columns or list(map(str, self.columns or ())) or None
        options = ReadOptions(plain_text=True)
        table = read_sources(InputFile(shard[0], self.encoding, line_limit=options.text_limit), columns, 1, options)
        return replace(table, rows=((text, "") for row in table.rows for text in row), record=None)


class PairsInMemory:
    """A corpus that was handed to `train` as pairs of texts."""

    name, weight, columns = "the pairs in memory", 1.0, None

    def __init__(self, pairs: Iterable[Sequence[str]]) -> None:
        if isinstance(pairs, str | bytes | os.PathLike | Mapping):
            raise TransformerError("pairs takes a list of (source, target). A file is named by the setting train.")
        self.prompt: dict[str, str] = {}
        self._pairs = [_validate_pair(pair, f"Pair {number}") for number, pair in enumerate(pairs, 1)]

    def for_task(self, _: str | None) -> "PairsInMemory":
        return self

    def read(self, _: int = 1) -> Table:
        return Table(None, iter(self._pairs))

    def identity(self) -> str:
        digest = hashlib.sha256()
        for pair in self._pairs:
            digest.update(msgspec.json.encode(pair))
        return digest.hexdigest()


AnyCorpus = Corpus | PairsInMemory


def in_chunks(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    return chunked_by_size(pairs, lambda pair: len(pair[0]) + len(pair[1]), CHUNK_CHARACTERS)


def main_corpus(corpora: Sequence[AnyCorpus]) -> AnyCorpus:
    """The corpus whose prompt is stored. It is one without its own prompt, and so not tagged back-translations."""
    return next((corpus for corpus in corpora if not corpus.prompt), corpora[0])


def prompt_settings(settings: object) -> dict[str, str]:
    """Return the prefix and the two languages, leaving out any that are not set."""
    return {name: getattr(settings, name) for name in PROMPT_SETTINGS if getattr(settings, name) is not None}


def _validate_pair(pair: Sequence[str], where: str) -> Pair:
    if isinstance(pair, str | Mapping | Set) or not isinstance(pair, Collection) or len(pair) != 2:
        raise TransformerError(f"{where} is not a source and a target: {repr(pair)[:200]}")
    return tuple(str(check_text(text, f"{where}'s {side}")) for side, text in zip(SIDES, pair, strict=True))


@dataclass
class PairCounts:
    """Counts what happens to a corpus's pairs, so that none is dropped silently. It is stored in the manifest."""

    kept: int = 0
    skipped: dict[str, int] = field(default_factory=dict)  # The keys are reasons.
    direction: tuple[str, ...] | None = None  # These are the names of the source and target columns.
    first: Pair | None = None
    warnings: list[str] = field(default_factory=list)
    cut: int = 0  # This counts the kept pairs whose source was cut at the length limit.
    multiline: int = 0  # This counts the kept pairs whose target has a line break.
    indented: int = 0  # This counts those whose target has a tab or an indented line.
    lossy: int = 0  # This counts the kept pairs with text that an imported vocabulary can't encode.
    lost: dict[str, int] = field(default_factory=dict)  # This counts each character that can't be encoded.
    files: list[str] = field(default_factory=list)  # These lines say which files of a folder were read.
    unit: str = "pair"
    sequences: int = 0  # Texts are joined and cut into this many sequences, each of which becomes a pair.

    def skip(self, reason: str, count: int = 1) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + count

    def counts(self, name: str) -> str:
        skipped = "".join(f"; skipped {count:,} {reason}" for reason, count in self.skipped.items())
        return f"{name}: read {plural(self.kept + sum(self.skipped.values()), self.unit)}, kept {self.kept:,}{skipped}."

    def describe(self, name: str) -> str:
        lines = [self.counts(name), *(f"  {line}" for line in self.files)]
        title, separator, sides = ("Direction", " → ", 2) if self.unit == "pair" else ("Columns", ", ", 1)
        if self.direction:
            lines.append(f"  {title}: {separator.join(map(excerpt, self.direction))} (--columns chooses another).")
        if self.first:
            lines.append(f"  First {self.unit}: {' → '.join(repr(text[:200]) for text in self.first[:sides])}")
        if self.sequences:
            lines.append(f"  The texts were joined, and cut into {plural(self.sequences, 'sequence')}.")
        lines += [f"  Warning: {warning}" for warning in self.warnings]
        if self.lossy:
            most_common = " ".join(character for character, _ in Counter(self.lost).most_common(MAX_CHARACTERS_LISTED))
            lines.append(
                f"  Warning: {self.lossy:,} of the {self.kept:,} {self.unit}s ({self.lossy / self.kept:.1%}) lose text "
                f"that the model's vocabulary lacks. The most common lost characters: {most_common}"
            )
        return "\n".join(lines)


def nonempty_pairs(corpus: AnyCorpus, tally: PairCounts, workers: int = 1) -> Iterator[Pair]:
    """Yield the pairs that have text on both sides, or the plain texts, and count the others in `tally`."""
    table = corpus.read(workers)
    is_text = isinstance(corpus, TextCorpus)
    tally.direction, tally.unit = table.names, "text" if is_text else "pair"
    tally.files = corpus.find_files().describe() if isinstance(corpus, Corpus) else []
    for source, target in table.rows:
        if source.strip() and (is_text or target.strip()):
            tally.first = tally.first or (source, target)
            yield source, target
        elif source.strip() or target.strip():
            tally.skip("with an empty side")
    for reason, count in table.skipped.items():
        tally.skip(reason, count)
    tally.warnings += table.warnings()
    if tally.first is None:
        skipped = "".join(f" Skipped {count:,} {reason}." for reason, count in tally.skipped.items())
        reason = "" if is_text else " No pair has text on both sides."
        raise TransformerError(f"{corpus.name}: the corpus is empty.{reason}{skipped}")


class ValidSet(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A validation set. It is a `[[valid]]` table, whose missing keys default to the training data's settings."""

    files: tuple[str, ...] | str
    name: str = ""
    columns: tuple[str | int, ...] | None = None
    encoding: str | None = None
    prefix: str | None = None
    source_language: str | None = None
    target_language: str | None = None

    @property
    def corpus(self) -> Corpus:
        return Corpus(self.files, 1.0, self.columns, self.encoding, split="validation")

    @property
    def prompt(self) -> dict[str, str]:
        """The decoding options that this set overrides."""
        return prompt_settings(self)


def normalize_valid_setting(valid: Any, origin: str = "") -> Any:
    """Turn the setting `valid` into a list, and check its tables. It may also be one path, or sets keyed by name."""
    if isinstance(valid, Mapping):
        valid = [valid] if "files" in valid else [_set_table(name, value) for name, value in valid.items()]
    if isinstance(valid, str | os.PathLike):
        return [valid]
    if not isinstance(valid, list | tuple):
        return valid
    return [_validate_set_table(entry, origin) if isinstance(entry, Mapping) else entry for entry in valid]


def parse_valid_sets(entries: Sequence[str | ValidSet]) -> tuple[ValidSet, ...]:
    """Parse tables, and the arguments of --valid: FILE, NAME=FILE, NAME=SOURCE,TARGET and NAME.KEY=VALUE."""
    sets: list[ValidSet] = []
    for entry in entries:
        if isinstance(entry, ValidSet):
            sets.append(entry)
            continue
        name, equals, value = entry.partition("=")
        set_name, _, key = name.rpartition(".")
        if not (equals and SET_NAME.fullmatch(name)) or os.path.exists(entry):
            last = sets.pop() if sets else ValidSet(())
            sets.append(msgspec.structs.replace(last, files=(*last.corpus.paths, entry)))
        elif set_name and (key := key.replace("-", "_")) in ("columns", "encoding", *PROMPT_SETTINGS):
            if set_name not in (names := [each.name for each in sets]):
                raise TransformerError(f"--valid {name}=… must follow {set_name}=FILE.")
            index, setting = names.index(set_name), tuple(value.split(",")) if key == "columns" else value
            sets[index] = msgspec.structs.replace(sets[index], **{key: setting})
        else:
            sets.append(ValidSet(_set_files(value), name))
    _check_valid_sets(sets)
    return tuple(sets)


def _set_table(name: Any, value: Any) -> Mapping[str, Any]:
    return {"name": name} | (dict(value) if isinstance(value, Mapping) else {"files": value})


def _validate_set_table(table: Mapping[str, Any], origin: str) -> dict[str, Any]:
    where = f"{origin}: [[valid]]" if origin else "[[valid]]"
    if "files" not in table:
        raise TransformerError(f'{where}: each set needs its files, as in files = "dev.tsv".')
    return check_settings(ValidSet, {str(key).replace("-", "_"): value for key, value in table.items()}, where)


def _set_files(value: str) -> tuple[str, ...]:
    """Split SOURCE,TARGET, unless the comma is part of a file's name or of a URL."""
    is_one_path = os.path.exists(os.path.expanduser(value)) or value.count("://") == 1
    return (value,) if is_one_path else tuple(value.split(","))


def _check_valid_sets(sets: Sequence[ValidSet]) -> None:
    names = [each.name or UNNAMED_SET for each in sets]
    for index, (each, name) in enumerate(zip(sets, names, strict=True)):
        paths = each.corpus.paths
        if not paths or not all(paths):
            raise TransformerError(f"The validation set {name} needs its files, as in --valid {name}=a.en,a.de")
        if index and not each.name:
            raise TransformerError(f"The validation set {each.corpus.name} needs a name, since it isn't the first.")
        if not SET_NAME.fullmatch(name):
            raise TransformerError(f"A validation set can't be named {name!r}. Use letters, digits, _, - and dots.")
        if name in names[:index]:
            raise TransformerError(f"Two validation sets are named {name}.")
