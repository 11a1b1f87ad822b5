"""The description of the hardware that a program is made for, which need not be the hardware at hand."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple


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

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def sizes(self) -> Sizes:
        return Sizes(128, 2, 5, 512, 512) if self.is_cpu else Sizes(1024, 8, 16, 8192, 8192)


def hardware_of(device: Any) -> Hardware:
    if device.platform == "cpu":
        features = cpu_features()
        return Hardware("cpu", bfloat16="avx512_bf16" in features, vnni="avx512_vnni" in features)
    # NVIDIA cards have bfloat16 from Ampere on. TPUs, which report no capability, all have it.
    capability = str(getattr(device, "compute_capability", ""))
    return Hardware(device.platform, bfloat16=not capability.startswith(("5.", "6.", "7.")))


def cpu_features() -> frozenset[str]:
    description = Path("/proc/cpuinfo")
    return frozenset(description.read_text().split() if description.exists() else ())
