import json

import pytest

import transformer
from tests.support import fairseq
from tests.support.runs import SMALL, SOURCES, TARGETS, open_test_run, write_corpus, write_lines
from transformer import TransformerError
from transformer.decoding.tasks import resolve_prompt

CHINESE = {"source_language": "en", "target_language": "zh-CN"}


@pytest.fixture
def settings(tmp_path):
    nllb = fairseq.write_folder("nllb", tmp_path / "nllb")
    return write_corpus(tmp_path, 40) | {"init_from": nllb, "out": tmp_path / "run", "precision": "float32"}


def first_tokens(run, store):
    return [run.model.tokenizer.piece(side.sentence(0)[0]) for side in (store.source, store.target)]


def test_the_data_is_prepared_in_the_languages_and_again_when_they_change(settings):
    with pytest.raises(TransformerError, match="needs --source-language and --target-language"):
        open_test_run(settings)
    assert not (settings["out"] / "data").exists()
    run = open_test_run(settings | CHINESE)
    assert first_tokens(run, run.data.store) == first_tokens(run, run.validation.store) == ["eng_Latn", "zho_Hans"]
    run = open_test_run(settings | CHINESE | {"target_language": "de"})
    assert first_tokens(run, run.data.store) == ["eng_Latn", "deu_Latn"]


@pytest.mark.slow
def test_a_run_stores_its_languages(settings):
    settings |= {"steps": 1, "batch_tokens": 200, "devices": 1, "bleu_lines": 3}
    transformer.train(settings | CHINESE)
    model = transformer.load(settings["out"], precision="float32", devices=1)
    assert model.score(SOURCES[:2], TARGETS[:2]) == model.score(SOURCES[:2], TARGETS[:2], **CHINESE)
    assert model.resolve_options({"target_language": "fr"}).target_language == "fra_Latn"
    for again in ({}, {"target_language": "zho_Hans"}):
        run = open_test_run(settings | again)
        assert "Reusing the prepared data" in run.data.report
    assert (
        json.loads((settings["out"] / "config.json").read_text())["training"]["settings"]["target_language"] == "zh-CN"
    )
    with pytest.raises(TransformerError, match="--target-language was 'zho_Hans' and is now 'zho_Hant'"):
        open_test_run(settings | {"target_language": "zh-TW"})
    further = open_test_run(settings | {"init_from": settings["out"], "out": settings["out"].with_name("further")})
    assert first_tokens(further, further.data.store) == ["eng_Latn", "zho_Hans"]


def test_a_new_model_uses_its_languages_for_bleu_and_refuses_another_target(tmp_path):
    settings = SMALL | write_corpus(tmp_path, 40) | {"out": tmp_path / "run"}
    with pytest.raises(TransformerError, match="--target-language can't be 'german'"):
        open_test_run(settings | {"target_language": "german"})
    run = open_test_run(settings | {"source_language": "de", "target_language": "ja"})
    assert run.validation.bleu.tokenizer_signature == "char"
    assert resolve_prompt(run.model, {"target_language": "jpn_Jpan"}).source_language == "de"
    with pytest.raises(TransformerError, match="trained to write ja"):
        resolve_prompt(run.model, {"target_language": "fr"})


def test_the_languages_choose_among_named_columns_and_refuse_the_other_order(settings, tmp_path):
    rows = [json.dumps({"zh": target, "en": source}) for source, target in zip(SOURCES, TARGETS, strict=True)]
    settings |= CHINESE | {"train": write_lines(tmp_path / "pairs.jsonl", rows), "valid": ()}
    with pytest.raises(TransformerError, match="Give --columns en zh"):
        open_test_run(settings | {"columns": ("zh", "en")})
    run = open_test_run(settings | {"valid": settings["train"]})
    assert "Direction: en → zh" in run.data.report
    assert run.validation.pairs[0] == (SOURCES[0], TARGETS[0])


def test_a_validation_set_is_read_in_the_direction_of_its_own_languages(settings, tmp_path):
    rows = [json.dumps({"en": source, "zh": target}) for source, target in zip(SOURCES, TARGETS, strict=True)]
    back = {"files": write_lines(tmp_path / "dev.jsonl", rows), "source_language": "zh-CN", "target_language": "en"}
    with pytest.raises(TransformerError, match=r"set back .* Give it the columns zh,en"):
        open_test_run(settings | CHINESE | {"valid": {"back": back | {"columns": ("en", "zh")}}})
    run = open_test_run(settings | CHINESE | {"valid": {"back": back}})
    assert run.validation.pairs[0] == (TARGETS[0], SOURCES[0])
