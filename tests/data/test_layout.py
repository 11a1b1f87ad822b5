"""Which files of a data set are read, in which order and direction, by the reader and by each command."""

import glob
import json
import shutil
from pathlib import Path

import pytest

from tests.support.hardware import AVX2
from tests.support.runs import SMALL, add_fake_checkpoint
from transformer import TransformerError, train
from transformer.data.corpus import Corpus
from transformer.data.demo import demo_pairs
from transformer.data.evaluation_sets import EvaluationFiles
from transformer.data.layout import held_out_files
from transformer.training.setup import open_run
from transformer.training.spec import RunSpec

PAIRS = demo_pairs("train")
EXTRAS = "README.md .gitattributes dataset_infos.json LICENSE corpus.LICENSE load.py .cache/huggingface/train.jsonl"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, pairs=None):
    """Write a file in the format of its suffix. By default each text names its file."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    pairs = [(f"Source in {name}.", f"Target in {name}.")] * 2 if pairs is None else pairs
    records = [{"translation": {"en": source, "de": target}} for source, target in pairs]
    if path.suffix == ".parquet":
        parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
        parquet.write_table(arrow.Table.from_pylist(records), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    else:
        path.write_text("".join("\t".join(pair[: 1 + (path.suffix == ".tsv")]) + "\n" for pair in pairs), "utf-8")


def make(*groups):
    for name in " ".join(groups).split():
        write(f"set/{name}")


def files_read(*paths, **settings):
    """The files whose texts come out, in order."""
    texts = (text for row in Corpus(paths, **settings).read().rows for text in row)
    return " ".join(dict.fromkeys(text.partition(" in set/")[2][:-1] for text in texts))


@pytest.mark.parametrize(
    ("training", "validation", "test"),
    [
        (
            "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet",
            "data/validation-00000-of-00001.parquet",
            "data/test-00000-of-00001.parquet",
        ),
        ("de-en/train-0.jsonl", "de-en/validation-0.jsonl de-en/validation-1.jsonl", "de-en/test-0.jsonl"),
        ("train/2023/9.tsv train/2023/10.tsv train/2024/1.tsv", "dev/a.tsv", "test/train-0.tsv"),
        ("train/train-0.jsonl train/train-1.jsonl", "dev.jsonl", "test.jsonl"),
        ("corpus.tsv news/latest.tsv", "newsdev2016.tsv", "newstest2016.tsv"),
        ("unit-test-train.tsv", "unit-test-val.tsv", "unit-test-TestSet.tsv"),
        ("train.en train.de", "val.en val.de", "test2016.en test2016.de"),
    ],
)
def test_each_split_is_found_however_the_data_set_is_named(training, validation, test):
    make(training, validation, test, EXTRAS)
    for paths in (["set"], ["set/*"], ["set/**/*.*"], sorted(glob.glob("set/*"), reverse=True)):
        settings = {"languages": ("en", None)}
        assert files_read(*paths, **settings) == training
        assert files_read(*paths, split="validation", **settings) == validation
        assert files_read(*paths, split="test", **settings) == test
        assert Corpus(tuple(paths), **settings).validation_files() == tuple(f"set/{n}" for n in validation.split())
    assert {*held_out_files(["set"])} == {f"set/{name}" for name in f"{validation} {test}".split()}


def test_another_split_is_trained_on_only_if_it_alone_is_named():
    make("test/a.tsv test/b.tsv dev-0.tsv dev-1.tsv my-test-data/test.tsv")
    assert files_read("set/test") == "test/a.tsv test/b.tsv"
    assert files_read("set/dev-*") == files_read("set/dev-1.tsv", "set/dev-0.tsv") == "dev-0.tsv dev-1.tsv"
    assert Corpus("set/dev-*").validation_files() == Corpus(("set/dev-0.tsv", "set/dev-1.tsv")).validation_files() == ()
    for paths in (["set"], ["set/*"], ["set/my-test-data"]):
        with pytest.raises(TransformerError, match=r"has no train split.*test\.tsv"):
            files_read(*paths)


def test_configurations_are_chosen_by_language_or_by_their_folder():
    make("de-en/train.tsv de-en/dev.tsv fr-en/train.tsv fr-en/test.tsv")
    with pytest.raises(TransformerError, match=r"2 configurations: de-en, fr-en.*set/de-en"):
        files_read("set")
    assert files_read("set/fr-en") == files_read("set", languages=("en", "fr")) == "fr-en/train.tsv"
    assert files_read("set/*/train*") == "de-en/train.tsv fr-en/train.tsv"
    assert Corpus("set", languages=("en", "fr")).validation_files() == ()


def test_a_card_says_which_files_are_held_out():
    make("a/1.tsv a/2.tsv a/3.tsv b/1.tsv")
    card = """---
configs:
- config_name: small
  data_files: [{split: train, path: "a/[12].tsv"}, {split: test_hard, path: [a/3.tsv]}]
- {config_name: large, data_dir: b}
  {}
---
# A data set
"""
    Path("set/README.md").write_text(card)
    with pytest.raises(TransformerError, match=r"README\.md: its header can't be read"):
        files_read("set")
    Path("set/README.md").write_text(card := card.replace("  {}\n", ""))
    with pytest.raises(TransformerError, match=r"configurations: small, large.*set/a/\[12\]\.tsv"):
        files_read("set")
    Path("set/README.md").write_text(card.replace("small", "small\n  default: true"))
    assert (files_read("set"), files_read("set", split="test")) == ("a/1.tsv a/2.tsv", "a/3.tsv")


@pytest.mark.parametrize(
    "names",
    [
        "a.en a.de b.en b.de",
        "a.de-en.en a.de-en.de b.de-en.en b.de-en.de",
        "en/a.txt de/a.txt en/b.txt de/b.txt",
        "src-2.txt tgt-2.txt src-10.txt tgt-10.txt",
        "a.complex a.simple b.complex b.simple",
    ],
)
def test_aligned_shards_pair_up_in_any_order(names):
    make(names)
    paths = [f"set/{name}" for name in names.split()]
    for order in ((0, 1, 2, 3), (0, 2, 1, 3), (2, 1, 3, 0)):
        assert files_read(*(paths[index] for index in order)) == names


def test_two_files_are_aligned_unless_they_are_tables():
    make("b.en a.de b.tsv a.tsv")
    assert list(Corpus(("set/b.en", "set/a.de")).read().rows) == [("Source in set/b.en.", "Source in set/a.de.")] * 2
    assert files_read("set/b.tsv", "set/a.tsv") == "a.tsv b.tsv"


@pytest.mark.parametrize(
    ("names", "path", "cause"),
    [
        ("README.md", "set", "holds no data files"),
        ("a.en a.de", "set", "aligned files for de, en.*--source-language"),
        ("a.src a.tgt b.src", "set", r"b\.src: holds one side of a corpus, but no file has the other"),
        ("a.txt b.txt c.txt", "set", "their names don't pair up"),
        ("a.tsv b.en b.de", "set/*", r"a\.tsv: holds pairs, but set/b\.\w+ holds one side"),
        ("train.tsv train.jsonl", "set", "may hold the same pairs"),
        ("a.jsonl b.tsv", "set", r"b\.tsv: has no header, but set/a\.jsonl has the columns en, de"),
        ("train-00000-of-00003.jsonl train-00002-of-00003.jsonl", "set", "only 2 of its 3 shards"),
        ("data-00000-of-00001.arrow state.json", "set", "Save it as Parquet"),
    ],
)
def test_what_would_be_a_guess_is_refused(names, path, cause):
    make(names)
    with pytest.raises(TransformerError, match=cause):
        files_read(path)


def test_every_shard_is_read_in_the_first_one_s_direction():
    write("set/0.jsonl", [])
    Path("set/1.csv").write_text("en,de\nGood day.,Guten Tag.\n")
    Path("set/2.csv").write_text("de,en\nDanke sehr.,Thank you.\n")
    write("set/3.jsonl", [])
    assert list(Corpus("set").read().rows) == [("Good day.", "Guten Tag."), ("Thank you.", "Danke sehr.")]
    Path("set/4.csv").write_text("en,fr\nGood day.,Bonjour.\n")
    with pytest.raises(TransformerError, match=r"4\.csv: has the columns en, fr, but set/1\.csv has"):
        list(Corpus("set").read().rows)


def write_data_set(suffix=".jsonl"):
    parts = {"train-0": PAIRS[:60], "train-1": PAIRS[60:120], "validation": PAIRS[120:130], "test": PAIRS[130:140]}
    for name, pairs in parts.items():
        write(f"set/data/{name}{suffix}", pairs)


def test_a_run_on_a_folder_is_the_run_on_its_joined_shards_and_notices_changes(capfd):
    def begin(**settings):
        return open_run(RunSpec.resolve(SMALL | {"out": "run"} | settings), AVX2)

    write_data_set()
    write("joined.jsonl", PAIRS[:120])
    train(SMALL | {"train": Path("set"), "out": "run", "prepare_only": True})
    assert "Files: train-0.jsonl, train-1.jsonl. Left out: test.jsonl, validation.jsonl." in capfd.readouterr().err
    train(SMALL | {"train": "joined.jsonl", "out": "joined", "prepare_only": True})
    for name in ("data/source.tokens", "data/target.tokens", "data/target.lengths"):
        assert Path("run", name).read_bytes() == Path("joined", name).read_bytes()
    add_fake_checkpoint(Path("run"))
    assert begin().validation.pairs == PAIRS[120:130]
    shutil.move("set", "moved")
    write("moved/data/test.jsonl", PAIRS[:3])
    assert begin(train="moved").validation.pairs == PAIRS[120:130]
    write("moved/data/validation.jsonl", PAIRS[:3])
    with pytest.raises(TransformerError, match="the validation data has changed"):
        begin()
    write("moved/data/train-2.jsonl", PAIRS[:3])
    with pytest.raises(TransformerError, match="the training data has changed"):
        begin()


def test_a_long_series_of_shards_is_reported_briefly():
    make(*(f"data/train-{number}.tsv" for number in range(12)), "test.tsv")
    assert Corpus("set").find_files().describe() == [
        "Files: data/train-0.tsv to train-11.tsv (12). Left out: test.tsv."
    ]


def test_the_user_s_validation_replaces_the_folder_s():
    write_data_set()
    spec = RunSpec.resolve({"train": "set", "valid": "set/data/test*", "out": "run"})
    assert spec.first_valid_corpus.find_files().files == ("set/data/test.jsonl",)
    assert RunSpec.resolve({"train": "set", "valid_split": 5, "out": "run"}).valid_sets == ()


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".tsv"])
def test_cleaning_a_folder_is_cleaning_its_joined_training_shards(cli, suffix):
    write_data_set(suffix)
    write(f"set/data/train-2{suffix}", PAIRS[:5] + PAIRS[135:145])
    write(f"joined{suffix}", PAIRS[:120] + PAIRS[:5] + PAIRS[135:145])
    flags = "--exclude", "set", "--json", "--skip", "wrong_language", "--output"
    status, report, _ = cli("clean", "--input", "set", *flags, f"a{suffix}")
    assert (status, report) == cli("clean", "--input", f"joined{suffix}", *flags, f"b{suffix}")[:2]
    assert [json.loads(report)["reasons"][name] for name in ("duplicate", "excluded")] == [5, 5]
    assert list(Corpus(f"a{suffix}").read().rows) == list(Corpus(f"b{suffix}").read().rows) != []
    assert "would overwrite" in cli("clean", "--input", "set", "--output", f"set/data/test{suffix}")[2]


def test_evaluation_reads_the_test_split_and_shards_of_output(cli):
    write_data_set()
    sources, targets = map(list, zip(*PAIRS[130:140], strict=True))
    assert EvaluationFiles(["set"]).read()[:2] == (sources, [targets])
    for name, texts in {"out/2.txt": targets[:4], "out/10.txt": targets[4:], "m/test.en": sources}.items():
        write(name, [(text, "") for text in texts])
    write("m/test.de", [(text, "") for text in targets])
    assert EvaluationFiles(["m"], languages=("en", "de")).read()[:2] == (sources, [targets])
    for flags in (
        ["out", "--reference", "set"],
        ["out/10.txt", "out/2.txt", "--reference", "m", "--target-language", "de"],
    ):
        assert json.loads(cli("evaluate", "--json", "--metrics", "exact", "--hypotheses", *flags)[1])["exact"] == 100
    assert "shards of one" in cli("evaluate", "--hypotheses", "out", "--reference", "0-of-2.de", "1-of-2.de")[2]
