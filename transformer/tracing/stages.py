"""Lays a trace out as a worked calculation, in the order in which the model ran it.

A row is one named quantity with its formula. A stage is a few rows under one heading, such as one norm.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from transformer.model.config import ModelConfig
from transformer.tracing.recording import Arrays, Trace

ACTIVATIONS = {  # Each has a display name and a definition.
    "relu": ("ReLU", "max(0, h)"),
    "gelu": ("GELU", "h · Φ(h), where Φ is the normal distribution function"),
    "gelu_tanh": ("GELU", "h · (1 + tanh(√(2 / π) · (h + 0.044715 · h³))) / 2"),
    "swish": ("Swish", "h / (1 + exp(−h))"),
}
ATTENTION = {  # Each kind has a heading and an explanation.
    "encoder": ("Self-attention", "Each token gathers from the tokens that matter to it."),
    "masked": ("Masked self-attention", "The newest token looks back as far as the start token, and never ahead."),
    "cross": (
        "Cross-attention",
        "The newest token consults the source: the keys K and values V come from the encoder.",
    ),
}
SUBSCRIPTS = "₁₂₃₄"


@dataclass(frozen=True)
class Row:
    symbol: str
    formula: str | None  # It is None for a parameter, and for a row that is repeated from above.
    meaning: str
    values: np.ndarray  # The shape is (tokens, size), or (1, size) if all tokens share the values.


@dataclass(frozen=True)
class Stage:
    title: str
    explanation: str
    rows: list[Row]
    attention: str | None = None  # An attention stage names its sub-layer, whose weights the page draws.

    @property
    def result(self) -> Row:
        return self.rows[-1]


@dataclass(frozen=True)
class Stack:
    """The encoder or the decoder."""

    embedding: list[Stage]
    layers: list[list[Stage]]
    ending: list[Stage]


def encoder_stages(trace: Trace) -> Stack:
    config = trace.config
    layers = [_layer(config, arrays, number) for number, arrays in enumerate(trace.encoder, 1)]
    ending = _ending(config, layers, trace.encoder_norm, "the encoder's output")
    return Stack(_embedding(config, trace.embedding), layers, [ending])


def decoder_stages(trace: Trace) -> Stack:
    config = trace.config
    layers = [_layer(config, arrays, number) for number, arrays in enumerate(trace.decoder, 1)]
    ending = _ending(config, layers, trace.decoder_norm, "the decoder's output")
    return Stack(_embedding(config, trace.decoder_embedding), layers, [ending, _output(config, ending.result)])


def _embedding(config: ModelConfig, arrays: Arrays) -> list[Stage]:
    factor = math.sqrt(config.width) if config.scale_embeddings else 1
    rows = [Row("t", "E[id]", "the id's row of the table", arrays["embedding"] / factor)]
    explanation = "The token's id picks a learnt vector from the table E."
    if config.scale_embeddings:
        rows.append(Row("e", f"t · √{config.width}", "scaled by √width", arrays["embedding"]))
    total = rows[-1].symbol
    if "position_encoding" in arrays:
        position, position_explanation = _position(config, arrays["position_encoding"])
        rows.append(position)
        explanation += f" {position_explanation} Positions count from 0."
        total += " + p"
    elif config.positions == "relative":
        explanation += " This model adds no position to it: distances enter as a bias in attention."
    elif config.positions == "rotary":
        explanation += " This model adds no position to it: attention rotates its queries and keys by their positions."
    if not config.embedding_norm:
        return [Stage("Embedding", explanation, [*rows, Row("x₁", total, "the input of layer 1", arrays["sum"])])]
    embedded = Row("x₀", total, "the embedded token", arrays["sum"])
    return [Stage("Embedding", explanation, [*rows, embedded]), _norm(config, arrays, embedded, "₀", "x₁")]


def _position(config: ModelConfig, encoding: np.ndarray) -> tuple[Row, str]:
    """Return the row of the position encoding, p, and a sentence that explains it."""
    index = f"position + {config.position_offset}" if config.position_offset else "position"
    if config.positions == "learnt":
        row = Row("p", f"P[{index}]", "the position's row of the table", encoding)
        return row, "Where the token stands picks another learnt vector, from this stack's table P."
    order = "in turn" if config.positions == "sinusoidal" else "all the sines first"
    span = config.width - 2 if config.positions == "sinusoidal_fairseq" else config.width
    return Row("p", "PE(position)", "the position's waves", encoding), (
        "A pattern of waves says where the token stands: PE holds the sine and the cosine of"
        f" {f'({index})' if config.position_offset else index} / 10000^(2i / {span}) for i = 0, 1, 2…, {order}."
    )


def _layer(config: ModelConfig, sublayers: dict[str, Arrays], number: int) -> list[Stage]:
    """Sub-layer i turns xᵢ into xᵢ₊₁, and its other rows have the subscript i too."""
    origin = "the embedded token" if number == 1 else f"the result of layer {number - 1}"
    x = Row("x₁", None, origin, sublayers["self_attention"]["input"])
    stages = [Stage("The layer's input", "", [x])]
    for index, (name, arrays) in enumerate(sublayers.items()):
        subscript, next_x = SUBSCRIPTS[index], f"x{SUBSCRIPTS[index + 1]}"
        if config.norm_position == "pre":
            stages.append(_norm(config, arrays, x, subscript, f"z{subscript}"))
        if name == "feed_forward":
            stages.append(_feed_forward(config, arrays, stages[-1].result))
        else:
            masked = "cross_attention" in sublayers
            kind = "cross" if name == "cross_attention" else "masked" if masked else "encoder"
            stages.append(replace(_attention(config, arrays, stages[-1].result, subscript, kind), attention=name))
        total = next_x if config.norm_position == "pre" else f"s{subscript}"
        stages.append(_residual(arrays, x, stages[-1].result, total))
        if config.norm_position == "post":
            stages.append(_norm(config, arrays, stages[-1].result, subscript, next_x))
        x = stages[-1].result
    return [*stages, Stage("The layer's result", "", [_repeat_row(x, f"the result of layer {number}")])]


def _attention(config: ModelConfig, arrays: Arrays, x: Row, subscript: str, kind: str) -> Stage:
    title, purpose = ATTENTION[kind]
    scale = f" / √{config.head_width}" if config.scale_attention else ""
    bias = " + bias(distance)" if config.positions == "relative" and kind != "cross" else ""
    mask = " + mask" if kind == "masked" else ""
    terms = " The bias is learnt for each distance between two tokens." if bias else ""
    terms += " The mask is −∞ for later tokens, which gives them no weight." if mask else ""
    terms += " Each head's queries and keys first pass through an RMSNorm." if config.qk_norm else ""
    if config.positions == "rotary" and kind != "cross":
        terms += " Each pair of numbers in a query or key is rotated by an angle that grows with the token's position."
    if (group := config.heads // config.key_value_heads) > 1:
        terms += f" Each group of {group} heads shares its keys and values."
    explanation = (
        f"{purpose} A head's attention weights are softmax(QKᵀ{scale}{bias}{mask}), and add up to 100%.{terms}"
        " Q holds the queries and K the keys. Attention mixes the values V by each head's weights, then joins the heads"
        " through a learnt matrix."
    )
    memory = "the encoder's output" if kind == "cross" else f"each token's {x.symbol}"
    output = Row(f"a{subscript}", f"Attention({x.symbol}, {memory})", "what all heads gathered", arrays["update"])
    return Stage(title, explanation, [_repeat_row(x, "attention's input"), output])


def _feed_forward(config: ModelConfig, arrays: Arrays, x: Row) -> Stage:
    def linear(vector: str, name: str) -> str:
        return f"{vector} W{name}" + (f" + b{name}" if config.feed_forward_bias else "")

    activation, definition = ACTIVATIONS[config.activation]
    rows = [
        _repeat_row(x, "the feed-forward's input"),
        Row("h", linear(x.symbol, "₁"), "the up projection", arrays["widened"]),
        Row("u", f"{activation}(h)", "activated", arrays["ungated" if config.gated else "activated"]),
    ]
    if config.gated:
        rows.append(Row("g", linear(x.symbol, "₃"), "the gates", arrays["gates"]))
        rows.append(Row("v", "u ⊙ g", "gated", arrays["activated"]))
    rows.append(Row("f", linear(rows[-1].symbol, "₂"), "the down projection", arrays["update"]))
    explanation = f"Each token's vector is projected up, activated and projected down. {activation}(h) = {definition}."
    return Stage("Feed-forward network", explanation, rows)


def _residual(arrays: Arrays, x: Row, update: Row, symbol: str) -> Stage:
    total = Row(symbol, f"{x.symbol} + {update.symbol}", "the sum", arrays["sum"])
    explanation = "The update is added to the token's vector, so that nothing it already had is lost."
    return Stage("Residual sum", explanation, [_repeat_row(x, "before the update"), total])


def _norm(config: ModelConfig, arrays: Arrays, x: Row, subscript: str, symbol: str) -> Stage:
    is_layer_norm = config.norm == "layer"
    before = arrays["norm_before"].astype(np.float64)
    mean = before.mean(axis=-1, keepdims=True) if is_layer_norm else np.zeros((1, 1))
    deviation = np.sqrt(np.square(before - mean).mean(axis=-1, keepdims=True))
    normalized = (before - mean) / np.sqrt(deviation**2 + config.norm_epsilon)

    mu, sigma, r, n, gamma, beta = (letter + subscript for letter in "μσrnγβ")
    of_all = f"of all {config.width} numbers"
    scale = Row(gamma, None, "the learnt scale", arrays["norm_scale"][None])
    if is_layer_norm:
        rows = [
            Row(mu, f"mean({x.symbol})", f"the mean {of_all}", mean),
            Row(sigma, f"√mean(({x.symbol} − {mu})²)", f"the deviation {of_all}", deviation),
            Row(n, f"({x.symbol} − {mu}) / √({sigma}² + ε)", "normalised", normalized),
            scale,
            Row(beta, None, "the learnt shift", arrays["norm_shift"][None]),
        ]
    else:
        rows = [
            Row(r, f"√mean({x.symbol}²)", f"the root mean square {of_all}", deviation),
            Row(n, f"{x.symbol} / √({r}² + ε)", "normalised", normalized),
            scale,
        ]
    result = Row(
        symbol, f"{gamma} ⊙ {n}" + (f" + {beta}" if is_layer_norm else ""), "the norm's result", arrays["norm_after"]
    )
    epsilon = np.format_float_positional(config.norm_epsilon)
    explanation = f"It brings {x.symbol} to a steady size, so that layers can be stacked. ε = {epsilon}."
    return Stage("LayerNorm" if is_layer_norm else "RMS norm", explanation, [*rows, result])


def _ending(config: ModelConfig, layers: list[list[Stage]], norm: Arrays, meaning: str) -> Stage:
    last = Row("x", None, f"the result of layer {len(layers)}", layers[-1][-1].result.values)
    if not norm:
        output = Row("y", "x", meaning, last.values)
        return Stage("After the last layer", "That layer ended with a norm, so no other is needed.", [last, output])
    final = _norm(config, norm, last, "", "y")
    rows = [last, *final.rows[:-1], replace(final.result, meaning=meaning)]
    return Stage(f"Final {final.title}, after the last layer", final.explanation, rows)


def _output(config: ModelConfig, y: Row) -> Stage:
    if config.scale_output:
        row = Row("o", f"y / √{config.width}", "scaled by 1 / √width", y.values / math.sqrt(config.width))
    else:
        row = Row("o", "y", "unscaled", y.values)
    matrix = "the embedding table E" if config.tie_output else "a learnt matrix"
    return Stage("Output layer", f"Each token's score is the dot product of o with w, its row of {matrix}.", [row])


def _repeat_row(row: Row, meaning: str) -> Row:
    """Repeat a row where it is used, so that the reader needn't scroll back."""
    return replace(row, formula=None, meaning=f"{meaning}, from above")
