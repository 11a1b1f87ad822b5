"""The form of each operation for some hardware and a precision."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.kernels import attention as pages
from transformer.kernels.accelerator import decoding as accelerator_pages
from transformer.kernels.accelerator.decoding import SinglePassLogits
from transformer.kernels.attention import attention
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
    """Its products take stored kernels, or those that `converted` has made of them. int8 takes only the latter.

    These are the forms that XLA compiles. With its fixed shapes, they gain nothing from knowing which rows are `live`.
    """

    hardware: Hardware
    precision: str  # "float32", "bfloat16" or "int8".
    joins_projections: ClassVar[bool] = True
    skips_idle_rows: ClassVar[bool] = False

    @property
    def description(self) -> str:
        return "XLA's kernels"

    @property
    def operations(self) -> Operations:
        """What the model is handed in place of its plain definitions."""
        return Operations(self.matmul, self.attention(), self.output_layer)

    def attention(self, live: Any = None) -> Attention:
        return functools.partial(attention, self.hardware, self.attention_dtype)

    def empty_pages(self, config: ModelConfig, count: int, entries: int) -> tuple[Any, Any]:
        empty = pages.empty_pages if self.hardware.is_cpu else accelerator_pages.empty_pages
        return empty(config, self.attention_dtype, count, entries)

    def store(self, stored: tuple[Any, Any], page: Array, first: Array, new: KeysAndValues) -> tuple[Any, Any]:
        if self.hardware.is_cpu:
            return pages.store(stored, page, first, new)
        return accelerator_pages.store(self.hardware, stored, page, first, new)

    def paged_attention(self, live: Any) -> Any:
        attend = pages.paged_attention if self.hardware.is_cpu else accelerator_pages.paged_attention
        return functools.partial(attend, self.hardware)

    def with_threads(self, threads: int) -> "XlaBackend":
        return self  # XLA has threads of its own.

    @property
    def attention_dtype(self) -> Any:
        """On a CPU, attention's many small products are no faster in bfloat16."""
        return jnp.float32 if self.precision == "float32" or self.hardware.is_cpu else jnp.bfloat16

    @property
    def decodes_in_bfloat16(self) -> bool:
        """Whether decoding's activations are bfloat16 too. An accelerator's step is held up by moving them."""
        return self.precision == "bfloat16" and not self.hardware.is_cpu

    def converted(self, kernel: Float[Array, "outputs inputs"]) -> Array | Quantized:
        return quantize(kernel) if self.precision == "int8" else self.rounded(kernel)

    def converted_output(self, kernel: Float[Array, "vocab width"]) -> Array | QuantizedTable:
        return quantize_table(self.hardware, kernel) if self.precision == "int8" else self.rounded(kernel)

    def rounded(self, kernel: Array) -> Array:
        """Differentiable, so that training keeps float32 weights."""
        return kernel.astype(jnp.bfloat16) if self.precision == "bfloat16" else kernel

    @property
    def frozen_dtype(self) -> Any:
        """For a matrix that training leaves as it is. Its products are the same as if it were float32."""
        return jnp.bfloat16 if self.precision == "bfloat16" else jnp.float32

    def matmul(
        self, x: Float[Array, "... inputs"], kernel: Array | Quantized, live: Any = None
    ) -> Float[Array, "... outputs"]:
        rows = x.reshape(-1, x.shape[-1])
        if isinstance(kernel, Quantized):
            y = int8_project(self.hardware, rows, kernel)
        else:
            y = project(self.hardware, rows, self.rounded(kernel))
        return y.reshape(*x.shape[:-1], -1)

    def output_layer(
        self, x: Float[Array, "... width"], kernel: Array | QuantizedTable, bias: Array | None
    ) -> Float[Array, "... vocab"]:
        if isinstance(kernel, QuantizedTable):
            return self._logit_columns(x, kernel, bias).T.reshape(*x.shape[:-1], -1)
        logits = self.matmul(x, kernel)
        return logits if bias is None else logits + bias

    def weighted_logsumexp(self, x: Array, kernel: Array, bias: Array | None, weights: Array) -> Float[Array, ""]:
        """The output layer for the loss: Σ weight · logsumexp(logits). `kernel` is already `rounded`."""
        return weighted_logsumexp(self.hardware, x, kernel, bias, weights)

    def frozen_logsumexp(self, x: Array, kernel: Array, bias: Array | None, live: Array) -> tuple[Array, Array]:
        """Each token's logsumexp(logits), and its gradient by that token's x. Only those with a `live` of 1 count."""
        return frozen_logsumexp(self.hardware, x, self.rounded(kernel), bias)

    def prediction(
        self, x: Float[Array, "... width"], kernel: Array | QuantizedTable, bias: Array | None, live: Any = None
    ) -> Prediction:
        """The output layer for a search."""
        if self.hardware.is_cpu:
            return StoredLogits(self._logit_columns(x, kernel, bias))
        return SinglePassLogits(self.output_layer(x.reshape(-1, x.shape[-1]), kernel, bias))

    def _logit_columns(self, x: Array, kernel: Array | QuantizedTable, bias: Array | None) -> Columns:
        rows = x.reshape(-1, x.shape[-1])
        if isinstance(kernel, QuantizedTable):
            columns = int8_project_to_columns(self.hardware, rows, kernel)
        else:
            columns = project_to_columns(self.hardware, rows, self.rounded(kernel))
        return columns if bias is None else columns + bias[:, None]
