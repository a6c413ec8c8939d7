"""`nearkin impute`: imputed cells, skipped columns and the reported error."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from nearkin import read_table
from nearkin.impute.formatting import build_cell_formatter
from nearkin.preprocessing.parsing.parser import ColumnParser
from nearkin.preprocessing.schema_inference import ColumnOverrides, fit_dataset

HEADER = "id;code;price;loss;day;color;ok;notes"
ROW_TEMPLATES = "0070;1,50;-1.200 €;31.01.2024;Red;TRUE;", "0120;20,00;-3 €;06.05.2020;blue;FALSE;"


def read_lines(path):
    return Path(path).read_text("utf-8-sig").splitlines()


def test_impute_matches_column_format_and_preserves_other_cells(nearkin):
    complete_rows = [f"{n:03};{ROW_TEMPLATES[n % 2]}".split(";") for n in range(40)]
    input_data = [
        ["NA" if column_index == n and 0 < n < 7 else cell for column_index, cell in enumerate(row)]
        for n, row in enumerate(complete_rows)
    ]
    input_data[9][0] = complete_rows[9][0] = ""
    Path("in.csv").write_text("\n".join([HEADER, *map(";".join, input_data)]))
    outcome = nearkin("impute in.csv -o out.csv")
    assert read_lines("out.csv") == [HEADER, *map(";".join, complete_rows)]
    assert read_table("out.csv").schema == read_table("in.csv").schema
    assert "Filled 6 cells" in outcome.stdout
    assert "color: 1 cell; 0.0% wrong, against" in outcome.stdout
    assert "Left 1 cell missing in id: a row ID." in outcome.stdout
    assert "Left 40 cells missing in notes: no value to learn from." in outcome.stdout
    for name in "out.xlsx", "out.parquet":
        nearkin(f"impute in.csv -o {name}")
        assert read_table(name).equals(read_table("out.csv"))


@pytest.mark.parametrize(
    ("cells", "value", "expected"),
    [
        (["$1,200", "$900", "$15,000.00"], 1010.4, "$1,010.00"),
        (["1,50", "2,25"], 1.7777, "1,78"),
        (["007", "120"], 33.3, "033"),
        (["12.5%", "50%"], 0.2345, "23.4%"),
        (["(4.5)", "3.0"], -2.04, "(2.0)"),
        (["-4.5", "0", "3"], -0.31, "-0.3"),
        (["-4.5", "0", "3"], 0.01, "0"),
        (["2.2万", "3.5万"], 26_400, "2.6万"),
        (["1.5 kg", "7 kg"], 6.26, "6.3 kg"),
        (["1e-5", "3e-5"], 1.2e-5, "1e-5"),
    ],
)
def test_cell_formatter_matches_number_format_of_column(cells, value, expected):
    input_data = pl.Series("x", cells)
    dataset = fit_dataset(ColumnParser([input_data]), ColumnOverrides(), has_names=True)
    formatted = build_cell_formatter(dataset.schema[0], dataset.values[:, 0], input_data, True).format_values(
        np.array([value])
    )
    assert formatted.cells == [expected]
    assert ColumnParser([pl.Series("x", [*cells, expected])]).parse_column(0)[-1] == pytest.approx(formatted.values[0])


@pytest.mark.parametrize("is_missing_jointly", [False, True])
def test_impute_reported_error_matches_actual_error(nearkin, is_missing_jointly):
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    complete_rows = np.column_stack([x, x + rng.normal(0, 0.2, 600), rng.normal(size=600)])
    missing_mask = np.arange(600) % 3 == 0
    input_data = np.where(missing_mask[:, None] & [True, is_missing_jointly, False], np.nan, complete_rows)
    pl.DataFrame(input_data, ["a", "b", "c"], nan_to_null=True).write_csv("in.csv")
    reported_errors = re.search(
        r"a: 200 cells; RMSE ([\d.]+), against ([\d.]+)", nearkin("impute in.csv -o out.csv").stdout
    )
    actual_rmse = np.sqrt(np.mean((read_table("out.csv")["a"].to_numpy() - x)[missing_mask] ** 2))
    assert [*map(float, reported_errors.groups())] == pytest.approx([actual_rmse, 1], rel=0.2)


def test_impute_preserves_text_and_missing_header_of_large_file(nearkin):
    text = "1.50,2.00\n" * 30_000
    Path("in.csv").write_text(text)
    outcome = nearkin("impute in.csv")
    assert (outcome.stdout == text) is True
    assert "There is no cell to fill." in outcome.stderr


def test_impute_does_not_overwrite_input(nearkin):
    assert nearkin("impute fruit.csv -o fruit.csv").is_single_error("would be lost")


def test_impute_escapes_formulas_only_from_non_delimited_input(nearkin):
    input_data = pl.DataFrame(
        {"x": [1, 9] * 10, "@tag": ["=A1", None] + ["=A1", "@b"] * 9, "tel": ["+44 20 7946"] * 20}
    )
    input_data.write_csv("in.csv")
    input_data.write_parquet("in.parquet")
    expected = read_lines("in.csv")
    expected[2] = "9,@b,+44 20 7946"
    nearkin("impute in.csv -o out.csv")
    assert read_lines("out.csv") == nearkin("impute in.csv").stdout.splitlines() == expected
    assert nearkin("impute in.parquet").stdout.splitlines()[:3] == [
        "x,'@tag,tel",
        "1,'=A1,'+44 20 7946",
        "9,'@b,'+44 20 7946",
    ]
    nearkin("impute in.csv -o out.parquet")
    assert pl.read_parquet("out.parquet")["@tag"][1] == "@b"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_impute_adds_byte_order_mark_unless_input_is_plain_utf8(nearkin, encoding):
    Path("t.csv").write_text("größe,b\n1,2\n2,\n4,5\n", encoding)
    assert nearkin("impute t.csv -o out.csv").exit_code == 0
    assert Path("out.csv").read_text("utf-8").startswith("größe" if encoding == "utf-8" else "\ufeffgröße")
