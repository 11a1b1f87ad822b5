"""How the task is chosen, and what each one does with a record."""

import io
from dataclasses import replace

import pytest

from tests.support import t5
from tests.support.marian import small_model
from tests.support.runs import ROOT, SOURCES, write_lines
from transformer.decoding.segmenting import SegmentingPipeline
from transformer.decoding.tasks import Prompt, infer_task, resolve_prompt
from transformer.decoding.translator import Translator
from transformer.interop import huggingface_export
from transformer.interop.importer import import_model
from transformer.loading import read_model
from transformer.parallel.devices import local_devices

RECORD = f"{SOURCES[0]}  {SOURCES[1]}\n- {{name}} ☃\n"


@pytest.fixture(scope="module")
def imported_t5(tmp_path_factory):
    return import_model(str(t5.write_folder(tmp_path_factory.mktemp("t5"))))


def with_options(stored, **options):
    return stored.with_generation(options=stored.generation_config.options | options)


def model_inputs(model, text, **options):
    (line,) = model.pipeline({"max_source_length": 200, **options}).prepare([text])
    return [model.tokenizer.decode(sentence.ids) for sentence in line.sentences]


@pytest.mark.parametrize(
    ("prefix", "task"),
    [
        ("translate English to German: ", "translate"),
        ("Please translate this summary into French: ", "translate"),
        ("summarize: ", "summarize"),
        ("Summarise this translation: ", "summarize"),
        ("Write a short summary of this text: ", "summarize"),
        ("", "generate"),
        ("Is this a good translation? ", "generate"),
        ("Is this summary correct? ", "generate"),
        ("translate English to SQL: ", "generate"),
    ],
)
def test_a_t5s_task_is_what_its_prefix_asks_for_and_not_a_word_in_it(imported_t5, prefix, task):
    assert infer_task(imported_t5, Prompt(prefix)) == task


def test_a_models_family_config_or_run_decides_otherwise(imported_t5):
    assert infer_task(small_model(), Prompt("summary: ")) == "translate"
    assert infer_task(imported_t5.with_generation(summarises=True), Prompt()) == "summarize"
    assert infer_task(imported_t5, Prompt("auf Deutsch: ", "en", "de")) == "translate"
    run = with_options(imported_t5, task="generate", prefix="translate to a question: ")
    assert infer_task(run, Prompt("translate to a question: ")) == "generate"
    assert infer_task(run, Prompt("summarize: ")) == "summarize"


@pytest.mark.parametrize("task", ["translate", "summarize", "generate"])
def test_an_export_keeps_a_runs_task(imported_t5, tmp_path, task):
    huggingface_export.write(with_options(imported_t5, task=task), tmp_path)
    assert infer_task(import_model(str(tmp_path)), Prompt()) == task


def test_a_published_t5_is_told_to_summarise(imported_t5):
    assert resolve_prompt(imported_t5, {"task": "summarize"}).prefix == "summarize: "
    assert resolve_prompt(imported_t5, {"task": "summarize", "prefix": ""}).prefix == ""
    assert resolve_prompt(with_options(imported_t5, task="summarize"), {"task": "summarize"}).prefix == ""


def test_an_export_of_a_run_on_paragraphs_is_not_split(imported_t5, tmp_path):
    huggingface_export.write(with_options(imported_t5, task="translate", split_sentences=False), tmp_path)
    assert import_model(str(tmp_path)).generation_config.options["split_sentences"] is False


def test_the_command_prints_the_task_and_follows_the_one_that_is_given(cli, run_folder, model, tmp_path):
    paragraph = " ".join(SOURCES[:2])
    command = "decode", "--model", run_folder, "--input", write_lines(tmp_path / "in.txt", [paragraph])
    command += "--precision", "float32", "--devices", 2
    _, split, stderr = cli(*command)
    assert "Task: translate." in stderr and split == "".join(model.translate(SOURCES[:2])) + "\n"
    _, whole, stderr = cli(*command, "--task", "generate")
    assert "Task: generate." in stderr and whole != split
    assert cli(*command, "--no-split-sentences", "--no-protect")[1] == whole


def test_translate_gives_every_sentence_and_puts_the_layout_back(model):
    first, second, third = model.translate(SOURCES[:3])
    wrapped = SOURCES[2].replace(" ", "\n  ", 1)
    (found,) = model.translate([f"{SOURCES[0]} {SOURCES[1]}\n\n- {wrapped}\n"])
    paragraph, item = found.split("\n\n- ")
    assert paragraph == first + second and item.count("\n  ") == 1 and item.replace("\n  ", "") == third + "\n"


def test_generate_gives_the_model_the_record_exactly_and_summarize_gives_it_whole(model):
    assert model_inputs(model, RECORD, task="generate") == [RECORD]
    assert model_inputs(model, RECORD, task="summarize") == [" ".join(RECORD.split())]


def test_a_prompt_keeps_its_last_line_break_unless_it_is_a_line_of_a_file(model):
    lines = [SOURCES[0] + "\n"]
    counts = [next(model.stream(each, task="generate")).input_tokens for each in (lines, io.StringIO(lines[0]))]
    assert counts == list(map(len, model.tokenizer.encode_source([lines[0], SOURCES[0]])))


@pytest.mark.parametrize("task", ["summarize", "generate"])
def test_a_long_record_of_another_task_gets_one_answer_and_a_warning(model, capfd, task):
    (found,) = model.translate_detailed([" ".join(SOURCES[:12])], task=task, max_source_length=20)
    assert found.input_tokens == 20 and "too_long" in found.flags
    assert "only the first 20" in capfd.readouterr().err


def test_a_run_on_paragraphs_gets_them_whole_and_one_on_normalised_prompts_gets_those(run_folder):
    def inputs(text, **options):
        return model_inputs(Translator(with_options(stored, **options), "float32", local_devices(2)), text)

    stored, paragraph = read_model(run_folder), " ".join(SOURCES[:2])
    assert inputs(f"{paragraph}\n\n{paragraph}", split_sentences=False) == [paragraph] * 2
    assert inputs(paragraph.replace(" ", "  "), task="generate") == [paragraph]
    stored = replace(stored, generation_config=replace(stored.generation_config, source_habits=None))
    assert inputs(RECORD, task="generate") == [RECORD]


def test_ordinary_sentences_skip_all_the_work_of_segmenting(model, monkeypatch):
    monkeypatch.setattr(SegmentingPipeline, "_segment_line", None)
    lines = model.pipeline({}).prepare(SOURCES[:100])
    assert [line.sentences[0].ids for line in lines] == model.tokenizer.encode_source(SOURCES[:100])


def test_the_cheap_test_misses_nothing_that_segmenting_would_change(model):
    pipeline = model.pipeline({})
    lines = [line for path in sorted((ROOT / "tests/small").glob("*.txt")) for line in path.read_text().splitlines()]
    lines += ["Hi :name", "see /etc/hosts", "use --all", "a|b", "www.a.org", "- a", "a\tb", "a   b", "m²", "E_xit"]
    for line in lines:
        segments, _ = pipeline._segmenter.segment(line)
        if [(masked.text, masked.spans) for masked in segments.masked] != [(line, ())] and not segments.unknown:
            assert pipeline._may_need_segmenting(line, []), line


def test_a_line_of_99000_characters_of_nested_tags_is_translated(model):
    opening, closing = "<b>" * 14_100, "</b>" * 14_100
    assert model.translate([opening + SOURCES[0] + closing]) == [opening + model.translate(SOURCES[:1])[0] + closing]


def test_marians_files_choose_the_sentence_splitter():
    stored = small_model()
    files = stored.tokenizer.files | {"tokenizer_config.json": b'{"source_lang": "ces"}'}
    czech = Translator(replace(stored, tokenizer=type(stored.tokenizer)(files)), "float32", local_devices(1))
    assert [czech.resolve_options(given).language for given in ({}, {"language": "fi"})] == ["cs", "fi"]
