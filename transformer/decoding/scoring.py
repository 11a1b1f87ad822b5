"""Forward passes with no search: the log-probabilities of pairs, and the encoder's output."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from transformer.data.batching import Batch, power_of_two
from transformer.data.store import Sentences, Side, TokenStore
from transformer.decoding.files import FlagCounts
from transformer.decoding.forward import forward_pairs, label_log_probs
from transformer.decoding.options import WINDOW_LINES, max_tokens
from transformer.engine.device_model import DeviceModel, ModelDef, Weights
from transformer.errors import TransformerError
from transformer.files import STDOUT, open_output
from transformer.formats.base import Table
from transformer.formats.detect import InputRows
from transformer.formats.writers import check_destination, is_compressed
from transformer.iterators import chunked, prefetched
from transformer.model.residual import Vectors
from transformer.terminal import note

if TYPE_CHECKING:
    from transformer.decoding.translator import Translator

# All the pairs of a call share one compiled shape, between these lengths. Only longer pairs get shapes of their own.
MIN_ROW_LENGTH, MAX_SHARED_ROW_LENGTH = 64, 256


def score_pairs(model: DeviceModel, pairs: TokenStore) -> np.ndarray:
    """Σ log p(target token | source, earlier target tokens), for each pair."""
    scores = np.zeros(len(pairs))
    for index, log_probs in forward_pairs(model, pairs, label_log_probs, _shared_row_length(pairs)):
        scores[index] = log_probs.sum(dtype=np.float64)
    return scores


def _shared_row_length(pairs: TokenStore) -> int:
    longest = max(side.lengths.max(initial=MIN_ROW_LENGTH) for side in (pairs.source, pairs.target))
    return min(power_of_two(longest), MAX_SHARED_ROW_LENGTH)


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

    def tokenize(window: list[tuple[str, ...]]) -> tuple[list[dict[str, Any]], list[int], TokenStore]:
        sources = pipeline.source_ids([source for source, _ in window])
        targets = pipeline.target_ids([target for _, target in window])
        results = [
            _result_without_score(pair, source, target, tokenizer.unknown_id, max_tokens(model.config))
            for pair, source, target in zip(window, sources, targets, strict=True)
        ]
        valid = [index for index, result in enumerate(results) if not {"empty", "too_long"} & set(result["flags"])]
        return results, valid, TokenStore.of([sources[index] for index in valid], [targets[index] for index in valid])

    def generate() -> Iterator[dict[str, Any]]:
        # Another thread reads and tokenises the next window while the devices work.
        for results, valid, store in prefetched(chunked(pairs, WINDOW_LINES), tokenize, ahead=1):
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
    side = Side.of(sources)
    pairs = TokenStore(side, side)
    outputs = forward_pairs(model, pairs, _encoder_states, _shared_row_length(pairs))
    states = {index: vectors.copy() for index, vectors in outputs}
    return [states[index] for index in range(len(sources))]


def _encoder_states(model_def: ModelDef, weights: Weights, batch: Batch) -> Vectors:
    return model_def.bind(weights, batch.source.segments > 0).encode(batch.source)
