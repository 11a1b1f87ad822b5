"""The rows expected here, faults and all, are those that runs begun under reading rules 1 were trained on."""

import pytest

from transformer import TransformerError
from transformer.formats.detect import read_pairs


def rows(*paths, columns=None):
    return list(read_pairs(paths, columns, rules=1).rows)


def test_a_column_is_one_language_tag(sample):
    assert rows(sample("mixed.tmx"), columns=["en", "de"]) == [("Close the lid.", "Deckel schließen."), *[("", "")] * 3]
    assert rows(sample("mixed.tmx"), columns=["en-US", "de-DE"])[-1] == ("", "Hier warten.")


def test_a_code_leaves_no_space(sample):
    assert rows(sample("break.tmx")) == [("Open the doorand wait.", "Tür öffnenund warten.")]


@pytest.mark.parametrize(
    ("name", "line"),
    [("a.tsv", "a\tb"), ("a.jsonl", '{"text": "a"}'), ("a.sgm", "<srcset>"), ("a.txt", "a\rb\rc"), ("a.xlsx", "a")],
)
def test_any_two_files_are_aligned_lines(save, name, line):
    path = save(name, line + "\n")
    assert rows(path, path) == [(line, line)]


@pytest.mark.parametrize(
    ("name", "contents", "pair"),
    [
        ("a.tsv", "a\tb\rc\td\re\tf\n", ("a", "b\rc")),
        ("a.po", "a\tb\n", ("a", "b")),
        ("a.xlf", "a\tb\n", ("a", "b")),
        ("a.xml", "<a>\t<b>\n", ("<a>", "<b>")),
    ],
)
def test_what_was_tsv_stays_tsv(save, name, contents, pair):
    assert rows(save(name, contents)) == [pair]


def test_unknown_rules_are_refused(sample):
    with pytest.raises(TransformerError, match="newer"):
        read_pairs([sample("tab.tsv")], rules=99)
