import json
import shutil

import pytest

import transformer
from tests.support.noise import GOOD, noisy_pairs
from tests.support.runs import SMALL, flags, write_lines
from transformer.cleaning.filters import warn_if_noisy
from transformer.data.corpus import PairCounts, PairsInMemory
from transformer.errors import TransformerError


@pytest.fixture
def train(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "noisy.tsv", map("\t".join, noisy_pairs(30)))
    write_lines(tmp_path / "test.zh", [target for _, target in GOOD[100:110]])
    return lambda *arguments: cli("train", *flags(SMALL), "--train", "noisy.tsv", "--out", "run", *arguments)


def stored(folder):
    return {path.name: path.read_bytes() for path in (folder / "data").iterdir() if path.name != "manifest.json"}


def test_noise_is_warned_of_and_dropped_only_when_asked(train, cli, tmp_path):
    status, _, err = train("--prepare-only")
    assert status == 0 and "kept 840." in err and "about 29% of the pairs look like noise" in err
    status, _, err = train("--prepare-only", "--exclude", "test.zh")
    assert status == 0 and "kept 830; skipped 10 that overlap with --exclude." in err and "look like noise" in err
    status, _, err = train("--prepare-only", "--exclude", "test.zh", "--clean")
    assert status == 0 and "read 840 pairs, kept 590" in err and "30 with a copied source" in err
    assert "look like noise" not in err

    assert cli("clean", "--input", "noisy.tsv", "--output", "kept.tsv", "--exclude", "test.zh")[0] == 0
    status, _, err = cli("train", *flags(SMALL), "--train", "kept.tsv", "--out", "other", "--prepare-only")
    assert status == 0 and "look like noise" not in err
    assert stored(tmp_path / "run") == stored(tmp_path / "other")


def test_a_split_is_taken_from_the_clean_pairs(train, tmp_path):
    assert train("--prepare-only", "--clean", "--valid-split", 50)[0] == 0
    held_out = [
        tuple(json.loads(line).values()) for line in (tmp_path / "run/held_out.jsonl").read_bytes().splitlines()
    ]
    assert len(held_out) == 50 and set(held_out) <= set(GOOD)


def test_each_corpus_is_cleaned_in_its_own_languages(tmp_path, capfd):
    path = write_lines(tmp_path / "both.tsv", map("\t".join, GOOD[:100] + [pair[::-1] for pair in GOOD[100:300]]))
    corpora = [{"train": path, "source_language": a, "target_language": b} for a, b in (("en", "zh"), ("zh", "en"))]
    transformer.train(SMALL | {"corpus": corpora, "out": tmp_path / "run", "clean": True, "prepare_only": True})
    err = capfd.readouterr().err
    assert "kept 100; skipped 200 with swapped sides" in err and "kept 200; skipped 100 with swapped sides" in err
    assert err.count("most of the pairs were left out") == 1 and "as en (Latn) → zh (Hani)" in err


def test_excluding_no_file_is_refused(train):
    status, _, err = train("--prepare-only", "--exclude")
    assert status == 2 and "--exclude takes one file or more" in err


def test_excluding_everything_is_refused(tmp_path):
    sources = write_lines(tmp_path / "test.en", [source for source, _ in GOOD[:20]])
    with pytest.raises(TransformerError, match=r"no pair is left to train on\. Skipped 20 that overlap"):
        transformer.train(SMALL | {"out": tmp_path / "run", "exclude": sources}, pairs=GOOD[:20])


def test_a_task_within_one_language_is_not_warned_of():
    pairs = [(source, source if number % 2 else source.replace("the", "a")) for number, (source, _) in enumerate(GOOD)]
    counts = PairCounts()
    assert list(warn_if_noisy(PairsInMemory(pairs), pairs, counts)) == pairs and not counts.warnings


@pytest.mark.slow
def test_a_run_resumes_only_with_the_same_cleaning(train, tmp_path):
    assert train("--steps", 2, "--clean", "--exclude", "test.zh", "--target-language", "zh")[0] == 0
    before = stored(tmp_path / "run")
    assert "--clean was True and is now False" in train("--steps", 3, "--no-clean", "--exclude", "test.zh")[2]
    assert "the text of --exclude has changed" in train("--steps", 3, "--clean", "--exclude", "noisy.tsv")[2]
    (tmp_path / "test.zh").rename(tmp_path / "moved.zh")
    assert "Reusing the prepared data" in train("--steps", 3, "--clean", "--exclude", "moved.zh")[2]
    shutil.rmtree(tmp_path / "run/data")
    assert train("--steps", 4, "--clean", "--exclude", "moved.zh")[0] == 0
    assert stored(tmp_path / "run") == before
