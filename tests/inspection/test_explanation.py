import datetime as dt

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from vote_oracle import compute_row_weights, iter_query_distances

from nearkin import AutoKNNClassifier, AutoKNNRegressor, load
from nearkin.preprocessing.column_types import NumberColumn


def make_mixed_table(row_count, seed):
    rng = np.random.default_rng(seed)
    a, b, category = (
        rng.normal(size=row_count).round(1),
        rng.integers(4, size=row_count),
        rng.choice([*"xyz"], row_count),
    )
    y = 3 * a + b * (category == "x") + rng.normal(size=row_count)
    return pl.DataFrame({"a": np.where(rng.random(row_count) < 0.1, np.nan, a), "b": b, "kind": category}), y


@pytest.mark.parametrize("options", [{}, {"weights": "linear", "k": 20}, {"plain": True}, {"ties": "first"}])
@pytest.mark.parametrize("weighted", [False, True])
def test_explain_weights_reproduce_the_prediction(options, weighted, tmp_path):
    (X, y), (Q, _) = make_mixed_table(300, 0), make_mixed_table(40, 1)
    Q = Q.with_columns(pl.col("kind").replace("z", "new"))
    weights = np.random.default_rng(0).integers(4, size=len(y)) if weighted else None
    AutoKNNRegressor(**options).fit(X, y, weights).save(tmp_path / "m")
    model = load(tmp_path / "m")
    assert_allclose(
        [explanation.weights @ y[explanation.rows] for explanation in model.explain(Q)], model.predict(Q), atol=1e-12
    )

    labels = np.digitize(y, [-3, 0, 3, 7])
    model = AutoKNNClassifier(**options).fit(X, labels, weights)
    for explanation, probabilities, label in zip(
        model.explain(Q), model.predict_proba(Q), model.predict(Q), strict=True
    ):
        assert_allclose(np.bincount(labels[explanation.rows], explanation.weights, 5), probabilities, atol=1e-12)
        assert explanation.prediction == label and len(set(explanation.rows)) == len(explanation.rows) < len(y)
        assert_array_equal(explanation.targets, labels[explanation.rows])


@pytest.mark.parametrize("ties", ["fair", "first"])
@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_explain_rows_and_weights_match_the_oracle(ties, weights):
    X, Q = np.random.default_rng(0).integers(4, size=(2, 40, 2))
    model = AutoKNNRegressor(plain=True, k=5, metric="manhattan", scale="none", weights=weights, ties=ties)
    for explanation, distances in zip(
        model.fit(X, np.arange(40)).explain(Q), iter_query_distances(X, Q, "manhattan"), strict=True
    ):
        expected = {row: float(weight) for row, weight in compute_row_weights(distances, 5, weights, ties).items()}
        assert dict(zip(explanation.rows, explanation.weights, strict=True)) == pytest.approx(expected)
        assert (np.diff(explanation.weights) <= 0).all()


def test_frame_returns_original_values_and_row_numbers():
    dates = [dt.date(2024, 1, 1 + n) for n in range(6)]
    X = pl.DataFrame({"day": dates, "n": [1, 2, None, 4, 5, 60], "ok": [True, False] * 3, "row": [*"aabbcc"]})
    model = AutoKNNRegressor(plain=True, k=2, metric="manhattan", scale="minmax", weights="distance", use="row")
    explanation = model.fit(X, [np.nan, 1, 2, 3, 4, 5]).explain(X[3].with_columns(row=pl.lit("a")))[0]
    first_row = explanation.frame().row(0, named=True)
    assert (first_row["row"], first_row["day"], first_row["n"], first_row["ok"], first_row["row (column)"]) == (
        1,
        dates[1],
        2,
        False,
        "a",
    )
    assert "day" in first_row["unlike"] and {"ok", "row"} <= set(first_row["like"])
    assert "row 1" in str(explanation) and "*2024-01-02" in str(explanation)


def test_far_is_true_where_the_learned_distance_is_constant():
    (X, y), (Q, _) = make_mixed_table(500, 0), make_mixed_table(200, 1)
    model = AutoKNNRegressor().fit(X, y)
    assert np.mean([explanation.far for explanation in model.explain(Q)]) < 0.03
    assert all(
        explanation.far and explanation.outside == ["a"] for explanation in model.explain(Q.with_columns(a=40.0))
    )


def test_far_is_true_in_an_empty_region_inside_the_training_range():
    angles = np.linspace(0, 6.28, 200)
    model = AutoKNNClassifier().fit(np.column_stack([np.cos(angles), np.sin(angles)]), angles > 3)
    assert [(explanation.far, explanation.outside) for explanation in model.explain([[0, 0], [0, 1]])] == [
        (True, []),
        (False, []),
    ]


def test_far_is_true_for_unseen_categories_and_missing_values():
    X = np.random.default_rng(0).choice([*"abc"], (300, 6))
    explanations = AutoKNNClassifier().fit(X, X[:, 0] == X[:, 1]).explain([["new"] * 6, [None] * 6, [*"abcabz"]])
    assert [explanation.far for explanation in explanations] == [True, True, False]


def test_far_is_false_for_missing_values_that_training_rows_share():
    X = np.random.default_rng(0).choice([*"abc"], (300, 6)).astype(object)
    X[:30, 1:] = None
    assert not AutoKNNClassifier().fit(X, X[:, 0] == "a").explain([["a", *[None] * 5]])[0].far


def test_repr_decodes_only_the_displayed_columns(monkeypatch):
    X, decoded_names, decode = np.random.default_rng(0).normal(size=(30, 100)), [], NumberColumn.decode_values
    model = AutoKNNRegressor(plain=True, k=3, metric="euclidean", scale="none", weights="uniform").fit(X, X[:, 0])
    monkeypatch.setattr(
        NumberColumn, "decode_values", lambda self, *values: decoded_names.append(self.name) or decode(self, *values)
    )
    assert "88 more are not shown" in repr(model.explain(X[:1])[0])
    assert len(decoded_names) == 12
