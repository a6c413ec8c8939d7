"""Tests that a query is parsed in the format of the training rows, alone or in a batch."""

import json
import zipfile
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from nearkin import AutoKNNRegressor, load, read_table
from nearkin.io import csv, queries
from nearkin.io.read import FileOptions
from nearkin.preprocessing.dataframes import read_query_dataset, read_training_dataset
from nearkin.preprocessing.parsing.parser import CellOptions

REPORTED_DIRECTORY = Path(__file__).parents[1] / "io/reported"
COMMA, POINT, TYPED = ["2.300,50", "4"], ["2,300.50", "4"], [2300.5, 4]
DAY_FIRST, MONTH_FIRST = ["25/04/2024", "01/05/2024"], ["04/25/2024", "05/01/2024"]


def to_epoch_days(year, month, day):
    return (date(year, month, day) - date(1970, 1, 1)).days


def parse_queries(training, *cells):
    columns = read_training_dataset(pd.DataFrame({"x": training}))
    return read_query_dataset(pd.DataFrame({"x": cells}), columns).values.ravel().tolist()


@pytest.mark.parametrize(
    ("training", "cell", "other_cell", "expected"),
    [
        (COMMA, "1.250", "2.300,50", 1250),
        (COMMA, "1,250", "2.300,50", 1.25),
        (COMMA, 1.251, "NA", 1.251),
        (POINT, "1.250", "2,300.50", 1.25),
        (POINT, "1,250", "2,300.50", 1250),
        (TYPED, "1.250", "2.5", 1.25),
        (DAY_FIRST, "03/04/2024", "25/04/2024", to_epoch_days(2024, 4, 3)),
        (MONTH_FIRST, "03/04/2024", "04/25/2024", to_epoch_days(2024, 3, 4)),
        ([f"03/25/{year % 100:02}" for year in range(1931, 2006)], "03/25/30", "03/25/29", to_epoch_days(1930, 3, 25)),
        (["03/25/24", "03/25/55"], "03/25/70", "03/25/71", to_epoch_days(2070, 3, 25)),
        (["1925-01-01", "1990-01-01", "2024-01-01"], "25 Mar 26", "25 Mar 24", to_epoch_days(1926, 3, 25)),
    ],
)
def test_query_value_is_independent_of_other_queries(training, cell, other_cell, expected):
    assert parse_queries(training, cell)[0] == parse_queries(training, cell, other_cell)[0] == expected


def test_unambiguous_query_ignores_training_format():
    assert parse_queries(COMMA, "1.5", "2.25") == parse_queries(POINT, "1,5", "2,25") == [1.5, 2.25]
    assert parse_queries(DAY_FIRST, "04/25/2024") == [to_epoch_days(2024, 4, 25)]


@pytest.mark.parametrize(
    ("training", "cells"),
    [
        (POINT, ["1.250", "2.300,50"]),
        (TYPED, ["1.250", "2.300,50"]),
        (TYPED, ["1,250"]),
        (COMMA, ["1.250", "2.5"]),
        (DAY_FIRST, ["03/04/2024", "04/25/2024"]),
    ],
)
def test_query_columns_rejects_ambiguous_frame(training, cells):
    with pytest.raises(ValueError, match=f"Row 0: '{cells[0]}' in the column 'x' could be"):
        parse_queries(training, *cells)


def test_query_format_applies_to_columns_with_same_training_format():
    same_formats = read_training_dataset(pd.DataFrame({"a": DAY_FIRST, "b": DAY_FIRST}))
    mixed_formats = read_training_dataset(pd.DataFrame({"a": DAY_FIRST, "b": MONTH_FIRST}))
    row = [["03/04/2024", "04/25/2024"]]
    assert read_query_dataset(row, mixed_formats).values.tolist() == [
        [to_epoch_days(2024, 4, 3), to_epoch_days(2024, 4, 25)]
    ]
    with pytest.raises(ValueError, match="'a' could be"):
        read_query_dataset(row, same_formats)


@pytest.fixture
def read_file(tmp_path, monkeypatch):
    monkeypatch.setattr(queries, "CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(csv, "HEAD_BYTES", 1 << 9)

    def parse_queries(training, cells, **options):
        (tmp_path / "q.csv").write_text("x;z\n" + "".join(f"{cell};1\n" for cell in cells))
        columns = read_training_dataset(pd.DataFrame({"x": training}))
        chunks = queries.iter_queries(
            columns, None, tmp_path / "q.csv", None, FileOptions(cells=CellOptions(**options))
        )
        return np.concatenate([chunk.values.ravel() for _, chunk in chunks])

    return parse_queries


@pytest.mark.parametrize(
    ("training", "cell", "last", "expected", "warning_count"),
    [
        (COMMA, "1.250", "7", 1250, 0),
        (COMMA, "1.250", "2.5", 1.25, 1),
        (POINT, "1.250", "2,5", 1250, 1),
        (DAY_FIRST, "03/04/2024", "25/04/2024", to_epoch_days(2024, 4, 3), 0),
        (DAY_FIRST, "03/04/2024", "04/25/2024", to_epoch_days(2024, 3, 4), 1),
    ],
)
def test_iter_queries_uses_format_from_last_chunk(read_file, caplog, training, cell, last, expected, warning_count):
    assert_array_equal(read_file(training, [cell] * 20_000 + [last])[:-1], expected)
    assert len(caplog.records) == warning_count and all("training" in record.message for record in caplog.records)


def test_iter_queries_rejects_format_change_after_flush(read_file, monkeypatch):
    monkeypatch.setattr(queries, "MAX_PENDING_CHUNKS", 2)
    cells = ["03/04/2024"] * 20_000 + ["04/25/2024"]
    with pytest.raises(ValueError, match=r"line 20002: '04/25/2024'.*date_order="):
        read_file(DAY_FIRST, cells)
    assert read_file(DAY_FIRST, cells, date_order="mdy")[0] == to_epoch_days(2024, 3, 4)


def test_load_restores_formats_and_version_1_infers_them(tmp_path):
    path, frame = tmp_path / "m", pd.DataFrame({"x": ["1,5", "1.300,5"], "born": ["03/25/55", "03/25/90"]})
    AutoKNNRegressor(k=1, plain=True).fit(frame, [0, 1]).save(path)

    def parse_first_row(*rows):
        return read_query_dataset(rows, load(path).model_.dataset).values[0].tolist()

    assert parse_first_row(["1.250", "03/04/55"]) == [1250, to_epoch_days(1955, 3, 4)]
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    description = json.loads(entries["model.json"]) | {"version": 1}
    description["members"][0]["warp"] = None
    description["columns"] = [
        {key: column[key] for key in ("name", "kind", "categories")} for column in description["columns"]
    ]
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (entries | {"model.json": json.dumps(description)}).items():
            archive.writestr(name, content)
    assert parse_first_row(["1.250", "03/25/55"]) == [1.25, to_epoch_days(2055, 3, 25)]
    assert parse_first_row(["1.250", "03/25/55"], ["2.300,50", "03/25/55"])[0] == 1250


def test_query_unit_must_match_training_unit():
    assert parse_queries(["1.5 kg", "12 kg"], "3 kg", "4", "5KG") == [3, 4, 5]
    assert parse_queries(["2.2万", "950"], "3万", "1.5k") == [30_000, 1500]
    assert parse_queries(TYPED, "$3") == [3]
    assert read_query_dataset([["3 kg"]], read_training_dataset(pd.DataFrame({"weight (kg)": TYPED}))).values == 3
    for training, cell, message in [
        (["1.5 kg", "12 kg"], "3 lb", "'lb', but the training rows have the unit 'kg'"),
        (["$1.5", "$12"], "€3", r"'€', but the training rows have the unit '\$'"),
        (TYPED, "3 lb", "'lb', but the training rows have no unit"),
    ]:
        with pytest.raises(ValueError, match=message):
            parse_queries(training, cell)


def test_regressor_parses_text_target_with_unit(tmp_path):
    X = [[0], [1], [2]]
    AutoKNNRegressor(k=1, plain=True).fit(X, pd.Series(["1,5 kg", "NA", "2.300,5 kg"])).save(tmp_path / "m")
    model = load(tmp_path / "m").partial_fit([[9]], ["1.250"])
    assert model.predict([[0], [2], [9]]).tolist() == [1.5, 2300.5, 1250]
    assert model.score([[0], [9]], ["1,5 kg", "1.250 kg"]) == 1
    with pytest.raises(ValueError, match=r"'lb'.*'kg'"):
        model.score([[0], [9]], ["1 lb", "2 lb"])


def test_spreadsheet_error_label_is_missing_except_in_version_1():
    training = load(Path(__file__).parents[1] / "model/saved/format-1/plain-classes.nearkin").model_.dataset
    legacy_column = next(column for column in training.schema if column.is_nominal)
    assert legacy_column.to_values(pl.Series(["#REF!"]))[0].tolist() == [len(legacy_column.categories)]
    assert np.isnan(parse_queries(["a", "b"], "#REF!"))


def test_two_digit_years_use_one_contiguous_window():
    born = read_table(REPORTED_DIRECTORY / "dob.csv")["born"]
    assert date(1940, 1, 1) < born.min() < date(1969, 1, 1) and born.max() - born.min() < timedelta(60 * 365)
    assert parse_queries([*born.dt.strftime("%m/%d/%y")], "03/25/55") == [to_epoch_days(1955, 3, 25)]


def test_saved_missing_markers_match_by_value():
    columns = replace(read_training_dataset(pd.DataFrame({"x": COMMA})), missing_markers=("-200",))
    assert_array_equal(read_query_dataset([["-200,0"], ["1,5"]], columns).values.ravel(), [np.nan, 1.5])


def test_floats_among_strings_do_not_determine_decimal_mark():
    assert parse_queries([1.5, "NA", "2,5", "1.250"], "1.250", 1.5) == [1250, 1.5]
    with pytest.raises(ValueError, match="could be"):
        parse_queries([1.5, "NA", 1300.5], "1,250")


def test_iter_queries_does_not_warn_without_training_format(read_file, caplog):
    assert read_file(TYPED, ["1.250", "2,5"]).tolist() == [1250, 2.5]
    assert not caplog.records
