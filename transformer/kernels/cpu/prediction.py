"""The output layer that keeps only each row's best candidates, and scores them again in float32."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from transformer.kernels.cpu.library import Library
from transformer.kernels.cpu.products import Packed, pack, product
from transformer.kernels.prediction import Candidates, Columns, TokenLists


class PackedTable(NamedTuple):
    """An output layer's kernel, as `mean + rest`. In 8 bits, what all tokens share would use up most of the bits."""

    rest: Packed
    mean: Any
    exact: Any  # The kernel itself, from which the best candidates are scored again.

    @property
    def shape(self) -> tuple[int, int]:
        return self.rest.shape


def pack_table(library: Library, precision: str, table: np.ndarray) -> PackedTable:
    mean = table.mean(axis=0) if precision == "int8" else np.zeros(table.shape[1], np.float32)
    return PackedTable(pack(library, precision, table, mean), mean, table)


class RunningBest(NamedTuple):
    """A Prediction. A row that isn't live has no candidates."""

    library: Library
    rows: Float[Array, "rows width"]
    live: Bool[Array, " rows"]
    packed: PackedTable
    bias: Float[Array, " vocab"] | None

    def candidates(self, count: int, banned: TokenLists, named: TokenLists, sums_unnamed: bool = False) -> Candidates:
        rows, vocab = len(self.rows), self.packed.shape[0]
        count, places = min(count, vocab), len(self.packed.rest.output_scale)
        bias: Any = np.where(np.arange(places) < vocab, 0, -np.inf).astype(np.float32)
        if self.bias is not None:
            bias = jnp.pad(self.bias, (0, places - vocab), constant_values=-jnp.inf)
        results = (
            jax.ShapeDtypeStruct((rows, count), jnp.int32),
            jax.ShapeDtypeStruct((rows, count + named.shape[1]), jnp.float32),
            jax.ShapeDtypeStruct((rows, 2), jnp.float32),
        )
        arrays = (
            self.rows,
            self.live,
            banned,
            named,
            self.packed.exact,
            self.packed.mean,
            bias,
            *self.packed.rest.arrays,
        )
        tokens, logits, normalisers = self.library.call("candidates", results, *arrays)
        unnamed = normalisers[:, 1] if sums_unnamed else None
        return Candidates(jnp.hstack([tokens, named]), logits, normalisers[:, 0], unnamed)

    def logits(self) -> Columns:
        return self.rows_of_logits().T

    def rows_of_logits(self) -> Float[Array, "rows vocab"]:
        logits = product(self.library, self.rows, self.live, self.packed.rest) + (self.rows @ self.packed.mean)[:, None]
        return logits if self.bias is None else logits + self.bias
