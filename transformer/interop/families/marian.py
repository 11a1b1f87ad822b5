"""Marian, the opus-mt family: the paper's own architecture."""

from transformer.interop.families.family import Family, HuggingFaceForm, Settings, Tensors, Unsupported
from transformer.model.config import Activation, ModelConfig
from transformer.terminal import note
from transformer.text.marian import MarianTokenizer

ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "silu": "swish",
    "swish": "swish",
}


def read_config(settings: Settings) -> ModelConfig:
    required = {
        "share_encoder_decoder_embeddings": True,
        "decoder_vocab_size": settings["vocab_size"],
        "decoder_ffn_dim": settings["encoder_ffn_dim"],
        "decoder_attention_heads": settings["encoder_attention_heads"],
    }
    for name, value in required.items():
        if settings.get(name) not in (None, value):
            raise Unsupported(name, settings[name])
    activation = settings.get("activation_function", "gelu")
    if activation not in ACTIVATIONS:
        raise Unsupported("activation_function", activation)
    return ModelConfig(
        vocab_size=settings["vocab_size"],
        width=settings["d_model"],
        feed_forward=settings["encoder_ffn_dim"],
        heads=settings["encoder_attention_heads"],
        head_width=settings["d_model"] // settings["encoder_attention_heads"],
        encoder_layers=settings["encoder_layers"],
        decoder_layers=settings["decoder_layers"],
        dropout=settings.get("dropout", 0.1),
        positions="sinusoidal_halves",
        activation=ACTIVATIONS[activation],
        attention_bias=True,
        output_bias=True,
        scale_embeddings=settings.get("scale_embedding", False),
        tie_output=settings.get("tie_word_embeddings", True),
        pad_id=settings["pad_token_id"],
        start_id=settings["decoder_start_token_id"],
        end_id=settings.get("eos_token_id", 0),
    )


def write_config(config: ModelConfig) -> Settings:
    return {
        "architectures": ["MarianMTModel"],
        "vocab_size": config.vocab_size,
        "decoder_vocab_size": config.vocab_size,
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
        "forced_eos_token_id": config.end_id,
    }


def weight_names(config: ModelConfig) -> dict[str, str]:
    def attention(ours: str, theirs: str) -> dict[str, str]:
        projections = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}
        modules = {f"{ours}/{our_name}": f"{theirs}.{their_name}" for our_name, their_name in projections.items()}
        return modules | {f"{ours}_residual/norm": f"{theirs}_layer_norm"}

    encoder = attention("self_attention", "self_attn") | {
        "feed_forward/widen": "fc1",
        "feed_forward/narrow": "fc2",
        "feed_forward_residual/norm": "final_layer_norm",
    }
    decoder = encoder | attention("cross_attention", "encoder_attn")
    names = {"embedding/table": "model.shared.weight", "embedding/bias": "final_logits_bias"}
    if not config.tie_output:
        names["embedding/kernel"] = "lm_head.weight"
    for stack, layers, modules in (
        ("encoder", config.encoder_layers, encoder),
        ("decoder", config.decoder_layers, decoder),
    ):
        for layer in range(layers):
            for ours, theirs in modules.items():
                leaves = ("scale", "shift") if ours.endswith("norm") else ("kernel", "bias")
                for our_leaf, their_leaf in zip(leaves, ("weight", "bias"), strict=True):
                    names[f"{stack}/layer_{layer}/{ours}/{our_leaf}"] = (
                        f"model.{stack}.layers.{layer}.{theirs}.{their_leaf}"
                    )
    return names


def finish_export(config: ModelConfig, tensors: Tensors) -> Tensors:
    if tensors["model.shared.weight"][config.start_id].any():
        note("Warning: CTranslate2's converter assumes a start row of zeros, which this model lacks.")
    return tensors | {"final_logits_bias": tensors["final_logits_bias"][None]}


MARIAN_FORM = HuggingFaceForm(
    read_config,
    write_config,
    weight_names,
    table_aliases=("model.shared.weight", "model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight"),
    tokenizer_files=("source.spm", "target.spm", "vocab.json"),
    length_setting="max_position_embeddings",
    length_margin=32,
    finish_export=finish_export,
)
MARIAN = Family(
    "marian",
    MarianTokenizer,
    fine_tuning_rate=5e-5,
    hugging_face=MARIAN_FORM,
    # The decoder starts from a row of zeros, which CTranslate2's converter takes for granted.
    frozen_rows=lambda config: (config.start_id,),
)
