"""Names the two columns that a table gains."""

import itertools
from collections.abc import Iterable

NAMES = ("translation", "flags")


class NewColumns:
    def __init__(self) -> None:
        self._taken: set[str] = set()

    def avoid(self, names: Iterable[str]) -> None:
        """Databases and --columns take no notice of letter case."""
        folded = (name.strip().casefold() for name in names)
        self._taken |= {name for name in folded if name.startswith(NAMES)}

    def names(self) -> list[str]:
        """Both get the same number, if either needs one."""
        numbered = ([f"{name}_{number}" for name in NAMES] for number in itertools.count(2))
        return next(names for names in itertools.chain([list(NAMES)], numbered) if self._taken.isdisjoint(names))
