"""Compares with transformers the families whose weights are too large or unavailable, using small random models."""

import functools

import jax
import numpy as np
import pytest

import transformer
from tests.support import fairseq
from tests.support.models import batch_of, logits_of
from tests.support.runs import SOURCES
from tests.support.tokenizer_files import SENTENCES
from transformer.interop import huggingface_export
from transformer.loading import read_model

pytestmark = pytest.mark.peers

LANGUAGES = {"nllb": ("eng_Latn", "deu_Latn"), "m2m100": ("en", "de"), "mbart": ("en_XX", "de_DE")}
LINES, MAX_LENGTH = [*SENTENCES[:3], *SOURCES[:9]], 24


class Peer:
    """A model in transformers, and the folder that transformers saved of it."""

    def __init__(self, family, folder):
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

        self.published, self.folder = fairseq.write_folder(family, folder / "published"), folder / "saved"
        self.model = AutoModelForSeq2SeqLM.from_pretrained(self.published).eval()
        languages = LANGUAGES.get(family, ())
        self.languages = dict(zip(("source_language", "target_language"), languages, strict=False))
        tokenizer_languages = dict(zip(("src_lang", "tgt_lang"), languages, strict=False))
        self.tokenizer = AutoTokenizer.from_pretrained(self.published, **tokenizer_languages)
        self.inputs = self.tokenizer([" ".join(SENTENCES[:3])], text_target=SENTENCES[3:4], return_tensors="pt")
        self.first = {"forced_bos_token_id": self.inputs["labels"][0, 0].item()} if languages else {}
        self.published_logits = self.logits(self.model)
        # Otherwise half of a small vocabulary would be languages, which no real model writes and which we suppress.
        unused_ids = {1, *self.tokenizer.all_special_ids} - {0, 2, *self.inputs["labels"][0].tolist()}
        self.model.lm_head.weight.data[list(unused_ids)] = 0
        self.make_eos_likely()
        self.model.generation_config.min_length = 3  # transformers would write empty outputs, and we never do.
        self.model.save_pretrained(self.folder)
        self.tokenizer.save_pretrained(self.folder)

    def make_eos_likely(self):
        """Random weights never end an output. This makes the end the likeliest token at about one step in eight."""
        import torch

        rows, end, states = self.model.lm_head.weight.data, self.model.config.eos_token_id, []
        with self.model.lm_head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][:, -1])):
            self.generate_ids(num_beams=1, min_length=MAX_LENGTH)
        states = torch.cat(states[2:])
        logits, mean = states @ rows.T, states.mean(dim=0)
        rows[end] += (logits.max(dim=1).values - logits[:, end]).quantile(0.125) * mean / (mean @ mean)

    @functools.cached_property
    def ours(self):
        return transformer.load(self.folder, precision="float32", devices=1)

    def logits(self, model):
        return model(**self.inputs).logits[0].detach().numpy()

    def generate_ids(self, **settings):
        inputs = self.tokenizer(LINES, padding=True, return_tensors="pt")
        outputs = self.model.generate(**inputs, max_length=MAX_LENGTH + 1, **self.first, **settings)[:, 1:].tolist()
        end = self.model.config.eos_token_id
        return [ids[: ids.index(end)] if end in ids else ids for ids in outputs]

    def generate(self, **settings):
        # Our tokenizer decodes the ids, since the toolkits differ in how they show invalid bytes.
        return [self.ours.tokenizer.decode_output(ids) for ids in self.generate_ids(**settings)]

    def translate(self, **options):
        return self.ours.translate(LINES, task="generate", max_length=MAX_LENGTH, **self.languages, **options)


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    return functools.cache(lambda family: Peer(family, tmp_path_factory.mktemp(family)))


@pytest.mark.parametrize("family", fairseq.FAMILIES)
def test_logits_equal_transformers(family, peers):
    peer = peers(family)
    sources, targets = peer.inputs["input_ids"].tolist(), peer.inputs["labels"].tolist()
    for folder, expected in ((peer.published, peer.published_logits), (peer.folder, peer.logits(peer.model))):
        stored = read_model(folder)
        batch = batch_of(stored.config, [sources], [targets], 128)
        found = logits_of(stored.config, batch, jax.tree.map(np.asarray, stored.params))
        np.testing.assert_allclose(found[0, : len(expected)], expected, atol=1e-3)


@pytest.mark.parametrize("family", fairseq.FAMILIES)
def test_transformers_reads_an_export_as_the_same_model(family, peers, tmp_path):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    peer = peers(family)
    huggingface_export.write(read_model(peer.published), tmp_path)
    again, loading_info = AutoModelForSeq2SeqLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading_info.values())
    assert type(again) is type(peer.model)
    assert type(AutoTokenizer.from_pretrained(tmp_path)) is type(peer.tokenizer)
    np.testing.assert_array_equal(peer.logits(again.eval()), peer.published_logits)
    for name in ("forced_bos_token_id", "forced_eos_token_id", "num_beams", "no_repeat_ngram_size"):
        assert getattr(again.generation_config, name) == getattr(peer.model.generation_config, name)


@pytest.mark.parametrize("family", ["bart", "nllb", "mt5"])
def test_greedy_output_equals_transformers(family, peers):
    peer = peers(family)
    assert peer.translate(beam=1) == peer.generate(num_beams=1)


@pytest.mark.parametrize("family", ["bart", "m2m100", "mbart", "madlad"])
def test_beam_search_equals_transformers(family, peers):
    peer = peers(family)
    # If the model sets no beam size, we default to these settings, and transformers to greedy decoding.
    defaults = {"num_beams": 4, "early_stopping": True} if family == "madlad" else {}
    found = peer.translate()
    assert found == peer.generate(**defaults)
    assert len(set(map(len, peer.generate_ids(**defaults)))) > 1
    assert peer.translate(alpha=2, min_length=7) == peer.generate(length_penalty=2.0, min_length=8, **defaults)


def test_each_way_to_stop_and_the_repetition_penalty_equal_transformers(peers):
    peer, found = peers("nllb"), set()
    for stopping, early_stopping in (("finished", True), ("heuristic", False), ("bound", "never")):
        ours = peer.translate(beam=3, alpha=1.2, stopping=stopping, repetition_penalty=1.02)
        assert ours == peer.generate(
            num_beams=3, length_penalty=1.2, early_stopping=early_stopping, repetition_penalty=1.02
        )
        found.add(tuple(ours))
    assert len(found) == 3
