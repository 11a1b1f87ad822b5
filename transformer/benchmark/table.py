"""Shows a benchmark's results as a table, and as a chart."""

import io
from collections.abc import Sequence
from typing import Any

from transformer.benchmark.results import MIN_P99_SAMPLES, Result, Sweep, best, rankings

BEST_COLOR, OTHER_COLOR, TAIL_COLOR = "tab:orange", "tab:blue", "lightgray"


def format_table(results: Sequence[Result]) -> str:
    """One row for each setting, then what the columns mean, and then the best settings."""
    rows = [_cells(each) for each in results]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    rows.insert(0, {name: name for name in columns})
    widths = {name: max(len(row[name]) for row in rows) for name in columns}
    lines = ["  ".join(row[name].ljust(widths[name]) for name in columns).rstrip() for row in rows]
    verdicts = [f"Best for {group}: {_verdict(ranked)}" for group, ranked in rankings(results).items()]
    return "\n".join([*lines, "", *_legend(results), "", *verdicts])


def _cells(result: Result) -> dict[str, str]:
    setting, speed, latency, bound = result.setting, result.speed, result.latency, result.bound
    tokens, sentences = speed and speed.tokens_per_second, result.sentences_per_second
    remarks = {
        "out of memory": result.out_of_memory,
        "the input doesn't fill the batch": result.input_fills_batch is False,
    }
    return {
        "Work": setting.group,
        "Precision": _asked_and_used(setting.precision, result.precision_used),
        "Batch": _asked_and_used(setting.batch_size or "", result.batch_size_used),
        "Tokens/s": f"{tokens.median:,.0f} ({tokens.min:,.0f}–{tokens.max:,.0f})" if tokens else "",
        "Sentences/s": f"{sentences.median:,.1f}" if sentences else "",
        "MFU": f"{speed.share_of_peak:.0%}" if speed else "",
        "Request": f"{latency.request_sentences or 'a step'}" if latency else "",
        "Median": format_seconds(latency.median_seconds) if latency else "",
        "p99": format_seconds(latency.p99_seconds) + "*" * latency.too_few_samples if latency else "",
        "Samples": f"{latency.samples}" if latency else "",
        "Tokens/s at most": f"{result.tokens_per_second:,.0f}" if bound else "",
        "Step at least": format_seconds(bound.least_step_seconds) if bound else "",
        "Kernels": f"{bound.kernels:,}" if bound else "",
        "Traffic": format_bytes(bound.traffic_bytes) if bound else "",
        "Memory": format_bytes(result.memory_bytes) if result.memory_bytes else "",
        "Note": "; ".join(remark for remark, applies in remarks.items() if applies),
    }


def _asked_and_used(asked: object, used: object) -> str:
    return f"{asked}" if used in (None, asked) else f"{asked} ({used})"


def _legend(results: Sequence[Result]) -> list[str]:
    latencies = [each.latency for each in results if each.latency]
    kernels = dict.fromkeys(f"{each.speed.precision} with {each.speed.kernels}" for each in results if each.speed)
    lines = {
        "Median and p99 are the latency of a request of that many sentences, sent alone, or of a step.": latencies,
        f"* With fewer than {MIN_P99_SAMPLES} samples, this is only the slowest of them, and not a reliable p99.": any(
            each.too_few_samples for each in latencies
        ),
        f"Matmuls: {'; '.join(kernels)}.": kernels,
        "The speeds are roofline bounds, not forecasts. Kernels, traffic and memory are for each GPU.": any(
            each.bound for each in results
        ),
        "Best means the highest throughput for the same work. It says nothing of quality or latency.": True,
    }
    return [line for line, applies in lines.items() if applies]


def _verdict(ranked: Sequence[Result]) -> str:
    if not ranked:
        return "none, since every setting is out of memory."
    first, *others = ranked
    if first.bound:
        return f"{first.setting.choices}, by its bound."
    verdict = f"{first.setting.choices}, at {first.tokens_per_second:,.0f} target tokens/s."
    if others and others[0].merit.max >= first.merit.min:
        verdict += f" Its range overlaps that of {others[0].setting.choices}."
    return verdict


def draw(sweep: Sweep, file_format: str) -> bytes:
    """Draw a bar for each setting, in panels of throughput, latency and memory."""
    from matplotlib.figure import Figure

    results, winners = sweep.results, best(sweep.results)
    is_timed, places = any(each.speed for each in results), range(len(results))
    colors = [BEST_COLOR if each in winners else OTHER_COLOR for each in results]
    figure = Figure(figsize=(13, 1.6 + 0.35 * len(results)), layout="constrained")
    title = f"{sweep.model} on {sweep.devices} × {sweep.device}. Orange is the highest throughput for the same work."
    figure.suptitle(title, parse_math=False)
    throughput, *middle, memory = figure.subplots(1, 3 if is_timed else 2, sharey=True)

    def panel(axes: Any, label: str, values: list[float], texts: list[str], color: list[str] | str) -> None:
        axes.bar_label(axes.barh(places, values, color=color), texts, padding=3)
        axes.set(xlabel=label, xlim=(0, 1.4 * max(values) or 1))

    speeds = [0 if each.out_of_memory else each.tokens_per_second for each in results]
    texts = ["out of memory" if each.out_of_memory else f"{each.tokens_per_second:,.0f}" for each in results]
    panel(throughput, "Target tokens/s" + ("" if is_timed else ", at most (a bound)"), speeds, texts, colors)
    throughput.set_yticks(places, [f"{each.setting.group}: {each.setting.choices}" for each in results])
    throughput.invert_yaxis()
    cells = [_cells(each) for each in results]
    for axes in middle:
        label = f"Latency in ms: median, and p99 in grey (* under {MIN_P99_SAMPLES} samples)"
        tails = [1000 * each.latency.p99_seconds if each.latency else 0 for each in results]
        panel(axes, label, tails, [each["p99"] for each in cells], TAIL_COLOR)
        axes.barh(places, [1000 * each.latency.median_seconds if each.latency else 0 for each in results], color=colors)
    sizes = [(each.memory_bytes or 0) / 1e9 for each in results]
    panel(memory, "Memory in GB", sizes, [each["Memory"] for each in cells], colors)
    picture = io.BytesIO()
    figure.savefig(picture, format=file_format)
    return picture.getvalue()


def format_bytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def format_seconds(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms" if seconds >= 0.001 else f"{1e6 * seconds:,.1f} µs"
