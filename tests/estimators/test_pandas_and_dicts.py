import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from nearkin import AutoKNNClassifier, AutoKNNRegressor, load

FIXED_PARAMS = {"plain": True, "k": 3, "metric": "euclidean", "scale": "standard", "weights": "distance"}
ROW_INDICES = np.arange(40)
X = pd.DataFrame(
    {
        "size": np.where(ROW_INDICES == 1, np.nan, ROW_INDICES * 1.5),
        "count": pd.array([None if n == 2 else n % 7 for n in ROW_INDICES], "Int64"),
        "color": [None if n == 3 else ("red", "blue", "green")[n % 3] for n in ROW_INDICES],
        "grade": pd.Categorical(ROW_INDICES % 4),
        "ripe": pd.array([None if n == 4 else n % 2 == 0 for n in ROW_INDICES], "boolean"),
        "day": pd.to_datetime([None if n == 5 else f"2024-01-{n % 28 + 1:02}" for n in ROW_INDICES]),
    }
).set_axis(ROW_INDICES[::-1] + 100)
Y = np.array(["a", "b"])[ROW_INDICES % 5 // 3]
QUERIES = X.assign(size=X["size"] + 0.4)[:7]


@pytest.fixture(scope="module")
def classifier():
    return AutoKNNClassifier(**FIXED_PARAMS).fit(X, Y)


def test_predict_proba_treats_dict_and_series_as_one_row(classifier):
    expected, records = classifier.predict_proba(QUERIES), QUERIES.to_dict("records")
    assert_array_equal(classifier.predict_proba(records), expected)
    for index, record in enumerate(records):
        shuffled = {"extra": [1], **{name.upper(): value for name, value in reversed(record.items())}}
        for row in record, shuffled, QUERIES.iloc[index], [QUERIES.iloc[index][::-1]]:
            assert_array_equal(classifier.predict_proba(row), expected[[index]])


def test_all_methods_accept_one_row(classifier):
    row, frame, regressor = QUERIES.iloc[0], QUERIES[:1], AutoKNNRegressor(**FIXED_PARAMS).fit(X, ROW_INDICES)
    assert classifier.predict_set(row) == classifier.predict_set(frame)
    assert classifier.explain(dict(row))[0].rows.tolist() == classifier.explain(frame)[0].rows.tolist()
    assert classifier.score(row, classifier.predict(row)[0]) == 1
    assert_array_equal(regressor.predict_interval(dict(row)), regressor.predict_interval(frame))
    assert regressor.partial_fit(dict(row), 77).predict(row).tolist() == [77]


def test_float_series_matches_integer_categories():
    numbers = pd.DataFrame({"size": ROW_INDICES * 1.5, "grade": ROW_INDICES % 4})
    model = AutoKNNRegressor(**FIXED_PARAMS, categorical="grade").fit(numbers, ROW_INDICES)
    assert model.predict(numbers.iloc[6]).tolist() == [6]


def test_fit_accepts_list_of_dicts_with_embeddings():
    rows = [{"size": n % 9, "meaning": [n, n % 3, 1.0]} for n in range(40)]
    assert AutoKNNRegressor(**FIXED_PARAMS).fit(rows, ROW_INDICES).predict(rows[6]).round(2).tolist() == [6]


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        (X.iloc[0].drop("color"), "lacks the column 'color'"),
        ([dict(X.iloc[0]), dict(X.iloc[0].rename({"color": "colour"}))], "Row 1 of X lacks the column 'color'"),
        (X.to_dict("list"), "a dict is one row"),
        (X["size"], "a Series is one row"),
        (pd.concat([X.iloc[0], X.iloc[1]]), "a label twice"),
        ({}, "0 features"),
    ],
)
def test_predict_rejects_invalid_row(classifier, queries, message):
    with pytest.raises(ValueError, match=message):
        classifier.predict(queries)


def test_output_frames_match_input_library(classifier, tmp_path):
    classifier.save(tmp_path / "m")
    loaded, polars_queries = load(tmp_path / "m"), pl.from_pandas(QUERIES.astype({"grade": int}))
    for model, default_type in (classifier, pd.DataFrame), (loaded, pl.DataFrame):
        inputs = QUERIES, QUERIES.iloc[0], polars_queries, dict(QUERIES.iloc[0])
        frame_types = [type(model.explain(queries)[0].frame()) for queries in inputs]
        assert frame_types == [pd.DataFrame, pd.DataFrame, pl.DataFrame, default_type]
        assert type(model.audit()) is default_type
        assert type(model.predict(QUERIES)) is type(model.predict_proba(QUERIES)) is np.ndarray


def test_pandas_output_preserves_input_values(classifier):
    result = classifier.audit().sort_values("row")
    for name in "size", "count", "color", "ripe", "day":
        assert result[name].dropna().tolist() == X[name].dropna().tolist()
        assert result[name].isna().tolist() == X[name].isna().tolist()
    assert result["conflicts_with"].dtype == "Int64"
    assert result["ripe"].dtype == "boolean"
    assert isinstance(classifier.explain(QUERIES)[0].frame()["like"][0], list)


def test_partial_fit_keeps_row_id():
    row, with_ids = QUERIES.iloc[0], X.assign(id=[f"c{n}" for n in ROW_INDICES])
    by_index = AutoKNNRegressor(**FIXED_PARAMS).fit(X, ROW_INDICES).partial_fit(row.rename(7), 1)
    by_column = AutoKNNRegressor(**FIXED_PARAMS).fit(with_ids, ROW_INDICES).partial_fit({"id": "new", **row}, 1)
    assert [model.explain(row)[0].ids[0] for model in (by_index, by_column)] == [7, "new"]
