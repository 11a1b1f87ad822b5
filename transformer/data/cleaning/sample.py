"""A sample of a corpus that is taken as its pairs go by."""

import heapq
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator

from transformer.data.corpus import Pair

MOST_CHARACTERS = 2**23  # Pairs of whole documents make a smaller sample.


class Sample:
    """The distinct pairs with the highest checksums. So neither their order nor their repeats can bias it."""

    def __init__(self, size: int) -> None:
        self._size, self._characters, self._lowest = size, 0, 0
        self._highest: list[tuple[int, Pair]] = []
        self.counts: Counter[Pair] = Counter()  # How often the corpus has each.

    @property
    def pairs(self) -> list[Pair]:
        return [pair for _, pair in sorted(self._highest)]

    def taking_from(self, pairs: Iterable[Pair]) -> Iterator[Pair]:
        """The same pairs."""
        for pair in pairs:
            key = zlib.crc32((pair[0] + pair[1]).encode())
            if key >= self._lowest and pair[0].strip() and pair[1].strip():
                self._add(key, pair)
            yield pair

    def _add(self, key: int, pair: Pair) -> None:
        if pair not in self.counts:
            heapq.heappush(self._highest, (key, pair))
            self._characters += sum(map(len, pair))
        self.counts[pair] += 1
        while len(self._highest) > self._size or self._characters > MOST_CHARACTERS:
            key, dropped = heapq.heappop(self._highest)
            self._characters, self._lowest = self._characters - sum(map(len, dropped)), key + 1
            del self.counts[dropped]
