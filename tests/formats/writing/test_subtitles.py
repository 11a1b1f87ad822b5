from pathlib import Path

import pysubs2
import pytest

from tests.support.keeping import keep_format_output
from tests.support.runs import ROOT
from transformer.errors import TransformerError

TIMES = "00:00:01,000 --> 00:00:03,200"


def test_another_reader_finds_the_same_cues(keep):
    source = (ROOT / "tests/formats/samples/talk.srt").read_text()
    before, after = map(pysubs2.SSAFile.from_string, (source, keep("talk.srt", source)))
    assert [(cue.start, cue.end) for cue in after] == [(cue.start, cue.end) for cue in before]
    assert [cue.plaintext for cue in after] == ["«The train is\nlate again today.»", "- «Where is my bag?»"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("- Yes?\n- No.", "- «Yes?»\n- «No.»"),
        ("-I said that it\nwas late.\n–Oh.", "-«I said that\nit was late.»\n–«Oh.»"),
        ("It was\n-5 degrees.", "«It was -5\ndegrees.»"),
        ("{\\an8}<i>One two\nsix ten</i>", "{\\an8}<i>«One two\nsix ten»</i>"),
        ("<i>One two</i>\n<i>six ten</i>", "<i>«One two\nsix ten»</i>"),
        ("<i>- Yes?</i>\n<i>- No.</i>", "<i>- «Yes?»</i>\n<i>- «No.»</i>"),
        ("- <b>Go</b> and <i>see</i>", "- «<b>Go</b> and <i>see</i>»"),
        ('A <font color="red">b</font> c\nd', '«A <font color="red">b</font>\nc d»'),
        ("[door slams]\nTOM: Hi.\n♪ La la ♪\n♪♪", "«[door slams]»\n«TOM: Hi.»\n♪ «La la» ♪\n♪♪"),
        ("One.\n\nTwo.", "«One.»\n\n«Two.»"),
        ("今天火车\n又晚点了", "«今天火车又晚点了»"),
        ("1984", "«1984»"),
    ],
)
def test_a_cues_text(keep, text, expected):
    assert keep("a.srt", f"1\n{TIMES}\n{text}\n\n2\n{TIMES}\n") == f"1\n{TIMES}\n{expected}\n\n2\n{TIMES}\n"


@pytest.mark.parametrize(
    ("translation", "expected"),
    [
        ("Word", "Word"),
        ("对不起，火车晚点了。", "对不起，\n火车晚点了。"),
        ("长" * 22, "长" * 11 + "\n" + "长" * 11),
        ("a --> bcd", "a →\nbcd"),
    ],
)
def test_wrapping(keep, translation, expected):
    assert keep("a.srt", f"{TIMES}\na\nb\n", translations={"a b": translation}) == f"{TIMES}\n{expected}\n"


def test_numbers_coordinates_a_bom_and_line_endings_stay(keep):
    cues = f"\ufeff7\r\n{TIMES} X1:40 X2:600\r\n%s\r\n9\r\n0:0:4.5-->0:0:6.0\r\n%s"
    assert keep("a.srt", cues % ("aa\r\nbb", "c")) == cues % ("«aa\r\nbb»", "«c»")


def test_webvtt_keeps_its_blocks_and_settings_and_gains_notes(keep):
    cues = (
        "WEBVTT - a talk\nKind: captions\n\nSTYLE\n::cue { color: red }\n\nNOTE by me\nand you\n\n"
        "%sintro\n00:01.000 --> 00:02.000 align:start line:0\n<v Anna>%s\n<v.loud Tom><c.red>%s</c></v>\n\n"
        "NOTE later\n\n00:02.000 --> 00:03.000\n \n%s\n"
    )
    found = keep(
        "a.vtt", cues % ("", "An odd one", "Yes", "a <i>b</i>"), translations={"a <i>b</i>": "<i>x</i> & <y &amp;"}
    )
    note = "NOTE transformer flags: odd truncated\n\n"
    assert found == cues % (note, "«An odd one»", "«Yes»", "<i>x</i> &amp; &lt;y &amp;")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.srt", f"1\n{TIMES}\na\n\n2\n00:00:04,000 -> 00:00:05,000\nb\n", "line 6: not valid SRT"),
        ("a.srt", "Just a line.\n", "line 1: not valid SRT"),
        ("a.srt", f"1\r{TIMES}\ra\r", "end in CR"),
        ("a.vtt", f"{TIMES}\na\n", "must be WEBVTT"),
    ],
)
def test_errors_name_their_cause(keep, name, text, cause):
    with pytest.raises(TransformerError, match=cause):
        keep(name, text)


def srt(*texts, pause=0):
    times = [(number * (2 + pause), number * (2 + pause) + 2) for number in range(len(texts))]
    cues = zip(times, texts, strict=True)
    return "".join(f"00:00:{start:02},000 --> 00:00:{end:02},000\n{text}\n\n" for (start, end), text in cues)


def test_a_sentence_is_translated_whole_and_shared_out_over_its_cues(small):
    sentence = "I do not think that we should give the keys to the man who called you last night."
    german = "Ich denke nicht, dass wir dem Mann, der dich gestern Abend anrief, die Schlüssel geben sollten."
    found = keep_format_output(small("cues.srt"), translations={sentence: german}).decode()
    before, after = pysubs2.load(small("cues.srt")), pysubs2.SSAFile.from_string(found)
    assert [(cue.start, cue.end) for cue in after] == [(cue.start, cue.end) for cue in before]
    assert " ".join(cue.text for cue in after) == german
    assert min(len(cue.text) for cue in after) > 15


@pytest.mark.parametrize(
    ("cues", "expected"),
    [
        (["Stop. We should not", "go there. Stay."], ["Stop.", "We should not go there.", "Stay."]),
        (["I never thought...", "...that you would."], ["I never thought that you would."]),
        (["<i>We sent it to</i>", "<i>Anna today.</i>"], ["We sent it to Anna today."]),
        (["- Well.\n- We should not", "go there."], ["Well.", "We should not go there."]),
        (["我们不应该", "去那里。"], ["我们不应该去那里。"]),
        (["Go home.", "now or never."], ["Go home.", "now or never."]),
        (["I wanted to", "- Stop it."], ["I wanted to", "Stop it."]),
        (["[door slams]", "who is it?"], ["[door slams]", "who is it?"]),
    ],
)
def test_which_cues_are_joined(keep, cues, expected):
    keep("a.srt", srt(*cues), seen=(seen := []))
    assert seen == expected


def test_a_long_pause_or_the_task_generate_keeps_cues_apart(keep):
    cues = "We should not", "go there."
    assert keep("a.srt", srt(*cues, pause=9)) == srt("«We should not»", "«go there.»", pause=9)
    assert keep("a.srt", srt(*cues), task="generate") == srt("«We should not»", "«go there.»")


def test_a_summariser_is_refused(keep):
    with pytest.raises(TransformerError, match="a summary doesn't fit into cues"):
        keep("a.srt", srt("Go home."), task="summarize")


def test_no_cue_is_left_empty_by_a_short_translation(keep):
    assert keep("a.srt", srt("Let us", "go now."), translations={"Let us go now.": "Los!"}) == srt("Los!", "Los!")


def test_rolling_captions_are_translated_once_and_alike_wherever_they_repeat(small):
    found = keep_format_output(small("rolling.vtt"), seen=(seen := [])).decode()
    first, second = "«today we bake a cake»", "«you need three fresh eggs»"
    assert seen == [first[1:-1], second[1:-1]]
    cues = pysubs2.SSAFile.from_string(found)
    assert [cue.plaintext.strip() for cue in cues] == [first, first, f"{first}\n{second}"]


def test_a_note_never_lands_inside_a_cue(keep, small):
    found = keep("a.vtt", Path(small("note.vtt")).read_text().replace("the window", "the odd window"))
    assert found.split("\n\n") == [
        "WEBVTT",
        "00:01.000 --> 00:02.000\n«Good morning.»",
        "NOTE transformer flags: odd truncated",
        "00:02.000 --> 00:04.000\n«Open the odd window.»\n",
    ]
