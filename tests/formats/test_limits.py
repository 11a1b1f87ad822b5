"""Small files that would take gigabytes of memory are refused once a limit has been read."""

import gzip
import tracemalloc

import pytest

from tests.formats.test_readers import zipped
from tests.support.keeping import keep_format_output
from transformer import TransformerError
from transformer.formats import translation_memory, xlsx
from transformer.formats.detect import read_pairs

MILLION = 1_000_000


def repeated(start, unit, end, megabytes=1000):
    """Members of gzip may follow one another, so a gigabyte is compressed in no time."""
    return gzip.compress(start) + gzip.compress(unit * (MILLION // len(unit))) * megabytes + gzip.compress(end)


@pytest.mark.parametrize(
    ("name", "parts", "cause"),
    [
        ("a.json.gz", (b'{"a": "', b"x", b'"}'), "limit of 32,000,000 characters"),
        ("a.json.gz", (b'[{"a": "', b"x", b'"}]'), "item of more than 2,000,000 characters"),
        ("a.jsonl.gz", (b'{"a": "', b"x", b'"}'), "limit of 100,000 characters"),
        ("a.po.gz", (b'msgid "', b"x", b'"\nmsgstr ""\n'), "limit of 32,000,000 characters"),
        ("a.srt.gz", (b"", b"\n", b""), "limit of 1,000,000 lines"),
        ("a.md.gz", (b"", b"word ", b""), "limit of 4,000,000 characters"),
        ("a.csv.gz", (b'a,"', b"x\n", b'"'), "not valid CSV"),
    ],
)
def test_a_gigabyte_in_a_small_file_is_refused_in_little_memory(save, name, parts, cause):
    path = save(name, repeated(*parts))
    tracemalloc.start()
    try:
        with pytest.raises(TransformerError, match=cause):
            keep_format_output(path)
        assert tracemalloc.get_traced_memory()[1] < 50 * MILLION
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "start"), [("a.tmx.gz", b"<tmx><body><tu>"), ("a.tmx.gz", b"<tmx><header>"), ("a.xlf.gz", b"<xliff>")]
)
def test_endless_empty_elements_are_refused(save, monkeypatch, name, start):
    monkeypatch.setattr(translation_memory, "MAX_UNIT_BYTES", 100_000)
    with pytest.raises(TransformerError, match="bytes in one unit, or between two"):
        read_pairs([save(name, repeated(start, b"<note/>", b""))])


def test_a_workbook_is_measured_before_it_is_parsed(save, monkeypatch):
    monkeypatch.setattr(xlsx, "MAX_NODES", 1000)
    with pytest.raises(TransformerError, match="too large to hold in memory"):
        read_pairs([save("a.xlsx", zipped(**{"xl/sharedStrings.xml": "<sst>" + "<si/>" * 1001}))])


@pytest.mark.parametrize(("name", "around"), [("a.json", "{}"), ("a.json", "[{}]"), ("a.jsonl", "{}")])
def test_json_that_is_nested_20000_deep_is_refused(save, name, around):
    deep = '{"a":' + "[" * 20_000 + '"b"' + "]" * 20_000 + "}"
    with pytest.raises(TransformerError, match="nested too deeply"):
        keep_format_output(save(name, around.format(deep)))


def test_a_cue_of_1200_lines_is_refused(save):
    with pytest.raises(TransformerError, match="line 2: its cue has more than 100 lines"):
        keep_format_output(save("a.srt", "1\n00:00:01,000 --> 00:00:02,000\n" + "one line\n" * 1200))
