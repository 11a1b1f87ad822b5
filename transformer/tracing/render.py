"""Renders a trace as a short summary for the terminal, or as one HTML page that needs no network."""

import html
import json
import math
from collections.abc import Iterator
from importlib import resources
from string import Template
from typing import Any

import numpy as np

from transformer.tracing.recording import START_LABEL, Arrays, Trace, escape_controls
from transformer.tracing.stages import Row, Stack, Stage, decoder_stages, encoder_stages

SIGNIFICANT_DIGITS = 5
VALUES_SHOWN = 8  # The page shows this many values of each vector.
FLAG_MEANINGS = {
    "truncated": "The answer reached the maximum length before the model ended it.",
    "repetition": "The answer repeats a phrase several times in a row, and the input doesn't.",
    "unknown_tokens": "The input or the answer has <unk>: text that the vocabulary can't spell.",
    "no_words": "The input has no letters.",
    "lost_span": "A placeholder, tag or address of the input is missing from the answer. Decoding would keep it.",
}

Json = dict[str, Any]


def format_summary(trace: Trace) -> str:
    """Return the summary for the terminal."""
    return "\n".join(_summary_lines(trace))


def _summary_lines(trace: Trace) -> Iterator[str]:
    source, decoder_inputs = trace.source_pieces, [START_LABEL, *trace.output_pieces]
    yield f"Input:  {escape_controls(trace.text)}"
    yield f"Answer: {escape_controls(trace.output)}" + (f"  (flags: {', '.join(trace.flags)})" if trace.flags else "")
    yield from _unknown_token_notes(trace)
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
        yield f"   layer {number}: " + ", ".join(f"{piece} → {_most_attended(row, source)}" for piece, row in links)
        before, after = (_mean_and_std(attention[f"norm_{when}"]) for when in ("before", "after"))
        active = (feed_forward["widened"] > 0).mean()
        yield f"     norm: mean and deviation {before} → {after}; feed-forward: {active:.0%} of units are above zero"

    yield "\n4. Decoder: each step's token, the next likeliest, and where the last layer looks most"
    self_weights = trace.decoder[-1]["self_attention"]["weights"].mean(axis=0)
    cross_weights = trace.decoder[-1]["cross_attention"]["weights"].mean(axis=0)
    for step, (token, piece) in enumerate(zip(trace.output_ids, trace.output_pieces, strict=True)):
        others = [f"{other} {probability:.1%}" for other, probability in trace.likeliest[step] if other != piece]
        yield (
            f"   {step + 1:3}. {decoder_inputs[step]} → {piece} {trace.probabilities[step, token]:.1%} "
            f"({', '.join(others[:2])}); written: {_most_attended(self_weights[step], decoder_inputs)}; "
            f"source: {_most_attended(cross_weights[step], source)}"
        )


def _unknown_token_notes(trace: Trace) -> Iterator[str]:
    """Report <unk> tokens, since the input doesn't show that text was lost to them."""
    if count := sum(token == trace.unknown_id for token in trace.source_ids):
        yield f"The input has {count} <unk>: text that the vocabulary can't spell, and that the model never sees."
    if count := sum(token == trace.unknown_id for token in trace.output_ids):
        yield f"The model wrote {count} <unk>, which stands for no known text. The answer has \ufffd in its place."


def _most_attended(weights: np.ndarray, pieces: list[str]) -> str:
    return f"{pieces[weights.argmax()]} {weights.max():.0%}"


def _mean_and_std(vectors: np.ndarray) -> str:
    return f"{vectors.mean():.2f} ± {vectors.std(axis=-1).mean():.2f}"


def render_page(trace: Trace) -> str:
    def asset(name: str) -> str:
        return resources.files("transformer.tracing").joinpath("assets", name).read_text("utf-8")

    # In a script element, only "<" can end the data.
    data = json.dumps(_page_data(trace), ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
    return Template(asset("page.html")).substitute(
        text=html.escape(trace.text),
        output=html.escape(trace.output),
        notes=html.escape(" ".join(_unknown_token_notes(trace))),
        flags=_explain_flags(trace.flags),
        input_tokens=len(trace.source_ids),
        output_tokens=len(trace.output_ids),
        data=data,
        style=asset("page.css"),
        script=asset("page.js"),
    )


def _explain_flags(flags: list[str]) -> str:
    entries = "".join(f"<dt>{flag}</dt><dd>{html.escape(FLAG_MEANINGS.get(flag, ''))}</dd>" for flag in flags)
    return f'<p>These flags warn that the answer may be wrong:</p><dl id="flags">{entries}</dl>' if flags else ""


def _page_data(trace: Trace) -> Json:
    """Return the JSON that assets/page.js reads."""
    return {
        "heads": trace.config.heads,
        "source": trace.source_pieces,
        "sourceIds": trace.source_ids,
        "output": trace.output_pieces,
        "outputIds": trace.output_ids,
        "answers": trace.partial_outputs,
        "written": [START_LABEL, *trace.output_pieces[:-1]],
        "encoder": _stack_data(encoder_stages(trace), [_attention_weights(layer) for layer in trace.encoder]),
        "decoder": _stack_data(decoder_stages(trace), [_causal_attention_weights(layer) for layer in trace.decoder]),
        "choices": [_step_data(trace, step) for step in range(len(trace.output_ids))],
    }


def _stack_data(stack: Stack, attention_weights: list[Json]) -> Json:
    return {
        "embedding": [_stage_data(stage) for stage in stack.embedding],
        "layers": [[_stage_data(stage) for stage in layer] for layer in stack.layers],
        "ending": [_stage_data(stage) for stage in stack.ending],
        "weights": attention_weights,
    }


def _stage_data(stage: Stage) -> Json:
    return vars(stage) | {"rows": [_row_data(row) for row in stage.rows]}


def _row_data(row: Row) -> Json:
    values = [" ".join(format_values(vector[:VALUES_SHOWN])) for vector in row.values]
    return vars(row) | {"values": values, "size": row.values.shape[1]}


def _attention_weights(layer: dict[str, Arrays]) -> Json:
    """For each attention sub-layer, return each head's weights and then their mean, in thousandths."""
    weights = {name: arrays["weights"] for name, arrays in layer.items() if "weights" in arrays}
    return {name: per_mille(np.stack([*heads, heads.mean(axis=0)])).tolist() for name, heads in weights.items()}


def _causal_attention_weights(layer: dict[str, Arrays]) -> Json:
    """Like `_attention_weights`, but without the positions that the causal mask hides."""
    weights = _attention_weights(layer)
    unmasked = [[row[: step + 1] for step, row in enumerate(head)] for head in weights["self_attention"]]
    return weights | {"self_attention": unmasked}


def _step_data(trace: Trace, step: int) -> Json:
    """List the likeliest tokens, and the chosen one too, since logits processors may have banned all of those."""
    chosen, logits = trace.output_ids[step], trace.logits[step].astype(np.float64)
    pieces = {token: piece for token, (piece, _) in zip(trace.likeliest_ids[step], trace.likeliest[step], strict=True)}
    pieces[chosen] = trace.output_pieces[step]
    tokens, probabilities = list(pieces), trace.probabilities[step]
    *rounded, others = per_mille(np.append(probabilities[tokens], np.delete(probabilities, tokens).sum())).tolist()

    def four_decimals(values: np.ndarray) -> list[str]:
        # An error in a logit is a relative error in its probability, so large logits need their decimals too.
        return [f"{value:z.4f}" for value in values]

    columns = {"logit = o · w": four_decimals(logits[tokens])}
    if trace.output_bias is not None:
        bias = trace.output_bias[tokens]
        columns = {
            "o · w": four_decimals(logits[tokens] - bias),
            "b": four_decimals(bias),
            "logit = o · w + b": four_decimals(logits[tokens]),
        }
    return {
        "pieces": list(pieces.values()),
        "columns": columns,
        "probabilities": rounded,
        "others": others,
        "logsumexp": f"{np.logaddexp.reduce(logits):z.4f}",
        "chosen": tokens.index(chosen),
        "ends": chosen == trace.config.end_id,
        "unknown": chosen == trace.unknown_id,
    }


def per_mille(probabilities: np.ndarray) -> np.ndarray:
    """Round to thousandths by largest remainder, so that the last axis adds up to exactly 1,000."""
    exact = probabilities.astype(np.float64)
    exact *= 1000 / exact.sum(axis=-1, keepdims=True)
    whole = np.floor(exact)
    by_remainder = np.argsort(whole - exact, axis=-1, kind="stable")
    ranks = np.argsort(by_remainder, axis=-1)
    missing = 1000 - whole.sum(axis=-1, keepdims=True)
    return (whole + (ranks < missing)).astype(int)


def format_values(values: np.ndarray) -> list[str]:
    """Format all values with the same number of decimals, which gives the largest one SIGNIFICANT_DIGITS digits."""
    largest = float(np.abs(values).max())
    whole_digits = math.floor(math.log10(largest)) + 1 if largest >= 1 else 0
    return [f"{value:z.{max(SIGNIFICANT_DIGITS - whole_digits, 0)}f}" for value in values.tolist()]
