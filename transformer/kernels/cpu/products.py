"""Weights packed into panels, and the product that skips idle rows."""

import ctypes
import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from transformer.devices import aligned_empty
from transformer.kernels.cpu.library import Library, loaded
from transformer.rounding import round_up


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A kernel. In 8 bits, it is `output_scale[:, None] * whole numbers * input_scale`."""

    values: Any  # (panels, words, outputs in a panel, inputs in a word). A word is a float, or four bytes.
    input_scale: Any
    output_scale: Any
    totals: Any  # Of each output's whole numbers.
    shape: tuple[int, int] = field(metadata={"static": True})  # The kernel's.

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.values, self.input_scale, self.output_scale, self.totals


def pack(library: Library, precision: str, kernel: np.ndarray, mean: np.ndarray | None = None) -> Packed:
    """In 8 bits, it is `kernel - mean` that is packed."""
    (outputs, inputs), panel = kernel.shape, library.instruction_set.panel
    dtype, in_word = (np.int8, 4) if precision == "int8" else (np.float32, 1)
    places = round_up(outputs, panel)
    packed = Packed(
        aligned_empty((places // panel, math.ceil(inputs / in_word), panel, in_word), dtype),
        aligned_empty((inputs,), np.float32),
        aligned_empty((places,), np.float32),
        aligned_empty((places,), np.int32),
        (outputs, inputs),
    )
    for array in (packed.values[-1], *packed.arrays[1:]):  # The last panel may have unused places.
        array.fill(0)
    given = [np.ascontiguousarray(each, np.float32) for each in (kernel, np.zeros(inputs) if mean is None else mean)]
    # The fields of source/packing.h's Packing.
    words = [*(each.ctypes.data for each in given), outputs, inputs, *(each.ctypes.data for each in packed.arrays)]
    loaded(library.instructions).functions.transformer_pack((ctypes.c_int64 * len(words))(*words), precision == "int8")
    return packed


def product(
    library: Library, rows: Float[Array, "rows inputs"], live: Bool[Array, " rows"], kernel: Packed
) -> Float[Array, "rows outputs"]:
    """A row that isn't live costs nothing, and gets zeros."""
    result = jax.ShapeDtypeStruct((len(rows), kernel.shape[0]), jnp.float32)
    return library.call("product", result, rows, live, *kernel.arrays)
