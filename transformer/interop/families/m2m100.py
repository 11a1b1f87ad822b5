"""M2M100, and NLLB-200, which differs from it only in its tokenizer."""

import functools
from dataclasses import replace

from transformer.interop.families import fairseq
from transformer.interop.families.family import Family, HuggingFaceForm, Settings
from transformer.model.config import ModelConfig
from transformer.text.m2m100 import M2m100Tokenizer
from transformer.text.nllb import NllbTokenizer


def read_config(settings: Settings) -> ModelConfig:
    offset = settings["pad_token_id"] + 1  # fairseq counts positions from just after padding's id.
    return fairseq.read_config(settings, norm_position="pre", positions="sinusoidal_fairseq", position_offset=offset)


M2M100_FORM = HuggingFaceForm(
    "m2m_100",
    read_config,
    functools.partial(fairseq.write_config, architecture="M2M100ForConditionalGeneration"),
    fairseq.weight_names,
    fairseq.TABLE_ALIASES,
    fairseq.LENGTH_SETTING,
    fairseq.MULTILINGUAL_MARGIN,
    defaults={
        "activation_function": "relu",
        "scale_embedding": True,
        fairseq.LENGTH_SETTING: 1024,
        "pad_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 2,
    },
    tokenizer_class="M2M100Tokenizer",
    begin_import=fairseq.begin_import,
)
NLLB_FORM = replace(M2M100_FORM, tokenizer_class="NllbTokenizer")
M2M100 = Family("m2m100", M2m100Tokenizer, fine_tuning_rate=5e-5, hugging_face=M2M100_FORM)
NLLB = Family("nllb", NllbTokenizer, fine_tuning_rate=5e-5, hugging_face=NLLB_FORM)
