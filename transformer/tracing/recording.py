"""Records every stage of one sentence, from the layers that train and decode."""

import functools
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from transformer.data.batching import Batch, pack_lists, power_of_two, teacher_forced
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
LIKELIEST = 5
SUBLAYERS = ("self_attention", "cross_attention", "feed_forward")
Arrays = dict[str, np.ndarray]
Sown = dict[str, Any]  # What the modules recorded, nested as they are. Each leaf has an array for each call.

START = "<start>"
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


# Records every stage of one sentence, from the layers that train and decode.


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
    logits: np.ndarray = field(repr=False, default_factory=lambda: np.empty((0, 0)))
    likeliest_ids: list[list[int]] = field(repr=False, default_factory=list)
    decoder_embedding: Arrays = field(repr=False, default_factory=dict)
    # The norms that end pre-norm stacks. Empty in a post-norm model.
    encoder_norm: Arrays = field(repr=False, default_factory=dict)
    decoder_norm: Arrays = field(repr=False, default_factory=dict)
    output_bias: np.ndarray | None = field(repr=False, default=None)
    unknown_id: int | None = None


def trace(
    model: Translator | str | os.PathLike[str],
    text: str,
    *,
    prefix: str | None = None,
    source_language: str | None = None,
    target_language: str | None = None,
    checkpoint: str | int = "best",
) -> Trace:
    """Decode `text` greedily in float32, and record what every layer did. `model` is a loaded one, or a name."""
    ready = _in_float32(model, checkpoint)
    task = {"prefix": prefix, "source_language": source_language, "target_language": target_language}
    stored, request = ready.stored(), ready.pipeline({"beam": 1, **task})
    (line,) = request.prepare([text], copying=False)
    sentence = _only_sentence(line, min(MAX_SOURCE_TOKENS, stored.generation_config.max_source_length))
    (hypotheses,) = request.search([sentence._replace(cap=min(sentence.cap, MAX_OUTPUT_TOKENS))])
    translation, source, output = request.assemble(line, [hypotheses]), sentence.ids, hypotheses[0].ids

    logits, probabilities, sown = _replay(stored, source, output)
    best = np.argsort(-probabilities, kind="stable")[:, :LIKELIEST].tolist()
    output_pieces = labels(stored.tokenizer, output)

    def label(step: int, token: int) -> str:
        return output_pieces[step] if token == output[step] else labels(stored.tokenizer, [token])[0]

    config, params = stored.config, stored.params
    return Trace(
        config=config,
        text=request.options.prefix + text,
        output=translation.text,
        flags=translation.flags,
        source_ids=source,
        source_pieces=labels(stored.tokenizer, source),
        output_ids=output,
        output_pieces=output_pieces,
        likeliest=[
            [(label(step, token), float(probabilities[step, token])) for token in row] for step, row in enumerate(best)
        ],
        likeliest_ids=best,
        embedding=_embedding(sown, params, "encoder", len(source)),
        decoder_embedding=_embedding(sown, params, "decoder", len(output)),
        encoder=_layers(sown["encoder"], params["encoder"], config.encoder_layers, len(source), len(source)),
        decoder=_layers(sown["decoder"], params["decoder"], config.decoder_layers, len(output), len(source)),
        encoder_norm=_norm(sown["encoder"], params["encoder"], len(source)),
        decoder_norm=_norm(sown["decoder"], params["decoder"], len(output)),
        logits=logits,
        probabilities=probabilities,
        output_bias=np.array(params["embedding"]["bias"]) if config.output_bias else None,
        unknown_id=stored.tokenizer.unknown_id,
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


def _only_sentence(line: Line, limit: int) -> Sentence:
    if not line.sentences:
        raise TransformerError("There is no text to trace.")
    tokens = sum(len(sentence.ids) for sentence in line.sentences)
    over_models_limit = "split" in line.flags or "too_long" in line.flags
    if over_models_limit or tokens > limit:
        # Each part of a split line has its own prefix and end-of-sentence, so their sum is not the text's length.
        count = f"{tokens:,}" if len(line.sentences) == 1 and not over_models_limit else "too many"
        raise TransformerError(f"The text has {count} tokens, and a trace of this model takes at most {limit}.")
    if len(line.sentences) > 1:
        raise TransformerError(f"This model splits the text into {len(line.sentences)} sentences. Trace one at a time.")
    return line.sentences[0]


def _replay(stored: StoredModel, source: list[int], output: list[int]) -> tuple[np.ndarray, np.ndarray, Sown]:
    """No position sees its future, so one pass over the whole output repeats every step of decoding."""
    length = power_of_two(max(len(source), len(output), 32))
    batch = teacher_forced(pack_lists([[source]], length), pack_lists([[output]], length), stored.config.start_id)

    # Left to themselves, accelerators round float32 operands to fewer bits.
    with jax.default_matmul_precision("highest"):
        logits, probabilities, sown = jax.device_get(_recorded(stored.config, stored.params, batch))
    return logits[0, : len(output)], probabilities[0, : len(output)], sown


@functools.partial(jax.jit, static_argnums=0)
def _recorded(config: ModelConfig, params: Params, batch: Batch) -> Any:
    logits, sown = Transformer(config).apply({"params": params}, batch.source, batch.target, mutable="intermediates")
    return logits, jax.nn.softmax(logits), sown["intermediates"]


def _embedding(sown: Sown, params: Params, stack: str, length: int) -> Arrays:
    call = ("encoder", "decoder").index(stack)  # The embedding is called for the source first.
    arrays = {name: calls[call][0, :length] for name, calls in sown["embedding"].items()}
    return arrays | _norm(sown[stack], params[stack], length, "embedding_norm")


def _layers(sown: Sown, params: Params, count: int, length: int, source_length: int) -> list[dict[str, Arrays]]:
    def sublayer(layer: str, name: str) -> Arrays:
        residual = sown[layer][f"{name}_residual"]
        found = {key: calls[0][0] for key, calls in (sown[layer][name] | residual).items() if key != "norm"}
        keys = source_length if name == "cross_attention" else length
        arrays = {key: array[:, :length, :keys] if key == "weights" else array[:length] for key, array in found.items()}
        return arrays | _norm(residual, params[layer][f"{name}_residual"], length)

    layers = (f"layer_{index}" for index in range(count))
    return [{name: sublayer(layer, name) for name in SUBLAYERS if name in sown[layer]} for layer in layers]


def _norm(sown: Sown, params: Params, length: int, norm: str = "norm") -> Arrays:
    """What went into and came out of a module's norm, and its γ and β. Nothing, if the module ran none."""
    if norm not in sown:
        return {}
    recorded = {f"norm_{when}": calls[0][0, :length] for when, calls in sown[norm].items()}
    return recorded | {f"norm_{name}": np.array(learnt) for name, learnt in params[norm].items()}


# Pieces as a reader should see them.


def labels(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """A space shows as ▁. A character that is spelt in three bytes shows as 龘 1/3, 龘 2/3 and 龘 3/3."""
    shown = []
    spelt = map(tokenizer.readable_piece, ids)
    for are_bytes, group in itertools.groupby(spelt, lambda piece: bool(_BYTE.fullmatch(piece))):
        pieces = list(group)
        shown += _byte_labels(bytes(int(piece[3:5], 16) for piece in pieces)) if are_bytes else pieces
    return [printable(re.sub(r" (?!\d/\d$)", "▁", label)) for label in shown]


def printable(text: str) -> str:
    """Control characters are spelt out, so that they can't act on a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _byte_labels(spelt: bytes) -> list[str]:
    shown = []
    for character in spelt.decode(errors="surrogateescape"):
        size = len(character.encode(errors="surrogateescape"))
        if "\udc80" <= character <= "\udcff":
            character = "\ufffd"  # Part of no whole character.
        shown += [character] if size == 1 else [f"{character} {part}/{size}" for part in range(1, size + 1)]
    return shown
