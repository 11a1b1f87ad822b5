"""Which columns are read when --columns doesn't say, and how TSV's quotes are read."""

import csv
import io
import json

import pyarrow as arrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from tests.support.reading import read_texts
from transformer import TransformerError
from transformer.formats.detect import read_pairs
from transformer.formats.names import prompt_languages

PAIRS = [("The cat sleeps.", "Die Katze schläft."), ("I like tea.", "Ich mag Tee."), ("We are late.", "Zu spät.")]
TEXT, SUMMARY = "The council closed the old bridge after cracks were found.", "Bridge shut."


def table(header, row):
    return header + "".join(row.format(n=n, id=70 + 3 * n, en=en, de=de) + "\n" for n, (en, de) in enumerate(PAIRS))


def pairs(path, *arguments, **options):
    return [pair for pair in read_pairs([path], *arguments, **options).rows if any(pair)]


LAYOUTS = {
    "pandas": ("a.csv", table(",en,de\n", "{n},{en},{de}")),
    "pandas in tsv": ("a.tsv", table("\ten\tde\n", "{n}\t{en}\t{de}")),
    "pandas, saved twice": ("a.csv", table(",Unnamed: 0,en,de\n", "{n},{n},{en},{de}")),
    "pandas without names": ("a.csv", table(",0,1\n", "{n},{en},{de}")),
    "pandas without names or an index": ("a.csv", table("0,1\n", "{en},{de}")),
    "r": ("a.tsv", table('"id"\t"en"\t"de"\n', '{n}\t"{en}"\t"{de}"')),
    "tatoeba's download": ("a.tsv", table("", "{id}\t{en}\t{n}\t{de}")),
    "a score first": ("a.tsv", table("", "1.0{n}\t{en}\t{de}")),
    "keys and dates": ("a.csv", table("key,date,en,de\n", "k_{n},2024-03-1{n},{en},{de}")),
    "names of languages": ("a.tsv", table("English\tGerman\n", "{en}\t{de}")),
    "unknown names above numbers": ("a.csv", table("Nr,Satz,Fassung\n", "{id},{en},{de}")),
    "the target first": ("a.csv", table("target_text,source_text\n", "{de},{en}")),
    "a note beside languages": ("a.csv", table("note,en,de\n", "Seen by me.,{en},{de}")),
    "a title": ("a.csv", table("Our pairs,\n,\nen,de\n", "{en},{de}")),
    "ids in json": ("a.jsonl", table("", '{{"id": "train_{n}", "a": "{en}", "b": "{de}"}}')),
}


@pytest.mark.parametrize(("name", "contents"), LAYOUTS.values(), ids=LAYOUTS)
def test_numbers_are_not_text_and_a_header_is_not_a_pair(save, name, contents):
    assert pairs(save(name, contents)) == PAIRS


def test_the_sample_that_pandas_saved(small):
    found = read_pairs([small("index.csv")])
    assert (found.names, next(found.rows)) == (("en", "de"), PAIRS[0])


@pytest.mark.parametrize("first", [("Yes", "Ja"), ("no", "nein"), ("name", "Name"), ("26", "26"), ("0", "1")])
def test_a_corpus_may_begin_with_a_word_or_a_number(save, first):
    rows = [first, *([("2", "3"), ("5", "6")] if first == ("0", "1") else PAIRS)]
    assert pairs(save("a.tsv", "".join("\t".join(row) + "\n" for row in rows))) == rows


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.csv", table("en,de,fr\n", "{en},{de},Il pleut."), "its text fields are en, de, fr. Choose 2"),
        ("a.tsv", table("", "{id}\t{en}"), r"1 \(70\), 2 \(The cat sleeps.\), and only one holds text"),
        ("a.tsv", table("", "{id}\t{en}\t{de}\tIl pleut."), r"text fields are 2 \(The cat sleeps.\), 3 .*, 4 "),
        ("a.csv", table("Frage,Antwort\n", "{en},{de}"), r"line 1 \(Frage, Antwort\) could be a header or text"),
    ],
)
def test_a_doubtful_choice_is_an_error_that_lists_the_columns(save, name, contents, cause):
    with pytest.raises(TransformerError, match=cause):
        pairs(save(name, contents))


def test_the_sample_whose_summary_comes_first(small):
    assert pairs(small("order.jsonl"))[0][1] == "Bridge shut."


@pytest.mark.parametrize(
    ("source", "target"),
    [("article", "highlights"), ("dialogue", "summary"), ("prompt", "completion"), ("inputs", "targets")],
)
def test_usual_names_give_the_direction(save, source, target):
    record = {"id": "a1", target: SUMMARY, "topic": "public works", source: TEXT}
    assert pairs(save("a.jsonl", json.dumps(record))) == [(TEXT, SUMMARY)]


def test_with_other_names_a_summarisers_source_is_the_longer_side(save):
    path = save("a.jsonl", json.dumps({"kurz": SUMMARY, "ganz": TEXT}))
    assert (pairs(path, task="summarize"), pairs(path)) == ([(TEXT, SUMMARY)], [(SUMMARY, TEXT)])
    assert pairs(save("b.jsonl", json.dumps({"zh": SUMMARY, "en": TEXT})), task="summarize") == [(SUMMARY, TEXT)]


@pytest.mark.parametrize("languages", [("en", "de"), ("eng_Latn", None), (None, "de-DE")])
@pytest.mark.parametrize("header", ["de,en\n", "German,English\n", "text_de,text_en\n"])
def test_the_languages_give_the_direction(save, header, languages):
    assert pairs(save("a.csv", table(header, "{de},{en}")), languages=languages) == PAIRS


def test_a_prefix_may_name_the_languages():
    assert prompt_languages({"prefix": "translate English to German: "}) == ("en", "de")
    assert prompt_languages({"prefix": "Translate from French into SQL: ", "source_language": "br"}) == ("br", None)
    assert prompt_languages({"prefix": None}) == (None, None)


def test_the_languages_choose_among_several(save):
    assert pairs(save("a.csv", table("fr,de,en\n", "Il pleut.,{de},{en}")), languages=("en", "de")) == PAIRS


def test_a_field_that_only_the_first_record_lacks_is_not_passed_over(save):
    path = save("a.jsonl", table('{"de": "Ja, gut."}\n', '{{"en": "{en}", "de": "{de}"}}'))
    with pytest.raises(TransformerError, match="line 1: has no text field 'en'"):
        pairs(path)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.csv", table("id,description,price\n", "{id},{en},9.5")),
        ("a.csv", table("text\n", "{en}")),
        ("a.csv", table("", "{en}")),
        ("a.tsv", table("", "{id}\t{en}")),
        ("a.jsonl", table("", '{{"url": "https://example.org/{n}", "lang": "en", "body": "{en}"}}')),
        ("a.jsonl", table("", '{{"summary": "{de}", "article": "{en}"}}')),
    ],
)
def test_the_one_column_of_text_is_decoded(save, name, contents):
    assert list(read_texts(save(name, contents))) == [source for source, _ in PAIRS]


def test_several_columns_of_text_are_listed(small):
    with pytest.raises(TransformerError, match=r"its text fields are name, description\. Choose one or more"):
        list(read_texts(small("table.csv")))


@pytest.mark.parametrize("columns", [None, ["en", "de"]])
def test_an_unused_parquet_column_may_hold_what_python_cannot(tmp_path, columns):
    times = arrow.array([1_700_000_000_123_456_789] * 3, arrow.timestamp("ns"))
    far = arrow.array([2**60] * 3, arrow.timestamp("us"))
    nested = arrow.MapArray.from_arrays([0, 1, 2, 3], ["a"] * 3, times)
    sources, targets = zip(*PAIRS, strict=True)
    unused = {"when": times, "far": far, "took": times.cast(arrow.int64()).cast(arrow.duration("ns")), "map": nested}
    unused["pair"] = arrow.FixedSizeListArray.from_arrays(times, 1)
    parquet.write_table(arrow.table(unused | {"en": sources, "de": targets}), tmp_path / "a.parquet")
    assert pairs(str(tmp_path / "a.parquet"), columns) == PAIRS


@settings(max_examples=60)
@given(st.lists(st.tuples(*[st.text('ab ,"\n', max_size=5).map("x{}".format)] * 2), min_size=1, max_size=4))
def test_tsv_as_excel_and_pandas_quote_it(tmp_path_factory, rows):
    csv.writer(text := io.StringIO(), "excel-tab").writerows([("en", "de"), *rows])
    (path := tmp_path_factory.getbasetemp() / "quoted.tsv").write_bytes(text.getvalue().encode())
    assert pairs(str(path)) == rows


def test_a_quoted_tab_is_text_where_it_would_make_a_row_too_wide(save):
    assert pairs(save("a.tsv", 'Go.\tLos.\n"Name:\tAnn"\tName: Ann\n'))[1] == ("Name:\tAnn", "Name: Ann")


def test_the_quotation_marks_of_a_corpus_stay(save):
    rows = [
        ('"Hello, Tom."', '"Hallo, Tom."'),
        ('"It is late.', "„Es ist spät."),
        ('Go home."', '"Geh heim.'),
        ('Now."', 'Jetzt."'),
        ('"Why?" "No."', '"'),
        ("Why? No.", '"为什么？""不。"'),
        ('"Why" "No"', '"为什么""不"'),
        ('"A pipe of 3', 'Ein Rohr von 3"'),
    ]
    assert pairs(save("a.tsv", "".join("\t".join(row) + "\n" for row in rows))) == rows
