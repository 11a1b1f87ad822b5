"""Aligns an output with its source, by the cross-attention weights of one teacher-forced pass."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from transformer.data.batching import Batch
from transformer.data.store import Sentences, TokenStore
from transformer.decoding.forward import decoder_states, forward_pairs
from transformer.engine.device_model import DeviceModel, ModelDef, Weights
from transformer.model.attention import Heads, dot_product_attention
from transformer.model.masks import Mask, same_sentence

MIN_ROW_LENGTH = 128  # This fits nearly any sentence, so that one compiled program serves most files.
EPSILON = 1e-20
MIN_INFORMATION = 1e-6  # Less is rounding error, which must not choose among the heads of a one-token output.

Links = Float[np.ndarray, "target source"]  # How much each target token attends to each source token. A row sums to 1.


def align(model: DeviceModel, sources: Sentences, targets: Sentences) -> list[Links]:
    """Align each pair in one teacher-forced pass, in the same precision as decoding."""
    outputs = forward_pairs(model, TokenStore.of(sources, targets), _links, MIN_ROW_LENGTH)
    trimmed = {index: links[:, : len(sources[index])].copy() for index, links in outputs}
    return [trimmed[index] for index in range(len(sources))]


def _links(model_def: ModelDef, weights: Weights, batch: Batch) -> Float[Array, "rows target source"]:
    """Nothing after the last cross-attention is needed, so the compiler drops it. An ensemble's first member aligns."""
    (member, own), *_ = model_def.with_weights(weights)
    attention_inputs = []

    def attention(queries: Heads, keys: Heads, values: Heads, mask: Mask, scaled: bool) -> Any:
        attention_inputs.append((queries.astype(jnp.float32), keys, values, mask, scaled))
        return member.backend.attention(batch.mask)(queries, keys, values, mask, scaled)

    decoder_states(member, own, batch, attention, for_decoding=True)
    # Fused attention never exposes its weights. Each layer attends to the target, and then to the source.
    layers = [dot_product_attention(*inputs)[1] for inputs in attention_inputs[1::2]]
    visible = same_sentence(batch.target.segments, batch.source.segments)[:, 0] & batch.mask[..., None]
    links = average_heads(layers, visible)
    # Rows are packed, so shift each token's links left until they begin at its own source.
    columns = visible.argmax(axis=-1, keepdims=True) + jnp.arange(links.shape[-1])
    return jnp.take_along_axis(links, columns, -1, mode="clip")


def average_heads(
    layers: Sequence[Float[Array, "rows heads target source"]], visible: Bool[Array, "rows target source"]
) -> Float[Array, "rows target source"]:
    """Average the heads' attention weights, favouring the heads that align. No model says which those are.

    An aligning head looks at one source token, and at a different one for each word. So a head is weighted by the
    mutual information between target and source positions within the sentence. Low layers count less, since their sharp
    heads follow the previous token rather than the next one.

    `visible` marks the positions that belong to one pair. Padding must see nothing.
    """
    target_lengths, is_live = jnp.maximum(visible.sum(axis=1), 1)[:, None], visible.any(axis=-1).astype(jnp.float32)

    def sentence_mean(values: Float[Array, "rows heads target source"]) -> Float[Array, "rows heads source"]:
        """Only its own sentence attends to a source token, so the sum may run over the whole row."""
        factors = jnp.broadcast_to(is_live[:, None, None], (*values.shape[:2], 1, values.shape[2]))
        return (factors @ values)[:, :, 0] / target_lengths

    # On a CPU, XLA's own sums over the targets and over the heads take four times as long as these.
    links, total = jnp.zeros(()), jnp.zeros(())
    for depth, weights in enumerate(layers, 1):
        marginal = sentence_mean(weights)[:, :, None]
        by_source = sentence_mean(weights * jnp.log((weights + EPSILON) / (marginal + EPSILON)))
        information = jnp.einsum("rhs,rts->rht", by_source, visible.astype(jnp.float32))
        head_weights = jnp.where(information < MIN_INFORMATION, 0, depth * information) ** 2 + EPSILON
        links += sum(head_weights[:, head, :, None] * weights[:, head] for head in range(weights.shape[1]))
        total += head_weights.sum(axis=1)
    return links / total[..., None]
