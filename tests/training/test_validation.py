"""Validation at step 0, and on several named sets."""

import json

import pytest
import sacrebleu

import transformer
from tests.support import fairseq
from tests.support.hardware import AVX2
from tests.support.runs import ROOT, SMALL, flags, metrics, write_corpus, write_lines
from transformer import TrainConfig, TransformerError
from transformer.data.demo import demo_pairs
from transformer.decoding.translator import Translator
from transformer.storage import checkpoints
from transformer.training import logging, loop
from transformer.training.setup import draft_run
from transformer.training.spec import RunSpec
from transformer.training.state import TrainState
from transformer.training.validation import ValidationResult

PAIRS = demo_pairs("valid")[:37]
DRAW = logging.MetricsLogger.draw


def sets_of(**settings):
    sets = RunSpec.resolve({"out": "x", "train": "t.tsv", **settings}).valid_sets
    return [(each.name, each.corpus.paths, each.columns, each.prompt) for each in sets]


@pytest.mark.parametrize(
    "valid",
    [
        ["news=a.tsv", "captions=b.en,b.de", "captions.prefix=a=b, c: "],
        ["news=a.tsv", "captions=b.en", "b.de", "captions.prefix=a=b, c: "],
        {"news": "a.tsv", "captions": {"files": ["b.en", "b.de"], "prefix": "a=b, c: "}},
        "[valid]\nnews = 'a.tsv'\n[valid.captions]\nfiles = ['b.en', 'b.de']\nprefix = 'a=b, c: '",
        "[[valid]]\nname = 'news'\nfiles = 'a.tsv'\n"
        "[[valid]]\nname = 'captions'\nfiles = ['b.en', 'b.de']\nprefix = 'a=b, c: '",
    ],
)
def test_every_form_names_the_same_sets(tmp_path, valid):
    settings = {"config": write_lines(tmp_path / "a.toml", [valid])} if isinstance(valid, str) else {"valid": valid}
    assert sets_of(**settings) == [
        ("news", ("a.tsv",), None, {}),
        ("captions", ("b.en", "b.de"), None, {"prefix": "a=b, c: "}),
    ]
    config = TrainConfig(out="x", **settings)
    assert TrainConfig(**vars(config)) == config


def test_files_stay_files_whatever_their_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("lang=de.tsv", "a,b.tsv"):
        (tmp_path / name).touch()
    for paths in (("a.en", "a.de"), ("lang=de.tsv",), ("data/lang=de/a.tsv",), ("file:///a.tsv?b=c,d",)):
        assert sets_of(valid=paths) == [("", paths, None, {})]
    assert sets_of(valid=["dev.tsv", "back=a,b.tsv", "back.columns=de,en"], columns=["en", "de"]) == [
        ("", ("dev.tsv",), ("en", "de"), {}),
        ("back", ("a,b.tsv",), ("de", "en"), {}),
    ]


@pytest.mark.parametrize(
    ("valid", "cause"),
    [
        (["news="], "news needs its files"),
        (["news=a", "news=b"], "Two validation sets are named news"),
        (["news.prefix=a", "news=b"], "must follow news=FILE"),
        (["news=a", "news.columns=en"], "two different columns"),
        ([{"files": "a"}, {"files": "b"}], "b needs a name"),
        ([{"name": "news", "train": "a"}], "needs its files"),
        ({"news": {"files": "a", "prefx": ""}}, "Did you mean 'prefix'"),
        ({"news": 3}, "files can't be 3"),
        ({"a/b": "a"}, "can't be named 'a/b'"),
    ],
)
def test_sets_that_cannot_be_followed_are_refused(valid, cause):
    with pytest.raises(TransformerError, match=cause):
        sets_of(valid=valid)


@pytest.fixture
def fine_tune(run_folder, tmp_path):
    """These settings have the shared run's recipe and data, so they reuse its compiled step."""
    recipe = {"optimizer": "muon", "batch_tokens": 1000, "dropout": 0, "weight_decay": 0.1, "steps": 2}
    files = {name: run_folder.parent / f"{name}.tsv" for name in ("train", "valid")}
    return SMALL | recipe | files | {"init_from": run_folder, "out": tmp_path / "run", "valid_every": 1}


def validations(folder):
    return [line for line in metrics(folder) if "valid_loss" in line]


def test_step_0_is_the_initial_model_on_each_sets_own_task(fine_tune, model, cli, monkeypatch):
    monkeypatch.setattr(logging.MetricsLogger, "draw", DRAW)
    labels = []
    monkeypatch.setattr("matplotlib.axes.Axes.legend", lambda axes: labels.append(axes.get_legend_handles_labels()[1]))
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    file = fine_tune.pop("valid")
    sets = [f"news={file}", f"asked={file}", "asked.prefix=she ", f"back={file}", "back.columns=2,1"]
    status, _, stderr = cli("train", *flags(fine_tune | {"steps": 1}), "--valid", *sets)
    assert status == 0

    start, last = validations(fine_tune["out"])
    assert start["step"] == 0
    assert (start["valid_loss"], start["valid_bleu"]) == (start["valid_loss/news"], start["valid_bleu/news"])
    sources, targets = zip(*PAIRS, strict=True)
    prompts = {"news": (sources, targets, ""), "asked": (sources, targets, "she "), "back": (targets, sources, "")}
    for name, (inputs, references, prefix) in prompts.items():
        loss = -sum(model.score(inputs, references, prefix=prefix)) / sum(
            map(len, model.tokenizer.encode_target(references))
        )
        outputs = model.translate(inputs, beam=1, prefix=prefix)
        bleu = sacrebleu.corpus_bleu(outputs, [references], tokenize="13a" if name == "back" else "zh").score
        assert (start[f"valid_loss/{name}"], start[f"valid_bleu/{name}"]) == pytest.approx((loss, bleu), rel=1e-4)
        (row,) = [
            row
            for row in stderr.partition("to the best checkpoint (step 1)")[2].splitlines()
            if row.startswith(f"  {name} ")
        ]
        assert f"{start[f'valid_bleu/{name}']:6.2f} → {last[f'valid_bleu/{name}']:6.2f}" in row
    assert checkpoints.read_record(fine_tune["out"], 1)["score"] == last["valid_bleu/news"]
    assert labels[-1] == list(prompts)


@pytest.mark.parametrize(("later", "warns"), [((2, 19), True), ((2, 21), False), ((0.5, 20), False), ((1, 20), True)])
@pytest.mark.slow
def test_step_0s_scores_survive_a_restart_and_are_never_the_best_checkpoint(
    fine_tune, monkeypatch, capfd, later, warns
):
    found = iter([(1, 20), (3, 10), later])
    monkeypatch.setattr(loop, "validate", lambda *_: ValidationResult(*next(found), []))
    settings = fine_tune | {"patience": 1}
    assert not transformer.train(settings | {"time_limit": 1e-9}).finished
    assert "no checkpoint beat the initial model" in capfd.readouterr().err
    assert transformer.train(settings).step == 2
    stderr = capfd.readouterr().err
    assert ("no checkpoint beat the initial model" in stderr, "Decoding will use step 2" in stderr) == (warns, True)
    logged = [(line["step"], line["valid_bleu"]) for line in validations(fine_tune["out"])]
    assert logged == [(0, 20), (1, 10), (2, later[1])]


def test_step_0_is_validated_again_until_a_checkpoint_fixes_the_scoring_settings(fine_tune, monkeypatch):
    found = iter([30, 20])
    monkeypatch.setattr(loop, "validate", lambda *_: ValidationResult(1, next(found), []))
    settings = fine_tune | {"valid_every": 2, "time_limit": 1e-9}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TrainState, "step", lambda *_: 1 / 0)
        transformer.train(settings | {"bleu_lines": 5})
    transformer.train(settings)
    assert [(line["step"], line["valid_bleu"]) for line in validations(fine_tune["out"])] == [(0, 20)]
    file = str(fine_tune["valid"])
    for cause, change in {
        "--bleu-lines was": {"bleu_lines": 5},
        "list of validation sets": {"valid": [file, f"more={file}"]},
        "validation sets has changed": {"valid": {"files": file, "prefix": "a"}},
    }.items():
        with pytest.raises(TransformerError, match=cause):
            transformer.train(settings | change)


def test_an_untrained_model_is_scored_but_not_decoded_and_a_split_comes_first(tmp_path, monkeypatch):
    monkeypatch.delattr(Translator, "translate")
    monkeypatch.setattr(loop.TrainLoop, "run", lambda *_: 1)
    data = write_corpus(tmp_path)
    folder = transformer.train(
        SMALL | data | {"valid": {"dev": data["valid"]}, "valid_split": 30, "out": tmp_path}
    ).folder
    (line,) = metrics(folder)
    assert (line["step"], line["valid_bleu"]) == (0, 0)
    assert 5 < line["valid_loss"] == line["valid_loss/held_out"] != line["valid_loss/dev"]


def test_a_run_from_an_old_release_gets_no_step_0(fine_tune, monkeypatch, capfd):
    monkeypatch.setattr(loop, "validate", lambda *_: ValidationResult(1, 20, []))
    folder = transformer.train(fine_tune | {"time_limit": 1e-9}).folder
    released = checkpoints.read_record(ROOT / "tests/storage/fixtures/version_1/run", 60)["progress"]
    progress = checkpoints.read_record(folder, 1)["progress"]
    checkpoints.update_record(folder, 1, {"progress": {name: progress[name] for name in released}})
    write_lines(folder / "metrics.jsonl", map(json.dumps, metrics(folder)[1:]))
    capfd.readouterr()
    transformer.train(fine_tune)
    assert [line["step"] for line in validations(folder)] == [1, 2]
    assert "step 0" not in capfd.readouterr().err.lower()


def test_a_set_has_its_own_languages(tmp_path):
    fairseq.write_folder("nllb", tmp_path)
    file = write_lines(tmp_path / "a.tsv", ["The house is small.\t我们买书。"])
    languages = {"source_language": "en", "target_language": "zho_Hans"}
    settings = languages | {"init_from": tmp_path, "train": file, "out": tmp_path / "run"}

    def sets(target):
        back = {"files": file, "columns": [2, 1], "source_language": "zho_Hans", "target_language": target}
        config = TrainConfig(**settings, valid={"there": file, "back": back})
        with draft_run(RunSpec.resolve(vars(config)), AVX2) as run:
            starts = [[side.tokens[0] for side in (each.store.source, each.store.target)] for each in run.validations]
            codes = [list(map(run.model.tokenizer.piece, ids)) for ids in starts]
            return codes, [each.bleu.tokenizer_signature for each in run.validations]

    assert sets("en") == ([["eng_Latn", "zho_Hans"], ["zho_Hans", "eng_Latn"]], ["zh", "13a"])
    with pytest.raises(TransformerError, match=r"validation set back .*eng_Latn"):
        sets("eng_Latm")


@pytest.mark.parametrize(
    ("settings", "best_by"), [({"task": "summarize"}, "rougeL"), ({"best_by": "exact"}, "exact"), ({}, "bleu")]
)
def test_the_task_or_best_by_chooses_the_metric(fine_tune, capfd, settings, best_by):
    folder = transformer.train(fine_tune | settings | {"steps": 1}).folder
    last = validations(folder)[-1]
    assert checkpoints.read_record(folder, 1)["score"] == last[f"valid_{best_by}"]
    assert ("ROUGE-L" in capfd.readouterr().err) == ("valid_rouge2" in last) == (best_by != "bleu")
    if best_by == "exact":
        outputs = transformer.load(folder, precision="float32", devices=2).translate([a for a, _ in PAIRS], beam=1)
        correct = sum(output == target for output, (_, target) in zip(outputs, PAIRS, strict=True))
        assert last["valid_exact"] == pytest.approx(100 * correct / len(PAIRS))
        assert last["valid_exact"] <= last["valid_rougeL"] <= last["valid_rouge1"] <= 100
