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


def fit(generation_config, source, target, task="summarize", config=PAPER, limit=512):
    store = TokenStore.of([[3] * source], [[3] * target])
    generation_config = replace(generation_config, options=generation_config.options | {"task": task})
    model = StoredModel("bart", config, None, generation_config, {})
    return fit_generation_config(RunSpec.resolve({"out": "unused", "init_from": "model"}), store, model, limit)[0]


@pytest.mark.parametrize("task", ["translate", "summarize", "generate"])
def test_only_a_summariser_keeps_the_settings_for_summaries(task):
    fitted = fit(SUMMARISER, 60, 20, task)
    assert fitted.summarises == ("no_repeat_ngram" in fitted.options) == (task == "summarize")
    assert fit(GenerationConfig(), 60, 20, task).summarises == (task == "summarize")


def test_decoding_cuts_a_document_only_where_training_did():
    assert [fit(SUMMARISER, source, 20, limit=100).max_source_length for source in (99, 100)] == [512, 100]


def test_a_summariser_may_write_what_it_was_trained_on():
    assert fit(SUMMARISER, 400, 20).options == {"min_length": 19, "no_repeat_ngram": 3, "task": "summarize"}
    assert fit(SUMMARISER, 400, 180).max_output_length == 180


def test_the_limit_on_sources_stays_within_the_positions():
    fitted = fit(GenerationConfig(max_source_length=100), 99, 99, "translate", replace(PAPER, max_positions=100))
    assert fitted.max_source_length == 100


def test_a_new_model_has_a_learnt_position_for_each_token_that_it_may_train_on(tmp_path):
    settings = {"out": tmp_path, "positions": "learnt", "max_length": 20, "prepare_only": True}
    transformer.train(SMALL | settings, pairs=list(zip(SOURCES, TARGETS, strict=True)))
    model = read_folder(tmp_path)
    assert (model.config.max_positions, model.generation_config.max_source_length) == (20, 20)
