"""Forward passes with no search: the log-probabilities of pairs, and the encoder's output."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from transformer.data.batching import Batch, RowShape, power_of_two, rows_of
from transformer.data.store import Sentences, TokenStore
from transformer.decoding.files import FlagCounts
from transformer.decoding.options import WINDOW_LINES, max_tokens
from transformer.engine.model import DeviceModel, ModelDef, Weights
from transformer.errors import TransformerError, is_out_of_memory
from transformer.files import check_output, open_output
from transformer.formats.base import Table
from transformer.formats.detect import InputRows
from transformer.parallel.devices import Devices, pmap
from transformer.streams import chunked
from transformer.terminal import note

if TYPE_CHECKING:
    from transformer.decoding.translator import Translator


SHORTEST_ROW = 64


# Runs a program over packed pairs, and gives each pair its own part of the result.


def forward_pairs(
    model: DeviceModel,
    pairs: TokenStore,
    program: Callable[[Weights, Batch], jax.Array],
    shortest_row: int = SHORTEST_ROW,
) -> Iterator[tuple[int, np.ndarray]]:
    """Each pair's index, and what the program gave for its target's tokens."""
    if not len(pairs):
        return
    devices = len(model.devices)
    length = power_of_two(max(pairs.source.lengths.max(), pairs.target.lengths.max(), shortest_row))
    shape = RowShape(length, length)

    def run(rows: list[list[int]], each: int) -> np.ndarray:
        batch = pairs.batch(rows + [[]] * (each * devices - len(rows)), shape, model.model_def.config.start_id)
        by_device = jax.tree.map(lambda leaf: leaf.reshape(devices, each, length), batch)
        return np.concatenate(np.asarray(program(model.weights, by_device)))

    waiting = iter(rows_of(pairs, np.arange(len(pairs)), shape))
    each = max(model.scoring_tokens // length, 1)  # Rows for each device.
    while rows := list(itertools.islice(waiting, each * devices)):
        try:
            results = run(rows, each)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if each == 1:
                longest = max(pairs.source.lengths.max(), pairs.target.lengths.max())
                raise TransformerError(f"A line of {longest:,} tokens doesn't fit in the device's memory.") from error
            waiting, each = itertools.chain(rows, waiting), each // 2
            model.scoring_tokens = each * length
            note(f"Out of device memory. Going on with {model.scoring_tokens:,} tokens at a time.")
            continue
        for row, result in zip(rows, results, strict=False):
            yield from zip(row, np.split(result, np.cumsum(pairs.target.lengths[row])), strict=False)


# The log-probability that a model gives to each of some pairs.


def score_pairs(model: DeviceModel, pairs: TokenStore) -> np.ndarray:
    """Σ log p(target token | source, earlier target tokens), for each pair."""
    scores = np.zeros(len(pairs))
    for index, log_probs in forward_pairs(model, pairs, scoring_program(model.model_def, model.devices)):
        scores[index] = log_probs.sum(dtype=np.float64)
    return scores


@functools.lru_cache(maxsize=8)
def scoring_program(network: ModelDef, devices: Devices) -> Callable[[Weights, Batch], jax.Array]:
    def token_log_probs(weights: Weights, batch: Batch) -> jax.Array:
        logits = network.bind(weights)(batch.source, batch.target)
        return jnp.take_along_axis(logits, batch.labels[..., None], -1)[..., 0] - jax.nn.logsumexp(logits, -1)

    return pmap(token_log_probs, devices, in_axes=(None, 0))


def score_file(
    paths: Sequence[str],
    read: Callable[[], Table],
    output: str,
    form: str,
    task: Mapping[str, Any],
    load: Callable[[], "Translator"],
) -> None:
    """Files are read through before the model is loaded, so that their faults are found at once."""
    for path in paths:
        check_output(output, path)
    pairs = InputRows(paths, read)
    results = _scores(load(), pairs.between(), task)
    flags, number = FlagCounts(), 0
    with open_output(output) as opened:
        opened.cut(0)
        for number, result in enumerate(results, 1):
            plain = "nan" if result["score"] is None else f"{result['score']:.6f}"
            opened.write((json.dumps(result) if form == "jsonl" else plain).encode() + b"\n")
            flags.add(number, result["flags"])
    note("\n".join([*pairs.warnings(), f"{number:,} pair{'s' * (number != 1)}. {flags}"]))


def _scores(model: "Translator", pairs: Iterable[tuple[str, ...]], task: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    pass

    tokenizer, pipeline = model.tokenizer, model.pipeline(task)

    def results() -> Iterator[dict[str, Any]]:
        for window in chunked(pairs, WINDOW_LINES):
            sources = pipeline.source_ids([source for source, _ in window])
            targets = pipeline.target_ids([target for _, target in window])
            found = [
                _unscored(pair, source, target, tokenizer.unknown_id, max_tokens(model.config))
                for pair, source, target in zip(window, sources, targets, strict=True)
            ]
            fit = [place for place, result in enumerate(found) if not {"empty", "too_long"} & set(result["flags"])]
            store = TokenStore.of([sources[place] for place in fit], [targets[place] for place in fit])
            for place, score in zip(fit, score_pairs(model.scoring_model, store).tolist(), strict=True):
                found[place]["score"] = score
            yield from found

    return results()


def _unscored(
    pair: tuple[str, ...], source: list[int], target: list[int], unknown: int | None, limit: int
) -> dict[str, Any]:
    flags = {
        "empty": not all(map(str.strip, pair)),
        "too_long": max(len(source), len(target)) > limit,
        "unknown_tokens": unknown in source + target,
    }
    raised = [name for name, is_raised in flags.items() if is_raised]
    return {"score": None, "input_tokens": len(source), "output_tokens": len(target), "flags": raised}


# The encoder's output for each of some sentences.


def encode_sources(model: DeviceModel, sources: Sentences) -> list[np.ndarray]:
    """A (tokens, width) array for each."""
    # Paired with itself, a source lies in the same places on both sides.
    found = forward_pairs(model, TokenStore.of(sources, sources), _program(model.model_def, model.devices))
    states = {index: vectors.copy() for index, vectors in found}
    return [states[index] for index in range(len(sources))]


@functools.lru_cache(maxsize=8)
def _program(network: ModelDef, devices: Devices) -> Callable[[Weights, Batch], jax.Array]:
    return pmap(lambda weights, batch: network.bind(weights).encode(batch.source), devices, in_axes=(None, 0))
