"""Texts with every kind of span, whose spans are known without looking for them."""

import re
from collections import Counter

from hypothesis import strategies as st

UNNUMBERED = ["%s", "%d", "%.2f", "{}"]
OTHERS = [
    *("%(name)s", "%1$d", "{user}", "{{days}}", "${total}", "{n, plural, one {#} other {#+}}", "%%", "$HOME"),
    *("https://example.com/a?b=1&c=2", "help@example.org", "`git push`", "&amp;", "&#39;", r"\n", r"\u00e9"),
    *("<br/>", '<img src="a.png" alt="a > b">', "<!-- later -->", "{% endif %}"),
]
TAGS = [("<b>", "</b>"), ('<a href="/x?y={z}">', "</a>"), ("<i>", "</i>"), ("<0>", "</0>"), ("<p>", "</p>")]
WORDS = ["the", "cat", "sees", "a", "dog.", "猫", "XY", "(big)", "[old]"]
_EVERY = [*UNNUMBERED, *OTHERS, *(tag for pair in TAGS for tag in pair)]
_KNOWN = re.compile("|".join(map(re.escape, sorted(_EVERY, key=len, reverse=True))))


def _tagged(inner):
    return st.builds(lambda pair, text: pair[0] + text + pair[1], st.sampled_from(TAGS), inner)


_pieces = st.sampled_from(WORDS) | st.sampled_from(WORDS) | st.sampled_from(UNNUMBERED) | st.sampled_from(OTHERS)
_runs = st.lists(_pieces, min_size=1, max_size=4).map(" ".join)
texts = st.recursive(
    _runs, lambda inner: st.lists(inner | _tagged(inner), min_size=1, max_size=3).map(" ".join), max_leaves=5
)


def check_kept(source, output):
    before, after = _KNOWN.findall(source), _KNOWN.findall(output)
    assert Counter(after) == Counter(before)
    assert [span for span in after if span in UNNUMBERED] == [span for span in before if span in UNNUMBERED]
    assert _with_their_tags(after) == _with_their_tags(before)


def _with_their_tags(spans):
    closing, opened, found = dict(TAGS), [], Counter()
    for span in spans:
        if span in closing.values():
            assert closing[opened.pop()] == span
        found[span, *opened] += 1
        if span in closing:
            opened.append(span)
    assert not opened
    return found
