"""Notes and progress bars. All go to stderr, since stdout is for results."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

PLAIN_PROGRESS_SECONDS = 30


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


@contextlib.contextmanager
def progress(title: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `show(done, detail="")`: a bar on a terminal, and elsewhere a plain line now and then."""
    if not sys.stderr.isatty():
        yield _plain_progress(title, total, done)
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


def _plain_progress(title: str, total: int | None, first: int) -> Callable[..., None]:
    started = shown = time.monotonic()

    def show(done: int, detail: str = "") -> None:
        nonlocal shown
        now = time.monotonic()
        if now - shown < PLAIN_PROGRESS_SECONDS or done == first:
            return
        shown = now
        parts = [f"{done:,}", detail]
        if total is not None:
            left = (now - started) * (total - done) / (done - first)
            parts = [f"{done:,}/{total:,}", detail, f"{duration(left)} left"]
        note(f"{title}: {', '.join(filter(None, parts))}")

    return show
