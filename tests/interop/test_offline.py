"""Import and export without the other toolkits, on folders that our own export writes."""

import shutil
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import transformer
from tests.support import paper, t5
from tests.support.marian import edit_json
from tests.support.models import batch_of, logits_of, sentences
from tests.support.runs import SOURCES, write_corpus
from transformer import TransformerError
from transformer.interop import export, huggingface_export
from transformer.loading import read_model
from transformer.tokenizers.families import T5Tokenizer


def edit_config(folder, **changes):
    edit_json(folder / "config.json", **changes)


def test_an_export_reads_back_the_same(stored, folder):
    again = read_model(folder)
    assert (again.config, again.generation_config) == (stored.config, stored.generation_config)
    jax.tree.map(np.testing.assert_array_equal, again.params, stored.params)


def test_each_exported_tensor_has_the_role_that_its_name_gives_it(stored, folder):
    """A round trip alone would miss two names that were swapped both ways."""
    tensors = load_file(folder / "model.safetensors")

    def pair(path, names=("kernel", "bias")):
        return dict(zip(names, (tensors[f"{path}.weight"], tensors[f"{path}.bias"]), strict=True))

    def layer(stack):
        path = f"model.{stack}.layers.0"
        found = {"feed_forward": {"widen": pair(f"{path}.fc1"), "narrow": pair(f"{path}.fc2")}}
        norms = {"feed_forward": "final"}
        for ours, theirs in [("self_attention", "self_attn"), ("cross_attention", "encoder_attn")][
            : 1 + (stack == "decoder")
        ]:
            projections = zip(("query", "key", "value", "output"), ("q", "k", "v", "out"), strict=True)
            found[ours] = {role: pair(f"{path}.{theirs}.{name}_proj") for role, name in projections}
            norms[ours] = theirs
        return found | {
            f"{ours}_residual": {"norm": pair(f"{path}.{theirs}_layer_norm", ("scale", "shift"))}
            for ours, theirs in norms.items()
        }

    by_their_names = {stack: {"layer_0": layer(stack)} for stack in ("encoder", "decoder")}
    by_their_names["embedding"] = {"table": tensors["model.shared.weight"], "bias": tensors["final_logits_bias"][0]}
    config = replace(stored.config, positions="sinusoidal")  # The numpy reference uses these positions.
    source, target = sentences(config, [9, 7])
    expected = paper.logits(by_their_names, source, [config.start_id, *target[:-1]], config.heads, pre_norm=False)
    found = logits_of(config, batch_of(config, [[source]], [[target]]), read_model(folder).params)
    np.testing.assert_allclose(found[0, :7], expected, atol=1e-4)


def test_the_models_settings_are_followed_and_unknown_text_is_flagged(folder):
    model = transformer.load(folder, devices=2)
    known, unknown, blank = model.translate_detailed(
        [">>cmn<< " + SOURCES[0], "🦙 {amount}", ">>cmn<< "], min_length=23, max_length=23, protect=False
    )
    assert known.output_tokens == 22  # The last token is a forced end-of-sentence, which isn't counted.
    assert "truncated" in known.flags
    assert "unknown_tokens" in unknown.flags
    assert "<unk>" not in known.text + unknown.text
    assert blank.text == ""


def test_each_sentence_of_a_split_line_gets_the_language_tag(stored, folder):
    request = transformer.load(folder, devices=2).pipeline({"split_sentences": True})
    (line,) = request.prepare([">>cmn<< " + " ".join(SOURCES[:3])])
    assert [sentence.ids for sentence in line.sentences] == stored.tokenizer.encode_source(
        [">>cmn<< " + s for s in SOURCES[:3]]
    )
    assert line.sentences[2].ids[0] == 2


def test_special_tokens_typed_in_the_input_are_plain_text(stored):
    tokenizer = T5Tokenizer({"tokenizer.json": t5.tokenizer_file()})
    (ids,) = tokenizer.encode_source(["a </s> <pad>"])
    assert ids.index(1) == len(ids) - 1
    assert tokenizer.decode([2, *ids, len(t5.PIECES) - 1]) == "a </s> <pad>"
    (ids,) = stored.tokenizer.encode_source(["</s> <pad>"])
    assert not {stored.config.end_id, stored.config.pad_id} & set(ids[:-1])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: edit_config(folder, model_type="gpt2"), "'gpt2', isn't supported"),
        (lambda folder: edit_config(folder, share_encoder_decoder_embeddings=False), "share_encoder_decoder"),
        (lambda folder: edit_config(folder, encoder_layers=2), "weights lack model.encoder.layers.1"),
        (lambda folder: edit_config(folder, d_model=32), "shape"),
        (lambda folder: edit_json(folder / "tokenizer_config.json", separate_vocabs=True), "separate_vocabs"),
        (lambda folder: edit_json(folder / "target_vocab.json", other=0), "target_vocab.json"),
        (lambda folder: edit_json(folder / "added_tokens.json", word="x"), "tokenizer can't be read"),
        (lambda folder: edit_json(folder / "generation_config.json", max_length=0), "marian: max_length"),
        (lambda folder: edit_json(folder / "generation_config.json", bad_words_ids=[3]), "marian: bad_words_ids"),
        (lambda folder: (folder / "target.spm").unlink(), "has no target.spm"),
        (lambda folder: (folder / "source.spm").write_text("x"), "tokenizer can't be read"),
        (lambda folder: (folder / "model.safetensors").write_text("x"), "damaged"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "pip install .torch"),
    ],
)
def test_a_faulty_folder_is_refused(folder, monkeypatch, damage, cause):
    monkeypatch.setitem(sys.modules, "torch", None)
    damage(folder)
    with pytest.raises(TransformerError, match=cause):
        read_model(folder)


@pytest.mark.slow
def test_fine_tuning_keeps_the_tokenizer_the_prefix_and_the_start_row(stored, folder, tmp_path):
    settings = {"out": tmp_path / "run", "train": write_corpus(tmp_path)["train"], "init_from": folder, "devices": 2}
    with pytest.raises(TransformerError, match="--width can't be 64"):
        transformer.train(settings | {"width": 64})
    transformer.train(settings | {"steps": 3, "prefix": ">>cmn<< "})
    shutil.rmtree(folder)
    tuned = read_model(tmp_path / "run")
    assert (tuned.tokenizer.files, tuned.generation_config.options["prefix"]) == (stored.tokenizer.files, ">>cmn<< ")
    moved = np.abs(tuned.params["embedding"]["table"] - stored.params["embedding"]["table"]).max(axis=1)
    assert moved[-1] == 0 < moved[:-1].min() <= moved.max() < 1e-3


def test_what_the_target_cannot_express_is_named(stored, run_folder, tmp_path):
    with_qk_norm = replace(stored, config=replace(stored.config, qk_norm=True))
    with pytest.raises(TransformerError, match="qk_norm = True"):
        export.export_model(with_qk_norm, "huggingface", tmp_path / "out")
    with pytest.raises(TransformerError, match="Only a model that came from Hugging Face"):
        export.export_model(read_model(run_folder), "huggingface", tmp_path / "out")
    with pytest.raises(TransformerError, match="--quantization int8 can't go with --to huggingface"):
        export.export_model(stored, "huggingface", tmp_path / "out", "int8")
    assert not list(tmp_path.iterdir())


def test_an_export_that_scores_differently_fails(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_export, "PACKAGES", ("json",))
    monkeypatch.setattr(huggingface_export, "score", lambda *_: [-1.0] * len(export.CHECK_PAIRS))
    with pytest.raises(TransformerError, match="failed its check"):
        export.export_model(stored, "huggingface", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_export_that_writes_other_text_fails(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_export, "PACKAGES", ("json",))
    monkeypatch.setattr(export, "_check_scores", lambda *_: 0.0)
    monkeypatch.setattr(huggingface_export, "decode", lambda *_: [[stored.config.pad_id]] * len(export.CHECK_PAIRS))
    with pytest.raises(TransformerError, match="other text, with '<pad>'"):
        export.export_model(stored, "huggingface", tmp_path / "out")
    assert not list(tmp_path.iterdir())
