"""Results in words."""

from transformer.benchmarking.speeds import Speed
from transformer.benchmarking.step import Bound, CompiledStep, Step


def table(rows: dict[str, str]) -> str:
    width = max(map(len, rows)) + 2
    return "\n".join(f"{name:{width}}{value}" for name, value in rows.items())


def step_rows(step: Step) -> dict[str, str]:
    verdict = "It fits." if step.fits else "It does not fit."
    trained = "" if step.trained_parameters == step.parameters else f"; {step.trained_parameters:,} weights train"
    return {
        "Parameters": f"{step.parameters:,}{trained}",
        "Devices": f"{step.devices} × {step.device}, in {step.precision}",
        "Tokens in a step": "{:,} target tokens, in {:,} rows of {} source and {} target places".format(
            step.step_tokens, step.rows, *step.row_lengths
        ),
        "Micro-batches": str(step.micro_batches),
        "Memory": f"{size(step.memory_bytes)} on each device by the compiler's count, "
        f"of {size(step.memory_limit_bytes)} usable. {verdict}",
    }


def compiled_rows(compiled: CompiledStep) -> dict[str, str]:
    return step_rows(compiled.step) | (_bound_rows(compiled.bound) if compiled.bound else {})


def _bound_rows(bound: Bound) -> dict[str, str]:
    return {
        "Kernels": f"{bound.kernels:,} in a step, on each device",
        "Traffic": f"{size(bound.traffic_bytes)} in a step, on each device",
        "Least time a step": f"{_time(bound.least_step_seconds)}. This is a bound, not a forecast: the longer "
        f"of {_time(bound.arithmetic_seconds)} of arithmetic and {_time(bound.traffic_seconds)} of "
        "traffic, each at the card's peak.",
    }


def speed(measured: Speed) -> str:
    rate = measured.tokens_per_second
    return (
        f"{rate.median:,.0f} target tokens/s ({rate.min:,.0f}–{rate.max:,.0f}), {measured.share_of_peak:.0%} of "
        f"the peak of {measured.peak_flops / 1e12:,.3g} TFLOP/s in {measured.precision}, with {measured.kernels}"
    )


def size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def _time(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms" if seconds >= 0.001 else f"{1e6 * seconds:,.1f} µs"
