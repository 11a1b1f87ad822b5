"""Ensembles against the mean of their members' probabilities, and a model with the user's own architecture."""

from dataclasses import replace

import numpy as np
import pytest

import transformer
from tests.support.engines import LENGTHS, best_ids, decode, device_model, uncached_log_probs
from tests.support.hardware import AVX2, GPU
from tests.support.models import MODERN, SHALLOW, random_params, sentences
from tests.support.runs import ROOT, SOURCES, TARGETS, write_lines
from transformer import TransformerError
from transformer.data.store import TokenStore
from transformer.decoding.scoring import score_pairs
from transformer.engine.device_model import DeviceEnsemble
from transformer.engine.engine import Engine
from transformer.kernels.hardware import Hardware
from transformer.search.state import SpecialTokens

MEMBERS = replace(SHALLOW, output_bias=True), replace(MODERN, width=24, encoder_layers=1)
NATIVE = Hardware("cpu", native="avx2")


def mean_log_probs(source, output):
    return np.log(np.mean([np.exp(uncached_log_probs(config, source, output)[0]) for config in MEMBERS], axis=0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hardware", "options"),
    [(AVX2, {}), (GPU, {}), (NATIVE, {}), (NATIVE, {"beam": 3}), (NATIVE, {"sample": True})],
    ids=str,
)
def test_members_of_different_sizes_decode_and_score_by_their_mean_probability(hardware, options):
    model = DeviceEnsemble([device_model(config, hardware=hardware) for config in MEMBERS])
    sources, engine = sentences(SHALLOW, LENGTHS[:8]), Engine(model, SpecialTokens(SHALLOW.start_id, SHALLOW.end_id))
    found = [best for best, *_ in decode(engine, sources, details=True, **options)]
    for source, best in zip(sources, found, strict=True):
        log_probs = mean_log_probs(source, best.ids)
        assert best.log_prob == pytest.approx(log_probs[range(len(best.ids)), best.ids].sum(), abs=1e-3)
        np.testing.assert_allclose(best.token_log_probs, log_probs[range(len(best.ids)), best.ids], atol=1e-3)
        assert options or list(best.ids) == log_probs.argmax(axis=-1).tolist()
    if not options:
        scores = score_pairs(model, TokenStore.of(sources, [best.ids for best in found]))
        np.testing.assert_allclose(scores, [best.log_prob for best in found], atol=1e-3)


@pytest.mark.slow
def test_a_model_with_itself_is_that_model(cli, run_folder, model, tmp_path):
    source, flags = write_lines(tmp_path / "in.txt", SOURCES[:20]), ("--precision", "float32", "--devices", 2)
    arguments = "--model", run_folder, *flags, "--input", source, "--output", tmp_path / "out.txt", "--resume"
    assert cli("decode", *arguments, "--ensemble", run_folder)[0] == 0
    assert (tmp_path / "out.txt").read_text("utf-8").splitlines() == model.translate(SOURCES[:20])
    assert "changed: model" in cli("decode", *arguments)[2]
    twice = transformer.load([run_folder, run_folder], precision="float32", devices=2)
    assert twice.score(SOURCES[:3], TARGETS[:3]) == pytest.approx(model.score(SOURCES[:3], TARGETS[:3]), abs=1e-4)
    with pytest.raises(TransformerError, match="needs one model"):
        twice.save(tmp_path / "saved")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hardware", "options"), [(AVX2, {}), (GPU, {}), (NATIVE, {}), (NATIVE, {"sample": True})], ids=str
)
def test_a_repetition_penalty_is_as_strong_as_for_a_member(hardware, options):
    member, special = device_model(SHALLOW, hardware=hardware), SpecialTokens(SHALLOW.start_id, SHALLOW.end_id)

    def outputs(model):
        engine = Engine(model, special)
        return best_ids(decode(engine, sentences(SHALLOW, LENGTHS[:8]), repetition_penalty=2.5, **options))

    assert outputs(DeviceEnsemble([member, member])) == outputs(member)


def test_a_list_of_loaded_models_is_refused(model):
    with pytest.raises(TransformerError, match="folder or name, and not Translator"):
        transformer.load([model, model])


def test_members_must_share_a_vocabulary(run_folder):
    with pytest.raises(TransformerError, match="vocabularies differ"):
        transformer.load([run_folder, ROOT / "tests/storage/fixtures/version_1/run"], precision="float32", devices=2)


def test_a_users_own_architecture_is_saved_with_a_models_tokenizer(model, tmp_path):
    config = replace(MODERN, vocab_size=model.config.vocab_size)
    model.with_params(random_params(config), config).save(tmp_path / "own")
    loaded = transformer.load(tmp_path / "own", precision="float32", devices=2)
    assert (loaded.config, loaded.tokenizer.identity()) == (config, model.tokenizer.identity())
    np.testing.assert_array_equal(loaded.params["embedding"]["table"], random_params(config)["embedding"]["table"])
    with pytest.raises(TransformerError, match="vocab_size 40"):
        model.with_params(random_params(MODERN), MODERN)
