import json
from pathlib import Path

import pytest

from tests.support.keeping import keep_format_output
from transformer.errors import TransformerError


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_json_lines_gain_two_fields(keep, name):
    lines = '\ufeff{"n":1.10,"en":"caf\\u00e9\\nodd"}\r\n\n{}\n{"en": null, "x": {"y": [1e400]} } \n{"en": " "}'
    assert keep(name, lines, "en") == (
        '\ufeff{"n":1.10,"en":"caf\\u00e9\\nodd", "translation": "«café»\\n«odd»", "flags": ["odd", "truncated"]}\r\n'
        '\n{}\n{"en": null, "x": {"y": [1e400]}, "translation": null, "flags": [] } \n'
        '{"en": " ", "translation": " ", "flags": []}'
    )


@pytest.mark.parametrize("lines", ['{"translation": {"en": "a"}}\n', '{"en": "a"}\n{"en": "b", "flags": 3}\n'])
def test_added_fields_avoid_the_names_in_any_row(keep, lines):
    first = json.loads(keep("a.jsonl", lines, "en").splitlines()[0])
    assert first == json.loads(lines.splitlines()[0]) | {"translation_2": "«a»", "flags_2": []}


def test_an_array_of_objects_is_a_table(keep):
    rows = [{"en": "a {b}", "more": {"c": [{}]}}, {}, {"en": "d"}]
    expected = [row and row | {"translation": f"«{row['en']}»", "flags": []} for row in rows]
    for indent in (None, 2):
        assert keep("a.json", json.dumps(rows, indent=indent)) == json.dumps(
            expected, indent=indent, ensure_ascii=False
        )


def test_strings_are_replaced_and_nothing_else(keep):
    strings = (
        '\ufeff{\r\n\t"a\\": [": "%s", "n": [1.0, true, null, "", "\\u0020", "%s", {"deep" : "%s"}],\r\n'
        '\t"same": "%s", "same": 12345678901234567890\r\n}'
    )

    found = keep("en.json", strings % ("Hello, {name}!", ' \\"b\\"\\n', "c\\\\", "d\\ne"))
    assert found == strings % ("«Hello, {name}!»", ' «\\"b\\"»\\n', "«c\\\\»", "«d»\\n«e»")


@pytest.mark.parametrize(("text", "expected"), [('{"a":"b"}\n', '{"a":"«b»"}\n'), ('["a", ["b"]]', '["«a»", ["«b»"]]')])
def test_strings_on_one_line(keep, text, expected):
    assert keep("a.json", text) == expected


def test_columns_chooses_a_key(keep):
    messages = {"save": {"message": ["a", {"note": "b"}, "c"], "description": "d"}, "message": "e"}
    assert json.loads(keep("messages.json", json.dumps(messages, indent=1), "message")) == {
        "save": {"message": ["«a»", {"note": "b"}, "«c»"], "description": "d"},
        "message": "«e»",
    }


@pytest.mark.parametrize(
    ("text", "column", "cause"),
    [
        ('{\n"a": "b",\n// note\n}', None, "line 3: not valid JSON"),
        ('{\n"a": "\\ud800"}', None, "line 2: holds half of a surrogate pair"),
        ('{\n"a": "b"}', "c", "no string under a key c"),
        ('[{"en": "a"}, 3]', None, "item 2: not a JSON object"),
        ('{"a":\n' * 5000, None, "nested too deeply|not valid JSON"),
    ],
    ids=range(5),
)
def test_errors_name_their_cause(keep, text, column, cause):
    with pytest.raises(TransformerError, match=cause):
        keep("a.json", text, column)


def test_only_the_messages_of_a_browser_extension_change(small):
    expected = json.loads(Path(small("extension.json")).read_bytes())
    expected["welcome"]["message"] = "«Read the $START$rules$END$ first.»"
    assert json.loads(keep_format_output(small("extension.json"))) == expected


@pytest.mark.parametrize(
    ("name", "catalog"),
    [
        ("a.arb", {"@@locale": "en", "save": "«Save»", "@save": {"description": "A button", "type": "text"}}),
        ("a.json", {"@metadata": {"authors": ["Ann"]}, "$schema": "a.json", "@%s wrote": "«@%s wrote»"}),
        ("a.json", {"a": {"defaultMessage": "«Save»", "description": "A button"}, "b": {"defaultMessage": "«Go»"}}),
        ("a.json", {"a": {"message": "«Hi $N$»", "placeholders": {"n": {"content": "$1"}}, "_note": "Short"}}),
        ("a.json", {"error": {"message": "«It failed»", "title": "«Sorry»"}}),
    ],
)
def test_metadata_is_not_translated(keep, name, catalog):
    expected = json.dumps(catalog, ensure_ascii=False, indent=1)
    assert keep(name, expected.replace("«", "").replace("»", "")) == expected


def test_a_cell_reaches_the_model_whole(small):
    keep_format_output(small("summary.jsonl"), seen=(seen := []))
    assert seen == [json.loads(Path(small("summary.jsonl")).read_bytes())["article"]]
