"""The paper's equations in plain numpy, for one sentence pair. It shares no code with the package."""

import numpy as np


def softmax(x):
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def linear(p, x):
    return x @ p["kernel"].T + p.get("bias", 0)


def layer_norm(p, x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * p["scale"] + p["shift"]


def multi_head(p, x, memory, heads, masked=False):
    outputs = []
    projected = linear(p["query"], x), linear(p["key"], memory), linear(p["value"], memory)
    for q, k, v in zip(*(np.split(each, heads, axis=-1) for each in projected), strict=True):
        scores = q @ k.T / np.sqrt(q.shape[-1])
        if masked:
            scores[np.triu_indices(len(x), 1)] = -np.inf
        outputs.append(softmax(scores) @ v)
    return linear(p["output"], np.concatenate(outputs, axis=-1))


def embed(table, tokens):
    width = table.shape[1]
    x = table[tokens].astype(np.float64) * np.sqrt(width)
    for position in range(len(tokens)):
        for i in range(width // 2):
            x[position, 2 * i] += np.sin(position / 10000 ** (2 * i / width))
            x[position, 2 * i + 1] += np.cos(position / 10000 ** (2 * i / width))
    return x


def logits(params, source, decoder_input, heads, pre_norm):
    def stack(layers, x, encoded=None):
        sublayers = {
            "self_attention": lambda p, x: multi_head(p, x, x, heads, masked=encoded is not None),
            "cross_attention": lambda p, x: multi_head(p, x, encoded, heads),
            "feed_forward": lambda p, x: linear(p["narrow"], np.maximum(0, linear(p["widen"], x))),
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
    encoded = stack(params["encoder"], embed(table, source))
    return stack(params["decoder"], embed(table, decoder_input), encoded) @ table.T + params["embedding"].get("bias", 0)
