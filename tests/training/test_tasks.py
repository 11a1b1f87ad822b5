"""A run's task: how it is inferred and stored, and how it changes the reading of the data."""

import json
import shutil

import pytest

from tests.support import fairseq, t5
from tests.support.runs import ROOT, SMALL, add_fake_checkpoint, open_test_run, write_lines
from tests.support.tasks import CORRECTIONS, GERMAN, PARAGRAPHS, QUESTIONS, read_pairs_of
from transformer import TransformerError
from transformer.data.demo import demo_pairs
from transformer.storage.folder import read_folder

FILES = ROOT / "tests/small"
ARTICLES = read_pairs_of(FILES / "long.jsonl")
CHINESE = demo_pairs("train")[:60]


@pytest.fixture
def begin(tmp_path, capfd):
    """Opens a run on a file or on pairs, and returns it with the messages that were printed."""

    def begin(data, **settings):
        if isinstance(data, list):
            data = write_lines(tmp_path / "a.jsonl", [json.dumps({"source": a, "target": b}) for a, b in data])
        capfd.readouterr()
        defaults = {} if "init_from" in settings else SMALL
        return open_test_run(defaults | {"train": data, "out": tmp_path / "run"} | settings), capfd.readouterr().err

    return begin


@pytest.fixture
def t5_folder(tmp_path):
    (tmp_path / "t5").mkdir()
    return t5.write_folder(tmp_path / "t5")


def sources_of(run):
    return [run.model.tokenizer.decode(run.data.store.source.sentence(index)) for index in range(len(run.data.store))]


@pytest.mark.parametrize(
    ("data", "settings", "task"),
    [
        (CHINESE, {}, "translate"),
        (GERMAN, {}, "translate"),
        (GERMAN[:3], {}, "translate"),
        (ROOT / "docs/example/qa.tsv", {}, "generate"),
        (QUESTIONS, {}, "generate"),
        (CORRECTIONS, {}, "generate"),
        ([(f"{a} + {a % 7}", str(a + a % 7)) for a in range(50)], {}, "generate"),
        ([(" ".join(word), " ".join(word[::-1])) for word in ("abc", "xzy", "qrs", "lmo")], {}, "generate"),
        ([(article, "positive") for article, _ in ARTICLES], {}, "generate"),
        (FILES / "long.jsonl", {}, "summarize"),
        (ARTICLES, {}, "summarize"),
        (ARTICLES, {"source_language": "en", "target_language": "de"}, "summarize"),
        (QUESTIONS, {"prefix": "summarize: "}, "summarize"),
        (QUESTIONS, {"prefix": "Is this translation or summary good? "}, "generate"),
        (CORRECTIONS, {"source_language": "en", "target_language": "sco"}, "translate"),
        (CORRECTIONS, {"source_language": "en-US", "target_language": "en-GB"}, "generate"),
        (GERMAN, {"task": "generate"}, "generate"),
        (QUESTIONS, {"task": "translate"}, "translate"),
    ],
)
def test_the_task_is_inferred_printed_and_stored(begin, data, settings, task):
    run, stderr = begin(data, **settings)
    stored = read_folder(run.folder).generation_config
    assert (stored.options["task"], stored.summarises) == (task, task == "summarize")
    assert "split_sentences" not in stored.options
    assert f"Task: {task}" in stderr
    assert ("--task sets another" in stderr) == ("task" not in settings)


def test_a_run_on_paragraphs_is_not_split_but_one_with_a_few_of_them_is(begin, tmp_path):
    assert "split_sentences" not in begin([*GERMAN, PARAGRAPHS[0]])[0].model.generation_config.options
    run, stderr = begin(PARAGRAPHS)
    options = read_folder(run.folder).generation_config.options
    assert (options["task"], options["split_sentences"], "will not split" in stderr) == ("translate", False, True)


def test_fine_tuning_replaces_the_initial_models_task(begin, run_folder, tmp_path):
    initial = shutil.copytree(run_folder, tmp_path / "initial")
    config = json.loads((initial / "config.json").read_text())
    config["usage"] |= {"source_template": "{a}", "options": config["usage"]["options"] | {"split_sentences": False}}
    (initial / "config.json").write_text(json.dumps(config))
    on_sentences = begin(CHINESE, init_from=initial)[0].model.generation_config
    assert (on_sentences.options.get("split_sentences"), on_sentences.source_template) == (None, None)
    on_questions = begin(QUESTIONS, init_from=initial)[0].model.generation_config
    assert (on_questions.options["task"], on_questions.source_habits) == ("generate", None)


def test_a_summariser_stays_one_on_short_texts_unless_it_learns_to_translate(begin, tmp_path):
    (tmp_path / "bart").mkdir()
    fairseq.write_folder("bart", tmp_path / "bart")
    short = [(article[:80], summary[:25]) for article, summary in ARTICLES]
    assert begin(short)[0].spec.run_task == "generate"
    assert begin(short, init_from=tmp_path / "bart")[0].spec.run_task == "summarize"
    assert begin(GERMAN, init_from=tmp_path / "bart")[0].spec.run_task == "translate"


def test_only_generate_takes_its_sources_exactly_as_they_are(begin):
    pairs = [*QUESTIONS * 4, ("  Who’s  there?\u200b\tTell me:\nnow ", "Nobody.")]
    run = begin(pairs)[0]
    assert (sources_of(run)[-1], run.model.generation_config.source_habits) == (pairs[-1][0], None)
    assert sources_of(begin(pairs, task="summarize")[0])[-1] == "Who's there? Tell me: now"


def test_a_summarisers_sources_are_cut_at_the_models_limit_and_counted(begin, t5_folder):
    pairs = [*ARTICLES, ("A short one.", "Short."), ("Another.", "long " * 99)]
    run, stderr = begin(pairs, init_from=t5_folder, valid=FILES / "long.jsonl")
    whole = run.model.tokenizer.encode_source([ARTICLES[0][0]])[0]
    assert len(whole) > 512 == run.model.generation_config.max_source_length
    assert run.data.store.source.sentence(0) == run.validation.store.source.sentence(0) == whole[:511] + whole[-1:]
    assert "Warning: 6 of the 8 sources were cut to 512 tokens" in stderr
    assert "Warning: 1 of the 8 pairs were skipped" in stderr
    for limit in ({"max_source_length": 300}, {"max_length": 300}):
        run = begin(pairs, init_from=t5_folder, **limit)[0]
        assert run.data.store.source.lengths.max() == run.model.generation_config.max_source_length == 300


def test_a_new_summariser_learns_its_vocabulary_from_long_documents_and_reads_them_whole(begin):
    run, stderr = begin(FILES / "long.jsonl")
    assert sources_of(run) == [article for article, _ in ARTICLES]
    assert run.data.store.source.lengths.max() > 256
    assert "cut" not in stderr


def test_a_long_prompt_is_read_up_to_the_models_limit_and_never_cut(begin, t5_folder):
    pairs = [("word " * 80 + "Why?", "No."), ("word " * 120 + "Why?", "Yes.")]
    run, stderr = begin(pairs, init_from=t5_folder, task="generate")
    assert sources_of(run) == [pairs[0][0]]
    assert "skipped 1 with a source over 512 tokens (--max-source-length)" in stderr


def test_each_prompt_of_a_mix_has_its_own_task(begin, tmp_path, t5_folder):
    german = write_lines(tmp_path / "de.tsv", map("\t".join, [*GERMAN, ("word " * 80, "Wort")]))
    corpora = [{"train": german}, {"train": FILES / "long.jsonl", "prefix": "summarize: "}]
    run, stderr = begin((), corpus=corpora, init_from=t5_folder)
    assert (run.spec.corpus_tasks, run.spec.run_task) == (("translate", "summarize"), "translate")
    assert (len(run.data.store), "skipped 1 longer than 256" in stderr) == (len(GERMAN) + len(ARTICLES), True)


def test_a_resumed_run_keeps_its_task_and_its_limit(begin, t5_folder):
    settings = {"data": ARTICLES, "init_from": t5_folder}
    first = begin(**settings, max_source_length=99)[0]
    add_fake_checkpoint(first.folder)
    shutil.rmtree(first.folder / "data")
    again, stderr = begin(**settings, task="summarize")
    assert (again.data.checksums, "Task: summarize" in stderr) == (first.data.checksums, True)
    with pytest.raises(TransformerError, match="--task was 'summarize' and is now 'generate'"):
        begin(**settings, task="generate")


def test_a_t5_that_must_write_line_breaks_and_unknown_characters_gets_tokens_for_them(begin, t5_folder):
    pairs = [("List two pets.", "a cat\na dog"), ("Say Zhuk.", "Жук"), *QUESTIONS]

    def first_target(**settings):
        run, stderr = begin(pairs, init_from=t5_folder, **{"task": "generate"} | settings)
        added = [run.model.tokenizer.piece(token) for token in run.model.generation_config.added_rows]
        return run.model.tokenizer.decode(run.data.store.target.sentence(0)), added, stderr

    for settings in ({}, {"extend_vocabulary": True, "task": "translate"}):
        target, added, stderr = first_target(**settings)
        assert (target, {"\n", "Ж"} < set(added), "lose their line breaks" in stderr) == ("a cat\na dog", True, False)
    for settings in ({"extend_vocabulary": False}, {"task": "translate"}):
        target, added, stderr = first_target(**settings)
        assert ("\n" in target, added) == (False, [])
        assert "Warning: 1 of the 7 targets lose their line breaks" in stderr


def test_lost_indents_are_counted(begin, t5_folder):
    pairs = [("Nest two pets.", "a cat\n  a dog"), ("Tabulate them.", "cat\tdog"), *QUESTIONS]
    assert "Warning: 2 of the 7 targets lose their tabs or indents" in begin(pairs, init_from=t5_folder)[1]
    assert "tabs or indents" not in begin(pairs)[1]
