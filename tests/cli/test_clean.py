import json
import os
import random
import threading

import pyarrow as arrow
import pytest
from pyarrow import parquet

from tests.support.noise import GOOD, noise, noisy_pairs
from tests.support.runs import write_lines
from transformer.cleaning import clean as clean_module
from transformer.errors import TransformerError
from transformer.files import lock_output
from transformer.formats.detect import read_pairs


def write_pairs(path, pairs):
    return write_lines(path, map("\t".join, pairs))


def rows(path):
    return [tuple(line.split("\t")) for line in path.read_bytes().decode().split("\n")[:-1]]


@pytest.fixture
def clean(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pairs(tmp_path / "pairs.tsv", GOOD)

    def run(*arguments):
        defaults = {"--input": "pairs.tsv", "--output": "kept.tsv", "--rejected": "rejected.tsv"}
        return cli("clean", *(x for item in defaults.items() if item[0] not in arguments for x in item), *arguments)

    return run


def test_every_pair_goes_to_one_file_in_order(clean, tmp_path):
    write_pairs(tmp_path / "pairs.tsv", [*noisy_pairs(5), ("", ""), ("Nothing follows.", "")])
    status, out, err = clean("--json")
    rejected = [(*pair, reason) for reason, pairs in noise(5).items() for pair in pairs]
    assert (status, err) == (0, "")
    assert rows(tmp_path / "kept.tsv") == GOOD
    assert rows(tmp_path / "rejected.tsv") == [*rejected, ("Nothing follows.", "", "empty")]
    report = json.loads(out)
    assert (report["read"], report["kept"], report["rejected"], report["reasons"]["copy"]) == (641, 600, 41, 5)
    assert (report["source_language"], report["target_language"]) == ("en", "zh")
    table = [line.split(None, 3) for line in clean()[1].splitlines()]
    assert ["swapped", "5", "0.8%", " → ".join(noise(5)["swapped"][0])] in table
    assert ["kept", "600", "93.6%", " → ".join(GOOD[0])] in table


def test_a_ratio_that_was_not_fitted_is_not_reported(clean, tmp_path):
    write_pairs(tmp_path / "pairs.tsv", GOOD[:10])
    assert clean()[1].splitlines()[0] == "en (Latn) → zh (Hani)."
    assert json.loads(clean("--json")[1])["length_ratio"] is None


def test_tabs_and_line_breaks_become_spaces(clean, tmp_path):
    records = [{"zh": target, "en": source} for source, target in GOOD]
    records[3]["en"] = GOOD[3][0].replace(" ", "\t", 1).replace(" ", "\r\n", 1)
    write_lines(tmp_path / "pairs.jsonl", map(json.dumps, records))
    status, _, err = clean("--input", "pairs.jsonl", "--columns", "en", "zh")
    assert status == 0 and "in 1 pair they became spaces" in err
    assert rows(tmp_path / "kept.tsv") == GOOD


def test_excluded_files_hold_pairs_or_lines_of_either_side(clean, tmp_path):
    (tmp_path / "gbk.tsv").write_bytes((tmp_path / "pairs.tsv").read_text("utf-8").encode("gbk"))
    write_lines(tmp_path / "test.en", [GOOD[0][0].lower().replace(".", " ."), ""])
    (tmp_path / "test.zh").write_bytes(GOOD[1][1].encode("gbk"))
    write_pairs(tmp_path / "test.txt", [(GOOD[2][1], "Another source.", "A note.")])
    write_lines(tmp_path / "test.csv", ["id,en,zh", f"1,Another source.,{GOOD[3][1]}"])
    write_lines(tmp_path / "test.jsonl", [json.dumps({"id": "a", "en": GOOD[4][0], "zh": "别的。"})])
    write_lines(tmp_path / "test.po", [f'msgid "{GOOD[5][0]}"', 'msgstr "别的。"'])
    excluded = sorted(tmp_path.glob("test.*"))
    assert clean("--input", "gbk.tsv", "--encoding", "gbk", "--exclude", *excluded)[0] == 0
    assert rows(tmp_path / "rejected.tsv") == [(*pair, "excluded") for pair in GOOD[:6]]


def test_a_pipe_is_read_once_and_a_device_is_not_replaced(clean, tmp_path):
    os.mkfifo(tmp_path / "in")
    os.mkfifo(tmp_path / "out")
    threading.Thread(target=write_pairs, args=(tmp_path / "in", GOOD + GOOD[:1]), daemon=True).start()
    rejected = []
    reader = threading.Thread(target=lambda: rejected.extend(rows(tmp_path / "out")), daemon=True)
    reader.start()
    assert clean("--input", "in", "--rejected", "out")[0] == 0
    reader.join(10)
    assert rows(tmp_path / "kept.tsv") == GOOD and rejected == [(*GOOD[0], "duplicate")]
    assert (tmp_path / "out").is_fifo()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--output pairs.tsv", "is also the input"),
        ("--rejected link.tsv", "is also the input"),
        ("--exclude kept.tsv", "is also the input"),
        ("--rejected ./kept.tsv", "must be different files"),
        ("--rejected nowhere/rejected.tsv", "--rejected must be a file in a folder that exists"),
        ("--output kept.po", "can't be written as .po"),
        ("--rejected rejected.xlsx.gz", "compressed already"),
        ("--skip typo", "--skip takes one or more of"),
        ("--output -", "must name a file"),
        ("--exclude missing.txt", "no such file"),
        ("--exclude blank.tsv", "has no text"),
        ("--input blank.tsv", "the corpus is empty"),
        ("--input broken.tsv", "line 601"),
        ("--columns 2 2", "two different columns"),
        ("--prefix hello", "--prefix needs a model"),
        ("--target-language nonsense!", "a language's code"),
        ("--source-language zh --target-language en", "its sources seem to be in en"),
        ("--source-language fr", "its sources seem to be in en"),
    ],
)
def test_a_refusal_changes_no_file(clean, tmp_path, arguments, message):
    write_lines(tmp_path / "kept.tsv", ["An earlier result."])
    write_lines(tmp_path / "blank.tsv", [" "])
    write_pairs(tmp_path / "broken.tsv", [*GOOD, ("One cell.",)])
    (tmp_path / "link.tsv").symlink_to("pairs.tsv")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, out, err = clean(*arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_failure_half_way_leaves_the_old_outputs(clean, tmp_path, monkeypatch):
    def failing(pairs, *arguments):
        yield [next(pairs), next(pairs)], ["", "copy"]
        raise TransformerError("pairs.tsv: changed while it was being read.")

    write_lines(tmp_path / "kept.tsv", ["An earlier result."])
    monkeypatch.setattr(clean_module, "apply_filters", failing)
    assert clean()[0] == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept.tsv", "pairs.tsv"]
    assert rows(tmp_path / "kept.tsv") == [("An earlier result.",)]


@pytest.mark.slow
def test_a_model_finds_misaligned_pairs(clean, tmp_path, run_folder):
    rng = random.Random(0)
    misaligned = [(source, rng.choice(GOOD[:400])[1]) for source, _ in GOOD[400:]]
    write_pairs(tmp_path / "pairs.tsv", GOOD[:400] + misaligned)
    flags = "--model", run_folder, "--precision", "float32", "--devices", 2
    status, out, err = clean(*flags, "--target-language", "zh", "--json")
    kept = set(rows(tmp_path / "kept.tsv"))
    assert status == 0 and "Warning" not in err and json.loads(out)["reasons"]["misaligned"] > 100
    assert len(kept & set(GOOD)) >= 0.95 * 400 and len(kept & set(misaligned)) <= 0.2 * 200

    write_pairs(tmp_path / "pairs.tsv", misaligned)
    status, _, err = clean(*flags)
    assert status == 2 and "--model can tell only" in err


RECORDS = [{"id": number, "en": source, "zh": target} for number, (source, target) in enumerate(GOOD[:40] + GOOD[:1])]


@pytest.mark.parametrize(
    "suffix", [".jsonl", ".jsonl.gz", ".json", ".csv.xz", ".tsv", ".tsv.zip", ".parquet", ".xlsx", ".txt.bz2"]
)
def test_the_outputs_suffix_chooses_its_format_and_other_fields_stay(clean, tmp_path, suffix):
    write_lines(tmp_path / "pairs.jsonl", map(json.dumps, RECORDS))
    assert clean("--input", "pairs.jsonl", "--output", f"kept{suffix}", "--rejected", f"rejected{suffix}")[0] == 0
    assert list(read_pairs([f"kept{suffix}"]).rows) == GOOD[:40]
    ids = read_pairs([f"kept{suffix}"], ["zh"], source_template="{id}").rows
    assert [int(number) for number, _ in ids] == list(range(40))
    assert list(read_pairs([f"rejected{suffix}"], ["reason"], source_template="{id}").rows) == [("40", "duplicate")]


def test_records_keep_their_types_and_nesting(clean, tmp_path):
    records = [{"id": [n, None], "translation": {"en": en, "zh": zh}} for n, (en, zh) in enumerate(GOOD[:40])]
    write_lines(tmp_path / "pairs.jsonl", map(json.dumps, records))
    clean("--input", "pairs.jsonl", "--output", "kept.jsonl")
    assert list(map(json.loads, (tmp_path / "kept.jsonl").read_bytes().splitlines())) == records
    table = arrow.Table.from_pylist(RECORDS).append_column("when", arrow.array(range(41), arrow.timestamp("ns")))
    parquet.write_table(table, "pairs.parquet")
    clean("--input", "pairs.parquet", "--output", "kept.parquet")
    assert parquet.read_table("kept.parquet").equals(table.slice(0, 40))


@pytest.mark.parametrize("row", ["{1}\t{2}\tCC BY", "{0}\t{1}\t9{0}\t{2}"])
def test_tsv_without_a_header_keeps_its_layout(clean, tmp_path, row):
    write_lines(tmp_path / "pairs.tsv", [row.format(number, *pair) for number, pair in enumerate(GOOD[:40])])
    assert clean()[0] == 0
    assert (tmp_path / "kept.tsv").read_bytes() == (tmp_path / "pairs.tsv").read_bytes()


def test_the_languages_choose_the_columns(clean, tmp_path):
    write_lines(tmp_path / "pairs.jsonl", (json.dumps({"zh": zh, "en": en}) for en, zh in GOOD[:40]))
    assert clean("--input", "pairs.jsonl", "--source-language", "en", "--target-language", "zh")[0] == 0
    assert rows(tmp_path / "kept.tsv") == GOOD[:40]


def test_skip_turns_a_rule_off(clean, tmp_path):
    write_pairs(tmp_path / "pairs.tsv", [*GOOD[:40], GOOD[0], ("Nothing follows.", "")])
    report = json.loads(clean("--skip", "duplicate", "length", "--json")[1])
    assert (report["kept"], report["reasons"]["empty"], "duplicate" in report["reasons"]) == (41, 1, False)


@pytest.mark.parametrize("held", ["kept.tsv", "rejected.tsv"])
def test_a_second_writer_is_refused_and_a_users_partial_file_stays(clean, tmp_path, held):
    mine = write_lines(tmp_path / f"{held}.partial", ["Mine."])
    with lock_output(held):
        status, _, err = clean()
    assert (status, "another command is writing" in err, (tmp_path / held).exists()) == (2, True, False)
    assert (clean()[0], mine.read_text()) == (0, "Mine.\n")
