import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import transformer
from tests.support.runs import ROOT, SOURCES, TARGETS, write_lines
from transformer.cli.decode import DecodeFlags
from transformer.cli.flags import parse
from transformer.cli.main import COMMANDS
from transformer.storage.checkpoints import read_item


@pytest.mark.parametrize("command", COMMANDS)
def test_help_names_values_in_words_and_not_in_pythons_types(cli, capfd, command):
    with pytest.raises(SystemExit, match="0"):
        cli(command, "--help")
    text = capfd.readouterr().out
    assert "--help" in text and not any(sign in text for sign in ("{None}", "STR", "INT", "SUPPRESS"))


def test_help_groups_the_flags_and_gives_each_presets_default(cli, capfd, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit):
        cli("train", "--help")
    group = capfd.readouterr().out.split("\nOptimisation:\n")[1].split("\n\n")[0]
    (line,) = (line for line in group.splitlines() if "--label-smoothing X" in line)
    assert line.endswith("(default: 0.2 for tiny; 0.1 for demo, small, base, big, --init-from)")


def test_values_may_follow_an_equals_sign_or_begin_with_a_dash():
    arguments = ["--model=m", "--protect_pattern=a", r"-\d+", "--prefix", "->", "--alpha", "-1e-1"]
    expected = {"model": "m", "protect_pattern": ("a", r"-\d+"), "prefix": "->", "alpha": -0.1}
    assert parse(DecodeFlags, "decode", [*arguments, "--forced-start=--x"]) == expected | {"forced_start": "--x"}


def test_help_needs_no_jax():
    script = f"""
import contextlib, sys
from transformer.cli.main import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert "jax" not in sys.modules
"""
    shown = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "--batch-tokens" in shown
    assert "--split-sentences" in shown


def test_version(cli):
    assert cli("--version")[:2] == cli("train", "--version")[:2] == (0, f"transformer {transformer.__version__}\n")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("translate", "not a command"),
        ("train", "--out"),
        ("train --out x --stpes 3", "--steps"),
        ("train --out x --steps many", "--steps can't be 'many'. It takes a whole number"),
        ("decode --model x --alpha high", "--alpha can't be 'high'. It takes a number"),
        ("decode --model x --precision f", "It takes one of auto"),
        ("train --out x --steps 0", "steps can't be 0. It takes a whole number that is at least 1 and below"),
        ("train --out x --train a --valid b --valid-split 5", "not both"),
        ("train --out x --train in\x1b[2J.tsv", "in\\x1b[2J.tsv: no file matches"),
        ("decode --model x --beam 65", "It takes a whole number that is at least 1 and at most 64."),
        ("decode --model x --top-p 2", "It takes a number that is above 0 and at most 1."),
        ("train --out x --preset huge", "huge"),
        ("train --out x --train a --train b", "List all its values after one --train"),
        ("train --out x --out y", "It takes one value"),
        ("decode --model a --model b", "after --ensemble"),
        ("train --out x --train absent.tsv", "absent.tsv: no such file"),
        ("train --out x --devices 99", "--devices"),
        ("train --out x --activation tanh", "tanh"),
        ("decode", "--model"),
        ("decode --model x --beam 0", "beam can't be 0"),
        ("decode --model x --input absent.txt", "absent.txt"),
        ("decode --model ./absent --input in.txt", "absent"),
        ("decode --model x --input in.txt --shard 0/2", "I from 1"),
        ("decode --model x --input in.txt --output no/folder", "--output"),
        ("decode --model x --no-sample --top-k 3", "--no-sample"),
        ("decode --model x --resume", "--input"),
        ("decode --model x --n-best 2", "jsonl"),
        ("evaluate --reference in.txt", "--hypotheses"),
        ("average --model . --output y", "not the folder"),
    ],
)
def test_a_mistake_is_a_plain_line_and_status_2(cli, tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "in.txt", ["a"])
    status, output, stderr = cli(*command.split())
    assert (status, output, stderr.count("\n")) == (2, "", 1)
    assert cause in stderr


GERMAN = [
    ["Das Haus ist sehr klein, sagt er.", "Morgen fahren wir an den See."],
    ["Das Haus ist klein, sagt er.", "Morgen fahren wir an das Meer."],
    ["Er sagt, das Haus ist sehr klein.", "Wir fahren morgen an den See."],
]


@pytest.mark.parametrize(
    ("texts", "tokenize"), [(GERMAN, "13a"), ([TARGETS[:30], TARGETS[:10] + TARGETS[40:60]], "zh")]
)
def test_evaluate_equals_sacrebleus_command(cli, tmp_path, texts, tokenize):
    output, *references = (write_lines(tmp_path / str(n), lines) for n, lines in enumerate(texts))
    ours = json.loads(cli("evaluate", "--hypotheses", output, "--reference", *references, "--json", "--confidence")[1])
    command = [sys.executable, "-m", "sacrebleu", *references, "-i", output, "-tok", tokenize, "-m", "bleu", "chrf"]
    bleu, chrf = json.loads(subprocess.check_output([*command, "-w", "6", "--confidence"]))
    assert (ours["bleu"], ours["chrf"]) == pytest.approx((bleu["score"], chrf["score"]), abs=1e-6)
    assert ours["signature"] == bleu["signature"]
    assert ours["bleu_confidence"]["plus_minus"] == pytest.approx(bleu["confidence_var"], abs=1e-5)


def bleu_of(cli, folder, outputs, *references):
    output, *paths = (write_lines(folder / str(n), lines) for n, lines in enumerate([outputs, *references]))
    _, printed, stderr = cli("evaluate", "--hypotheses", output, "--reference", *paths, "--json")
    return json.loads(printed), stderr


def test_japanese_is_scored_by_characters(cli, tmp_path):
    outputs, references = ["今日は雨が降っています。"], ["今日は雪が降っています。"]
    scores, _ = bleu_of(cli, tmp_path, outputs, references)
    # Of the 12 characters, the one wrong spoils 1, 2, 3 and 4 of the n-grams.
    assert scores["bleu"] == pytest.approx(100 * (11 / 12 * 9 / 11 * 7 / 10 * 5 / 9) ** 0.25)


def test_a_blank_reference_is_absent(cli, tmp_path):
    first = "the dog ran across the wide road"
    whole = [first, "the answer that she gave to us was yes"]
    scores, _ = bleu_of(cli, tmp_path, [first, "yes"], whole, ["a dog ran over the wide road", " "])
    assert scores["bleu"] == pytest.approx(100 * np.exp(1 - 16 / 8))  # All is right, but it is half as long.
    scores, stderr = bleu_of(cli, tmp_path, [first, "yes"], [first, ""])
    assert (scores["bleu"], "left out 1 of 2 lines" in stderr) == (pytest.approx(100), True)


def test_markup_does_not_earn_bleu_unseen(cli, tmp_path):
    assert "wrapped in tags" in bleu_of(cli, tmp_path, ["<p><b>xx yy</b></p>"], ["<p><b>It rains.</b></p>"])[1]
    subtitles = ROOT / "tests/formats/samples/talk.srt"
    status, _, stderr = cli("evaluate", "--hypotheses", subtitles, "--reference", subtitles, "--beam", 3)
    assert (status, "holds subtitles" in stderr, "not used: --beam" in stderr) == (2, True, True)


def test_an_int8_model_scores_and_a_blank_pair_is_flagged(cli, run_folder, model, tmp_path):
    pairs = write_lines(tmp_path / "pairs.tsv", [f" {SOURCES[0]}\t{TARGETS[0]}", "\t", f"{SOURCES[0]}\t"])
    flags = "--model", run_folder, "--devices", 2, "--precision", "int8", "--format", "jsonl"
    status, printed, stderr = cli("score", *flags, "--input", pairs)
    right, *blank = map(json.loads, printed.splitlines())
    assert (status, right["score"]) == (0, pytest.approx(model.score(SOURCES[:1], TARGETS[:1])[0], abs=0.2))
    assert [(each["score"], each["flags"]) for each in blank] == [(None, ["empty"])] * 2
    assert "empty on 2 (line 2, 3)" in stderr
    assert np.isnan(model.score(["", SOURCES[0]], ["", " "])).all()


def test_evaluate_and_score_a_model(cli, run_folder, tmp_path):
    sides = write_lines(tmp_path / "en", SOURCES[:20]), write_lines(tmp_path / "zh", TARGETS[:20])
    model = "--model", run_folder, "--devices", 2
    scores = json.loads(cli("evaluate", *model, "--input", sides[0], "--reference", sides[1], "--json")[1])
    assert scores["bleu"] > 80
    assert "tok:zh" in scores["signature"]
    assert scores["precision"] == "float32"
    pairs = [f"{SOURCES[0]}\t{TARGETS[0]}", f"{SOURCES[0]}\t{TARGETS[1]}", "", "a\t" + "猫 " * 3000]
    right, wrong, blank, too_long = map(
        float, cli("score", *model, "--input", write_lines(tmp_path / "p", pairs))[1].split()
    )
    assert wrong < right < 0
    assert np.isnan([blank, too_long]).all()


def test_average_is_the_mean(cli, run_folder, tmp_path):
    assert cli("average", "--model", run_folder, "--last", 2, "--output", tmp_path / "mean")[0] == 0
    folders = (run_folder, 160), (run_folder, 240), (tmp_path / "mean", 240)
    for a, b, mean in zip(*(jax.tree.leaves(read_item(*each, "params")) for each in folders), strict=True):
        np.testing.assert_allclose(mean, (a + b) / 2, atol=1e-7)
    assert transformer.load(tmp_path / "mean", devices=2).translate(SOURCES[:1])[0]
    assert cli("average", "--model", run_folder, "--output", tmp_path / "mean")[0] == 2
