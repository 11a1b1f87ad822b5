"""Sources that are built from several fields: by a template, from Alpaca's fields, or from a chat."""

import json

import pyarrow as arrow
import pytest
from pyarrow import parquet

from tests.support.reading import read_texts
from transformer import TransformerError
from transformer.formats.detect import read_pairs

QUESTION = {"id": 7, "question": "Who?", "context": "Ann {came}.", "answer": "Ann", "choices": ["Ann", "Bob"]}


@pytest.fixture(params=["jsonl", "parquet"])
def records(request, tmp_path):
    def records(*rows):
        path = tmp_path / f"a.{request.param}"
        if request.param == "parquet":
            parquet.write_table(arrow.Table.from_struct_array(arrow.array(rows)), path)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    return records


def pairs(path, *arguments, **options):
    return list(read_pairs([path], *arguments, **options).rows)


def chat(*turns, keys=("role", "content")):
    return [dict(zip(keys, turn, strict=True)) for turn in turns]


def test_the_sample_of_alpaca(small):
    assert pairs(small("chat.json"))[0] == ("Translate into German.\n\nThe cat sleeps.", "Die Katze schläft.")


def test_an_input_joins_its_instruction_wherever_there_is_one(records):
    path = records(
        {"instruction": "Greet me.", "output": "Hi.\nBye.", "text": "Below is an instruction."},
        {"instruction": "Add.", "input": "1 + 2", "output": "3", "text": "Below is an instruction."},
        {"instruction": "Go.", "input": "", "output": "Gone.", "text": "Below is an instruction."},
    )
    assert pairs(path) == [("Greet me.", "Hi.\nBye."), ("Add.\n\n1 + 2", "3"), ("Go.", "Gone.")]
    assert list(read_texts(path)) == ["Greet me.", "Add.\n\n1 + 2", "Go."]


def test_alpaca_in_a_table_and_dollys_names(save):
    assert pairs(save("a.csv", "instruction,input,output\nAdd them.,1 and 2,Three.\n")) == [
        ("Add them.\n\n1 and 2", "Three.")
    ]
    dolly = {"instruction": "Who came?", "context": "Ann came.", "response": "Ann.", "category": "closed_qa"}
    assert pairs(save("a.jsonl", json.dumps(dolly))) == [("Who came?\n\nAnn came.", "Ann.")]


def test_columns_that_leave_out_the_input_are_warned_of(small):
    (warning,) = read_pairs([small("chat.json")], ["instruction", "output"]).warnings()
    assert "has a field input, which is not read" in warning


@pytest.mark.parametrize(
    ("record", "source"),
    [
        ({"messages": chat(("user", "Who?"), ("assistant", "Ann."))}, "Who?"),
        ({"messages": chat(("system", "Be brief."), ("user", "Who?"), ("assistant", "Ann."))}, "Be brief.\n\nWho?"),
        ({"conversations": chat(("human", "Who?"), ("gpt", "Ann."), keys=("from", "value"))}, "Who?"),
        (
            {"messages": chat(("user", "Hi"), ("assistant", "Hello"), ("user", "Who?"), ("assistant", "Ann."))},
            "User: Hi\n\nAssistant: Hello\n\nUser: Who?",
        ),
        ({"messages": chat(("user", [{"type": "text", "text": "Who?"}]), ("assistant", [{"text": "Ann."}]))}, "Who?"),
    ],
)
def test_a_chats_last_answer_is_the_target(records, record, source):
    path = records({"id": "a1"} | record)
    assert (pairs(path), list(read_texts(path))) == ([(source, "Ann.")], [source])


def test_a_chat_without_an_answer_is_decoded_and_a_picture_is_refused(records):
    assert list(read_texts(records({"messages": chat(("user", "Who?"))}))) == ["Who?"]
    with pytest.raises(TransformerError, match="1: a part of its prompt is not text"):
        pairs(records({"messages": chat(("user", [{"type": "image_url", "image_url": "a.png"}]))}))


@pytest.mark.parametrize("columns", [None, ["answer"], ["question", "answer"]])
def test_a_template_builds_the_source(records, columns):
    template = r"{{{id}}} {Question}\n{context}\t{choices[1]}"
    assert pairs(records(QUESTION), columns, source_template=template) == [("{7} Who?\nAnn {came}.\tBob", "Ann")]


def test_a_template_reads_a_table_by_name_or_number_and_plain_lines(save):
    path = save("a.csv", "Titel,Satz,Ziel\nOne,It rains.,Es regnet.\n")
    assert pairs(path, source_template="{Titel}: {Satz}") == [("One: It rains.", "Es regnet.")]
    assert pairs(save("a.tsv", "Go.\tNow.\tLos.\n"), source_template="{2} {1}") == [("Now. Go.", "Los.")]
    assert list(read_texts(save("a.txt", "Who?\n\n"), source_template="Q: {text} A:")) == ["Q: Who? A:", ""]


def test_a_runs_own_template_applies_only_to_a_table_with_its_fields(save):
    stored = {"stored_template": "{question} {context}"}
    assert pairs(save("a.jsonl", json.dumps(QUESTION)), **stored) == [("Who? Ann {came}.", "Ann")]
    assert pairs(save("a.tsv", "Who? Ann came.\tAnn\n"), **stored) == [("Who? Ann came.", "Ann")]
    with pytest.raises(TransformerError, match="has no field context, which the model's template needs"):
        pairs(save("b.jsonl", '{"question": "Who?", "answer": "Ann"}'), **stored)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("no field", "names of fields in braces"),
        ("{question", "names of fields in braces"),
        ("{}", "names of fields in braces"),
        ("{question:>999999999}", "names of fields in braces"),
        ("{questoin}", "has no field questoin.*Its fields are question, context"),
        ("{question.__class__}", "has no field 'question.__class__'"),
        ("{choices}", "'choices' is not text"),
    ],
)
def test_a_templates_mistakes_are_named(save, template, cause):
    with pytest.raises(TransformerError, match=cause):
        pairs(save("a.jsonl", json.dumps(QUESTION)), source_template=template)


def test_a_template_is_refused_where_there_are_no_fields(save, sample):
    for paths in [sample("tiny.po")], [sample("mixed.tmx")], [save("a.en", "a\n")] * 2:
        with pytest.raises(TransformerError, match="has no fields for --source-template"):
            read_pairs(paths, source_template="{a}")
