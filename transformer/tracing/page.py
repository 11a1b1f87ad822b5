"""A trace as one HTML page that needs no network."""

import html
import json
from importlib import resources
from string import Template
from typing import Any

import numpy as np

from transformer.tracing.account import unknown_notes
from transformer.tracing.labels import START
from transformer.tracing.recording import Arrays, Trace
from transformer.tracing.rounding import per_mille, spelt
from transformer.tracing.stages import Row, Stack, Stage, decoder_stages, encoder_stages

NUMBERS_SHOWN = 8  # Of each vector.
SCRIPTS = ("elements.js", "links.js", "matrix.js", "stages.js", "choice.js", "page.js")
Json = dict[str, Any]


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
        script="\n".join(map(asset, SCRIPTS)),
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
