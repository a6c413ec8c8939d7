"""`remove` selects the intended rows, and leaves nothing that depends on them."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.model_selection import TimeSeriesSplit

import nearkin
from nearkin import AutoKNNClassifier, AutoKNNRegressor, load
from nearkin.estimators import _auto_base as auto_base
from nearkin.metric_learning import LearningSettings
from nearkin.model.member import EnsembleMember

FIXED_PARAMS = {"plain": True, "k": 1, "metric": "euclidean", "scale": "standard", "weights": "uniform"}
SALARY = 987654.0


def fit_with_ids(ids, y=None):
    frame = pd.DataFrame({"x": np.arange(30.0)}, index=pd.Index(ids, name="customer"))
    return AutoKNNRegressor(**FIXED_PARAMS).fit(frame, np.arange(30.0) if y is None else y)


def get_removed_numbers(model):
    return np.setdiff1d(range(30), model.model_.row_metadata.numbers).tolist()


@pytest.mark.parametrize("ids", [range(1, 31), [str(n) for n in range(1, 31)], [f"{n:03}" for n in range(1, 31)]])
@pytest.mark.parametrize("numbers", [5, [5], [0, 5], [30]], ids=str)
def test_remove_rejects_numbers_that_match_ids_of_other_rows(ids, numbers):
    model = fit_with_ids(ids)
    with pytest.raises(ValueError, match=r"remove\(rows=.*remove\(ids="):
        model.remove(numbers)
    assert get_removed_numbers(model) == []


def test_remove_rejects_id_of_excluded_row():
    with pytest.raises(ValueError, match="rows="):
        fit_with_ids(range(1, 31), np.where(np.arange(30) == 4, np.nan, 1.0)).remove([5])


@pytest.mark.parametrize(("keyword", "expected"), [("rows", [5]), ("ids", [4])])
def test_remove_keyword_selects_numbers_or_ids(keyword, expected):
    assert get_removed_numbers(fit_with_ids(range(1, 31)).remove(**{keyword: [5]})) == expected


@pytest.mark.parametrize("ids", [range(30), range(100, 130), [f"C{n}" for n in range(30)]])
def test_remove_accepts_unambiguous_numbers(ids):
    assert get_removed_numbers(fit_with_ids(ids).remove([5])) == [5]


def make_table(row_count=240):
    rng = np.random.default_rng(0)
    salary, age = rng.normal(50_000, 9_000, row_count).round(), rng.uniform(20, 60, row_count)
    y = (salary > 50_000) * (age > 40) * 3 + salary / 20_000 + rng.normal(size=row_count) * 0.2
    return pl.DataFrame({"salary": salary, "age": age}), y


def read_entries(model, path):
    model.save(path)
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_remove_refits_spline_knots(tmp_path):
    X, y = make_table()
    X[7, "salary"] = SALARY
    description = json.loads(read_entries(AutoKNNRegressor().fit(X, y).remove(7), tmp_path / "m")["model.json"])
    members = [member for member in description["members"] if member["embedding"]]
    assert members
    for member in members:
        scaler, knots = member["encoding"]["scaled"], member["embedding"].get("columns", member["embedding"])
        last_knot = knots["places"][knots["starts"][1] - 1] * scaler["spread"][0] + scaler["center"][0]
        assert last_knot == pytest.approx(np.delete(X["salary"].to_numpy(), 7).max())


def make_mixed_table():
    X, y = make_table()
    rng, words = np.random.default_rng(1), np.array(["poor", "fair", "good", "great"])
    ratings = words[np.digitize(y, np.quantile(y, [0.25, 0.5, 0.75]))]
    return X.with_columns(
        review=pl.Series([f"{rating} service at desk {n}" for n, rating in enumerate(ratings)]),
        **{f"code{n}": "shop " + pl.Series(rng.integers(60, size=len(y))).cast(pl.String) for n in range(3)},
    ), y


@pytest.mark.parametrize(
    ("estimator", "fit_options"),
    [
        (AutoKNNRegressor(k=3, weights="uniform", text="review"), {}),
        (AutoKNNRegressor(k=3, weights="uniform", scale="quantile", ignore="review"), {"groups": np.arange(240) // 4}),
        (AutoKNNRegressor(text="review", **FIXED_PARAMS | {"k": [1, 2], "scale": "minmax"}), {}),
        (AutoKNNClassifier(k=3, weights="uniform", class_weight="balanced", ignore="review"), {}),
    ],
    ids=["text", "groups", "plain", "balanced"],
)
def test_saved_file_does_not_depend_on_removed_row(estimator, fit_options, tmp_path):
    """Two tables differ only in row 7. Given the same tuned settings, their files are equal once it is removed."""
    models = []
    for salary, label, target in (SALARY, "aaa", 8.0), (41_234.0, "zzz", -1.0):
        X, y = make_mixed_table()
        X[7, "salary"], X[7, "review"], X[7, "code0"], y[7] = salary, f"{label} great desk 8", label, target
        y = np.digitize(y, [0, 3, 7.9]) if isinstance(estimator, AutoKNNClassifier) else y
        models.append(clone(estimator).fit(X, y, **fit_options))
    first, second = (model.model_ for model in models)
    members = [
        EnsembleMember(
            dataset=second.dataset, target=second.target, space=member.space, ensemble_weights=member.ensemble_weights
        )
        for member in first.members
    ]
    settings = LearningSettings(may_rescale=True, splits=[], seed=0, deadline=np.inf, iteration_fraction=0.1)
    members = [member.learn_embedding(settings, np.arange(240)) for member in members]
    models[1].model_ = second.replace_members(members)
    entries = [read_entries(model.remove(7), tmp_path / "m") for model in models]
    assert json.loads(entries[0]["model.json"]) == json.loads(entries[1]["model.json"])
    assert entries[0] == entries[1]


@pytest.mark.parametrize("options", [{}, FIXED_PARAMS | {"cv": 5, "scale": "minmax"}], ids=["default", "plain"])
def test_pickle_excludes_values_derived_from_removed_row(options):
    X, y = make_table()
    X[7, "salary"], y[7] = SALARY, 12.3456789
    model = AutoKNNRegressor(**options).fit(X, y)
    fitted_model = model.model_
    members = [
        *fitted_model.members,
        *(member for fold in fitted_model.calibration_set.fold_models for member in fold.members),
    ]
    derived = [
        SALARY,
        y[7],
        fitted_model.calibration_set.error.value,
        fitted_model.calibration_set.error.baseline,
        *fitted_model.errors_by_k.values(),
    ]
    derived += [member.encoder.encodings[0].scaler.scale[0] for member in fitted_model.members]
    derived += [member.embedding.knots.locations.max() for member in members if hasattr(member.embedding, "knots")]
    content = pickle.dumps(model.remove(7))
    # NumPy's floats are pickled little-endian, and Python's big-endian.
    assert [value for value in derived for order in "<>" if np.array(value, f"{order}f8").tobytes() in content] == []


def test_drop_in_pickle_excludes_removed_class_and_weight():
    X, y = np.random.default_rng(0).random((30, 2)), np.array(["a", "b"] * 14 + ["a", "secret"], object)
    model = nearkin.KNeighborsClassifier().fit(X, y, np.append(np.ones(29), SALARY))
    content = pickle.dumps(model.remove(29))
    assert [value for value in (b"secret", np.float64(SALARY).tobytes(), X[29].tobytes()) if value in content] == []


@pytest.mark.parametrize("convert", [np.asarray, csr_array])
def test_precomputed_pickle_excludes_distances_to_removed_row(convert):
    X = np.random.default_rng(0).random((30, 2))
    distances = cdist(X, X)
    model = nearkin.KNeighborsRegressor(metric="precomputed").fit(convert(distances), X[:, 0]).remove(7)
    expected, content = model.predict(None), pickle.dumps(model)
    assert distances[3, 7].tobytes() not in content
    assert_array_equal(pickle.loads(content).predict(None), expected)


def test_remove_defers_learning_and_predict_defers_validation(monkeypatch):
    (X, y), calls = make_table(), []
    model = AutoKNNRegressor().fit(X, y)
    for name in "relearn_distances", "revalidate_model":
        step = getattr(auto_base, name)
        monkeypatch.setattr(auto_base, name, lambda model, step=step: calls.append(step.__name__) or step(model))
    model.remove(1).remove(2)
    assert calls == []
    assert model.score(X, y) > 0.9
    assert calls == ["relearn_distances"]
    model.predict_interval(X)
    model.partial_fit(X[:1], y[:1]).remove(240).predict_interval(X)
    assert calls == ["relearn_distances", "revalidate_model"]


def test_predict_interval_does_not_depend_on_when_refit_runs(tmp_path):
    X, y = make_table()
    eager, deferred = (AutoKNNRegressor().fit(X[:220], y[:220]) for _ in range(2))
    eager.remove(1).save(tmp_path / "m")
    eager = load(tmp_path / "m").remove(2)
    eager.predict_interval(X)
    intervals = [model.partial_fit(X[220:], y[220:]).predict_interval(X) for model in (eager, deferred.remove([1, 2]))]
    assert_array_equal(*intervals)


@pytest.mark.parametrize("plain", [True, False])
def test_revalidation_of_loaded_model_keeps_groups_together(plain, tmp_path):
    rng, groups = np.random.default_rng(0), np.arange(200) // 5
    X, y = (
        rng.normal(size=(40, 3))[groups] + rng.normal(size=(200, 3)) / 1000,
        rng.integers(2, size=40)[groups],
    )
    AutoKNNClassifier(plain=plain, k=[1, 3]).fit(X, y, groups=groups).save(tmp_path / "m")
    assert load(tmp_path / "m").remove(0).expected_error_ > 0.25


@pytest.mark.parametrize("options", [{"time": 0}, {"cv": TimeSeriesSplit(3)}], ids=["time", "TimeSeriesSplit"])
def test_revalidation_keeps_temporal_folds(options):
    times = np.arange(120.0)
    model = AutoKNNRegressor(**FIXED_PARAMS | options).fit(times[:, None], times)
    expected = model.expected_error_
    assert model.remove(0).expected_error_ == pytest.approx(expected)


@pytest.mark.parametrize("scoring", [None, "auc", "f1"])
@pytest.mark.parametrize("retained_rows", [[0], [0, 1], [0, 2, 4], [1, 3, 5, 7, 9, 11, 13, 15, 17]], ids=len)
def test_remove_nearly_all_rows_keeps_model_usable(retained_rows, scoring, tmp_path):
    X = make_table(40)[0]
    model = AutoKNNClassifier(k=1, scoring=scoring).fit(X, np.arange(40) % 2)
    model.remove(np.setdiff1d(range(40), retained_rows)).save(tmp_path / "m")
    assert_array_equal(load(tmp_path / "m").predict_proba(X), model.predict_proba(X))


def test_revalidation_without_tuning_record_uses_shuffled_folds(caplog, tmp_path):
    model = load(Path(__file__).parents[1] / "model/saved/format-1/blend-of-amounts-from-a-file.nearkin")
    expected = model.expected_error_
    model.remove(rows=model.model_.row_metadata.numbers[:1]).save(tmp_path / "m")
    assert "shuffled folds" in caplog.text
    assert load(tmp_path / "m").expected_error_ == pytest.approx(expected, rel=0.3)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_plain_model_with_text_and_categories_matches_refit_after_updates(metric):
    X, y = make_mixed_table()
    X = X.with_columns(code0=pl.col("code0") + pl.col("code1").str.tail(1))
    estimator = AutoKNNRegressor(
        text="review", categorical="code0", **FIXED_PARAMS | {"k": 5, "weights": "distance", "metric": metric}
    )
    model = clone(estimator).fit(X[:120], y[:120]).partial_fit(X[120:200], y[120:200])
    assert_allclose(model.predict(X[200:]), clone(estimator).fit(X[:200], y[:200]).predict(X[200:]), rtol=1e-12)
    expected = clone(estimator).fit(X[9:200], y[9:200]).predict(X[200:])
    assert_allclose(model.remove(range(9)).predict(X[200:]), expected, rtol=1e-12)
