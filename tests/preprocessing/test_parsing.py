"""Tests of type inference and parsing for string columns."""

from datetime import UTC, date, datetime, time

import polars as pl
import pytest

from nearkin.preprocessing.parsing.parser import CellOptions, ColumnParser


def parse_cells(cells, *other_columns, name="x", **options):
    columns = [pl.Series(name, cells), *map(pl.Series, other_columns)]
    return ColumnParser(columns, lambda row: f"row {row}", CellOptions(**options)).parse_column(0).to_list()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", " 2 ", "NA", "?", "", "-", "无"], [1, 2, None, None, None, None, None]),
        (["1,234.5", "12", "1,23,456"], [1234.5, 12, 123456]),
        (["1.234,5", "1.234", "0,5"], [1234.5, 1234, 0.5]),
        (["1\u00a0234,5", "1\u202f000", "7"], [1234.5, 1000, 7]),
        (["1'234.5", "1,234,567"], [1234.5, 1234567]),
        (["12%", "0", "7.5 %"], [0.12, 0, 0.075]),
        (["$3", "-$4.5", "($1,200.00)", "5"], [3, -4.5, -1200, 5]),
        (["￥１２", "−3", "1e3"], [12, -3, 1000]),
        (["3504.", ".5", "+1"], [3504, 0.5, 1]),
        (["TRUE", "false", "NA"], [True, False, None]),
        (["01234", "98765"], ["01234", "98765"]),
        (["110101199003071234", "11010119900307123X"], ["110101199003071234", "11010119900307123X"]),
        (["2", "4", "more"] * 3, ["2", "4", "more"] * 3),
        (["1.2.10", "1.3.11"], ["1.2.10", "1.3.11"]),
    ],
)
def test_parse_column_distinguishes_numbers_from_codes(cells, expected):
    assert parse_cells(cells) == expected


def test_parse_column_rejects_outlier_unit():
    with pytest.raises(ValueError, match="'3 lb'"):
        parse_cells([f"{n} kg" for n in range(20)] * 5 + ["3 lb"])


def test_parse_column_parses_chinese_year_as_number():
    assert parse_cells(["2021年", "2022年"] * 5) == [2021, 2022] * 5


def test_parse_column_parses_fractions_under_id_name():
    assert parse_cells(["3,5", "12", "0,25"], name="NO") == [3.5, 12, 0.25]
    with pytest.raises(ValueError, match="row 2: 'x'"):
        parse_cells(["3.5", "1.25", "x"], name="Index")


def test_parse_column_infers_decimal_mark_from_other_columns():
    assert parse_cells(["1,234", "5"], ["0.5", "2.25"]) == [1234, 5]
    assert parse_cells(["1,234", "5"], ["0,5", "2,25"]) == [1.234, 5]
    assert parse_cells(["1.234", "5"], ["0,5", "2,25"]) == [1234, 5]
    assert parse_cells(["1.234", "5"]) == [1.234, 5]
    assert parse_cells(["1.234", "5"], decimal=",") == [1234, 5]


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-31", "2024-02-03"],
        ["2024/1/31", "2024.2.3"],
        ["2024年1月31日", "2024年02月03号"],
        ["31/01/2024", "3/2/2024"],
        ["1/31/24", "2/3/24"],
        ["31.01.2024", "03.02.2024"],
        ["31 Jan 2024", "3-Feb-24"],
        ["January 31st, 2024", "Sat, Feb 3 2024"],
        ["20240131", "20240203"],
        ["20240131.0", "20240203.0"],
        ["2024-01-31 00:00:00", "2024-02-03T00:00"],
    ],
)
def test_parse_column_parses_date_formats(cells):
    assert parse_cells([*cells, "NA"]) == [date(2024, 1, 31), date(2024, 2, 3), None]


def test_parse_column_parses_times_and_months():
    assert parse_cells(["1/31/2024 2:05 PM", "1/31/2024 12:00:30.5 am"]) == [
        datetime(2024, 1, 31, 14, 5),
        datetime(2024, 1, 31, 0, 0, 30, 500_000),
    ]
    assert parse_cells(["14:05", "下午3:00"]) == [time(14, 5), time(15)]
    assert parse_cells(["2024-01", "2024年2月"]) == [date(2024, 1, 1), date(2024, 2, 1)]


def test_parse_column_takes_date_order_from_other_columns_or_option():
    assert parse_cells(["01/02/2024"], ["31/01/2024"]) == [date(2024, 2, 1)]
    assert parse_cells(["01/02/2024"], date_order="mdy") == [date(2024, 1, 2)]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,234", "2,345"], "row 0: '1,234' in the column 'x' could be .* Convert the column to numbers"),
        (["01/02/2024", "03/04/2024"], "could be 2024-02-01.* or 2024-01-02.* Convert the column to dates"),
        (["1.5", "2.5", "3,5"], "row 2: '3,5' in the column 'x' is not a number"),
        (["5%", "6%", "7"], "row 2: '7'"),
        (["$5", "$6", "€7"], "row 2: '€7'"),
        (["12 kg", "13 kg", "14 lb"], "row 2: '14 lb' .* has the unit 'lb', but other cells have the unit 'kg'"),
        ([*map(str, range(5000)), "oops"], "row 5000: 'oops'"),
        (["1", "2"] * 50 + ["one"], "row 100: 'one'"),
        (["not measured"] * 60 + [f"{n}.5" for n in range(40)], "row 0: 'not measured'.*empty it .*categorical= if"),
        ([*map(str, range(4000, 4020)), "4 kg", "5 kg", "6 kg"], "row 20: '4 kg' in the column 'x' is not a number"),
        (["2024-01-31", "2024-02-30", "2024-03-01"], "row 1: '2024-02-30' in the column 'x' is not a date"),
        (["31/01/2024", "30/01/2024", "01/29/2024"], "row 2"),
    ],
    ids=range(12),
)
def test_parse_column_reports_invalid_or_ambiguous_cell(cells, message):
    with pytest.raises(ValueError, match=message):
        parse_cells(cells)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["12 kg", "13kg", "7", "1,200.5 KG", "NA"], [12, 13, 7, 1200.5, None]),
        (["1 month", "2 Months"] * 3, [1, 2] * 3),
        (["-3,5 °C", "12 ℃"], [-3.5, 12]),
        (["85m²", "120m²", "64m²"], [85, 120, 64]),
        (["50 km/h", "30 km/h"], [50, 30]),
        (["R$ 51,10", "-R$ 1.200,00"], [51.1, -1200]),
        (["USD 5", "USD 7.5"], [5, 7.5]),
        (["$-", "$  1,464.00", "$ (12.50)", "-"], [0, 1464, -12.5, None]),
        (["0.66-", "1,200.50-", "3"], [-0.66, -1200.5, 3]),
        (["2.2万", "23.73亿", "950", "1.1万亿"], [22_000, 2_373_000_000, 950, 1_100_000_000_000]),
        (["1.5万元", "800元"], [15_000, 800]),
        (["950", "1.2k", "12K", "3M", "1.5B"], [950, 1200, 12_000, 3_000_000, 1_500_000_000]),
        (["$5k", "$2 million"], [5000, 2_000_000]),
        (["300 K", "310 K"], [300, 310]),
        ([f"{n}k" for n in range(30, 50)], [*range(30_000, 50_000, 1000)]),
        (["1", "#DIV/0!", "#WERT!", ".a", "2"], [1, None, None, None, 2]),
        (["yes", "#REF!", "no"], ["yes", None, "no"]),
    ],
)
def test_parse_column_parses_units_magnitudes_and_spreadsheet_errors(cells, expected):
    assert parse_cells(cells) == expected


@pytest.mark.parametrize(
    "cells",
    [
        [f"{n}A" for n in range(1, 30)],
        [f"{n}{seat}" for n in range(1, 9) for seat in "ABCDEFGHJK"],
        [*map(str, range(1, 30)), "12A", "12B", "14B"],
        [*map(str, range(2, 11)), *"JQKA"] * 3,
        ["3M", "Bosch", "Sony", "3M", "3M", "3M"],
        ["5k", "10k", "Marathon"] * 3,
        ["5k", "10k", "15k"],
        ["4G", "5G"] * 3,
        [f"{n}{seat}" for n in range(1, 9) for seat in "HJK"],
        [f"{n}th" for n in range(4, 20)],
        [f"{n}号线" for n in range(1, 20)],
        ["3 months", "6 months", "1 year"] * 3,
        [f"{n} Main St" for n in range(20)],
        [f"PC {n}" for n in range(17_000, 17_020)],
        [f"{n} Jan" for n in range(1, 20)],
        [f"Jan-{n:02}" for n in range(1, 32)],
        ["Mar 5", "Mar 12", "Apr 20"],
        ["Oct18", "Oct24", "Nov09", "Dec01"],
        [f"{year}-{(year + 1) % 100:02}" for year in range(1998, 2015)],
        ["2010/11", "2011/12"],
        [f"{n} BHK" for n in range(1, 11)] * 20 + [f"{n} Bedroom" for n in range(1, 11)] * 3 + ["1 RK"],
    ],
    ids=range(21),
)
def test_parse_column_keeps_codes_as_strings(cells):
    assert parse_cells(cells) == cells


@pytest.mark.parametrize("cells", ["5 mW,6 mW,7 MW", "300 K,310 K,305K", "1.5m,2.5m,500k", "1,2,12B", "18,40,65-"])
def test_parse_column_rejects_cell_with_ambiguous_scale(cells):
    with pytest.raises(ValueError, match="row 2"):
        parse_cells(cells.split(","))


@pytest.mark.parametrize(
    "cell", ["Apr-24", "Apr 24", "Apr '24", "April, 2024", "APR2024", "04/2024", "2024M04", "2024Q2", "Q2 2024"]
)
def test_parse_column_parses_month_or_quarter_as_first_day(cell):
    assert parse_cells([cell]) == [date(2024, 4, 1)]


@pytest.mark.parametrize(
    "cell",
    [
        "31JAN2024:14:00:00",
        "Wed Jan 31 14:00:00 2024",
        "31st of January 2024 at 2 p.m.",
        "2024년 1월 31일 14:00",
        "2024. 1. 31. 14:00",
    ],
)
def test_parse_column_parses_timestamp_formats(cell):
    assert parse_cells([cell]) == [datetime(2024, 1, 31, 14)]


@pytest.mark.parametrize("cell", ["Wed Jan 31 01:00:00 +0100 2024", "20240131T000000Z", "2024-01-31T08:00+08:00"])
def test_parse_column_converts_zoned_timestamp_to_utc(cell):
    assert parse_cells([cell]) == [datetime(2024, 1, 31, tzinfo=UTC)]


def test_parse_column_keeps_na_and_none_as_categories():
    assert parse_cells(["NA", "None", "Brick", "?"]) == [None, "None", "Brick", None]
    assert parse_cells(["NA", "None", "Brick", "?"], exact_labels=True) == ["NA", "None", "Brick", None]
    assert parse_cells(["NA", "DE", "US"], ["1", "NA", "3"]) == ["NA", "DE", "US"]


def test_parse_column_merges_labels_into_most_frequent_variant():
    assert (
        parse_cells(["New York", "new  york", "New York", "NEWYORK", "好 瓜", "好瓜", "好瓜"])
        == ["New York"] * 4 + ["好瓜"] * 3
    )
    assert parse_cells(["Y"] * 9 + ["y"]) == ["Y"] * 10
    assert parse_cells(["AA", "Aa", "aa"] * 3) == ["AA", "Aa", "aa"] * 3
    assert parse_cells(["Male", "male", "Male", "male", "Female"]) == ["Male"] * 4 + ["Female"]
    assert parse_cells(["McKay"] * 9 + ["MCKAY", "Li"]) == ["McKay"] * 10 + ["Li"]


@pytest.mark.parametrize(
    "cells",
    [
        ["AaBb", "AABB", "aabb"] * 3,
        ["AaBb", "AABB"] * 3 + ["CCDD"] * 9 + ["ccdd"],
        ["AA"] * 90 + ["Aa"] * 9 + ["aa"],
        ["Aa", "aa", "other"],
    ],
)
def test_parse_column_keeps_case_sensitive_labels(cells):
    assert parse_cells(cells) == cells
    assert parse_cells([*cells, cells[0] + "."])[-1] == cells[0]


def test_parse_column_ignores_isolated_leading_zero():
    assert parse_cells(["1200", "0950", "1310", "1475", "1020"]) == [1200, 950, 1310, 1475, 1020]
    assert parse_cells(["12", "0950", "7", "0800", "300"]) == [12, 950, 7, 800, 300]
    codes = ["02134", "02134", *map(str, range(10_001, 10_050))]
    assert parse_cells(codes) == codes


def test_parse_column_matches_missing_markers_by_value():
    assert parse_cells(["1,5", "-9.999", "-9999,00", "2"], missing=["-9999"]) == [1.5, None, None, 2]
    assert parse_cells(["1,5", "-99,90", "2"], missing=["-99,9"]) == [1.5, None, 2]


@pytest.mark.parametrize("labels", ["Yes yes No no", "Yes No no", "Y y N n", "Up up Down down"])
def test_parse_column_merges_case_variants_of_short_words(labels):
    assert len(set(parse_cells(labels.split() * 5))) == 2


@pytest.mark.parametrize("is_file", [False, True])
def test_merge_warning_names_exact_labels_only_for_file(is_file, caplog):
    ColumnParser([pl.Series("color", ["red", "red", "Red"])], is_file=is_file).parse_column(0)
    assert "read 'Red' as 'red'" in caplog.text
    assert ("exact_labels=True" in caplog.text) == is_file
