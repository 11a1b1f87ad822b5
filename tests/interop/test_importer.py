"""Files that disagree with their config, and configs that describe no model."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import fairseq
from tests.support.marian import edit_json
from transformer import TransformerError
from transformer.loading import read_model


def add_output_layer(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.shared.weight"][::-1].copy()
    save_file(tensors, folder / "model.safetensors")
    return tensors


@pytest.mark.parametrize("family", ["marian", "mbart", "nllb"])
def test_a_stray_output_layer_is_ignored_unless_the_config_unties_it(family, folder, tmp_path, capfd):
    if family != "marian":
        (tmp_path / family).mkdir()
        folder = fairseq.write_folder(family, tmp_path / family)
    tensors = add_output_layer(folder)
    model = read_model(folder)
    assert (model.config.tie_output, "kernel" in model.params["embedding"]) == (True, False)
    np.testing.assert_array_equal(model.params["embedding"]["table"], tensors["model.shared.weight"])
    assert "lm_head.weight differs from the embedding table" in capfd.readouterr().err
    edit_json(folder / "config.json", tie_word_embeddings=False)
    np.testing.assert_array_equal(read_model(folder).params["embedding"]["kernel"], tensors["lm_head.weight"])
    assert "lm_head" not in capfd.readouterr().err


@pytest.mark.parametrize("family", ["madlad", "mt5"])
def test_an_untied_t5_that_transformers_5_saved_as_tied_keeps_its_output_layer(family, tmp_path, capfd):
    edit_json(
        fairseq.write_folder(family, tmp_path) / "config.json", tie_word_embeddings=True, scale_decoder_outputs=False
    )
    kernel = read_model(tmp_path).params["embedding"]["kernel"]
    np.testing.assert_array_equal(kernel, load_file(tmp_path / "model.safetensors")["lm_head.weight"])
    assert "lm_head" not in capfd.readouterr().err


def test_an_impossible_config_names_the_model(folder):
    edit_json(folder / "config.json", decoder_start_token_id=10**6)
    with pytest.raises(TransformerError, match=r"its config\.json describes an impossible model: start_id"):
        read_model(folder)
