"""Cell types, number formats and column widths in XLSX output."""

from datetime import datetime
from pathlib import Path

import openpyxl
import polars as pl
import pytest

from nearkin.io.write import write_table


def write_and_read_column(tmp_path, *chunks):
    write_table([pl.DataFrame({"x": cells}) for cells in chunks], tmp_path / "t.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "t.xlsx").active
    return [cell.value for cell in sheet["A"][1:]], sheet["A2"].number_format, sheet.column_dimensions["A"].width


@pytest.mark.parametrize("date_text", ["2024-01-31", "31/01/2024", "1/31/2024", "Jan 31, 2024", "2024年1月31日"])
def test_write_table_converts_date_strings_to_dates(tmp_path, date_text):
    cells, number_format, width = write_and_read_column(tmp_path, [date_text, "NA"], ["", "2024-02-01"])
    assert cells == [datetime(2024, 1, 31), "NA", None, datetime(2024, 2, 1)]
    assert number_format == "yyyy-mm-dd"
    assert width > 10


def test_write_table_infers_date_order_and_time_from_later_chunk(tmp_path):
    cells, number_format, width = write_and_read_column(tmp_path, ["03/04/2024"], ["13/04/2024 14:05"])
    assert cells == [datetime(2024, 4, 3), datetime(2024, 4, 13, 14, 5)]
    assert width > len(number_format) == 19


@pytest.mark.parametrize(
    "cell",
    ["03/04/2024", "31/01/55", "2024-01", "1.2.10", "2024-01-31 10:00+02:00", "1850-03-04", "2024-02-30", "soon"],
)
def test_write_table_keeps_ambiguous_or_lossy_dates_as_text(tmp_path, cell):
    assert write_and_read_column(tmp_path, ["2024-01-31", cell])[0] == ["2024-01-31", cell]


@pytest.mark.parametrize(
    ("cells", "expected", "max_length"),
    [
        ([2024, 123456789012345], "0", 15),
        (["12345678.5", "NaN", "-0.25"], "0.00", 11),
        ([1 / 3, 2 / 3, 1.0], "0.0000", 6),
        ([174712.123456789, 2e6 / 3], "0", 6),
        (pl.Series([0.1, 2.5], dtype=pl.Float32), "0.0", 3),
        ([1e-20, 3e-20], "0.000E+00", 9),
        (["西瓜" * 10], "General", 40),
    ],
)
def test_write_table_sets_number_format_and_column_width(tmp_path, cells, expected, max_length):
    _, number_format, width = write_and_read_column(tmp_path, cells)
    assert number_format == expected
    assert max_length < width < max_length + 8


def test_write_table_keeps_missing_marker_as_text_in_numeric_column(tmp_path):
    assert write_and_read_column(tmp_path, ["1.5", "NA", "NaN", "2"])[0] == [1.5, "NA", "NaN", 2]


def test_predict_writes_dates_in_training_order_and_results_in_one_format(nearkin):
    Path("t.csv").write_text(
        "day,y\n" + "".join(f"{n % 28 + 1}/0{n // 28 + 1}/2024,{n * 1.7 % 23:.1f}\n" for n in range(84))
    )
    nearkin("fit t.csv --plain --k 3 -o m")
    Path("q.csv").write_text("Day,paid\n03/02/2024,05/02/2024\n01/03/2024,06/03/2024\n")
    assert nearkin("predict m q.csv --level 0.8 -o p.xlsx").exit_code == 0
    day, paid, *result_cells = openpyxl.load_workbook("p.xlsx").active[2]
    assert (day.value, paid.value) == (datetime(2024, 2, 3), datetime(2024, 2, 5))
    assert len(result_cells) == 3
    assert len({cell.number_format for cell in result_cells}) == 1


def test_predict_writes_probabilities_with_four_decimals(nearkin):
    Path("t.csv").write_text("x,y\n" + "".join(f"{x * x / 7},{'ab'[x > 27]}\n" for x in range(30)))
    nearkin("fit t.csv --plain --k 5 --metric euclidean --scale none --weights uniform")
    assert nearkin("predict t.nearkin t.csv --proba -o p.xlsx").exit_code == 0
    sheet = openpyxl.load_workbook("p.xlsx").active
    assert [sheet[cell].number_format for cell in ("D2", "E2")] == ["0.0000", "0.0000"]
