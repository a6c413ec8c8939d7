import numpy as np
import pytest
import vote_oracle
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MinMaxScaler

from nearkin import AutoKNNClassifier, AutoKNNRegressor
from nearkin.neighbors.source import NeighborSource

FIXED_PARAMS = {"plain": True, "metric": "euclidean", "scale": "minmax", "weights": "uniform"}


def make_blobs(row_count=150):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=row_count)
    return (rng.normal(size=(row_count, 3)) + y[:, None]) * [1, 10, 100], y


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize(
    ("estimator_class", "sklearn_class", "cv", "scoring", "offset"),
    [
        (AutoKNNClassifier, KNeighborsClassifier, StratifiedKFold(4), "accuracy", 1),
        (
            AutoKNNRegressor,
            KNeighborsRegressor,
            KFold(4, shuffle=True, random_state=1),
            "neg_root_mean_squared_error",
            0,
        ),
    ],
)
def test_fold_errors_match_sklearn_grid_search(weights, estimator_class, sklearn_class, cv, scoring, offset):
    X, y = make_blobs()
    pipeline = Pipeline([("scale", MinMaxScaler()), ("knn", sklearn_class(weights=weights))])
    grid = GridSearchCV(pipeline, {"knn__n_neighbors": range(1, 9)}, cv=cv, scoring=scoring).fit(X, y)
    model = estimator_class(k=range(1, 9), cv=cv, ties="first", **FIXED_PARAMS | {"weights": weights}).fit(X, y)
    expected = offset - np.column_stack([grid.cv_results_[f"split{fold}_test_score"] for fold in range(4)])
    assert_allclose([result["fold_errors"] for result in model.cv_results_], expected, atol=1e-12)


@pytest.mark.parametrize("ties", ["fair", "first"])
def test_leave_one_out_errors_match_oracle(ties):
    rng = np.random.default_rng(1)
    X, y = rng.integers(3, size=(60, 3)), rng.integers(3, size=60)
    model = AutoKNNClassifier(k=range(1, 10), cv="loo", ties=ties, **FIXED_PARAMS | {"scale": "none"}).fit(X, y)
    expected = {k: np.mean(vote_oracle.classify(X, y, None, k, ties=ties)[0] != y) for k in range(1, 10)}
    assert model.by_k_ == pytest.approx(expected)
    assert model.chosen_["k"] == min(expected, key=expected.get)


def test_unshuffled_holdout_is_first_rows_and_excluded_from_scaling():
    X, y = make_blobs(50)
    X[0, 0] = 1e6  # Fitted on all rows, the scaler would collapse this column.
    scaled = MinMaxScaler().fit(X[10:]).transform(X)
    model = AutoKNNRegressor(k=[1, 4], cv=0.2, shuffle=False, **FIXED_PARAMS).fit(X, y)
    for k, error in model.by_k_.items():
        y_pred = vote_oracle.regress(scaled[10:], y[10:], scaled[:10], k)
        assert error == pytest.approx(np.sqrt(np.mean((y_pred - y[:10]) ** 2)))


def test_one_search_per_fold_scores_all_candidates(monkeypatch):
    searched_k, original = [], NeighborSource.find_neighborhoods
    monkeypatch.setattr(
        NeighborSource, "find_neighborhoods", lambda self, Q, k: searched_k.append(k) or original(self, Q, k)
    )
    AutoKNNClassifier(k=range(1, 31), cv=5, **FIXED_PARAMS | {"weights": None}).fit(*make_blobs())
    assert searched_k[:5] == [30] * 5
    assert len(searched_k) == 10  # Calibration adds one search per fold.


def test_k_above_fold_size_is_dropped_or_rejected():
    X, y = np.arange(6.0)[:, None], [0, 1] * 3
    with pytest.raises(ValueError, match="k = 4 is above the 3 rows"):
        AutoKNNClassifier(k=[4, 5], cv=2).fit(X, y)
    assert list(AutoKNNClassifier(k=[2, 3, 4, 5], cv=2).fit(X, y).by_k_) == [2, 3]


def test_random_state_determines_folds():
    errors = [AutoKNNRegressor(random_state=seed, **FIXED_PARAMS).fit(*make_blobs()).by_k_ for seed in (0, 0, 1)]
    assert errors[0] == errors[1] != errors[2]


def test_fit_handles_tiny_dataset_with_singleton_class():
    assert AutoKNNClassifier().fit([[0], [1], [9]], ["a", "a", "b"]).predict([[0.5]]) == ["a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be a whole number"),
        ({"k": 2.5}, "k must be a whole number"),
        ({"k": []}, "no values"),
        ({"k": 500, **FIXED_PARAMS}, "only 150 training rows"),
        ({"metric": "taxi"}, "euclidean, manhattan, cosine"),
        ({"scale": "log"}, "scale must be one of"),
        ({"ties": "last"}, "ties must be one of"),
        ({"cv": 1}, "2 or more"),
        ({"cv": 151}, "cannot make 151 folds"),
        ({"cv": 1.5}, "between 0 and 1"),
        ({"cv": 0.001}, "takes 0 of the 150"),
        ({"scoring": "rmse"}, "scoring for classification must be one of"),
        ({"class_weight": {"x": 2}}, "not a class"),
        ({"time_limit": 0}, "above 0"),
        ({"cv": "all"}, "cv must be"),
    ],
)
def test_fit_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        AutoKNNClassifier(**options).fit(*make_blobs())
