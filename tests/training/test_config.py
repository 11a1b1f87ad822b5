import copy
import dataclasses
import pickle
import tomllib

import pytest

from tests.support.runs import ROOT
from transformer import TrainConfig, TransformerError


def test_flags_beat_the_file_which_beats_the_preset(tmp_path):
    (tmp_path / "run.toml").write_text('\ufeffpreset = "base"\ndropout = 0.2\nseed = 5\n', encoding="utf-8")
    config = TrainConfig(out="x", config=tmp_path / "run.toml", seed=7)
    assert (config.width, config.dropout, config.seed) == (512, 0.2, 7)
    assert TrainConfig(**vars(config)) == config


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        ("dropuot = 0.1", "Did you mean 'dropout'"),
        ("dropout = 1.0", "dropout can't be 1.0"),
        ("learning_rate = nan", "learning_rate can't be nan"),
        ("steps = 'many'", "steps can't be 'many'"),
        ("optimizer = 'sgd'", "one of adam, adamw, muon"),
        ("width = 7", "It takes an even number that is at least 2 and at most 16,384"),
        ("remat = 1", "It takes true or false"),
        ("[[corpus]]\nweight = 2", "a table with train"),
        ("[[corpus]]\ntrain = 'a'\nweight = 0", "weight can't be 0. It takes a number that is above 0"),
        ("heads = 3", "must divide"),
        ("corpus = [{train = []}]", "needs its files"),
        ("[[corpus]]\ntrain = 'a'\nwieght = 2", "wieght"),
        ("shard_optimizer = false\nfsdp = true", "Leave out --no-shard-optimizer"),
        ("coordinator = 'a:1'", "--hosts"),
        ("steps =", "not valid TOML"),
    ],
)
def test_a_misspelt_or_impossible_setting_is_refused(tmp_path, toml, cause):
    (tmp_path / "run.toml").write_text(toml)
    with pytest.raises(TransformerError, match=cause):
        TrainConfig(out="x", config=tmp_path / "run.toml")


@pytest.mark.parametrize("recipe", sorted((ROOT / "benchmarks/recipes").glob("*.toml")), ids=lambda path: path.stem)
def test_every_setting_of_a_recipe_is_followed(recipe):
    config, written = TrainConfig(out="x", config=recipe, train="a.tsv"), tomllib.loads(recipe.read_text("utf-8"))
    assert {name: getattr(config, name) for name in written} == written
    assert config.heads == written.get("heads", {"tiny": 4, "small": 4, "base": 8, "big": 16}[written["preset"]])


def test_a_copy_keeps_what_was_set_and_resolves_the_rest_again():
    tiny = TrainConfig(out="x", train="a.tsv", dropout=0.2)
    base = dataclasses.replace(tiny, preset="base")
    assert (base.width, base.label_smoothing, base.optimizer, base.dropout) == (512, 0.1, "adam", 0.2)
    assert base == TrainConfig(out="x", train="a.tsv", dropout=0.2, preset="base")
    # A value is followed even if it equals the one that the old preset gave.
    assert dataclasses.replace(tiny, preset="base", width=tiny.width).width == 128
    assert dataclasses.replace(tiny, init_from="a/model").width is None
    assert TrainConfig(**dataclasses.asdict(base)) == copy.deepcopy(base) == pickle.loads(pickle.dumps(base)) == base
    with pytest.raises(dataclasses.FrozenInstanceError):
        tiny.dropout = 0.3
