"""Corpora that have their own prefix or languages. No step is taken here."""

import numpy as np
import pytest

from tests.support import fairseq, marian
from tests.support.runs import SMALL, add_fake_checkpoint, open_test_run, write_lines
from transformer import TransformerError
from transformer.data.demo import demo_pairs
from transformer.decoding.tasks import Prompt, resolve_prompt, stored_prompt
from transformer.interop import huggingface_export

PAIRS = list(dict(demo_pairs("train")[:200]).items())
GERMAN, FRENCH, BACK = {"target_language": "de"}, {"target_language": "fr"}, {"prefix": "<BT> "}


@pytest.fixture
def mix(tmp_path):
    """Opens a run with a corpus of 30 pairs for each table."""

    def mix(*tables, **settings):
        files = [
            write_lines(tmp_path / f"{place}.tsv", map("\t".join, PAIRS[30 * place : 30 * place + 30]))
            for place in range(len(tables))
        ]
        corpora = [{"train": file} | table for file, table in zip(files, tables, strict=True)]
        defaults = {} if "init_from" in settings else SMALL
        return open_test_run(defaults | {"corpus": corpora, "out": tmp_path / "run"} | settings)

    return mix


def first_ids(run, side="source"):
    """The ids of each corpus's first sentence."""
    starts = np.cumsum([0, *(share.pairs for share in run.data.corpus_weights[:-1])])
    return [getattr(run.data.store, side).sentence(start) for start in starts]


def sources(run):
    return list(map(run.model.tokenizer.decode, first_ids(run)))


def prefixed(*prefixes):
    return [prefix + PAIRS[30 * place][0] for place, prefix in enumerate(prefixes)]


def test_each_corpus_has_its_prefix_which_the_vocabulary_learns(mix):
    run = mix({"prefix": ">>de<< "}, {"prefix": ">>fr<< "})
    assert sources(run) == prefixed(">>de<< ", ">>fr<< ")
    assert list(map(run.model.tokenizer.piece, first_ids(run)[1][:3])) == [" >>", "fr", "<<"]
    assert stored_prompt(run.model) == Prompt(">>de<< ")
    again = mix({"prefix": ">>de<< "}, {"prefix": "[Zulu] "})
    assert sources(again) == prefixed(">>de<< ", "[Zulu] ")
    assert again.model.tokenizer.piece(first_ids(again)[1][1]) == "Zulu"


def test_the_stored_task_is_the_untagged_corpus_wherever_it_is_listed(mix, capfd):
    run = mix(BACK, {}, **GERMAN)
    assert sources(run) == prefixed("<BT> ", "")
    assert stored_prompt(run.model) == Prompt("", None, "de")
    assert "validation and decoding use no prefix, to de." in capfd.readouterr().err


def test_languages_alone_tag_a_new_model_and_choose_its_prefix_in_decoding(mix):
    back = {"source_language": "de", "target_language": "en"}
    run = mix(GERMAN, FRENCH | {"prefix": ">>fr<< <BT> "}, FRENCH, back, source_language="en")
    assert sources(run) == prefixed(">>de<< ", ">>fr<< <BT> ", ">>fr<< ", ">>en<< ")
    assert resolve_prompt(run.model, {}) == Prompt(">>de<< ", "en", "de")
    assert resolve_prompt(run.model, {"target_language": "fra"}).prefix == ">>fr<< "
    assert resolve_prompt(run.model, {"target_language": "en"}) == Prompt(">>en<< ", "de", "en")
    with pytest.raises(TransformerError, match="only for en to de, en to fr, de to en"):
        resolve_prompt(run.model, {"target_language": "it"})


def test_a_corpus_that_names_no_target_and_looks_like_another_is_warned_of(mix, capfd):
    mix({}, FRENCH)
    assert "0.tsv from a corpus with the target language fr" in capfd.readouterr().err
    mix(GERMAN, FRENCH, {"prefix": ">>de<< "}, {})
    assert "can't tell" not in capfd.readouterr().err


def test_the_source_language_chooses_between_prefixes_for_one_target(mix):
    run = mix({"prefix": "A ", "source_language": "en"} | GERMAN, {"prefix": "B ", "source_language": "fr"} | GERMAN)
    assert [resolve_prompt(run.model, {"source_language": code}).prefix for code in ("en", "fr")] == ["A ", "B "]


@pytest.mark.parametrize(
    ("tables", "settings", "message"),
    [
        ((GERMAN, FRENCH), {"prefix": "go: "}, "no way to know that it must write de"),
        ((GERMAN, FRENCH), FRENCH, "--target-language would not be used"),
        (({}, {"target_language": "french"}), {}, r"1\.tsv: --target-language can't be 'french'"),
        (({"prefx": "a"},), {}, "Did you mean 'prefix'"),
    ],
)
def test_what_cannot_be_followed_is_refused(mix, tables, settings, message):
    with pytest.raises(TransformerError, match=message):
        mix(*tables, **settings)


def test_resuming_keeps_each_task_and_refuses_another(mix, tmp_path):
    before = sources(mix(FRENCH, BACK, target_language="de"))
    add_fake_checkpoint(tmp_path / "run")
    for settings in (GERMAN, {"target_language": "deu"}, {}):
        run = mix({"target_language": "fra"}, BACK, **settings)
        assert "Reusing" in run.data.report
        assert sources(run) == before
    with pytest.raises(TransformerError, match=r"prefix of the \[\[corpus\]\] .*1\.tsv was '<BT> ' and is now None"):
        mix(FRENCH, {})
    with pytest.raises(TransformerError, match=r"target_language of .*0\.tsv was 'fra' and is now 'it'"):
        mix({"target_language": "it"}, BACK)
    with pytest.raises(TransformerError, match="--target-language was 'de' and is now 'fr'"):
        mix(FRENCH, BACK, **FRENCH)


def test_the_split_has_the_stored_task_and_its_sources_leave_every_corpus(mix, tmp_path):
    assert set(mix(BACK, {}, valid_split=5).validation.pairs) < set(PAIRS[30:60])
    reverse = {"train": tmp_path / "0.tsv", "columns": (2, 1), "target_language": "en"}
    run = mix(GERMAN, BACK, FRENCH | {"train": tmp_path / "0.tsv"}, reverse, valid_split=5)
    assert [share.pairs for share in run.data.corpus_weights] == [25, 30, 25, 25]
    source = run.model.tokenizer.decode(run.validation.store.source.sentence(0))
    assert source == ">>de<< " + run.validation.pairs[0][0]


def test_a_named_set_takes_a_corpus_language_and_is_checked_for_overlap(mix, tmp_path):
    run = mix(GERMAN, FRENCH, valid={"french": {"files": tmp_path / "1.tsv"} | FRENCH})
    assert run.model.tokenizer.decode(run.validation.store.source.sentence(0)) == ">>fr<< " + PAIRS[30][0]
    assert "holds 30 of the validation sentences" in run.data.report


def test_a_corpus_is_held_to_its_own_direction(mix, tmp_path):
    named = write_lines(tmp_path / "named.jsonl", ['{"de": "Der Hof ist leer.", "en": "The yard is empty."}'])
    with pytest.raises(TransformerError, match=r'columns = \["en", "de"\]'):
        mix({}, {"train": named, "source_language": "en", "columns": ("de", "en")} | GERMAN)
    assert sources(mix({}, {"train": named, "source_language": "en"} | GERMAN))[1] == "The yard is empty."
    run = mix({}, {"train": named, "prefix": "back: "}, source_language="en", **GERMAN)
    assert sources(run)[1] == "back: Der Hof ist leer."


def test_nllb_gets_each_corpus_codes(mix, tmp_path):
    nllb = fairseq.write_folder("nllb", tmp_path / "nllb")
    with pytest.raises(TransformerError, match=r"1\.tsv: This model needs --target-language"):
        mix(GERMAN, BACK, init_from=nllb, source_language="en")
    run = mix(GERMAN, {"source_language": "de"} | FRENCH, init_from=nllb, source_language="en")
    tokens = [[run.model.tokenizer.piece(ids[0]) for ids in first_ids(run, side)] for side in ("source", "target")]
    assert tokens == [["eng_Latn", "deu_Latn"], ["deu_Latn", "fra_Latn"]]
    assert run.model.generation_config.forced_first == (first_ids(run, "target")[0][0],)


def test_t5_takes_its_own_prefixes_and_extends_for_ours(mix, tmp_path):
    prompts = {f"translation_en_to_{code}": {"prefix": f"to {code}: "} for code in ("de", "fr")}
    t5 = fairseq.write_folder("mt5", tmp_path / "t5", task_specific_params=prompts)
    run = mix(GERMAN, FRENCH, {"prefix": "ж ", "target_language": "ru"}, init_from=t5, extend_vocabulary=True)
    tokenizer = run.model.tokenizer
    assert first_ids(run) == tokenizer.encode_source(prefixed("to de: ", "to fr: ", "ж "))
    assert sources(run)[2].startswith("ж ")
    assert resolve_prompt(run.model, {"target_language": "ru"}).prefix == "ж "


def test_marian_takes_a_tag_from_a_language_or_a_prefix(mix, tmp_path):
    huggingface_export.write(marian.small_model(), tmp_path)
    run = mix({"target_language": "cmn"}, {"prefix": ">>cmn<< "}, {"prefix": ""}, init_from=tmp_path)
    assert [run.model.tokenizer.piece(ids[0]) == ">>cmn<<" for ids in first_ids(run)] == [True, True, False]
