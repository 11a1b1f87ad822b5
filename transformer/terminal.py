"""Messages and progress bars. All go to stderr, since stdout is for results."""

import contextlib
import sys
import time
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from transformer.errors import first_line

PLAIN_PROGRESS_SECONDS = 30
INVISIBLE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")  # Controls, formatting marks, surrogates and line breaks.

MAX_CHARACTERS = 80
MAX_LISTED = 10
MAX_LINE_NUMBERS = 5


# Notes and progress bars. All go to stderr, since stdout is for results.


def note(message: str) -> None:
    """Work goes on when nobody reads its notes."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            print("\n".join(map(escaped, message.split("\n"))), file=sys.stderr, flush=True)


def escaped(text: str) -> str:
    """Messages quote users' text and file names, which must not act on a terminal."""
    return "".join(ascii(each)[1:-1] if unicodedata.category(each) in INVISIBLE_CATEGORIES else each for each in text)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


@contextlib.contextmanager
def progress(title: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `show(done, detail="")`: a bar on a terminal, and elsewhere a plain line now and then."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield _plain_progress(title, total)
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn(title, markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.fields[detail]}", markup=False),
        bars.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, completed=done, detail="")
        yield lambda done, detail="": bar.update(task, completed=done, detail=detail)


def _plain_progress(title: str, total: int | None) -> Callable[..., None]:
    first, started, shown = None, 0.0, 0.0

    def show(done: int, detail: str = "") -> None:
        nonlocal first, started, shown
        now = time.monotonic()
        # The estimate starts from the first result, since the time until then went on compiling.
        if first is None:
            first, started, shown = done, now, now
        if now - shown < PLAIN_PROGRESS_SECONDS or done == first:
            return
        shown = now
        parts = [f"{done:,}", detail]
        if total is not None:
            left = (now - started) * (total - done) / (done - first)
            parts = [f"{done:,}/{total:,}", detail, f"{duration(left)} left"]
        note(f"{title}: {', '.join(filter(None, parts))}")

    return show


# Puts text from a user's file into messages, where it must not be able to drive the terminal.


def excerpt(text: str) -> str:
    """Escaped, and cut short if it is long."""
    return escaped(text[:MAX_CHARACTERS]) + ("…" if len(text) > MAX_CHARACTERS else "")


def excerpts(texts: Sequence[str]) -> str:
    more = ", …" if len(texts) > MAX_LISTED else ""
    return ", ".join(map(excerpt, texts[:MAX_LISTED])) + more if texts else "none"


def error_excerpt(error: BaseException) -> str:
    """A library's error, which may quote the file."""
    return escaped(first_line(error))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


@dataclass
class Occurrences:
    """How often something was found in a file, and the first lines where."""

    count: int = 0
    first_lines: list[int] = field(default_factory=list)

    def add(self, line: int) -> None:
        self.count += 1
        if len(self.first_lines) < MAX_LINE_NUMBERS:
            self.first_lines.append(line)

    def describe(self, noun: str, quality: str) -> str:
        """As in "2 rows wider than the first (lines 4, 9)"."""
        numbers = ", ".join(map(str, self.first_lines)) + (", …" if self.count > len(self.first_lines) else "")
        return f"{plural(self.count, noun)} {quality} ({'line' if self.count == 1 else 'lines'} {numbers})"
