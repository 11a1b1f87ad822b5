"""Writes a model of the paper's architecture for CTranslate2, through its spec API."""

from pathlib import Path
from typing import Any

import numpy as np

from transformer.data.store import Sentences
from transformer.decoding.options import MAX_LENGTH
from transformer.errors import TransformerError, import_extra
from transformer.interop.families import FAMILIES
from transformer.model.network import Params
from transformer.model.positions import sinusoids
from transformer.storage.folder import StoredModel

TOOLKIT = ("ctranslate2",)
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
    _set_linear(spec.decoder.projection, {"kernel": embedding["table"]} | embedding)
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


def score(model: StoredModel, folder: Path, sources: Sentences, targets: Sentences) -> list[float]:
    import ctranslate2

    def pieces(sentences: Sentences, keep_end: bool) -> list[list[str]]:
        return [[model.tokenizer.piece(token) for token in (ids if keep_end else ids[:-1])] for ids in sentences]

    translator = ctranslate2.Translator(str(folder), compute_type="float32")
    results = translator.score_batch(pieces(sources, FAMILIES[model.family].files_add_end), pieces(targets, False))
    return [sum(result.log_probs) for result in results]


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
