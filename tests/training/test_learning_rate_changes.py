import json
import shutil

import jax
import numpy as np
import pytest

import transformer
from tests.support.runs import SMALL, add_fake_checkpoint, metrics, open_test_run, write_corpus
from transformer import TransformerError
from transformer.loading import read_model


def rate_changes(folder):
    return json.loads((folder / "config.json").read_text())["training"]["rate_changes"]


@pytest.mark.slow
def test_a_new_rate_scales_the_next_update_and_is_recorded_and_kept(tmp_path, capfd):
    settings = SMALL | {"train": write_corpus(tmp_path)["train"], "schedule": "constant", "log_every": 1}
    same, halved = tmp_path / "same", tmp_path / "halved"
    transformer.train(settings | {"out": same, "steps": 2})
    shutil.copytree(same, halved)
    transformer.train(settings | {"out": same, "steps": 3})
    transformer.train(settings | {"out": halved, "steps": 3, "learning_rate": 0.005})
    assert "Changing --learning-rate from 0.01 to 0.005, after step 2." in capfd.readouterr().err

    start, whole, half = (read_model(*each).params for each in ((same, 2), (same, 3), (halved, 3)))
    jax.tree.map(lambda a, b, c: np.testing.assert_allclose(c - a, (b - a) / 2, atol=2e-7), start, whole, half)
    assert [line["learning_rate"] for line in metrics(halved)] == [0.01, 0.01, 0.005]
    assert open_test_run({"out": halved, "steps": 4}).plan.learning_rate == 0.005
    assert rate_changes(halved) == [{"step": 2, "setting": "learning_rate", "before": 0.01, "after": 0.005}]
    assert rate_changes(same) == []


@pytest.mark.parametrize(
    ("first", "change", "refusal"),
    [
        ({"optimizer": "muon"}, {"muon_rate": 0.001}, None),
        ({}, {"muon_rate": 0.001}, "doesn't use Muon"),
        ({"steps": 1}, {"learning_rate": 0.001}, "has finished, so another --learning-rate would not be used"),
    ],
)
def test_a_new_rate_is_taken_only_if_it_will_be_used(tmp_path, first, change, refusal):
    out = tmp_path / "run"
    open_test_run(SMALL | {"train": write_corpus(tmp_path)["train"], "out": out} | first)
    add_fake_checkpoint(out)
    if refusal:
        with pytest.raises(TransformerError, match=refusal):
            open_test_run({"out": out} | change)
        assert rate_changes(out) == []
    else:
        open_test_run({"out": out} | change)
        assert open_test_run({"out": out}).spec.muon_rate == 0.001
        assert rate_changes(out) == [{"step": 1, "setting": "muon_rate", "before": 0.02, "after": 0.001}]
