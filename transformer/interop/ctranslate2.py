"""Exports a model to CTranslate2, and runs it there to check the export."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import path_aware_map

from transformer.data.store import Sentences
from transformer.errors import TransformerError, import_extra
from transformer.interop.families import FAMILIES
from transformer.model.config import ModelConfig
from transformer.model.network import Params
from transformer.model.positions import sinusoids
from transformer.parallel.devices import aligned_empty
from transformer.search.options import MAX_LENGTH
from transformer.storage.folder import GenerationConfig, StoredModel
from transformer.terminal import note

PACKAGES = ("ctranslate2",)
# CTranslate2 stores no list of banned tokens, so they get an output bias that no logit can make up for.
BANS_IN_WEIGHTS = True
BANNED_BIAS = -1e4  # This is finite in float16 too.

ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu_tanh": "GELUTanh", "swish": "SWISH"}
# CTranslate2 fuses each group of projections into one linear layer.
SELF_ATTENTION = [("query", "key", "value"), ("output",)]
CROSS_ATTENTION = [("query",), ("key", "value"), ("output",)]

# Maps each of our options to its name and default in `translate_batch`.
OPTIONS: dict[str, tuple[str, float]] = {
    "beam": ("beam_size", 2),
    "alpha": ("length_penalty", 1),
    "no_repeat_ngram": ("no_repeat_ngram_size", 0),
    "repetition_penalty": ("repetition_penalty", 1),
    "temperature": ("sampling_temperature", 1),
    "top_k": ("sampling_topk", 1),
    "top_p": ("sampling_topp", 1),
}
DEFAULT_MAX_DECODING_LENGTH = 256


def write(model: StoredModel, folder: Path, int8: bool = False) -> None:
    config = model.config
    unsupported = {
        "--positions rotary": config.positions == "rotary",
        "--kv-heads": config.key_value_heads != config.heads,
        "--qk-norm": config.qk_norm,
    }
    if used := [name for name, is_used in unsupported.items() if is_used]:
        raise TransformerError(f"A model with {' and '.join(used)} can't be exported to CTranslate2.")
    spec = _build_spec(config, model.params, model.banned_ids, int8)
    tokens = _tokens(model, range(config.vocab_size))
    spec.register_source_vocabulary(tokens)
    spec.register_target_vocabulary(tokens)
    spec.config.bos_token = spec.config.decoder_start_token = tokens[config.start_id]
    spec.config.eos_token = tokens[config.end_id]
    # CTranslate2 would append an unk_token that the vocabulary lacks, and our own vocabularies have no <unk>.
    spec.config.unk_token = tokens[config.pad_id if model.tokenizer.unknown_id is None else model.tokenizer.unknown_id]
    spec.config.add_source_eos = not _tokenizer_adds_eos(model)
    spec.validate()
    spec.optimize()  # This stores tied weights once.
    spec.save(str(folder))
    for name, contents in model.tokenizer.files.items():
        (folder / name).write_bytes(contents)


def _build_spec(config: ModelConfig, params: Params, banned: Sequence[int], int8: bool) -> Any:
    """Return a TransformerSpec that has everything but the vocabulary."""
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
    filler = _SpecFiller(config, params, int8)
    filler.fill_stack(spec.encoder, "encoder")
    filler.fill_stack(spec.decoder, "decoder")

    embedding = params["embedding"]
    tied = [spec.decoder.projection] if config.tie_output else []
    filler.fill_matrix([spec.encoder.embeddings[0], spec.decoder.embeddings, *tied], embedding["table"])
    if not config.tie_output:
        filler.fill_matrix([spec.decoder.projection], embedding["kernel"])
    bias = np.array(embedding.get("bias", np.zeros(config.vocab_size)), np.float32)
    bias[list(banned)] = BANNED_BIAS
    if bias.any():
        spec.decoder.projection.bias = bias
    return spec


@dataclass(frozen=True)
class _SpecFiller:
    """Copies our parameters into the parts of a TransformerSpec."""

    config: ModelConfig
    params: Params
    int8: bool

    def fill_stack(self, spec: Any, name: str) -> None:
        config, params = self.config, self.params[name]
        spec.scale_embeddings = config.scale_embeddings
        if config.embedding_norm:
            self.fill_norm(spec.layernorm_embedding, params["embedding_norm"])
        if config.norm_position == "pre":
            self.fill_norm(spec.layer_norm, params["norm"])
        for index, layer in enumerate(spec.layer):
            self.fill_layer(layer, params[f"layer_{index}"])
        self.fill_positions(spec, self.params.get(f"{name}_positions", {}).get("table"))

    def fill_positions(self, spec: Any, table: Any) -> None:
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
            spec.position_encodings.encodings = sinusoids(config, MAX_LENGTH)  # Its default table differs.

    def fill_layer(self, spec: Any, params: Params) -> None:
        self.fill_attention(spec.self_attention, params, "self_attention", SELF_ATTENTION)
        if "cross_attention" in params:
            self.fill_attention(spec.attention, params, "cross_attention", CROSS_ATTENTION)
        self.fill_norm(spec.ffn.layer_norm, params["feed_forward_residual"]["norm"])
        self.fill_linear(spec.ffn.linear_0, params["feed_forward"]["widen"])
        self.fill_linear(spec.ffn.linear_1, params["feed_forward"]["narrow"])
        if self.config.gated:
            self.fill_linear(spec.ffn.linear_0_noact, params["feed_forward"]["gate"])

    def fill_attention(self, spec: Any, layer: Params, name: str, groups: Sequence[tuple[str, ...]]) -> None:
        spec.queries_scale = self.config.head_width**-0.5 if self.config.scale_attention else 1.0
        self.fill_norm(spec.layer_norm, layer[f"{name}_residual"]["norm"])
        for linear, group in zip(spec.linear, groups, strict=True):
            self.fill_linear(linear, *(layer[name][part] for part in group))

    def fill_linear(self, spec: Any, *parts: Params) -> None:
        kernels = [part["kernel"] for part in parts]
        self.fill_matrix([spec], np.concatenate(kernels) if len(kernels) > 1 else kernels[0])
        if "bias" in parts[0]:
            spec.bias = np.concatenate([part["bias"] for part in parts])

    def fill_matrix(self, specs: list[Any], weight: np.ndarray) -> None:
        if self.int8:
            weight, scale = _quantize(weight)
            for spec in specs:
                spec.weight_scale = scale
        for spec in specs:
            spec.weight = weight

    def fill_norm(self, spec: Any, params: Params) -> None:
        spec.gamma = params["scale"]
        if "shift" in params:
            spec.beta = params["shift"]


def _quantize(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 values and each row's scale. CTranslate2's own quantizer would modify the caller's array."""
    largest = np.maximum(matrix.max(axis=1), -matrix.min(axis=1))
    scale = 127 / np.where(largest > 1e-30, largest, 127)
    scaled = matrix * scale[:, None]
    return np.rint(scaled, out=scaled).astype(np.int8), scale


def fake_quantize(params: Params) -> Params:
    """Quantize the matrices to int8 and back, which gives the float32 values that an int8 export represents."""

    def round_trip(path: tuple[Any, ...], weight: np.ndarray) -> np.ndarray:
        if path[-1] != "kernel" and path != ("embedding", "table"):
            return weight
        values, scale = _quantize(weight)
        return np.divide(values, scale[:, None], out=aligned_empty(weight.shape, np.float32))

    return dict(path_aware_map(round_trip, params))


def score(
    model: StoredModel, folder: Path, sources: Sentences, targets: Sentences, compute_type: str = "float32"
) -> list[float]:
    """Return CTranslate2's log p(target | source) for each pair."""
    target_tokens = [_tokens(model, ids[:-1]) for ids in targets]
    results = _load(folder, compute_type).score_batch(_source_tokens(model, sources), target_tokens)
    return [sum(result.log_probs) for result in results]


def decode(
    model: StoredModel, folder: Path, sources: Sentences, forced_first: Sequence[int], max_tokens: int
) -> list[list[int]]:
    """Decode greedily, with CTranslate2's other defaults. Each output begins with `forced_first`."""
    results = _load(folder, "float32").translate_batch(
        _source_tokens(model, sources),
        target_prefix=[_tokens(model, forced_first)] * len(sources) if forced_first else None,
        beam_size=1,
        min_decoding_length=len(forced_first) + 1,
        max_decoding_length=max_tokens,
        return_end_token=True,
    )
    ids = {model.tokenizer.piece(token_id): token_id for token_id in range(model.config.vocab_size)}
    return [[ids[token] for token in result.hypotheses[0]] for result in results]


def print_usage_notes(model: StoredModel, forced_first: Sequence[int]) -> None:
    """Tell the user what to pass to `translate_batch`, since the export can't store it."""
    generation_config, tokenizer = model.generation_config, model.tokenizer
    if tokenizer.needs_languages:
        start, end = _tokens(model, [*tokenizer.source_start, tokenizer.end_id])
        note(f"Begin each source with its language's token, such as {start!r}, and end it with {end!r}.")
    if forced_first:
        what = "the target language's token, as in " if tokenizer.needs_languages else ""
        note(f"Give translate_batch {what}target_prefix=[{_tokens(model, forced_first)}] * len(sources).")
    if needed := _non_default_options(generation_config):
        note(f"CTranslate2 stores no generation settings. Give translate_batch the model's: {', '.join(needed)}.")
    if generation_config.banned_ids and not generation_config.renormalises:
        note(
            "Warning: CTranslate2 renormalises probabilities after banning tokens, and this model's settings don't "
            "(renormalize_logits), so its beam search may write other text there."
        )


def _non_default_options(generation_config: GenerationConfig) -> list[str]:
    options = generation_config.options
    needed = [
        f"{name}={options[ours]}" for ours, (name, default) in OPTIONS.items() if options.get(ours, default) != default
    ]
    if options.get("min_length", 0) > 1:
        needed.append(f"min_decoding_length={options['min_length']}")
    if generation_config.max_output_length < DEFAULT_MAX_DECODING_LENGTH:
        # It can't force end-of-sentence, so it must stop one token earlier.
        needed.append(f"max_decoding_length={generation_config.max_output_length - generation_config.forces_end}")
    return needed


def _load(folder: Path, compute_type: str) -> Any:
    import ctranslate2

    return ctranslate2.Translator(str(folder), compute_type=compute_type)


def _tokens(model: StoredModel, ids: Sequence[int]) -> list[str]:
    return list(map(model.tokenizer.piece, ids))


def _source_tokens(model: StoredModel, sources: Sentences) -> list[list[str]]:
    keep_eos = _tokenizer_adds_eos(model)
    return [_tokens(model, ids if keep_eos else ids[:-1]) for ids in sources]


def _tokenizer_adds_eos(model: StoredModel) -> bool:
    """The tokenizer's family decides, since a model trained with --tokenizer has another family's tokenizer."""
    return all(each.tokenizer_adds_eos for each in FAMILIES.values() if each.tokenizer.kind == model.tokenizer.kind)
