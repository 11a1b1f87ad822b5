"""Prints messages and progress bars, and quotes users' text in them. All go to stderr, since stdout is for results."""

import contextlib
import re
import sys
import time
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from transformer.errors import first_line

PLAIN_PROGRESS_SECONDS = 30
INVISIBLE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")  # Controls, formatting marks, surrogates and line breaks.

URL_CREDENTIALS = re.compile(r"(?<=://)[^/?]*@")
URL_QUERY = re.compile(r"(://[^?#]*)[?#].*", re.DOTALL)

MAX_EXCERPT_CHARACTERS = 80
MAX_EXCERPTS = 10
MAX_LINE_NUMBERS = 5


def note(message: str) -> None:
    """Print a message. A closed or broken stderr is ignored, so that the work goes on."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            print("\n".join(map(escape, message.split("\n"))), file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(title: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `show(done, detail="")`, which draws a bar on a terminal and otherwise prints an occasional line."""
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
    bar = bars.Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(title, total=total, completed=done, detail="")
    try:
        bar.start()
        yield lambda done, detail="": bar.update(task, completed=done, detail=detail)
    finally:
        with contextlib.suppress(OSError):  # The terminal may have been closed.
            bar.stop()


def _plain_progress(title: str, total: int | None) -> Callable[..., None]:
    first_done, started, last_shown = None, 0.0, 0.0

    def show(done: int, detail: str = "") -> None:
        nonlocal first_done, started, last_shown
        now = time.monotonic()
        # The estimate starts from the first result, since the time before it was spent compiling.
        if first_done is None:
            first_done, started, last_shown = done, now, now
        if now - last_shown < PLAIN_PROGRESS_SECONDS or done == first_done:
            return
        last_shown = now
        parts = [f"{done:,}", detail]
        if total is not None:
            remaining = (now - started) * (total - done) / (done - first_done)
            parts = [f"{done:,}/{total:,}", detail, f"{format_duration(remaining)} left"]
        note(f"{title}: {', '.join(filter(None, parts))}")

    return show


def escape(text: str) -> str:
    """Escape invisible characters, so that a user's text or file name can't send commands to the terminal."""
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in INVISIBLE_CATEGORIES else char for char in text)


def excerpt(text: str) -> str:
    """Escape a text for a message, and truncate it if it is long."""
    return escape(text[:MAX_EXCERPT_CHARACTERS]) + ("…" if len(text) > MAX_EXCERPT_CHARACTERS else "")


def excerpts(texts: Sequence[str]) -> str:
    more = ", …" if len(texts) > MAX_EXCERPTS else ""
    return ", ".join(map(excerpt, texts[:MAX_EXCERPTS])) + more if texts else "none"


def error_excerpt(error: BaseException) -> str:
    """Escape the first line of a library's error, since it may quote the user's file or URL."""
    return escape(without_secrets(first_line(error)))


def without_secrets(text: str) -> str:
    """Remove a URL's user name and password, and everything from its query on, since these may hold a key."""
    return URL_QUERY.sub(r"\1", URL_CREDENTIALS.sub("", text))


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


@dataclass
class Occurrences:
    """Counts how often something occurs in a file, and remembers the first few line numbers."""

    count: int = 0
    first_lines: list[int] = field(default_factory=list)

    def add(self, line: int) -> None:
        self.count += 1
        if len(self.first_lines) < MAX_LINE_NUMBERS:
            self.first_lines.append(line)

    def describe(self, noun: str, description: str) -> str:
        """Return a phrase such as "2 rows wider than the first (lines 4, 9)"."""
        numbers = ", ".join(map(str, self.first_lines)) + (", …" if self.count > len(self.first_lines) else "")
        return f"{plural(self.count, noun)} {description} ({'line' if self.count == 1 else 'lines'} {numbers})"
