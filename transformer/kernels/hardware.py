"""A description of the hardware that a program is compiled for, which need not be the hardware that compiles it."""

import functools
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from transformer.errors import TransformerError

# The CPU features that each instruction set needs, as Linux names them. The best set comes first.
_AVX512 = {"avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"}
NATIVE_FEATURES = {
    "bf16": _AVX512 | {"avx512_vnni", "avx512_bf16"},
    "vnni": _AVX512 | {"avx512_vnni"},
    "avx512": _AVX512,
    "avx2": {"avx2", "fma"},
}
KERNELS_VARIABLE = "TRANSFORMER_KERNELS"


class Sizes(NamedTuple):
    """How much work suits one device."""

    decoding_rows: int  # Enough that the matmuls aren't limited by reading the weights.
    scan_steps: int  # Decoding steps between two chances to refill a slot.
    encoder_tokens_per_slot: int
    scoring_tokens: int
    loss_tokens: int  # The loss holds the logits of this many tokens at once.


@dataclass(frozen=True)
class Hardware:
    platform: str  # "cpu", "gpu" or "tpu".
    bfloat16: bool = False  # Whether matmuls are faster in bfloat16.
    vnni: bool = False  # Whether a CPU has AVX-512's instructions for 8-bit matmuls.
    native: str | None = None  # The instruction set for which kernels/cpu/ is to be built, if any.

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def is_tpu(self) -> bool:
        return self.platform == "tpu"

    @property
    def sizes(self) -> Sizes:
        return Sizes(128, 2, 5, 512, 512) if self.is_cpu else Sizes(1024, 8, 16, 8192, 8192)


def hardware_of(device: Any) -> Hardware:
    if device.platform == "cpu":
        features = cpu_features()
        return Hardware(
            "cpu",
            bfloat16="avx512_bf16" in features,
            vnni="avx512_vnni" in features,
            native=_native_instruction_set(features),
        )
    # NVIDIA cards have bfloat16 from Ampere on. TPUs, which report no capability, all have it.
    capability = str(getattr(device, "compute_capability", ""))
    return Hardware(device.platform, bfloat16=not capability.startswith(("5.", "6.", "7.")))


@functools.cache
def cpu_features() -> frozenset[str]:
    description = Path("/proc/cpuinfo")
    with description.open() if description.exists() else io.StringIO() as lines:
        return frozenset(next((line for line in lines if line.startswith("flags")), "").split())


def kernels_disabled() -> bool:
    return os.environ.get(KERNELS_VARIABLE) == "off"


def _native_instruction_set(features: frozenset[str]) -> str | None:
    supported = [name for name, needed in NATIVE_FEATURES.items() if needed <= features]
    setting = os.environ.get(KERNELS_VARIABLE) or "auto"
    if setting not in (choices := ["auto", "off", *supported]):
        raise TransformerError(f"{KERNELS_VARIABLE} can't be {setting!r} here. It takes one of {', '.join(choices)}.")
    return {"auto": next(iter(supported), None), "off": None}.get(setting, setting)
