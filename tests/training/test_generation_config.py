"""The generation config that a run derives from its data."""

from dataclasses import replace

import pytest

import transformer
from tests.support.models import PAPER
from tests.support.runs import SMALL, SOURCES, TARGETS
from transformer.data.store import TokenStore
from transformer.storage.folder import GenerationConfig, StoredModel, read_folder
from transformer.training.plan import fit_generation_config
from transformer.training.spec import RunSpec

SUMMARISER = GenerationConfig(summarises=True, max_output_length=141, options={"min_length": 55, "no_repeat_ngram": 3})


def fit(generation_config, source, target, config=PAPER):
    store = TokenStore.of([[3] * source], [[3] * target])
    model = StoredModel("bart", config, None, generation_config, {})
    return fit_generation_config(RunSpec.resolve({"out": "unused", "init_from": "model"}), store, model)[0]


@pytest.mark.parametrize(
    ("initial", "source", "target", "summarises"),
    [
        (SUMMARISER, 60, 20, True),
        (SUMMARISER, 60, 50, False),
        (GenerationConfig(), 60, 20, False),
        (GenerationConfig(), 300, 40, True),
    ],
)
def test_the_data_says_whether_a_model_summarises(initial, source, target, summarises):
    assert fit(initial, source, target).summarises == summarises


@pytest.mark.parametrize(
    ("initial", "prompt", "source", "summarises"),
    [
        (GenerationConfig(), {"prefix": "translate Russian to English: "}, 120, False),
        (SUMMARISER, {"prefix": "Translate: "}, 120, False),
        (SUMMARISER, {"source_language": "ru", "target_language": "en"}, 70, False),
        (SUMMARISER, {"source_language": "ru", "target_language": "en"}, 700, True),
        (SUMMARISER, {"source_language": "en", "target_language": "en-GB"}, 70, True),
    ],
)
def test_a_translation_from_a_badly_covered_script_is_not_a_summary(initial, prompt, source, summarises):
    generation_config = fit(replace(initial, options=initial.options | prompt), source, 25)
    assert (generation_config.summarises, "no_repeat_ngram" in generation_config.options) == (summarises, summarises)


def test_a_summariser_may_write_what_it_was_trained_on():
    assert fit(SUMMARISER, 400, 20).options == {"min_length": 19, "no_repeat_ngram": 3}
    assert fit(SUMMARISER, 400, 180).max_output_length == 180


def test_the_limit_on_sources_stays_within_the_positions():
    fitted = fit(GenerationConfig(max_source_length=100), 99, 99, replace(PAPER, max_positions=100))
    assert fitted.max_source_length == 100


def test_a_new_model_has_a_learnt_position_for_each_token_that_it_may_train_on(tmp_path):
    settings = {"out": tmp_path, "positions": "learnt", "max_length": 20, "prepare_only": True}
    transformer.train(SMALL | settings, pairs=list(zip(SOURCES, TARGETS, strict=True)))
    model = read_folder(tmp_path)
    assert (model.config.max_positions, model.generation_config.max_source_length) == (20, 20)
