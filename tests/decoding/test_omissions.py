import re

import numpy as np
import pytest

from transformer.decoding.details import omitted_spans, word_tokens

LONG = "one two three four five six seven eight nine ten eleven twelve"


def omitted(text, translated, token=r"\w+"):
    """Each token in `translated` gets an output token, which also attends a little to all the others."""
    words = [found.span() for found in re.finditer(token, text)]
    links = 0.7 * np.eye(len(words))[list(translated)] + 0.3 / len(words)
    return [text[start:end] for start, end in omitted_spans(text, words, links)]


@pytest.mark.parametrize(
    ("text", "translated", "expected"),
    [
        (LONG, range(12), []),
        (LONG, [11, 0, 3, 4, 7, 8, 8, 8], []),
        (LONG, [0, 1, 2, 11], ["four five six seven eight nine ten eleven"]),
        (LONG, [], [LONG]),
        ("I did not, but we all went home.", range(3, 8), []),
        ('"I did not." But we all went home.', range(3, 8), ["I did not"]),
        ("We all went home. He did not come.", [0, 1, 2, 3, 5], ["He did not come"]),
        ("We all went home. He did not come.", [0, 1, 2, 3, 5, 7], []),
        ("Mr. Smith went home.", range(1, 4), []),
    ],
)
def test_a_long_run_or_a_whole_sentence_is_an_omission_and_a_few_words_are_not(text, translated, expected):
    assert omitted(text, translated) == expected


def test_omitted_spans_are_whole_words_except_in_chinese():
    assert omitted("Well, incomprehensibly so", range(6), r"\w") == ["incomprehensibly so"]
    assert omitted("我们明天去学校。他不去。", range(7), r"\w") == ["他不去"]


def test_punctuation_and_tokens_without_offsets_are_not_words():
    assert word_tokens("Hi, 2", [None, (0, 2), (2, 3), (4, 5)]) == {1: (0, 2), 3: (4, 5)}
    assert omitted_spans("...", [], np.ones((1, 0))) == []
