"""Writes a model of the paper's architecture for CTranslate2, through its spec API."""

from pathlib import Path
from typing import Any

import numpy as np

from transformer.data.store import Sentences
from transformer.decoding.options import MAX_LENGTH
from transformer.decoding.ready import banned_ids
from transformer.errors import TransformerError, import_extra
from transformer.interop.families import FAMILIES
from transformer.model.network import Params
from transformer.model.positions import sinusoids
from transformer.storage.folder import StoredModel, Usage
from transformer.terminal import note

TOOLKIT = ("ctranslate2",)
# A CTranslate2 model holds no list of banned tokens, so they get a bias that no logit makes up for.
BANS_IN_WEIGHTS = True
BANNED_BIAS = -1e4  # Finite in float16 too.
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
ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu_tanh": "GELUTanh", "swish": "SWISH"}
EXPRESSIBLE: dict[str, list[Any]] = {
    "norm": ["layer"],
    "positions": ["sinusoidal", "sinusoidal_halves"],
    "gated": [False],
    "scale_attention": [True],
    "scale_output": [False],
}


def write(model: StoredModel, folder: Path) -> None:
    config, params = model.config, model.params
    if lost := [
        f"{name} = {getattr(config, name)!r}" for name, ok in EXPRESSIBLE.items() if getattr(config, name) not in ok
    ]:
        raise TransformerError(
            f"The export to CTranslate2 can't express {', '.join(lost)}. "
            "For T5, export --to huggingface and run ct2-transformers-converter on the result."
        )
    specs = import_extra("ctranslate2", "ctranslate2", "This export").specs
    spec = specs.TransformerSpec.from_config(
        (config.encoder_layers, config.decoder_layers),
        config.heads,
        pre_norm=config.norm_position == "pre",
        activation=getattr(specs.Activation, ACTIVATIONS[config.activation]),
    )
    embedding = params["embedding"]
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = embedding["table"]
    bias = np.array(embedding.get("bias", np.zeros(config.vocab_size)), np.float32)
    bias[list(banned_ids(model))] = BANNED_BIAS
    _set_linear(spec.decoder.projection, {"kernel": embedding.get("kernel", embedding["table"]), "bias": bias})
    for stack, weights in ((spec.encoder, params["encoder"]), (spec.decoder, params["decoder"])):
        stack.scale_embeddings = config.scale_embeddings
        stack.position_encodings.encodings = sinusoids(config, MAX_LENGTH)  # Its own table differs from ours.
        if config.norm_position == "pre":
            _set_norm(stack.layer_norm, weights["norm"])
        for index, layer in enumerate(stack.layer):
            _set_layer(layer, weights[f"layer_{index}"])

    pieces = [model.tokenizer.piece(token) for token in range(config.vocab_size)]
    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    spec.config.bos_token = spec.config.decoder_start_token = pieces[config.start_id]
    spec.config.eos_token = pieces[config.end_id]
    # It would add a piece to a vocabulary that lacked this one, and our own have no <unk>.
    spec.config.unk_token = pieces[config.pad_id if model.tokenizer.unknown_id is None else model.tokenizer.unknown_id]
    spec.config.add_source_eos = not FAMILIES[model.family].files_add_end
    spec.config.layer_norm_epsilon = config.norm_epsilon
    spec.validate()
    spec.optimize(quantization=None)
    spec.save(str(folder))
    for name, contents in model.tokenizer.files.items():
        (folder / name).write_bytes(contents)
    _note_differences(model.usage)


def score(model: StoredModel, folder: Path, sources: Sentences, targets: Sentences) -> list[float]:
    target_pieces = [list(map(model.tokenizer.piece, ids[:-1])) for ids in targets]
    results = _load(folder).score_batch(_source_pieces(model, sources), target_pieces)
    return [sum(result.log_probs) for result in results]


def decode(model: StoredModel, folder: Path, sources: Sentences, most_tokens: int) -> list[list[int]]:
    """Greedily, and otherwise with the options that a user gets."""
    results = _load(folder).translate_batch(
        _source_pieces(model, sources), beam_size=1, max_decoding_length=most_tokens, return_end_token=True
    )
    ids = {model.tokenizer.piece(token): token for token in range(model.config.vocab_size)}
    return [[ids[piece] for piece in result.hypotheses[0]] for result in results]


def _load(folder: Path) -> Any:
    import ctranslate2

    return ctranslate2.Translator(str(folder), compute_type="float32")


def _source_pieces(model: StoredModel, sources: Sentences) -> list[list[str]]:
    keep_end = FAMILIES[model.family].files_add_end
    return [list(map(model.tokenizer.piece, ids if keep_end else ids[:-1])) for ids in sources]


def _note_differences(usage: Usage) -> None:
    options = usage.options
    needed = [f"{name}={options[ours]}" for ours, (name, usual) in OPTIONS.items() if options.get(ours, usual) != usual]
    if options.get("min_length", 0) > 1:
        needed.append(f"min_decoding_length={options['min_length']}")
    if needed:
        note(f"CTranslate2 stores no generation settings. Give translate_batch the model's: {', '.join(needed)}.")
    if usage.banned_ids and not usage.renormalises:
        note(
            "Warning: CTranslate2 shares out the probability of banned tokens, and this model's settings don't "
            "(renormalize_logits), so its beam search may write other text there."
        )


def _set_layer(layer: Any, weights: Params) -> None:
    attentions = [(layer.self_attention, "self_attention", [("query", "key", "value"), ("output",)])]
    if "cross_attention" in weights:
        attentions.append((layer.attention, "cross_attention", [("query",), ("key", "value"), ("output",)]))
    for attention, name, groups in attentions:
        _set_norm(attention.layer_norm, weights[f"{name}_residual"]["norm"])
        for linear, group in zip(attention.linear, groups, strict=True):
            _set_linear(linear, *(weights[name][part] for part in group))
    _set_norm(layer.ffn.layer_norm, weights["feed_forward_residual"]["norm"])
    _set_linear(layer.ffn.linear_0, weights["feed_forward"]["widen"])
    _set_linear(layer.ffn.linear_1, weights["feed_forward"]["narrow"])


def _set_linear(linear: Any, *parts: Params) -> None:
    linear.weight = np.concatenate([part["kernel"] for part in parts])
    if "bias" in parts[0]:
        linear.bias = np.concatenate([part["bias"] for part in parts])


def _set_norm(norm: Any, weights: Params) -> None:
    norm.gamma, norm.beta = weights["scale"], weights["shift"]
