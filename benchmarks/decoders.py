"""Each toolkit as a function from lines to (text, output tokens), and the timing of it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness import CORES, spread, timed

MODEL = "google-t5/t5-small"
PREFIX = "translate English to German: "
MAX_TOKENS = 256
Decode = Callable[[Sequence[str], int, int | None], list[tuple[str, int]]]


@functools.cache
def _our_model(precision: str) -> Any:
    import transformer

    transformer.tune_process()
    return transformer.load(MODEL, precision=precision)


def ours(precision: str) -> Decode:
    model = _our_model(precision)

    def decode(lines: Sequence[str], beam: int, batch: int | None) -> list[tuple[str, int]]:
        found = model.translate_detailed(lines, beam=beam, prefix=PREFIX)
        return [(each.text, each.output_tokens) for each in found]

    return decode


def compile_ours(precision: str, lines: list[str], beam: int) -> None:
    """The first line of the output needs both programs, in the shapes of the whole input."""
    next(_our_model(precision).stream(lines, beam=beam, prefix=PREFIX))


def convert_for_ctranslate2(folder: Path) -> dict[str, Any]:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(MODEL, copy_files=["tokenizer.json"]).convert(str(folder))
    return {}


def ctranslate2(precision: str, folder: Path, replicas: int = CORES) -> Decode:
    import sys

    sys.modules.update(dict.fromkeys(("torch", "transformers")))  # Unneeded imports would count as its memory.
    from ctranslate2 import Translator
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = Translator(str(folder), compute_type=precision, inter_threads=replicas, intra_threads=CORES // replicas)

    def decode(lines: Sequence[str], beam: int, batch: int | None) -> list[tuple[str, int]]:
        pieces = [encoding.tokens for encoding in tokenizer.encode_batch([PREFIX + line for line in lines])]
        found = model.translate_batch(pieces, beam_size=beam, max_batch_size=batch or 0, max_decoding_length=MAX_TOKENS)
        outputs = [list(map(tokenizer.token_to_id, result.hypotheses[0])) for result in found]
        return [(tokenizer.decode(ids), len(ids) + 1) for ids in outputs]

    return decode


def transformers(precision: str) -> Decode:
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSeq2SeqLM.from_pretrained(MODEL, dtype=getattr(torch, precision)).eval()

    def decode(lines: Sequence[str], beam: int, batch: int | None) -> list[tuple[str, int]]:
        order = sorted(range(len(lines)), key=lambda index: len(tokenizer.tokenize(lines[index])))
        search = {"num_beams": beam, "early_stopping": True} if beam > 1 else {}
        found = {}
        for start in range(0, len(order), batch or 1):
            chosen = order[start : start + (batch or 1)]
            inputs = tokenizer([PREFIX + lines[index] for index in chosen], padding=True, return_tensors="pt")
            outputs = model.generate(**inputs, max_new_tokens=MAX_TOKENS, **search)[:, 1:].tolist()
            for index, ids in zip(chosen, outputs, strict=True):
                length = sum(1 for _ in itertools.takewhile(lambda token: token != tokenizer.eos_token_id, ids))
                found[index] = tokenizer.decode(ids, skip_special_tokens=True), min(length + 1, MAX_TOKENS)
        return [found[index] for index in range(len(lines))]

    return decode


def throughput(
    toolkit: str, settings: dict[str, Any], lines: list[str], beam: int, batches: Sequence[int | None], repeats: int
) -> dict[str, Any]:
    """Tries each batch size once, and repeats the best."""
    if toolkit == "ours":
        compile_ours(settings["precision"], lines, beam)
    decode = globals()[toolkit](**settings)
    if toolkit != "ours":
        decode(lines[:4], beam, batches[0])
    tried = {batch: timed(lambda batch=batch: decode(lines, beam, batch)) for batch in batches}
    batch = min(tried, key=lambda size: tried[size][0])
    seconds = [tried[batch][0], *(timed(lambda: decode(lines, beam, batch))[0] for _ in range(repeats - 1))]
    texts, counts = zip(*tried[batch][1], strict=True)
    speeds = spread([sum(counts) / each for each in seconds])
    return {"tokens_per_second": speeds, "batch": batch, "texts": texts, "output_tokens": sum(counts)}


def one_at_a_time(toolkit: str, settings: dict[str, Any], lines: list[str], repeats: int) -> dict[str, Any]:
    decode = globals()[toolkit](**settings)

    def speed() -> float:
        seconds, tokens = timed(lambda: sum(decode([line], 1, None)[0][1] for line in lines))
        return tokens / seconds

    speed()  # Ours compiles a few shapes.
    return {"tokens_per_second": spread([speed() for _ in range(repeats)])}


def from_threads(lines: list[str], repeats: int, threads: int = 8) -> dict[str, Any]:
    """Single sentences from several threads at once, in turn with the same from one thread."""
    decode = ours("auto")

    def speed(count: int) -> float:
        with ThreadPoolExecutor(count) as pool:
            seconds, tokens = timed(lambda: sum(pool.map(lambda line: decode([line], 1, None)[0][1], lines)))
        return tokens / seconds

    # The first pass compiles.
    return {"times_one_thread": spread([speed(threads) / speed(1) for _ in range(1 + repeats)][1:])}


def cost_by_length(line: str, lengths: Sequence[int]) -> dict[str, Any]:
    """Seconds to write that many tokens: with the cache, and by running the decoder over all so far at each step."""
    import jax
    import numpy as np

    from transformer.data.packing import Packed, pack_lists, power_of_two
    from transformer.decoding.translator import ready_model
    from transformer.model.masks import Mask, distances, not_later

    translator = _our_model("float32")
    placed = ready_model(translator).placed
    weights, ids = placed.weights_on(1), translator.tokenizer.encode_source([PREFIX + line])

    @jax.jit
    def read_source(weights: Any, source: Packed) -> Any:
        model = placed.network.bind(weights)
        return model.decoder.read_source(model.encode(source))

    @jax.jit
    def next_token(weights: Any, sources: Any, target: Packed, last: int) -> Any:
        model, length = placed.network.bind(weights), target.tokens.shape[1]
        so_far, whole = Mask(not_later(length), model.decoder_positions(distances(length))), Mask(np.True_)
        x = model.decoder(model.embedding(target.tokens, target.positions, length), sources, so_far, whole)
        return model.embedding.logits(x[:, last]).argmax()

    sources = read_source(weights, pack_lists([ids], len(ids[0])))

    def uncached(length: int) -> None:
        written = [translator.config.start_id]
        while len(written) <= length:
            target = pack_lists([[written]], power_of_two(max(len(written), 16)))
            written.append(int(next_token(weights, sources, target, len(written) - 1)))

    def cached(length: int) -> None:
        translator.translate([line], beam=1, prefix=PREFIX, min_length=length, max_length=length)

    results: dict[str, Any] = {"cached": {}, "uncached": {}}
    for name, write in (("cached", cached), ("uncached", uncached)):
        for length in lengths:
            results[name][length] = min(timed(lambda w=write, n=length: w(n))[0] for _ in range(2))
    return results
