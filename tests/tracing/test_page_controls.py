"""The page's controls, by mouse and by keyboard, with a sentence of 50 tokens."""

from dataclasses import replace

import numpy as np
import pytest

from tests.tracing.traces import TOKENS, long_trace

pytestmark = pytest.mark.browser

PHONE, DESKTOP = (360, 640), (1280, 800)
# An element is in view if it is neither scrolled away nor covered.
IN_VIEW = """element => {
    const { left, right, top, bottom } = element.getBoundingClientRect();
    return [left + 3, right - 3].every(x => element.contains(document.elementFromPoint(x, (top + bottom) / 2)));
}"""
FOCUSED_STOP = """() => {
    const stop = document.activeElement.closest(".tokens, .strip, .matrix") ?? document.activeElement;
    return stop.id || stop.className;
}"""
SCROLL_TO_CENTER = (
    "element => scrollBy(0, element.getBoundingClientRect().top + element.offsetHeight / 2 - innerHeight / 2)"
)


@pytest.fixture
def trace():
    return long_trace("post-norm")


def numbers(tab, stack):
    return tab.locator(f"#{stack} .numbers").all_text_contents()


def thousandths(cells):
    return [round(10 * float(text.rstrip("%"))) for text in cells.all_text_contents()]


def check_links(links, weights, heading, keys):
    shown = thousandths(links.locator(".keys .token:not([hidden]) small"))
    assert sum(shown) == 1000
    np.testing.assert_allclose(shown, 1000 * weights, atol=1)
    strongest, caption = np.argmax(shown), links.locator(".caption").inner_text()
    assert caption.startswith(heading)
    assert f"looks most at {keys[strongest]} (no. {strongest + 1}, {shown[strongest] / 10}%)" in caption


def check_encoder(tab, trace, heading, token, layer=0, head=slice(None)):
    weights = np.atleast_2d(trace.encoder[layer]["self_attention"]["weights"][head, token]).mean(axis=0)
    check_links(tab.locator("#encoder .links"), weights, f"{heading} token {token + 1}:", trace.source_pieces)


def check_decoder(tab, trace, heading, step, layer=0, head=slice(None)):
    attended = {"self_attention": ["<start>", *trace.output_pieces][: step + 1], "cross_attention": trace.source_pieces}
    for links, (name, keys) in zip(tab.locator("#decoder .links").all(), attended.items(), strict=True):
        weights = np.atleast_2d(trace.decoder[layer][name]["weights"][head, step, : len(keys)]).mean(axis=0)
        check_links(links, weights, f"{heading} step {step + 1}:", keys)


def test_a_click_pins_a_token_and_the_pointer_only_previews(browse, trace):
    tab = browse(trace)
    first = numbers(tab, "encoder")
    tab.locator("#encoder .queries button").nth(5).click()
    pinned, height = numbers(tab, "encoder"), tab.evaluate("document.body.offsetHeight")
    assert pinned != first

    tab.locator(".matrix tbody th").nth(9).hover()
    check_encoder(tab, trace, "Preview of", 9)
    assert (numbers(tab, "encoder"), tab.evaluate("document.body.offsetHeight")) == (pinned, height)
    tab.mouse.wheel(0, 200)
    tab.locator("#encoder .row").last.hover()
    check_encoder(tab, trace, "Pinned", 5)
    assert numbers(tab, "encoder") == pinned

    tab.locator(".matrix tbody tr").first.locator("td").first.click()
    assert numbers(tab, "encoder") == first


def test_enter_pins_a_token_and_the_focus_only_previews(browse, trace):
    tab = browse(trace)
    first = numbers(tab, "encoder")
    for key in ("Tab", "ArrowRight", "ArrowRight"):
        tab.keyboard.press(key)
    check_encoder(tab, trace, "Preview of", 2)
    assert numbers(tab, "encoder") == first
    tab.keyboard.press("Enter")
    pinned = numbers(tab, "encoder")
    assert pinned != first

    tab.locator(".matrix button").last.focus()
    check_encoder(tab, trace, "Preview of", len(trace.source_ids) - 1)
    tab.keyboard.press("Tab")
    check_encoder(tab, trace, "Pinned", 2)
    assert numbers(tab, "encoder") == pinned

    tab.press("#token", "ArrowDown")
    tab.press("#encoder-layer", "ArrowDown")
    tab.press("#encoder-head", "Home")
    check_encoder(tab, trace, "Pinned", 3, layer=1, head=0)


def test_steps_are_taken_by_button_slider_and_token(browse, trace):
    tab = browse(trace)
    for act, step in (
        (lambda: tab.press("#previous", "Enter"), 0),
        (lambda: tab.click("#next"), 1),
        (lambda: tab.keyboard.press("Enter"), 2),
        (lambda: tab.press("#step", "End"), TOKENS - 1),
        (lambda: tab.press("#next", "Enter"), TOKENS - 1),
        (lambda: tab.click("#previous"), TOKENS - 2),
        (lambda: tab.locator("#decoder .queries button").nth(40).click(), 40),
    ):
        act()
        assert tab.inner_text("#step-number") == f"{step + 1} of {TOKENS}"
        assert tab.inner_text("#choice").startswith(f"Step {step + 1} writes {trace.output_pieces[step]}")
        check_decoder(tab, trace, "Pinned", step)


def test_an_earlier_decoder_token_is_previewed_under_its_own_number(browse, trace):
    tab = browse(trace)
    tab.fill("#step", "9")
    pinned = numbers(tab, "decoder")
    tab.locator("#decoder .queries button").nth(3).hover()
    check_decoder(tab, trace, "Preview of", 3)
    assert (tab.inner_text("#step-number"), numbers(tab, "decoder")) == ("preview 4", pinned)
    tab.mouse.move(0, 0)
    check_decoder(tab, trace, "Pinned", 8)
    assert tab.inner_text("#step-number") == f"9 of {TOKENS}"


def test_controls_and_numbers_agree_after_back(browse, trace):
    tab = browse(trace)
    tab.locator("#embedding-tokens button").nth(4).click()
    tab.fill("#step", "12")
    for stack in ("encoder", "decoder"):
        tab.select_option(f"#{stack}-layer", label="2")
        tab.select_option(f"#{stack}-head", label="1")
    before = numbers(tab, "encoder"), numbers(tab, "decoder")
    tab.goto("about:blank")
    tab.go_back()
    tab.wait_for_function("performance.getEntriesByType('navigation')[0].loadEventEnd > 0")
    controls = tab.locator(".controls :is(select, input)").evaluate_all("all => all.map(control => +control.value)")
    assert controls == [4, 1, 0, 12, 1, 0]
    check_encoder(tab, trace, "Pinned", 4, layer=1, head=0)
    check_decoder(tab, trace, "Pinned", 11, layer=1, head=0)
    assert (numbers(tab, "encoder"), numbers(tab, "decoder")) == before


@pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_a_long_sentence_stays_in_view(browse, trace, size):
    tab = browse(trace, size)
    assert tab.evaluate("document.documentElement.scrollWidth") <= size[0]
    shown = np.reshape(thousandths(tab.locator(".matrix td")), (len(trace.source_ids), -1))
    assert set(shown.sum(axis=1)) == {1000}

    tab.select_option("#token", index=len(trace.source_ids) - 1)
    matrix = tab.locator(".matrix")
    matrix.evaluate(SCROLL_TO_CENTER)
    matrix.evaluate("box => box.scrollLeft = box.scrollWidth")
    for last in ("thead th", "tbody th", "td"):
        assert matrix.locator(last).last.evaluate(IN_VIEW), last

    for step in (TOKENS, 25, 1):
        tab.fill("#step", str(step))
        for links in tab.locator(".links").all():
            links.evaluate(SCROLL_TO_CENTER)
            assert links.locator("[aria-pressed=true]").evaluate(IN_VIEW)
            assert links.locator(".caption").evaluate("caption => caption.scrollHeight <= caption.clientHeight")
        assert all(tab.locator(control).evaluate(IN_VIEW) for control in ("#previous", "#next", "#step-number"))


@pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])
@pytest.mark.parametrize("stack", ["encoder", "decoder"])
def test_the_sticky_controls_leave_the_page_still(browse, trace, size, stack):
    tab = browse(trace, size)
    links = tab.locator(f"#{stack} .links").last
    links.evaluate(SCROLL_TO_CENTER)
    top, box = links.bounding_box()["y"], tab.locator(f"#{stack}-layer").bounding_box()
    # Playwright's own click would scroll first.
    tab.mouse.click(box["x"] + 5, box["y"] + 5)
    for key in ("Escape", "Tab", "Shift+Tab", "ArrowDown", "Shift+Tab", "Tab"):
        assert links.bounding_box()["y"] == pytest.approx(top, abs=1)
        tab.keyboard.press(key)
    assert tab.evaluate("[document.activeElement.id, document.activeElement.value]") == [f"{stack}-layer", "1"]


@pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_each_strip_is_one_tab_stop_and_the_focus_is_in_view(browse, trace, size):
    tab = browse(trace, size)
    encoder = ["token", "encoder-layer", "encoder-head", "strip queries", "strip keys", "matrix"]
    decoder = ["previous", "step", "next", "decoder-layer", "decoder-head", *["strip queries", "strip keys"] * 2]
    stops = ["embedding-tokens", *encoder, *decoder]
    for key, expected in (("Tab", stops), ("Shift+Tab", stops[-2::-1])):
        for stop in expected:
            tab.keyboard.press(key)
            assert tab.evaluate(FOCUSED_STOP) == stop
            assert tab.locator(":focus").evaluate(IN_VIEW), stop
            if stop in ("embedding-tokens", "strip queries", "matrix"):
                tab.keyboard.press("End")  # Tab must leave the strip from any token, in either direction.


@pytest.mark.parametrize("strip", ["#embedding-tokens", "#encoder .queries", ".matrix", "#decoder .queries"])
def test_arrow_keys_move_within_a_strip_and_keep_the_token_in_view(browse, trace, strip):
    tab = browse(trace, PHONE)
    buttons = tab.locator(strip).first.locator("button")
    last = buttons.count() - 1
    buttons.first.focus()
    forwards = [("ArrowDown" if strip == ".matrix" else "ArrowRight", index) for index in range(1, 25)]
    ends = [("End", last), ("ArrowRight", last), ("ArrowLeft", last - 1), ("Home", 0), ("ArrowUp", 0)]
    for key, index in forwards + ends:
        tab.keyboard.press(key)
        assert buttons.nth(index).evaluate(f"button => button.matches(':focus') && ({IN_VIEW})(button)"), (key, index)


@pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_a_step_shows_its_token_and_the_answer_so_far_beside_the_button(browse, trace, size):
    tab = browse(trace, size)
    tab.locator("#decoder .links").first.evaluate(SCROLL_TO_CENTER)
    button = tab.locator("#next").bounding_box()
    for step in range(1, TOKENS):
        tab.mouse.click(button["x"] + 5, button["y"] + 5)
        assert tab.text_content("#writes .piece") == trace.output_pieces[step]
        assert tab.text_content("#so-far") == trace.partial_outputs[step]
    assert tab.text_content("#so-far") == trace.output != trace.partial_outputs[TOKENS // 2]
    for place in map(tab.locator, ("#writes .piece", "#so-far")):
        assert place.evaluate(IN_VIEW) and abs(place.bounding_box()["y"] - button["y"]) < 80
    assert tab.locator("#so-far").evaluate("box => box.scrollWidth - box.clientWidth - box.scrollLeft") <= 1


@pytest.mark.parametrize("width", [320, 360, 620, 920])
@pytest.mark.parametrize("family", ["post-norm", "t5"])
def test_the_page_never_scrolls_sideways(browse, family, width):
    trace, word = long_trace(family), "▁" + "Donaudampfschiff" * 4
    pieces = {name: [word, *getattr(trace, name)[1:]] for name in ("source_pieces", "output_pieces")}
    tab = browse(replace(trace, text=word, output=word, **pieces), (width, 640))
    assert tab.evaluate("document.documentElement.scrollWidth") <= width


def test_special_tokens_attention_and_flags_are_explained(browse, trace):
    tab = browse(trace)
    assert tab.locator("#legend dt").all_inner_texts() == ["▁", "</s>", "<start>", "<pad>", "<unk>", "龘 1/3"]
    assert tab.locator("#attention-legend dt").all_inner_texts()[:3] == ["Q", "K", "V"]
    assert "unknown_tokens" in trace.flags and tab.locator("#flags dt").all_inner_texts() == trace.flags
    assert "text that the vocabulary can't spell" in tab.inner_text("#flags")
    assert f"wrote {trace.output_pieces.count('<unk>')} <unk>" in tab.inner_text("header")
    tab.fill("#step", str(trace.output_pieces.index("<unk>") + 1))
    assert "forbid the likelier tokens" in tab.inner_text("#choice")
    assert "the answer has \ufffd in its place" in tab.inner_text("#choice")


def test_markup_in_the_users_text_stays_text(browse, trace):
    markup = "</script><img src=x>"
    pieces = [markup] * len(trace.source_ids), [markup] * TOKENS
    texts = {"text": markup, "output": markup, "partial_outputs": pieces[1]}
    tab = browse(replace(trace, source_pieces=pieces[0], output_pieces=pieces[1], **texts))
    assert tab.locator("img").count() == 0
    for place in ("#input", "#answer", ".matrix", ".caption", "#choice", "#writes", "#so-far"):
        assert markup in tab.inner_text(place)
