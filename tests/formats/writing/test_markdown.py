import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests.support.keeping import keep_format_output
from tests.support.markdown import skeleton
from tests.support.runs import ROOT
from transformer.errors import TransformerError


def test_the_samples_code_stays(small):
    assert keep_format_output(small("markdown.md")).decode() == (
        '«Run this command:»\n\n```sh\nmake clean\necho "the house is small"\n```\n'
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# Title #\n\nOther\n===\n", "# «Title» #\n\n«Other»\n===\n"),
        ("## Set up {#set-up}\n", "## «Set up» {#set-up}\n"),
        ("- [x] One\n  1. Two\n\n     > Six\n", "- [x] «One»\n  1. «Two»\n\n     > «Six»\n"),
        ("> One two\r\n> six ten\r\n", "> «One two\r\n> six ten»\r\n"),
        ("One  \nTwo\\\nSix\n", "«One»  \n«Two»\\\n«Six»\n"),
        ("| Name | `a\\|b` |\n|:--|--:|\n| Name | 12 |\n", "| «Name» | `a\\|b` |\n|:--|--:|\n| «Name» | 12 |\n"),
        ('See [it](a/b.md "Tip") and ![me](c.png).', '«See [it](a/b.md "Tip") and ![me](c.png).»'),
        ("[Docs]\n\n[docs]: https://example.org\n", "[«Docs»][Docs]\n\n[docs]: https://example.org\n"),
        ("**All bold**\n\n    indented code\n\n---\n", "**«All bold»**\n\n    indented code\n\n---\n"),
        ("<!-- A note -->\n\n<pre>\nsome code\n</pre>\n", "<!-- A note -->\n\n<pre>\nsome code\n</pre>\n"),
        ("$$\na + b\n$$\n\n> [!NOTE]\n> Take care.\n", "$$\na + b\n$$\n\n> [!NOTE]\n> «Take care.»\n"),
        ("Text[^a]\n\n[^a]: The note.\n", "«Text[^a]»\n\n[^a]: «The note.»\n"),
        (
            "\ufeff---\ntitle: My page\nlayout: post\n---\nText\n",
            '\ufeff---\ntitle: "«My page»"\nlayout: post\n---\n«Text»\n',
        ),
    ],
)
def test_only_prose_changes(keep, text, expected):
    assert keep("a.md", text) == expected


def test_the_model_sees_a_whole_paragraph_and_no_code_or_path(keep):
    text = "Run `make all` in src/app/main.py, and\nread [the **guide**](docs/a.md) at https://example.org/a."
    keep("a.md", text, seen=(seen := []))
    assert [re.sub(r"</?md\d+/?>", "@", each) for each in seen] == ["Run @ in @, and read @the @guide@@ at @."]


@pytest.mark.parametrize("output", ["# Eins", "1. Eins", "- Eins", "> Eins", "*Eins* `zwei` [x](y)", "a | b", "```"])
def test_what_the_model_writes_is_never_markup(keep, output):
    text = "One\n\n| One | x1 |\n|---|---|\n"
    found = keep("a.md", text, translations={"One": output})
    assert skeleton(found) == skeleton(text)
    assert MarkdownIt().parse(found)[1].children[0].content == output


def test_a_paragraph_whose_link_is_lost_stays_as_it_was(keep):
    text = "See [it](a.md).\n"
    assert keep("a.md", text, translations={"See <md1>it</md1>.": "Siehe es."}) == text


@pytest.mark.parametrize("page", ["README.md", "docs/documents.md", "docs/how-it-works.zh.md"])
def test_the_manual_keeps_its_code_links_and_tables(page):
    found = keep_format_output(ROOT / page).decode()
    assert skeleton(found) == skeleton((ROOT / page).read_text("utf-8"))
    assert found.count("«") > 20


PARTS = ["word ", "\n", "\n\n", "> ", "- ", "# ", "    ", "\t", "`", "```", "[", "](a.md)", " | ", "\n|-|-|\n", "<b>"]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PARTS), max_size=10).map("".join))
def test_any_document_keeps_its_structure(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "any.md").write_bytes(text.encode())
    assert skeleton(keep_format_output(path).decode()) == skeleton(text)


def test_a_summariser_reads_the_whole_document(keep):
    keep("a.md", "# One\n\nTwo.\n", seen=(seen := []), task="summarize")
    assert seen == ["# One\n\nTwo.\n"]


def test_columns_are_refused(keep):
    with pytest.raises(TransformerError, match="Markdown has no columns"):
        keep("a.md", "One", "text")
