"""The T5 family, which includes Flan-T5 and MADLAD-400, and mT5, which has a `model_type` of its own."""

from dataclasses import replace

from transformer.interop.families.family import ACTIVATIONS, Family, HuggingFaceFormat, Settings, UnsupportedSetting
from transformer.model.config import Activation, ModelConfig
from transformer.tokenizers.families import T5Tokenizer


def read_config(settings: Settings) -> ModelConfig:
    activation, gated = _read_feed_forward(settings)
    tied = settings.get("tie_word_embeddings", True)
    return ModelConfig(
        vocab_size=settings["vocab_size"],
        width=settings["d_model"],
        feed_forward=settings["d_ff"],
        heads=settings["num_heads"],
        head_width=settings["d_kv"],
        encoder_layers=settings["num_layers"],
        decoder_layers=settings.get("num_decoder_layers") or settings["num_layers"],
        dropout=settings.get("dropout_rate", 0.1),
        norm="rms",
        norm_position="pre",
        norm_epsilon=settings.get("layer_norm_epsilon", 1e-6),
        positions="relative",
        relative_buckets=settings.get("relative_attention_num_buckets", 32),
        relative_max_distance=settings.get("relative_attention_max_distance", 128),
        activation=activation,
        gated=gated,
        feed_forward_bias=False,
        scale_embeddings=False,
        scale_attention=False,
        scale_output=bool(settings.get("scale_decoder_outputs", tied)),
        tie_output=tied,
        pad_id=settings.get("pad_token_id", 0),
        start_id=settings.get("decoder_start_token_id") or 0,
        end_id=settings.get("eos_token_id", 1),
    )


def _read_feed_forward(settings: Settings) -> tuple[Activation, bool]:
    """`feed_forward_proj` only sets the defaults of `dense_act_fn` and `is_gated_act`, as in transformers."""
    projection = str(settings.get("feed_forward_proj", "relu"))
    default = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    if (activation := str(settings.get("dense_act_fn", default))) not in ACTIVATIONS:
        setting = "dense_act_fn" if "dense_act_fn" in settings else "feed_forward_proj"
        raise UnsupportedSetting(setting, settings[setting])
    return ACTIVATIONS[activation], bool(settings.get("is_gated_act", projection.startswith("gated-")))


def write_config(config: ModelConfig) -> Settings:
    activation = {"gelu_tanh": "gelu_new", "swish": "silu"}.get(config.activation, config.activation)
    return {
        "architectures": ["T5ForConditionalGeneration"],
        "vocab_size": config.vocab_size,
        "d_model": config.width,
        "d_ff": config.feed_forward,
        "num_heads": config.heads,
        "d_kv": config.head_width,
        "num_layers": config.encoder_layers,
        "num_decoder_layers": config.decoder_layers,
        "dropout_rate": config.dropout,
        "layer_norm_epsilon": config.norm_epsilon,
        "relative_attention_num_buckets": config.relative_buckets,
        "relative_attention_max_distance": config.relative_max_distance,
        "feed_forward_proj": "gated-" + activation.removesuffix("_new") if config.gated else activation,
        "dense_act_fn": activation,
        "is_gated_act": config.gated,
        "tie_word_embeddings": config.tie_output,
        "scale_decoder_outputs": config.scale_output,
    }


def weight_names(config: ModelConfig) -> dict[str, str]:
    attention = {"query": "q", "key": "k", "value": "v", "output": "o"}
    feed_forward = {"narrow": "wo"} | ({"widen": "wi_0", "gate": "wi_1"} if config.gated else {"widen": "wi"})
    self_attention = ("self_attention", "SelfAttention", attention)
    dense = ("feed_forward", "DenseReluDense", feed_forward)
    cross_attention = ("cross_attention", "EncDecAttention", attention)
    stacks = {
        "encoder": (config.encoder_layers, [self_attention, dense]),
        "decoder": (config.decoder_layers, [self_attention, cross_attention, dense]),
    }
    names = {"embedding/table": "shared.weight"} | ({} if config.tie_output else {"embedding/kernel": "lm_head.weight"})
    for stack, (layers, sublayers) in stacks.items():
        names[f"{stack}/norm/scale"] = f"{stack}.final_layer_norm.weight"
        names[f"{stack}_positions/table"] = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        for layer in range(layers):
            for index, (ours, theirs, kernels) in enumerate(sublayers):
                our_path, their_path = f"{stack}/layer_{layer}/{ours}", f"{stack}.block.{layer}.layer.{index}"
                names[f"{our_path}_residual/norm/scale"] = f"{their_path}.layer_norm.weight"
                for our_kernel, their_kernel in kernels.items():
                    names[f"{our_path}/{our_kernel}/kernel"] = f"{their_path}.{theirs}.{their_kernel}.weight"
    return names


def read_mt5(settings: Settings) -> ModelConfig:
    # transformers 5 writes tie_word_embeddings = true into every mT5, and never scales its output.
    return replace(read_config(settings), scale_output=False)


def write_mt5(config: ModelConfig) -> Settings:
    return write_config(config) | {"architectures": ["MT5ForConditionalGeneration"]}


T5_FORMAT = HuggingFaceFormat(
    "t5",
    read_config,
    write_config,
    weight_names,
    table_aliases=("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
    length_setting="n_positions",
    length_margin=128,  # An instruction may be much shorter than its answer.
)
MT5_FORMAT = replace(
    T5_FORMAT,
    model_type="mt5",
    read_config=read_mt5,
    write_config=write_mt5,
    defaults={"feed_forward_proj": "gated-gelu"},
)
# Adam's updates are about the size of the learning rate, and T5's weights are far larger than Marian's.
T5 = Family("t5", T5Tokenizer, fine_tuning_learning_rate=1e-3, hugging_face=T5_FORMAT)
MT5 = Family("mt5", T5Tokenizer, fine_tuning_learning_rate=1e-3, hugging_face=MT5_FORMAT)
