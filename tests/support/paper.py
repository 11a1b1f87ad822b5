"""The paper's equations and their variants in numpy, for one sentence pair. It shares no code with the package."""

import numpy as np


def softmax(x):
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def linear(p, x):
    return x @ p["kernel"].T + p.get("bias", 0)


def layer_norm(p, x):
    if "shift" not in p:
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5) * p["scale"]
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * p["scale"] + p["shift"]


def rotated(x):
    """Each pair of numbers is a complex number, which is multiplied by exp(i · position · frequency)."""
    half = x.shape[1] // 2
    z = (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * np.outer(range(len(x)), 10000 ** -(np.arange(half) / half)))
    return np.hstack([z.real, z.imag])


def feed_forward(p, x):
    return linear(p["narrow"], np.maximum(0, linear(p["widen"], x)) * (linear(p["gate"], x) if "gate" in p else 1))


def multi_head(p, x, memory, heads, masked=False, rotary=False):
    outputs, queries = [], np.split(linear(p["query"], x), heads, axis=-1)
    shared = heads * len(p["key"]["kernel"]) // len(p["query"]["kernel"])
    keys, values = (np.split(linear(p[name], memory), shared, axis=-1) for name in ("key", "value"))
    for head, q in enumerate(queries):
        k, v = keys[head // (heads // shared)], values[head // (heads // shared)]
        if "query_norm" in p:
            q, k = layer_norm(p["query_norm"], q), layer_norm(p["key_norm"], k)
        if rotary:
            q, k = rotated(q), rotated(k)
        scores = q @ k.T / np.sqrt(q.shape[-1])
        if masked:
            scores[np.triu_indices(len(x), 1)] = -np.inf
        outputs.append(softmax(scores) @ v)
    return linear(p["output"], np.concatenate(outputs, axis=-1))


def embed(table, tokens, rotary):
    width = table.shape[1]
    x = table[tokens].astype(np.float64) * np.sqrt(width)
    for position in range(0 if rotary else len(tokens)):
        for i in range(width // 2):
            x[position, 2 * i] += np.sin(position / 10000 ** (2 * i / width))
            x[position, 2 * i + 1] += np.cos(position / 10000 ** (2 * i / width))
    return x


def logits(params, source, decoder_input, heads, pre_norm, rotary=False):
    def stack(layers, x, encoded=None):
        sublayers = {
            "self_attention": lambda p, x: multi_head(p, x, x, heads, encoded is not None, rotary),
            "cross_attention": lambda p, x: multi_head(p, x, encoded, heads),
            "feed_forward": feed_forward,
        }
        for layer in (layers[name] for name in sorted(layers) if name.startswith("layer_")):
            for name in filter(layer.__contains__, sublayers):
                norm, sublayer = layer[name + "_residual"]["norm"], sublayers[name]
                if pre_norm:
                    x = x + sublayer(layer[name], layer_norm(norm, x))
                else:
                    x = layer_norm(norm, x + sublayer(layer[name], x))
        return layer_norm(layers["norm"], x) if pre_norm else x

    table = params["embedding"]["table"]
    encoded = stack(params["encoder"], embed(table, source, rotary))
    decoded = stack(params["decoder"], embed(table, decoder_input, rotary), encoded)
    return decoded @ table.T + params["embedding"].get("bias", 0)
