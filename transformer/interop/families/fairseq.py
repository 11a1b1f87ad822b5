"""The families that transformers stores in fairseq's layout.

Marian (opus-mt) has the paper's architecture. mBART-50 is BART with pre-norm and a token for each language.
NLLB-200 differs from M2M100 only in its tokenizer.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from transformer.interop.families.family import (
    ACTIVATIONS,
    Family,
    HuggingFaceFormat,
    Settings,
    Tensors,
    UnsupportedSetting,
)
from transformer.model.config import ModelConfig
from transformer.terminal import note
from transformer.tokenizers.families import (
    BartTokenizer,
    M2m100Tokenizer,
    MarianTokenizer,
    MbartTokenizer,
    NllbTokenizer,
)

TABLE_ALIASES = ("model.shared.weight", "model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight")
OUTPUT_BIAS = "final_logits_bias"
LENGTH_SETTING = "max_position_embeddings"
# This is the published models' length limit. Some of their languages take several times as many tokens as others.
MULTILINGUAL_MARGIN = 200


def read_config(settings: Settings, **architecture: Any) -> ModelConfig:
    """`architecture` holds the fields that the family fixes."""
    require_settings(
        settings,
        decoder_ffn_dim=settings["encoder_ffn_dim"],
        decoder_attention_heads=settings["encoder_attention_heads"],
    )
    if (activation := settings["activation_function"]) not in ACTIVATIONS:
        raise UnsupportedSetting("activation_function", activation)
    return ModelConfig(
        vocab_size=settings["vocab_size"],
        width=settings["d_model"],
        feed_forward=settings["encoder_ffn_dim"],
        heads=settings["encoder_attention_heads"],
        head_width=settings["d_model"] // settings["encoder_attention_heads"],
        encoder_layers=settings["encoder_layers"],
        decoder_layers=settings["decoder_layers"],
        dropout=settings.get("dropout", 0.1),
        activation=ACTIVATIONS[activation],
        attention_bias=True,
        scale_embeddings=settings.get("scale_embedding", False),
        tie_output=settings.get("tie_word_embeddings", True),
        pad_id=settings["pad_token_id"],
        start_id=settings["decoder_start_token_id"],
        end_id=settings["eos_token_id"],
        **architecture,
    )


def require_settings(settings: Settings, **values: Any) -> None:
    """Each of these settings must be absent, or have this value."""
    for name, value in values.items():
        if settings.get(name) not in (None, value):
            raise UnsupportedSetting(name, settings[name])


def write_config(config: ModelConfig, architecture: str) -> Settings:
    return {
        "architectures": [architecture],
        "vocab_size": config.vocab_size,
        "d_model": config.width,
        "encoder_ffn_dim": config.feed_forward,
        "decoder_ffn_dim": config.feed_forward,
        "encoder_attention_heads": config.heads,
        "decoder_attention_heads": config.heads,
        "encoder_layers": config.encoder_layers,
        "decoder_layers": config.decoder_layers,
        "dropout": config.dropout,
        "activation_function": {ours: theirs for theirs, ours in ACTIVATIONS.items()}[config.activation],
        "scale_embedding": config.scale_embeddings,
        "tie_word_embeddings": config.tie_output,
    } | ({LENGTH_SETTING: config.max_positions} if config.max_positions else {})


def weight_names(config: ModelConfig) -> dict[str, str]:
    names = {"embedding/table": TABLE_ALIASES[0]}
    if config.output_bias:
        names["embedding/bias"] = OUTPUT_BIAS
    if not config.tie_output:
        names["embedding/kernel"] = "lm_head.weight"
    for stack in ("encoder", "decoder"):
        if config.positions == "learnt":
            names[f"{stack}_positions/table"] = f"model.{stack}.embed_positions.weight"
        for ours, theirs in _module_names(config, stack).items():
            leaves = ("scale", "shift") if ours.endswith("norm") else ("kernel", "bias")
            for our_leaf, their_leaf in zip(leaves, ("weight", "bias"), strict=True):
                names[f"{stack}/{ours}/{our_leaf}"] = f"model.{stack}.{theirs}.{their_leaf}"
    return names


def _module_names(config: ModelConfig, stack: str) -> dict[str, str]:
    """Map our name for each of the stack's norms and linear layers to transformers' name."""
    per_layer = _attention_names("self_attention", "self_attn") | {
        "feed_forward/widen": "fc1",
        "feed_forward/narrow": "fc2",
        "feed_forward_residual/norm": "final_layer_norm",
    }
    if stack == "decoder":
        per_layer |= _attention_names("cross_attention", "encoder_attn")
    layers = range(config.encoder_layers if stack == "encoder" else config.decoder_layers)
    modules = {f"layer_{n}/{ours}": f"layers.{n}.{theirs}" for n in layers for ours, theirs in per_layer.items()}
    if config.embedding_norm:
        modules["embedding_norm"] = "layernorm_embedding"
    if config.norm_position == "pre":
        modules["norm"] = "layer_norm"
    return modules


def _attention_names(ours: str, theirs: str) -> dict[str, str]:
    projections = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}
    modules = {f"{ours}/{our_name}": f"{theirs}.{their_name}" for our_name, their_name in projections.items()}
    return modules | {f"{ours}_residual/norm": f"{theirs}_layer_norm"}


def begin_import(config: ModelConfig, tensors: Tensors) -> Tensors:
    """A model that was saved without its output layer has no "model." in its names. A missing bias is zero."""
    bare = ("shared.", "encoder.", "decoder.")
    renamed = {f"model.{name}" if name.startswith(bare) else name: tensor for name, tensor in tensors.items()}
    return {OUTPUT_BIAS: np.zeros(config.vocab_size, np.float32)} | renamed


def finish_export(config: ModelConfig, tensors: Tensors) -> Tensors:
    return tensors | {OUTPUT_BIAS: tensors[OUTPUT_BIAS][None]} if config.output_bias else tensors


def read_marian(settings: Settings) -> ModelConfig:
    require_settings(settings, share_encoder_decoder_embeddings=True, decoder_vocab_size=settings["vocab_size"])
    defaults = {"activation_function": "gelu", "eos_token_id": 0}
    return read_config(defaults | settings, positions="sinusoidal_halves", output_bias=True)


def write_marian(config: ModelConfig) -> Settings:
    marian_settings = {"decoder_vocab_size": config.vocab_size, "forced_eos_token_id": config.end_id}
    return write_config(config, "MarianMTModel") | marian_settings


def finish_marian_export(config: ModelConfig, tensors: Tensors) -> Tensors:
    if tensors["model.shared.weight"][config.start_id].any():
        note("Warning: CTranslate2's converter assumes a start row of zeros, which this model lacks.")
    return finish_export(config, tensors)


MARIAN_FORMAT = HuggingFaceFormat(
    "marian",
    read_marian,
    write_marian,
    weight_names,
    TABLE_ALIASES,
    LENGTH_SETTING,
    length_margin=32,
    begin_import=begin_import,
    finish_export=finish_marian_export,
)
MARIAN = Family(
    "marian",
    MarianTokenizer,
    fine_tuning_learning_rate=5e-5,
    hugging_face=MARIAN_FORMAT,
    # The decoder starts from a row of zeros, which CTranslate2's converter assumes.
    frozen_rows=lambda config: (config.start_id,),
)


def read_bart(settings: Settings) -> ModelConfig:
    return read_config(
        settings,
        positions="learnt",
        position_offset=2,
        max_positions=settings[LENGTH_SETTING],
        embedding_norm=True,
        output_bias=True,
    )


def read_mbart(settings: Settings) -> ModelConfig:
    # The older mBART-25 starts from a language's token, and puts the source language's token last.
    require_settings(settings, decoder_start_token_id=settings["eos_token_id"])
    return replace(read_bart(settings), norm_position="pre", start_id=settings["eos_token_id"])


BART_FORMAT = HuggingFaceFormat(
    "bart",
    read_bart,
    functools.partial(write_config, architecture="BartForConditionalGeneration"),
    weight_names,
    TABLE_ALIASES,
    LENGTH_SETTING,
    length_margin=128,
    defaults={
        "activation_function": "gelu",
        LENGTH_SETTING: 1024,
        "pad_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 2,
        "forced_eos_token_id": 2,
    },
    summarises=True,
    begin_import=begin_import,
    finish_export=finish_export,
)
MBART_FORMAT = replace(
    BART_FORMAT,
    model_type="mbart",
    read_config=read_mbart,
    write_config=functools.partial(write_config, architecture="MBartForConditionalGeneration"),
    length_margin=MULTILINGUAL_MARGIN,
    summarises=False,
)
BART = Family("bart", BartTokenizer, fine_tuning_learning_rate=3e-5, hugging_face=BART_FORMAT)
MBART = Family("mbart", MbartTokenizer, fine_tuning_learning_rate=3e-5, hugging_face=MBART_FORMAT)


def read_m2m100(settings: Settings) -> ModelConfig:
    offset = settings["pad_token_id"] + 1  # fairseq counts positions from just after padding's id.
    return read_config(settings, norm_position="pre", positions="sinusoidal_fairseq", position_offset=offset)


M2M100_FORMAT = HuggingFaceFormat(
    "m2m_100",
    read_m2m100,
    functools.partial(write_config, architecture="M2M100ForConditionalGeneration"),
    weight_names,
    TABLE_ALIASES,
    LENGTH_SETTING,
    MULTILINGUAL_MARGIN,
    defaults={
        "activation_function": "relu",
        "scale_embedding": True,
        LENGTH_SETTING: 1024,
        "pad_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 2,
    },
    tokenizer_class="M2M100Tokenizer",
    begin_import=begin_import,
)
NLLB_FORMAT = replace(M2M100_FORMAT, tokenizer_class="NllbTokenizer")
M2M100 = Family("m2m100", M2m100Tokenizer, fine_tuning_learning_rate=5e-5, hugging_face=M2M100_FORMAT)
NLLB = Family("nllb", NllbTokenizer, fine_tuning_learning_rate=5e-5, hugging_face=NLLB_FORMAT)
