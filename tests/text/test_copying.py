import pytest

from transformer.text.checks import is_untranslated


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("Settings", "Settings"),
        ("I’m not here.", "I'm not here!"),
        ("He said: we will never give up.", "Er sagte: we will never give up."),
        ("He said: we will never give up.", "他说：we will never give up。"),
        ("我不知道。", "我不知道."),
        ("他说我们明天早上一起去学校看老师。", "He said 我们明天早上一起去学校看老师."),
        ("मुझे हिंदी पसंद है", "मुझे हिंदी पसंद है"),
    ],
)
def test_a_copied_line_or_run_of_words_is_untranslated(source, output):
    assert is_untranslated(source, output)


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("The hotel is in Berlin.", "Das Hotel ist in Berlin."),
        ("She read The Lord of the Rings.", "Sie las The Lord of the Rings."),
        ("https://example.org/a/b", "https://example.org/a/b"),
        ("{name}: %s, X1", "{name}: %s, X1"),
        ("我在北京大学学习。", "私は北京大学で勉強します。"),
        ("Hello", ""),
    ],
)
def test_names_addresses_and_placeholders_may_be_copied(source, output):
    assert not is_untranslated(source, output)
