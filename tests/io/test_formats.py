"""Tests of reading xlsx, xls, Parquet, npy, ARFF and libsvm files, and of `write_table`."""

import json
import zipfile
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import openpyxl
import polars as pl
import pytest
import xlwt
from polars.testing import assert_frame_equal
from sklearn.datasets import dump_svmlight_file

from nearkin import read_table
from nearkin.io.write import write_table

ROWS = [["重量", "日期", "熟", "类别"], [1.234, date(2024, 1, 31), True, "好瓜"], [2, date(2024, 2, 1), False, "坏瓜"]]
FRAME = pl.DataFrame(ROWS[1:], ROWS[0], orient="row")


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return workbook


def test_read_workbook_skips_notes_sheet_title_and_margin(tmp_path):
    write_workbook(tmp_path / "t", notes=[["Read me"]], data=[[None, "西瓜"], [], *([None, *row] for row in ROWS)])
    assert_frame_equal(read_table(tmp_path / "t"), FRAME)
    assert read_table(tmp_path / "t", sheet="NOTES", header=False).rows() == [("Read me",)]
    with pytest.raises(ValueError, match="Its sheets are notes, data"):
        read_table(tmp_path / "t", sheet="x")


def test_read_workbook_reads_xls(tmp_path):
    workbook, style = xlwt.Workbook(), xlwt.easyxf(num_format_str="YYYY-MM-DD")
    sheet = workbook.add_sheet("s")
    for row_index, row in enumerate(ROWS):
        for column_index, cell in enumerate(row):
            sheet.write(row_index, column_index, cell, *[style] * isinstance(cell, date))
    workbook.save(tmp_path / "t.xls")
    assert_frame_equal(read_table(tmp_path / "t.xls"), FRAME)


def test_read_workbook_fills_merged_cells_and_masks_error_cells(tmp_path):
    workbook = write_workbook(tmp_path / "t.xlsx", s=[["shop", "n"], ["east", 1], [None, 2], ["west", 3], ["west", 4]])
    workbook["s"].merge_cells("A2:A3")
    workbook.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx")["shop"].to_list() == ["east", "east", "west", "west"]
    workbook["s"]["B4"] = "#DIV/0!"
    workbook.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx")["n"].to_list() == [1, 2, None, 4]


def test_read_workbook_rejects_distant_cell_before_allocating(tmp_path):
    workbook = write_workbook(tmp_path / "t.xlsx", s=ROWS)
    workbook["s"]["XFD1048576"].font = openpyxl.styles.Font(bold=True)
    workbook.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx").height == 2
    workbook["s"]["XFD1048576"] = 1
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(ValueError, match="would expand to 1,048,576 rows of 16,384"):
        read_table(tmp_path / "t.xlsx")


def test_read_parquet_preserves_dtypes(tmp_path):
    frame = FRAME.with_columns(size=pl.Series(["L", "S"], dtype=pl.Enum(["S", "L"])))
    frame.write_parquet(tmp_path / "t[1].parquet")
    assert_frame_equal(read_table(tmp_path / "t[1].parquet"), frame)


def test_read_npy_reads_matrix_and_structured_array(tmp_path):
    np.save(tmp_path / "t.npy", np.array([[1, 2], [3, 4]], ">f4"))
    assert read_table(tmp_path / "t.npy").to_dict(as_series=False) == {"column 1": [1, 3], "column 2": [2, 4]}
    np.save(tmp_path / "t.npy", np.array([(1, "a")], [("n", int), ("kind", "U1")]))
    assert read_table(tmp_path / "t.npy").to_dicts() == [{"n": 1, "kind": "a"}]


def test_read_arff_reads_dense_and_sparse_rows(tmp_path):
    (tmp_path / "t").write_text(
        "% a comment\n@RELATION r\n@attribute 'the size' REAL\n@attribute code {1,2}\n@attribute 类 {'a, b',\"c\"}\n"
        "@DATA\n1.5, 2, 'a, b'\n% another\n?,?,c\n{0 7, 2 'it\\'s'}\n",
        encoding="utf-8",
    )
    frame = read_table(tmp_path / "t")
    assert frame.to_dict(as_series=False) == {
        "the size": [1.5, None, 7],
        "code": ["2", None, "1"],
        "类": ["a, b", "c", "it's"],
    }


def test_read_arff_accepts_tab_separators(tmp_path):
    header = "@relation r\n@attribute a real\n@attribute b string\n@attribute c real\n@data\n"
    (tmp_path / "t").write_text(header + "1\t'x\ty'\t2\n3\t\tz,\t4\n5\t,z\t?\n{0\t7, 1\t'p q'}\n")
    assert read_table(tmp_path / "t").rows() == [(1, "x\ty", 2), (3, "z", 4), (5, "z", None), (7, "p q", 0)]


@pytest.mark.parametrize(
    ("declared", "cell", "expected"),
    [
        ('"dd/MM/yyyy"', "03/04/2024", date(2024, 4, 3)),
        ("MM/dd/yy", "03/04/55", date(1955, 3, 4)),
        ("ddMMyyyy", "03042024", date(2024, 4, 3)),
        ("yyyy", "1998", date(1998, 1, 1)),
        ("\"h:mm a 'on' EEE, d MMMM yyyy\"", "'2:05 PM on Wed, 3 April 2024'", datetime(2024, 4, 3, 14, 5)),
        ("'yyyyMMdd HHmmss.SSS Z'", "'20240403 140509.250 +0200'", datetime(2024, 4, 3, 12, 5, 9, 250_000, UTC)),
        ("", "2024-04-03T14:05:09", datetime(2024, 4, 3, 14, 5, 9)),
    ],
)
def test_read_arff_parses_declared_date_format(tmp_path, declared, cell, expected):
    (tmp_path / "t").write_text(f"@relation r\n@attribute n real\n@attribute d DATE {declared}\n@data\n1,{cell}\n2,?\n")
    assert read_table(tmp_path / "t")["d"].to_list() == [expected, None]


def test_read_arff_rejects_date_in_other_format(tmp_path):
    (tmp_path / "t").write_text("@relation r\n@attribute d date dd/MM/yyyy\n@data\n03/04/2024\n12/31/2024\n")
    with pytest.raises(ValueError, match=r"line 5: '12/31/2024'.*dd/MM/yyyy"):
        read_table(tmp_path / "t")


def test_read_libsvm_drops_letor_query_id_and_comment(tmp_path):
    (tmp_path / "t").write_text("2 qid:10 1:0.5 2:3 #docid = GX0-1 inc = 1 prob = 0.08\r\n0 qid:11 2:1 # 7:7\r\n")
    assert read_table(tmp_path / "t").rows() == [(0.5, 3, 2), (0, 1, 0)]


@pytest.mark.parametrize("zero_based", [False, True])
def test_read_libsvm_reads_zero_and_one_based_indices(tmp_path, zero_based):
    X = np.array([[0, 0, 0], [1.5, 0, 2], [0, -3, 0]])
    dump_svmlight_file(X, [1, -1, 1], str(tmp_path / "t"), zero_based=zero_based, comment="made")
    assert read_table(tmp_path / "t").rows() == [(0, 0, 0, 1), (1.5, 0, 2, -1), (0, -3, 0, 1)]


def test_read_table_rejects_corrupt_and_unsafe_files(tmp_path):
    path = tmp_path / "t.npy"

    def assert_rejected(message):
        with pytest.raises(ValueError, match=message):
            read_table(path)

    np.save(path, np.array([[{}]], object))
    assert_rejected("not a complete npy")
    np.save(path, np.zeros((2, 2, 2)))
    assert_rejected("not rows by columns")
    for write in FRAME.write_parquet, lambda path: write_workbook(path, s=ROWS):
        write(path)
        path.write_bytes(path.read_bytes()[:-40])
        assert_rejected("not a complete Parquet|is damaged")
    zipfile.ZipFile(path, "w").writestr("t.csv", "a,b")
    assert_rejected("no xlsx workbook")
    path.write_text("1 1:2.5 2:1\n0 1:1.5 2:2\n1 1:x\n0 2:2\n")
    assert_rejected("line 3: '1:x'")
    path.write_text("1 1:2.5 99999999:1\n0 1:1\n")
    assert_rejected("the limit is")
    path.write_text("@relation r\n@attribute a real\n@attribute b real\n@data\n1,2\n3\n")
    assert_rejected("line 6 has 1 cell")


CHUNKS = [
    pl.DataFrame({"=name": ["=1+1", "西瓜"], "code": ["7", "8"], "n": ["-5", ""], "label": ["1", "2"]}),
    pl.DataFrame({"=name": ["{=A1}", " @x"], "code": ["007", "9"], "n": ["2.5", "3"], "label": ["1", "1"]}),
]
EXPECTED_ROWS = [("=1+1", "7", -5, "1"), ("西瓜", "8", None, "2"), ("{=A1}", "007", 2.5, "1"), (" @x", "9", 3, "1")]


def test_write_table_preserves_strings_and_numbers(tmp_path):
    for suffix in "xlsx", "parquet", "json", "csv":
        write_table(iter(CHUNKS), tmp_path / f"t.{suffix}", ["label"])
    sheet = openpyxl.load_workbook(tmp_path / "t.xlsx").active
    assert list(sheet.values) == [tuple(CHUNKS[0].columns), *EXPECTED_ROWS]
    assert {cell.data_type for row in sheet for cell in row} == {"s", "n"}
    assert pl.read_parquet(tmp_path / "t.parquet").rows() == EXPECTED_ROWS
    assert [tuple(row.values()) for row in json.loads((tmp_path / "t.json").read_bytes())] == EXPECTED_ROWS
    expected = "\ufeff'=name,code,n,label\n'=1+1,7,-5,1\n西瓜,8,,2\n{=A1},007,2.5,1\n' @x,9,3,1\n"
    assert (tmp_path / "t.csv").read_text(encoding="utf-8") == expected
    assert len(list(tmp_path.iterdir())) == 4


def test_write_table_keeps_existing_file_above_max_sheet_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("nearkin.io.write.MAX_SHEET_ROWS", 3)
    (tmp_path / "t.xlsx").write_text("old")
    with pytest.raises(ValueError, match="do not fit an Excel sheet"):
        write_table(CHUNKS, tmp_path / "t.xlsx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_write_table_escapes_xml_markup_in_xlsx(tmp_path):
    cells = ["<r><t>a</t></r>", "<r></is></c></r>"]
    write_table([pl.DataFrame({"text": cells})], tmp_path / "t.xlsx")
    assert [cell for (cell,) in openpyxl.load_workbook(tmp_path / "t.xlsx").active.values] == ["text", *cells]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([date(1850, 3, 4), date(2024, 1, 31)], ["1850-03-04", "2024-01-31"]),
        ([datetime(1900, 1, 1, 12)], ["1900-01-01 12:00:00.000000"]),
        (pl.Series([3_000_000]).cast(pl.Date), ["+10183-09-21"]),
        ([date(1900, 3, 1), None, date(9999, 12, 31)], [datetime(1900, 3, 1), None, datetime(9999, 12, 31)]),
        ([Decimal("12345678901234.567891")], ["12345678901234.567891"]),
        ([Decimal("1.50000000000000000000")], [1.5]),
        (["0.12345678901234567890123", "2"], ["0.12345678901234567890123", "2"]),
        (["0.30000000000000004", "1.000000000000000056e-01", "2.50"], [0.1 + 0.2, 0.1, 2.5]),
        ([0.1 + 0.2, 1e-300, 1e22], [0.1 + 0.2, 1e-300, 1e22]),
    ],
)
def test_write_table_writes_unrepresentable_xlsx_values_as_text(tmp_path, cells, expected):
    write_table([pl.DataFrame({"cell": cells})], tmp_path / "t.xlsx")
    assert [cell for (cell,) in openpyxl.load_workbook(tmp_path / "t.xlsx").active.values][1:] == expected


def test_write_table_does_not_round_long_decimal(tmp_path):
    chunks = [pl.DataFrame({"long": ["1.5"]}), pl.DataFrame({"long": ["123456789012345.678901"]})]
    write_table(chunks, tmp_path / "t.parquet")
    assert pl.read_parquet(tmp_path / "t.parquet").equals(pl.concat(chunks))


def test_read_arff_strips_trailing_comments(tmp_path):
    (tmp_path / "t").write_text(
        "@relation r % it's mine\n@attribute a real% metres\n@attribute 'b %' real\n@attribute c {x} % or, 'y'\n"
        "@data % here\n1,2,x % first\n3,4,'5% y' % isn't, quite\n5,6,o'x%o'y\n{0 7} % sparse\n"
    )
    frame = read_table(tmp_path / "t")
    assert frame.to_dict(as_series=False) == {"a": [1, 3, 5, 7], "b %": [2, 4, 6, 0], "c": ["x", "5% y", "o'x", "x"]}


def test_write_table_formats_xlsx_dates_and_leaves_nan_empty(tmp_path):
    frame = pl.DataFrame({"day": [date(2024, 1, 31)], "x": [float("nan")], "link": ["http://a.b"], "n": [1]})
    write_table([frame], tmp_path / "t.xlsx")
    date_cell, nan_cell, link_cell, integer_cell = openpyxl.load_workbook(tmp_path / "t.xlsx").active[2]
    assert (date_cell.number_format, nan_cell.value, link_cell.hyperlink, integer_cell.number_format) == (
        "yyyy-mm-dd",
        None,
        None,
        "0",
    )
