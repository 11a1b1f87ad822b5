"""What the model is shown of a text, and how its outputs are put together. A stand-in model writes capitals."""

import string
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.spans import check_kept, texts
from transformer.text.glossary import Glossary
from transformer.text.layout import share_out
from transformer.text.placeholders import default_mask_tokens
from transformer.text.segments import Segmenter
from transformer.text.vocabulary import Vocabulary
from transformer.tokenizers.bpe import train_bpe

WORDS = "exit open save file user name please thank the hidden preferences delete drag drop print cut as"
ALPHABET = string.ascii_letters + string.digits + string.punctuation.replace("<", "") + "°"


def make_segmenter(alphabet=ALPHABET, **settings):
    vocabulary = Vocabulary(train_bpe([WORDS, alphabet] * 200, 1000), str)
    return Segmenter(vocabulary, lambda: default_mask_tokens(bool), bool, **settings)


SEGMENTER = make_segmenter()


def seen(text, segmenter=SEGMENTER):
    return [masked.text for masked in segmenter.segment(text)[0].masked]


def translated(text, *outputs, segmenter=SEGMENTER):
    segments, build = segmenter.segment(text)
    translation, is_guessed = build(outputs or [masked.text.upper() for masked in segments.masked])
    assert not is_guessed
    return translation


@pytest.mark.parametrize(
    "sentence",
    [
        "Dr. Lee paid $2.50 at 12:30, i.e. 5% more than in the U.S. last year.",
        "Our R&D team met AT&T on Sept. 5 and/or later.",
        '"Stop!" Tom said, -- twice -- to Ms. Lee.',
        "It costs $5, and they raised $2 million.",
        "Er kam am 3. Mai mit Prof. Kurz und z. B. dem 2. Zug.",
    ],
)
def test_an_ordinary_sentence_reaches_the_model_unchanged(sentence):
    assert seen(sentence) == [sentence]


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ("Delete {name}? It is old.", ["Delete XY?", "It is old."]),
        ("<b>Do not drink. Keep it <i>cold</i>.</b> Call us.", ["Do not drink.", "Keep it [cold].", "Call us."]),
        ("Good! 👍 See you.", ["Good!", "See you."]),
        ("It failed. %s", ["It failed."]),
    ],
)
def test_each_sentence_is_translated_apart_whatever_markup_it_has(text, sentences):
    assert seen(text) == sentences
    assert translated(text, *sentences) == text


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        (
            "We should not\ngive the keys to the man who\ncalled.\n",
            ["We should not give the keys to the man who called."],
        ),
        ("We spoke to Mr.\r\nSmith about it.", ["We spoke to Mr. Smith about it."]),
        ("Today the president met\nAngela Merkel in Berlin.", ["Today the president met Angela Merkel in Berlin."]),
        ("> We will not go to the\n> city today.", ["We will not go to the city today."]),
        (
            "Buy:\n- red apples\n- milk that is\n  not old\n\n1. Go.",
            ["Buy:", "red apples", "milk that is not old", "Go."],
        ),
        (
            "Dear John,\nThank you for it.\n\nBest wishes\nMary",
            ["Dear John,", "Thank you for it.", "Best wishes", "Mary"],
        ),
        ("Error opening file\nPlease try again.", ["Error opening file", "Please try again."]),
        ("apples\noranges\nbananas", ["apples", "oranges", "bananas"]),
        ("Name: %s\nSize: %d bytes\n", ["Name: XY", "Size: XY bytes"]),
        (
            "  --all     do not skip files that start\n            with a dot",
            ["do not skip files that start with a dot"],
        ),
    ],
)
def test_wrapped_lines_are_joined_and_every_other_break_stays(text, sentences):
    assert seen(text) == sentences
    assert translated(text, *sentences) == text


def test_a_translation_is_shared_out_over_the_lines_between_its_words():
    text = "We should not\ngive it to {name},\nor to anyone else.\n"
    assert translated(text, "Wir sollten es weder XY noch sonst jemandem geben.").split("\n") == [
        *("Wir sollten es", "weder {name} noch", "sonst jemandem geben.", ""),
    ]
    assert translated(text, "Nein,XY.") == "Nein,{name}.\n"
    assert share_out("我们不应该把钥匙给他。", [1, 1]) == ["我们不应该", "把钥匙给他。"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Keep it < 5 °C.", "KEEP IT < 5 °C."),
        ("The room costs ¥5000.", "THE ROOM COSTS ¥5000."),
        ("Well done 👍", "WELL DONE 👍"),
        ("Great👍job by 👨‍👩‍👧 today", "GREAT👍JOB BY 👨‍👩‍👧 TODAY"),
        ("Jiří Čunek visited Łódź.", "Jiří Čunek VISITED Łódź."),
        ("The flat has 50 m² now.", "THE FLAT HAS 50 m² NOW."),
    ],
)
def test_what_the_vocabulary_lacks_is_carried_over_with_its_word(text, expected):
    assert not any(map(SEGMENTER.vocabulary.lacks, seen(text)))
    assert translated(text) == expected


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("$1 changed the page $2.", "XY changed the page XZ."),
        ("Deleted by $3", "Deleted by XY"),
        ("The :attribute needs (:min) letters.", "The XY needs (XZ) letters."),
        ("Set max_length in ~/app/x or with --dry-run.", "Set XY in XZ or with XW."),
        ("Ask @maria, visit example.com/help or open main.py.", "Ask XY, visit XZ or open XW."),
    ],
)
def test_markers_are_placeholders(text, shown):
    assert seen(text) == [shown]
    assert translated(text, shown) == text


@pytest.mark.parametrize(
    ("label", "shown", "output", "expected"),
    [
        ("E_xit", "Exit", "Beenden", "_Beenden"),
        ("Pre_ferences", "Preferences", "Präferenzen", "Prä_ferenzen"),
        ("_Delete the folder", "Delete the folder", "Lösche den Ordner", "Lösche _den Ordner"),
        ("&Print %s", "Print XY", "XY drucken", "%s &drucken"),
        ("Find && &Replace", "Find XY Replace", "Suchen XY Ersetzen", "Suchen && E&rsetzen"),
        ("&Open...", "Open...", "打开...", "打开(&O)..."),
        ("Drag&drop here", "Drag&drop here", "Hier ablegen", "Hier ablegen"),
    ],
)
def test_a_mnemonics_word_is_translated_and_its_marker_goes_on_a_letter(label, shown, output, expected):
    assert seen(label) == [shown]
    assert translated(label, output) == expected


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("{n, plural, =0 {No cats.} other {You have # cats.}}", "{n, plural, =0 {NO CATS.} other {YOU HAVE # CATS.}}"),
        ("See {g, select, f {her {x}} other {them}} now", "SEE {g, select, f {HER {x}} other {THEM}} NOW"),
        ("{g, select, f {{n, plural, other {# cats}}}}", "{g, select, f {{n, plural, other {# CATS}}}}"),
        ("Got {{PLURAL:$1|one page|$1 pages}}.", "GOT {{PLURAL:$1|ONE PAGE|$1 PAGES}}."),
        ("{0} No cats|[1,*] Some :count cats", "{0} NO CATS|[1,*] SOME :count CATS"),
    ],
)
def test_the_messages_of_a_choice_are_translated_and_its_syntax_stays(message, expected):
    assert translated(message) == expected


def test_a_models_braces_and_apostrophes_cannot_break_icu():
    message = "{n, plural, other {of {name}}}"
    assert translated(message, "d'XY") == "{n, plural, other {d''{name}}}"
    assert SEGMENTER.segment(message)[1](["de XY }"])[0].count("}") == 3


@pytest.mark.parametrize("escape", ["\\'", "&apos;", "&#39;"])
def test_escaped_apostrophes_are_those_that_the_translation_needs(escape):
    text = f"Don{escape}t call <a id='x'>him</a> now"
    assert seen(text) == ["Don't call [him] now"]
    assert translated(text, "Ruf [ihn] nicht an") == "Ruf <a id='x'>ihn</a> nicht an"
    assert translated(text, "N'appelle pas [l'ami]") == f"N{escape}appelle pas <a id='x'>l{escape}ami</a>"


def test_a_model_of_text_that_moses_escaped_reads_entities():
    moses = make_segmenter(string.ascii_letters + "&;.")
    text = "the man &apos;s sign says &quot; stop . &quot;"
    assert seen(text, moses) == [text]
    assert translated(text, "sein schild sagt halt .", segmenter=moses) == "sein schild sagt halt ."


def test_a_term_in_capitals_is_put_in_since_a_model_would_hardly_read_it():
    segmenter = make_segmenter(glossary=Glossary({"safety helmet": "Schutzhelm"}))
    assert translated("SAFETY HELMET REQUIRED", "XY nötig", segmenter=segmenter) == "Schutzhelm nötig"


@settings(max_examples=60)
@given(st.lists(texts, min_size=1, max_size=3), st.sampled_from([" ", ". The ", "\n", "\n\n- "]))
def test_every_span_is_kept_whatever_the_layout(parts, gap):
    text = gap.join(parts)
    segments, build = SEGMENTER.segment(text)
    check_kept(text, build([masked.text for masked in segments.masked])[0])


@pytest.mark.parametrize("level", ["<b>", "<b>a "])
def test_deeply_nested_tags_take_linear_memory(level):
    def peak(depth):
        text = level * depth + "word" + "</b>" * depth
        tracemalloc.start()
        segments, build = SEGMENTER.segment(text)
        assert build([masked.text for masked in segments.masked])[0] == text
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    peak(100)  # This compiles the regular expressions.
    assert peak(1200) < 6 * peak(300)
