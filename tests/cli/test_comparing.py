"""`evaluate --baseline`."""

import json
import random
import re
import subprocess
import sys

import pytest

from tests.support.runs import SOURCES, TARGETS, write_lines


def spoilt(seed, share):
    chance = random.Random(seed)
    return [" ".join(word for word in line.split() if chance.random() > share) or "so" for line in SOURCES[:40]]


@pytest.fixture
def files(tmp_path):
    return lambda *texts: [write_lines(tmp_path / str(place), lines) for place, lines in enumerate(texts)]


@pytest.fixture
def compare(cli, files):
    def compare(*texts):
        new, old, *references = files(*texts)
        arguments = "--hypotheses", new, "--baseline", old, "--reference", *references
        return json.loads(cli("evaluate", *arguments, "--json", "--confidence")[1])

    return compare


def test_it_equals_sacrebleus_command(compare, files):
    texts = spoilt(0, 0.15), spoilt(1, 0.2), SOURCES[:40], spoilt(2, 0.1)
    ours, (new, old, *references) = compare(*texts), files(*texts)
    command = [sys.executable, "-m", "sacrebleu", *references, "-i", old, new, "-m", "bleu", "chrf", "--paired-bs"]
    # Its JSON can't hold chrF's float32 numbers.
    table = subprocess.check_output([*command, "-f", "latex", "-w", "4", "--quiet"], encoding="utf-8")
    cells = re.findall(r"([\d.]+) \([\d.]+ \S+ ([\d.]+)\)", table)
    for key, (score, interval) in zip(("baseline_bleu", "baseline_chrf", "bleu", "chrf"), cells, strict=True):
        found = ours[key], ours[f"{key}_confidence"]["plus_minus"]
        assert found == pytest.approx((float(score), float(interval)), abs=1e-4)
    p_values = [ours["bleu_p_value"], ours["chrf_p_value"]]
    assert [f"{p:.4f}" for p in p_values] == re.findall(r"p = (0\.\d{4})", table)
    assert min(p_values) > 0.002


def test_a_system_does_not_differ_from_its_copy(compare):
    scores = compare(spoilt(0, 0.2), [line + " " for line in spoilt(0, 0.2)], SOURCES[:40])
    assert (scores["bleu_p_value"], scores["chrf_p_value"]) == (1, 1)


def test_a_line_without_a_reference_leaves_both_systems(compare):
    texts = spoilt(0, 0.15), spoilt(1, 0.2), SOURCES[:40], ["", *spoilt(2, 0.1)[1:]]
    longer = [[first, *lines] for first, lines in zip(("a cat", "a dog", "", " "), texts, strict=True)]
    assert compare(*longer) == compare(*texts)


def test_a_baseline_of_another_length_is_refused_before_the_model_is_read(cli, files):
    pairs, old = files(["a\tb", "c\td"], ["b"])
    status, _, stderr = cli("evaluate", "--model", "absent", "--input", pairs, "--baseline", old)
    assert (status, f"{old} has 1 lines" in stderr) == (2, True)


@pytest.mark.slow
def test_a_model_is_compared_on_a_file_of_pairs(cli, files, run_folder):
    pairs, old = files(map("\t".join, zip(SOURCES[:20], TARGETS[:20], strict=True)), TARGETS[20:40])
    printed = cli("evaluate", "--model", run_folder, "--devices", 2, "--input", pairs, "--baseline", old)[1]
    _, ours, word, theirs, *p_value = printed.split()[:7]
    assert (float(ours) > float(theirs), word, p_value) == (True, "baseline", ["p", "=", "0.001"])
