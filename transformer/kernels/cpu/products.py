"""Weights packed into panels, and the product that skips idle rows."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from transformer.data.packing import round_up
from transformer.kernels.cpu.library import InstructionSet, Library

# Packing goes by blocks, which stay in the processor's cache and need no large temporary arrays.
BLOCK_OUTPUTS = 256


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


def pack(instructions: InstructionSet, precision: str, kernel: np.ndarray, less: np.ndarray | int = 0) -> Packed:
    """Packs `kernel - less`."""
    (outputs, inputs), panel = kernel.shape, instructions.panel
    dtype, in_word = (np.int8, 4) if precision == "int8" else (np.float32, 1)
    padded = round_up(outputs, panel), round_up(inputs, in_word)
    values = np.zeros((padded[0] // panel, padded[1] // in_word, panel, in_word), dtype)
    output_scale, totals = np.ones(padded[0], np.float32), np.zeros(padded[0], np.int32)
    starts = range(0, outputs, BLOCK_OUTPUTS)
    input_scale = np.ones(inputs, np.float32)
    if precision == "int8":
        # Inputs that are always large meet small weights, so evening out the columns evens out the inputs too.
        squares = sum(np.square(kernel[first : first + BLOCK_OUTPUTS] - less).sum(axis=0) for first in starts)
        input_scale = np.maximum(np.sqrt(squares / outputs), 1e-12)
    for first in starts:
        block = (kernel[first : first + BLOCK_OUTPUTS] - less) / input_scale
        if precision == "int8":
            scale = np.maximum(np.abs(block).max(axis=1), 1e-30) / instructions.largest_weight
            block = np.rint(np.nan_to_num(block / scale[:, None], copy=False))
            output_scale[first:][: len(block)], totals[first:][: len(block)] = scale, block.sum(axis=1)
        whole = np.zeros((round_up(len(block), panel), padded[1]), dtype)
        whole[: len(block), :inputs] = block
        words = whole.view(np.int32).reshape(-1, panel, padded[1] // in_word).swapaxes(1, 2)
        values.view(np.int32)[first // panel :][: len(words), ..., 0] = words
    return Packed(values, input_scale, output_scale, totals, (outputs, inputs))


def product(
    library: Library, rows: Float[Array, "rows inputs"], live: Bool[Array, " rows"], kernel: Packed
) -> Float[Array, "rows outputs"]:
    """A row that isn't live costs nothing, and gets zeros."""
    result = jax.ShapeDtypeStruct((len(rows), kernel.shape[0]), jnp.float32)
    return library.call("product", result, rows, live, *kernel.arrays)
