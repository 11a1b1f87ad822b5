"""The corpora that training may be given: files, the demo, or pairs in memory."""

import hashlib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence, Set

import msgspec

from transformer.data.demo import demo_pairs
from transformer.data.formats.columns import Table
from transformer.data.lines import check_text, fingerprint, is_stream
from transformer.data.readers import READING_RULES, read_pairs
from transformer.data.store import SIDES
from transformer.errors import TransformerError
from transformer.settings import Positive

Pair = tuple[str, ...]
DEMO = "demo:"  # "demo:train" stands where a path would.
TASK = ("prefix", "source_language", "target_language")


class Corpus(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A `[[corpus]]` table. What it leaves out is as in the run's own settings."""

    train: tuple[str, ...] | str
    weight: Positive = 1.0
    columns: tuple[str | int, ...] | None = None
    encoding: str | None = None
    prefix: str | None = None
    source_language: str | None = None
    target_language: str | None = None

    @property
    def task(self) -> dict[str, str]:
        return given_task(self)

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.train,) if isinstance(self.train, str) else self.train

    @property
    def name(self) -> str:
        return " and ".join(self.paths)

    @property
    def is_demo(self) -> bool:
        return self.name in (DEMO + "train", DEMO + "valid")

    def read(self, rules: int = READING_RULES) -> Table:
        if self.is_demo:
            return Table(None, iter(demo_pairs(self.name.removeprefix(DEMO))))
        return read_pairs(self.paths, tuple(map(str, self.columns)) if self.columns else None, self.encoding, rules)

    def identity(self) -> str:
        """Changes with the contents and how they are read, but not with the files' place."""
        if self.is_demo:
            return self.name
        for path in filter(is_stream, self.paths):
            raise TransformerError(f"{path}: training reads its data more than once, so it needs a real file.")
        columns = [str(column).casefold() for column in self.columns or ()]
        return " ".join([*map(fingerprint, self.paths), *columns, self.encoding or "", str(self.weight)])


class PairsInMemory:
    """A corpus that was handed to `train` as pairs of texts."""

    name, weight, columns = "the pairs in memory", 1.0, None

    def __init__(self, pairs: Iterable[Sequence[str]]) -> None:
        if isinstance(pairs, str | bytes | os.PathLike | Mapping):
            raise TransformerError("pairs takes a list of (source, target). A file is named by the setting train.")
        self.task: dict[str, str] = {}
        self._pairs = [_checked_pair(pair, f"Pair {number}") for number, pair in enumerate(pairs, 1)]

    def read(self, rules: int = READING_RULES) -> Table:
        return Table(None, iter(self._pairs))

    def identity(self) -> str:
        digest = hashlib.sha256()
        for pair in self._pairs:
            digest.update(msgspec.json.encode(pair))
        return digest.hexdigest()


AnyCorpus = Corpus | PairsInMemory


def given_task(settings: object) -> dict[str, str]:
    """Those of the prefix and the two languages that are set."""
    return {name: getattr(settings, name) for name in TASK if getattr(settings, name) is not None}


def _checked_pair(pair: Sequence[str], where: str) -> Pair:
    if isinstance(pair, str | Mapping | Set) or not isinstance(pair, Collection) or len(pair) != 2:
        raise TransformerError(f"{where} is not a source and a target: {repr(pair)[:200]}")
    return tuple(str(check_text(text, f"{where}'s {side}")) for side, text in zip(SIDES, pair, strict=True))
