import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.spans import OTHERS, UNNUMBERED, check_kept, texts
from transformer import TransformerError
from transformer.text.masking import MaskedText, hides_a_word, mask
from transformer.text.placeholders import (
    MaskToken,
    Placeholder,
    compile_patterns,
    count_placeholders,
    default_mask_tokens,
    find_placeholders,
    loses_placeholder,
    probe_mask_tokens,
)
from transformer.text.unmasking import unmask
from transformer.tokenizers.bpe import train_bpe


def spans_of(text, *patterns):
    return [span.text for span in find_placeholders(text, compile_patterns(patterns))]


def masked(text, can_write=bool):
    parts = mask(text, find_placeholders(text), default_mask_tokens(can_write))
    return parts, [part.text for part in parts if isinstance(part, MaskedText)]


def translated(text, *outputs):
    return unmask(masked(text)[0], outputs, ())


@pytest.mark.parametrize("span", [*UNNUMBERED, *OTHERS, "%@", "%1", "%-10lu", "%<n>d", "%USER%", "<%= x %>", r"C:\new"])
def test_each_kind_is_found_whole(span):
    assert spans_of(f"See {span}, or ({span}).") == [span, span]
    assert spans_of(f"请看{span}。") == [span]


@pytest.mark.parametrize("text", ["85% of 10 GB", "50%off", "$5 or US$ 6", "a < b > c", "R&D; AT&T", "@home", "&Edit"])
def test_ordinary_text_has_none(text):
    assert spans_of(text.replace(";", "")) == []


@pytest.mark.parametrize(
    "span",
    [
        *("%'d", "%.f", "%[1]d", "%#@files@", "%1$#@files@", "%1!s!", "$t(key)", r"\U0001F600", r"\033[1m"),
        *("HTTP://A.ORG", "s3://a/b", "git+ssh://a/b", "<http://a.org>", "<bob@a.org>", "josé@münchen.de"),
        *("<CODE>a b</CODE>", "``a ` b``", "<!DOCTYPE html>"),
    ],
)
def test_rarer_kinds_are_found_whole(span):
    assert spans_of(f"See {span}, or ({span}).") == [span, span]


def test_a_placeholder_may_follow_a_digit():
    assert spans_of("%1%2, %1%s and x86%s, but not 5%off or 5%6") == ["%1", "%2", "%1", "%s", "%s"]


@pytest.mark.parametrize("opening", ["{", "{a ", "<!-- ", "<% ", "<? ", "<code>a "])
def test_a_line_of_opening_marks_takes_linear_time(opening):
    start = time.process_time()
    find_placeholders(opening * 10_000)
    assert time.process_time() - start < 2


def test_a_users_patterns_join_the_spans_that_they_overlap():
    assert spans_of("Acme Cloud has SKU-{id}x and %s.", r"Acme \w+", r"SKU-\S", "q*") == [
        "Acme Cloud",
        "SKU-{id}",
        "%s",
    ]
    with pytest.raises(TransformerError, match="no regular expression"):
        compile_patterns(["("])


def test_a_damaged_span_is_noticed():
    assert loses_placeholder("Hello, {name}!", "Hallo, name!")
    assert loses_placeholder("%s of %s", "%s von")
    assert not loses_placeholder("Hello, {name}!", "Hallo, {name}!")


@pytest.mark.parametrize(
    ("text", "seen"),
    [
        ("Hello, {name}!", ["Hello, XY!"]),
        ("XY is %s", ["XY is XZ"]),
        ("<p><b>All of it</b></p>", ["All of it"]),
        (r"Line one\nLine two", ["Line one", "Line two"]),
        ("At %H:%M, <b>%d</b> of %dpx", ["At XY, XZ of XW"]),
        ("%s: {a} 42", []),
        ("Password<span>*</span>", ["Password"]),
        ('<i class="icon"></i>No smoking', ["No smoking"]),
        ("<img/>I win <b>%d</b>px", ["I win XY"]),
        ('Buy <span translate="no">Red <b>Apple</b></span> now', ["Buy XY now"]),
        ('<p class="big notranslate">Good day</p><p>Go on</p>', ["Go on"]),
        ("【甲】（乙）<b>丙</b>", ["【甲】（乙） XY 丙 XZ"]),
        ("A <c.red>red</c> <00:01.500>one", ["A [red] XY one"]),
    ],
)
def test_the_model_sees_few_mask_tokens(text, seen):
    assert masked(text)[1] == seen


def test_spans_go_where_their_mask_tokens_are():
    assert translated("{a} sees {b}", "XZ被XY看见") == ("{b}被{a}看见", False)
    assert translated("Click <b>Save</b>, then", "Auf [ Speichern ] klicken") == ("Auf <b>Speichern</b> klicken", False)
    assert translated("{a} and {b}", "是XYXZ") == ("是{a} {b}", False)
    assert translated("See {a}.", "Siehe XY .") == ("Siehe {a}.", False)
    assert translated("  <i>Hi %s</i> ", "Hallo XY") == ("  <i>Hallo %s</i> ", False)


@pytest.mark.parametrize("output", ["XZ eins XY zwei", "eins zwei", "XY eins XZ XZ zwei"])
def test_mask_tokens_that_are_lost_doubled_or_out_of_order_are_placed_by_guess(output):
    assert translated("%s one two %d", output) == ("%s eins zwei %d", True)


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("%s one two %d", "eins XY zwei", "eins %s zwei %d"),
        ("I like {name} and <b>cats</b>.", "我喜欢XY和猫。", "我喜欢{name}和<b>猫</b>。"),
        ("I saw {name} in the <b>park</b>.", "我在公园里看到了XY。", "我在公园里看到<b>了</b>{name}。"),
        (
            "Ask <b>dear {name}</b> about it.",
            "Frag die liebe XY danach.",
            "Frag <b>die liebe {name}</b> danach.",
        ),
        ("{a} has <b>red</b> cars", "hat Autos in [Rot]", "{a} hat Autos in <b>Rot</b>"),
    ],
)
def test_what_the_model_placed_stays_there_when_other_spans_are_guessed(source, output, expected):
    assert translated(source, output) == (expected, True)


def test_tags_that_are_placed_by_guess_enclose_a_word():
    assert translated("Open the <b>door</b>.", "开门。") == ("开<b>门</b>。", True)
    assert translated("Say to <b>a</b> friend hi", "Sag etwas")[0] == "Sag <b>etwas</b>"


def test_a_tag_inside_a_word_does_not_split_it():
    assert translated("<u>S</u>ave it", "[S]peichern") == ("<u>S</u>peichern", False)


def test_an_apostrophe_that_is_left_without_its_word_is_flagged():
    assert translated(r"Don\'t go", "Geh nicht XY.") == (r"Geh nicht\'.", True)
    assert translated("A caf&eacute;s door", "Caf XY s Tür") == ("Caf&eacute;s Tür", False)


def test_a_word_that_a_placeholder_swallows_is_noticed():
    texts = "%d file%s", "%dpx and %s", "Password<img/>"
    assert [hides_a_word(text, find_placeholders(text)) for text in texts] == [True, False, False]


def test_a_users_pattern_may_depend_on_the_sources_words():
    text, patterns = "Get version 2b now", compile_patterns([r"(?<=version )\w+"])
    parts = mask(text, find_placeholders(text, patterns), default_mask_tokens(bool))
    assert unmask(parts, ["Hol Fassung XY"], patterns) == ("Hol Fassung 2b", False)


def test_without_protection_a_lost_span_does_not_undo_the_translation():
    parts = mask("Ask Acme about {name}", [Placeholder(4, 8, "商店")], default_mask_tokens(bool))
    assert unmask(parts, ["Frag XY nach name"], None) == ("Frag 商店 nach name", False)


def test_a_name_with_a_consistent_translation_becomes_a_mask_token():
    tokenizer = train_bpe(["Tom Mary John 汤姆。 来了。 他。"] * 9, 400)

    def translate(lines):
        return tokenizer.encode_target(["汤姆。" if "Tom" in line else "他。" for line in lines])

    mask_tokens = probe_mask_tokens(tokenizer, default_mask_tokens(bool), translate)
    assert mask_tokens.words[:2] == [MaskToken("Tom", "汤姆"), MaskToken("XY", "XY")] and not mask_tokens.brackets
    (part,) = parts = mask("Ask {a} for %s", find_placeholders("Ask {a} for %s"), mask_tokens)
    assert part.text == "Ask Tom for XY"
    assert unmask(parts, ["向汤姆要XY"], ()) == ("向{a}要%s", False)


def test_markup_that_the_model_adds_is_removed():
    assert translated("Pay {sum} now", "Zahle $XY %s jetzt") == ("Zahle {sum} s jetzt", True)
    assert translated("See www.a.org now", "Siehe XY-Seite")[0] == "Siehe www.a.org -Seite"


@settings(max_examples=150)
@given(texts, st.data(), st.booleans())
def test_every_span_is_kept_whatever_the_model_writes(text, data, can_write):
    parts, seen = masked(text, lambda _: can_write)
    noise = st.sampled_from(
        ["XY", "XZ", "[", "]", "(", ")", "wort", "猫", " ", "{", "}", "%", "s", "<b>", "\\", "`", "$"]
    )
    outputs = [
        data.draw(st.permutations(each.split()).map(" ".join) | st.lists(noise, max_size=8).map("".join))
        for each in seen
    ]
    output, _ = unmask(parts, outputs, ())
    check_kept(text, output)
    assert count_placeholders(output) == count_placeholders(text)


@given(texts)
def test_a_model_that_copies_gives_the_source_back(text):
    parts, seen = masked(text)
    assert unmask(parts, seen, ()) == (text, False)
