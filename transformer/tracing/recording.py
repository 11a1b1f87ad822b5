"""Records the activations of one sentence, from the same Flax modules that train and decode."""

import functools
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from transformer.data.batching import Batch, pack_lists, power_of_two, teacher_forcing_batch
from transformer.decoding.options import Task
from transformer.decoding.pipeline import Line
from transformer.decoding.translator import Translator
from transformer.errors import TransformerError
from transformer.loading import read_model
from transformer.model.config import ModelConfig
from transformer.model.network import Params, Transformer
from transformer.parallel.devices import local_devices
from transformer.search.state import Sentence
from transformer.storage.folder import StoredModel
from transformer.tokenizers.base import Tokenizer

MAX_SOURCE_TOKENS, MAX_OUTPUT_TOKENS = 64, 128
TOP_K = 5  # A trace lists this many of the likeliest tokens at each step.
SUBLAYERS = ("self_attention", "cross_attention", "feed_forward")
START_LABEL = "<start>"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

Arrays = dict[str, np.ndarray]
# This is Flax's "intermediates" collection. It is nested like the modules, and each leaf has one array per call.
Intermediates = dict[str, Any]


@dataclass(frozen=True)
class Trace:
    """The tokens and activations of one decoded sentence. docs/tracing.md gives each array's name and shape."""

    config: ModelConfig
    text: str  # This includes the prefix.
    output: str
    flags: list[str]
    source_ids: list[int]
    source_pieces: list[str]
    output_ids: list[int]
    output_pieces: list[str]
    likeliest: list[list[tuple[str, float]]]  # Each step has its top tokens and their probabilities.
    embedding: Arrays = field(repr=False)
    encoder: list[dict[str, Arrays]] = field(repr=False)  # Index it by layer, then by sub-layer.
    decoder: list[dict[str, Arrays]] = field(repr=False)
    probabilities: np.ndarray = field(repr=False)
    logits: np.ndarray = field(repr=False, default_factory=lambda: np.empty((0, 0)))
    likeliest_ids: list[list[int]] = field(repr=False, default_factory=list)
    decoder_embedding: Arrays = field(repr=False, default_factory=dict)
    # These are the final norms of a pre-norm model. They are empty in a post-norm model.
    encoder_norm: Arrays = field(repr=False, default_factory=dict)
    decoder_norm: Arrays = field(repr=False, default_factory=dict)
    output_bias: np.ndarray | None = field(repr=False, default=None)
    unknown_id: int | None = None
    partial_outputs: list[str] = field(repr=False, default_factory=list)  # The output's text after each step.


def trace(
    model: Translator | str | os.PathLike[str],
    text: str,
    *,
    prefix: str | None = None,
    source_language: str | None = None,
    target_language: str | None = None,
    task: Task | None = None,
    checkpoint: str | int = "best",
) -> Trace:
    """Decode `text` greedily in float32, and record what every layer did. `model` is a loaded model or a name."""
    ready = _in_float32(model, checkpoint)
    prompt = {"prefix": prefix, "source_language": source_language, "target_language": target_language}
    # Masks would put tokens on the page that are not in the user's text, and restoring them takes a beam search.
    options = {"beam": 1, "protect": False, "split_sentences": False, "task": task}
    stored, request = ready.stored(), ready.pipeline(options | prompt)
    (line,) = request.prepare([text], allow_copy=False)
    sentence = _single_sentence(line, min(MAX_SOURCE_TOKENS, stored.generation_config.max_source_length))
    (hypotheses,) = request.search([sentence._replace(max_new_tokens=min(sentence.max_new_tokens, MAX_OUTPUT_TOKENS))])
    translation = request.assemble(line, list(request.detokenize([hypotheses])))
    source, output = sentence.ids, list(hypotheses[0].ids)

    logits, probabilities, recorded = _record(stored, source, output)
    top_ids = np.argsort(-probabilities, kind="stable")[:, :TOP_K].tolist()
    output_pieces = token_labels(stored.tokenizer, output)

    def label(step: int, token: int) -> str:
        return output_pieces[step] if token == output[step] else token_labels(stored.tokenizer, [token])[0]

    config, params = stored.config, stored.params
    return Trace(
        config=config,
        text=request.options.prefix + text,
        output=translation.text,
        flags=translation.flags,
        source_ids=source,
        source_pieces=token_labels(stored.tokenizer, source),
        output_ids=output,
        output_pieces=output_pieces,
        likeliest=[
            [(label(step, token), float(probabilities[step, token])) for token in row]
            for step, row in enumerate(top_ids)
        ],
        likeliest_ids=top_ids,
        embedding=_embedding_arrays(recorded, params, "encoder", len(source)),
        decoder_embedding=_embedding_arrays(recorded, params, "decoder", len(output)),
        encoder=_layer_arrays(recorded["encoder"], params["encoder"], config.encoder_layers, len(source), len(source)),
        decoder=_layer_arrays(recorded["decoder"], params["decoder"], config.decoder_layers, len(output), len(source)),
        encoder_norm=_norm_arrays(recorded["encoder"], params["encoder"], len(source)),
        decoder_norm=_norm_arrays(recorded["decoder"], params["decoder"], len(output)),
        logits=logits,
        probabilities=probabilities,
        output_bias=np.array(params["embedding"]["bias"]) if config.output_bias else None,
        unknown_id=stored.tokenizer.unknown_id,
        partial_outputs=[stored.tokenizer.decode_output(output[: step + 1]) for step in range(len(output))],
    )


def _in_float32(model: Translator | str | os.PathLike[str], checkpoint: str | int) -> Translator:
    if not isinstance(model, Translator):
        devices = local_devices()[:1]
        return Translator(read_model(model, checkpoint), "float32", devices)
    if checkpoint != "best":
        raise TransformerError("A loaded model has only one set of weights. Give `checkpoint` to `load` instead.")
    ready = model
    return (
        ready if ready.precision == "float32" else Translator(ready.stored(), "float32", ready.device_model.devices[:1])
    )


def _single_sentence(line: Line, limit: int) -> Sentence:
    if not line.sentences:
        raise TransformerError("There is no text to trace.")
    tokens = sum(len(sentence.ids) for sentence in line.sentences)
    over_model_limit = "split" in line.flags or "too_long" in line.flags
    if over_model_limit or tokens > limit:
        # Each part of a split line has its own prefix and end-of-sentence, so their sum is not the text's length.
        count = f"{tokens:,}" if len(line.sentences) == 1 and not over_model_limit else "too many"
        raise TransformerError(f"The text has {count} tokens, and a trace of this model takes at most {limit}.")
    if len(line.sentences) > 1:
        raise TransformerError(
            f"Decoding splits this text into {len(line.sentences)} paragraphs or items. "
            "Trace one at a time, or give --task generate to let the model read them together."
        )
    return line.sentences[0]


def _record(stored: StoredModel, source: list[int], output: list[int]) -> tuple[np.ndarray, np.ndarray, Intermediates]:
    """The decoder is causal, so one teacher-forced pass over the whole output reproduces every step of decoding."""
    length = power_of_two(max(len(source), len(output), 32))
    batch = teacher_forcing_batch(
        pack_lists([[source]], length), pack_lists([[output]], length), stored.config.start_id
    )

    # By default, accelerators round the operands of a float32 matmul to fewer bits.
    with jax.default_matmul_precision("highest"):
        logits, probabilities, recorded = jax.device_get(_forward(stored.config, stored.params, batch))
    return logits[0, : len(output)], probabilities[0, : len(output)], recorded


@functools.partial(jax.jit, static_argnums=0)
def _forward(config: ModelConfig, params: Params, batch: Batch) -> Any:
    logits, recorded = Transformer(config).apply(
        {"params": params}, batch.source, batch.target, mutable="intermediates"
    )
    return logits, jax.nn.softmax(logits), recorded["intermediates"]


def _embedding_arrays(recorded: Intermediates, params: Params, stack: str, length: int) -> Arrays:
    call = ("encoder", "decoder").index(stack)  # The embedding is called for the source first.
    arrays = {name: calls[call][0, :length] for name, calls in recorded["embedding"].items()}
    return arrays | _norm_arrays(recorded[stack], params[stack], length, "embedding_norm")


def _layer_arrays(
    recorded: Intermediates, params: Params, count: int, length: int, source_length: int
) -> list[dict[str, Arrays]]:
    def sublayer(layer: str, name: str) -> Arrays:
        residual = recorded[layer][f"{name}_residual"]
        own = (recorded[layer][name] | residual).items()
        found = {key: calls[0][0] for key, calls in own if not key.endswith("norm")}
        keys = source_length if name == "cross_attention" else length
        arrays = {key: array[:, :length, :keys] if key == "weights" else array[:length] for key, array in found.items()}
        return arrays | _norm_arrays(residual, params[layer][f"{name}_residual"], length)

    layers = (f"layer_{index}" for index in range(count))
    return [{name: sublayer(layer, name) for name in SUBLAYERS if name in recorded[layer]} for layer in layers]


def _norm_arrays(recorded: Intermediates, params: Params, length: int, norm: str = "norm") -> Arrays:
    """Return the input, output, γ and β of a module's norm. The result is empty if the module has no norm."""
    if norm not in recorded:
        return {}
    arrays = {f"norm_{when}": calls[0][0, :length] for when, calls in recorded[norm].items()}
    return arrays | {f"norm_{name}": np.array(param) for name, param in params[norm].items()}


def token_labels(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """Return a readable label for each token. A space is ▁, and three byte tokens are 龘 1/3, 龘 2/3 and 龘 3/3."""
    result = []
    tokens = map(tokenizer.readable_piece, ids)
    for are_bytes, group in itertools.groupby(tokens, lambda token: bool(_BYTE_TOKEN.fullmatch(token))):
        run = list(group)
        result += _byte_labels(bytes(int(token[3:5], 16) for token in run)) if are_bytes else run
    return [escape_controls(re.sub(r" (?!\d/\d$)", "▁", label)) for label in result]


def _byte_labels(encoded: bytes) -> list[str]:
    result = []
    for character in encoded.decode(errors="surrogateescape"):
        size = len(character.encode(errors="surrogateescape"))
        if "\udc80" <= character <= "\udcff":
            character = "\ufffd"  # This byte isn't part of a valid character.
        result += [character] if size == 1 else [f"{character} {part}/{size}" for part in range(1, size + 1)]
    return result


def escape_controls(text: str) -> str:
    """Escape control characters, so that a terminal doesn't act on them."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
