"""TMX, XLIFF and PO."""

import gzip

import pytest

from tests.support.reading import read_texts
from transformer import TransformerError
from transformer.formats.detect import read_pairs
from transformer.formats.translation_memory import HEAD_UNITS

BLANK = ("", "")


def tmx(*units, source="en"):
    variant = '<tuv xml:lang="{}"><seg>{}</seg></tuv>'
    body = "".join(f"<tu>{''.join(variant.format(*item) for item in unit.items())}</tu>\n" for unit in units)
    return f'<tmx><header srclang="{source}"/><body>{body}</body></tmx>'


def read(path, *columns):
    table = read_pairs([path], columns or None)
    return list(table.rows), dict(table.skipped), " ".join(table.warnings())


@pytest.mark.parametrize("columns", [(), ("en", "de"), ("1", "2")])
def test_a_language_matches_its_regional_tags(sample, columns):
    rows, skipped, warnings = read(sample("mixed.tmx"), *columns)
    assert [source for source, _ in rows] == ["Close the lid.", "Open the door.", "Press the key.", "Wait here."]
    assert all(target for _, target in rows)
    assert not skipped and not warnings


def test_a_unit_without_both_languages_is_counted_and_keeps_its_place(sample):
    rows, skipped, _ = read(sample("mixed.tmx"), "en-US", "de")
    assert [row == BLANK for row in rows] == [True, False, False, True]
    assert skipped == {"without both languages": 2}


def test_the_declared_source_comes_first(save):
    path = save("a.tmx", tmx({"de": "Nur"}, {"de": "Los", "en-GB": "Go"}))
    assert read(path)[0] == [BLANK, ("Go", "Los")]


def test_two_variants_in_one_unit_need_an_exact_tag(save):
    path = save("a.tmx", tmx({"en": "Book", "zh-CN": "书", "zh-TW": "書"}))
    with pytest.raises(TransformerError, match="line 1: --columns zh could mean zh-cn or zh-tw"):
        read(path, "en", "zh")
    with pytest.raises(TransformerError, match=r"en, zh-cn, zh-tw\. Choose 2"):
        read(path)
    assert read(path, "en", "zh_TW")[0] == [("Book", "書")]
    assert read(path, "zh", "zh-TW")[0] == [("书", "書")]


def test_mixed_scripts_are_warned_of(save):
    rows, _, warnings = read(save("a.tmx", tmx({"en": "Book", "zh-CN": "书"}, {"en": "Car", "zh-TW": "車"})))
    assert rows == [("Book", "书"), ("Car", "車")]
    assert "mixes zh-cn, zh-tw" in warnings


def test_tags_that_first_appear_late(save):
    early = [{"en-US": "Go", "de": "Los"}] * HEAD_UNITS
    path = save("a.tmx", tmx(*early, {"en-GB": "Lift", "de": "Aufzug", "fr": "Ascenseur"}))
    assert read(path)[0][-1] == ("Lift", "Aufzug")
    assert read(path, "en", "fr")[1] == {"without both languages": HEAD_UNITS}
    with pytest.raises(TransformerError, match="has no column it"):
        read(path, "en", "it")


def test_alternative_translations_are_counted(save):
    assert "1 unit with several texts" in read(save("a.tmx", tmx({"en": "Go", "de": "Los", "DE": "Geh"})))[2]


def test_a_line_break_becomes_a_space(sample):
    assert read(sample("break.tmx"))[0] == [("Open the door and wait.", "Tür öffnen und warten.")]


BREAK = "<ph>&lt;br/></ph>"
SEGMENTS = {
    f"开门{BREAK}等待。{BREAK}好": "开门等待。好",
    f"문을{BREAK}여세요": "문을 여세요",
    f"door {BREAK}and{BREAK} then {BREAK} go{BREAK}{BREAK}on": "door and then go on",
    f"{BREAK}Stop.{BREAK}Go{BREAK}": "Stop. Go",
    "Hello<ph>{name}</ph>, you (<ph/>there<ph/>)": "Hello, you (there)",
    "un<bpt>&lt;b></bpt>do<ept>&lt;/b></ept>ne": "undone",
    "un<ph>&lt;i></ph>do<ph>&amp;shy;</ph>ne": "undone",
    "one<ept>&lt;/li></ept><bpt>&lt;li></bpt>two": "one two",
    "<hi>one<ph/></hi>two": "one two",
}


@pytest.mark.parametrize(("segment", "text"), SEGMENTS.items())
def test_an_inline_code_leaves_a_space_only_where_it_separated_words(save, segment, text):
    assert list(read_texts(save("a.tmx", tmx({"en": segment})))) == [text]


def test_a_control_character_is_named_with_its_line(sample):
    with pytest.raises(TransformerError, match=r"control\.tmx.*line 4.*control character"):
        read(sample("control.tmx"))


def test_the_smallest_files(sample):
    assert read(sample("tiny.xlf")) == ([("Wait.", "Warten.")], {}, "")
    assert read(sample("tiny.po")) == ([("Open the door.", "Tür öffnen.")], {}, "")


XLIFF_1 = """<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">
<file source-language="en-US" target-language="de-DE"><body><group>
<trans-unit><source>Open<x ctype="lb"/>the <g>do</g>or</source><target>Tür auf</target><note>Loud</note>
  <alt-trans><source>Open</source><target>Auf</target></alt-trans></trans-unit>
<trans-unit><source>Later</source></trans-unit>
<trans-unit><source>Copy</source><target state="needs-translation">Copy</target></trans-unit>
</group></body></file>
<file source-language="en" target-language="de"><body>
<trans-unit><source>Go</source><target><mrk mtype="seg">Los</mrk></target></trans-unit>
</body></file></xliff>"""
XLIFF_2 = """<xliff version="2.0" xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en-US" trgLang="de"><file>
<unit><originalData><data id="d">&lt;br/></data></originalData>
  <segment><source>Open<ph dataRef="d"/>the <pc>do</pc>or</source><target>Tür auf</target></segment>
  <ignorable><source> </source></ignorable>
  <segment><source>Later</source></segment></unit>
<unit><segment><source>Copy</source><target/></segment></unit>
<unit><segment><source>G<cp hex="006F"/></source><target><sc/>L<ec/>os</target></segment></unit>
</file></xliff>"""


@pytest.mark.parametrize("contents", [XLIFF_1, XLIFF_2], ids=["1.2", "2.0"])
def test_xliff(save, contents):
    path = save("a.xliff.gz", gzip.compress(contents.encode()))
    expected = [("Open the door", "Tür auf"), BLANK, BLANK, ("Go", "Los")], {"without both languages": 2}, ""
    assert read(path) == read(path, "en", "de") == read(path, "source", "target") == expected
    assert read(path, "de", "en")[0][-1] == ("Los", "Go")
    assert list(read_texts(path)) == ["Open the door", "Later", "Copy", "Go"]


PO = r"""# A comment
msgid ""
msgstr "Language: de_DE\n"

msgctxt "menu"
msgid "Say "
"\"go\""
msgstr "Sag „los“"

#, fuzzy
msgid "Shut"
msgstr "Auf"

msgid "Later"
msgstr ""

msgid "%d file"
msgid_plural "%d files"
msgstr[0] "%d Datei"
msgstr[1] "%d Dateien"

#~ msgid "Old"
#~ msgstr "Alt"
"""


def test_po(save):
    path = save("a.po.gz", gzip.compress(PO.encode()))
    rows = [('Say "go"', "Sag „los“"), BLANK, BLANK, ("%d file", "%d Datei"), ("%d files", "%d Dateien"), BLANK]
    skipped = {"marked fuzzy": 1, "without a translation": 1, "marked obsolete": 1}
    assert read(path) == read(path, "en", "de") == (rows, skipped, "")
    assert read(path, "msgstr", "msgid")[0] == [row[::-1] for row in rows]
    assert list(read_texts(path)) == ['Say "go"', "Shut", "Later", "%d file", "%d files", ""]


@pytest.mark.parametrize(
    ("rule", "forms", "expected", "warning"),
    [
        ("0", ["个"], ["个", "个"], ""),
        ("n==1 ? 0 : n<5 ? 1 : 2", ["plik", "pliki", "plików"], ["plik", "plików"], "1 more plural form"),
    ],
)
def test_po_follows_the_languages_plural_rule(save, rule, forms, expected, warning):
    header = f'msgid ""\nmsgstr "Plural-Forms: nplurals={len(forms)}; plural={rule};\\n"\n\n'
    entry = 'msgid "file"\nmsgid_plural "files"\n' + "".join(f'msgstr[{n}] "{text}"\n' for n, text in enumerate(forms))
    rows, _, warnings = read(save("a.po", header + entry))
    assert [target for _, target in rows] == expected
    assert warning in warnings and bool(warning) == bool(warnings)


@pytest.mark.parametrize("odd", ["\x85", "\u2028", "\r"])
def test_only_lf_ends_a_line_of_po(save, odd):
    assert read(save("a.po", f'msgid "a{odd}b"\nmsgstr "c"\n'))[0] == [(f"a{odd}b", "c")]


ENTITY = '<!DOCTYPE xliff [<!ENTITY e "x">]><xliff><trans-unit><source>&e;</source></trans-unit></xliff>'
REFUSED = {
    "entity": ("a.xlf", ENTITY, "entit"),
    "cut xliff": ("a.xlf", XLIFF_1[:-20], "not valid XLIFF"),
    "other xml as xliff": ("a.xlf", "<html/>", "begins with <html>"),
    "other xml as tmx": ("a.tmx", XLIFF_1, "begins with <xliff>"),
    "cut po": ("a.po", 'msgid "Go"\nmsgstr "Lo', "line 2: not valid PO"),
    "bad keyword": ("a.po", 'msgid "Go"\n\nmsgtsr "Los"\n', "line 3: not valid PO"),
    "po in latin-1": ("a.po", 'msgid "Door"\nmsgstr "Tür"\n'.encode("latin-1"), "line 2.*--encoding"),
}


@pytest.mark.parametrize(("name", "contents", "cause"), REFUSED.values(), ids=REFUSED)
def test_refuses_naming_the_file_and_the_cause(save, name, contents, cause):
    with pytest.raises(TransformerError, match=f"{name}.*{cause}"):
        read(save(name, contents))


def test_a_segment_of_xliff_2_in_its_initial_state_is_skipped_and_counted(save):
    segment = '<unit><segment state="{}"><source>Save</source><target>{}</target></segment></unit>'
    units = segment.format("initial", "Save") + segment.format("translated", "Speichern")
    path = save("a.xlf", f'<xliff version="2.0" srcLang="en" trgLang="de"><file>{units}</file></xliff>')
    assert read(path)[:2] == ([BLANK, ("Save", "Speichern")], {"without both languages": 1})


@pytest.mark.parametrize(
    ("escaped", "text"),
    [(r"K\303\244se", "Käse"), (r"K\xc3\xa4se", "Käse"), ('\\303"\n"\\244', "ä"), (r"\042\134n\\101", '"\\n\\101')],
)
def test_octal_and_hex_escapes_are_decoded(save, escaped, text):
    assert read(save("a.po", f'msgid "Cheese"\nmsgstr "{escaped}"\n'))[0] == [("Cheese", text)]
