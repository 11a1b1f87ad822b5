import datetime
import decimal
import io

import pyarrow as arrow
from pyarrow import parquet

from tests.support.keeping import keep_format_output
from transformer.formats import parquet as parquet_format


def test_types_nulls_metadata_and_compression_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_format, "ROW_GROUP_SIZE", 2)
    columns = {
        "id": arrow.array([1, None, 3], arrow.int16()),
        "en": arrow.array(["a\nodd", None, ""]).dictionary_encode(),
        "price": [decimal.Decimal("1.10")] * 3,
        "when": arrow.array([datetime.date(2020, 1, 2)] * 3),
        "Flags": [[b"x"], [], None],
    }
    parquet.write_table(arrow.table(columns, metadata={"by": "me"}), tmp_path / "a.parquet", compression="zstd")
    output = parquet.ParquetFile(io.BytesIO(keep_format_output(tmp_path / "a.parquet", "en")))
    found, source = output.read(), parquet.read_table(tmp_path / "a.parquet")
    assert found.select(list(columns)).schema.equals(source.schema, check_metadata=True)
    assert found.to_pydict() == source.to_pydict() | {
        "translation_2": ["«a»\n«odd»", None, ""],
        "flags_2": [["odd", "truncated"], [], []],
    }
    assert output.metadata.row_group(0).column(0).compression == "ZSTD"


def test_no_rows_give_no_rows(tmp_path):
    parquet.write_table(arrow.table({"en": arrow.array([], arrow.string())}), tmp_path / "a.parquet")
    found = parquet.read_table(io.BytesIO(keep_format_output(tmp_path / "a.parquet")))
    assert found.to_pydict() == {"en": [], "translation": [], "flags": []}
