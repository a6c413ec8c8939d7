"""Training the default model, an ensemble of learned metrics."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold, TimeSeriesSplit

from nearkin import AutoKNNClassifier, AutoKNNRegressor, load
from nearkin.metric_learning import nca
from nearkin.model_selection.split import CrossValidationConfig
from nearkin.preprocessing.target import build_numeric_target


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compute_test_rmse(model, X, y):
    return np.sqrt(np.mean((model.fit(X[:600], y[:600]).predict(X[600:]) - y[600:]) ** 2))


def test_metric_learning_ignores_irrelevant_columns(rng):
    X = rng.normal(size=(1000, 20))
    y = np.sin(2 * X[:, 0]) + (X[:, 1] > 0.5)
    assert compute_test_rmse(AutoKNNRegressor(), X, y) < 0.3 * compute_test_rmse(AutoKNNRegressor(plain=True), X, y)


def test_predictions_do_not_depend_on_n_jobs_or_saving(rng, tmp_path):
    X = rng.normal(size=(300, 6))
    y, weights = (X[:, 0] + X[:, 1] > 0) + 1 * (X[:, 2] > 1), rng.random(300)
    model = AutoKNNClassifier(n_jobs=3).fit(X, y, weights)
    assert model.chosen_["learned"] != "none"
    expected = model.predict_proba(X + 0.1)
    assert_allclose(expected.sum(axis=1), 1)
    assert expected.min() > 0
    model.save(tmp_path / "m")
    assert_array_equal(load(tmp_path / "m").predict_proba(X + 0.1), expected)
    assert_array_equal(AutoKNNClassifier(n_jobs=1).fit(X, y, weights).predict_proba(X + 0.1), expected)


@pytest.mark.parametrize("cv", [GroupKFold(3), TimeSeriesSplit(3)])
def test_metric_learning_respects_cv_splits(rng, monkeypatch, cv):
    X, groups, calls = rng.normal(size=(120, 3)), np.arange(120) // 4, []
    original = nca.compute_gradient
    monkeypatch.setattr(nca, "compute_gradient", lambda *arguments: calls.append(arguments) or original(*arguments))
    AutoKNNRegressor(cv=cv).fit(X, groups + 0.5, groups=groups if isinstance(cv, GroupKFold) else None)
    assert calls
    for examples, references, queries, *_ in calls:
        references, queries = examples.targets[references], examples.targets[queries]
        assert (
            references.max() <= queries.min() if isinstance(cv, TimeSeriesSplit) else not set(references) & set(queries)
        )


def test_temporal_split_trains_on_earlier_times_only(rng):
    times = rng.integers(30, size=200)
    for cv in 4, 0.2:
        folds = CrossValidationConfig(cv, groups=times, is_temporal=True).split(build_numeric_target(times))
        assert all(times[fold.train].max() < times[fold.test].min() for fold in folds)
        assert times[folds[-1].test].max() == times.max()


def test_time_limit_stops_tuning_early(rng):
    X, y = rng.normal(size=(300, 4)), rng.normal(size=300)
    for plain in False, True:
        time_limited = AutoKNNRegressor(plain=plain, time_limit=1e-9).fit(X, y)
        assert 0 < len(time_limited.cv_results_) < len(AutoKNNRegressor(plain=plain).fit(X, y).cv_results_)
        assert np.isfinite(time_limited.predict(X)).all()


def test_balanced_scoring_and_class_weight_raise_minority_recall(rng):
    y = (rng.random(3000) < 0.04).astype(int)
    X = rng.normal(size=(3000, 2)) + y[:, None]

    def compute_recall(**options):
        return AutoKNNClassifier(**options).fit(X[:1500], y[:1500]).predict(X[1500:])[y[1500:] == 1].mean()

    assert (
        min(compute_recall(scoring="balanced_accuracy"), compute_recall(class_weight="balanced"))
        > 0.45
        > 0.15
        > compute_recall()
    )


@pytest.mark.parametrize("scoring", ["f1", "roc_auc", "log-loss"])
def test_fit_supports_other_scorers(rng, scoring):
    X = rng.normal(size=(200, 2))
    assert AutoKNNClassifier(scoring=scoring).fit(X, X[:, 0] > 0).score(X + 0.01, X[:, 0] > 0) > 0.95


@pytest.mark.parametrize("row_count", [2, 3, 5, 9, 12])
def test_fit_handles_tiny_datasets_constant_targets_and_singleton_classes(rng, row_count):
    X = rng.normal(size=(row_count, 2))
    assert_allclose(AutoKNNRegressor(scoring="mae").fit(X, np.full(row_count, 7.0)).predict(X), 7)
    assert set(AutoKNNClassifier().fit(X, np.arange(row_count)).predict(X)) <= set(range(row_count))
    assert_allclose(AutoKNNClassifier().fit(0 * X, ["a"] * row_count).predict_proba(X), 1)


def test_sample_weight_scales_votes_and_zero_excludes_row():
    fixed_params = {"plain": True, "k": 3, "weights": "uniform", "metric": "euclidean", "scale": "none"}
    X, y = [[0], [1], [2], [0.5]], list("abbb")
    assert_allclose(AutoKNNClassifier(**fixed_params).fit(X, y, [5, 1, 1, 0]).predict_proba([[0]]), [[5 / 7, 2 / 7]])
    assert_allclose(
        AutoKNNClassifier(class_weight={"a": 5}, **fixed_params).fit(X[:3], y[:3]).predict_proba([[0]]),
        [[5 / 7, 2 / 7]],
    )
