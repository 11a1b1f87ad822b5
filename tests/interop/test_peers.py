"""Compares imports and exports with transformers and CTranslate2. Run with `make test-peers`."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from filelock import FileLock

import transformer
from tests.support.marian import published_settings, tokenizer_files
from tests.support.models import batch_of, logits_of
from tests.support.runs import SMALL, SOURCES, metrics, write_corpus, write_lines
from transformer import TransformerError
from transformer.data.store import TokenStore
from transformer.interop import ctranslate2 as to_ctranslate2
from transformer.interop import huggingface_export
from transformer.interop.export import export_model
from transformer.loading import read_model
from transformer.tokenizers.families import import_tokenizer

pytestmark = pytest.mark.peers

T5, FLAN = "google-t5/t5-small", "google/flan-t5-small"
PREFIX = "translate English to German: "
ENGLISH = [
    "The house is small.",
    "After the storm, the ferry stayed in port for three days, and nobody could leave the island.",
    "Could you tell me when the library opens?",
    "Prices rose by 3.5 percent last year, the ministry said on Tuesday.",
    "No, no, no, I really, really do not want to go.",
]


def their_model(name):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    return AutoTokenizer.from_pretrained(name), AutoModelForSeq2SeqLM.from_pretrained(name).eval()


def generate(name, lines, max_new_tokens=60, **settings):
    tokenizer, model = their_model(name)
    outputs = model.generate(
        **tokenizer(lines, padding=True, return_tensors="pt"), max_new_tokens=max_new_tokens, **settings
    )
    return [text.strip() for text in tokenizer.batch_decode(outputs, skip_special_tokens=True)]


def ours(name, lines, **options):
    return transformer.load(name, precision="float32", devices=2).translate(lines, **options)


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    import torch
    from transformers import MarianConfig, MarianMTModel, MarianTokenizer

    folder, files = tmp_path_factory.mktemp("marian"), tokenizer_files()
    for name, contents in files.items():
        (folder / name).write_bytes(contents)
    MarianTokenizer(*(str(folder / name) for name in files)).save_pretrained(folder)
    last = len(json.loads(files["vocab.json"])) - 1
    sizes = {"layers": 2, "ffn_dim": 64, "attention_heads": 2}
    sizes = {f"{stack}_{name}": size for name, size in sizes.items() for stack in ("encoder", "decoder")}
    ids = {"vocab_size": last + 1, "pad_token_id": last, "decoder_start_token_id": last}
    torch.manual_seed(0)
    model = MarianMTModel(MarianConfig(d_model=32, activation_function="swish", scale_embedding=True, **sizes, **ids))
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if "embed_positions" not in name:
                tensor += 0.05 * torch.randn_like(tensor)  # This also makes the biases nonzero.
        model.model.shared.weight[last] = 0
    model.generation_config.update(**published_settings(last))
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tuned_marian(marian, shared):
    folder = shared / "tuned_marian"
    with FileLock(shared / "tuned_marian.lock"):
        if not folder.exists():
            folder.mkdir()
            settings = {"train": write_corpus(folder, 2000)["train"], "init_from": marian, "devices": 2}
            transformer.train(
                settings | {"out": folder / "run", "steps": 200, "batch_tokens": 500, "learning_rate": 0.005}
            )
    return folder / "run"


@pytest.fixture(scope="module")
def opus(tuned_marian, tmp_path_factory):
    """Like the published models: it translates, but its likeliest token is the banned `<pad>`."""
    folder, model = tmp_path_factory.mktemp("opus"), read_model(tuned_marian)
    huggingface_export.write(with_bias(model, model.config.pad_id, 12), folder)
    return folder


def with_bias(model, token, bias):
    biases = np.array(model.params["embedding"].get("bias", np.zeros(model.config.vocab_size, np.float32)))
    biases[token] = bias
    params = model.params | {"embedding": model.params["embedding"] | {"bias": biases}}
    return replace(model, config=replace(model.config, output_bias=True), params=params)


@pytest.mark.parametrize("name", [T5, FLAN, "marian"])
def test_tokens_and_logits_equal_transformers(name, marian):
    import torch

    name, source = (marian, ">>cmn<< " + " ".join(SOURCES[:12])) if name == "marian" else (name, " ".join(ENGLISH * 2))
    target = "我们明天会在学校买两本书。" if name == marian else source
    stored, (tokenizer, model) = read_model(name), their_model(name)
    inputs = tokenizer([source], text_target=[target], return_tensors="pt")
    sources, targets = stored.tokenizer.encode_source([source]), stored.tokenizer.encode_target([target])
    assert (sources, targets) == (inputs["input_ids"].tolist(), inputs["labels"].tolist())
    with torch.no_grad():
        expected = model(**inputs).logits[0].numpy()
    found = logits_of(stored.config, batch_of(stored.config, [sources], [targets], 256), stored.params)
    np.testing.assert_allclose(found[0, : len(expected)], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"beam": 1}, {}),
        ({"beam": 4}, {"num_beams": 4, "early_stopping": True}),
        (
            {"beam": 1, "no_repeat_ngram": 2, "repetition_penalty": 1.5, "min_length": 9},
            {"no_repeat_ngram_size": 2, "repetition_penalty": 1.5, "min_new_tokens": 9},
        ),
    ],
)
def test_t5s_output_equals_transformers(options, settings):
    assert ours(T5, ENGLISH, prefix=PREFIX, **options) == generate(T5, [PREFIX + line for line in ENGLISH], **settings)


def test_marians_beam_search_equals_transformers(opus):
    model, lines = transformer.load(opus, precision="float32", devices=1), SOURCES[:30]
    options = {"repetition_penalty": 1.3, "no_repeat_ngram": 2, "min_length": 15}
    settings = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_new_tokens": 15}
    assert model.translate(lines, **options) == generate(opus, lines, None, early_stopping=True, **settings)
    whole = model.translate_detailed(lines)
    limit = int(np.median([each.output_tokens for each in whole]))
    limited = model.translate_detailed(lines, max_length=limit)
    assert [each.text for each in whole] == generate(opus, lines, None)
    assert [each.text for each in whole] != generate(opus, lines, None, renormalize_logits=False)
    assert [each.text for each in limited] == generate(opus, lines, limit)
    cut = ["truncated" in each.flags for each in limited]
    assert 0 < sum(cut) < len(cut)
    assert all(flagged for flagged, each in zip(cut, whole, strict=True) if each.output_tokens > limit + 2)


def test_marian_writes_the_same_in_ctranslate2(opus, tmp_path):
    import ctranslate2

    export_model(read_model(opus), "ctranslate2", tmp_path / "out")
    theirs, (tokenizer, _) = ctranslate2.Translator(str(tmp_path / "out")), their_model(opus)
    model, lines = transformer.load(opus, precision="float32", devices=1), SOURCES[:30]
    tokens = [tokenizer.convert_ids_to_tokens(tokenizer.encode(line)) for line in lines]
    for beam in (1, 4):
        found = theirs.translate_batch(tokens, beam_size=beam, max_decoding_length=60)
        texts = [tokenizer.convert_tokens_to_string(each.hypotheses[0]) for each in found]
        assert texts == model.translate(lines, beam=beam, max_length=60)


def test_an_export_that_would_write_padding_fails(opus, tmp_path, monkeypatch):
    build = to_ctranslate2._build_spec
    monkeypatch.setattr(to_ctranslate2, "_build_spec", lambda config, params, _, int8: build(config, params, (), int8))
    monkeypatch.setattr(to_ctranslate2, "BANS_IN_WEIGHTS", False)
    with pytest.raises(TransformerError, match="other text, with '<pad>'"):
        export_model(read_model(opus), "ctranslate2", tmp_path / "out")


@pytest.mark.parametrize("name", [FLAN, "marian"])
def test_added_tokens_equal_transformers(name, marian, tmp_path):
    from transformers import AddedToken, AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(marian if name == "marian" else name)
    theirs.add_tokens(["COVID", "COVID-19", "{x}", ">>new<<", AddedToken("ks", single_word=True)])
    theirs.add_special_tokens({"additional_special_tokens": ["<sep>"]})
    theirs.save_pretrained(tmp_path)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    tokenizer = import_tokenizer("marian" if name == "marian" else "t5", files, name)
    lines = [">>new<< the COVID-19 book<sep>at {x}s", "COVID <sep>  <sep> ks books <extra_id_0> 书{x}书"]
    expected = theirs(lines, text_target=lines)
    assert tokenizer.encode_source(lines) == expected["input_ids"]
    assert tokenizer.encode_target(lines) == expected["labels"]
    texts = theirs.batch_decode(expected["input_ids"], skip_special_tokens=True)
    assert list(map(tokenizer.decode, expected["input_ids"])) == [text.strip() for text in texts]


def test_a_downloaded_model_works_offline_in_the_default_precision(monkeypatch):
    read_model(T5)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert transformer.load(T5, devices=2).translate(ENGLISH[:1], prefix=PREFIX) == ["Das Haus ist klein."]


def test_other_weight_files_are_read_and_code_is_not(marian, tmp_path):
    import torch

    _, model = their_model(marian)
    expected = read_model(marian).params["embedding"]["table"]
    folder = shutil.copytree(marian, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    np.testing.assert_array_equal(read_model(folder).params["embedding"]["table"], expected)
    torch.save({"weight": shutil.which}, folder / "pytorch_model.bin")
    with pytest.raises(TransformerError, match="other than weights"):
        read_model(folder)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="30KB")
    np.testing.assert_allclose(read_model(folder).params["embedding"]["table"], expected, rtol=1e-2)


def test_fine_tuned_t5_exports_to_transformers(tmp_path):
    pairs = write_lines(tmp_path / "pairs.tsv", [f"{line}\t{line.upper()}" for line in ENGLISH])
    settings = {"train": pairs, "init_from": T5, "prefix": PREFIX, "steps": 2, "devices": 1}
    run = transformer.train(settings | {"out": tmp_path / "run"}).folder
    export_model(read_model(run), "huggingface", tmp_path / "out")
    assert ours(run, ENGLISH, beam=1, max_length=60) == generate(tmp_path / "out", [PREFIX + line for line in ENGLISH])


def test_flan_t5_exports_to_transformers(tmp_path, capfd):
    export_model(read_model(FLAN), "huggingface", tmp_path / "out")
    assert "gives the same scores" in capfd.readouterr().err


def test_fine_tuned_marian_exports_to_transformers_and_on_to_ctranslate2(tuned_marian, tmp_path):
    import ctranslate2

    run, lines = tuned_marian, SOURCES[:30]
    expected = ours(run, lines, beam=1, max_length=60)
    assert len(set(expected)) > 10
    export_model(read_model(run), "huggingface", tmp_path / "hf")
    assert generate(tmp_path / "hf", lines, num_beams=1) == expected

    ctranslate2.converters.TransformersConverter(str(tmp_path / "hf")).convert(str(tmp_path / "converted"))
    export_model(read_model(run), "ctranslate2", tmp_path / "direct")
    tokenizer, _ = their_model(tmp_path / "hf")
    tokens = [tokenizer.convert_ids_to_tokens(tokenizer.encode(line)) for line in lines]
    for folder in ("converted", "direct"):
        found = ctranslate2.Translator(str(tmp_path / folder)).translate_batch(tokens, beam_size=1)
        assert [tokenizer.convert_tokens_to_string(each.hypotheses[0]) for each in found] == expected


@pytest.mark.parametrize("norm_position", ["pre", "post"])
def test_our_runs_export_to_ctranslate2(norm_position, tmp_path):
    import ctranslate2
    from tokenizers import Tokenizer

    settings = {"out": tmp_path / "run", "train": write_corpus(tmp_path)["train"], "norm_position": norm_position}
    run = transformer.train(SMALL | settings | {"steps": 150}).folder
    # A special token is never written, however likely it is.
    stored = read_model(run)
    export_model(
        with_bias(stored, stored.config.start_id, 30) if norm_position == "pre" else stored,
        "ctranslate2",
        tmp_path / "out",
    )
    tokenizer = Tokenizer.from_file(str(tmp_path / "out/tokenizer.json"))
    tokens = [tokenizer.encode(line).tokens for line in SOURCES[:50]]
    found = ctranslate2.Translator(str(tmp_path / "out")).translate_batch(tokens, beam_size=1, max_decoding_length=20)
    assert [tokenizer.decoder.decode(each.hypotheses[0]) for each in found] == ours(
        run, SOURCES[:50], beam=1, max_length=20
    )


def test_pre_training_t5_has_the_loss_of_transformers_and_lowers_it(tmp_path):
    import torch

    settings = {"objective": "span-corruption", "init_from": T5, "train": write_lines(tmp_path / "a.txt", ENGLISH * 4)}
    settings |= {"out": tmp_path / "run", "max_length": 64, "dropout": 0, "precision": "float32", "devices": 1}
    settings |= {"valid": settings["train"], "steps": 8, "log_every": 1}
    with mock.patch.object(TokenStore, "batch", autospec=True, side_effect=TokenStore.batch) as spy:
        transformer.train(settings)
    # Training has one pair in each row. Validation packs several, and compiling has none.
    store = next(call.args[0] for call in spy.call_args_list if set(map(len, call.args[1])) == {1})
    sources, labels = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(side.sentence(each)) for each in range(len(store))], True, pad)
        for side, pad in ((store.source, 0), (store.target, -100))
    )
    expected = their_model(T5)[1](input_ids=sources, attention_mask=sources != 0, labels=labels).loss.item()
    lines = metrics(tmp_path / "run")
    assert next(line["loss"] for line in lines if "loss" in line) == pytest.approx(expected, abs=1e-3)
    assert lines[-1]["valid_loss"] < lines[0]["valid_loss"]
