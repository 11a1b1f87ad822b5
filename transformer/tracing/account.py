"""A trace as a short account for the terminal."""

from collections.abc import Iterator

import numpy as np

from transformer.tracing.labels import START, printable
from transformer.tracing.recording import Trace


def account(trace: Trace) -> str:
    return "\n".join(_lines(trace))


def unknown_notes(trace: Trace) -> Iterator[str]:
    """What was lost to the vocabulary, which the input and the answer themselves don't show."""
    if count := sum(token == trace.unknown_id for token in trace.source_ids):
        yield f"The input has {count} <unk>: text that the vocabulary can't spell, and that the model never sees."
    if count := sum(token == trace.unknown_id for token in trace.output_ids):
        yield f"The model wrote {count} <unk>, which stands for no known text and is dropped from the answer."


def _lines(trace: Trace) -> Iterator[str]:
    source, written = trace.source_pieces, [START, *trace.output_pieces]
    yield f"Input:  {printable(trace.text)}"
    yield f"Answer: {printable(trace.output)}" + (f"  (flags: {', '.join(trace.flags)})" if trace.flags else "")
    yield from unknown_notes(trace)
    yield f"\n1. Tokens: {len(source)} in, {len(trace.output_ids)} out"
    yield "   " + "  ".join(f"{piece}={token}" for piece, token in zip(source, trace.source_ids, strict=True))

    yield f"\n2. Embedding: {len(source)} vectors of {trace.config.width} numbers. That of {source[0]} begins:"
    for name in filter(trace.embedding.__contains__, ("embedding", "position_encoding", "sum", "norm_after")):
        label = "after the norm" if name == "norm_after" else name.replace("_", " ")
        yield f"   {label:18}" + " ".join(f"{value:7.2f}" for value in trace.embedding[name][0, :6])

    yield "\n3. Encoder: where each token looks most, on average over the heads"
    for number, layer in enumerate(trace.encoder, 1):
        attention, feed_forward = layer["self_attention"], layer["feed_forward"]
        links = zip(source, attention["weights"].mean(axis=0), strict=True)
        yield f"   layer {number}: " + ", ".join(f"{piece} → {_strongest(row, source)}" for piece, row in links)
        before, after = (_moments(attention[f"norm_{when}"]) for when in ("before", "after"))
        active = (feed_forward["widened"] > 0).mean()
        yield f"     norm: mean and deviation {before} → {after}; feed-forward: {active:.0%} of units are above zero"

    yield "\n4. Decoder: each step's choice, its rivals, and where the last layer looks most"
    own, across = (trace.decoder[-1][name]["weights"].mean(axis=0) for name in ("self_attention", "cross_attention"))
    for step, (token, piece) in enumerate(zip(trace.output_ids, trace.output_pieces, strict=True)):
        rivals = [f"{rival} {probability:.1%}" for rival, probability in trace.likeliest[step] if rival != piece][:2]
        yield (
            f"   {step + 1:3}. {written[step]} → {piece} {trace.probabilities[step, token]:.1%} ({', '.join(rivals)}); "
            f"written: {_strongest(own[step], written)}; source: {_strongest(across[step], source)}"
        )


def _strongest(weights: np.ndarray, pieces: list[str]) -> str:
    return f"{pieces[weights.argmax()]} {weights.max():.0%}"


def _moments(vectors: np.ndarray) -> str:
    return f"{vectors.mean():.2f} ± {vectors.std(axis=-1).mean():.2f}"
