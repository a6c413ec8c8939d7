"""The audit of a table with no target: outliers, anomalous cells and duplicates."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import random_array

from nearkin import AutoKNNRegressor, AutoNeighbors


def make_people(row_count=600):
    rng = np.random.default_rng(0)
    height, sex = rng.normal(170, 10, row_count), rng.choice(["f", "m"], row_count)
    return pd.DataFrame(
        {
            "height": height.round(1),
            "span": (height + rng.normal(0, 1.5, row_count)).round(1),
            "income": rng.lognormal(10, 1, row_count).round(),
            "sex": sex,
            "title": np.where(sex == "f", "Ms", "Mr"),
            "savings": rng.uniform(0, 9000, row_count).round(2),
        }
    )


def find_outlier_cells(frame):
    result = AutoNeighbors().fit(frame).audit()
    return dict(result[result["outlier"]][["row", "odd_cells"]].itertuples(index=False))


def test_audit_finds_nothing_in_clean_long_tailed_table():
    result = AutoNeighbors().fit(make_people()).audit()
    assert not result["outlier"].any()
    assert result[["copy_of", "near_duplicate_of", "odd_cells"]].isna().all(axis=None)
    assert result["remoteness"].is_monotonic_decreasing
    assert result["remoteness"].median() == pytest.approx(1, abs=0.01)


def test_audit_reports_each_anomalous_cell_despite_extreme_value():
    frame = make_people()
    frame.loc[3, "height"], frame.loc[4, "savings"] = 17.2, 1e120
    frame.loc[5, ["height", "span"]] = 155, 186
    frame.loc[6, ["sex", "title"]] = "f", "Mr"
    result = find_outlier_cells(frame)
    assert result.keys() == {3, 4, 5, 6}
    assert not any(";" in text for text in result.values())
    assert result[4].startswith("savings = 1e+120")
    assert result[5].startswith(("height = 155", "span = 186"))
    assert result[6] in ("sex = f (similar rows: m)", "title = Mr (similar rows: Ms)")
    low, high = map(float, result[3].removeprefix("height = 17.2 (similar rows: ").strip(")").split(" to "))
    assert {low, high} <= {*frame["height"]}
    assert low - 3 < make_people()["height"][3] < high + 3
    assert high - low < 20


@pytest.mark.parametrize("fraction", [0.002, 0.03, 0.3])
def test_rare_categories_and_missing_values_are_not_outliers(fraction):
    frame, rng = make_people(2000)[["height", "span"]], np.random.default_rng(1)
    frame["town"] = np.where(
        rng.random(2000) < fraction, rng.integers(40, size=2000).astype(str).astype(object) + "a", "Ely"
    )
    frame["owner"] = (rng.random(2000) < fraction).astype(int)
    frame.loc[rng.random(2000) < fraction, "span"] = np.nan
    frame.loc[7, ["height", "span"]] = 150, 190
    result = find_outlier_cells(frame)
    assert next(iter(result)) == 7
    assert len(result) <= 6


def test_outlier_scores_are_independent_of_batching_and_pickling():
    frame = make_people()
    model, queries = AutoNeighbors().fit(frame[:500]), frame[500:].reset_index(drop=True)
    queries.loc[0, "span"], queries.loc[1, "span"], queries.loc[2, "title"] = 17, np.nan, "Dr"
    scores = model.outlier_scores(queries)
    assert scores.argmax() == 0
    assert np.median(scores) == pytest.approx(1, abs=0.15)
    single_scores = [
        pickle.loads(pickle.dumps(model)).outlier_scores(queries[index : index + 1])[0] for index in range(4)
    ]
    assert_allclose(single_scores, scores[:4])
    result = model.audit(queries)
    assert result["outlier"].sum() == 1
    assert result["odd_cells"][0].startswith("span = 17 ")


def test_outlier_scores_are_invariant_to_units_and_duplicates():
    frame = make_people()
    scores = AutoNeighbors().fit(frame).outlier_scores()
    assert_allclose(AutoNeighbors().fit(frame.assign(height=frame["height"] / 100)).outlier_scores(), scores)
    frame.loc[0, "height"] = 17
    assert {0, 600, 601} <= find_outlier_cells(pd.concat([frame, *[frame[:1]] * 2], ignore_index=True)).keys()


def test_audit_links_copies_and_typos_to_earlier_row():
    frame = make_people()
    duplicates = frame.loc[[10, 11, 12, 13]].reset_index(drop=True)
    duplicates.loc[1, "income"] *= 10
    duplicates.loc[2, "savings"] = np.nan
    duplicates.loc[3, ["height", "savings"]] += 0.01
    result = AutoNeighbors().fit(pl.DataFrame(pd.concat([frame, duplicates]).to_dict("list"))).audit().sort("row")
    assert result.drop_nulls("copy_of")["row", "copy_of"].rows() == [(600, 10)]
    assert result.drop_nulls("near_duplicate_of")["row", "near_duplicate_of"].rows() == [
        (601, 11),
        (602, 12),
        (603, 13),
    ]
    assert result["differs_in"][602] == f"savings = missing (there: {frame['savings'][12]})"


def test_repeated_measurements_are_not_near_duplicates():
    rng, frame = np.random.default_rng(0), make_people(200).assign(a=np.arange(200) ** 2, b=np.arange(200) ** 0.5)
    visits = pd.concat([frame.assign(day=day, pulse=rng.normal(70, 9, 200)) for day in (28, 56)])
    assert AutoNeighbors().fit(visits).audit()["near_duplicate_of"].notna().sum() < 10


def test_model_audit_reports_same_anomalous_cells_as_table_audit():
    frame = make_people()
    frame.loc[3, "height"] = 17.2
    result = AutoKNNRegressor(k=5, plain=True).fit(frame, np.arange(600.0) % 7).audit().dropna(subset="odd_cells")
    assert dict(zip(result["row"], result["odd_cells"], strict=True)) == find_outlier_cells(frame) != {}


@pytest.mark.parametrize(
    "X",
    [
        [[1.0]],
        [[1, "a"]] * 30,
        [[1, "a"], [2, "b"]],
        [[1, None], [None, "b"], [3, None], [None, None], [5, "b"]],
        [[1e150, -1e150], [-1e150, 1e-300], [0, 0], [1, 2e-300], [2, 3e-300]],
        np.random.default_rng(0).normal(size=(12, 600)),
        random_array((40, 30), density=0.2, rng=0, format="csr"),
        pl.DataFrame(
            {
                "day": pl.date_range(pl.date(2020, 1, 1), pl.date(2020, 3, 1), eager=True),
                "v": [[1.0, 2.0]] * 60 + [[5.0, 0.0]],
            }
        ),
    ],
    ids=lambda X: str(np.shape(X)),
)
def test_outlier_scores_are_finite_for_degenerate_tables(X):
    model = AutoNeighbors().fit(X)
    assert np.isfinite([model.outlier_scores(), model.outlier_scores(X)]).all()
    assert len(model.audit()) == len(model.audit(X)) == np.shape(X)[0]


def test_audit_matches_misspelled_text_and_accepts_unseen_words():
    rng, frame = np.random.default_rng(0), make_people(200)[["sex", "height"]]
    frame["name"] = [" ".join("".join(word) for word in rng.choice([*"abdeiklmnoprstu"], (2, 8))) for _ in range(200)]
    frame.loc[200], frame.loc[201] = ("m", 180, "Jonathan Whitaker"), ("m", 180, "Jonathon Whitaker")
    model = AutoNeighbors(text="name").fit(frame)
    result = model.audit().dropna(subset="near_duplicate_of")
    assert result[["row", "near_duplicate_of"]].to_numpy().tolist() == [[201, 200]]
    result = model.audit(pd.DataFrame({"sex": "m", "height": [170, 1700], "name": ["Zoë Quijx", "Wyn Fox"]}))
    assert result[["row", "outlier"]].to_numpy().tolist() == [[1, True], [0, False]]
    assert result["odd_cells"][0].startswith("height = 1700")
    assert ";" not in result["odd_cells"][0]


def test_audit_uses_dropped_name_column_for_duplicates():
    rng = np.random.default_rng(0)
    names = ["".join(rng.choice([*"abcdeiklmnoprstu"], 12)).title() for _ in range(200)]
    X = pl.DataFrame({"name": [*names, names[7], names[9][:-1]], "age": [*range(20, 70)] * 4 + [27, 29]})
    model = AutoNeighbors().fit(X)
    result = model.audit()
    assert "name" in model.left_out_
    assert result.columns[-2:] == ["name", "age"]
    assert result.drop_nulls("copy_of")["row", "copy_of"].rows() == [(200, 7)]
    assert result.drop_nulls("near_duplicate_of")["row", "near_duplicate_of"].rows() == [(201, 9)]


def test_consecutive_months_of_smooth_series_are_not_near_duplicates():
    rng, row_count = np.random.default_rng(0), 600
    X = pd.DataFrame({"month": pd.date_range("1970", periods=row_count, freq="MS")})
    X = X.assign(people=np.arange(row_count) * 200 + 200_000, spent=rng.gamma(4, 5, row_count).cumsum().round(1))
    X = X.assign(rate=rng.normal(8, 2, row_count).round(1), idle=rng.normal(8000, 2000, row_count).round())
    X.loc[301, ["rate", "idle"]] = X.loc[300, ["rate", "idle"]]
    assert AutoNeighbors().fit(X).audit().near_duplicate_of.isna().all()
