"""What the compiler tells of a training step without running it, for the local devices or for a GPU that isn't here."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies
from jax.experimental.compilation_cache import compilation_cache

from transformer.benchmark.settings import Target
from transformer.data.batching import epoch_order
from transformer.data.prepare import PreparedData
from transformer.errors import TransformerError, first_line
from transformer.model.network import count_params, param_shapes
from transformer.parallel.devices import Devices, local_devices
from transformer.runtime import accelerator_plugins, is_cuda
from transformer.terminal import note
from transformer.training.logging import step_work
from transformer.training.lora import count_trained, flop_multipliers
from transformer.training.plan import Plan
from transformer.training.state import USABLE_SHARE, MemoryFit, fit_step, memory_limit
from transformer.training.step import StepSettings

GIB = 2**30
MAX_CARDS = 4096
INSTALL = 'In the project\'s folder, run: pip install ".[compile]"'
MISSING_TOOL = re.compile("cuDNN not found|libdevice not found|No PTX compilation provider|suitable version of ptxas")
# Autotuning needs a card, and would choose between Triton and cuBLAS for each product.
COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

LAUNCHED = {"fusion", "custom-call", "copy", "sort", "scatter", "dot"}  # The other operations only name memory.
IN_PLACE = ("scatter", "dynamic_update")  # XLA names a fusion after what it ends in.

COMPUTATION = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) .*\{$")
INSTRUCTION = re.compile(
    r" +(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<operation>[a-z][a-z\d-]*)\((?P<operands>[^)]*)\)(?P<rest>.*)"
)
ARRAY = re.compile(r"(?P<element>pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<sizes>[\d,]*)\]")
CALLED = re.compile(r"(?:body|to_apply)=%([^\s,]+)")
TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')

JAXS_SHARE = 0.75  # Of a card's memory, unless it is told otherwise.
MAX_PAIRS_COUNTED = 1_000_000


# The GPUs that programs can be compiled for on a machine that has none.


@dataclass(frozen=True)
class Card:
    """From NVIDIA's data sheets."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    lanes: int  # Of float32, in a multiprocessor.
    gigahertz: float
    shared_kib: int  # In a multiprocessor.
    cache_mib: int
    memory: int
    bytes_per_second: float
    flops: dict[str, float]  # By precision, for dense products.


CARDS: dict[Target, Card] = {
    "h100": Card(
        "H100 SXM", (9, 0), 132, 128, 1.98, 228, 50, 79 * GIB, 3.35e12, {"bfloat16": 989e12, "float32": 67e12}
    ),
    "a100-40": Card(
        "A100 40GB", (8, 0), 108, 64, 1.41, 164, 40, 39 * GIB, 1.555e12, {"bfloat16": 312e12, "float32": 19.5e12}
    ),
    "a100-80": Card(
        "A100 80GB", (8, 0), 108, 64, 1.41, 164, 40, 79 * GIB, 2.039e12, {"bfloat16": 312e12, "float32": 19.5e12}
    ),
    "l4": Card("L4", (8, 9), 58, 128, 2.04, 100, 48, 22 * GIB, 0.3e12, {"bfloat16": 121e12, "float32": 30.3e12}),
}


def compile_only_devices(card: Card, count: int) -> Devices:
    """Programs can be compiled for these, but not run. It sets JAX up for that, for the rest of the process."""
    if count > MAX_CARDS:
        raise TransformerError(f"--devices can't be {count}: a --target takes at most {MAX_CARDS:,}.")
    if not any(map(is_cuda, accelerator_plugins())):
        raise TransformerError(f"--target needs the GPU compiler. {INSTALL}")
    # Otherwise the plugin looks for a card and all of CUDA, and refuses to load without them.
    jax.config.update("jax_platforms", "cpu")
    # Only a real card can read such a program back, and JAX would warn each time that it tried.
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    topology = topologies.get_topology_desc(platform="cuda", target_config=_described(card), topology=f"1x1x{count}")
    return tuple(topology.devices)


@contextlib.contextmanager
def naming_missing_tools() -> Iterator[None]:
    """They may come from a CUDA installation as well as from the extra, so only compiling tells."""
    try:
        yield
    except RuntimeError as error:
        if not MISSING_TOOL.search(str(error)):
            raise
        raise TransformerError(f"--target needs cuDNN, ptxas and libdevice ({first_line(error)}). {INSTALL}") from error


def _described(card: Card) -> str:
    """XLA's GpuTargetConfigProto, as text."""
    major, minor = card.capability
    return f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {card.name}"
        dnn_version_info {{ major: 9 minor: 12 }}
        runtime_version {{ major: 13 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} }}
          core_count: {card.multiprocessors}
          fpus_per_core: {card.lanes}
          clock_rate_ghz: {card.gigahertz}
          shared_memory_per_core: {card.shared_kib * 1024}
          shared_memory_per_block_optin: {(card.shared_kib - 1) * 1024}
          shared_memory_per_block: 49152
          l2_cache_size: {card.cache_mib * 2**20}
          device_memory_size: {card.memory}
          memory_bandwidth: {card.bytes_per_second:.0f}
          threads_per_warp: 32
          threads_per_block_limit: 1024
          threads_per_core_limit: {1536 if minor else 2048}
          registers_per_core_limit: 65536
          registers_per_block_limit: 65536
          block_dim_limit_x: {2**31 - 1}
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
        }}
    """


# Counts the kernels of a program that was compiled for a GPU, and the bytes that they move, from its HLO text.
# A kernel is taken to read each operand and write each result once, as if the card had no cache. Transfers between
# devices and the branches of conditionals aren't counted.


class Kernel(NamedTuple):
    name: str
    bytes: int  # In one run.
    runs: int  # A loop whose length the compiler doesn't know counts once.


class Instruction(NamedTuple):
    name: str
    operation: str
    arrays: list[re.Match[str]]  # That it gives.
    operands: list[str]
    attributes: str


Computation = dict[str, Instruction]


def kernels_of(text: str) -> list[Kernel]:
    computations, entry = _parsed(text)

    def walk(computation: Computation, runs: int) -> Iterator[Kernel]:
        for each in computation.values():
            if each.operation in LAUNCHED:
                yield Kernel(each.name, _moved(each, computation), runs)
            elif each.operation in ("while", "call"):
                (called,), trips = CALLED.findall(each.attributes), TRIPS.search(each.attributes)
                yield from walk(computations[called], runs * int(trips[1]) if trips else runs)

    return list(walk(computations[entry], 1))


def traffic(kernels: list[Kernel]) -> int:
    return sum(kernel.bytes * kernel.runs for kernel in kernels)


def _parsed(text: str) -> tuple[dict[str, Computation], str]:
    """The computations by name, and the name of the one that is run."""
    computations: dict[str, Computation] = {}
    current: Computation = {}
    entry = ""
    for line in text.splitlines():
        if found := INSTRUCTION.match(line):
            arrays, operands = list(ARRAY.finditer(found["type"])), re.findall(r"%([^\s,]+)", found["operands"])
            current[found["name"]] = Instruction(found["name"], found["operation"], arrays, operands, found["rest"])
        elif found := COMPUTATION.match(line):
            current = computations[found["name"]] = {}
            entry = found["name"] if found["entry"] else entry
    return computations, entry


def _moved(kernel: Instruction, computation: Computation) -> int:
    read = sorted(_bytes(computation[operand].arrays) for operand in kernel.operands)
    if any(kind in kernel.name for kind in IN_PLACE):
        return 2 * sum(read[:-1])  # The updates are read and written. The rest of the largest operand stays put.
    written = kernel.arrays
    if kernel.operation == "custom-call" and len(written) > 1 and _is_workspace(written[-1]):
        written = written[:-1]
    return sum(read) + _bytes(written)


def _is_workspace(array: re.Match[str]) -> bool:
    """cuBLAS and cuDNN are given theirs as a last result, a plain run of bytes."""
    return array["element"] in ("s8", "u8") and array["sizes"].isdigit()


def _bytes(arrays: list[re.Match[str]]) -> int:
    def bits(array: re.Match[str]) -> int:
        return int(array["bits"] or 8) * math.prod(int(size) for size in array["sizes"].split(",") if size)

    return sum(map(bits, arrays)) // 8


# What the compiler tells of a training step, without running it.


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
    data: PreparedData,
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


def fitted_step(
    settings: StepSettings, plan: Plan, data: PreparedData, devices: Devices, fit: MemoryFit, limit: int
) -> Step:
    tokens, _ = _mean_work(settings, plan, data)
    return Step(
        parameters=count_params(param_shapes(settings.model)),
        trained_parameters=count_trained(settings.trainable, settings.model),
        device=devices[0].device_kind,
        devices=len(devices),
        precision=settings.backend.precision,
        step_tokens=round(tokens),
        rows=plan.rows,
        row_lengths=(plan.row_shape.source, plan.row_shape.target),
        micro_batches=fit.accumulate,
        memory_bytes=fit.bytes,
        memory_limit_bytes=limit,
        fits=fit.fits,
    )


def _mean_work(settings: StepSettings, plan: Plan, data: PreparedData) -> tuple[float, float]:
    """A step's target tokens and FLOPs."""
    order = epoch_order(data.shares, seed=0, epoch=0)
    pairs = order[:MAX_PAIRS_COUNTED]
    lengths = data.store.source.lengths[pairs], data.store.target.lengths[pairs]
    work = step_work(settings.model, *lengths, places=0, passes=flop_multipliers(settings.trainable, settings.model))
    steps = plan.steps_in_epoch * len(pairs) / len(order)
    return work.target_tokens / steps, work.flops / steps


def _bound(card: Card, precision: str, flops: float, hlo: str) -> Bound:
    kernels = kernels_of(hlo)
    computing, moving = flops / card.flops[precision], traffic(kernels) / card.bytes_per_second
    return Bound(sum(kernel.runs for kernel in kernels), traffic(kernels), computing, moving, max(computing, moving))
