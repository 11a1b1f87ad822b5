"""Separate processes, so that no two toolkits share threads or memory."""

import importlib
import multiprocessing
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Self
from unittest import mock

from harness import peak_memory_mb

_held: Any = None  # In a worker's own process.


class Worker:
    """An object that is made by calling "module.name" in a new process, and stays there, idle between calls."""

    def __init__(self, maker: str, *arguments: Any, environment: Mapping[str, str] = {}, **keywords: Any) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, environment):  # The first task starts the process.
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
