"""Remembers millions of texts in 8 bytes each."""

from collections.abc import Hashable, Iterable

import numpy as np


def keys_of(items: Iterable[Hashable]) -> np.ndarray:
    """They hold only within this process. Among five million, two are the same by chance once in a million times."""
    return np.fromiter(map(hash, items), np.int64)


class KeySet:
    """Sorted arrays, each at least twice as long as the next, so that adding and finding both stay cheap."""

    def __init__(self) -> None:
        self._runs: list[np.ndarray] = []

    def __bool__(self) -> bool:
        return bool(self._runs)

    def has(self, keys: np.ndarray) -> np.ndarray:
        found = np.zeros(len(keys), bool)
        for run in self._runs:
            found |= run.take(run.searchsorted(keys), mode="clip") == keys
        return found

    def add(self, keys: np.ndarray) -> np.ndarray:
        """Gives which of them were new. Of several that are the same, only the first is."""
        distinct, firsts = np.unique(keys, return_index=True)
        unseen = ~self.has(distinct)
        run = distinct[unseen]
        while self._runs and len(self._runs[-1]) < 2 * len(run):
            run = np.concatenate([self._runs.pop(), run])
            run.sort(kind="stable")
        if len(run):
            self._runs.append(run)
        is_new = np.zeros(len(keys), bool)
        is_new[firsts[unseen]] = True
        return is_new
