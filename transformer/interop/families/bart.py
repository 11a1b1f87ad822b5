"""BART, and mBART-50, which is BART with pre-norm and a token for each language."""

import functools
from dataclasses import replace

from transformer.interop.families import fairseq
from transformer.interop.families.family import Family, HuggingFaceForm, Settings
from transformer.model.config import ModelConfig
from transformer.text.bart import BartTokenizer
from transformer.text.mbart import MbartTokenizer


def read_bart(settings: Settings) -> ModelConfig:
    return fairseq.read_config(
        settings,
        positions="learnt",
        position_offset=2,
        max_positions=settings[fairseq.LENGTH_SETTING],
        embedding_norm=True,
        output_bias=True,
    )


def read_mbart(settings: Settings) -> ModelConfig:
    # The older mBART-25 starts from a language's token, and puts the source's last.
    fairseq.require(settings, decoder_start_token_id=settings["eos_token_id"])
    return replace(read_bart(settings), norm_position="pre", start_id=settings["eos_token_id"])


BART_FORM = HuggingFaceForm(
    "bart",
    read_bart,
    functools.partial(fairseq.write_config, architecture="BartForConditionalGeneration"),
    fairseq.weight_names,
    fairseq.TABLE_ALIASES,
    fairseq.LENGTH_SETTING,
    length_margin=128,
    defaults={
        "activation_function": "gelu",
        fairseq.LENGTH_SETTING: 1024,
        "pad_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 2,
        "forced_eos_token_id": 2,
    },
    summarises=True,
    begin_import=fairseq.begin_import,
    finish_export=fairseq.finish_export,
)
MBART_FORM = replace(
    BART_FORM,
    model_type="mbart",
    read_config=read_mbart,
    write_config=functools.partial(fairseq.write_config, architecture="MBartForConditionalGeneration"),
    length_margin=fairseq.MULTILINGUAL_MARGIN,
    summarises=False,
)
BART = Family("bart", BartTokenizer, fine_tuning_rate=3e-5, hugging_face=BART_FORM)
MBART = Family("mbart", MbartTokenizer, fine_tuning_rate=3e-5, hugging_face=MBART_FORM)
