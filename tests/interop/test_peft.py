"""LoRA adapters go to and from the peft library with the same logits."""

import json

import numpy as np
import pytest

import transformer
from tests.support import fairseq
from tests.support.runs import SOURCES
from transformer import TransformerError

pytestmark = pytest.mark.peers


@pytest.fixture
def adapter(tmp_path):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSeq2SeqLM

    torch.manual_seed(0)
    base = AutoModelForSeq2SeqLM.from_pretrained(fairseq.write_folder("bart", tmp_path / "base"))
    settings = {"r": 4, "lora_alpha": 3, "rank_pattern": {"fc1": 2}, "use_rslora": True, "init_lora_weights": False}
    get_peft_model(base, LoraConfig(target_modules=["q_proj", "fc1"], **settings)).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def assert_same_logits(ours, adapter):
    import torch
    from peft import AutoPeftModelForSeq2SeqLM

    model = transformer.load(ours, precision="float32", devices=1)
    batch = model.batch(SOURCES[:1], SOURCES[1:2])
    found = model.module.apply({"params": model.params}, batch.source, batch.target)[batch.mask]
    source, target = (torch.tensor(rows.tokens[rows.segments > 0][None]).long() for rows in batch[:2])
    peer = AutoPeftModelForSeq2SeqLM.from_pretrained(adapter).eval()
    with torch.no_grad():
        np.testing.assert_allclose(found, peer(input_ids=source, decoder_input_ids=target).logits[0], atol=1e-3)
        with peer.disable_adapter():
            assert np.abs(found - peer(input_ids=source, decoder_input_ids=target).logits[0].numpy()).max() > 0.01


def test_an_adapter_is_loaded_exported_and_trained_further(adapter, cli, tmp_path):
    assert_same_logits(adapter, adapter)
    assert cli("export", "--model", adapter, "--to", "peft", "--output", tmp_path / "back")[0] == 0
    assert_same_logits(adapter, tmp_path / "back")

    settings = {"init_from": adapter, "lora_rank": 3, "steps": 2, "batch_tokens": 100, "learning_rate": 0.02}
    run = transformer.train(settings | {"out": tmp_path / "run", "devices": 1}, pairs=[SOURCES[:2]] * 8).folder
    assert cli("export", "--model", run, "--to", "peft", "--output", tmp_path / "both")[0] == 0
    assert_same_logits(run, tmp_path / "both")
    assert "neither" in cli("export", "--model", tmp_path / "base", "--to", "peft", "--output", tmp_path / "no")[2]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "use_dora = True isn't supported"),
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"base_model_name_or_path": "/no/such/folder"}, "is an adapter for /no/such/folder"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(adapter, change, cause):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(TransformerError, match=cause):
        transformer.load(adapter)
