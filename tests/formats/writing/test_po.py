import gettext

import polib
import pytest

from transformer.errors import TransformerError

RUSSIAN = "nplurals=3; plural=(n%10==1 && n%100!=11 ? 0 : n%10>=2 && n%10<=4 && (n%100<10 || n%100>=20) ? 1 : 2);"
PLURAL = 'msgid "%d file"\nmsgid_plural "%d files"\nmsgstr[0] ""\nmsgstr[1] ""\n'
UNTOUCHED = """\
#, fuzzy
msgid "Done"
msgstr ""
"Fer"   \n"tig"

#. a note
#: old.c:1
#~| msgid "Older"
#~ msgid "Old"
#~ msgstr ""
"""


def header(rule="nplurals=2; plural=(n != 1);", charset="UTF-8", language="de"):
    return (
        f'# Title\nmsgid ""\nmsgstr ""\n"Language: {language}\\n"\n"Content-Type: text/plain; "\n'
        f'"charset={charset}\\n"\n"Plural-Forms: {rule}\\n"\n\n'
    )


def compile_catalog(text, tmp_path):
    """Accept the fuzzy translations, and load the catalogue as a program would."""
    catalog = polib.pofile(text)
    for entry in catalog:
        entry.flags.remove("fuzzy")
    catalog.save_as_mofile(tmp_path / "a.mo")
    with open(tmp_path / "a.mo", "rb") as file:
        return gettext.GNUTranslations(file)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_only_empty_messages_change(keep, end):
    before = (
        '# mine\n#. theirs\n#: a.c:1\n#, c-format\nmsgctxt "menu"\nmsgid "An odd "\n"\\"%s\\""\nmsgstr ""\n\n'
        '#| msgid "Was"\nmsgid "\\n One\\nTwo\\n"\nmsgstr ""\n""\n'
        '#, fuzzy\nmsgid "Last"\nmsgstr ""\n\n'
    )
    after = (
        "# mine\n# transformer flags: odd truncated\n#. theirs\n#: a.c:1\n#, fuzzy, c-format\n"
        'msgctxt "menu"\nmsgid "An odd "\n"\\"%s\\""\nmsgstr "«An odd \\"%s\\"»"\n\n'
        '#, fuzzy\n#| msgid "Was"\nmsgid "\\n One\\nTwo\\n"\nmsgstr ""\n"\\n"\n" «One»\\n"\n"«Two»\\n"\n'
        '#, fuzzy\nmsgid "Last"\nmsgstr "«Last»"\n\n'
    )
    notes = []
    found = keep("de.po", (header() + before + UNTOUCHED).replace("\n", end), notes=notes)
    assert found == (header() + after + UNTOUCHED).replace("\n", end)
    assert "filled 3 of 4 messages" in notes[0]
    assert keep("de.po", found) == found


@pytest.mark.parametrize(
    ("rule", "singular", "expected"),
    [
        ("nplurals=1; plural=0;", "%d file", ["%d files"]),
        ("nplurals=2; plural=n>1;", "One file", ["One file", "%d files"]),
        (RUSSIAN, "%d file", ["%d file", "%d files", "%d files"]),
        (RUSSIAN, "One file", ["%d files"] * 3),
        ("nplurals=3; plural=n==0 ? 0 : n==1 ? 1 : 2;", "One file", ["%d files", "One file", "%d files"]),
    ],
)
def test_plurals_follow_the_headers_rule(keep, rule, singular, expected):
    (entry,) = polib.pofile(keep("a.po", header(rule) + PLURAL.replace('"%d file"', f'"{singular}"')))
    assert (entry.msgstr_plural, entry.fuzzy) == ({form: f"«{text}»" for form, text in enumerate(expected)}, True)


def test_existing_plural_forms_stay(keep):
    found = keep("a.po", header() + PLURAL.replace('[0] ""', '[0] "%d "\n"Datei"'))
    assert found.endswith('msgstr[0] "%d "\n"Datei"\nmsgstr[1] "«%d files»"\n')


@pytest.mark.parametrize(
    ("language", "named", "forms"), [("zho_Hans", "zh", 1), ("ru", "ru", 3), ("de-AT", "de_AT", 2), (None, "", 2)]
)
def test_a_template_gets_a_charset_and_its_languages_rule(keep, tmp_path, language, named, forms):
    template, notes = header("nplurals=INTEGER; plural=EXPRESSION;", "CHARSET", language="") + PLURAL, []
    found = keep("a.pot", template, language=language, notes=notes)
    program = compile_catalog(found, tmp_path)
    assert (program.charset(), program.info()["language"], found.count("msgstr[")) == ("UTF-8", named, forms)
    assert program.ngettext("%d file", "%d files", 5) == "«%d files»"
    assert ("has no rule for plurals" in notes[0]) == (language is None)


def test_a_catalogue_without_a_header_gets_one(keep, tmp_path):
    assert compile_catalog(keep("a.po", 'msgid "Door"\nmsgstr ""'), tmp_path).gettext("Door") == "«Door»"
    assert keep("a.po", 'msgid "Door"\nmsgstr "Tür"\n') == 'msgid "Door"\nmsgstr "Tür"\n'


def test_the_headers_charset_is_read_and_then_says_utf_8(keep):
    text = header(charset="ISO-8859-1") + 'msgid "Door"\nmsgstr "Tür"\n'
    found = polib.pofile(keep("a.po", text, stored_as="latin-1"))
    assert (found[0].msgstr, found.metadata["Content-Type"]) == ("Tür", "text/plain; charset=UTF-8")


def test_another_target_than_the_headers_is_pointed_out(keep):
    keep("a.po", header() + PLURAL, language="fr", notes=(notes := []))
    assert "language is de, but the target is fr" in notes[0]


def test_errors_name_their_cause(keep):
    with pytest.raises(TransformerError, match="line 2: not valid PO"):
        keep("a.po", 'msgid "a"\nmsgstr "b\n')
    with pytest.raises(TransformerError, match="Leave out --columns"):
        keep("a.po", PLURAL, "msgstr")


@pytest.mark.parametrize(("language", "named"), [("zho_Hant", "zh_Hant"), ("srp_Latn", "sr_Latn"), ("deu_Latn", "de")])
def test_the_header_keeps_a_script_that_is_not_the_languages_usual_one(keep, language, named):
    assert f'"Language: {named}\\n"' in keep("a.pot", 'msgid "Save"\nmsgstr ""\n', language=language)
