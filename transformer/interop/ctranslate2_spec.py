"""Fills CTranslate2's description of a Transformer with our weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax.traverse_util import path_aware_map

from transformer.decoding.options import MAX_LENGTH
from transformer.devices import aligned_empty
from transformer.errors import import_extra
from transformer.model.config import ModelConfig
from transformer.model.network import Params
from transformer.model.positions import sinusoids

ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu_tanh": "GELUTanh", "swish": "SWISH"}
BANNED_BIAS = -1e4  # Finite in float16 too.
# The projections that each of its linear maps joins.
SELF_ATTENTION = [("query", "key", "value"), ("output",)]
CROSS_ATTENTION = [("query",), ("key", "value"), ("output",)]


def filled_spec(config: ModelConfig, params: Params, banned: Sequence[int], in_int8: bool) -> Any:
    """All but the vocabulary. It has no list of `banned` tokens, so they get a bias that no logit makes up for."""
    specs = import_extra("ctranslate2", "ctranslate2", "This export").specs
    shared = {
        "pre_norm": config.norm_position == "pre",
        "activation": getattr(specs.Activation, ACTIVATIONS[config.activation]),
        "layernorm_embedding": config.embedding_norm,
        "relative_attention_bias": config.positions == "relative",
        "ffn_glu": config.gated,
        "rms_norm": config.norm == "rms",
        "head_dim": config.head_width,
    }
    spec = specs.TransformerSpec(
        specs.TransformerEncoderSpec(config.encoder_layers, config.heads, **shared),
        specs.TransformerDecoderSpec(config.decoder_layers, config.heads, **shared),
    )
    spec.config.layer_norm_epsilon = config.norm_epsilon
    if config.scale_output:
        spec.decoder.scale_outputs = config.width**-0.5
    filler = _Filler(config, params, in_int8)
    filler.stack(spec.encoder, "encoder")
    filler.stack(spec.decoder, "decoder")

    embedding = params["embedding"]
    tied = [spec.decoder.projection] if config.tie_output else []
    filler.matrix([spec.encoder.embeddings[0], spec.decoder.embeddings, *tied], embedding["table"])
    if not config.tie_output:
        filler.matrix([spec.decoder.projection], embedding["kernel"])
    bias = np.array(embedding.get("bias", np.zeros(config.vocab_size)), np.float32)
    bias[list(banned)] = BANNED_BIAS
    if bias.any():
        spec.decoder.projection.bias = bias
    return spec


def rounded_params(params: Params) -> Params:
    """The float32 weights that an export in int8 stands for."""

    def rounded(path: tuple[Any, ...], weight: np.ndarray) -> np.ndarray:
        if path[-1] != "kernel" and path != ("embedding", "table"):
            return weight
        values, scale = _quantized(weight)
        return np.divide(values, scale[:, None], out=aligned_empty(weight.shape, np.float32))

    return dict(path_aware_map(rounded, params))


def _quantized(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers up to ±127, and what each row was multiplied by. The library's own rounding changes its input."""
    largest = np.maximum(matrix.max(axis=1), -matrix.min(axis=1))
    scale = 127 / np.where(largest > 1e-30, largest, 127)
    scaled = matrix * scale[:, None]
    return np.rint(scaled, out=scaled).astype(np.int8), scale


@dataclass(frozen=True)
class _Filler:
    config: ModelConfig
    params: Params
    in_int8: bool

    def stack(self, spec: Any, name: str) -> None:
        config, weights = self.config, self.params[name]
        spec.scale_embeddings = config.scale_embeddings
        if config.embedding_norm:
            self.norm(spec.layernorm_embedding, weights["embedding_norm"])
        if config.norm_position == "pre":
            self.norm(spec.layer_norm, weights["norm"])
        for index, layer in enumerate(spec.layer):
            self.layer(layer, weights[f"layer_{index}"])
        self.positions(spec, self.params.get(f"{name}_positions", {}).get("table"))

    def positions(self, spec: Any, table: Any) -> None:
        config = self.config
        if config.positions == "relative":
            for layer in spec.layer:
                layer.self_attention.relative_attention_bias = table
                layer.self_attention.relative_attention_max_distance = np.int32(config.relative_max_distance)
        elif config.positions == "learnt":
            spec.position_encodings.encodings = table[config.position_offset :]
        elif config.positions == "none":
            spec.position_encodings.encodings = np.zeros((MAX_LENGTH, config.width), np.float32)
        else:
            spec.position_encodings.encodings = sinusoids(config, MAX_LENGTH)  # Its own table differs from ours.

    def layer(self, spec: Any, weights: Params) -> None:
        self.attention(spec.self_attention, weights, "self_attention", SELF_ATTENTION)
        if "cross_attention" in weights:
            self.attention(spec.attention, weights, "cross_attention", CROSS_ATTENTION)
        self.norm(spec.ffn.layer_norm, weights["feed_forward_residual"]["norm"])
        self.linear(spec.ffn.linear_0, weights["feed_forward"]["widen"])
        self.linear(spec.ffn.linear_1, weights["feed_forward"]["narrow"])
        if self.config.gated:
            self.linear(spec.ffn.linear_0_noact, weights["feed_forward"]["gate"])

    def attention(self, spec: Any, layer: Params, name: str, groups: Sequence[tuple[str, ...]]) -> None:
        spec.queries_scale = self.config.head_width**-0.5 if self.config.scale_attention else 1.0
        self.norm(spec.layer_norm, layer[f"{name}_residual"]["norm"])
        for linear, group in zip(spec.linear, groups, strict=True):
            self.linear(linear, *(layer[name][part] for part in group))

    def linear(self, spec: Any, *parts: Params) -> None:
        self.matrix([spec], np.concatenate([part["kernel"] for part in parts]) if parts[1:] else parts[0]["kernel"])
        if "bias" in parts[0]:
            spec.bias = np.concatenate([part["bias"] for part in parts])

    def matrix(self, specs: list[Any], weight: np.ndarray) -> None:
        if self.in_int8:
            weight, scale = _quantized(weight)
            for spec in specs:
                spec.weight_scale = scale
        for spec in specs:
            spec.weight = weight

    def norm(self, spec: Any, weights: Params) -> None:
        spec.gamma = weights["scale"]
        if "shift" in weights:
            spec.beta = weights["shift"]
