"""Runs the parts of a report in turn, each in its own process and with a time limit, so that no part can stop the rest.

A part is a function whose first argument is `record`. It calls that with each result as soon as it has it, so the
results survive a later crash or hang.
"""

import contextlib
import importlib.util
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

Record = Callable[..., None]
OK, FAILED, TIMED_OUT, MISSING = "ok", "failed", "timed out", "not installed"
# A part may overrun its share of the remaining time by this factor, since earlier parts matter more.
LENIENCY = 1.5
SECONDS_TO_DIE = 5


class Part(NamedTuple):
    name: str
    function: str  # As "module.function".
    arguments: tuple[Any, ...] = ()
    share: float = 1  # Of the time, relative to the other parts.
    needs: tuple[str, ...] = ()  # Without these packages, the part is left out.


def run_parts(parts: Sequence[Part], deadline: float | None, log: IO[str] | None) -> Iterator[dict[str, Any]]:
    """Yield each part's results, with its `status`. All end by `deadline`, on the clock of `time.monotonic`."""
    missing = [[name for name in part.needs if not importlib.util.find_spec(name)] for part in parts]
    shares = [0 if lacks else part.share for part, lacks in zip(parts, missing, strict=True)]
    for index, part in enumerate(parts):
        if missing[index]:
            yield {"status": MISSING, "seconds": 0, "error": f"It needs {' and '.join(missing[index])}."}
        else:
            fraction = min(LENIENCY * part.share / sum(shares[index:]), 1)
            yield run_part(part, deadline and fraction * max(deadline - time.monotonic(), 0), log)


def run_part(part: Part, seconds: float | None, log: IO[str] | None) -> dict[str, Any]:
    started = time.monotonic()
    print(f"\n=== {part.name}", file=log or sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        task, results = Path(scratch, "task"), Path(scratch, "results")
        task.write_bytes(pickle.dumps((part.function, part.arguments)))
        results.touch()
        command = [sys.executable, "-u", "-X", "faulthandler", __file__, task, results]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        try:
            code = process.wait(seconds)
            found = {"status": FAILED, "error": f"It ended with status {code}."} if code else {"status": OK}
        except subprocess.TimeoutExpired:
            found = {"status": TIMED_OUT, "error": f"It was stopped after {seconds:.0f} s."}
        finally:
            # The part's own children, such as pytest's workers, would otherwise keep the GPU.
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait(SECONDS_TO_DIE)
        for line in results.read_text().split("\n")[:-1]:  # The last line may have been cut off.
            found |= json.loads(line)
    return found | {"seconds": round(time.monotonic() - started, 1)}


def _run_here(task: str, results: str) -> None:
    def record(**facts: Any) -> None:
        with open(results, "a") as file:
            print(json.dumps(facts), file=file)

    sys.path.insert(1, str(Path(__file__).parents[1]))  # Also where the package isn't installed.
    try:
        function, arguments = pickle.loads(Path(task).read_bytes())
        module, name = function.split(".")
        getattr(importlib.import_module(module), name)(record, *arguments)
    except Exception as error:
        record(error=traceback.format_exception_only(error)[0].strip())
        raise


if __name__ == "__main__":
    _run_here(*sys.argv[1:])
