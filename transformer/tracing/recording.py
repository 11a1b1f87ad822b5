"""Records every stage of one sentence, from the layers that train and decode."""

import functools
import os
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from transformer.data.packing import Batch, pack_lists, power_of_two, teacher_forced
from transformer.decoding.ready import ReadyModel
from transformer.decoding.request import Line
from transformer.decoding.search.settings import Sentence
from transformer.decoding.translator import Translator, ready_model
from transformer.devices import local_devices
from transformer.errors import TransformerError
from transformer.loading import read_model
from transformer.model.config import ModelConfig
from transformer.model.network import Params, Transformer
from transformer.storage.folder import StoredModel
from transformer.tracing.labels import labels

MAX_SOURCE_TOKENS, MAX_OUTPUT_TOKENS = 64, 128
LIKELIEST = 5
SUBLAYERS = ("self_attention", "cross_attention", "feed_forward")
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Trace:
    """docs/tracing.md gives each array's name and shape."""

    config: ModelConfig
    text: str  # With the prefix.
    output: str
    flags: list[str]
    source_ids: list[int]
    source_pieces: list[str]
    output_ids: list[int]
    output_pieces: list[str]
    likeliest: list[list[tuple[str, float]]]  # For each step: pieces and their probabilities.
    embedding: Arrays = field(repr=False)
    encoder: list[dict[str, Arrays]] = field(repr=False)  # By layer, then by sub-layer.
    decoder: list[dict[str, Arrays]] = field(repr=False)
    probabilities: np.ndarray = field(repr=False)


def trace(
    model: Translator | str | os.PathLike[str], text: str, *, prefix: str | None = None, checkpoint: str | int = "best"
) -> Trace:
    """Decode `text` greedily in float32, and record what every layer did. `model` is a loaded one, or a name."""
    ready = _in_float32(model, checkpoint)
    stored, request = ready.stored(), ready.request({"beam": 1, "prefix": prefix})
    (line,) = request.prepare([text])
    sentence = _only_sentence(line, min(MAX_SOURCE_TOKENS, stored.usage.max_source_length))
    (hypotheses,) = request.search([sentence._replace(cap=min(sentence.cap, MAX_OUTPUT_TOKENS))])
    translation, source, output = request.assemble(line, [hypotheses]), sentence.ids, hypotheses[0].ids

    probabilities, sown = _replay(stored, source, output)
    best = np.argsort(-probabilities, kind="stable")[:, :LIKELIEST].tolist()
    output_pieces = labels(stored.tokenizer, output)

    def label(step: int, token: int) -> str:
        return output_pieces[step] if token == output[step] else labels(stored.tokenizer, [token])[0]

    return Trace(
        stored.config,
        request.options.prefix + text,
        translation.text,
        translation.flags,
        source,
        labels(stored.tokenizer, source),
        output,
        output_pieces,
        [[(label(step, token), float(probabilities[step, token])) for token in row] for step, row in enumerate(best)],
        # The embedding is called for the source first.
        {name: calls[0][0, : len(source)] for name, calls in sown["embedding"].items()},
        _layers(sown["encoder"], stored.config.encoder_layers, len(source), len(source)),
        _layers(sown["decoder"], stored.config.decoder_layers, len(output), len(source)),
        probabilities,
    )


def _in_float32(model: Translator | str | os.PathLike[str], checkpoint: str | int) -> ReadyModel:
    if not isinstance(model, Translator):
        devices = local_devices()[:1]
        return ReadyModel(read_model(model, checkpoint), "float32", devices)
    if checkpoint != "best":
        raise TransformerError("A loaded model has only one set of weights. Give `checkpoint` to `load` instead.")
    ready = ready_model(model)
    return ready if ready.precision == "float32" else ReadyModel(ready.stored(), "float32", ready.placed.devices[:1])


def _only_sentence(line: Line, limit: int) -> Sentence:
    if not line.sentences:
        raise TransformerError("There is no text to trace.")
    tokens = sum(len(sentence.ids) for sentence in line.sentences)
    if line.too_long or tokens > limit:
        # Each part of a split line has its own prefix and end-of-sentence, so their sum is not the text's length.
        count = f"{tokens:,}" if len(line.sentences) == 1 and not line.too_long else "too many"
        raise TransformerError(f"The text has {count} tokens, and a trace of this model takes at most {limit}.")
    if len(line.sentences) > 1:
        raise TransformerError(f"This model splits the text into {len(line.sentences)} sentences. Trace one at a time.")
    return line.sentences[0]


def _replay(stored: StoredModel, source: list[int], output: list[int]) -> tuple[np.ndarray, dict[str, Any]]:
    """No position sees its future, so one pass over the whole output repeats every step of decoding."""
    length = power_of_two(max(len(source), len(output), 32))
    batch = teacher_forced(pack_lists([[source]], length), pack_lists([[output]], length), stored.config.start_id)

    # Left to themselves, accelerators round float32 operands to fewer bits.
    with jax.default_matmul_precision("highest"):
        probabilities, sown = jax.device_get(_recorded(stored.config, stored.params, batch))
    return probabilities[0, : len(output)], sown


@functools.partial(jax.jit, static_argnums=0)
def _recorded(config: ModelConfig, params: Params, batch: Batch) -> Any:
    logits, sown = Transformer(config).apply({"params": params}, batch.source, batch.target, mutable="intermediates")
    return jax.nn.softmax(logits), sown["intermediates"]


def _layers(sown: dict[str, Any], count: int, length: int, source_length: int) -> list[dict[str, Arrays]]:
    def sublayer(layer: dict[str, Any], name: str) -> Arrays:
        residual = dict(layer[f"{name}_residual"])
        norm = {f"norm_{when}": calls for when, calls in residual.pop("norm").items()}
        found = {key: calls[0][0] for key, calls in (layer[name] | residual | norm).items()}
        keys = source_length if name == "cross_attention" else length
        return {key: array[:, :length, :keys] if key == "weights" else array[:length] for key, array in found.items()}

    layers = (sown[f"layer_{index}"] for index in range(count))
    return [{name: sublayer(layer, name) for name in SUBLAYERS if name in layer} for layer in layers]
