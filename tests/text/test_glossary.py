import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer import TransformerError
from transformer.decoding.constraints import read_glossary
from transformer.text.glossary import Glossary, uses_term

ENTRIES = {"war": "Krieg", "cold war": "Kalter Krieg", "very cold": "eiskalt", "US": "USA", "C++": "C++", "猫": "cat"}


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("A war, a warm ward, a post-war year.", ["Krieg", "Krieg"]),
        ("The Cold  War", ["Kalter Krieg"]),
        ("very cold war", ["eiskalt", "Krieg"]),
        ("Tell us about the US and C++.", ["USA", "C++"]),
        ("我的猫在ＵＳ。", ["cat", "USA"]),
    ],
)
def test_terms_match_as_whole_words_and_longest_first(text, found):
    assert [term.translation for term in Glossary(ENTRIES).find(text)] == found


@pytest.mark.parametrize("text", ["Wear safety helmets.", "SAFETY HELMET RULES", "NO SAFETY HELMETS", "points of sale"])
def test_a_term_is_found_in_capitals_and_in_the_plural_and_its_translation_may_be_too(text):
    (term,) = Glossary({"safety helmet": "Schutzhelm", "point of sale": "Schutzhelm"}).find(text)
    assert term.is_used_in("Die Schutzhelme") and term.is_used_in("SCHUTZHELM") and not term.is_used_in("Die Helme")


def test_short_words_and_false_plurals_are_not_variants():
    assert not Glossary({"it": "es", "us": "uns", "new": "neu"}).find("its US news")


def test_an_entry_with_a_capital_matches_a_title():
    assert Glossary({"Sign in": "Anmelden"}).find("Sign In")


def test_a_translation_may_gain_a_capital_at_the_start_of_any_sentence():
    assert uses_term("<b>Anmelden</b>", "anmelden", ["Anmelden"])
    assert not uses_term("<b>Zum Anmelden</b>", "anmelden", ["Zum Anmelden"])


words = st.lists(st.sampled_from(["a", "ab", "b", "c"]), min_size=1, max_size=3).map(" ".join)


@given(st.sets(words, max_size=5), st.lists(words, max_size=4).map(" ".join))
def test_matching_equals_brute_force(terms, text):
    places = [found.span(1) for term in terms for found in re.finditer(rf"\b(?=({term})\b)", text)]
    expected = []
    for start, end in sorted(places, key=lambda place: (place[0] - place[1], place[0])):
        if all(end <= before or after <= start for before, after in expected):
            expected.append((start, end))
    assert [term[:2] for term in Glossary(dict.fromkeys(terms, "x")).find(text)] == sorted(expected)


def test_a_translation_counts_as_written_and_as_whole_words():
    assert (
        uses_term("Der Krieg-Film", "Krieg") and uses_term("我的猫咪", "猫") and uses_term("Eiskalt ist es.", "eiskalt")
    )
    assert not any(uses_term(output, "Krieg") for output in ("des Krieges", "Weltkrieg", "der krieg", "ÜKrieg"))


def test_a_glossary_says_what_it_leaves_out(tmp_path, capsys):
    path = tmp_path / "terms.tsv"
    path.write_text("war\t Krieg \nwar\tKampf\nwar\tKrieg\npeace\t\n")
    assert read_glossary(str(path)) == {"war": "Krieg"}
    stderr = capsys.readouterr().err
    assert "1 entry for a term that already has a translation, such as 'war'" in stderr and "'peace'" in stderr


def test_a_glossary_has_columns_of_its_own(tmp_path):
    path = tmp_path / "terms.csv"
    path.write_text("en,de,zh\nwar,Krieg,战争\n", "gbk")
    assert read_glossary(str(path), ("en", "zh"), "gbk") == {"war": "战争"}
    with pytest.raises(TransformerError, match="--glossary-columns"):
        read_glossary(str(path), ("en", "fr"), "gbk")
