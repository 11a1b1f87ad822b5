"""`transformer benchmark`."""

from collections.abc import Sequence

from transformer.benchmark.settings import BenchmarkSettings
from transformer.cli.flags import parse


def run(arguments: Sequence[str]) -> None:
    settings = parse(BenchmarkSettings, "benchmark", arguments)

    from transformer.benchmark.report import benchmark

    print(benchmark(settings))
