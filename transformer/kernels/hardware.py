"""The description of the hardware that a program is made for, which need not be the hardware at hand."""

import functools
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from transformer.errors import TransformerError

# Each set's features as Linux names them, from the widest set down.
_AVX512 = {"avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"}
NATIVE_FEATURES = {
    "bf16": _AVX512 | {"avx512_vnni", "avx512_bf16"},
    "vnni": _AVX512 | {"avx512_vnni"},
    "avx512": _AVX512,
    "avx2": {"avx2", "fma"},
}
KERNELS_SETTING = "TRANSFORMER_KERNELS"


class Sizes(NamedTuple):
    """How much work suits one device."""

    decoding_rows: int  # Enough that the products aren't held up by reading the weights.
    scan_steps: int  # Decoding steps between two chances to refill a slot.
    encoder_tokens_per_slot: int
    scoring_tokens: int
    loss_tokens: int  # Whose logits are held at once.


@dataclass(frozen=True)
class Hardware:
    platform: str  # "cpu", "gpu" or "tpu".
    bfloat16: bool = False  # Whether products are faster in bfloat16.
    vnni: bool = False  # Whether a CPU has AVX-512's instructions for 8-bit products.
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
            "cpu", bfloat16="avx512_bf16" in features, vnni="avx512_vnni" in features, native=_native(features)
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
    return os.environ.get(KERNELS_SETTING) == "off"


def _native(features: frozenset[str]) -> str | None:
    possible = [name for name, needed in NATIVE_FEATURES.items() if needed <= features]
    asked = os.environ.get(KERNELS_SETTING) or "auto"
    if asked not in (choices := ["auto", "off", *possible]):
        raise TransformerError(f"{KERNELS_SETTING} can't be {asked!r} here. It takes one of {', '.join(choices)}.")
    return {"auto": next(iter(possible), None), "off": None}.get(asked, asked)
