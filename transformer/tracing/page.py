"""A trace as one HTML page that needs no network."""

import html
import json
from dataclasses import asdict
from importlib import resources
from string import Template
from typing import Any

import numpy as np

from transformer.tracing.labels import START
from transformer.tracing.recording import Arrays, Trace

NUMBERS_SHOWN = 12  # Of each vector. Its mean and deviation are of all its numbers.


def page(trace: Trace) -> str:
    def asset(name: str) -> str:
        return resources.files("transformer.tracing").joinpath(name).read_text("utf-8")

    # In a script element, only "<" can end the data.
    data = json.dumps(_data(trace), ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
    return Template(asset("page.html")).substitute(
        text=html.escape(trace.text),
        output=html.escape(trace.output),
        flags=f"Flags: {', '.join(trace.flags)}." if trace.flags else "",
        input_tokens=len(trace.source_ids),
        output_tokens=len(trace.output_ids),
        data=data,
        style=asset("page.css"),
        script=asset("page.js"),
    )


def _data(trace: Trace) -> dict[str, Any]:
    return {
        "config": asdict(trace.config),
        "source": trace.source_pieces,
        "sourceIds": trace.source_ids,
        "output": trace.output_pieces,
        "outputIds": trace.output_ids,
        "written": [START, *trace.output_pieces[:-1]],
        "likeliest": trace.likeliest,
        "chosen": trace.probabilities[np.arange(len(trace.output_ids)), trace.output_ids].tolist(),
        "embedding": _summaries(trace.embedding),
        "encoder": [{name: _summaries(arrays) for name, arrays in layer.items()} for layer in trace.encoder],
        "decoder": [
            {name: _per_mille(arrays["weights"]) for name, arrays in layer.items() if "weights" in arrays}
            for layer in trace.decoder
        ],
    }


def _summaries(arrays: Arrays) -> dict[str, Any]:
    def vector(values: np.ndarray) -> dict[str, Any]:
        first = [round(value, 2) for value in values[:NUMBERS_SHOWN].tolist()]
        moments = {"mean": round(float(values.mean()), 3), "deviation": round(float(values.std()), 3)}
        return {"first": first, "size": len(values), **moments}

    return {
        name: _per_mille(array) if name == "weights" else list(map(vector, array)) for name, array in arrays.items()
    }


def _per_mille(weights: np.ndarray) -> list[Any]:
    """Each head, and last their mean."""
    return np.rint(1000 * np.concatenate([weights, weights.mean(axis=0, keepdims=True)])).astype(int).tolist()
