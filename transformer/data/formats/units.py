"""Takes the chosen languages from translation units, as TMX and XLIFF hold them."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from transformer.data.formats.columns import Table, ambiguous, choose, folded, no_column
from transformer.data.formats.wording import Occurrences, listed

FIRST_UNITS = 1000  # Without names in --columns, the languages are looked for in these.


@dataclass(frozen=True)
class Unit:
    """One text in several languages."""

    line: int
    source_tag: str  # The language that the file declares as the source, if any.
    texts: dict[str, str | None]  # By language tag, in lower case. None stands for a translation yet to be made.
    has_alternatives: bool = False  # Whether it had several texts under one tag.


@dataclass
class _Column:
    language: str  # It takes this tag, and those that add to it: en takes en-gb.
    name: str  # The one such tag in the first units, or else the language.
    taken: Counter[str] = field(default_factory=Counter)  # How many texts it took from each tag.


def select_languages(units: Iterator[Unit], path: str, columns: Sequence[str] | None, count: int) -> Table:
    head = list(itertools.islice(units, FIRST_UNITS))
    if not head:
        return Table(None, iter([]))
    available = _languages(head)
    if columns is None:
        languages = choose(None, available, count, path)
    else:
        languages = tuple(
            choose([name], available, 1, path)[0] if name.isdecimal() else folded(name) for name in columns
        )
    selection = _Selection(path, languages, head)
    if len(head) < FIRST_UNITS:
        selection.check_all_found()
    rows = selection.rows(itertools.chain(head, units))
    return Table(selection.names, rows, selection.skipped, selection.warnings)


def _bare(tag: str) -> str:
    return tag.partition("-")[0]


def _within(language: str, tags: Iterable[str]) -> list[str]:
    return [tag for tag in tags if tag == language or tag.startswith(language + "-")]


def _languages(units: list[Unit]) -> list[str]:
    """The source first. A language's regional tags are one column, unless they stand side by side in a unit."""
    side_by_side = {
        language for unit in units for language, times in Counter(map(_bare, unit.texts)).items() if times > 1
    }
    source = units[0].source_tag
    tags = [tag for unit in units for tag in unit.texts]
    tags.sort(key=lambda tag: (tag != source, _bare(tag) != _bare(source)))
    return list(dict.fromkeys(tag if _bare(tag) in side_by_side else _bare(tag) for tag in tags))


def _script(tag: str) -> str | None:
    import langcodes  # Slow to import, and seldom needed.

    try:
        return langcodes.Language.get(tag).maximize().script
    except ValueError:  # Translation tools make up tags of their own.
        return None


class _Selection:
    """Takes each column's text from each unit, and keeps count of what it leaves."""

    def __init__(self, path: str, languages: Sequence[str], head: list[Unit]) -> None:
        self._path, self._languages = path, languages
        self._tags = {tag: None for unit in head for tag in unit.texts}  # All that were seen, in order.
        self._columns = []
        for language in languages:
            tags = self._candidates(language, self._tags)
            self._columns.append(_Column(language, tags[0] if len(tags) == 1 else language))
        self._alternatives = Occurrences()
        self.names = tuple(column.name for column in self._columns)
        self.skipped: Counter[str] = Counter()

    def rows(self, units: Iterator[Unit]) -> Iterator[tuple[str, ...]]:
        for unit in units:
            self._tags.update(dict.fromkeys(unit.texts))
            if unit.has_alternatives:
                self._alternatives.add(unit.line)
            texts = [text for column in self._columns if (text := self._text(column, unit)) is not None]
            if len(texts) < len(self._columns):
                self.skipped["without both languages" if len(self._columns) > 1 else "without that language"] += 1
                texts = [""] * len(self._columns)
            elif not any(map(str.strip, texts)):
                self.skipped["with no text"] += 1
            yield tuple(texts)
        self.check_all_found()

    def check_all_found(self) -> None:
        for language in self._languages:
            if not self._candidates(language, self._tags):
                raise no_column(language, list(self._tags), self._path)

    def warnings(self) -> list[str]:
        warnings = [
            f"{self._path} mixes {listed(list(column.taken))}, which are written in different scripts. "
            "--columns can name just one of them."
            for column in self._columns
            if len(column.taken) > 1 and len(set(map(_script, column.taken)) - {None}) > 1
        ]
        if self._alternatives.count:
            units = self._alternatives.describe("unit", "with several texts in one language")
            warnings.append(f"{self._path} has {units}. Only the last of those texts is read.")
        return warnings

    def _candidates(self, language: str, tags: Iterable[str]) -> list[str]:
        """With --columns en en-GB, en leaves en-gb to the other column."""
        return [tag for tag in _within(language, tags) if tag == language or tag not in self._languages]

    def _text(self, column: _Column, unit: Unit) -> str | None:
        tags = [column.name] if column.name in unit.texts else self._candidates(column.language, unit.texts)
        if len(tags) > 1:
            raise ambiguous(column.language, tags, f"{self._path}, line {unit.line}")
        if not tags:
            return None
        column.taken[tags[0]] += 1
        return unit.texts[tags[0]]
