import pysubs2
import pytest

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
