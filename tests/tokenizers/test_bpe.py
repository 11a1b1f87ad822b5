import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.runs import SOURCES, TARGETS
from transformer.text.languages import count_han
from transformer.tokenizers.bpe import CONTROL_TOKENS, END_ID, train_bpe

AWKWARD = ["a </s> b <pad> <s>", "<0x41> ▁x", "  two  spaces  ", " 我 ，？", "🦙\u200d\x00\r\t\u2028"]
TOKENIZER = train_bpe(SOURCES + TARGETS + AWKWARD * 50, 8000)


@settings(max_examples=500)
@given(st.text() | st.lists(st.sampled_from([*AWKWARD, *" \n我a1。", "</s>", "学校"])).map("".join))
@example("")
@example(" ")
def test_any_text_round_trips(text):
    *ids, end = TOKENIZER.encode_source([text])[0]
    assert TOKENIZER.decode(ids) == text
    assert end == END_ID
    assert all(token >= len(CONTROL_TOKENS) for token in ids)


def test_shrinks_to_suit_a_small_corpus():
    assert TOKENIZER.size < 1000
    assert len(TOKENIZER.encode_source(["the teacher"])[0]) == 3


@pytest.mark.parametrize("size", [280, 350])
def test_keeps_within_the_size_and_is_repeatable(size):
    first, second = (train_bpe(SOURCES + TARGETS, size) for _ in range(2))
    assert first.size <= size
    assert first.files == second.files
    assert first.decode(first.encode_target(TARGETS)[0]) == TARGETS[0]


def test_chinese_tokens_are_word_sized():
    tokenizer = train_bpe(TARGETS * 5, 8000, max_han_piece=2)
    assert max(count_han(tokenizer.piece(token)) for token in range(tokenizer.size)) == 2
