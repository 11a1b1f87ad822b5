import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from transformer import TransformerError
from transformer.data.lines import MAX_LINE_CHARACTERS
from transformer.data.readers import read_pairs, read_texts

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


@pytest.fixture
def save(tmp_path):
    def save(name, contents):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return str(tmp_path / name)

    return save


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
    "utf-16": ("a.tsv", TSV.encode("utf-16"), {}, "--encoding"),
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
    "json array": ("a.json", json.dumps(FLAT), {}, "one object"),
    "missing field": ("a.jsonl", json_lines([*FLAT, {"en": "a"}]), {}, "line 4.*'zh'"),
    "three languages": ("a.jsonl", json_lines([{"de": "a", "en": "b", "zh": "c"}]), {}, "--columns"),
    "half a surrogate": ("a.jsonl", '{"en": "\\ud800", "zh": "b"}', {}, "surrogate"),
    "bad parquet": ("a.parquet", "text", {}, "Parquet"),
    "bad tmx": ("a.tmx", "<tmx><body>", {}, "TMX"),
    "entity": ("a.tmx", tmx([("&e;", "b")], '<!DOCTYPE tmx [<!ENTITY e "expanded">]>'), {}, "entit"),
    "spreadsheet": ("a.xlsx", "", {}, "CSV"),
}


@pytest.mark.parametrize(("name", "contents", "options", "cause"), REFUSED.values(), ids=REFUSED)
def test_refuses_naming_the_file_and_the_cause(save, name, contents, options, cause):
    with pytest.raises(TransformerError, match=f"{name}.*{cause}"):
        pairs(save(name, contents), **options)


@pytest.mark.parametrize("odd", ["\x85", "\u2028", "\f", "\0", "\r"])
def test_only_lf_ends_a_line(save, odd):
    assert list(read_texts(save("a.txt", f"a{odd}b\n\nc\n"))) == [f"a{odd}b", "", "c"]
    assert pairs(save("a.csv", f"a{odd}b,c\n")) == pairs(save("a.tsv", f"a{odd}b\tc\n")) == [(f"a{odd}b", "c")]


def test_unequal_files_name_both_counts(save):
    with pytest.raises(TransformerError, match=r"a\.en has 100 lines.*a\.zh has 99 lines"):
        pairs(save("a.en", "a\n" * 100), save("a.zh", "b\n" * 99))
    assert pairs(save("a.en", "a\n\n\n"), save("a.zh", "b")) == [("a", "b")]


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(TransformerError, match=r"absent\.tsv: no such file"):
        pairs(str(tmp_path / "absent.tsv"))
    with pytest.raises(TransformerError, match="is a folder"):
        pairs(str(tmp_path))


def test_one_column_keeps_blank_rows_in_their_places(save):
    assert list(read_texts(save("a.tsv", "en\tzh\na\tb\n\nc\td\n"), "zh")) == ["b", "", "d"]
    assert list(read_texts(save("a.jsonl", '\n{"text": "a"}\n'))) == ["", "a"]
