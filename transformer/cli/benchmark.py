"""`transformer benchmark`."""

from collections.abc import Sequence

from transformer.benchmarking.settings import BenchmarkSettings
from transformer.cli.flags import parse


def run(arguments: Sequence[str]) -> None:
    settings = parse(BenchmarkSettings, "benchmark", arguments)

    from transformer.benchmarking.benchmark import benchmark

    print(benchmark(settings))
