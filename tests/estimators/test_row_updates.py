"""Adding and removing training rows with `partial_fit` and `remove`."""

import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import nearkin
from nearkin import AutoKNNClassifier, AutoKNNRegressor, KNeighborsClassifier, KNeighborsRegressor, load

FIXED_PARAMS = {"plain": True, "k": 4, "metric": "manhattan", "scale": "minmax", "weights": "distance"}


def predict_outputs(model, queries):
    return model.predict_proba(queries) if hasattr(model, "classes_") else model.predict(queries)


@pytest.mark.parametrize(
    "model",
    [
        KNeighborsClassifier(),
        KNeighborsClassifier(weights="distance", class_weight="balanced", ties="first"),
        KNeighborsRegressor(metric="mahalanobis"),
        KNeighborsRegressor(20, weights="linear"),
        KNeighborsRegressor(metric="nan_euclidean"),
        nearkin.RadiusNeighborsClassifier(2.5, outlier_label="most_frequent"),
        AutoKNNClassifier(**FIXED_PARAMS),
        AutoKNNRegressor(**FIXED_PARAMS),
    ],
    ids=str,
)
@pytest.mark.parametrize("level_count", [3, 50])
def test_partial_fit_and_remove_match_refit(model, level_count):
    rng = np.random.default_rng(level_count)
    X, Q = rng.integers(level_count, size=(2, 1200, 3)) * 6 / level_count
    y, weights = rng.integers(3, size=1200) + np.arange(1200) // 400, rng.integers(4, size=1200)
    weights[600::9] = 1
    model, row_count = clone(model).fit(X[:600], y[:600], weights[:600]), 600
    retained_rows = np.flatnonzero(weights[:600])
    for step in range(12):
        if step % 3:
            new_rows = slice(row_count, row_count := row_count + rng.choice([9, 72]))
            model.partial_fit(X[new_rows], y[new_rows], sample_weight=weights[new_rows])
            retained_rows = np.append(retained_rows, new_rows.start + np.flatnonzero(weights[new_rows]))
        else:
            removed_rows = (
                retained_rows[y[retained_rows] == 0] if step == 9 else rng.choice(retained_rows, 20, replace=False)
            )
            model.remove(removed_rows)
            retained_rows = np.setdiff1d(retained_rows, removed_rows)
        refitted, queries = (
            clone(model).fit(X[retained_rows], y[retained_rows], weights[retained_rows]),
            Q[: rng.choice([1, 5, 60])],
        )
        assert_allclose(predict_outputs(model, queries), predict_outputs(refitted, queries), atol=1e-12)
        assert_allclose(model.predict(queries), refitted.predict(queries))
        if hasattr(model, "kneighbors"):
            assert_array_equal(model.kneighbors(queries)[1], retained_rows[refitted.kneighbors(queries)[1]])
    if hasattr(model, "kneighbors_graph"):
        assert_allclose(
            predict_outputs(pickle.loads(pickle.dumps(model)), None), predict_outputs(refitted, None), atol=1e-12
        )
        assert model.kneighbors_graph().shape == (len(retained_rows), row_count)


def test_partial_fit_accepts_fewer_rows_than_k():
    model = KNeighborsClassifier(3).partial_fit([[0], [1]], ["a", "b"], classes=[*"abc"]).partial_fit([[2]], ["b"])
    assert_allclose(model.predict_proba([[0]]), [[1 / 3, 2 / 3, 0]])
    assert model.n_samples_fit_ == 3


def test_rejected_update_leaves_model_unchanged():
    model = KNeighborsClassifier(1).fit([[0], [1]], ["a", "b"])
    for X, y, message in ([[2]], [7], "one type"), ([[np.nan]], ["a"], "NaN"), ([[2, 2]], ["a"], "2 features"):
        with pytest.raises(ValueError, match=message):
            model.partial_fit(X, y)
    for rows, message in ([0, 5], "no row 5"), ([0, 1], "every row"):
        with pytest.raises(ValueError, match=message):
            model.remove(rows)
    assert model.predict([[0], [9]]).tolist() == ["a", "b"]
    assert model.n_samples_fit_ == 2


def test_auto_model_keeps_hyperparameters_through_updates_and_saving(tmp_path):
    rng = np.random.default_rng(0)
    X = pl.DataFrame({"a": rng.normal(size=400), "noise": rng.normal(size=400), "kind": rng.choice([*"xy"], 400)})
    y = np.where((X["a"] > 0) ^ (X["kind"] == "x"), "p", "q")
    model = AutoKNNClassifier(class_weight={"p": 2}).fit(X[:300], y[:300])
    initial_ensemble, expected = model.blend_, model.predict_proba(X)
    assert any(candidate["learned"] != "none" for candidate in initial_ensemble)

    secret = X[300:].with_columns(kind=pl.lit("secret"), a=pl.col("a") * 3)
    model.partial_fit(secret, ["new", "new", "new", "p"] * 25).save(tmp_path / "m")
    assert model.blend_ == initial_ensemble
    assert model.classes_.tolist() == ["new", "p", "q"]
    assert model.explain(secret[:1])[0].rows[0] == 300
    assert model.predict(secret[:1]) == "new"
    assert_array_equal(load(tmp_path / "m").predict_proba(X), model.predict_proba(X))
    assert model.model_.target.sample_weights[-2:].tolist() == [1, 2]

    load(tmp_path / "m").remove(range(300, 400)).save(tmp_path / "m")
    assert b"secret" not in (tmp_path / "m").read_bytes()
    assert_allclose(load(tmp_path / "m").predict_proba(X), expected)
    assert len(model.remove([0, 1]).predict_set(X)) == 400
    assert model.audit()["row"].min() == 2


@pytest.mark.parametrize("model", [KNeighborsClassifier(3), AutoKNNClassifier(**FIXED_PARAMS)], ids=str)
def test_class_weight_persists_while_class_has_no_rows(model):
    X, y = np.random.default_rng(0).random((60, 2)), np.arange(60) // 20
    model = clone(model).set_params(class_weight={0: 1, 1: 1, 2: 9})
    expected = clone(model).fit(X, y).predict_proba(X / 2)
    assert model.partial_fit(X[:40], y[:40], classes=[0, 1, 2]).predict_proba(X).shape == (60, 3)
    assert_allclose(model.partial_fit(X[40:], y[40:]).predict_proba(X / 2), expected)
    assert 2 not in model.remove(range(40, 60)).predict(X)


@pytest.mark.parametrize("model", [KNeighborsClassifier(3), AutoKNNClassifier(**FIXED_PARAMS)], ids=str)
def test_partial_fit_with_undeclared_class_adds_no_rows(model):
    X, y, model = np.random.default_rng(0).random((60, 2)), np.arange(60) // 20, clone(model)
    with pytest.raises(ValueError, match="not among the classes"):
        model.partial_fit(X, y, classes=[0, 1])
    expected = model.partial_fit(X[:40], y[:40]).predict_proba(X)
    assert expected.shape == (60, 2)
    with pytest.raises(ValueError, match="not among the classes"):
        model.partial_fit(X[40:], y[40:], classes=[0, 1])
    assert_array_equal(model.predict_proba(X), expected)


def test_failed_fit_keeps_previous_model():
    model = KNeighborsClassifier(1, class_weight={"b": 2}).fit([[0], [1]], ["a", "b"])
    for X, y in ([[0, 0]], [1, 2]), ([[0, 0], [1, 1]], ["a", "B"]):
        with pytest.raises(ValueError):
            model.fit(X, y)
    assert model.partial_fit([[9]], ["a"], sample_weight=[0]).predict([[9]]) == "b"


def test_pickle_excludes_removed_row_values():
    X = np.random.default_rng(0).normal(size=(100, 3))
    model = AutoKNNRegressor(k=5, weights="uniform").fit(X, X[:, 0] * 2)
    assert model.chosen_["learned"] != "none"
    content = pickle.dumps(model.remove(7))
    assert X[8].tobytes() in content
    assert X[7].tobytes() not in content


def test_regressor_partial_fit_rejects_classes():
    with pytest.raises(ValueError, match="sample_weight="):
        AutoKNNRegressor().partial_fit([[0], [1]], [0, 1], [1, 2])
