"""What the cache saves, as outputs grow longer."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from harness import timed
from subject import Subject

from transformer import load
from transformer.data.batching import Packed, pack_lists, power_of_two
from transformer.model.masks import Mask, distances, not_later


def cost_by_length(subject: Subject, line: str, lengths: Sequence[int]) -> dict[str, Any]:
    """Seconds to write that many tokens: with the cache, and by running the decoder over all so far at each step."""
    translator = load(subject.model, precision="float32")
    device_model = translator.device_model
    weights, ids = device_model.weights_on(1), translator.tokenizer.encode_source([subject.prefix + line])

    @jax.jit
    def read_source(weights: Any, source: Packed) -> Any:
        model = device_model.model_def.bind(weights)
        return model.decoder.read_source(model.encode(source))

    @jax.jit
    def next_token(weights: Any, sources: Any, target: Packed, last: int) -> Any:
        model, length = device_model.model_def.bind(weights), target.tokens.shape[1]
        so_far, whole = Mask(not_later(length), model.decoder_positions.bias(distances(length))), Mask(np.True_)
        x = model.embedding(target.tokens, model.decoder_positions.encoding(target.positions, length))
        x = model.decoder(x, sources, so_far, whole)
        return model.embedding.logits(x[:, last]).argmax()

    sources = read_source(weights, pack_lists([ids], len(ids[0])))

    def uncached(length: int) -> None:
        written = [translator.config.start_id]
        while len(written) <= length:
            target = pack_lists([[written]], power_of_two(max(len(written), 16)))
            written.append(int(next_token(weights, sources, target, len(written) - 1)))

    def cached(length: int) -> None:
        translator.translate([line], beam=1, prefix=subject.prefix, min_length=length, max_length=length)

    results: dict[str, Any] = {"cached": {}, "uncached": {}}
    for name, write in (("cached", cached), ("uncached", uncached)):
        for length in lengths:
            results[name][length] = min(timed(lambda w=write, n=length: w(n))[0] for _ in range(2))
    return results
