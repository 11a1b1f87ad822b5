"""Separate processes, so that no two toolkits share threads or memory."""

import importlib
import multiprocessing
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self
from unittest import mock

from harness import peak_memory_mb

_held: Any = None  # In a worker's own process.


class _OtherPython(ThreadPoolExecutor):
    """Runs tasks in another interpreter. multiprocessing would give it this environment's packages."""

    def __init__(self, python: Path) -> None:
        super().__init__(1)
        self._connection, theirs = multiprocessing.Pipe()
        here = Path(__file__).resolve().parent
        with theirs:
            self._process = subprocess.Popen(
                [python, "-c", f"import workers; workers._serve({theirs.fileno()})"],
                env=os.environ | {"PYTHONPATH": f"{here}{os.pathsep}{here.parent}"},
                pass_fds=[theirs.fileno()],
            )

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future:
        return super().submit(self._ask, function, arguments)

    def shutdown(self) -> None:
        super().shutdown()
        self._connection.close()
        self._process.wait()

    def _ask(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        self._connection.send((function, arguments))
        try:
            return self._connection.recv()
        except EOFError:
            raise RuntimeError(f"The worker in {self._process.args[0]} failed. Its error is above.") from None


def _serve(descriptor: int) -> None:
    with Connection(descriptor) as connection:
        while True:
            try:
                function, arguments = connection.recv()
            except EOFError:
                return
            connection.send(function(*arguments))


class Worker:
    """An object that is made by calling "module.name" in a new process, and stays there, idle between calls."""

    def __init__(
        self,
        maker: str,
        *arguments: Any,
        environment: Mapping[str, str] = {},
        python: Path | None = None,
        **keywords: Any,
    ) -> None:
        """`python` is the interpreter of another environment, for a toolkit that can't be installed in this one."""
        with mock.patch.dict(os.environ, environment):  # The first task starts the process.
            self._pool = (
                _OtherPython(python) if python else ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            )
            self._pool.submit(_make, maker, arguments, keywords).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def call(self, method: str, *arguments: Any) -> Any:
        return self._pool.submit(_call, method, arguments).result()

    def peak_memory_mb(self) -> float | None:
        return self._pool.submit(peak_memory_mb).result()


def in_own_process(function: str, *arguments: Any, **keywords: Any) -> dict[str, Any]:
    """Call "module.function", which gives a dictionary, in a new process."""
    with Worker(function, *arguments, **keywords) as worker:
        return {"peak_memory_mb": worker.peak_memory_mb()} | worker.call("copy")


def _make(maker: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
    global _held
    module, name = maker.split(".")
    _held = getattr(importlib.import_module(module), name)(*arguments, **keywords)


def _call(method: str, arguments: Sequence[Any]) -> Any:
    return getattr(_held, method)(*arguments)
