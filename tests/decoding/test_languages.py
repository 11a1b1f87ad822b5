import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

import transformer
from tests.support import fairseq, marian, t5
from tests.support.compiling import programs_made
from tests.support.marian import edit_json
from tests.support.runs import write_lines
from tests.support.tokenizer_files import SENTENCES
from transformer import TransformerError
from transformer.decoding import files
from transformer.decoding.tasks import Prompt, resolve_prompt, with_prompt
from transformer.loading import read_model

LINES = SENTENCES[:3]
SHORT = {"beam": 1, "max_length": 10}
GERMAN = {"source_language": "en", "target_language": "de"}
FLAGS = ("--source-language", "en", "--target-language", "de")


def load(folder):
    return transformer.load(folder, precision="float32", devices=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return fairseq.write_folder("nllb", tmp_path_factory.mktemp("nllb"))


@pytest.fixture(scope="module")
def nllb(folder):
    return load(folder)


def prepared_tokens(model, text, **options):
    """For each sentence, the tokens of its source and the tokens that its output is forced to begin with."""
    (line,) = model.pipeline(options).prepare([text])
    return [
        [[model.tokenizer.piece(token) for token in ids] for ids in (each.ids, each.forced)] for each in line.sentences
    ]


@pytest.mark.slow
def test_each_line_has_its_own_languages_and_nothing_is_compiled_for_them(nllb):
    sources, targets = ["en", "fr", "en"], ["de", "zh-Hant", "fra_Latn"]
    alone = [
        nllb.translate_detailed(LINES, source_language=source, target_language=target, **SHORT)[place]
        for place, (source, target) in enumerate(zip(sources, targets, strict=True))
    ]
    with programs_made() as made:
        mixed = nllb.translate_detailed(LINES, source_language=sources, target_language=np.array(targets), **SHORT)
        lazily = nllb.stream(iter(LINES), source_language=itertools.cycle(sources), target_language=targets, **SHORT)
        assert [each.text for each in lazily] == [each.text for each in mixed] == [each.text for each in alone]
    assert not made
    assert [each.score for each in mixed] == pytest.approx([each.score for each in alone], abs=1e-4)
    assert mixed[1].score != pytest.approx(nllb.translate_detailed(LINES, **GERMAN, **SHORT)[1].score, abs=1e-3)
    assert not any("_" in each.text for each in mixed)


@pytest.mark.slow
def test_scores_are_of_labels_that_begin_with_the_language(nllb):
    languages = {"source_language": "en", "target_language": ["de", "ru", "de"]}
    batch = nllb.batch(LINES, SENTENCES[3:6], **languages)
    assert [nllb.tokenizer.piece(token) for token in batch.labels[:, 0]] == ["deu_Latn", "rus_Cyrl", "deu_Latn"]
    logits = np.asarray(nllb.module.apply({"params": nllb.params}, batch.source, batch.target))
    chosen = np.take_along_axis(logits, batch.labels[..., None], -1)[..., 0] - np.logaddexp.reduce(logits, -1)
    assert nllb.score(LINES, SENTENCES[3:6], **languages) == pytest.approx((chosen * batch.mask).sum(1), abs=1e-2)
    english, french = nllb.encode([LINES[0]] * 2, source_language=["en", "fr"])
    assert english.shape == french.shape
    assert not np.allclose(english, french, atol=1e-3)


def test_every_sentence_of_a_line_gets_both_languages_and_a_forced_start_comes_after(nllb):
    first, second = prepared_tokens(
        nllb, "It is small. It is new.", split_sentences=True, forced_start="Haus", **GERMAN
    )
    assert first[0][0] == second[0][0] == "eng_Latn"
    assert (first[1][0], "".join(first[1][1:]), second[1]) == ("deu_Latn", "▁Haus", ["deu_Latn"])
    assert nllb.translate(["42", ""], **GERMAN) == ["42", ""]


def test_the_source_language_sets_the_splitter_unless_language_does(nllb):
    text, options = "Berlin, 3. Oktober 1990.", {"split_sentences": True, "target_language": "en"}
    assert len(prepared_tokens(nllb, text, source_language="deu_Latn", **options)) == 1
    assert len(prepared_tokens(nllb, text, source_language="deu_Latn", language="en", **options)) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs --source-language and --target-language"),
        ({"target_language": "de"}, r"needs --source-language\."),
        (GERMAN | {"target_language": "zh"}, "zho_Hans, zho_Hant"),
        (GERMAN | {"target_language": ["de", "fr", "dee"]}, "Line 3: --target-language can't be 'dee'"),
        (GERMAN | {"target_language": ["de", None, "de"]}, "Line 2: This model needs --target-language"),
        (GERMAN | {"target_language": ["de"]}, "3 lines, but target_language has 1"),
        (GERMAN | {"target_language": 7}, "target_language can't be 7"),
    ],
)
def test_wrong_languages_are_refused_before_any_line_is_read(nllb, options, message):
    with pytest.raises(TransformerError, match=message):
        nllb.stream(LINES, **options)


@pytest.mark.parametrize("count", [2, 4])
def test_a_stream_must_have_a_code_for_each_line(nllb, count):
    with pytest.raises(TransformerError, match="as many codes as there are lines"):
        nllb.translate(iter(LINES), source_language="en", target_language=["de"] * count)


def test_a_forced_language_is_the_default_target_and_src_lang_is_ignored(tmp_path):
    english = read_model(fairseq.write_folder("mbart", tmp_path)).tokenizer.language_ids["en_XX"]
    model = load(fairseq.write_folder("mbart", tmp_path, forced_bos_token_id=english))
    with pytest.raises(TransformerError, match=r"needs --source-language\."):
        model.translate(LINES)
    assert prepared_tokens(model, "Haus", source_language="de")[0][1] == ["en_XX"]
    assert prepared_tokens(model, "Haus", source_language="de", target_language="fr")[0][1] == ["fr_XX"]


@pytest.mark.slow
def test_the_commands_take_the_languages(folder, nllb, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "WINDOW_LINES", 2)
    model, output = ("--model", folder, "--precision", "float32", "--devices", 1), tmp_path / "out.txt"
    pairs = write_lines(tmp_path / "pairs.tsv", map("\t".join, zip(LINES, SENTENCES[3:], strict=False)))
    decode = ("decode", *model, "--input", pairs, "--output", output, "--beam", 1, "--max-length", 10, "--resume")
    assert (cli(*decode)[0], output.exists()) == (2, False)
    assert cli(*decode, *FLAGS)[0] == 0
    status, _, stderr = cli(*decode, *FLAGS[:3], "fr")
    assert (status, "these have changed: target language." in stderr) == (2, True)
    assert "Resuming after line 3" in cli(*decode, *FLAGS[:3], "deu_Latn")[2]
    assert output.read_text("utf-8").splitlines() == nllb.translate(LINES, **GERMAN, **SHORT)

    scores = list(map(float, cli("score", *model, "--input", pairs, *FLAGS)[1].split()))
    assert scores == pytest.approx(nllb.score(LINES, SENTENCES[3:6], **GERMAN), abs=1e-3)
    status, shown, _ = cli("trace", "--model", folder, "--text", "The house.", *FLAGS)
    assert (status, "eng_Latn" in shown, "deu_Latn" in shown) == (0, True, True)


def test_evaluate_takes_bleus_tokeniser_from_the_target_language(cli, tmp_path):
    text = write_lines(tmp_path / "text.txt", LINES)
    evaluate = ("evaluate", "--hypotheses", text, "--reference", text, "--json", "--target-language")
    status, shown, stderr = cli(*evaluate, "zh-TW")
    assert (status, "tok:zh" in json.loads(shown)["signature"], stderr) == (0, True, "")
    assert cli(*evaluate, "chinese")[0] == 2


def test_a_target_language_equals_its_tag_in_the_prefix(tmp_path):
    madlad = load(fairseq.write_folder("madlad", tmp_path))
    text, split = "It is small. It is new.", {"split_sentences": True}
    tagged = prepared_tokens(madlad, text, target_language="zh-TW", **split)
    assert [source[1] for source, _ in tagged] == ["<2zh_Hant>"] * 2
    assert prepared_tokens(madlad, text, prefix="<2zh_Hant> ", **split) == tagged
    assert prepared_tokens(madlad, text, prefix="<2zh_Hant> ", target_language="zh-Hant", **split) == tagged
    assert prepared_tokens(madlad, f"<2zh_Hant> {text}", target_language="de", **split) == tagged
    with pytest.raises(TransformerError, match="--prefix has the tag <2fr>, but --target-language is de"):
        prepared_tokens(madlad, text, prefix="<2fr> ", target_language="de")

    tokenizer = marian.small_model().tokenizer
    assert tokenizer.for_languages("en", "zh").encode_source([text]) == tokenizer.encode_source([f">>cmn<< {text}"])


def test_a_tag_that_is_given_replaces_the_runs_own(tmp_path):
    madlad = read_model(fairseq.write_folder("madlad", tmp_path))
    by_prefix, by_language = (
        replace(madlad, generation_config=with_prompt(prompt, madlad))
        for prompt in (Prompt("<2de> "), Prompt("", "en", "de"))
    )
    assert resolve_prompt(by_prefix, {"target_language": "fr"}) == Prompt("", None, "fr")
    assert resolve_prompt(by_language, {"prefix": "<2fr> "}) == Prompt("<2fr> ", "en", None)


def test_another_prefix_is_not_taken_to_ask_for_the_runs_language(tmp_path):
    """`evaluate` and a further run would score German with BLEU's tokeniser for Chinese."""
    t5.write_folder(tmp_path)
    model, chinese = read_model(tmp_path), Prompt("to Chinese: ", "en", "zh")
    run = replace(model, generation_config=with_prompt(chinese, model))
    assert resolve_prompt(run, {}) == resolve_prompt(run, {"prefix": chinese.prefix}) == chinese
    assert resolve_prompt(run, {"prefix": "to German: "}) == Prompt("to German: ", "en", None)
    assert resolve_prompt(run, {"prefix": "politely: ", "target_language": "zh"}).target_language == "zh"


def test_t5_gets_the_prefix_that_its_config_has_for_the_languages(tmp_path, capfd):
    t5.write_folder(tmp_path)
    plain = load(tmp_path)
    assert plain.resolve_options(GERMAN).prefix == plain.resolve_options(GERMAN).prefix == ""
    assert capfd.readouterr().err.count("--target-language doesn't change what it writes") == 1

    prompts = {"translation_en_to_de": {"prefix": "to German: "}, "translation_en_to_fr": {"prefix": "to French: "}}
    edit_json(tmp_path / "config.json", task_specific_params=prompts)
    model = load(tmp_path)
    overrides = [GERMAN, {"target_language": "fr-CA"}, GERMAN | {"prefix": "mine: "}, {"source_language": "en"}]
    assert [model.resolve_options(each).prefix for each in overrides] == ["to German: ", "to French: ", "mine: ", ""]
    assert "Warning" not in capfd.readouterr().err
    with pytest.raises(TransformerError, match="only for en to de, en to fr"):
        model.resolve_options({"source_language": "de", "target_language": "fr"})
