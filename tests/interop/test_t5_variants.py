"""T5 models whose files ask for something other than the first T5's activation and tokenizer."""

import pytest
import tokenizers

from tests.support import t5, tokenizer_files
from tests.support.marian import edit_json
from transformer import TransformerError
from transformer.interop.families.t5 import read_config, write_config
from transformer.interop.importer import import_model
from transformer.tokenizers.families import import_tokenizer, make_tokenizer

CASES = [
    ({"feed_forward_proj": "gated-gelu"}, "gelu_tanh", True),
    ({"feed_forward_proj": "gated-gelu", "dense_act_fn": "gelu"}, "gelu", True),
    ({"feed_forward_proj": "relu", "dense_act_fn": "gelu_new"}, "gelu_tanh", False),
    ({"feed_forward_proj": "gelu", "dense_act_fn": "silu", "is_gated_act": True}, "swish", True),
]


@pytest.mark.parametrize(("settings", "activation", "gated"), CASES)
def test_dense_act_fn_is_followed_and_exported(settings, activation, gated):
    config = read_config(t5.CONFIG | settings)
    assert (config.activation, config.gated) == (activation, gated)
    assert read_config(write_config(config)) == config


@pytest.mark.peers
@pytest.mark.parametrize("settings", [case[0] for case in CASES])
def test_transformers_reads_the_same_activation(settings):
    from transformers import T5Config

    config = read_config(t5.CONFIG | settings)
    for given in (t5.CONFIG | settings, write_config(config)):
        theirs = T5Config.from_dict(dict(given))
        assert theirs.dense_act_fn == write_config(config)["dense_act_fn"] and theirs.is_gated_act == config.gated


def test_an_activation_that_we_lack_is_refused_by_name(tmp_path):
    edit_json(t5.write_folder(tmp_path) / "config.json", dense_act_fn="mish")
    with pytest.raises(TransformerError, match="dense_act_fn = 'mish'"):
        import_model(str(tmp_path))


def test_codet5s_post_processor_is_followed_but_not_by_a_run_that_was_stored_without_it():
    files = {"tokenizer.json": tokenizer_files.files("bart")["tokenizer.json"]}  # CodeT5's is RoBERTa's, like BART's.
    texts = ["def f():\n", "  return x"]
    expected = [tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]).encode(text).ids for text in texts]
    stored = make_tokenizer("t5", import_tokenizer("t5", files, "codet5").files, "run")
    assert stored.encode_source(texts) == stored.encode_target(texts) == expected
    assert stored.piece(expected[0][0]) == "<s>"
    assert make_tokenizer("t5", files, "run").encode_source(["x"])[0] == stored.encode_source(["x"])[0][1:]


def test_a_template_is_followed_or_refused():
    def imported(template):
        inner = tokenizers.Tokenizer.from_buffer(t5.tokenizer_file())
        inner.post_processor = tokenizers.processors.TemplateProcessing(template, None, [("<pad>", 0), ("</s>", 1)])
        return import_tokenizer("t5", {"tokenizer.json": inner.to_str().encode()}, "mine"), inner

    for template in ("$A </s>", "<pad> $A </s>"):
        ours, theirs = imported(template)
        assert ours.encode_source(["a b"]) == [theirs.encode("a b").ids]
    with pytest.raises(TransformerError, match="post-processor ends each text with </s> <pad>"):
        imported("$A </s> <pad>")
