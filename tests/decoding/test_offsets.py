import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer.decoding.details import token_offsets

ADDRESS = "https://example.org/" + "a/b?c=1&" * 30


@pytest.mark.parametrize(
    ("token_texts", "text", "expected"),
    [
        (["", " A", " ca", "t", " ", "."], "  A\tcat .", [None, "A", "ca", "t", None, "."]),
        (["I", "'m", " fi", "ne", "..."], "I’m ﬁne…", ["I", "’m", "ﬁ", "ne", "…"]),
        (["co", "operate", " café"], "co\xadoperate cafe\u0301", ["co", "operate", "cafe\u0301"]),
        (["Hi", " X", "1", "!"], "Hi {name1}!", ["Hi", "{name1}", "{name1}", "!"]),
        (
            ["See", " X1", " for", " the", " rest"],
            f"See {ADDRESS} for the rest",
            ["See", ADDRESS, "for", "the", "rest"],
        ),
        (["I", " like", " \ufffd", "."], "I like 北京.", ["I", "like", "北京", "."]),
        (["a", "\ufffd", "..."], "a}…", ["a", "}", "…"]),
        (["是", *"\ufffd" * 6, "。"], "是龘靐。", ["是", *"龘龘龘靐靐靐", "。"]),
        (["A", " cat"], "A cat, and all that was cut off", ["A", "cat"]),
        (["A"], "", [None]),
    ],
)
def test_tokens_are_found_in_a_text_that_differs(token_texts, text, expected):
    assert [span and text[slice(*span)] for span in token_offsets(token_texts, text)] == expected


def test_a_long_text_that_repeats_itself_stays_in_step():
    found = token_offsets(["I", "'m", " here", "."] * 300, "I’m here. " * 300)
    assert found[2::4] == [(10 * number + 4, 10 * number + 8) for number in range(300)]


@given(st.lists(st.text("ab \x1f\ufffd", max_size=4)), st.text("abc \x1f\u3000"))
def test_offsets_lie_in_the_text_and_in_order(token_texts, text):
    found = token_offsets(token_texts, text)
    spans = [span for span in found if span]
    assert len(found) == len(token_texts)
    assert spans == sorted(spans)
    assert all(0 <= start < end <= len(text) for start, end in spans)
