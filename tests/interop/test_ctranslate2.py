"""Runs exported models in CTranslate2 as its users would."""

import copy
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import compress

import jax
import numpy as np
import pytest
from tokenizers import Tokenizer

import transformer
from tests.support import fairseq, t5
from tests.support.marian import edit_json
from tests.support.models import SHALLOW, random_params
from tests.support.runs import ROOT, write_lines
from tests.support.tokenizer_files import SENTENCES
from transformer import TransformerError
from transformer.decoding.translator import Translator
from transformer.interop import ctranslate2, huggingface_export
from transformer.interop.export import export_model
from transformer.loading import read_model
from transformer.parallel.devices import local_devices
from transformer.search.logits_processors import MAX_LEADING_BLANKS
from transformer.storage.folder import GenerationConfig, StoredModel
from transformer.tokenizers.bpe import train_bpe

pytestmark = pytest.mark.peers

LINES = ["The house is small.", "Where is the station?", "We buy two books.", "Good morning."]
LENGTH = 12
# CTranslate2's users must put these tokens first in the source and in the target.
LANGUAGE_TOKENS = {"nllb": ("eng_Latn", "deu_Latn"), "m2m100": ("__en__", "__de__"), "mbart": ("en_XX", "de_DE")}
FIRST_TOKENS = {"bart": ["<s>"]} | {family: [target] for family, (_, target) in LANGUAGE_TOKENS.items()}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: fairseq.write_folder(family, tmp_path_factory.mktemp(family)) for family in fairseq.FAMILIES}


def transformers_tokens(folder, family, lines):
    from transformers import AutoTokenizer

    languages = {"src_lang": LANGUAGE_TOKENS[family][0].strip("_")} if family in LANGUAGE_TOKENS else {}
    tokenizer = AutoTokenizer.from_pretrained(folder, **languages)
    return [tokenizer.convert_ids_to_tokens(tokenizer.encode(line)) for line in lines]


def ct2_translator(folder, **settings):
    import ctranslate2

    return ctranslate2.Translator(str(folder), **settings)


def greedy(folder, sources, first=(), **settings):
    settings = {"beam_size": 1, "min_decoding_length": LENGTH, "max_decoding_length": LENGTH} | settings
    found = ct2_translator(folder).translate_batch(sources, [list(first)] * len(sources), **settings)
    return [result.hypotheses[0] for result in found]


def detokenize(model, outputs):
    ids = {model.tokenizer.piece(token_id): token_id for token_id in range(model.config.vocab_size)}
    return [model.tokenizer.decode_output([ids[token] for token in tokens]) for tokens in outputs]


def our_greedy(model, lines, **options):
    """Decode exactly LENGTH tokens. Without no_repeat_ngram, random weights would repeat one token."""
    length = LENGTH + model.generation_config.forces_end
    ours = Translator(model, "float32", local_devices(1))
    options |= {"task": "generate", "beam": 1, "no_repeat_ngram": 2}
    return ours.translate(lines, min_length=LENGTH, max_length=length, **options)


@pytest.mark.parametrize("family", fairseq.FAMILIES)
def test_each_familys_export_matches_our_output_and_ctranslate2s_converter(family, folders, tmp_path, capfd):
    from ctranslate2.converters import TransformersConverter

    model, first = read_model(folders[family]), FIRST_TOKENS.get(family, [])
    export_model(model, "ctranslate2", tmp_path / "ours")
    stderr = capfd.readouterr().err
    assert "gives the same scores" in stderr
    assert ("target_prefix" in stderr, "its language's token" in stderr) == (bool(first), family in LANGUAGE_TOKENS)

    lines = [f"<2de> {line}" for line in LINES] if family == "madlad" else LINES
    sources = transformers_tokens(folders[family], family, lines)
    found = greedy(tmp_path / "ours", sources, first, no_repeat_ngram_size=2)
    languages = {"source_language": "en", "target_language": "de"} if family in LANGUAGE_TOKENS else {}
    # We force text after a few blank tokens and CTranslate2 doesn't, so such outputs aren't compared.
    begins_with_text = detokenize(model, [tokens[: len(first) + MAX_LEADING_BLANKS] for tokens in found])
    theirs, ours = (
        list(compress(each, begins_with_text))
        for each in (detokenize(model, found), our_greedy(model, lines, **languages))
    )
    assert theirs == ours
    assert len(set(ours)) > 1

    TransformersConverter(str(folders[family])).convert(str(tmp_path / "theirs"))
    if family == "mbart":  # Under transformers 5, the converter leaves these two out.
        edit_json(tmp_path / "theirs/config.json", decoder_start_token="</s>", bos_token="<s>")
    targets = [first + source[1:-1] for source in sources]
    ours, theirs = (ct2_translator(tmp_path / name).score_batch(sources, targets) for name in ("ours", "theirs"))
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one.log_probs, other.log_probs, atol=1e-4)


def test_barts_printed_settings_give_our_beam_search(folders, tmp_path, capfd):
    folder = shutil.copytree(folders["bart"], tmp_path / "bart")
    edit_json(folder / "config.json", min_length=9, max_length=15, length_penalty=2.0)
    model = read_model(folder)
    export_model(model, "ctranslate2", tmp_path / "out")
    settings = {"beam_size": 4, "length_penalty": 2.0, "no_repeat_ngram_size": 3}
    settings |= {"min_decoding_length": 8, "max_decoding_length": 13}
    stderr = capfd.readouterr().err
    assert "target_prefix=[['<s>']]" in stderr
    assert ", ".join(f"{name}={value}" for name, value in settings.items()) in stderr
    found = greedy(tmp_path / "out", transformers_tokens(folder, "bart", LINES), ["<s>"], **settings)
    assert detokenize(model, found) == transformer.load(folder, precision="float32", devices=1).translate(LINES)


def test_a_runs_languages_are_checked_and_named(folders, tmp_path, capfd):
    model = read_model(folders["nllb"])
    options = model.generation_config.options | {"source_language": "deu_Latn", "target_language": "fra_Latn"}
    export_model(
        replace(model, generation_config=replace(model.generation_config, options=options)),
        "ctranslate2",
        tmp_path / "nllb",
    )
    stderr = capfd.readouterr().err
    assert "such as 'deu_Latn', and end it with '</s>'" in stderr
    assert "target_prefix=[['fra_Latn']]" in stderr
    model = read_model(folders["madlad"])
    options = model.generation_config.options | {"target_language": "ru"}
    export_model(
        replace(model, generation_config=replace(model.generation_config, options=options)),
        "ctranslate2",
        tmp_path / "madlad",
    )
    assert "Put '<2ru> ' before each source" in capfd.readouterr().err


def test_an_export_to_transformers_that_loses_the_first_token_fails(folders, tmp_path, monkeypatch):
    export_model(read_model(folders["bart"]), "huggingface", tmp_path / "whole")
    export_model(read_model(folders["nllb"]), "huggingface", tmp_path / "with_none_of_its_own")
    monkeypatch.setattr(huggingface_export, "generation_settings", lambda *_: {})
    with pytest.raises(TransformerError, match="doesn't begin with '<s>'"):
        export_model(read_model(folders["bart"]), "huggingface", tmp_path / "out")


@pytest.mark.parametrize(
    "changes",
    [
        {"positions": "relative", "relative_buckets": 8, "relative_max_distance": 20, "gated": True},
        {"positions": "none", "norm": "rms", "head_width": 12, "tie_output": False},
    ],
)
def test_our_other_architectures_export(tmp_path, capfd, changes):
    tokenizer = train_bpe(LINES, 300)
    config = replace(SHALLOW, vocab_size=tokenizer.size, **changes)
    export_model(
        StoredModel("transformer", config, tokenizer, GenerationConfig(), random_params(config)),
        "ctranslate2",
        tmp_path / "out",
    )
    assert "gives the same scores" in capfd.readouterr().err


@pytest.mark.parametrize("family", ["t5", "nllb"])
def test_a_run_with_an_extended_vocabulary_exports(family, folders, tmp_path):
    pairs = write_lines(tmp_path / "pairs.tsv", [f"{line}\tᚠᚢᚦ ᚨᚱᚲ." for line in SENTENCES])
    folder = folders.get(family) or t5.write_folder(tmp_path)
    settings = {"train": pairs, "init_from": folder, "extend_vocabulary": True, "steps": 1, "devices": 1}
    settings |= {"source_language": "en", "target_language": "de"} if family == "nllb" else {}
    model = read_model(transformer.train(settings | {"out": tmp_path / "run"}).folder)
    export_model(model, "ctranslate2", tmp_path / "out", "int8")
    sources = [Tokenizer.from_file(str(tmp_path / "out/tokenizer.json")).encode("ᚠᚢᚦ").tokens]
    (scored,) = ct2_translator(tmp_path / "out").score_batch(sources, [["ᚠ", "ᚢ"]])
    assert "ᚦ" in sources[0]
    assert scored.tokens == ["ᚠ", "ᚢ", "</s>"]


def test_t5_in_int8_is_a_quarter_of_the_size_and_needs_no_pytorch(tmp_path):
    for module in ("torch", "transformers"):
        (tmp_path / f"{module}.py").write_text("raise ImportError")
    flags = ["--model", "google-t5/t5-small", "--to", "ctranslate2", "--quantization", "int8", "--output", "out"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    command = [sys.executable, "-m", "transformer", "export", *flags]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert (result.returncode, "Warning" in result.stderr, "gives the same scores" in result.stderr) == (
        0,
        False,
        True,
    ), result
    assert (tmp_path / "out/model.bin").stat().st_size / (4 * 60_506_624) == pytest.approx(0.25, abs=0.01)
    tokenizer = Tokenizer.from_file(str(tmp_path / "out/tokenizer.json"))
    source = tokenizer.encode("translate English to German: The house is small.").tokens
    (found,) = ct2_translator(tmp_path / "out").translate_batch([source])
    assert tokenizer.decoder.decode(found.hypotheses[0]) == "Das Haus ist klein."


def test_int8_matches_ctranslate2s_quantization_and_keeps_bans_and_the_callers_weights(stored, tmp_path):
    before = copy.deepcopy(stored.params)
    export_model(stored, "ctranslate2", tmp_path / "int8", "int8")
    jax.tree.map(np.testing.assert_array_equal, stored.params, before)
    export_model(stored, "ctranslate2", tmp_path / "float32")
    sources = [list(map(stored.tokenizer.piece, ids)) for ids in stored.tokenizer.encode_source(LINES)]
    # This model's likeliest token is the banned <pad>.
    assert not any("<pad>" in tokens for tokens in greedy(tmp_path / "int8", sources))
    ours, theirs = ct2_translator(tmp_path / "int8"), ct2_translator(tmp_path / "float32", compute_type="int8")
    assert ours.compute_type.startswith("int8")
    for one, other in zip(ours.score_batch(sources, sources), theirs.score_batch(sources, sources), strict=True):
        np.testing.assert_allclose(one.log_probs, other.log_probs, atol=1e-3)


def test_int8_fails_its_check_if_a_weight_is_wrong_or_a_ban_is_weak(stored, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ctranslate2, "CROSS_ATTENTION", [("query",), ("value", "key"), ("output",)])
        with pytest.raises(TransformerError, match="scores in ctranslate2 differ"):
            export_model(stored, "ctranslate2", tmp_path / "out", "int8")
    monkeypatch.setattr(ctranslate2, "BANNED_BIAS", -30)
    with pytest.raises(TransformerError, match="banned token '<pad>' could be written"):
        export_model(stored, "ctranslate2", tmp_path / "out", "int8")
    assert not list(tmp_path.iterdir())


def test_a_model_that_int8_spoils_gets_a_warning(stored, tmp_path, capfd):
    params = copy.deepcopy(stored.params)
    # One huge number in each row leaves the others no bits. In float32 it meets only zeros.
    feed_forward = params["decoder"]["layer_0"]["feed_forward"]
    feed_forward["narrow"]["kernel"] *= 30
    feed_forward["narrow"]["kernel"][:, 0], feed_forward["widen"]["bias"][0] = 1e5, -1e4
    params["embedding"]["table"] *= 16  # Well past the threshold, since the cost varies by machine.
    export_model(replace(stored, params=params), "ctranslate2", tmp_path / "out", "int8")
    stderr = capfd.readouterr().err
    assert "loses much in int8" in stderr, stderr
