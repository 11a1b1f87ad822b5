import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer import TransformerError
from transformer.text.languages import detect_writing_system, join_sentences
from transformer.text.sentences import base_language, split_sentences, split_to_fit

SIX = ["Dr. Lee came in.", "It weighs 3.5 kilos.", "Is it raining?", "We left.", "The bus was late!", "Nobody minded."]


def test_titles_and_decimals_are_not_split():
    assert split_sentences(" ".join(SIX), "en") == SIX


def test_the_language_matters():
    assert split_sentences("Er kam am 3. Mai an. Dann ging er.", "de") == ["Er kam am 3. Mai an.", "Dann ging er."]


@pytest.mark.parametrize(
    "first", ["Es war im 17. Jahrhundert.", "Это А. С. Пушкин.", "「行こう。」と言った。", '"Why?" Tom asked.']
)
def test_other_languages_are_not_cut_too_often_when_no_language_is_given(first):
    assert split_sentences(f"{first} OK.", "en") == [first, "OK."]


def test_chinese_is_joined_without_spaces():
    assert split_sentences("下雨了。你好吗？", "en") == ["下雨了。", "你好吗？"]
    assert join_sentences(["下雨了。", "你好吗?", "Tom 来了。"]) == "下雨了。你好吗?Tom 来了。"
    assert join_sentences(["Es regnet.", "", "Gut."]) == "Es regnet. Gut."


def test_a_long_sentence_is_cut_at_a_clause():
    assert split_to_fit("one two, three four five", lambda part: len(part) < 20) == ["one two,", "three four five"]


@given(st.text(max_size=200) | st.text('aB .,!。我"(”', max_size=200))
def test_splitting_loses_nothing(text):
    parts = [part for each in split_sentences(text, "en") for part in split_to_fit(each, lambda part: len(part) <= 9)]
    assert all(len(part) <= 9 for part in parts)
    assert "".join("".join(parts).split()) == "".join(text.split())


@pytest.mark.parametrize("marks", ['""', "“”", "„“", "«»", "()", "''"])
def test_a_long_quotation_is_split(marks):
    inside = ["The bridge is closed.", "The ferry isn't here.", "Dr. Lee will walk."]
    expected = [f"She said, {marks[0]}{inside[0]}", inside[1], inside[2] + marks[1]]
    assert split_sentences(" ".join(expected), "en") == expected


@pytest.mark.parametrize(
    "sentences",
    [
        ['"The bridge is closed (again).', "The ferry is late (as usual).", 'We will walk."'],
        ['"He said "no".', 'She said "yes".', 'We stayed."'],
        ["“I am tired.", "Go home.", "Sit down.”"],
        ['"I want to go home.', 'Please call me."', "Then he left.", '"Do come back soon, all of you."'],
        ["'The ferry is late.", "We'll walk.'"],
        ['"Is it far from here to the station?" she asked.', "We stopped."],
        ["他说：“桥已经关了。”", "“船也晚了。", "我们走路。”"],
    ],
)
def test_quotations_and_brackets_hide_no_sentence(sentences):
    assert split_sentences(("" if "。" in sentences[0] else " ").join(sentences), "en") == sentences


def test_a_chinese_quotation_is_split_and_a_short_one_is_not():
    assert split_sentences("“桥关了。船晚了。我们走路。”", "zh") == ["“桥关了。", "船晚了。", "我们走路。”"]
    whole = 'She wrote "Go. Now." on the wall of the old station.'
    assert split_sentences(whole, "en") == [whole]


def test_a_language_is_found_by_any_of_its_codes():
    assert set(map(base_language, ["de", "de-DE", "de_AT", "DE", "deu"])) == {"de"}
    assert base_language("cmn_Hans") == "zh"
    for unknown in ("zz", "German", "", "und", "x-mine"):
        with pytest.raises(TransformerError, match="--language can't be"):
            base_language(unknown)


@pytest.mark.parametrize(
    ("text", "writing"),
    [
        ("我喜欢 Python 和 JAX。", "chinese"),
        ("Die Stadt 北京 ist sehr groß.", "spaced"),
        ("나는 책을 좋아한다.", "spaced"),
        ("मुझे किताब पसंद है।", "spaced"),
        ("東京都の天気予報。", "unspaced"),
        ("ฉันชอบหนังสือ", "unspaced"),
        ("ຂ້ອຍມັກປຶ້ມ", "unspaced"),
        ("ខ្ញុំចូលចិត្តសៀវភៅ", "unspaced"),
        ("စာအုပ်ကြိုက်တယ်", "unspaced"),
        ("བོད་ཡིག", "unspaced"),
    ],
)
def test_the_writing_system_is_that_of_most_of_the_text(text, writing):
    assert detect_writing_system([text]) == writing
