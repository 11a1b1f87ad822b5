"""What the compiler tells of a training step, without running it."""

import contextlib
from dataclasses import asdict, dataclass, replace
from typing import Any

from transformer.benchmarking.cards import CARDS, COMPILER_OPTIONS, Card, compile_only_devices, naming_missing_tools
from transformer.benchmarking.settings import Target
from transformer.benchmarking.traffic import kernels_of, traffic
from transformer.data.batches import epoch_order
from transformer.data.preparation import Prepared
from transformer.devices import Devices, local_devices
from transformer.model.network import count_params, param_shapes
from transformer.terminal import note
from transformer.training.run.plan import Plan
from transformer.training.step.memory import USABLE_SHARE, Fit, fit_step, memory_limit
from transformer.training.step.step import StepSettings
from transformer.training.step.tuning import count_trained, passes
from transformer.training.throughput import step_work

JAXS_SHARE = 0.75  # Of a card's memory, unless it is told otherwise.
MOST_PAIRS_COUNTED = 1_000_000


@dataclass(frozen=True)
class Step:
    parameters: int
    trained_parameters: int  # With adapters, theirs.
    device: str
    devices: int
    precision: str
    step_tokens: int  # Real target tokens, over all devices: the mean of an epoch's steps.
    rows: int
    row_lengths: tuple[int, int]
    micro_batches: int
    memory_bytes: int  # On each device, as is the limit.
    memory_limit_bytes: int
    fits: bool


@dataclass(frozen=True)
class Bound:
    """What each card does in a step, and the time that this would take at the rates in its data sheet."""

    kernels: int
    traffic_bytes: int
    arithmetic_seconds: float
    traffic_seconds: float
    least_step_seconds: float


@dataclass(frozen=True)
class CompiledStep:
    step: Step
    bound: Bound | None = None  # Only for a target, as is the text.
    hlo: str = ""

    def facts(self) -> dict[str, Any]:
        return asdict(self.step) | (asdict(self.bound) if self.bound else {})


def chosen_devices(target: Target | None, count: int | None) -> Devices:
    return compile_only_devices(CARDS[target], count or 1) if target else local_devices(count)


def compile_step(
    settings: StepSettings,
    plan: Plan,
    data: Prepared,
    devices: Devices,
    target: Target | None = None,
    accumulate: int | None = None,
) -> CompiledStep:
    """In the micro-batches that training would choose. With a `target`, the devices are compile-only."""
    card = CARDS[target] if target else None
    device = card.name if card else devices[0].device_kind
    note(f"Compiling the training step for {len(devices)} × {device}, which can take minutes.")
    limit = int(USABLE_SHARE * JAXS_SHARE * card.memory) if card else memory_limit(devices)
    options = COMPILER_OPTIONS if card else None
    with naming_missing_tools() if card else contextlib.nullcontext():
        fit = fit_step(settings, devices, plan.rows, plan.row_shape, limit, accumulate, options)
    step = fitted_step(settings, plan, data, devices, fit, limit)
    if card is None:
        return CompiledStep(step)
    hlo, (_, flops) = fit.compiled.as_text(), _mean_work(settings, plan, data)
    return CompiledStep(replace(step, device=device), _bound(card, step.precision, flops / len(devices), hlo), hlo)


def fitted_step(settings: StepSettings, plan: Plan, data: Prepared, devices: Devices, fit: Fit, limit: int) -> Step:
    tokens, _ = _mean_work(settings, plan, data)
    return Step(
        parameters=count_params(param_shapes(settings.model)),
        trained_parameters=count_trained(settings.tuning, settings.model),
        device=devices[0].device_kind,
        devices=len(devices),
        precision=settings.kernels.precision,
        step_tokens=round(tokens),
        rows=plan.rows,
        row_lengths=(plan.row_shape.source, plan.row_shape.target),
        micro_batches=fit.accumulate,
        memory_bytes=fit.bytes,
        memory_limit_bytes=limit,
        fits=fit.fits,
    )


def _mean_work(settings: StepSettings, plan: Plan, data: Prepared) -> tuple[float, float]:
    """A step's target tokens and FLOPs."""
    order = epoch_order(data.shares, seed=0, epoch=0)
    pairs = order[:MOST_PAIRS_COUNTED]
    lengths = data.store.source.lengths[pairs], data.store.target.lengths[pairs]
    work = step_work(settings.model, *lengths, places=0, passes=passes(settings.tuning, settings.model))
    steps = plan.steps_in_epoch * len(pairs) / len(order)
    return work.target_tokens / steps, work.flops / steps


def _bound(card: Card, precision: str, flops: float, hlo: str) -> Bound:
    kernels = kernels_of(hlo)
    computing, moving = flops / card.flops[precision], traffic(kernels) / card.bytes_per_second
    return Bound(sum(kernel.runs for kernel in kernels), traffic(kernels), computing, moving, max(computing, moving))
