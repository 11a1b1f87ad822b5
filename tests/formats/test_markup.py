import pytest

from tests.support.reading import read_texts
from transformer import TransformerError
from transformer.formats.detect import read_pairs
from transformer.formats.lines import refuse_markup


def test_sgml_is_refused_wherever_it_is_given(sample):
    path = sample("hyp.de.sgm")
    for read in lambda: read_texts(path), lambda: read_pairs([path]).rows, lambda: read_pairs([path, path]).rows:
        with pytest.raises(TransformerError, match=r"hyp\.de\.sgm: is an SGML document"):
            list(read())


@pytest.mark.parametrize(
    ("name", "opening", "kind"),
    [
        ("a.de", '<refset setid="x">', "SGML"),
        ("a.de", '<DOC docid="1">', "SGML"),
        ("a.de", '<seg id="1">Hallo</seg>', "SGML"),
        ("a.sgml", "<p>Hallo</p>", "SGML"),
        ("a.txt", '\ufeff<?xml version="1.0"?>', "XML"),
        ("a.txt", '\n<!-- Saved -->\n<dataset id="wmt"><doc>', "XML"),
        ("a.xml", "<resources><string>Save</string></resources>", "XML"),
        ("a.csv", "<!DOCTYPE html>", "HTML"),
        ("a.htm", '<html lang="de"', "HTML"),
        ("a.html", '<div class="page">', "HTML"),
    ],
)
def test_a_document_is_refused_by_name(save, name, opening, kind):
    with pytest.raises(TransformerError, match=f"{name}: is an {kind} document"):
        list(read_texts(save(name, opening + "\nHallo\n")))


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("a.txt", "<b>Save</b> your work."),
        ("a.txt", "<html> is the root element."),
        ("a.txt", '<?xml version="1.0"?> comes first.'),
        ("a.txt", "<unk>"),
        ("a.txt", "<html><head/><body><p>Save the file.</p></body></html>"),
        ("strings.en", '<!DOCTYPE HTML PUBLIC "-//W3C//DTD HTML 4.0//EN"><html><body>Save</body></html>'),
        ("a.txt", "<html>"),
        ("a.html", "<p>Click <b>Save</b>.</p>"),
        ("a.xml", "Plain text."),
    ],
)
def test_a_line_with_tags_is_text(save, name, line):
    assert list(read_texts(save(name, f"{line}\n<html>\n"))) == [line, "<html>"]


def test_subtitles_are_lines(sample):
    assert len(list(read_texts(sample("talk.srt")))) == 8


def test_a_stream_is_checked_without_waiting_for_its_second_line():
    lines = iter(["Hello", "again"])
    assert next(refuse_markup(lines, "standard input", "")) == "Hello"
    assert list(lines) == ["again"]
    with pytest.raises(TransformerError, match="standard input: is an SGML"):
        next(refuse_markup(iter(["<srcset>"]), "standard input", ""))
