"""Import and export without the other toolkits, on folders that our own export writes."""

import functools
import hashlib
import http.server
import json
import shutil
import sys
import threading
from dataclasses import replace

import huggingface_hub
import jax
import numpy as np
import pytest
import tokenizers

import transformer
from tests.support.marian import tokenizer_files
from tests.support.models import PAPER, random_params
from tests.support.runs import SOURCES, write_corpus
from transformer import TransformerError
from transformer.interop import exporting, to_huggingface
from transformer.interop.generation import read_usage
from transformer.interop.marian import MARIAN
from transformer.loading import read_model
from transformer.storage.folder import StoredModel
from transformer.text.marian import MarianTokenizer
from transformer.text.t5 import T5Tokenizer


@pytest.fixture(scope="module")
def stored():
    tokenizer = MarianTokenizer(tokenizer_files())
    last = tokenizer.size - 1
    config = replace(
        PAPER, encoder_layers=1, decoder_layers=1, vocab_size=tokenizer.size, positions="sinusoidal_halves"
    )
    config = replace(config, attention_bias=True, output_bias=True, pad_id=last, start_id=last, end_id=0)
    params = random_params(config)
    params["embedding"]["table"][last] = 0
    usage = read_usage(MARIAN, {}, {"num_beams": 1, "bad_words_ids": [[last]], "max_length": 12})
    return StoredModel("marian", config, tokenizer, usage, params)


@pytest.fixture
def folder(stored, tmp_path):
    (tmp_path / "marian").mkdir()
    to_huggingface.write(stored, tmp_path / "marian")
    return tmp_path / "marian"


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_an_export_reads_back_the_same(stored, folder):
    again = read_model(folder)
    assert (again.config, again.usage) == (stored.config, stored.usage)
    jax.tree.map(np.testing.assert_array_equal, again.params, stored.params)


def test_the_models_settings_are_followed_and_unknown_text_is_flagged(folder):
    model = transformer.load(folder, devices=2)
    known, unknown, blank = model.translate_detailed(
        [">>cmn<< " + SOURCES[0], "🦙 {amount}", ">>cmn<< "], min_length=11
    )
    assert known.output_tokens == 12
    assert "unknown_tokens" in unknown.flags
    assert "<unk>" not in known.text + unknown.text
    assert blank.text == ""


def test_each_sentence_of_a_split_line_gets_the_language_tag(stored, folder):
    request = transformer.load(folder, devices=2)._request({"split_sentences": True})
    (line,) = request.prepare([">>cmn<< " + " ".join(SOURCES[:3])])
    assert [sentence.ids for sentence in line.sentences] == stored.tokenizer.encode_source(
        [">>cmn<< " + s for s in SOURCES[:3]]
    )
    assert line.sentences[2].ids[0] == 2


def test_typed_control_pieces_are_text(stored):
    vocabulary = [(piece, -1.0) for piece in ["<pad>", "</s>", "<unk>", "▁", *"</s>pad", "<extra_id_0>"]]
    inner = tokenizers.Tokenizer(tokenizers.models.Unigram(vocabulary, unk_id=2))
    inner.pre_tokenizer, inner.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    inner.add_special_tokens(["<pad>", "</s>", "<unk>", "<extra_id_0>"])
    t5 = T5Tokenizer({"tokenizer.json": inner.to_str().encode()})
    (ids,) = t5.encode_source(["a </s> <pad>"])
    assert ids.index(1) == len(ids) - 1
    assert t5.decode([2, *ids, len(vocabulary) - 1]) == "a </s> <pad>"
    (ids,) = stored.tokenizer.encode_source(["</s> <pad>"])
    assert not {stored.config.end_id, stored.config.pad_id} & set(ids[:-1])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: edit_config(folder, model_type="gpt2"), "'gpt2', isn't supported"),
        (lambda folder: edit_config(folder, share_encoder_decoder_embeddings=False), "share_encoder_decoder"),
        (lambda folder: edit_config(folder, encoder_layers=2), "weights lack model.encoder.layers.1"),
        (lambda folder: edit_config(folder, d_model=32), "shape"),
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


def test_no_network_is_a_clear_error(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(TransformerError, match="network"):
        read_model("example/never-downloaded")


class Mirror(http.server.SimpleHTTPRequestHandler):
    """Serves one folder as any model, and answers for other files with a plain 404."""

    def translate_path(self, path):
        return super().translate_path(path.rpartition("/")[2])

    def end_headers(self):
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha1(self.path.encode()).hexdigest())
        super().end_headers()


def test_a_first_download_through_a_mirror_does_without_optional_files(folder, tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Mirror, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        mirrored = functools.partial(
            huggingface_hub.hf_hub_download, endpoint=f"http://127.0.0.1:{server.server_port}", cache_dir=tmp_path
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", mirrored)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert not (folder / "spiece.model").exists()
        assert read_model("example/mirrored").config == read_model(folder).config
        server.shutdown()


def test_fine_tuning_keeps_the_tokenizer_the_prefix_and_the_start_row(stored, folder, tmp_path):
    settings = {"out": tmp_path / "run", "train": write_corpus(tmp_path)["train"], "init_from": folder, "devices": 2}
    with pytest.raises(TransformerError, match="--width can't be 64"):
        transformer.train(settings | {"width": 64})
    transformer.train(settings | {"steps": 3, "prefix": ">>cmn<< "})
    shutil.rmtree(folder)
    tuned = read_model(tmp_path / "run")
    assert (tuned.tokenizer.files, tuned.usage.options["prefix"]) == (stored.tokenizer.files, ">>cmn<< ")
    moved = np.abs(tuned.params["embedding"]["table"] - stored.params["embedding"]["table"]).max(axis=1)
    assert moved[-1] == 0 < moved[:-1].min() <= moved.max() < 1e-3


def test_what_the_target_cannot_express_is_named(stored, run_folder, tmp_path):
    with pytest.raises(TransformerError, match="norm_position = 'pre'"):
        exporting.export(read_model(run_folder), "huggingface", tmp_path / "out")
    with pytest.raises(TransformerError, match="positions = 'relative'"):
        exporting.export(
            replace(stored, config=replace(stored.config, positions="relative")), "ctranslate2", tmp_path / "out"
        )
    assert not list(tmp_path.iterdir())


def test_an_export_that_scores_differently_fails(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(to_huggingface, "TOOLKIT", ("json",))
    monkeypatch.setattr(to_huggingface, "score", lambda *_: [-1.0] * len(exporting.CHECK_PAIRS))
    with pytest.raises(TransformerError, match="failed its check"):
        exporting.export(stored, "huggingface", tmp_path / "out")
    assert not list(tmp_path.iterdir())
