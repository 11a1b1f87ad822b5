"""Compiles each kind of program of each family for an H100 and an A100, and lowers it for a TPU. Nothing is run.

The models have one layer on each side. The cases in QUICK are marked `compile`, and the others `compile_full`.
"""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

from tests.support.hardware import TPU
from tests.support.lowering import lowered_scoring, validated_model
from tests.support.models import MODERN
from transformer.benchmark.compiled import COMPILER_OPTIONS, select_devices
from transformer.benchmark.lowering import loaded_model, lowered_programs
from transformer.benchmark.workload import Workload, plan_training
from transformer.decoding.options import DecodeOptions
from transformer.interop.families import FAMILIES
from transformer.model.config import ModelConfig
from transformer.parallel.devices import local_devices
from transformer.training.lora import Trainable
from transformer.training.programs import lowered_step

VOCAB_SIZE = 1003  # Like most published sizes, it suits neither cuBLAS nor an even split among devices.
DEVICES = 2
T5 = {"d_model": 64, "d_ff": 128, "num_heads": 2, "d_kv": 64, "num_layers": 1}
FAIRSEQ = {
    **{"d_model": 128, "encoder_ffn_dim": 256, "encoder_attention_heads": 2, "encoder_layers": 1, "decoder_layers": 1},
    **{"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2},
}
CONFIG_JSON = {
    "t5": T5,
    "mt5": T5 | {"tie_word_embeddings": False},  # Flan-T5 has this architecture too.
    "marian": FAIRSEQ | {"activation_function": "swish", "scale_embedding": True},
    **dict.fromkeys(("bart", "mbart", "m2m100"), FAIRSEQ),
}
LORA = Trainable(lora_rank=4, added_rows=(VOCAB_SIZE - 2, VOCAB_SIZE - 1))
TRAININGS = {
    "full": {},
    "lora": {"trainable": LORA},
    "fsdp": {"fsdp": True, "remat": True},
    "fsdp-lora": {"fsdp": True, "trainable": LORA},
}
SEARCHES = {
    "greedy": DecodeOptions(beam=1),
    "beam": DecodeOptions(beam=4, no_repeat_ngram=3, repetition_penalty=1.2),
    "sampled": DecodeOptions(beam=1, sample=True, top_k=50, top_p=0.9),
    "constrained": DecodeOptions(beam=5),
    "int8": DecodeOptions(beam=1),
}
PROGRAMS = [*TRAININGS, *SEARCHES, "scoring", "validation"]
TARGETS = ["h100", "a100-40", "tpu"]
# With the small cases of test_compiled.py, these have each program, each family and each target at least once.
QUICK = {
    ("bart", "fsdp-lora", "a100-40"),
    ("marian", "int8", "tpu"),
    ("m2m100", "scoring", "h100"),
    ("mbart", "sampled", "tpu"),
    ("mt5", "constrained", "tpu"),
    ("t5", "validation", "tpu"),
    ("transformer", "lora", "tpu"),
    ("modern", "fsdp", "h100"),
    ("modern", "beam", "tpu"),
}


def config_of(family, settings=None):
    if family == "modern":
        return replace(MODERN, vocab_size=VOCAB_SIZE, width=128, head_width=64, encoder_layers=1, decoder_layers=1)
    if not (stored := FAMILIES[family].hugging_face):
        return ModelConfig(VOCAB_SIZE, 128, 256, heads=2, head_width=64, encoder_layers=1, decoder_layers=1)
    return stored.read_config(stored.defaults | (settings or CONFIG_JSON[family]) | {"vocab_size": VOCAB_SIZE})


def cases():
    for case in itertools.product(["transformer", "modern", *CONFIG_JSON], PROGRAMS, TARGETS):
        yield pytest.param(*case, marks=pytest.mark.compile if case in QUICK else pytest.mark.compile_full)


def lower(family, program, devices, hardware):
    config, lengths = config_of(family), np.resize(np.arange(3, 60), 4096 * len(devices))
    if program in SEARCHES or program == "scoring":
        model = loaded_model(config, "int8" if program == "int8" else "auto", devices, hardware)
        if program == "scoring":
            return [lowered_scoring(model)]
        encoder, run_round, *_ = lowered_programs(model, SEARCHES[program], lengths, program == "constrained")
        return [encoder, run_round] if program in ("greedy", "int8") else [run_round]  # A search has no own encoder.
    # Muon is the default for training from scratch, and AdamW for fine-tuning.
    family = family.replace("modern", "transformer")
    optimizer = "muon" if family == "transformer" else "adamw"
    training = plan_training(Workload(family, config, 1000, optimizer, family=family), devices)
    settings = replace(training.settings, **TRAININGS.get(program, TRAININGS["fsdp-lora"]))
    if program == "validation":
        model = validated_model(settings, devices)
        return [*lowered_programs(model, SEARCHES["greedy"], lengths)[:2], lowered_scoring(model)]
    return [lowered_step(settings, devices, training.plan.rows, training.plan.row_shape, 1)]


def test_no_family_is_left_out():
    assert FAMILIES.keys() - CONFIG_JSON.keys() == {"transformer", "nllb"}
    assert config_of("nllb", FAIRSEQ) == config_of("m2m100")  # So their programs are the same.


@pytest.mark.parametrize(("family", "program", "target"), list(cases()))
def test_it_compiles(request, family, program, target):
    if target == "tpu":
        request.getfixturevalue("for_tpu")
        for text in (each.as_text() for each in lower(family, program, local_devices(DEVICES), TPU)):
            assert "dot_general" in text
            assert "dense<>" not in text  # An empty constant crashes the compiler of jax 0.11.2, on any hardware.
            assert not re.search(
                "custom_call @(?!Sharding|SPMD|xla.sdy|mhlo.topk)", text
            )  # None is a GPU's or a CPU's.
        return
    lowered = lower(family, program, select_devices(target, DEVICES), None)
    hlo = "\n".join(each.compile(COMPILER_OPTIONS).as_text() for each in lowered)
    assert "__cublas" in hlo
    if program in TRAININGS:
        assert len(re.findall(r'custom_call_target="__cudnn\$fmha\w*Backward"', hlo)) == 3
        summed = " ".join(re.findall(r"= (.*?) (?:all-reduce|reduce-scatter)(?:-start)?\(", hlo))
        assert "f32[" in summed
        assert "bf16[" not in summed
    else:
        assert ("all-gather" in hlo) == (program == "validation")
    if program == "int8":
        assert re.search(r"= \(?s32\[.*__cublas", hlo)
