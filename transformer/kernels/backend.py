"""The default backend: each operation as XLA compiles it, for one kind of hardware and one precision."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.kernels import attention
from transformer.kernels.accelerator import decoding
from transformer.kernels.hardware import Hardware
from transformer.kernels.logits import Columns, Prediction, StoredLogits, frozen_logsumexp, weighted_logsumexp
from transformer.kernels.matmul import (
    Quantized,
    QuantizedTable,
    int8_project,
    int8_project_to_columns,
    project,
    project_to_columns,
    quantize,
    quantize_table,
)
from transformer.model.attention import Attention, KeysAndValues
from transformer.model.config import ModelConfig
from transformer.model.operations import Operations


@dataclass(frozen=True)
class XlaBackend:
    """The operations in plain JAX.

    Its matmuls take either a stored kernel or a converted one, but int8 needs a converted one.
    `live` marks the rows whose results are needed. XLA's shapes are fixed, so this backend ignores it.
    """

    hardware: Hardware
    precision: str  # "float32", "bfloat16" or "int8".
    fuses_qkv: ClassVar[bool] = True  # Whether the query, key and value projections are one fused matmul.
    skips_idle_rows: ClassVar[bool] = False

    @property
    def description(self) -> str:
        return "XLA's kernels"

    @property
    def operations(self) -> Operations:
        """The operations that replace the model's plain definitions."""
        return Operations(self.matmul, self.attention(), self.output_layer)

    def attention(self, live: Any = None) -> Attention:
        return functools.partial(attention.row_attention, self.hardware, self.attention_dtype)

    def empty_pages(self, config: ModelConfig, count: int, entries: int) -> tuple[Any, Any]:
        empty = attention.empty_pages if self.hardware.is_cpu else decoding.empty_pages
        return empty(config, self.attention_dtype, count, entries)

    def store(self, stored: tuple[Any, Any], page: Array, first: Array, new: KeysAndValues) -> tuple[Any, Any]:
        if self.hardware.is_cpu:
            return attention.store(stored, page, first, new)
        return decoding.store(self.hardware, stored, page, first, new)

    def paged_attention(self, live: Any) -> Any:
        attend = attention.paged_attention if self.hardware.is_cpu else decoding.paged_attention
        return functools.partial(attend, self.hardware)

    def with_threads(self, threads: int) -> "XlaBackend":
        return self  # XLA manages its own threads.

    @property
    def attention_dtype(self) -> Any:
        """On a CPU, attention's many small matmuls are no faster in bfloat16."""
        return jnp.float32 if self.precision == "float32" or self.hardware.is_cpu else jnp.bfloat16

    @property
    def decodes_in_bfloat16(self) -> bool:
        """Whether decoding's activations are bfloat16 too, since memory bandwidth limits an accelerator's step."""
        return self.precision == "bfloat16" and not self.hardware.is_cpu

    def convert_kernel(self, kernel: Float[Array, "outputs inputs"]) -> Array | Quantized:
        """Quantize or cast a kernel ahead of time, for `matmul`."""
        return quantize(kernel) if self.precision == "int8" else self.cast_kernel(kernel)

    def convert_output_kernel(self, kernel: Float[Array, "vocab width"]) -> Array | QuantizedTable:
        """Quantize or cast the output layer's kernel ahead of time, for `output_layer` and `prediction`."""
        return quantize_table(self.hardware, kernel) if self.precision == "int8" else self.cast_kernel(kernel)

    def cast_kernel(self, kernel: Array) -> Array:
        """Cast a kernel to the matmul's type. This is differentiable, so training keeps float32 parameters."""
        return kernel.astype(jnp.bfloat16) if self.precision == "bfloat16" else kernel

    @property
    def operand_dtype(self) -> Any:
        """The type in which a matmul's operands can be stored or sent without changing its result."""
        return jnp.bfloat16 if self.precision == "bfloat16" else jnp.float32

    def matmul(
        self, x: Float[Array, "... inputs"], kernel: Array | Quantized, live: Any = None
    ) -> Float[Array, "... outputs"]:
        rows = x.reshape(-1, x.shape[-1])
        if isinstance(kernel, Quantized):
            y = int8_project(self.hardware, rows, kernel)
        else:
            y = project(self.hardware, rows, self.cast_kernel(kernel))
        return y.reshape(*x.shape[:-1], -1)

    def output_layer(
        self, x: Float[Array, "... width"], kernel: Array | QuantizedTable, bias: Array | None
    ) -> Float[Array, "... vocab"]:
        if isinstance(kernel, QuantizedTable):
            return self._logit_columns(x, kernel, bias).T.reshape(*x.shape[:-1], -1)
        logits = self.matmul(x, kernel)
        return logits if bias is None else logits + bias

    def weighted_logsumexp(self, x: Array, kernel: Array, bias: Array | None, weights: Array) -> Float[Array, ""]:
        """The output layer for the loss: Σ weight · logsumexp(logits). `kernel` must already be cast."""
        return weighted_logsumexp(self.hardware, x, kernel, bias, weights)

    def frozen_logsumexp(self, x: Array, kernel: Array, bias: Array | None, live: Array) -> tuple[Array, Array]:
        """Each token's logsumexp(logits), and its gradient with respect to x. Only tokens with `live` = 1 count."""
        return frozen_logsumexp(self.hardware, x, self.cast_kernel(kernel), bias)

    def prediction(
        self, x: Float[Array, "... width"], kernel: Array | QuantizedTable, bias: Array | None, live: Any = None
    ) -> Prediction:
        """The output layer for a search."""
        if self.hardware.is_cpu:
            return StoredLogits(self._logit_columns(x, kernel, bias))
        return decoding.SinglePassLogits(self.output_layer(x.reshape(-1, x.shape[-1]), kernel, bias))

    def _logit_columns(self, x: Array, kernel: Array | QuantizedTable, bias: Array | None) -> Columns:
        rows = x.reshape(-1, x.shape[-1])
        if isinstance(kernel, QuantizedTable):
            columns = int8_project_to_columns(self.hardware, rows, kernel)
        else:
            columns = project_to_columns(self.hardware, rows, self.cast_kernel(kernel))
        return columns if bias is None else columns + bias[:, None]
