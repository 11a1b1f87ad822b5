import csv
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.keeping import keep_format_output
from transformer.errors import TransformerError


def test_rows_gain_two_cells_and_keep_their_spelling(keep):
    table = 'id,description,price\n1,"A small, red house.",010\n2,"Two lines.\n\n  An odd one. ","20"\n3,,30\n\n4,Wood.'
    assert keep("products.csv", table, "description") == (
        "id,description,price,translation,flags\n"
        '1,"A small, red house.",010,"«A small, red house.»",\n'
        '2,"Two lines.\n\n  An odd one. ","20","«Two lines.»\n\n  «An odd one.» ",odd truncated\n'
        "3,,30,,\n\n"
        "4,Wood.,,«Wood.»,"
    )


@pytest.mark.parametrize("encoding", [None, "utf-8-sig"])
def test_a_spreadsheets_bom_hint_title_separator_and_line_ends_stay(keep, encoding):
    table = '\ufeffsep=;\r\nPrices\r\nEN;cost\r\n"a\r\nb";1,5\r\n"c\nd";2\r\n;\r\n'
    assert keep("a.csv", table, "en", encoding, stored_as="utf-8") == (
        '\ufeffsep=;\r\nPrices\r\nEN;cost;translation;flags\r\n"a\r\nb";1,5;"«a»\r\n«b»";\r\n'
        '"c\nd";2;"«c»\n«d»";\r\n;;;\r\n'
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "gbk"])
def test_another_encoding_becomes_utf_8_with_a_bom(keep, encoding):
    assert keep("a.tsv", "café\t1\n", encoding=encoding) == "\ufeffcafé\t1\t«café»\t\n"


def test_added_columns_avoid_existing_names(keep):
    header = keep("a.csv", "en,Translation,flags_2\na,b,c\n", "en").splitlines()[0]
    assert header == "en,Translation,flags_2,translation_3,flags_3"


def test_a_header_alone_and_an_empty_file(keep):
    assert keep("a.csv", "id,en\n", "en") == "id,en,translation,flags\n"
    assert keep("a.csv", "") == ""


@pytest.mark.parametrize(("name", "column"), [("a.tsv", None), ("a.txt", "1")])
def test_uneven_rows_without_a_header_are_padded(keep, name, column):
    notes = []
    found = keep(name, '"Hi\tx\nYes\ty\tnote\nNo\n', column, translations={"No": "a\tb"}, notes=notes)
    assert found == '"Hi\tx\t\t«"Hi»\t\nYes\ty\tnote\t«Yes»\t\nNo\t\t\ta b\t\n'
    assert "1 row wider than the first" in notes[0]


@pytest.mark.parametrize("formula", ["=1+1", "+1", "-A1", "@SUM(A1)", "＝1"])
@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
def test_a_formula_stays_text(keep, name, separator, formula):
    assert keep(name, f"a{separator}=2\n", translations={"a": formula}).split(separator)[1:] == [
        "=2",
        f"'{formula}",
        "formula\n",
    ]


def test_formulas_behind_white_space_or_quotes_stay_text(keep):
    assert (
        keep("a.csv", '"\ta",1\n" b",2\n', translations={"b": "=1"})
        == '"\ta",1,\'\t«a»,formula\n" b",2,\' =1,formula\n'
    )
    assert keep("a.tsv", "a\n", translations={"a": '"=1"'}) == 'a\t\'"=1"\tformula\n'


def test_compression_and_errors_are_as_in_reading(keep, tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"en,id\nYes,1\n"))
    assert keep_format_output(tmp_path / "a.csv.gz", "en").decode() == "en,id,translation,flags\nYes,1,«Yes»,\n"
    with pytest.raises(TransformerError, match="line 3: has 3 columns, but the first row has 2"):
        keep("a.csv", "en,id\na,1\nb,c,2\n", "en")
    with pytest.raises(TransformerError, match="end in CR alone"):
        keep("a.csv", 'id,en,n\r1,a,2\r3,"b\nc",4\r', "en")


@settings(max_examples=40)
@given(st.lists(st.lists(st.text('ab ,;"\n\u2028', max_size=6), min_size=2, max_size=2), max_size=5))
def test_any_cells_survive_a_round_trip(tmp_path_factory, rows):
    table = io.StringIO()
    csv.writer(table, quoting=csv.QUOTE_ALL).writerows([["id", "en"], *rows])
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(table.getvalue().encode())
    _, *found = csv.reader(io.StringIO(keep_format_output(path, "en").decode(), newline=""))
    assert [row[:2] for row in found] == rows
    expected = [text if (name + text).strip() else "" for name, text in rows]
    assert [row[2].replace("«", "").replace("»", "") for row in found] == expected


def test_each_of_several_columns_gets_its_translation(small):
    assert keep_format_output(small("table.csv"), ["description", "name"]).decode().splitlines()[:2] == [
        "name,description,description_translation,name_translation,flags",
        "Lamp,The lamp is very bright.,«The lamp is very bright.»,«Lamp»,",
    ]


def test_a_quoted_cell_of_tsv_stays_as_it_was_written(keep):
    found = keep("a.tsv", 'id\ttext\n1\t"Say ""hi"".\nGo."\n2\tStop.\n')
    assert found == 'id\ttext\ttranslation\tflags\n1\t"Say ""hi"".\nGo."\t«Say "hi".» «Go.»\t\n2\tStop.\t«Stop.»\t\n'
