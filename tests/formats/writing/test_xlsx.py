import datetime
import io
import zipfile

import openpyxl
import pytest
from openpyxl.chart import BarChart, Reference
from openpyxl.styles import Font

from tests.support.keeping import keep_format_output
from tests.support.reading import read_texts
from transformer.errors import TransformerError
from transformer.formats.detect import read_pairs

DAY = datetime.datetime(2024, 3, 1)
ROWS = [("id", "day", "en", "de"), (1, DAY, "It rains.\nAn odd day.", "Es regnet."), (2, DAY, "Go home.", "Geh heim.")]


@pytest.fixture
def workbook(tmp_path):
    def workbook(edit=lambda _: None, **sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        edit(book)
        book.save(tmp_path / "a.xlsx")
        return str(tmp_path / "a.xlsx")

    return workbook


def output(path, *arguments, **more):
    return openpyxl.load_workbook(io.BytesIO(keep_format_output(path, *arguments, **more)))


def test_the_sample_gains_two_columns(small):
    header, row = output(small("sheet.xlsx")).active.values
    assert (header, row[:3]) == (
        ("item", "text", "translation", "flags"),
        ("lamp", "The lamp is bright.", "«The lamp is bright.»"),
    )


def test_pairs_are_read_below_a_title_and_beside_numbers_and_dates(workbook):
    path = workbook(Notes=[("Read me.",)], Pairs=[("Our pairs",), (), *ROWS])
    table = read_pairs([path])
    assert list(table.rows) == [row[2:] for row in ROWS[1:]]
    assert "which are not read: Notes" in table.warnings()[0]


def test_every_sheet_with_the_columns_is_translated_and_a_hidden_one_is_not(workbook):
    def hide(book):
        book["Old"].sheet_state = "hidden"

    book = output(workbook(hide, One=ROWS, Two=ROWS[::2], Old=ROWS), ["en", "de"])
    added = "en_translation", "de_translation", "flags"
    assert list(book["One"].values)[:2] == [
        ROWS[0] + added,
        (*ROWS[1], "«It rains.»\n«An odd day.»", "«Es regnet.»", "odd truncated"),
    ]
    assert (book["Two"]["E2"].value, list(book["Old"].values)) == ("«Go home.»", ROWS)


def test_formulas_styles_and_charts_stay(workbook):
    def decorate(book):
        sheet = book.active
        sheet["A3"], sheet["C2"].font = "=A2+1", Font(bold=True)
        (chart := BarChart()).add_data(Reference(sheet, 1, 2, 1, 3))
        sheet.add_chart(chart)

    path = workbook(decorate, One=ROWS)
    contents = keep_format_output(path, "en")
    sheet = openpyxl.load_workbook(io.BytesIO(contents)).active
    assert (sheet["A3"].value, sheet["C2"].font.bold, sheet["E3"].value) == ("=A2+1", True, "«Go home.»")
    with zipfile.ZipFile(path) as before, zipfile.ZipFile(io.BytesIO(contents)) as after:
        assert [name for name in before.namelist() if before.read(name) != after.read(name)] == [
            "xl/worksheets/sheet1.xml"
        ]


@pytest.mark.parametrize("text", ["=1+1", "007", "#N/A", "<b> & ", "a\x1bb"])
@pytest.mark.parametrize("name", ["a.xlsx", "a.csv"])
def test_a_translation_is_a_cell_of_text(workbook, save, name, text):
    path = workbook(One=[("text",), ("Go home.",)]) if name == "a.xlsx" else save(name, "text\nGo home.\n")
    written = save("out.xlsx", keep_format_output(path, translations={"Go home.": text}, output="out.xlsx"))
    assert openpyxl.load_workbook(written).active["B2"].data_type == "s"
    assert list(read_texts(written, "translation")) == [text]


def test_errors_name_their_cause(workbook):
    with pytest.raises(TransformerError, match="its text fields are en, de"):
        output(workbook(One=ROWS))
    with pytest.raises(TransformerError, match="no visible sheet with text"):
        output(workbook(One=[]))
