"""A model's generation settings are followed, named in a warning, or refused."""

from dataclasses import replace

import pytest

import transformer
from tests.support.marian import edit_json, published_settings
from transformer import TransformerError
from transformer.interop.families.fairseq import BART_FORMAT
from transformer.interop.families.t5 import T5_FORMAT
from transformer.interop.generation import TRANSFORMERS_SEARCH_DEFAULTS, generation_settings, read_generation_config
from transformer.loading import read_model
from transformer.storage.folder import GenerationConfig


def read_config(**generation):
    return read_generation_config(T5_FORMAT, {"eos_token_id": 0}, generation)


def test_the_published_settings_are_all_followed(capfd):
    generation_config = read_config(**published_settings(7))
    assert (
        generation_config.banned_ids,
        generation_config.renormalises,
        generation_config.forces_end,
        generation_config.max_output_length,
    ) == ((7,), True, True, 23)
    assert not capfd.readouterr().err


def test_defaults_in_an_old_config_change_nothing(capfd):
    """A half-done decode is resumed only with an equal generation config."""
    defaults = {"max_length": 20, "early_stopping": False, "top_k": 50, "typical_p": 1.0, "num_beam_groups": 1}
    assert read_generation_config(T5_FORMAT, defaults, {}) == GenerationConfig(
        512, 128, 512, TRANSFORMERS_SEARCH_DEFAULTS | {"min_length": 1}
    )
    assert not capfd.readouterr().err


def test_settings_mean_what_they_do_in_transformers():
    assert read_config(do_sample=True).options["top_k"] == 50
    assert read_config(do_sample=True, top_k=0).options["top_k"] == 0
    assert read_config(max_length=20).max_output_length == 19
    assert read_config(early_stopping="never").options["stopping"] == "bound"
    assert read_config(early_stopping=False).options["stopping"] == "heuristic"
    assert read_config(forced_bos_token_id=0).forced_first == (0,)
    assert read_generation_config(T5_FORMAT, {"force_bos_token_to_be_generated": True}, {}).forced_first == (0,)
    assert read_config(bad_words_ids=[[0], [5]]).banned_ids == (5,)
    config = {"eos_token_id": 0, "forced_eos_token_id": 0}
    assert read_generation_config(T5_FORMAT, config, {}).forces_end
    assert not read_generation_config(T5_FORMAT, config, {"num_beams": 4}).forces_end


def test_a_summarizer_is_known_by_its_family_or_its_tasks():
    def summarises(hf_format, *tasks):
        return read_generation_config(hf_format, {"task_specific_params": {task: {} for task in tasks}}, {}).summarises

    assert summarises(BART_FORMAT)
    assert summarises(T5_FORMAT, "summarization")
    assert not summarises(T5_FORMAT, "summarization", "translation_en_to_de")
    assert not summarises(BART_FORMAT, "translation")


def test_an_export_that_samples_from_all_tokens_says_so():
    assert generation_settings(replace(GenerationConfig(), options={"sample": True}), 0)["top_k"] == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"forced_eos_token_id": 5},
        {"eos_token_id": [0, 5]},
        {"encoder_repetition_penalty": 1.2},
        {"bad_words_ids": [[4, 5]]},
        {"typical_p": 0.9, "do_sample": True},
        {"num_beams": 4, "do_sample": True},
    ],
)
def test_a_setting_that_is_not_followed_is_named(settings, capfd):
    read_config(**settings)
    assert f"aren't followed: {next(iter(settings))}" in capfd.readouterr().err


def test_a_bad_setting_is_refused_until_the_caller_overrides_it(folder):
    edit_json(folder / "generation_config.json", num_beams=100)
    model = transformer.load(folder, precision="float32", devices=1)
    with pytest.raises(TransformerError, match=f"{folder}.*num_beams.*100.*--beam"):
        model.translate(["Hello."])
    assert model.resolve_options({"beam": 2}).beam == 2


def test_our_own_special_tokens_are_banned_except_end_of_sentence(run_folder):
    model = read_model(run_folder)
    assert [model.tokenizer.piece(token) for token in model.banned_ids] == ["<pad>", "<s>"]
