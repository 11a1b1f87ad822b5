"""Notes and progress bars. All go to stderr, since stdout is for results."""

import contextlib
import sys
import time
import unicodedata
from collections.abc import Callable, Iterator

PLAIN_PROGRESS_SECONDS = 30
INVISIBLE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")  # Controls, formatting marks, surrogates and line breaks.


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
