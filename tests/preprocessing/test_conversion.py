"""Integers, booleans, durations, time zones and column labels keep their meaning in every container."""

import json
import zipfile
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest

from nearkin import AutoKNNRegressor, KNeighborsRegressor, load, read_table

CODES = [10**16, 2 * 10**16, 1234567890123456789]
ADJACENT_CODES = [18200000000000000001, 18200000000000000002, 18200000000000000003]


def fit_model(X, y=None, **options):
    """Fit a 1-NN regressor. By default the target of each row is its index."""
    return AutoKNNRegressor(plain=True, k=1, **options).fit(X, np.arange(len(X)) if y is None else y)


def reload_model(model, path, edit_manifest=lambda manifest: None):
    model.save(path)
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(entries["model.json"])
    edit_manifest(manifest)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (entries | {"model.json": json.dumps(manifest)}).items():
            archive.writestr(name, content)
    return load(path)


CONTAINERS = {
    "dicts": lambda codes: [{"code": code} for code in codes],
    "lists": lambda codes: [[code] for code in codes],
    "lists with None": lambda codes: [[code] for code in [*codes, None]],
    "lists with NaN": lambda codes: [[code] for code in [*codes, np.nan]],
    "lists with a fraction": lambda codes: [[code] for code in [*codes, 0.5]],
    "decimals": lambda codes: [[Decimal(code)] for code in codes],
    "nullable pandas": lambda codes: pd.DataFrame({"code": pd.array([*codes, None], "UInt64")}),
    "polars": lambda codes: pl.DataFrame({"code": pl.Series([*codes, None], dtype=pl.UInt64)}),
}


@pytest.mark.parametrize("codes", [CODES, ADJACENT_CODES])
@pytest.mark.parametrize("training", CONTAINERS)
@pytest.mark.parametrize("query", CONTAINERS)
def test_large_integers_match_their_categories(codes, training, query):
    model = fit_model(CONTAINERS[training](codes), categorical=0)
    assert model.predict(CONTAINERS[query](codes))[:3].tolist() == [0, 1, 2]


def test_integers_beyond_64_bits_match_their_categories():
    rows = [[10**40 + offset] for offset in range(3)]
    assert fit_model(rows, categorical=0).predict(rows).tolist() == [0, 1, 2]


def test_integers_that_pandas_rounded_match_their_categories():
    model = fit_model(pd.DataFrame({"code": CODES}), categorical="code")
    assert model.predict(pd.DataFrame({"code": [*CODES, None]}))[:3].tolist() == [0, 1, 2]


def test_integers_match_categories_that_were_fitted_as_floats():
    model = fit_model(np.array(CODES, float)[:, None], categorical=0)
    assert model.predict([[code] for code in CODES]).tolist() == [0, 1, 2]


@pytest.mark.parametrize("first_code", [2**53 + 3, ADJACENT_CODES[0]])
def test_float_matching_several_categories_is_rejected(first_code):
    model = fit_model([[first_code + offset] for offset in range(3)], categorical=0)
    with pytest.raises(ValueError, match=r"'column 1'.*float.*integers or text"):
        model.predict([[float(first_code)]])


def test_unseen_integer_does_not_match_an_adjacent_category():
    model = fit_model([[code] for code in CODES], categorical=0)
    assert model.predict([[CODES[2] + 1]]).tolist() == [1]  # the mean of all rows


def test_twenty_digit_codes_in_a_file_are_labels(tmp_path):
    (tmp_path / "codes.csv").write_text("account,amount\n" + "".join(f"{code},1\n" for code in ADJACENT_CODES))
    assert read_table(tmp_path / "codes.csv")["account"].to_list() == [*map(str, ADJACENT_CODES)]


def test_integers_that_float64_merges_are_categories_by_default():
    X = pd.DataFrame({"account": ADJACENT_CODES * 4})
    assert fit_model(X, [0, 1, 2] * 4).predict(X[:3]).tolist() == [0, 1, 2]


def test_nanosecond_counts_are_inferred_as_numbers():
    nanoseconds = [1_700_000_000 * 10**9 + step * 10**12 for step in range(20)]
    model = fit_model(pd.DataFrame({"timestamp": [*nanoseconds, nanoseconds[0] + 1]}))
    assert model.predict({"timestamp": nanoseconds[7] + 10**9}).tolist() == [7]


BOOLEAN_TABLES = [
    [[False], [True]],
    [[0], [1]],
    np.array([[0.0], [1.0]]),
    pl.DataFrame({"flag": [False, True]}),
    pd.DataFrame({"flag": pd.Categorical([False, True])}),
]


@pytest.mark.parametrize("training", BOOLEAN_TABLES)
@pytest.mark.parametrize("queries", BOOLEAN_TABLES)
def test_booleans_match_their_categories(training, queries):
    assert fit_model(training, categorical=0).predict(queries).tolist() == [0, 1]


@pytest.mark.parametrize("unit", ["D", "s", "ms", "us", "ns"])
def test_duration_cell_is_seconds_in_any_unit(unit):
    model = fit_model(pl.DataFrame({"wait": [timedelta(days=days) for days in range(3)]}))
    assert model.predict([[np.timedelta64(1, "D").astype(f"m8[{unit}]")]]).tolist() == [1]


@pytest.mark.parametrize("unit", ["D", "s", "ms", "us", "ns"])
@pytest.mark.parametrize("kind", ["m8", "M8"])
@pytest.mark.parametrize("estimator", [AutoKNNRegressor(plain=True, k=1), KNeighborsRegressor(1)])
def test_temporal_target_is_seconds_in_any_unit(estimator, kind, unit):
    y = np.array([1, 2], f"{kind}[D]").astype(f"{kind}[{unit}]")
    assert estimator.fit([[0], [1]], y).predict([[0]]).tolist() == [86_400]


@pytest.mark.parametrize("target", [1e200, -1e200])
def test_target_whose_square_overflows_is_rejected(target):
    with pytest.raises(ValueError, match=r"1e\+200.*1e\+150"):
        fit_model([[0], [1], [2]], [0, 1, target])


def test_added_target_whose_square_overflows_is_rejected():
    with pytest.raises(ValueError, match=r"1e\+200.*1e\+150"):
        fit_model([[0], [1], [2]]).partial_fit([[3]], [1e200])


def test_model_with_largest_allowed_target_loads(tmp_path):
    X = np.arange(60.0)[:, None]
    model = AutoKNNRegressor(plain=True).fit(X, [1e150, -1e150] * 30)
    assert reload_model(model, tmp_path / "model").predict(X).tolist() == model.predict(X).tolist()


HOURS = pd.date_range("2024-01-15", periods=24, freq="h", tz="America/New_York")
ZONED_TABLES = {
    "pandas": pd.DataFrame({"timestamp": HOURS}),
    "polars": pl.DataFrame({"timestamp": HOURS.to_pydatetime().tolist()}),
    "objects": [{"timestamp": hour} for hour in HOURS.to_pydatetime()],
    "text": pl.DataFrame({"timestamp": [hour.isoformat() for hour in HOURS]}),
}
NOON = datetime(2024, 1, 15, 12)


@pytest.mark.parametrize("training", ZONED_TABLES)
@pytest.mark.parametrize(
    "query",
    [
        {"timestamp": NOON},
        {"timestamp": "2024-01-15 12:00"},
        {"timestamp": date(2024, 1, 15)},
        {"timestamp": 20240115},
        pd.DataFrame({"timestamp": [NOON]}),
        pl.DataFrame({"timestamp": [NOON]}),
        [["2024-01-15 12:00-05:00"], ["2024-01-15 12:00"]],
    ],
)
def test_zoned_model_rejects_a_naive_time(training, query):
    with pytest.raises(ValueError, match=r"'timestamp'.*no time zone"):
        fit_model(ZONED_TABLES[training]).predict(query)


@pytest.mark.parametrize("training", ZONED_TABLES)
@pytest.mark.parametrize(
    "query",
    [
        {"timestamp": NOON.replace(tzinfo=ZoneInfo("America/New_York"))},
        {"timestamp": "2024-01-15T17:00Z"},
        pd.DataFrame({"timestamp": HOURS[12:13].tz_convert("Asia/Tokyo")}),
        pl.DataFrame({"timestamp": [datetime(2024, 1, 15, 17, tzinfo=UTC)]}),
    ],
)
def test_zoned_model_matches_the_same_instant_in_any_zone(training, query):
    assert fit_model(ZONED_TABLES[training]).predict(query).tolist() == [12]


@pytest.mark.parametrize("query", [{"timestamp": None}, {"timestamp": pd.NaT}, pd.DataFrame({"timestamp": [pd.NaT]})])
def test_zoned_model_accepts_a_missing_time(query):
    assert np.isfinite(fit_model(ZONED_TABLES["pandas"]).predict(query)).all()


@pytest.mark.parametrize("hours", [HOURS.tz_convert("UTC"), [hour.isoformat() for hour in HOURS.tz_convert("UTC")]])
def test_utc_model_reads_a_naive_time_as_utc(hours):
    assert fit_model(pd.DataFrame({"timestamp": hours})).predict({"timestamp": NOON}).tolist() == [7]


def test_training_column_of_naive_and_offset_times_is_rejected():
    with pytest.raises(ValueError, match=r"Row 1.*no time zone"):
        fit_model([["2024-01-15 12:00-05:00"], ["2024-01-15 13:00"]])


def test_saved_zoned_model_rejects_a_naive_time(tmp_path):
    with pytest.raises(ValueError, match="no time zone"):
        reload_model(fit_model(ZONED_TABLES["pandas"]), tmp_path / "model").predict({"timestamp": NOON})


def test_model_file_without_requires_zone_reads_a_naive_time_as_utc(tmp_path):
    model = fit_model(ZONED_TABLES["pandas"])
    model = reload_model(model, tmp_path / "model", lambda manifest: manifest["columns"][0].pop("requires_zone"))
    assert model.predict({"timestamp": NOON}).tolist() == [7]


SALES = [[1.0, 9.0], [9.0, 1.0], [4.0, 5.0]]


@pytest.mark.parametrize("labels", [[2023, 2024], [0, 1], [1, 0], [0, 2], [0.5, 1.5], [*HOURS[:2]]])
@pytest.mark.parametrize(
    "convert", [lambda X: X, lambda X: X.to_dict("records"), lambda X: [row for _, row in X.iterrows()]]
)
def test_non_string_column_labels_are_matched_by_label(labels, convert, tmp_path):
    X = pd.DataFrame(SALES, columns=labels)
    model = reload_model(fit_model(X), tmp_path / "model")
    assert model.predict(convert(X[labels[::-1]])).tolist() == [0, 1, 2]


def test_integer_labels_match_the_same_labels_as_text():
    model = fit_model(pd.DataFrame(SALES, columns=["2023", "2024"]))
    assert model.predict({2024: 9.0, 2023: 1.0}).tolist() == [0]


def test_missing_integer_label_is_rejected():
    with pytest.raises(ValueError, match="lacks the column '2023'"):
        fit_model(pd.DataFrame(SALES, columns=[2023, 2024])).predict(pd.DataFrame(SALES, columns=[2024, 2025]))


@pytest.mark.parametrize(
    ("training", "queries"),
    [
        (SALES, pd.DataFrame(SALES, columns=[1, 0])),
        (pd.DataFrame(SALES, columns=["a", "b"]), pd.DataFrame(SALES, columns=[2, 1])),
        (pd.DataFrame(SALES, columns=[2023, 2024]), pd.DataFrame(SALES)),
        (pd.DataFrame(SALES, columns=[2023, 2024]), SALES),
        (pd.DataFrame(SALES), pd.DataFrame(SALES, columns=[1, 2])),
    ],
)
def test_columns_are_matched_by_position_if_one_side_has_no_names(training, queries):
    assert fit_model(training).predict(queries).tolist() == [0, 1, 2]


def test_model_file_without_has_non_string_labels_matches_by_position(tmp_path):
    model = fit_model(pd.DataFrame(SALES))
    model = reload_model(model, tmp_path / "model", lambda manifest: manifest.pop("has_non_string_labels"))
    assert model.predict(pd.DataFrame(SALES, columns=[1, 0])).tolist() == [0, 1, 2]
