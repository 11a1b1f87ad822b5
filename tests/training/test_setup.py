"""What a run sets up before its first step: its folder, its data and its plan. No step is taken here."""

import json
import random
import shutil
import tracemalloc

import pytest

from tests.support import t5
from tests.support.hardware import AVX2, GPU
from tests.support.runs import ROOT, SMALL, add_fake_checkpoint, write_corpus, write_lines
from transformer import TrainConfig, TransformerError, train
from transformer.data import prepare
from transformer.data.demo import demo_pairs
from transformer.formats.base import Table
from transformer.storage.checkpoints import read_item
from transformer.storage.params import checksum
from transformer.training.record import lock_folder
from transformer.training.setup import draft_run, open_run
from transformer.training.spec import RunSpec

RELEASED = ROOT / "tests/storage/fixtures/version_1"
PAIRS = demo_pairs("train")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def begin(tmp_path, out, capfd):
    """Opens the run, and returns it with the messages that were printed."""
    data = {"train": write_corpus(tmp_path)["train"], "out": out}

    def begin(defaults=SMALL, **settings):
        spec = RunSpec.resolve(defaults | data | settings)
        capfd.readouterr()
        with lock_folder(out):
            return open_run(spec, AVX2), capfd.readouterr().err

    return begin


@pytest.fixture
def begun(begin, out):
    """Like `begin`, but the run then seems to have a checkpoint."""

    def begun(*arguments, **settings):
        result = begin(*arguments, **settings)
        add_fake_checkpoint(out)
        return result

    return begun


def recorded(out):
    return json.loads((out / "config.json").read_text())["training"]["settings"]


def tsv(path, pairs):
    return write_lines(path, map("\t".join, pairs))


@pytest.mark.parametrize(
    "name", ["data/manifest.json", "data/source.tokens", "curves.png", "config.json", "metrics.jsonl", ".lock"]
)
@pytest.mark.parametrize("failure", [None, {"train": "absent.tsv"}])
def test_the_users_files_are_never_replaced(begin, out, name, failure):
    if failure:
        with pytest.raises(TransformerError, match="no such file"):
            begin(**failure)
    (out / "data").mkdir(parents=True)
    (out / name).write_text('{"mine": 1}')
    with pytest.raises(TransformerError, match=f"has a {name} that no training run wrote"):
        begin()
    assert (out / name).read_text() == '{"mine": 1}'


def test_a_failed_start_can_be_repeated_beside_the_users_corpus(begin, out):
    (out / "data").mkdir(parents=True)
    corpus = write_corpus(out / "data")["train"]
    with pytest.raises(TransformerError, match="kept 0"):
        begin(train=corpus, max_length=2)
    assert len(begin(train=corpus)[0].data.store) == 300
    (out / "data/manifest.json").write_text('{"mine": 1}')
    with pytest.raises(TransformerError, match="manifest"):
        begin(train=corpus)


def test_a_run_that_an_old_release_was_preparing_continues(begin, out):
    (out / "data").mkdir(parents=True)
    for name in (".lock", "data/source.tokens", "data/source.lengths", "data/target.tokens", "data/target.lengths"):
        (out / name).touch()
    assert len(begin()[0].data.store) == 300


def test_epochs_extend_a_finished_run_of_an_old_release_though_it_recorded_them_unused(begin, out):
    shutil.copytree(RELEASED / "run", out)
    (out / "config.json").write_text((out / "config.json").read_text().replace('"epochs": 1,', '"epochs": 70,'))
    assert begin({}, config=RELEASED / "run.toml", train=RELEASED / "pairs.tsv", epochs=70)[0].plan.steps == 70


@pytest.mark.parametrize("name", ["source.tokens", "target.lengths", "manifest.json"])
def test_prepared_data_that_was_zeroed_is_prepared_again(begin, begun, out, name):
    begun()
    whole = (out / "data" / name).read_bytes()
    (out / "data" / name).write_bytes(bytes(len(whole)))
    assert "Reusing" not in begin()[1]
    assert (out / "data" / name).read_bytes() == whole


def test_a_tokeniser_that_cannot_be_used_is_found_before_any_work(begin, out, monkeypatch):
    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_ja_mecab.MeCab", None)
    with pytest.raises(TransformerError, match="ja-mecab"):
        begin(valid_split=5, bleu_tokenize="ja-mecab")
    assert not (out / "data").exists()


def test_epochs_that_were_asked_for_are_followed(begin, run_folder, tmp_path):
    three = tsv(tmp_path / "three.tsv", PAIRS[:3])
    assert begin({}, train=three, init_from=run_folder, epochs=1)[0].plan.steps == 1
    assert begin({}, train=three, init_from=run_folder)[0].plan.steps == 3
    assert begin(train=three, epochs=1000)[0].plan.steps == 1000
    assert begin(train=three, epochs=1000, max_steps=7)[0].plan.steps == 7
    assert begin(train=three, epochs=2, config=write_lines(tmp_path / "a.toml", ["steps = 50"]))[0].plan.steps == 2
    assert "--epochs is not used" in begin(train=three, epochs=2, steps=50)[1]
    assert begin(train=three)[0].plan.steps == 400


def test_more_epochs_extend_a_run_and_the_record_holds_what_was_used(begin, begun, out):
    steps = begun(epochs=10)[0].plan.steps
    assert (begin()[0].plan.steps, recorded(out)["epochs"]) == (steps, 10)
    extended, stderr = begin(epochs=20)
    assert (extended.plan.steps, recorded(out)["epochs"]) == (pytest.approx(2 * steps, abs=1), 20)
    assert "Extending" in stderr
    with pytest.raises(TransformerError, match="--epochs can extend it, but not cut it"):
        begin(epochs=10)


def test_another_initial_model_is_refused_and_a_moved_one_is_not(begin, begun, run_folder, tmp_path, out):
    begun({}, init_from=run_folder)
    with pytest.raises(TransformerError, match="--init-from was"):
        begin({}, init_from=RELEASED / "run")
    assert recorded(out)["init_from"] == str(run_folder)
    assert begin({}, init_from=shutil.copytree(run_folder, tmp_path / "moved"))


def test_fine_tuning_starts_from_any_stored_step(begin, begun, run_folder, out):
    tuning = {"init_from": run_folder}
    with pytest.raises(TransformerError, match=r"has no checkpoint 81\. Choose best, latest or one of 80, 160, 240"):
        begin(tuning, checkpoint=81)
    with pytest.raises(TransformerError, match="--checkpoint needs --init-from"):
        begin(checkpoint=80)
    run, _ = begun(tuning, checkpoint=80)
    assert run.initial_checksum == checksum(read_item(run_folder, 80, "params"))
    assert begin(tuning, checkpoint="80")[0].plan == begin({})[0].plan == run.plan
    with pytest.raises(TransformerError, match="--checkpoint was '80' and is now '160'"):
        begin(tuning, checkpoint=160)


def test_settings_that_read_the_same_pairs_may_be_added(begin, out):
    shutil.copytree(RELEASED / "run", out)
    released = {"config": RELEASED / "run.toml", "train": RELEASED / "pairs.tsv"}
    assert begin({}, **released, encoding="utf-8", columns=[1, 2])[0].plan.steps == 60
    for other in ({"encoding": "latin-1"}, {"columns": [2, 1]}):
        with pytest.raises(TransformerError, match="training data has changed"):
            begin({}, **released, **other)


def test_a_resumed_run_takes_what_is_left_out_from_its_record(begin, begun, out):
    chosen = {"dropout": 0.15, "label_smoothing": 0.1, "learning_rate": 0.005, "max_han_piece": 4, "keep_latest": 9}
    plan = begun({}, **chosen, epochs=12)[0].plan
    for _ in range(2):  # The first start writes the record again.
        run, stderr = begin({})
        assert ({name: getattr(run.spec, name) for name in chosen}, run.plan) == (chosen, plan)
        assert "--label-smoothing 0.1" in stderr and "--width" not in stderr and "Extending" not in stderr
    with pytest.raises(TransformerError, match=r"--label-smoothing was 0\.1 and is now 0\.2"):
        begin({}, label_smoothing=0.2)
    with pytest.raises(TransformerError, match=r"different run: --preset was 'tiny' and is now 'base'\. To resume"):
        begin({}, preset="base")


def test_the_folder_alone_is_enough_to_resume(begun, out):
    first = begun(valid_split=9)[0]
    again = open_run(RunSpec.resolve({"out": out}), AVX2)
    assert (again.plan, again.validation.pairs, again.spec.is_demo) == (first.plan, first.validation.pairs, False)


def resumed(out, **settings):
    return open_run(RunSpec.resolve({"out": out} | settings), AVX2)


def test_with_the_folder_alone_no_setting_comes_from_the_demo(begun, out):
    begun({}, epochs=1000, max_steps=4, valid_split=9, patience=2, optimizer="adam")
    run = resumed(out, max_steps=1000, shard_optimizer=True)
    assert (run.plan.steps, run.spec.patience, recorded(out)["epochs"]) == (1000, 2, 1000)
    assert resumed(out, patience=None).spec.patience is None


def test_settings_are_checked_together_with_the_stored_ones(begun, out):
    begun()
    with pytest.raises(TransformerError, match="--patience needs --valid"):
        resumed(out, patience=1)


def test_the_same_file_may_be_named_as_a_corpus_table(begun, out, tmp_path):
    plan = begun()[0].plan
    assert resumed(out, corpus=[{"train": tmp_path / "train.tsv"}]).plan == plan
    assert resumed(out, train=tmp_path / "train.tsv").plan == plan


def test_a_default_that_the_plan_chose_may_be_named(begun, out, run_folder):
    plan = begun({}, init_from=run_folder, lora_rank=2)[0].plan
    assert resumed(out, lora_rank=2, learning_rate=plan.learning_rate, warmup_steps=plan.warmup_steps).plan == plan


def test_the_demo_never_replaces_a_prepared_run(begin, out):
    begin()
    before = recorded(out)
    with pytest.raises(TransformerError, match=r"no checkpoint yet.*whole command"):
        train({"out": out})
    assert recorded(out) == before


def test_validation_data_need_not_be_named_again(begin, begun):
    held_out = begun(valid_split=9)[0].validation.pairs
    assert begin()[0].validation.pairs == held_out


def test_a_resumed_run_takes_its_tokens_from_its_data_folder(begin, begun, out, monkeypatch):
    tokens = begun()[0].data.store.source.tokens.tolist()
    # This stands for a later release that reads the same file differently.
    monkeypatch.setattr("transformer.data.corpus.read_pairs", lambda *_, **__: Table(None, iter(PAIRS[300:600])))
    assert begin()[0].data.store.source.tokens.tolist() == tokens
    stored = (out / "data/source.tokens").read_bytes()
    (out / "data/manifest.json").unlink()
    with pytest.raises(TransformerError, match="--init-from"):
        begin()
    assert (out / "data/source.tokens").read_bytes() == stored
    shutil.rmtree(out / "data")
    for _ in range(2):  # What the first try has prepared must not pass for the run's own data.
        with pytest.raises(TransformerError, match=r"reads the training files differently.*--init-from"):
            begin()


def test_a_new_run_keeps_the_new_defaults_and_fine_tuning_has_no_token_dropout(begin, begun, out):
    first = begun({})[0].spec
    assert begin({})[0].spec == first
    assert first.target_dropout > 0
    fine_tuning = TrainConfig(out=out, train="a.tsv", init_from="a/model")
    assert (fine_tuning.source_dropout, fine_tuning.target_dropout, fine_tuning.label_smoothing) == (0, 0, 0.1)
    assert (first.max_han_piece, fine_tuning.max_han_piece) == (1, 4)


@pytest.mark.parametrize(
    ("settings", "alpha"),
    [
        ({}, 1.3),
        ({"tokenizer": RELEASED / "run"}, 1.3),
        ({"preset": "base"}, None),
        ({"init_from": RELEASED / "run"}, None),
    ],
)
def test_only_a_new_tiny_model_stores_a_length_penalty(begin, out, settings, alpha):
    begin({}, **settings)
    assert json.loads((out / "config.json").read_text())["usage"]["options"].get("alpha") == alpha


def test_a_moving_average_that_spans_most_of_the_run_is_named(begin):
    assert "--ema 0.999 averages about 1,000 steps" in begin(ema=0.999, steps=400)[1]
    assert "--ema" not in begin(ema=0.99, steps=400)[1]


def test_a_preset_that_is_too_large_is_named(begin):
    assert "the preset base is too large for the data" in begin({}, preset="base")[1]
    assert "too large" not in begin()[1]


def test_fine_tuning_says_when_it_raises_the_length_at_which_lines_are_split(begin, run_folder, tmp_path):
    long = {"train": tsv(tmp_path / "long.tsv", [(" ".join([PAIRS[0][0]] * 9), "长")]), "init_from": run_folder}
    run, stderr = begin({}, **long)
    assert run.model.generation_config.max_source_length > 32
    assert "--max-source-length 32" in stderr
    run, stderr = begin({}, **long, max_source_length=40)
    assert (run.model.generation_config.max_source_length, "--max-source-length" in stderr) == (40, False)


def test_text_that_an_imported_vocabulary_loses_is_counted(begin, tmp_path):
    (tmp_path / "t5").mkdir()
    pairs = [("Shut.", "Закрыт."), ("Hello {name}.", "Hallo {name}."), ("Yes.", "Ja."), ("No.", "Nein.")]
    stderr = begin({}, train=tsv(tmp_path / "a.tsv", pairs), init_from=t5.write_folder(tmp_path / "t5"))[1]
    assert "2 of the 4 pairs (50.0%) lose text" in stderr
    assert "The most common lost characters: { } З" in stderr


@pytest.mark.parametrize(("size", "alphabet"), [(99_000, "abcdef "), (3000, "qxzjk"), (2000, "一二三四五六七")])
def test_a_pair_that_training_skips_has_no_effect_on_the_vocabulary(begin, tmp_path, size, alphabet):
    huge = "".join(random.Random(0).choices(alphabet, k=size))
    clean = begin()[0].model.tokenizer
    noisy, stderr = begin(train=tsv(tmp_path / "noisy.tsv", [*PAIRS[:100], (huge, "长"), *PAIRS[100:300]]))
    assert "skipped 1 longer" in stderr
    assert noisy.model.tokenizer.files == clean.files


def test_long_lines_are_never_all_in_memory(begin, tmp_path, monkeypatch):
    monkeypatch.setattr("transformer.data.corpus.CHUNK_CHARACTERS", 20_000)
    monkeypatch.setattr("transformer.training.setup.cpu_count", lambda: 1)  # Only this process's memory is traced.
    corpus = tsv(tmp_path / "long.tsv", [*PAIRS[:50], *[("word " * 2000, "长")] * 100])
    begin(train=tsv(tmp_path / "warm.tsv", PAIRS[:50]))
    tracemalloc.start()
    begin(train=corpus)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * corpus.stat().st_size  # Their ids alone would take eight times the file's size.


def test_a_split_holds_out_whole_sources(begin, out, tmp_path):
    sources = list(dict.fromkeys(source for source, _ in PAIRS[:100]))
    pairs = [*((source, "一") for source in sources), *((f" {source.upper()}", "二") for source in sources[:50])]
    run, stderr = begin(train=tsv(tmp_path / "a.tsv", pairs), valid_split=31, patience=2)
    held_out = run.validation.pairs
    trained = map(run.model.tokenizer.decode, map(run.data.store.source.sentence, range(len(run.data.store))))
    assert (len(held_out), len(run.data.store)) == (31, len(pairs) - 31)
    assert not {source.strip().lower() for source, _ in held_out} & {source.strip().lower() for source in trained}
    assert "skipped 31 held out for validation" in stderr
    assert [tuple(json.loads(line).values()) for line in (out / "held_out.jsonl").open()] == held_out
    assert set(begin(train=tsv(tmp_path / "a.tsv", pairs[::-1]), valid_split=31)[0].validation.pairs) == set(held_out)
    with pytest.raises(TransformerError, match="nothing to train on, since the corpus has only 300 examples"):
        begin(valid_split=300)


def test_a_split_of_translations_shares_neither_side_and_loses_no_pair(begin, tmp_path):
    sources, targets = (list(dict.fromkeys(side)) for side in zip(*PAIRS[:200], strict=True))
    # Each group is a chain: two sources share a target, and the second of them has another target too.
    links = [(3 * group + a, 3 * group + b) for group in range(50) for a, b in ((0, 0), (1, 0), (1, 1), (2, 2))]
    pairs = [(sources[a], targets[b]) for a, b in links]
    run = begin(train=tsv(tmp_path / "a.tsv", pairs), valid_split=40)[0]
    store, held_out = run.data.store, run.validation.pairs
    trained = {
        run.model.tokenizer.decode(side.sentence(index))
        for side in (store.source, store.target)
        for index in range(len(store))
    }
    assert (len(held_out), len(store)) == (40, 160)
    assert trained.isdisjoint(text for pair in held_out for text in pair)
    assert set(begin(train=tsv(tmp_path / "a.tsv", pairs[::-1]), valid_split=40)[0].validation.pairs) == set(held_out)


def test_a_resumed_run_has_the_held_out_pairs_that_it_began_with_or_is_refused(begin, begun, out, monkeypatch):
    chosen = begun(valid_split=9)[0].validation.pairs
    (out / "held_out.jsonl").unlink()
    assert begin()[0].validation.pairs == chosen
    (out / "held_out.jsonl").unlink()
    monkeypatch.setattr("transformer.training.setup.hold_out", lambda *_: PAIRS[:9])
    with pytest.raises(TransformerError, match=r"held_out\.jsonl is missing or was edited.*--init-from"):
        begin()


def test_validation_follows_the_direction_whatever_the_regions(begin, tmp_path):
    train = write_lines(tmp_path / "t.jsonl", [json.dumps({"en": "Yes.", "zh": "是。"})])
    valid = write_lines(tmp_path / "v.jsonl", [json.dumps({"zh-CN": "不。", "en_US": "No."})])
    assert begin(train=train, valid=valid)[0].validation.pairs == [("No.", "不。")]


@pytest.mark.parametrize("fine_tunes", [False, True])
def test_a_prepared_run_reads_no_pairs_and_takes_the_launchs_precision(
    tmp_path, out, run_folder, monkeypatch, fine_tunes
):
    settings = {"init_from": run_folder} if fine_tunes else SMALL
    settings = settings | {"train": write_corpus(tmp_path)["train"], "valid_split": 9, "out": out, "precision": "auto"}
    spec = RunSpec.resolve(settings)
    with draft_run(spec, GPU) as unprepared:
        expected = unprepared.plan, unprepared.model.generation_config, unprepared.validation.pairs
    assert not train(settings | {"prepare_only": True, "coordinator": "127.0.0.1:1", "hosts": 2, "host_id": 0}).finished
    monkeypatch.delattr(prepare.Selection, "pairs_of")
    run = open_run(spec, GPU)
    assert (run.plan, run.model.generation_config, run.validation.pairs) == expected
    assert run.plan.precision == "bfloat16"


def test_held_out_pairs_that_were_edited_or_are_of_another_split_are_chosen_again(begin, out):
    chosen = begin(valid_split=9)[0].validation.pairs
    write_lines(out / "held_out.jsonl", ['{"source": "Yes.", "target": "是。"}'])
    assert begin(valid_split=9)[0].validation.pairs == chosen
    assert len(begin(valid_split=5)[0].validation.pairs) == 5


def test_a_draft_has_the_stored_plan_and_changes_nothing(begun, out, tmp_path):
    def draft(**changes):
        config = TrainConfig(**SMALL | {"train": tmp_path / "train.tsv", "out": out} | changes)
        with draft_run(RunSpec.resolve(vars(config)), GPU) as run:
            return run.plan, len(run.data.store)

    def contents():
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in out.rglob("*")}

    assert draft()[1] == 300
    assert not out.exists()
    plan = begun(precision="auto")[0].plan
    (out / "data/source.tokens").write_bytes(b"damaged")
    before = contents()
    assert draft(precision="auto") == (plan, 300)
    assert draft(steps=10**6)[0].steps == 10**6
    assert contents() == before
