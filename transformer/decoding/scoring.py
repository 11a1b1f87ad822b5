"""Forward passes with no search: the log-probabilities of pairs, and the encoder's output."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from transformer.data.batching import Batch, RowShape, pack_into_rows, power_of_two
from transformer.data.store import Sentences, TokenStore
from transformer.decoding.files import FlagCounts
from transformer.decoding.options import WINDOW_LINES, max_tokens
from transformer.engine.device_model import DeviceModel, ModelDef, Weights
from transformer.errors import TransformerError, is_out_of_memory
from transformer.files import STDOUT, open_output
from transformer.formats.base import Table
from transformer.formats.detect import InputRows
from transformer.formats.writers import check_destination, is_compressed
from transformer.iterators import chunked
from transformer.parallel.devices import Devices, local_span
from transformer.parallel.hosts import from_all_devices
from transformer.terminal import note

if TYPE_CHECKING:
    from transformer.decoding.translator import Translator

MIN_ROW_LENGTH = 64


def forward_pairs(
    model: DeviceModel,
    pairs: TokenStore,
    program: Callable[[Weights, Batch], jax.Array],
    min_row_length: int = MIN_ROW_LENGTH,
) -> Iterator[tuple[int, np.ndarray]]:
    """Run a program over packed pairs. Yields each pair's index, and the program's output for its target tokens."""
    if not len(pairs):
        return
    devices, local = len(model.devices), local_span(model.devices)
    length = power_of_two(max(pairs.source.lengths.max(), pairs.target.lengths.max(), min_row_length))
    shape = RowShape(length, length)

    def run(rows: list[list[int]], device_rows: int) -> np.ndarray:
        batch = pairs.batch(rows + [[]] * (device_rows * devices - len(rows)), shape, model.model_def.config.start_id)
        by_device = jax.tree.map(lambda leaf: leaf.reshape(devices, device_rows, length)[local], batch)
        return np.concatenate(from_all_devices(program(model.weights, by_device), model.devices))

    waiting = iter(pack_into_rows(pairs, np.arange(len(pairs)), shape))
    device_rows = max(model.scoring_tokens // length, 1)
    while rows := list(itertools.islice(waiting, device_rows * devices)):
        try:
            results = run(rows, device_rows)
        except Exception as error:
            if not is_out_of_memory(error) or model.model_def.is_sharded:
                raise
            if device_rows == 1:
                longest = max(pairs.source.lengths.max(), pairs.target.lengths.max())
                raise TransformerError(f"A line of {longest:,} tokens doesn't fit in the device's memory.") from error
            waiting, device_rows = itertools.chain(rows, waiting), device_rows // 2
            model.scoring_tokens = device_rows * length
            note(f"Out of device memory. Going on with {model.scoring_tokens:,} tokens at a time.")
            continue
        for row, result in zip(rows, results, strict=False):
            yield from zip(row, np.split(result, np.cumsum(pairs.target.lengths[row])), strict=False)


def score_pairs(model: DeviceModel, pairs: TokenStore) -> np.ndarray:
    """Σ log p(target token | source, earlier target tokens), for each pair."""
    scores = np.zeros(len(pairs))
    for index, log_probs in forward_pairs(model, pairs, scoring_program(model.model_def, model.devices)):
        scores[index] = log_probs.sum(dtype=np.float64)
    return scores


@functools.lru_cache(maxsize=8)
def scoring_program(model_def: ModelDef, devices: Devices) -> Callable[[Weights, Batch], jax.Array]:
    def token_log_probs(weights: Weights, batch: Batch) -> jax.Array:
        logits = model_def.bind(weights)(batch.source, batch.target)
        return jnp.take_along_axis(logits, batch.labels[..., None], -1)[..., 0] - jax.nn.logsumexp(logits, -1)

    return model_def.pmap(token_log_probs, devices)


def score_file(
    paths: Sequence[str],
    read: Callable[[], Table],
    output: str,
    output_format: str,
    prompt: Mapping[str, Any],
    load: Callable[[], "Translator"],
) -> None:
    """Input files are read to their end before the model is loaded, so that their errors are reported at once."""
    if output != STDOUT:
        if is_compressed(output):
            raise TransformerError(f"{output}: output is plain text. Pipe it through a compressor instead.")
        for path in paths:
            check_destination(output, path)
    pairs = InputRows(paths, read)
    results = _score_lines(load(), pairs.between(), prompt)
    flags, number = FlagCounts(), 0
    with open_output(output) as file:
        file.truncate(0)
        for number, result in enumerate(results, 1):
            plain = "nan" if result["score"] is None else f"{result['score']:.6f}"
            file.write((json.dumps(result) if output_format == "jsonl" else plain).encode() + b"\n")
            flags.add(number, result["flags"])
    note("\n".join([*pairs.warnings(), f"{number:,} pair{'s' * (number != 1)}. {flags}"]))


def _score_lines(
    model: "Translator", pairs: Iterable[tuple[str, ...]], prompt: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """The pipeline is built before the first result is asked for, so that a bad option leaves the output untouched."""
    tokenizer, pipeline = model.tokenizer, model.pipeline(prompt)

    def generate() -> Iterator[dict[str, Any]]:
        for window in chunked(pairs, WINDOW_LINES):
            sources = pipeline.source_ids([source for source, _ in window])
            targets = pipeline.target_ids([target for _, target in window])
            results = [
                _result_without_score(pair, source, target, tokenizer.unknown_id, max_tokens(model.config))
                for pair, source, target in zip(window, sources, targets, strict=True)
            ]
            valid = [index for index, result in enumerate(results) if not {"empty", "too_long"} & set(result["flags"])]
            store = TokenStore.of([sources[index] for index in valid], [targets[index] for index in valid])
            for index, score in zip(valid, score_pairs(model.scoring_model, store).tolist(), strict=True):
                results[index]["score"] = score
            yield from results

    return generate()


def _result_without_score(
    pair: tuple[str, ...], source: list[int], target: list[int], unknown: int | None, limit: int
) -> dict[str, Any]:
    flags = {
        "empty": not all(map(str.strip, pair)),
        "too_long": max(len(source), len(target)) > limit,
        "unknown_tokens": unknown in source + target,
    }
    raised = [name for name, is_raised in flags.items() if is_raised]
    return {"score": None, "input_tokens": len(source), "output_tokens": len(target), "flags": raised}


def encode_sources(model: DeviceModel, sources: Sentences) -> list[np.ndarray]:
    """The encoder's output for each source, as a (tokens, width) array."""
    # `forward_pairs` splits its output by target. So each source is also given as the target, which packs the same.
    outputs = forward_pairs(model, TokenStore.of(sources, sources), _encoder_program(model.model_def, model.devices))
    states = {index: vectors.copy() for index, vectors in outputs}
    return [states[index] for index in range(len(sources))]


@functools.lru_cache(maxsize=8)
def _encoder_program(model_def: ModelDef, devices: Devices) -> Callable[[Weights, Batch], jax.Array]:
    return model_def.pmap(lambda weights, batch: model_def.bind(weights).encode(batch.source), devices)
