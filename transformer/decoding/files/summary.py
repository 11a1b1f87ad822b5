"""The closing lines of a decode: counts, speed and flags."""

import time
from collections import Counter, defaultdict

from transformer.decoding.results import Translation

LINES_NAMED = 5


class Summary:
    def __init__(self) -> None:
        self.lines = self._input_tokens = self._output_tokens = 0
        self._started = time.perf_counter()
        self._flags: Counter[str] = Counter()
        self._first_lines: defaultdict[str, list[int]] = defaultdict(list)

    def add(self, line_number: int, translation: Translation) -> None:
        self.lines += 1
        self._input_tokens += translation.input_tokens
        self._output_tokens += translation.output_tokens
        for flag in translation.flags:
            self._flags[flag] += 1
            if self._flags[flag] <= LINES_NAMED:
                self._first_lines[flag].append(line_number)

    def speed(self) -> str:
        return f"{self._output_tokens / (time.perf_counter() - self._started):,.0f} tokens/s"

    def __str__(self) -> str:
        flags = [
            f"{flag} on {count:,} (line {', '.join(map(str, self._first_lines[flag]))}"
            + (", …)" if count > LINES_NAMED else ")")
            for flag, count in self._flags.items()
        ]
        return (
            f"{self.lines:,} line{'s' * (self.lines != 1)}, {self._input_tokens:,} input tokens, "
            f"{self._output_tokens:,} output tokens, {self.speed()}. Flags: {'; '.join(flags) or 'none'}."
        )
