"""The GPUs that programs can be compiled for on a machine that has none."""

import importlib.util
from dataclasses import dataclass

from jax.experimental import topologies

from transformer.devices import Devices
from transformer.errors import TransformerError

GIB = 2**30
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


CARDS = {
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
    """Programs can be compiled for these, but not run."""
    if not importlib.util.find_spec("jax_plugins"):
        raise TransformerError('--target needs the GPU compiler: pip install "transformer[compile]".')
    topology = topologies.get_topology_desc(platform="cuda", target_config=_described(card), topology=f"1x1x{count}")
    return tuple(topology.devices)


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
