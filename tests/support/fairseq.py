"""Tiny folders of BART, NLLB, M2M100, mBART-50, mT5 and MADLAD-400, laid out as the published ones are.

They have the published settings but for the sizes, and random weights. Neither the package nor PyTorch makes them.
"""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support import t5, tokenizer_files

FAMILIES = ("bart", "nllb", "m2m100", "mbart", "mt5", "madlad")
WIDTH, WIDENED, HEADS, LAYERS, POSITIONS = 16, 24, 2, 1, 100
SPARE_ROWS = {"nllb": 2, "m2m100": 8, "mt5": 12}  # Past the tokenizer's ids.

_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
_FAIRSEQ = _IDS | {"d_model": WIDTH, "max_position_embeddings": POSITIONS, "is_encoder_decoder": True, "dropout": 0.1}
for _stack in ("encoder", "decoder"):
    _FAIRSEQ |= {f"{_stack}_ffn_dim": WIDENED, f"{_stack}_attention_heads": HEADS, f"{_stack}_layers": LAYERS}
_M2M100 = _FAIRSEQ | {"model_type": "m2m_100", "architectures": ["M2M100ForConditionalGeneration"]}
_M2M100 |= {"activation_function": "relu", "scale_embedding": True, "max_length": 200}
_BART = _FAIRSEQ | {"normalize_embedding": True, "forced_eos_token_id": 2, "early_stopping": True}
CONFIGS = {
    "bart": _BART  # As bart-base.
    | {"model_type": "bart", "architectures": ["BartModel"], "activation_function": "gelu", "scale_embedding": False}
    | {"normalize_before": False, "forced_bos_token_id": 0, "no_repeat_ngram_size": 3, "num_beams": 4},
    "nllb": _M2M100 | {"tokenizer_class": "NllbTokenizer"},
    "m2m100": _M2M100 | {"num_beams": 5, "early_stopping": True},
    "mbart": _BART
    | {"model_type": "mbart", "architectures": ["MBartForConditionalGeneration"], "activation_function": "relu"}
    | {"scale_embedding": True, "normalize_before": True, "add_final_layer_norm": True}
    | {"tokenizer_class": "MBart50Tokenizer", "num_beams": 5, "max_length": 200},
    "mt5": t5.CONFIG
    | {"model_type": "mt5", "architectures": ["MT5ForConditionalGeneration"], "tokenizer_class": "T5Tokenizer"}
    | {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0},
    "madlad": t5.CONFIG
    | {"architectures": ["T5ForConditionalGeneration"], "n_positions": 512}
    | {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0},
}


def config(family, **changes):
    return CONFIGS[family] | {"vocab_size": tokenizer_files.size(family) + SPARE_ROWS.get(family, 0)} | changes


def write_folder(family, folder, **changes):
    """`changes` go into config.json, and the weights follow them."""
    settings = config(family, **changes)
    tokenizer_files.write(family, folder)
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(random_tensors(family, settings), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def random_tensors(family, settings):
    random = np.random.default_rng(0)
    shapes = _t5_shapes(family, settings) if family in ("mt5", "madlad") else _fairseq_shapes(family, settings)

    def draw(name, shape):
        is_scale = "norm" in name and name.endswith("weight")
        # With a larger table or larger biases, the model would only repeat one token, whatever its source.
        size = 0.05 if "bias" in name else 0.1 if "shared" in name and settings.get("scale_embedding") else 0.3
        return (is_scale + size * (1 + ("_proj.w" in name)) * random.standard_normal(shape)).astype(np.float32)

    return {name: draw(name, shape) for name, shape in shapes.items()}


def _t5_shapes(family, settings):
    shapes = {name: tensor.shape for name, tensor in t5.random_tensors().items() if name != "shared.weight"}
    table = "decoder.embed_tokens.weight" if family == "madlad" else "shared.weight"
    return shapes | dict.fromkeys((table, "lm_head.weight"), (settings["vocab_size"], t5.WIDTH))


def _fairseq_shapes(family, settings):
    width, learnt = settings["d_model"], family in ("bart", "mbart")
    shapes = {"shared.weight": (settings["vocab_size"], width)}
    for stack, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        widened = settings[f"{stack}_ffn_dim"]
        layer = {"fc1": (widened, width), "fc2": (width, widened), "final_layer_norm": (width,)}
        for attention in attentions:
            layer |= {f"{attention}.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
            layer[f"{attention}_layer_norm"] = (width,)
        layers = range(settings[f"{stack}_layers"])
        modules = {f"layers.{index}.{name}": shape for index in layers for name, shape in layer.items()}
        if learnt:
            modules["layernorm_embedding"] = (width,)
            shapes[f"{stack}.embed_positions.weight"] = (settings["max_position_embeddings"] + 2, width)
        if family != "bart":
            modules["layer_norm"] = (width,)
        for name, shape in modules.items():
            shapes |= {f"{stack}.{name}.weight": shape, f"{stack}.{name}.bias": shape[:1]}
    if family == "bart":
        return shapes
    bias = {"final_logits_bias": (1, settings["vocab_size"])} if learnt else {}
    return {f"model.{name}": shape for name, shape in shapes.items()} | bias
