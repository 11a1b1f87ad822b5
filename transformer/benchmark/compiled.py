"""Compiles a training step without running it, for the local devices or for a GPU that this machine lacks.

The compiler reports the step's memory. For a GPU, the HLO text also gives the kernels and their memory traffic, and so
a lower bound on the step's time.
"""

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
from transformer.training.config import HardwareSettings
from transformer.training.logging import step_work
from transformer.training.lora import count_trained, flop_multipliers
from transformer.training.memory import USABLE_MEMORY_FRACTION, MemoryFit, MemoryOptions, memory_limit
from transformer.training.plan import Plan
from transformer.training.step import StepSettings

GIB = 2**30
MAX_TARGET_DEVICES = 4096
MAX_PAIRS_COUNTED = 1_000_000
JAX_MEMORY_FRACTION = 0.75  # By default, JAX uses this fraction of a GPU's memory.

INSTALL = 'In the project\'s folder, run: pip install ".[compile]"'
FIRST_UNSUPPORTED_JAX = (0, 12)  # The compile extra has the same limit.
MISSING_TOOL = re.compile("cuDNN not found|libdevice not found|No PTX compilation provider|suitable version of ptxas")
# Autotuning needs a real GPU. It would choose between Triton and cuBLAS for each matmul.
COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

# These HLO operations launch a kernel. The others only refer to memory.
KERNEL_OPERATIONS = {"fusion", "custom-call", "copy", "sort", "scatter", "dot"}
IN_PLACE = ("scatter", "dynamic_update")  # XLA names a fusion after its last operation.
COMPUTATION = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) .*\{$")
INSTRUCTION = re.compile(
    r" +(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<operation>[a-z][a-z\d-]*)\((?P<operands>[^)]*)\)(?P<rest>.*)"
)
ARRAY = re.compile(r"(?P<element>pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<sizes>[\d,]*)\]")
CALLED = re.compile(r"(?:body|to_apply)=%([^\s,]+)")
TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


@dataclass(frozen=True)
class Gpu:
    """A GPU that programs can be compiled for. The figures are the published ones."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    cuda_cores: int  # This and the shared memory are per multiprocessor.
    gigahertz: float
    shared_kib: int
    l2_cache_mib: int
    memory: int
    bytes_per_second: float
    bfloat16_flops: float  # This is the peak of dense matmuls that accumulate in float32.
    float32_flops: float
    int8_flops: float

    @property
    def usable_memory(self) -> int:
        return int(USABLE_MEMORY_FRACTION * JAX_MEMORY_FRACTION * self.memory)


H100 = Gpu("H100 SXM", (9, 0), 132, 128, 1.98, 228, 50, 79 * GIB, 3.35e12, 989e12, 67e12, 1979e12)
A100 = Gpu("A100 80GB", (8, 0), 108, 64, 1.41, 164, 40, 79 * GIB, 2.039e12, 312e12, 19.5e12, 624e12)
GPUS: dict[Target, Gpu] = {
    "h100": H100,
    "a100-40": replace(A100, name="A100 40GB", memory=39 * GIB, bytes_per_second=1.555e12),
    "a100-80": A100,
    "l4": Gpu("L4", (8, 9), 58, 128, 2.04, 100, 48, 22 * GIB, 0.3e12, 121e12, 30.3e12, 242e12),
    "h20": Gpu("H20", (9, 0), 78, 128, 1.98, 228, 60, 95 * GIB, 4e12, 148e12, 44e12, 296e12),
    # These two have slower links between cards than the H100 and the A100, which the bound doesn't count.
    "h800": replace(H100, name="H800 SXM"),
    "a800": replace(A100, name="A800 80GB"),
    "l20": Gpu("L20", (8, 9), 92, 128, 2.52, 100, 96, 44 * GIB, 0.864e12, 119.5e12, 59.8e12, 239e12),
    "rtx-4090": Gpu("RTX 4090", (8, 9), 128, 128, 2.52, 100, 72, 23 * GIB, 1.008e12, 165.2e12, 82.6e12, 660.6e12),
}


@dataclass(frozen=True)
class Step:
    """The size of a training step, and whether it fits in memory."""

    parameters: int
    trained_parameters: int  # With LoRA, only the adapters are trained.
    device: str
    devices: int
    precision: str
    step_tokens: int  # This is the mean number of target tokens in a step, on all devices and without padding.
    rows: int
    row_lengths: tuple[int, int]
    micro_batches: int
    shard_optimizer: bool
    fsdp: bool
    remat: bool
    memory_bytes: int  # This and the limit are per device.
    memory_limit_bytes: int
    fits: bool


@dataclass(frozen=True)
class Bound:
    """A roofline bound: each GPU's work in a step, and the time that it takes at the data sheet's peak rates."""

    kernels: int
    traffic_bytes: int
    arithmetic_seconds: float
    traffic_seconds: float
    least_step_seconds: float


@dataclass(frozen=True)
class CompiledStep:
    step: Step
    memory_advice: str
    bound: Bound | None = None  # The bound and the HLO text exist only with --target.
    hlo: str = ""

    def facts(self) -> dict[str, Any]:
        return asdict(self.step) | (asdict(self.bound) if self.bound else {})


def compile_step(
    settings: StepSettings,
    plan: Plan,
    data: PreparedData,
    devices: Devices,
    target: Target | None = None,
    requested: HardwareSettings | None = None,
) -> CompiledStep:
    """Compile the step that training would choose with the `requested` flags. A `target` needs compile-only devices."""
    gpu = GPUS[target] if target else None
    device = gpu.name if gpu else devices[0].device_kind
    note(f"Compiling the training step for {len(devices)} × {device}, which can take minutes.")
    limit = gpu.usable_memory if gpu else memory_limit(devices)
    options = COMPILER_OPTIONS if gpu else None
    memory = MemoryOptions(settings, requested or HardwareSettings(), devices, limit)
    with explain_missing_tools() if gpu else contextlib.nullcontext():
        fit = memory.search(plan.rows, plan.row_shape, options)
    step, advice = describe_step(memory.current, plan, data, devices, fit, limit), memory.advice()
    if gpu is None:
        return CompiledStep(step, advice)
    hlo, (_, flops) = fit.compiled.as_text(), _mean_work(settings, plan, data)
    bound = roofline_bound(gpu, step.precision, flops / len(devices), [(hlo, 1)])
    return CompiledStep(replace(step, device=device), advice, bound, hlo)


def describe_step(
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
        shard_optimizer=settings.shards_state,
        fsdp=settings.fsdp,
        remat=settings.remat,
        memory_bytes=fit.bytes,
        memory_limit_bytes=limit,
        fits=fit.fits,
    )


def _mean_work(settings: StepSettings, plan: Plan, data: PreparedData) -> tuple[float, float]:
    """Return the mean target tokens and FLOPs of a step."""
    order = epoch_order(data.corpus_weights, seed=0, epoch=0)
    pairs = order[:MAX_PAIRS_COUNTED]
    lengths = data.store.source.lengths[pairs], data.store.target.lengths[pairs]
    work = step_work(
        settings.model, *lengths, padded_tokens=0, multipliers=flop_multipliers(settings.trainable, settings.model)
    )
    steps = plan.steps_in_epoch * len(pairs) / len(order)
    return work.target_tokens / steps, work.flops / steps


def roofline_bound(gpu: Gpu, precision: str, flops: float, programs: list[tuple[str, float]]) -> Bound:
    """`programs` has the HLO text of each program, and how many times it runs in a step, which may be a fraction."""
    parsed = [(parse_kernels(hlo), runs) for hlo, runs in programs]
    launches = round(sum(runs * kernel.runs for kernels, runs in parsed for kernel in kernels))
    traffic_bytes = round(sum(runs * memory_traffic(kernels) for kernels, runs in parsed))
    peak_flops = {"float32": gpu.float32_flops, "bfloat16": gpu.bfloat16_flops, "int8": gpu.int8_flops}[precision]
    arithmetic_seconds, traffic_seconds = flops / peak_flops, traffic_bytes / gpu.bytes_per_second
    return Bound(launches, traffic_bytes, arithmetic_seconds, traffic_seconds, max(arithmetic_seconds, traffic_seconds))


def select_devices(target: Target | None, count: int | None) -> Devices:
    return compile_only_devices(GPUS[target], count or 1) if target else local_devices(count)


def compile_only_devices(gpu: Gpu, count: int) -> Devices:
    """Return devices that can compile programs but not run them. This changes JAX's settings for the process."""
    if count > MAX_TARGET_DEVICES:
        raise TransformerError(f"--devices can't be {count}: a --target takes at most {MAX_TARGET_DEVICES:,}.")
    if not any(map(is_cuda, accelerator_plugins())):
        raise TransformerError(f"--target needs the GPU compiler. {INSTALL}")
    if jax.__version_info__ >= FIRST_UNSUPPORTED_JAX:
        raise TransformerError(
            f"--target needs a jax older than {'.'.join(map(str, FIRST_UNSUPPORTED_JAX))}, since jax {jax.__version__} "
            f"can't compile cuDNN's attention without a GPU. {INSTALL}"
        )
    # Otherwise the plugin looks for a GPU and all of CUDA, and refuses to load without them.
    jax.config.update("jax_platforms", "cpu")
    # Only a real GPU can load such a program from the cache, and JAX would warn each time that it tried.
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    topology = topologies.get_topology_desc(platform="cuda", target_config=_target_config(gpu), topology=f"1x1x{count}")
    return tuple(topology.devices)


def _target_config(gpu: Gpu) -> str:
    """Return XLA's GpuTargetConfigProto as text."""
    major, minor = gpu.capability
    return f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {gpu.name}"
        dnn_version_info {{ major: 9 minor: 12 }}
        runtime_version {{ major: 13 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} }}
          core_count: {gpu.multiprocessors}
          fpus_per_core: {gpu.cuda_cores}
          clock_rate_ghz: {gpu.gigahertz}
          shared_memory_per_core: {gpu.shared_kib * 1024}
          shared_memory_per_block_optin: {(gpu.shared_kib - 1) * 1024}
          shared_memory_per_block: 49152
          l2_cache_size: {gpu.l2_cache_mib * 2**20}
          device_memory_size: {gpu.memory}
          memory_bandwidth: {gpu.bytes_per_second:.0f}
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


@contextlib.contextmanager
def explain_missing_tools() -> Iterator[None]:
    """Explain a missing CUDA tool. The tools may be installed in several ways, so only compiling shows one missing."""
    try:
        yield
    except RuntimeError as error:
        if not MISSING_TOOL.search(str(error)):
            raise
        raise TransformerError(f"--target needs cuDNN, ptxas and libdevice ({first_line(error)}). {INSTALL}") from error


class Kernel(NamedTuple):
    name: str
    bytes: int  # It reads and writes this many in one run.
    runs: int  # A loop whose length the compiler doesn't know counts once.


class Instruction(NamedTuple):
    name: str
    operation: str
    arrays: list[re.Match[str]]  # These are its results.
    operands: list[str]
    attributes: str


Computation = dict[str, Instruction]


def parse_kernels(text: str) -> list[Kernel]:
    """List the kernels in the HLO text of one or more GPU programs.

    A kernel is assumed to read each operand and write each result once, as if the GPU had no cache. Transfers between
    devices and the branches of conditionals aren't counted.
    """
    return [kernel for module in re.split(r"(?m)^(?=HloModule )", text) if module for kernel in _module_kernels(module)]


def _module_kernels(text: str) -> list[Kernel]:
    computations, entry = _parse_hlo(text)

    def walk(computation: Computation, runs: int) -> Iterator[Kernel]:
        for instruction in computation.values():
            if instruction.operation in KERNEL_OPERATIONS:
                yield Kernel(instruction.name, _bytes_moved(instruction, computation), runs)
            elif instruction.operation in ("while", "call"):
                (called,), trips = CALLED.findall(instruction.attributes), TRIP_COUNT.search(instruction.attributes)
                yield from walk(computations[called], runs * int(trips[1]) if trips else runs)

    return list(walk(computations[entry], 1))


def memory_traffic(kernels: list[Kernel]) -> int:
    return sum(kernel.bytes * kernel.runs for kernel in kernels)


def _parse_hlo(text: str) -> tuple[dict[str, Computation], str]:
    """Return the computations by name, and the name of the entry computation."""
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


def _bytes_moved(kernel: Instruction, computation: Computation) -> int:
    read = sorted(_total_bytes(computation[operand].arrays) for operand in kernel.operands)
    if any(kind in kernel.name for kind in IN_PLACE):
        return 2 * sum(read[:-1])  # The updates are read and written. The rest of the largest operand is untouched.
    written = kernel.arrays
    if kernel.operation == "custom-call" and len(written) > 1 and _is_workspace(written[-1]):
        written = written[:-1]
    return sum(read) + _total_bytes(written)


def _is_workspace(array: re.Match[str]) -> bool:
    """The workspace of a cuBLAS or cuDNN call appears as its last result, a flat array of bytes."""
    return array["element"] in ("s8", "u8") and array["sizes"].isdigit()


def _total_bytes(arrays: list[re.Match[str]]) -> int:
    def bits(array: re.Match[str]) -> int:
        return int(array["bits"] or 8) * math.prod(int(size) for size in array["sizes"].split(",") if size)

    return sum(map(bits, arrays)) // 8
