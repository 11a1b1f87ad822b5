"""A small T5 folder, written as transformers writes one, and T5 in plain numpy. Neither uses the package."""

import json
import math
import string

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from tests.support.paper import softmax

PIECES = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *".?:</>", "<extra_id_0>"]
WIDTH, HEADS, DEPTH, WIDENED, BUCKETS, REACH = 16, 2, 4, 24, 8, 20
CONFIG = {
    "model_type": "t5",
    "vocab_size": len(PIECES) + 1,
    "d_model": WIDTH,
    "d_kv": DEPTH,
    "d_ff": WIDENED,
    "num_heads": HEADS,
    "num_layers": 1,
    "relative_attention_num_buckets": BUCKETS,
    "relative_attention_max_distance": REACH,
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
}


def tokenizer_file():
    inner = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in PIECES], unk_id=2))
    inner.pre_tokenizer, inner.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    inner.add_special_tokens(["<pad>", "</s>", "<unk>", "<extra_id_0>"])
    return inner.to_str().encode()


def random_tensors():
    shapes = dict.fromkeys(("shared", "lm_head"), (CONFIG["vocab_size"], WIDTH))
    attention = dict.fromkeys("qkv", (HEADS * DEPTH, WIDTH)) | {"o": (WIDTH, HEADS * DEPTH)}
    dense = {"wi_0": (WIDENED, WIDTH), "wi_1": (WIDENED, WIDTH), "wo": (WIDTH, WIDENED)}
    own, across, last = ("SelfAttention", attention), ("EncDecAttention", attention), ("DenseReluDense", dense)
    for stack, sublayers in (("encoder", [own, last]), ("decoder", [own, across, last])):
        shapes[f"{stack}.final_layer_norm"] = (WIDTH,)
        shapes[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"] = BUCKETS, HEADS
        for place, (sublayer, backend) in enumerate(sublayers):
            path = f"{stack}.block.0.layer.{place}"
            shapes[f"{path}.layer_norm"] = (WIDTH,)
            shapes |= {f"{path}.{sublayer}.{name}": shape for name, shape in backend.items()}
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": (("norm" in name) + 0.3 * random.standard_normal(shape)).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_folder(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_bytes(tokenizer_file())
    save_file(random_tensors(), folder / "model.safetensors")
    return folder


def bucket(key_minus_query, causal):
    count = BUCKETS if causal else BUCKETS // 2
    distance, near = max(-key_minus_query, 0) if causal else abs(key_minus_query), count // 2
    if distance >= near:
        distance = min(near + int(math.log(distance / near) / math.log(REACH / near) * (count - near)), count - 1)
    return distance + count * (not causal and key_minus_query > 0)


def encoded_and_logits(source, decoder_input):
    weights = {name.removesuffix(".weight"): tensor.astype(np.float64) for name, tensor in random_tensors().items()}

    def norm(name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weights[name]

    def attend(path, x, attended, bias):
        q, k, v = (
            np.split(y @ weights[f"{path}.{name}"].T, HEADS, -1)
            for name, y in (("q", x), ("k", attended), ("v", attended))
        )
        heads = [softmax(q[head] @ k[head].T + bias[head]) @ v[head] for head in range(HEADS)]
        return np.concatenate(heads, -1) @ weights[f"{path}.o"].T

    def stack(name, tokens, encoded=None):
        x, causal, layer = weights["shared"][tokens], encoded is not None, f"{name}.block.0.layer"
        buckets = [[bucket(key - query, causal) for key in range(len(x))] for query in range(len(x))]
        bias = weights[f"{layer}.0.SelfAttention.relative_attention_bias"][buckets].transpose(2, 0, 1)
        y = norm(f"{layer}.0.layer_norm", x)
        x = x + attend(f"{layer}.0.SelfAttention", y, y, bias - 1e9 * causal * np.triu(np.ones(bias.shape), 1))
        if causal:
            x = x + attend(f"{layer}.1.EncDecAttention", norm(f"{layer}.1.layer_norm", x), encoded, [0] * HEADS)
        y, dense = norm(f"{layer}.{1 + causal}.layer_norm", x), f"{layer}.{1 + causal}.DenseReluDense"
        a, gate = y @ weights[f"{dense}.wi_0"].T, y @ weights[f"{dense}.wi_1"].T
        gelu = a / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a**3)))
        return norm(f"{name}.final_layer_norm", x + (gelu * gate) @ weights[f"{dense}.wo"].T)

    encoded = stack("encoder", source)
    return encoded, stack("decoder", decoder_input, encoded) @ weights["lm_head"].T
