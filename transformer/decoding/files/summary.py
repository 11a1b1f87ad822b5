"""The closing line of a decode: counts, speed and flags."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable

from transformer.decoding.results import Translation

LINES_NAMED = 5


class FlagCounts:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_lines: defaultdict[str, list[int]] = defaultdict(list)

    def add(self, line_number: int, flags: Iterable[str]) -> None:
        for flag in flags:
            self._counts[flag] += 1
            if self._counts[flag] <= LINES_NAMED:
                self._first_lines[flag].append(line_number)

    def __str__(self) -> str:
        flags = [
            f"{flag} on {count:,} (line {', '.join(map(str, self._first_lines[flag]))}"
            + (", …)" if count > LINES_NAMED else ")")
            for flag, count in self._counts.items()
        ]
        advice = " --protect keeps placeholders, tags and addresses." * ("lost_span" in self._counts)
        return f"Flags: {'; '.join(flags) or 'none'}.{advice}"


class Summary:
    def __init__(self, arithmetic: str) -> None:
        self._arithmetic = arithmetic
        self._lines = self._input_tokens = self._output_tokens = 0
        self._started = time.perf_counter()
        self._flags = FlagCounts()

    def add(self, line_number: int, translation: Translation) -> None:
        self._lines += 1
        self._input_tokens += translation.input_tokens
        self._output_tokens += translation.output_tokens
        self._flags.add(line_number, translation.flags)

    def speed(self) -> str:
        return f"{self._output_tokens / (time.perf_counter() - self._started):,.0f} tokens/s"

    def __str__(self) -> str:
        return (
            f"{self._lines:,} line{'s' * (self._lines != 1)}, {self._input_tokens:,} input tokens, "
            f"{self._output_tokens:,} output tokens, {self.speed()} in {self._arithmetic}. {self._flags}"
        )
