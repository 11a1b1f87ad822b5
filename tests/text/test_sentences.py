from hypothesis import given
from hypothesis import strategies as st

from transformer.text.scripts import is_chinese, join_sentences
from transformer.text.sentences import split_sentences, split_to_fit

SIX = ["Dr. Lee came in.", "It weighs 3.5 kilos.", "Is it raining?", "We left.", "The bus was late!", "Nobody minded."]


def test_titles_and_decimals_are_not_split():
    assert split_sentences(" ".join(SIX), "en") == SIX


def test_the_language_matters():
    assert split_sentences("Er kam am 3. Mai an. Dann ging er.", "de") == ["Er kam am 3. Mai an.", "Dann ging er."]


def test_chinese_is_joined_without_spaces():
    assert split_sentences("下雨了。你好吗？", "en") == ["下雨了。", "你好吗？"]
    assert join_sentences(["下雨了。", "你好吗?", "Tom 来了。"]) == "下雨了。你好吗?Tom 来了。"
    assert join_sentences(["Es regnet.", "", "Gut."]) == "Es regnet. Gut."


def test_a_long_sentence_is_cut_at_a_clause():
    assert split_to_fit("one two, three four five", lambda part: len(part) < 20) == ["one two,", "three four five"]


@given(st.text(max_size=200) | st.text("ab .,!。我", max_size=200))
def test_splitting_loses_nothing(text):
    parts = [part for each in split_sentences(text, "en") for part in split_to_fit(each, lambda part: len(part) <= 9)]
    assert all(len(part) <= 9 for part in parts)
    assert "".join("".join(parts).split()) == "".join(text.split())


def test_references_are_chinese_by_majority():
    assert is_chinese(["我喜欢 Python 和 JAX。"])
    assert not is_chinese(["Die Stadt 北京 ist sehr groß."])
