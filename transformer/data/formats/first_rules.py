"""Reading rules 1, where they differ from today's. A run that began under them must go on over the same pairs."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from transformer.data.formats import tmx
from transformer.data.formats.columns import Table, choose
from transformer.data.formats.delimited import read_tsv
from transformer.data.formats.inline import pieces
from transformer.data.formats.suffixes import PO, XLIFF, reader_for
from transformer.data.formats.units import FIRST_UNITS, Unit
from transformer.data.formats.xml_stream import Element, elements
from transformer.data.lines import InputFile, check_text


class FirstRulesFile(InputFile):
    """A URL's query is part of its name, and markup and CR line ends before an LF are text."""

    @property
    def stored_name(self) -> PurePosixPath:
        return PurePosixPath(self.path.lower())

    def lines(self) -> Iterator[str]:
        return self.split_at_lf()


def read_table(file: FirstRulesFile, columns: Sequence[str] | None) -> Table:
    """The suffixes of PO and XLIFF mean TSV, like any unknown one."""
    differing = {".tmx": _read_tmx, **dict.fromkeys(PO + XLIFF, read_tsv)}
    return (differing.get(file.suffix) or reader_for(file) or read_tsv)(file, columns, 2)


def _read_tmx(file: InputFile, columns: Sequence[str] | None, count: int) -> Table:
    """Each column is exactly one language tag, and a formatting code leaves no space."""
    units = map(_source_first, tmx.tmx_units(elements(file, "TMX", tmx.ELEMENTS, any_root=True), file.name, _joined))
    head = list(itertools.islice(units, FIRST_UNITS))
    if not head:
        return Table(None, iter([]))
    names = choose(columns, list(dict.fromkeys(tag for unit in head for tag in unit)), count, file.name)
    return Table(names, (tuple(unit.get(name) or "" for name in names) for unit in itertools.chain(head, units)))


def _source_first(unit: Unit) -> dict[str, str | None]:
    return dict(sorted(unit.texts.items(), key=lambda item: item[0] != unit.source_tag))


def _joined(segment: Element, where: str) -> str:
    return check_text("".join(filter(None, pieces(segment, where))), where)
