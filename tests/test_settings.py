import pytest

from transformer import TransformerError
from transformer.decoding.options import DecodeOptions
from transformer.settings import check_settings
from transformer.training.config import TrainSettings


@pytest.mark.parametrize("settings", [{"dropout": "0.2"}, {"steps": "100"}, {"remat": "true"}])
def test_a_quoted_number_or_boolean_is_named_as_such(settings):
    with pytest.raises(TransformerError, match="Write it without quotes"):
        check_settings(TrainSettings, settings)


@pytest.mark.parametrize(
    ("declared", "name", "meant"),
    [
        (DecodeOptions, "num_beams", "beam"),
        (DecodeOptions, "num_beam", "beam"),
        (DecodeOptions, "max_new_tokens", "max_length"),
        (DecodeOptions, "do_sample", "sample"),
        (DecodeOptions, "early_stopping", "stopping"),
        (DecodeOptions, "tgt_lang", "target_language"),
        (DecodeOptions, "temp", "temperature"),
        (TrainSettings, "early_stopping", "patience"),
        (TrainSettings, "num_train_epochs", "epochs"),
    ],
)
def test_another_toolkits_name_points_to_ours(declared, name, meant):
    with pytest.raises(TransformerError, match=f"Did you mean '{meant}'"):
        check_settings(declared, {name: 1})


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("train --lr 0.1", "Did you mean --learning-rate?"),
        ("train --gradient_checkpointing", "Did you mean --remat?"),
        ("train --quantum", "train has no such option. See --help."),
        ("train --steps 1e3", "below 2,147,483,648."),
        ("decode --model x --num-beams=2", "Did you mean --beam?"),
        ("decode --model x --no-split", "Did you mean --no-split-sentences?"),
        ("decode --model x --length-penalty 1.2", "Its exponent is --alpha."),
    ],
)
def test_a_flag_gets_the_right_advice_or_none(cli, command, advice):
    status, _, stderr = cli(*command.split())
    assert status == 2 and stderr.endswith(advice + "\n")
