"""A trace as a short summary for the terminal, and as one HTML page that needs no network."""

import html
import json
import math
from collections.abc import Iterator
from importlib import resources
from string import Template
from typing import Any

import numpy as np

from transformer.tracing.recording import START, Arrays, Trace, printable
from transformer.tracing.stages import Row, Stack, Stage, decoder_stages, encoder_stages

DIGITS = 5

NUMBERS_SHOWN = 8  # Of each vector.
Json = dict[str, Any]


# A trace as a short account for the terminal.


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


# Numbers rounded so that a reader's own arithmetic comes out right.


def per_mille(shares: np.ndarray) -> np.ndarray:
    """Whole numbers that add up to 1,000 along the last axis: those with the largest remainders are rounded up."""
    exact = shares.astype(np.float64)
    exact *= 1000 / exact.sum(axis=-1, keepdims=True)
    whole = np.floor(exact)
    by_remainder = np.argsort(whole - exact, axis=-1, kind="stable")
    ranks = np.argsort(by_remainder, axis=-1)
    missing = 1000 - whole.sum(axis=-1, keepdims=True)
    return (whole + (ranks < missing)).astype(int)


def spelt(values: np.ndarray) -> list[str]:
    """All with the same decimals: enough to give the largest value DIGITS digits, however large the model's grow."""
    largest = float(np.abs(values).max())
    whole_digits = math.floor(math.log10(largest)) + 1 if largest >= 1 else 0
    return [f"{value:z.{max(DIGITS - whole_digits, 0)}f}" for value in values.tolist()]


# A trace as one HTML page that needs no network.


def page(trace: Trace) -> str:
    def asset(name: str) -> str:
        return resources.files("transformer.tracing").joinpath("assets", name).read_text("utf-8")

    # In a script element, only "<" can end the data.
    data = json.dumps(_data(trace), ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
    flags = [f"Flags: {', '.join(trace.flags)}."] if trace.flags else []
    return Template(asset("page.html")).substitute(
        text=html.escape(trace.text),
        output=html.escape(trace.output),
        notes=html.escape(" ".join([*flags, *unknown_notes(trace)])),
        input_tokens=len(trace.source_ids),
        output_tokens=len(trace.output_ids),
        data=data,
        style=asset("page.css"),
        script=asset("page.js"),
    )


def _data(trace: Trace) -> Json:
    return {
        "heads": trace.config.heads,
        "source": trace.source_pieces,
        "sourceIds": trace.source_ids,
        "output": trace.output_pieces,
        "outputIds": trace.output_ids,
        "written": [START, *trace.output_pieces[:-1]],
        "encoder": _stack(encoder_stages(trace)) | {"shares": [_shares(layer) for layer in trace.encoder]},
        "decoder": _stack(decoder_stages(trace)) | {"shares": [_decoder_shares(layer) for layer in trace.decoder]},
        "choices": [_choice(trace, step) for step in range(len(trace.output_ids))],
    }


def _stack(stack: Stack) -> Json:
    return {
        "embedding": [_stage(stage) for stage in stack.embedding],
        "layers": [[_stage(stage) for stage in layer] for layer in stack.layers],
        "ending": [_stage(stage) for stage in stack.ending],
    }


def _stage(stage: Stage) -> Json:
    return vars(stage) | {"rows": [_row(row) for row in stage.rows]}


def _row(row: Row) -> Json:
    values = [" ".join(spelt(vector[:NUMBERS_SHOWN])) for vector in row.values]
    return vars(row) | {"values": values, "size": row.values.shape[1]}


def _shares(layer: dict[str, Arrays]) -> Json:
    """For each attention sub-layer, in thousandths: each head's weights, and last their mean."""
    weights = {name: arrays["weights"] for name, arrays in layer.items() if "weights" in arrays}
    return {name: per_mille(np.stack([*heads, heads.mean(axis=0)])).tolist() for name, heads in weights.items()}


def _decoder_shares(layer: dict[str, Arrays]) -> Json:
    """The same, without the shares that are masked."""
    shares = _shares(layer)
    so_far = [[row[: step + 1] for step, row in enumerate(head)] for head in shares["self_attention"]]
    return shares | {"self_attention": so_far}


def _choice(trace: Trace, step: int) -> Json:
    """The likeliest pieces and the chosen one, which decoding's rules may have taken from further down."""
    chosen, logits = trace.output_ids[step], trace.logits[step].astype(np.float64)
    pieces = {token: piece for token, (piece, _) in zip(trace.likeliest_ids[step], trace.likeliest[step], strict=True)}
    pieces[chosen] = trace.output_pieces[step]
    tokens, probabilities = list(pieces), trace.probabilities[step]
    *shares, others = per_mille(np.append(probabilities[tokens], np.delete(probabilities, tokens).sum())).tolist()

    def fixed(values: np.ndarray) -> list[str]:
        # An error in a logit is a relative error in its probability, so large logits need their decimals too.
        return [f"{value:z.4f}" for value in values]

    columns = {"logit = o · w": fixed(logits[tokens])}
    if trace.output_bias is not None:
        bias = trace.output_bias[tokens]
        columns = {"o · w": fixed(logits[tokens] - bias), "b": fixed(bias), "logit = o · w + b": fixed(logits[tokens])}
    return {
        "pieces": list(pieces.values()),
        "columns": columns,
        "shares": shares,
        "others": others,
        "logTotal": f"{np.logaddexp.reduce(logits):z.4f}",
        "chosen": tokens.index(chosen),
        "ends": chosen == trace.config.end_id,
        "unknown": chosen == trace.unknown_id,
    }
