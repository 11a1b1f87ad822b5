"""Writes a model for CTranslate2, and runs it there to check the export."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import path_aware_map

from transformer.data.store import Sentences
from transformer.errors import import_extra
from transformer.interop.families import FAMILIES
from transformer.model.config import ModelConfig
from transformer.model.network import Params
from transformer.model.positions import sinusoids
from transformer.parallel.devices import aligned_empty
from transformer.search.options import MAX_LENGTH
from transformer.storage.folder import GenerationConfig, StoredModel
from transformer.terminal import note

ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu_tanh": "GELUTanh", "swish": "SWISH"}
BANNED_BIAS = -1e4  # Finite in float16 too.
# The projections that each of its linear maps joins.
SELF_ATTENTION = [("query", "key", "value"), ("output",)]
CROSS_ATTENTION = [("query",), ("key", "value"), ("output",)]

TOOLKIT = ("ctranslate2",)
BANS_IN_WEIGHTS = True
# The options that translate_batch takes: our name, and then its name and default.
OPTIONS: dict[str, tuple[str, float]] = {
    "beam": ("beam_size", 2),
    "alpha": ("length_penalty", 1),
    "no_repeat_ngram": ("no_repeat_ngram_size", 0),
    "repetition_penalty": ("repetition_penalty", 1),
    "temperature": ("sampling_temperature", 1),
    "top_k": ("sampling_topk", 1),
    "top_p": ("sampling_topp", 1),
}
USUAL_MOST_TOKENS = 256  # Its max_decoding_length.


# Fills CTranslate2's description of a Transformer with our weights.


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


# Writes a model for CTranslate2, and runs it there for the check.


def write(model: StoredModel, folder: Path, in_int8: bool = False) -> None:
    config = model.config
    spec = filled_spec(config, model.params, model.banned_ids, in_int8)
    pieces = _pieces(model, range(config.vocab_size))
    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    spec.config.bos_token = spec.config.decoder_start_token = pieces[config.start_id]
    spec.config.eos_token = pieces[config.end_id]
    # It would add a piece to a vocabulary that lacked this one, and our own have no <unk>.
    spec.config.unk_token = pieces[config.pad_id if model.tokenizer.unknown_id is None else model.tokenizer.unknown_id]
    spec.config.add_source_eos = not _files_add_end(model)
    spec.validate()
    spec.optimize()  # Stores equal weights once.
    spec.save(str(folder))
    for name, contents in model.tokenizer.files.items():
        (folder / name).write_bytes(contents)


def score(
    model: StoredModel, folder: Path, sources: Sentences, targets: Sentences, compute_type: str = "float32"
) -> list[float]:
    target_pieces = [_pieces(model, ids[:-1]) for ids in targets]
    results = _load(folder, compute_type).score_batch(_source_pieces(model, sources), target_pieces)
    return [sum(result.log_probs) for result in results]


def decode(
    model: StoredModel, folder: Path, sources: Sentences, first: Sequence[int], max_tokens: int
) -> list[list[int]]:
    """Greedily, and otherwise with the options that a user gets. Each output begins with `first`."""
    results = _load(folder, "float32").translate_batch(
        _source_pieces(model, sources),
        target_prefix=[_pieces(model, first)] * len(sources) if first else None,
        beam_size=1,
        min_decoding_length=len(first) + 1,
        max_decoding_length=max_tokens,
        return_end_token=True,
    )
    ids = {model.tokenizer.piece(token): token for token in range(model.config.vocab_size)}
    return [[ids[piece] for piece in result.hypotheses[0]] for result in results]


def note_what_to_give(model: StoredModel, first: Sequence[int]) -> None:
    """`first` are the tokens with which the model's outputs begin, in the languages of the check."""
    generation_config, tokenizer = model.generation_config, model.tokenizer
    if tokenizer.needs_languages:
        start, end = _pieces(model, [*tokenizer.source_start, tokenizer.end_id])
        note(f"Begin each source with its language's token, such as {start!r}, and end it with {end!r}.")
    if first:
        what = "the target language's token, as in " if tokenizer.needs_languages else ""
        note(f"Give translate_batch {what}target_prefix=[{_pieces(model, first)}] * len(sources).")
    if needed := _settings(generation_config):
        note(f"CTranslate2 stores no generation settings. Give translate_batch the model's: {', '.join(needed)}.")
    if generation_config.banned_ids and not generation_config.renormalises:
        note(
            "Warning: CTranslate2 shares out the probability of banned tokens, and this model's settings don't "
            "(renormalize_logits), so its beam search may write other text there."
        )


def _settings(generation_config: GenerationConfig) -> list[str]:
    options = generation_config.options
    needed = [f"{name}={options[ours]}" for ours, (name, usual) in OPTIONS.items() if options.get(ours, usual) != usual]
    if options.get("min_length", 0) > 1:
        needed.append(f"min_decoding_length={options['min_length']}")
    if generation_config.max_output_length < USUAL_MOST_TOKENS:
        # It can't force end-of-sentence, so it stops one place earlier.
        needed.append(f"max_decoding_length={generation_config.max_output_length - generation_config.forces_end}")
    return needed


def _load(folder: Path, compute_type: str) -> Any:
    import ctranslate2

    return ctranslate2.Translator(str(folder), compute_type=compute_type)


def _pieces(model: StoredModel, ids: Sequence[int]) -> list[str]:
    return list(map(model.tokenizer.piece, ids))


def _source_pieces(model: StoredModel, sources: Sentences) -> list[list[str]]:
    keep_end = _files_add_end(model)
    return [_pieces(model, ids if keep_end else ids[:-1]) for ids in sources]


def _files_add_end(model: StoredModel) -> bool:
    """With --tokenizer, a model of ours has the files of another family."""
    return next(family.files_add_end for family in FAMILIES.values() if family.tokenizer.kind == model.tokenizer.kind)
