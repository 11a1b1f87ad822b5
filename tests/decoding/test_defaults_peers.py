"""What published models do with no option but a prefix."""

import json
import re

import pytest

import transformer
from tests.support.runs import ROOT

pytestmark = pytest.mark.peers
SMALL = ROOT / "tests/small"


def lines_of(name):
    return (SMALL / name).read_text("utf-8").splitlines()


@pytest.fixture(scope="module")
def t5():
    return transformer.load("google-t5/t5-small", precision="float32", devices=1)


@pytest.fixture
def german(t5):
    return lambda lines, **options: t5.translate_detailed(lines, prefix="translate English to German: ", **options)


def test_every_sentence_is_translated(german):
    assert [each.text.count(".") for each in german(lines_of("sentences.txt"))] == [3, 2, 3]


def test_signs_that_the_vocabulary_lacks_are_carried_over(german):
    for kept, found in zip(["Temperatur < 5 °C", "kostet ¥5000", " 👍"], german(lines_of("symbols.txt")), strict=True):
        assert kept in found.text


def test_a_letter_that_the_model_cannot_write_is_marked(german):
    found = german(lines_of("umlaut.txt"))
    assert all(each.text[0] == "\ufffd" and each.flags == ["unknown_tokens"] for each in found)
    assert found[2].text == "\ufffdl ist teuer."


def test_a_wrapped_sentence_keeps_its_meaning_and_its_lines(german):
    text = "I do not think that we should\ngive the keys to the man who\ncalled you last night."
    wrapped, whole = german([text, text.replace("\n", " ")])
    assert wrapped.text.count("\n") == 2 and wrapped.text.replace("\n", " ") == whole.text


def test_markers_are_kept_and_prices_are_translated(german):
    lines = [*json.loads((SMALL / "markers.json").read_text()).values(), "Hello, {name}!", "Welcome, :name"]
    for line, found in zip(lines, german(lines), strict=True):
        assert re.findall(r"\$\d|\{\w+\}|:\w+", found.text) == re.findall(r"\$\d|\{\w+\}|:\w+", line)
        assert found.text != line and not found.flags
    price = ["The ticket costs $2.50 at 12:30."]
    assert german(price) == german(price, protect=False)


def test_mnemonics_and_icu_messages_are_translated(german):
    marked, plain = german(["E_xit", "Exit"])
    assert marked.text.count("_") == 1 and marked.text.replace("_", "") == plain.text != "Exit"
    (inbox,) = german([json.loads((SMALL / "icu.json").read_text())["inbox"]])
    assert inbox.text == "{count, plural, one {Sie haben eine neue Nachricht.} other {Sie haben # neue Nachrichten.}}"


def test_a_term_is_used_in_any_case_and_number(german):
    found = german(lines_of("terms.txt"), glossary=SMALL / "terms.tsv")
    assert all("Schutzhelm" in each.text and not each.flags for each in found)


def test_an_article_of_several_lines_gets_one_summary(t5):
    article = json.loads((SMALL / "summary.jsonl").read_text())["article"]
    lines, flat = t5.translate([article, article.replace("\n", " ")], prefix="summarize: ")
    assert lines == flat
