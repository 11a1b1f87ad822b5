"""The GPUs that programs can be compiled for on a machine that has none."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

import jax
from jax.experimental import topologies
from jax.experimental.compilation_cache import compilation_cache

from transformer.benchmarking.settings import Target
from transformer.devices import Devices
from transformer.errors import TransformerError, first_line
from transformer.process import accelerator_plugins, is_cuda

GIB = 2**30
MOST_CARDS = 4096
INSTALL = 'In the project\'s folder, run: pip install ".[compile]"'
MISSING_TOOL = re.compile("cuDNN not found|libdevice not found|No PTX compilation provider|suitable version of ptxas")
# Autotuning needs a card, and would choose between Triton and cuBLAS for each product.
COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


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
    if count > MOST_CARDS:
        raise TransformerError(f"--devices can't be {count}: a --target takes at most {MOST_CARDS:,}.")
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
