"""Runs with --objective span-corruption."""

import gzip
import json

import numpy as np
import pyarrow.parquet
import pytest
from jax.flatten_util import ravel_pytree

import transformer
from tests.support import t5
from tests.support.runs import SMALL, flags, metrics, open_test_run, write_corpus, write_lines
from transformer import TransformerError
from transformer.data.batching import Position
from transformer.data.corpus import TextCorpus
from transformer.data.demo import demo_pairs
from transformer.kernels.backend import XlaBackend
from transformer.kernels.hardware import Hardware
from transformer.model.network import initial_params
from transformer.parallel.devices import local_devices
from transformer.storage.checkpoints import read_item
from transformer.training.loop import prepared_steps
from transformer.training.optimizer import OptimizerSettings
from transformer.training.state import TrainState
from transformer.training.step import StepSettings

TEXTS = [source for source, _ in demo_pairs("train")[:300]]
SETTINGS = SMALL | {"objective": "span-corruption", "max_length": 48, "batch_tokens": 200}


def opened(tmp_path, train, **settings):
    return open_test_run(SETTINGS | {"out": tmp_path / "run", "train": train} | settings)


def stored_texts(run):
    store, corruption = run.data.store, run.data.corruption
    return run.model.tokenizer.decode(
        [each for index in range(len(store)) for each in corruption.restore(store, index)]
    )


def test_two_files_are_two_parts_of_the_text_and_a_tab_is_text(tmp_path):
    first, second = (
        write_lines(tmp_path / "a.en", ["a\tb", "", *TEXTS[:9]]),
        write_lines(tmp_path / "a.de", TEXTS[9:50]),
    )
    run = opened(tmp_path, [first, second])
    assert stored_texts(run) == " ".join([*TEXTS[9:50], "a\tb", *TEXTS[:9]])
    assert "read 51 texts, kept 51" in run.data.report
    assert "Warning" not in run.data.report


def test_a_folder_of_records_like_c4s_gives_its_texts_and_its_validation_split(tmp_path):
    (folder := tmp_path / "c4").mkdir()
    for name, texts in {"train.0": TEXTS[:20], "train.1": TEXTS[20:40], "validation.0": TEXTS[40:60]}.items():
        records = [
            {"timestamp": "2019-04-25T12:57:54Z", "url": "https://example.org/a", "text": each} for each in texts
        ]
        (folder / f"c4-{name}.json.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    run = opened(tmp_path, folder)
    assert stored_texts(run) == " ".join(TEXTS[:40])
    assert [text for text, _ in run.validation.pairs] == TEXTS[40:60]


@pytest.mark.parametrize("name", ["books.txt", "books.jsonl", "books.parquet"])
def test_a_document_may_be_far_longer_than_a_sentences_limit(tmp_path, name):
    def read(text):
        if name.endswith("parquet"):
            pyarrow.parquet.write_table(pyarrow.table({"text": [text]}), tmp_path / name)
        else:
            write_lines(tmp_path / name, [text if name.endswith("txt") else json.dumps({"text": text})])
        return list(TextCorpus(str(tmp_path / name)).read().rows)

    book = "word " * 50_000
    assert read(book) == [(book, "")]
    with pytest.raises(TransformerError, match="limit of 2,000,000 characters"):
        read(book * 9)


TMX_UNIT = '<tu><tuv xml:lang="en"><seg>A cat.</seg></tuv><tuv xml:lang="de"><seg>Eine Katze.</seg></tuv></tu>'


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.tsv", ["src\ttrg", "A cat.\tEine Katze."]),
        ("a.jsonl", ['{"source": "A cat.", "target": "Eine Katze."}']),
        ("a.po", ['msgid "A cat."', 'msgstr "Eine Katze."']),
        ("a.tmx", [f"<tmx><body>{TMX_UNIT}</body></tmx>"]),
    ],
)
def test_no_side_of_a_file_of_pairs_is_left_out_silently(tmp_path, name, lines):
    path = str(write_lines(tmp_path / name, lines))
    with pytest.raises(TransformerError, match="Choose one or more with --columns"):
        TextCorpus(path).read()
    assert list(TextCorpus(path, columns=(1, 2)).read().rows) == [("A cat.", ""), ("Eine Katze.", "")]


def test_columns_exclude_and_valid_split_apply_to_texts(tmp_path):
    table = write_lines(tmp_path / "pairs.tsv", map("\t".join, demo_pairs("train")[:40]))
    with pytest.raises(TransformerError, match=r"Choose one or more with --columns\."):
        opened(tmp_path, table)
    excluded = write_lines(tmp_path / "test.txt", TEXTS[:1])
    run = opened(tmp_path, table, columns=[1, 2], exclude=excluded, valid_split=10)
    held_out, stored = {text for text, _ in run.validation.pairs}, stored_texts(run)
    assert len(held_out) == 10
    for text in (text for pair in demo_pairs("train")[:40] for text in pair):
        assert (text in stored) == (text not in {*held_out, TEXTS[0]})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prefix": "a: "}, "Leave out --prefix"),
        ({"clean": True, "max_source_length": 64}, "Leave out --clean, --max-source-length"),
        ({"best_by": "bleu"}, "validates only the loss"),
        ({"vocab_size": 300}, "at least 380"),
        ({"train": ()}, "needs --train"),
    ],
)
def test_settings_that_only_suit_pairs_are_refused(settings, message):
    with pytest.raises(TransformerError, match=message):
        transformer.TrainConfig(**SETTINGS | {"out": "unused", "train": "a.txt"} | settings)


def test_a_dry_run_counts_sequences_and_not_pairs(tmp_path, cli):
    text = write_lines(tmp_path / "text.txt", TEXTS)
    status, printed, _ = cli("train", *flags(SETTINGS | {"train": text, "out": tmp_path / "dry"}), "--dry-run")
    assert status == 0
    assert printed.split()[:2] == ["Sequences", str(len(opened(tmp_path, text).data.store))]


def test_a_model_without_sentinels_is_refused(tmp_path, run_folder):
    settings = {"objective": "span-corruption", "init_from": run_folder, "out": tmp_path / "run"}
    with pytest.raises(TransformerError, match="needs sentinel tokens"):
        open_test_run(settings | {"train": write_lines(tmp_path / "a.txt", TEXTS)})


def test_a_new_vocabulary_learns_from_the_whole_of_a_long_line(tmp_path):
    line = " ".join([*TEXTS[:100], *["zucchini"] * 300])
    tokenizer = opened(tmp_path, write_lines(tmp_path / "a.txt", [line])).model.tokenizer
    assert len(tokenizer.encode_target(["a zucchini"])[0]) == len(tokenizer.encode_target(["a"])[0]) + 1


@pytest.mark.parametrize(
    ("chinese_lines", "settings", "is_extended"),
    [(100, {}, True), (100, {"extend_vocabulary": False}, False), (1, {}, False)],
)
def test_a_t5_gets_tokens_for_text_that_it_would_mostly_lose(tmp_path, chinese_lines, settings, is_extended):
    text = write_lines(tmp_path / "a.txt", ["A cat sat."] * 200 + ["猫坐下了"] * chinese_lines)
    settings = settings | {"objective": "span-corruption", "max_length": 12, "train": text, "out": tmp_path / "run"}
    for _ in range(2):  # The second start reuses the first one's work.
        run = open_test_run(settings | {"init_from": t5.write_folder(tmp_path)})
        assert ("猫坐下了" in stored_texts(run)) == is_extended


def test_each_epoch_hides_other_spans_and_the_seed_decides_which(tmp_path):
    run = opened(tmp_path, write_lines(tmp_path / "a.txt", TEXTS[:30]), batch_tokens=10_000, steps=2)
    config, backend = run.model.config, XlaBackend(Hardware("cpu"), "float32")
    state = TrainState(
        StepSettings(config, backend, OptimizerSettings("adam", 1)), local_devices(1), initial_params(config, 0)
    )

    def targets(seed):
        steps = prepared_steps(state, run.data, run.plan, seed, 1, 0, Position())
        return [set(map(tuple, np.asarray(each.batch.batch.labels)[0, 0].tolist())) for each in steps]

    first, second = targets(0)
    assert len(first) == len(run.data.store) > 5
    assert len(first & second) + len(first & targets(1)[0]) <= 1
    assert targets(0) == [first, second]


@pytest.mark.slow
def test_a_run_learns_resumes_bit_for_bit_and_can_be_fine_tuned(tmp_path):
    settings = SETTINGS | {"train": write_lines(tmp_path / "a.txt", TEXTS), "valid_split": 30, "schedule": "constant"}
    settings |= {"warmup_steps": 5, "valid_every": 20}
    transformer.train(settings | {"out": tmp_path / "whole", "steps": 60})
    transformer.train(settings | {"out": tmp_path / "parts", "steps": 23})
    (tmp_path / "parts/data/source.tokens").unlink()
    transformer.train({"out": tmp_path / "parts", "steps": 60, "devices": 2})
    whole, parts = (ravel_pytree(read_item(tmp_path / name, 60, "params"))[0] for name in ("whole", "parts"))
    np.testing.assert_array_equal(whole, parts)
    validations = [line for line in metrics(tmp_path / "whole") if "valid_loss" in line]
    assert all(set(line) == {"step", "valid_loss"} for line in validations)
    assert validations[-1]["valid_loss"] < 0.6 * validations[0]["valid_loss"]

    transformer.train(
        write_corpus(tmp_path) | {"out": tmp_path / "tuned", "init_from": tmp_path / "whole", "steps": 30}
    )
    losses = [line["valid_loss"] for line in metrics(tmp_path / "tuned") if "valid_loss" in line]
    assert losses[-1] < losses[0]
    assert transformer.load(tmp_path / "tuned").stored().generation_config.options["task"] == "translate"
