"""`evaluate`: ROUGE and exact match, and the reading of records."""

import json
import random
import shutil

import numpy as np
import pytest
from rouge_score.rouge_scorer import RougeScorer

from tests.support.runs import SOURCES, TARGETS, write_lines
from transformer.evaluation import RougeTokenizer

ROUGE = ("rouge1", "rouge2", "rougeL")


@pytest.fixture
def evaluate(cli, tmp_path):
    def evaluate(outputs, *references, more=("--metrics", "rouge", "exact")):
        hypotheses, *files = (write_lines(tmp_path / str(n), lines) for n, lines in enumerate((outputs, *references)))
        return json.loads(cli("evaluate", "--hypotheses", hypotheses, "--reference", *files, "--json", *more)[1])

    return evaluate


def spoilt(seed, share):
    chance = random.Random(seed)
    return [" ".join(word for word in line.split() if chance.random() > share) or "so" for line in SOURCES[:200]]


def test_on_ascii_it_equals_rouge_scores_default(evaluate):
    outputs, references = [*spoilt(0, 0.3), "It's 3.5% of_the A-Team!", ""], [*SOURCES[:200], "it s 3 5 team", "a"]
    expected = [RougeScorer(ROUGE).score(*pair) for pair in zip(references, outputs, strict=True)]
    scores = evaluate(outputs, references)
    assert list(scores) == [*ROUGE, "exact"]
    for name in ROUGE:
        assert scores[name] == pytest.approx(100 * np.mean([each[name].fmeasure for each in expected]))


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("我用iPhone１５，好。", "我 用 iphone15 好"),
        ("コーヒーを・飲む", "コ ー ヒ ー を 飲 む"),
        ("Cafe\u0301 für Straße", "café für strasse"),
        ("Привет, мир! 안녕 하세요 ❤️", "привет мир 안녕 하세요"),
        ("हिन्दी भाषा", "हिन्दी भाषा"),
        ("กินข้าว", "กิ น ข้ า ว"),
    ],
)
def test_no_script_is_dropped(text, tokens):
    assert RougeTokenizer().tokenize(text) == tokens.split()


def test_chinese_is_scored_by_characters(evaluate):
    # Four of the five characters are shared, and two of the four bigrams.
    assert evaluate(["我们买新书。"], ["我们卖新书。"]) == pytest.approx(
        {"rouge1": 80, "rouge2": 50, "rougeL": 80, "exact": 0}
    )


def test_any_reference_may_match_exactly(evaluate):
    scores = evaluate([" Paris ", "cafe\u0301", "rome", "Oslo"], ["Paris", "x", "Rome", ""], ["", "café", "y", "Bern"])
    assert (scores["exact"], scores["rouge1"]) == (50, 75)


def test_intervals_and_p_values_follow_the_binomial_distribution(evaluate, tmp_path):
    references = ["yes"] * 400

    def compare(baseline):
        more = "--metrics", "exact", "rouge", "--confidence", "--baseline", write_lines(tmp_path / "old", baseline)
        return evaluate(["yes"] * 200 + ["no"] * 200, references, more=more)

    close, far = compare(["no"] * 204 + ["yes"] * 196), compare(["yes"] * 150 + ["no"] * 250)
    assert close["exact_confidence"]["plus_minus"] == pytest.approx(196 * (0.25 / 400) ** 0.5, rel=0.1)
    assert (close["baseline_exact"], close["baseline_rougeL"], close["rouge2_p_value"]) == (49, 49, 1)
    assert close["exact_p_value"] > 0.2 > 0.002 > far["exact_p_value"] == far["rouge1_p_value"]


@pytest.mark.parametrize(("task", "more"), [("translate", []), ("summarize", ROUGE), ("generate", [*ROUGE, "exact"])])
def test_the_task_chooses_the_default_metrics(evaluate, task, more):
    scores = evaluate(TARGETS[:3], TARGETS[:3], more=("--task", task))
    assert list(scores) == [*more, "bleu", "signature", "chrf", "chrf_signature"]


def test_scores_are_printed_by_name_and_a_setting_without_its_metric_is_refused(cli, tmp_path):
    file = write_lines(tmp_path / "a", ["one two"])
    arguments = "evaluate", "--hypotheses", file, "--reference", file, "--metrics"
    printed = cli(*arguments, "exact", "rouge")[1].splitlines()
    assert printed == ["exact match 100.00", "ROUGE-1 100.00", "ROUGE-2 100.00", "ROUGE-L 100.00"]
    for more, cause in {
        (): "--metrics takes",
        ("comet",): "--metrics can't be",
        ("rouge", "--tokenize", "zh"): "BLEU",
    }.items():
        status, _, stderr = cli(*arguments, *more)
        assert (status, cause in stderr) == (2, True)


def write_records(path, records):
    return write_lines(path, map(json.dumps, records))


CHAT = [{"role": "user", "content": "List two pets."}, {"role": "assistant", "content": "a cat\na dog"}]


@pytest.mark.parametrize(
    "record",
    [
        {"id": "a1", "instruction": "List two", "input": "pets", "output": "a cat\na dog"},
        {"question": "Which pets?", "context": "I have two.", "answer": "a cat\na dog"},
        {"messages": CHAT},
        {"en": "Two pets.", "fr": "a cat\na dog"},
        {"only": "a cat\na dog"},
    ],
    ids=lambda record: "-".join(record),
)
def test_a_decoded_table_is_scored_by_its_added_column_against_the_target(cli, tmp_path, record):
    reference = write_records(tmp_path / "test.jsonl", [record] * 4)
    new, old = (
        write_records(tmp_path / name, [record | {"translation": text, "flags": []} for text in texts])
        for name, texts in {"new.jsonl": ["a cat\na dog"] * 3 + ["no"], "old.jsonl": ["a cat a dog"] * 4}.items()
    )
    arguments = "--hypotheses", new, "--baseline", old, "--reference", reference, "--metrics", "exact", "rouge"
    scores = json.loads(cli("evaluate", *arguments, "--json")[1])
    assert [scores[key] for key in ("exact", "rougeL", "baseline_exact", "baseline_rougeL")] == [75, 75, 0, 100]


def test_the_column_of_output_is_never_guessed(cli, tmp_path):
    reference = write_lines(tmp_path / "ref.txt", ["Ja, bitte."])
    table = write_lines(tmp_path / "out.tsv", ["Yes, please.\tJa, bitte."])
    arguments = "evaluate", "--hypotheses", table, "--reference", reference, "--metrics", "exact"
    status, _, stderr = cli(*arguments)
    assert (status, "--columns" in stderr) == (2, True)
    assert cli(*arguments, "--columns", 2)[1] == "exact match 100.00\n"
    # The file had a column `translation` of its own, so decoding numbered the new ones.
    both = write_lines(tmp_path / "out.csv", ["source,translation,translation_2,flags_2", "Yes.,Ja.,Nein.,"])
    assert cli("evaluate", "--hypotheses", both, "--reference", both, "--metrics", "exact")[1] == "exact match 0.00\n"


def test_a_model_gets_the_sources_that_its_task_and_its_template_give(cli, run_folder, tmp_path, monkeypatch):
    """The model is replaced by an echo, so an exact match shows what it was given."""
    monkeypatch.setattr("transformer.cli.evaluate._translate", lambda _, __, lines: seen.extend(lines) or lines)
    run, seen = shutil.copytree(run_folder, tmp_path / "run"), []

    def evaluate(path, *more):
        status, printed, stderr = cli("evaluate", "--model", run, "--devices", 2, "--input", path, "--json", *more)
        assert status == 0, stderr
        return json.loads(printed)

    records = write_records(tmp_path / "a.jsonl", [{"a": "One", "b": "two", "answer": "two\nOne"}])
    assert evaluate(records, "--source-template", r"{b}\n{a}", "--task", "generate")["exact"] == 100
    config = json.loads((run / "config.json").read_text())
    config["usage"] |= {"source_template": r"{b}\n{a}", "options": config["usage"]["options"] | {"task": "summarize"}}
    (run / "config.json").write_text(json.dumps(config))
    assert evaluate(records, "--reference", records)["rougeL"] == 100
    evaluate(
        write_records(tmp_path / "b.jsonl", [{"gist": "It rained.", "piece": "It rained all day, and all night."}])
    )
    assert seen[-1] == "It rained all day, and all night."


def test_a_prefix_names_the_columns_that_are_decoded_and_scored(cli, run_folder, tmp_path):
    pairs = list(zip(SOURCES[:20], TARGETS, strict=False))
    in_order = write_lines(tmp_path / "pairs.tsv", map("\t".join, pairs))
    records = [json.dumps({"de": target, "fr": "rien", "en": source}) for source, target in pairs]
    named = write_lines(tmp_path / "pairs.jsonl", records)
    model = "--model", run_folder, "--max-source-length", 64, "--prefix", "translate English to German: "
    found, expected = (cli("evaluate", *model, "--json", "--input", path)[1] for path in (named, in_order))
    assert json.loads(found) == json.loads(expected)
    assert "reading its column en" in cli("decode", *model, "--input", named)[2]
