"""Draws the chart in docs/performance.md from the benchmarks' JSON files."""

import json
import math
from pathlib import Path
from typing import Any

import tyro
from matplotlib.figure import Figure


def draw_panel(axes: Any, title: str, results: dict[str, Any]) -> None:
    names = sorted(results, key=lambda name: name.startswith("ours"))
    speeds = [results[name]["tokens_per_second"] for name in names]
    medians = [speed["median"] for speed in speeds]
    ranges = [[s["median"] - s["min"] for s in speeds], [s["max"] - s["median"] for s in speeds]]
    colours = ["#2563c9" if name.startswith("ours") else "#aab3bf" for name in names]
    axes.bar_label(axes.barh(names, medians, xerr=ranges, color=colours), fmt="{:,.0f}", padding=3)
    axes.set(title=title, xlabel="tokens/s", xlim=(0, 1.25 * max(speed["max"] for speed in speeds)))
    axes.spines[["top", "right"]].set_visible(False)


def main(decoding: Path, training: Path, output: Path) -> None:
    decoded, trained = (json.loads(path.read_text()) for path in (decoding, training))
    panels = {f"Decoding, {search}": results for search, results in decoded.get("throughput", {}).items()}
    if "single" in decoded:
        panels["Decoding, one sentence at a time"] = decoded["single"]
    panels |= {f"Training {size}": trained[size] for size in trained["speedup"]}
    figure = Figure(figsize=(14, 6), layout="constrained")
    for index, (title, results) in enumerate(panels.items(), 1):
        draw_panel(figure.add_subplot(2, max(math.ceil(len(panels) / 2), 3), index), title, results)
    figure.savefig(output, dpi=80)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
