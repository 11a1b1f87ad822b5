import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer.storage.migrate import statistics_from_vocabulary
from transformer.text.normalize import Normalizer, corpus_statistics

ENGLISH = ["I'm here, aren't I?", 'He said "no" - twice...', "It costs 42 at the café."] * 20 + ["It’s odd\u200b."]
CURLY = ["I’m here.", "He said “no”.", "She said ‘yes’ — twice."] * 20 + ['It\'s "odd".']
GERMAN = ["Er sagte „nein“.", "Gut."]
CHINESE = ["你好，汤姆。", "他说：“你好吗？”", "汤姆有3个。"] * 20 + ["你好,汤姆?"]


@pytest.mark.parametrize(
    ("sources", "text", "expected"),
    [
        (ENGLISH, "\t I’m\u00a0here,\u202f aren‘t\u3000I？ ", "I'm here, aren't I?"),
        (ENGLISH, "\ufeffHe sa\u00adid “no” – twice…\u200b", 'He said "no" - twice...'),
        (ENGLISH, "It costs ４２ at the cafe\u0301。\x00", "It costs 42 at the café."),
        (ENGLISH, "a ﬁne\u2011tuned\tx²", "a fine-tuned x²"),
        (CURLY, 'I\'m "here" — ‘now’ and "then".', "I’m “here” — ‘now’ and “then”."),
        (CURLY, "the end.”", "the end.”"),
        (ENGLISH, "\u2800\u3164\U000e0001a\ufe00 ‹b›\u2024", 'a "b".'),
        (["Ça va\u00a0?", "Il dit «\u202foui\u202f»."], "«\u00a0Il\u00a0va » ?", "«\u202fIl va\u202f»\u00a0?"),
        (["甲\u3000乙"], "丙 丁", "丙\u3000丁"),
        (CHINESE, '你好。"他说。', "你好。”他说。"),
        (GERMAN, 'Er sagte "ja".', "Er sagte „ja“."),
        (CHINESE, '他说:"你好, 汤姆有3,000个?" 好.', "他说：“你好，汤姆有3,000个？” 好。"),
        (["a\tb  c"], " a\tb  c\u00a0d", "a\tb  c d"),
        (["می\u200cروم"], "می\u200cروم\u200e", "می\u200cروم"),
        ([unicodedata.normalize("NFD", "Tür")], "Tür", "Tu\u0308r"),
    ],
)
def test_a_mark_becomes_the_corpus_most_common_variant(sources, text, expected):
    assert Normalizer(corpus_statistics(sources))(text) == expected


@pytest.mark.parametrize("sources", [ENGLISH, CURLY, GERMAN, CHINESE])
def test_text_in_the_corpus_style_is_unchanged(sources):
    assert list(map(Normalizer(corpus_statistics(sources)), sources[:2])) == sources[:2]


@given(st.text(max_size=60), st.sampled_from([ENGLISH, CURLY, CHINESE]))
def test_any_text_comes_out_trimmed_and_on_one_line(text, sources):
    normalized = Normalizer(corpus_statistics(sources[:3]))(text)
    assert normalized == " ".join(normalized.split())


def test_a_joint_vocabulary_alone_changes_only_what_it_is_sure_of():
    normalize = Normalizer(statistics_from_vocabulary([*"ab'’\"“”,，.。你", " a"]))
    assert normalize(' a’b，“你”,\u00a0"你".') == 'a\'b，“你”, "你".'


def test_a_vocabulary_tells_whether_numbers_were_common():
    words = [f"{first}{second}" for first in "abcdefghijklmnopqrstuvwxyz" for second in "abcdefghijklmnopqrstuvwxyz"]
    numbers = [f" {digit}" for digit in range(10)]
    assert (
        statistics_from_vocabulary(words + numbers).wordless,
        statistics_from_vocabulary(words[:100] + numbers).wordless,
    ) == (0, 1)
