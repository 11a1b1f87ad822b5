"""BART and T5 with BERT's vocabulary, ByT5 and CodeT5, as small random models beside transformers."""

import json

import numpy as np
import pytest

import transformer
from transformer import TransformerError
from transformer.tokenizers.families import import_tokenizer

TEXTS = ["今天天气很好，我们去Paris玩。", "它是3.5米 (GPU models), ok!"]
PIECES = ["[PAD]", "\u2028", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"今天气很好，我们去玩。它是米3.5(),!"]
PIECES += ["par", "##is", "gpu", "model", "##s", "ok"]
VOCABULARY = "".join(piece + "\n" for piece in PIECES)
T5 = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_heads": 3, "num_layers": 2, "num_decoder_layers": 1}
BERT_IDS = {"vocab_size": len(PIECES), "pad_token_id": 0, "eos_token_id": 4}


def test_wordpiece_writes_no_stray_spaces():
    tokenizer = import_tokenizer("wordpiece", {"vocab.txt": VOCABULARY.encode()}, "model")
    found = tokenizer.decode_outputs(tokenizer.encode_target([*TEXTS, "我龘 ok [SEP]"]))
    assert found == ["今天天气很好，我们去paris玩。", "它是3.5米(gpu models), ok!", "我\ufffdok\ufffd\ufffd\ufffd"]


def write_model(name, folder):
    import torch
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    folder.mkdir()
    if name == "byt5":
        settings = {"vocab_size": 384, "feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0}
        config, tokenizer_class = transformers.T5Config(**T5, **settings), "ByT5Tokenizer"
    elif name == "codet5":
        trained = ByteLevelBPETokenizer()
        trained.train_from_iterator(TEXTS * 2, 300, special_tokens=["<pad>", "<s>", "</s>", "<unk>", "<mask>"])
        trained.save_model(str(folder))
        settings = {"vocab_size": trained.get_vocab_size(), "eos_token_id": 2, "decoder_start_token_id": 0}
        config, tokenizer_class = transformers.T5Config(**T5, **settings), "RobertaTokenizer"
    else:
        (folder / "vocab.txt").write_text(VOCABULARY, "utf-8")
        sizes = {"layers": 1, "ffn_dim": 48, "attention_heads": 4}
        sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
        ids = {"bos_token_id": 3, "decoder_start_token_id": 4, "forced_eos_token_id": 4}
        bart = transformers.BartConfig(d_model=32, max_position_embeddings=64, **sizes, **BERT_IDS, **ids)
        config = bart if name == "bart" else transformers.T5Config(**T5, **BERT_IDS, decoder_start_token_id=3)
        tokenizer_class = "BertTokenizer"
    torch.manual_seed(0)
    (model := transformers.AutoModelForSeq2SeqLM.from_config(config).eval()).save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    return model, getattr(transformers, tokenizer_class).from_pretrained(folder)


@pytest.mark.peers
@pytest.mark.parametrize("name", ["bart", "t5", "byt5", "codet5"])
def test_tokens_and_logits_equal_those_of_transformers(name, tmp_path, cli):
    peer, tokenizer = write_model(name, tmp_path / "model")
    transformer.load(tmp_path / "model", precision="float32", devices=1).save(tmp_path / "saved")
    model = transformer.load(tmp_path / "saved", precision="float32", devices=1)
    assert model.tokenizer.encode_source(TEXTS) == tokenizer(TEXTS).input_ids
    batch, inputs = model.batch(TEXTS[:1], TEXTS[1:]), tokenizer(TEXTS[:1], text_target=TEXTS[1:], return_tensors="pt")
    expected = peer(input_ids=inputs.input_ids, labels=inputs.labels).logits[0].detach()
    found = model.module.apply({"params": model.params}, batch.source, batch.target)[batch.mask]
    np.testing.assert_allclose(found, expected, atol=1e-3)
    assert model.translate(["我们去 {name} 玩。"], task="translate", max_length=20)[0].count("{name}") == 1
    assert cli("export", "--model", tmp_path / "saved", "--to", "huggingface", "--output", tmp_path / "out")[0] == 0
    assert transformer.load(tmp_path / "out", devices=1).tokenizer.encode_source(TEXTS) == tokenizer(TEXTS).input_ids


@pytest.mark.peers
def test_an_unknown_tokenizer_is_refused_by_name(tmp_path):
    write_model("t5", folder := tmp_path / "model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "T5PegasusTokenizer"}')
    with pytest.raises(TransformerError, match="'T5PegasusTokenizer', isn't supported"):
        transformer.load(folder)
