"""Tests of the types that ARFF, libsvm, Parquet and npy files declare, and of formulas in xlsx files."""

import json
import zipfile
from datetime import date

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from nearkin import read_table
from nearkin.io.read import FileOptions, iter_table_chunks, read_file_table


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table"


def write_arff(path, types, rows):
    attributes = "".join(f"@attribute c{index} {declared}\n" for index, declared in enumerate(types))
    path.write_text(f"@relation r\n{attributes}@data\n" + "\n".join(rows))
    return path


@pytest.mark.parametrize("declared", ["{Bm,BM,NA,null,'?','#N/A',' Bm','a\\nb'}", "string"])
def test_read_arff_keeps_labels_exact(path, declared):
    write_arff(path, [declared], ["Bm"] * 20 + ["BM", "NA", "null", "'?'", "'#N/A'", "' Bm'", "'a\\nb'", "?"])
    assert read_table(path)["c0"][19:].to_list() == ["Bm", "BM", "NA", "null", "?", "#N/A", " Bm", "a\nb", None]


def test_read_arff_logs_undeclared_label(path, caplog):
    write_arff(path, ["{a,b}"], ["a", "A", "NA"])
    assert read_table(path)["c0"].to_list() == ["a", "A", None]
    assert "line 5: 'A' is not a declared value of 'c0'" in caplog.text


@pytest.mark.parametrize("options", [{}, {"decimal": ","}, {"names": ["x", "y", "z"]}])
def test_read_arff_always_uses_decimal_point(path, options):
    write_arff(path, ["real", "{'1,5','2,5'}", "integer"], ["1.250,'1,5',20240131", "2.500,'2,5',20240201", "NaN,?,?"])
    assert read_table(path, **options).rows() == [(1.25, "1,5", 20240131), (2.5, "2,5", 20240201), (None, None, None)]


@pytest.mark.parametrize("cell", ["'1,5'", "$3", "12kg", "Infinity"])
def test_read_arff_rejects_invalid_number(path, cell):
    with pytest.raises(ValueError, match=r"line 5: .* in the numeric attribute 'c0' is not a finite number"):
        read_table(write_arff(path, ["real"], ["1", cell]))


def test_read_arff_honors_missing_option(path):
    write_arff(path, ["real", "{a,unknown}"], ["1,a", "none,unknown", "-9.0,a"])
    assert read_table(path, missing=["none", "unknown", "-9"]).rows() == [(1, "a"), (None, None), (None, "a")]


def test_read_arff_separates_row_weights_from_cells(path):
    write_arff(path, ["real", "string"], ["1,a,{5}", "2,'{3}'", "{0 3, 1 b}, {0.5}", "4,c { 2 }", "{}", "{},{7}"])
    table = read_file_table(path, FileOptions())
    assert table.raw_table.row_weights.tolist() == [5, 1, 0.5, 2, 1, 7]
    assert table.columns[1].to_list()[:4] == ["a", "{3}", "b", "c"]


@pytest.mark.parametrize("weight", ["-1", "x", "1e999"])
def test_read_arff_rejects_invalid_row_weight(path, weight):
    with pytest.raises(ValueError, match="line 4: the row weight"):
        read_table(write_arff(path, ["real"], [f"1,{{{weight}}}"]))


@pytest.mark.parametrize("other_label", ["1", "2,3"])
def test_read_libsvm_rejects_multilabel_row(path, other_label):
    path.write_text("1,2 1:0.5\n" + f"{other_label} 1:1.5 2:1\n" * 5)
    with pytest.raises(ValueError, match=r"line 1: the label '1,2' .* Multi-label"):
        read_table(path)


@pytest.mark.parametrize(("label", "expected"), [("1.250", 1.25), ("20240131", 20240131), ("0012", 12)])
def test_read_libsvm_keeps_values_numeric(path, label, expected):
    path.write_text(f"{label} 1:20240131\n" * 3)
    assert read_table(path, decimal=",").row(0) == (20240131, expected)


@pytest.mark.parametrize("last", [20240229, 20240230])
def test_read_table_does_not_parse_typed_integers_as_dates(tmp_path, last):
    values = [*range(20240201, 20240229), last]
    pl.DataFrame({"amount": values}).write_parquet(tmp_path / "t.parquet")
    np.save(tmp_path / "t.npy", values)
    assert read_table(tmp_path / "t.parquet")[:, 0].to_list() == values
    assert read_table(tmp_path / "t.npy")[:, 0].to_list() == values


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (pd.Index([7, 2, 4]), {"__index_level_0__": [7, 2, 4]}),
        (pd.Index(["a", "b", "c"], name="key"), {"key": ["a", "b", "c"]}),
        (pd.MultiIndex.from_arrays([[1, 1, 2], [5, 6, 5]], names=["a", "b"]), {"a": [1, 1, 2], "b": [5, 6, 5]}),
        (pd.RangeIndex(3), {}),
        (pd.RangeIndex(2020, 2026, 2, name="year"), {"year": [2020, 2022, 2024]}),
    ],
)
def test_read_parquet_puts_pandas_index_first(path, index, expected):
    pd.DataFrame({"y": [1, 2, 3]}, index).to_parquet(path)
    frame = pl.concat(pl.DataFrame(chunk.columns) for chunk in iter_table_chunks(path, FileOptions(), 16))
    assert [*frame.to_dict(as_series=False).items()] == [*expected.items(), ("y", [1, 2, 3])]


def test_read_parquet_ignores_stale_pandas_index(path):
    descriptors = ["dropped", {"kind": "range", "name": "n", "start": 0, "stop": 9, "step": 1}]
    pl.DataFrame({"y": [1]}).write_parquet(path, metadata={"pandas": json.dumps({"index_columns": descriptors})})
    assert read_table(path).columns == ["y"]


@pytest.mark.parametrize("metadata", ["{", "[]", '{"index_columns": [{"name": "n"}]}'])
def test_read_parquet_rejects_invalid_pandas_metadata(path, metadata):
    pl.DataFrame({"y": [1]}).write_parquet(path, metadata={"pandas": metadata})
    with pytest.raises(ValueError, match="invalid pandas metadata"):
        read_table(path)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "frequency",
    ["Y", "Y-JUN", "Q", "Q-MAR", "M", "2M", "W", "W-WED", "W-SAT", "D", "B", "h", "15min", "s", "ms", "us", "ns"],
)
def test_read_parquet_converts_period_to_start_time(path, frequency):
    periods = pd.PeriodIndex(["2024-05-15 13:14:15", "1961-01-02", None], freq=frequency)
    pd.DataFrame({"period": periods}).to_parquet(path)
    assert read_table(path)["period"].cast(pl.Datetime("us")).to_list() == [*periods.start_time[:2], None]


def test_read_parquet_converts_monthly_period_to_date(path):
    pd.DataFrame({"period": pd.PeriodIndex(["2024-05"], freq="M")}).to_parquet(path)
    assert read_table(path).item() == date(2024, 5, 1)


def test_read_parquet_converts_extension_type_to_storage(path):
    pq.write_table(pa.table({"json": pa.array(['{"a": 1}'], pa.json_())}), path)
    assert read_table(path).schema == {"json": pl.String}


def write_openpyxl(path, rows):
    workbook = openpyxl.Workbook()
    workbook.active.append(["=1+1"])
    sheet = workbook.create_sheet("data")
    for row in rows:
        sheet.append(row)
    workbook.save(path)


def write_xlsxwriter(path, rows):
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet("data")
        for index, row in enumerate(rows):
            sheet.write_row(index, 0, row)


@pytest.mark.parametrize("write", [write_openpyxl, write_xlsxwriter])
@pytest.mark.parametrize(
    ("rows", "cell"), [([[1, "=A2*2"], [2, "=A3*2"]], "B2"), ([[1, 2], [3, 4], ["=A2", "=B2"]], "A4")]
)
def test_read_workbook_rejects_formula_without_saved_value(path, write, rows, cell):
    write(path, [["x", "y"], *rows])
    with pytest.raises(ValueError, match=f"the formula in cell {cell} has no saved value"):
        read_table(path)


def test_read_workbook_ignores_formula_outside_table(path):
    write_openpyxl(path, [["Printed", "=TODAY()"], ["x", "y"], [1, 2], [3, 4], ["Total", "=SUM(B3:B4)"]])
    assert read_table(path, skip_last=1).rows() == [(1, 2), (3, 4)]


def test_read_workbook_reads_saved_formula_values(tmp_path, path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["x", "y"])
        for index, value in enumerate([0, 2, "EMPTY"], 1):
            sheet.write(index, 0, index)
            sheet.write_formula(index, 1, "=A1", None, value)
    with zipfile.ZipFile(tmp_path / "t.xlsx") as original, zipfile.ZipFile(path, "w") as edited:
        for name in original.namelist():
            edited.writestr(name, original.read(name).replace(b"EMPTY", b""))
    assert read_table(path)["y"].to_list() == [0, 2, None]
