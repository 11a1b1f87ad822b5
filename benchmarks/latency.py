"""Single sentences, greedy: one after another, and from several threads."""

import statistics
from functools import partial
from typing import Any

from harness import in_turn, ratios, shown, spread
from lineup import Lineup

THREADS = 8


def compare_single(lineup: Lineup, lines: list[str], rounds: int) -> dict[str, Any]:
    ours, peers = {}, {}
    for precision in lineup.precisions:
        ours |= lineup.ours(precision)
        peers |= lineup.ctranslate2(precision) | lineup.ctranslate2(precision, replicas=1)
    turns = {name: partial(worker.call, "one_at_a_time", lines) for name, worker in (ours | peers).items()}
    # The first round warms up.
    speeds = {name: [each.speed for each in passes[1:]] for name, passes in in_turn(turns, 1 + rounds).items()}
    results: dict[str, Any] = {name: {"tokens_per_second": spread(speeds[name])} for name in speeds}
    for name, found in results.items():
        print(f"single  {name:32} {shown(found['tokens_per_second'])} tokens/s")
    if peers:
        best = max(peers, key=lambda name: statistics.median(speeds[name]))
        for name in ours:
            ratio = ratios(speeds[name], speeds[best])
            results[name]["against"] = {best: {"ratio": ratio}}
            print(f"single  {name}: {shown(ratio, 2)} times {best}")
    return results


def compare_threads(lineup: Lineup, lines: list[str], rounds: int) -> dict[str, Any]:
    worker = lineup.ours("auto")["ours auto"]
    turns = {name: partial(worker.call, "from_threads", lines, count) for name, count in (("all", THREADS), ("one", 1))}
    # The first round compiles.
    ratio = ratios(*([each.speed for each in passes[1:]] for passes in in_turn(turns, 1 + rounds).values()))
    print(f"threads {THREADS} make {shown(ratio, 2)} times the tokens/s of one")
    return {"times_one_thread": ratio}
