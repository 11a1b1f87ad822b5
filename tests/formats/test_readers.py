import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.reading import read_texts
from transformer import TransformerError
from transformer.formats.detect import read_pairs
from transformer.formats.lines import MAX_LINE_CHARACTERS, canonical_encoding

PAIRS = [('"Wait," she said.', "“等等，”她说。"), ("Tea; then, a nap", "喝茶，再小睡"), ("It rains.", "下雨了。")]
TSV = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
FLAT = [{"id": n, "en": source, "zh": target} for n, (source, target) in enumerate(PAIRS)]
NESTED = [{"id": "x", "translation": {"en": source, "zh": target}} for source, target in PAIRS]


def zipped(**files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, contents in files.items():
            archive.writestr(name, contents)
    return buffer.getvalue()


def deflate64():
    """Python can't write Deflate64, so only the archive's directory is changed to name that method."""
    contents = bytearray(zipped(**{"a.tsv": TSV}))
    contents[contents.index(b"PK\1\2") + 10] = 9
    return bytes(contents)


def as_csv(rows, delimiter=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows(rows)
    return buffer.getvalue()


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def parquet(records):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), buffer)
    return buffer.getvalue()


def tmx(pairs, doctype=""):
    unit = '<tu><tuv xml:lang="zh-CN"><seg>{1}</seg></tuv><tuv xml:lang="EN-US"><seg>{0}</seg></tuv></tu>\n'
    return f'{doctype}<tmx><header srclang="en-US"/><body>{"".join(unit.format(*pair) for pair in pairs)}</body></tmx>'


def pairs(*paths, **options):
    return [pair for pair in read_pairs(paths, **options).rows if any(pair)]


CLEAN = {
    "plain": ("a.tsv", TSV, {}),
    "crlf": ("a.tsv", TSV.replace("\n", "\r\n"), {}),
    "bom": ("a.txt", "\ufeff" + TSV, {}),
    "no final newline": ("a.tsv", TSV[:-1], {}),
    "gz in capitals": ("A.TSV.GZ", gzip.compress(TSV.encode()), {}),
    "bz2": ("a.tsv.bz2", bz2.compress(TSV.encode()), {}),
    "xz": ("a.tsv.xz", lzma.compress(TSV.encode()), {}),
    "zip": ("a.zip", zipped(**{"d/": "", "d/a.csv": as_csv(PAIRS), "__MACOSX/._a.csv": "x"}), {}),
    "brackets in the name": ("a[1].tsv", TSV, {}),
    "gbk": ("a.tsv", TSV.encode("gbk"), {"encoding": "gbk"}),
    "utf-16": ("a.tsv", TSV.encode("utf-16"), {"encoding": "utf-16"}),
    "excel's unicode text": ("a.txt", TSV.replace("\n", "\r\n").encode("utf-16"), {}),
    "big-endian utf-16": ("a.csv", ("\ufeff" + as_csv(PAIRS)).encode("utf-16-be"), {}),
    "json in utf-16": ("a.json", json.dumps(FLAT, ensure_ascii=False).encode("utf-16"), {}),
    "extra columns": ("a.tsv", TSV.replace("\n", "\tcredit\n"), {}),
    "numbered columns": ("a.tsv", "".join(f"{t}\t7\t{s}\n" for s, t in PAIRS), {"columns": ["3", "1"]}),
    "blank rows": ("a.tsv", "\n" + TSV.replace("\n", "\n\t\n\n"), {}),
    "header": ("a.tsv", "EN\t Zh\n" + TSV, {"columns": ["en", "ZH"]}),
    "title": ("a.tsv", "My pairs\n\nen\tzh\n" + TSV, {"columns": ["en", "zh"]}),
    "commas": ("A.CSV", as_csv(PAIRS), {}),
    "semicolons": ("a.csv", as_csv(PAIRS, ";"), {}),
    "excel's hint": ("a.csv", "sep=;\n" + as_csv(PAIRS, ";"), {}),
    "csv title": ("a.csv", "Pairs, 2026\n" + as_csv([("英", "中"), *PAIRS], ";"), {"columns": ["英", "中"]}),
    "flat json": ("a.jsonl", json_lines(FLAT) + "\n", {}),
    "nested json": ("a.json", json_lines(NESTED), {"columns": ["EN", "zh"]}),
    "json array": ("a.json", json.dumps(FLAT), {}),
    "pretty json array": ("a.json", "\ufeff\r\n" + json.dumps(NESTED, indent=2, ensure_ascii=False), {}),
    "json array in gbk": ("a.json", json.dumps(FLAT, ensure_ascii=False).encode("gbk"), {"encoding": "gbk"}),
    "json array on a long line": ("a.json.gz", gzip.compress(json.dumps(FLAT, indent=70_000).encode()), {}),
    "tmx in utf-8-sig": ("a.tmx", "\ufeff" + tmx(PAIRS), {"encoding": "utf-8-sig"}),
    "flat parquet": ("a.parquet", parquet(FLAT), {}),
    "nested parquet": ("a.parquet", parquet(NESTED), {}),
    "tmx": ("a.tmx", tmx(PAIRS), {}),
    "tmx by language": ("a.tmx.gz", gzip.compress(tmx(PAIRS).encode()), {"columns": ["en", "zh"]}),
    "tmx markup": ("a.tmx", tmx(PAIRS).replace("rains", "<bpt>&lt;b></bpt>ra<hi>in</hi>s<ept>&lt;/b></ept>"), {}),
    "tmx with a dtd": ("a.tmx", tmx(PAIRS, '<!DOCTYPE tmx SYSTEM "absent.dtd">'), {}),
}


@pytest.mark.parametrize(("name", "contents", "options"), CLEAN.values(), ids=CLEAN)
def test_gives_the_clean_result(save, name, contents, options):
    assert pairs(save(name, contents), **options) == PAIRS


REFUSED = {
    "several in a zip": ("a.zip", zipped(**{"x.en": "a", "x.zh": "b"}), {}, "x.en, x.zh"),
    "gbk": ("a.tsv", b"a\tb\n" + TSV.encode("gbk"), {}, "line 2.*--encoding"),
    "utf-32": ("a.tsv", TSV.encode("utf-32"), {}, "--encoding"),
    "utf-16 without a bom": ("a.tsv", TSV.encode("utf-16-le"), {}, "--encoding"),
    "cr alone": ("a.tsv", TSV.replace("\n", "\r"), {}, "CR"),
    "one column": ("a.tsv", TSV + "alone\n", {}, "line 4"),
    "title without names": ("a.tsv", "My pairs\n" + TSV, {}, "line 1.*title"),
    "unknown column": ("a.tsv", "en\tzh\n" + TSV, {"columns": ["en", "de"]}, "no header row has en and de"),
    "too long": ("a.tsv", TSV + "x" * (MAX_LINE_CHARACTERS + 1), {}, "line 4.*100,000"),
    "cut gzip": ("a.tsv.gz", gzip.compress(TSV.encode())[:-20], {}, "can't be read"),
    "not a zip": ("a.zip", "text", {}, "can't be read"),
    "open quote": ("a.csv", 'a,b\n"c,d\ne,f\n', {}, "line 2.*quotes"),
    "unquoted comma": ("a.csv", "a,b\nc, d,e\n", {}, "line 2.*unquoted"),
    "either separator": ("a.csv", "a,b;c\n", {}, "separator"),
    "bad json": ("a.jsonl", json_lines(FLAT) + "{oops\n", {}, "line 4"),
    "cut json array": ("a.json", json.dumps(FLAT, indent=1)[:-1], {}, "line 17.*cut short"),
    "bad json array": ("a.json", '[\n{"en": oops}]', {}, "line 2.*not valid JSON"),
    "text after a json array": ("a.json", json.dumps(FLAT) + json.dumps(FLAT), {}, "not valid JSON"),
    "json array of numbers": ("a.json", "[1]", {}, "item 1.*one object"),
    "half a surrogate in an array": ("a.json", '[{"en": "\\ud800", "zh": "b"}]', {}, "surrogate"),
    "one object over several lines": ("a.json", json.dumps(FLAT[0], indent=1), {}, "array of objects"),
    "cr and a last lf": ("a.tsv", TSV.replace("\n", "\r")[:-1] + "\n", {}, "CR alone"),
    "cr in json lines": ("a.jsonl", json_lines(FLAT).replace("\n", "\r"), {}, "CR alone"),
    "deflate64": ("a.zip", deflate64(), {}, "Deflate64.*Unpack"),
    "missing field": ("a.jsonl", json_lines([*FLAT, {"en": "a"}]), {}, "line 4.*'zh'"),
    "three languages": ("a.jsonl", json_lines([{"de": "a", "en": "b", "zh": "c"}]), {}, "--columns"),
    "half a surrogate": ("a.jsonl", '{"en": "\\ud800", "zh": "b"}', {}, "surrogate"),
    "bad parquet": ("a.parquet", "text", {}, "Parquet"),
    "bad tmx": ("a.tmx", "<tmx><body>", {}, "TMX"),
    "entity": ("a.tmx", tmx([("&e;", "b")], '<!DOCTYPE tmx [<!ENTITY e "expanded">]>'), {}, "entit"),
    "not a workbook": ("a.xlsx", "", {}, "not a valid XLSX"),
    "old spreadsheet": ("a.xls", "", {}, "XLSX or CSV"),
    "arrow": ("a.arrow", b"ARROW1\0\0\xff", {}, "Arrow.*Parquet"),
    "feather": ("a.feather", b"ARROW1\0\0\xff", {}, "Arrow.*Parquet"),
    "ass": ("a.ass", "[Script Info]\n", {}, "ASS.*SRT"),
    "ass under another name": ("a.txt", "\ufeff[Script Info]\nTitle: a\tb\n", {}, "ASS.*SRT"),
}


@pytest.mark.parametrize(("name", "contents", "options", "cause"), REFUSED.values(), ids=REFUSED)
def test_refuses_naming_the_file_and_the_cause(save, name, contents, options, cause):
    with pytest.raises(TransformerError, match=f"{name}.*{cause}"):
        pairs(save(name, contents), **options)


@pytest.mark.parametrize("odd", ["\x85", "\u2028", "\f", "\0", "\r"])
def test_only_lf_ends_a_line(save, odd):
    assert list(read_texts(save("a.txt", f"a{odd}b\n\nc\n"))) == [f"a{odd}b", "", "c"]
    expected = [(f"a{odd}b", "c"), ("d", "e")]
    assert pairs(save("a.csv", f"a{odd}b,c\nd,e\n")) == pairs(save("a.tsv", f"a{odd}b\tc\nd\te\n")) == expected


def test_unequal_files_name_both_counts(save):
    with pytest.raises(TransformerError, match=r"a\.en has 100 lines.*a\.zh has 99 lines"):
        pairs(save("a.en", "a\n" * 100), save("a.zh", "b\n" * 99))
    assert pairs(save("a.en", "a\n\n\n"), save("a.zh", "b")) == [("a", "b")]


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(TransformerError, match=r"absent\.tsv: no such file"):
        pairs(str(tmp_path / "absent.tsv"))
    with pytest.raises(TransformerError, match="is a folder"):
        pairs(str(tmp_path))


def test_one_column_keeps_its_blank_rows(save):
    assert list(read_texts(save("a.tsv", "en\tzh\na\tb\n\nc\td\n"), "zh")) == ["b", "", "d"]
    assert list(read_texts(save("a.jsonl", '\n{"text": "a"}\n'))) == ["", "a"]


@pytest.mark.parametrize("text", ["One.\rTwo.\n", "One.\rTwo, too.\rThree.\r\n"])
def test_plain_text_with_cr_line_ends_is_refused(save, text):
    with pytest.raises(TransformerError, match="CR alone"):
        list(read_texts(save("a.txt", text)))


def test_rows_wider_than_the_first_are_counted(sample):
    table = read_pairs([sample("tab.tsv")])
    assert len(list(table.rows)) == 3
    (warning,) = table.warnings()
    assert "tab.tsv has 1 row wider than the first (line 2)" in warning


WARNED = {
    "many wider": ("a\tb\n" + "c\td\te\n" * 7, None, "7 rows wider than the first (lines 2, 3, 4, 5, 6, …)"),
    "stray tab in the first": ("1.\ta\tb\nc\td\n", None, "1 row narrower than the first (line 2)"),
    "title": ("Pairs\n\nen\tzh\na\tb\n", ["en", "zh"], "1 row above the header (line 1)"),
    "quoted once": ('"a"\t"b"\nc\td\n', None, ""),
    "even": ("a\tb\tnote\n\nc\td\t\t\n", None, ""),
}


@pytest.mark.parametrize(("contents", "columns", "expected"), WARNED.values(), ids=WARNED)
def test_warns_of_uneven_rows(save, contents, columns, expected):
    table = read_pairs([save("a.tsv", contents)], columns)
    list(table.rows)
    assert [expected in warning for warning in table.warnings()] == ([True] if expected else [])


def test_a_row_with_text_only_in_other_columns_is_counted(save):
    for path in save("a.tsv", "\t\tnote\n\n"), save("a.jsonl", '{"id": 1, "en": null, "zh": ""}\n\n'):
        table = read_pairs([path])
        assert list(table.rows) == [("", "")] * 2
        assert table.skipped.total() == 1


def test_the_sample_array(sample):
    assert pairs(sample("array.json")) == [("Wait.", "Warten."), ("Go.", "Los.")]
    assert list(read_texts(sample("array.json"), "de")) == ["Warten.", "Los."]


TABLES = {
    "a.tsv": TSV,
    "a.tsv.gz": gzip.compress(TSV.encode()),
    "a.zip": zipped(**{"a.csv": as_csv(PAIRS)}),
    "a.txt": TSV,
    "a.csv": as_csv(PAIRS, ";"),
    "spaced.csv": "Wait, Warte\nGo, Los\n",
    "a.jsonl": json_lines(NESTED),
    "a.json": json.dumps(FLAT),
    "a.parquet": parquet(FLAT),
    "a.tmx": tmx(PAIRS),
    "a.xlf": "<xliff/>",
    "a.po": 'msgid "Go"\nmsgstr "Los"\n',
}


@pytest.mark.parametrize("name", TABLES)
def test_two_tables_are_not_two_sides(save, name):
    with pytest.raises(TransformerError, match=rf"{name}: is a table.*\[\[corpus\]\]"):
        pairs(save(name, TABLES[name]), save("other" + name, TABLES[name]))


def test_one_table_is_not_a_side(save):
    with pytest.raises(TransformerError, match=r"b\.tsv: is a table"):
        pairs(save("a.en", "a\nb\nc\n"), save("b.tsv", TSV))


ONE_COLUMN = ["Well, yes.", '"No," he said.', "Tea\ttime", "Go."]
SIDES = {
    **dict.fromkeys(["a.txt", "a.tsv", "a.csv", "a.po", "a.json"], "\n".join(ONE_COLUMN)),
    "a.jsonl": json_lines({"id": 1, "text": text} for text in ONE_COLUMN),
    "a.parquet": parquet([{"text": text} for text in ONE_COLUMN]),
}


@pytest.mark.parametrize("name", SIDES)
def test_a_single_column_is_a_side_whatever_its_suffix(save, name):
    path = save(name, SIDES[name])
    assert pairs(path, path) == [(text, text) for text in ONE_COLUMN]


def test_numbered_or_indented_lines_are_a_side(save):
    path = save("a.txt", "1.\tOpen it.\n2.\tShut it.\n\tThen go.\n")
    assert len(pairs(path, path)) == 3


BLANKS = "\n" * 50_000
MOSTLY_BLANK = {
    "a.jsonl": BLANKS + json_lines(FLAT),
    "a.json": BLANKS + "[" + BLANKS + json.dumps(FLAT)[1:],
    "a.tsv": BLANKS + TSV,
    "a.csv": BLANKS + as_csv(PAIRS),
    "a.po": BLANKS + 'msgid "Go"\nmsgstr "Los"\n',
}


@pytest.mark.parametrize("name", MOSTLY_BLANK)
@pytest.mark.slow
def test_blank_lines_take_no_memory(save, name):
    path = save(name, MOSTLY_BLANK[name])
    tracemalloc.start()
    try:
        assert pairs(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 6 * len(BLANKS)  # A list would take 8 bytes for each.


RED = "\x1b[31m"
WITH_CONTROLS = {
    "first row": ("a.tsv", f"{RED}en\tzh\n", r"holds: \x1b[31men, zh."),
    "field": ("a.jsonl", json_lines([{RED: "a", "b\n": "b"}]), r"are \x1b[31m, b\n."),
    "entry": ("a.zip", zipped(**{RED: "", "好\u202e": ""}), r"(\x1b[31m, 好\u202e)"),
    "language": ("a.tmx", tmx(PAIRS).replace("zh-CN", "z\x9bh"), r"z\x9bh"),
}


@pytest.mark.parametrize(("name", "contents", "expected"), WITH_CONTROLS.values(), ids=WITH_CONTROLS)
def test_messages_escape_control_characters(save, name, contents, expected):
    with pytest.raises(TransformerError) as caught:
        pairs(save(name, contents), columns=["fr", "de"])
    assert expected in str(caught.value)
    assert str(caught.value).isprintable()


def test_each_encoding_has_one_name():
    assert {canonical_encoding(name) for name in (None, "utf-8", "UTF8", "utf-8-sig")} == {""}
    assert canonical_encoding("CP936") == canonical_encoding("GBK") == "gbk"
    with pytest.raises(TransformerError, match="--encoding nonsense"):
        canonical_encoding("nonsense")


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_an_array_can_be_left_half_read(save):
    assert next(read_pairs([save("a.json", json.dumps(FLAT, indent=1))]).rows) == PAIRS[0]
