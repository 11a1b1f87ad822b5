"""Marian, the opus-mt family: the paper's own architecture."""

from transformer.interop.families import fairseq
from transformer.interop.families.family import Family, HuggingFaceForm, Settings, Tensors
from transformer.model.config import ModelConfig
from transformer.terminal import note
from transformer.text.marian import MarianTokenizer


def read_config(settings: Settings) -> ModelConfig:
    fairseq.require(settings, share_encoder_decoder_embeddings=True, decoder_vocab_size=settings["vocab_size"])
    defaults = {"activation_function": "gelu", "eos_token_id": 0}
    return fairseq.read_config(defaults | settings, positions="sinusoidal_halves", output_bias=True)


def write_config(config: ModelConfig) -> Settings:
    own = {"decoder_vocab_size": config.vocab_size, "forced_eos_token_id": config.end_id}
    return fairseq.write_config(config, "MarianMTModel") | own


def finish_export(config: ModelConfig, tensors: Tensors) -> Tensors:
    if tensors["model.shared.weight"][config.start_id].any():
        note("Warning: CTranslate2's converter assumes a start row of zeros, which this model lacks.")
    return fairseq.finish_export(config, tensors)


MARIAN_FORM = HuggingFaceForm(
    "marian",
    read_config,
    write_config,
    fairseq.weight_names,
    fairseq.TABLE_ALIASES,
    fairseq.LENGTH_SETTING,
    length_margin=32,
    begin_import=fairseq.begin_import,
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
