"""User-supplied folds: they index the rows given to `fit`, and never split a group."""

import numpy as np
import pytest
from sklearn import model_selection as splitters

from nearkin import AutoKNNClassifier, AutoKNNRegressor

FIXED_PARAMS = {"plain": True, "k": 1, "metric": "euclidean", "scale": "none", "weights": "uniform"}
X = np.arange(30.0)[:, None] ** 2
TRAIN, TEST = np.arange(5, 15), np.arange(15, 20)


class FixedSplitter:
    def split(self, X, y, groups):
        yield TRAIN, TEST


def make_grouped_rows():
    """Return 40 groups of 5 near duplicates, with a random label for each group."""
    rng, groups = np.random.default_rng(0), np.arange(200) // 5
    rows = rng.normal(size=(40, 3))[groups] + rng.normal(size=(200, 3)) * 1e-3
    return rows, rng.integers(2, size=40)[groups], groups


def get_test_rows(model):
    return sorted(model.model_.row_metadata.numbers[model.model_.calibration_set.rows].tolist())


@pytest.mark.parametrize("plain", [True, False])
@pytest.mark.parametrize(
    "cv",
    [
        splitters.KFold(shuffle=True, random_state=0),
        splitters.LeaveOneOut(),
        splitters.ShuffleSplit(random_state=0),
        splitters.PredefinedSplit(np.arange(200) % 2),
        [(range(102), range(102, 200))],
    ],
    ids=lambda cv: type(cv).__name__,
)
def test_fit_rejects_folds_that_split_a_group(cv, plain):
    rows, labels, groups = make_grouped_rows()
    with pytest.raises(ValueError, match=r"same group.*GroupKFold"):
        AutoKNNClassifier(plain=plain, cv=cv).fit(rows, labels, groups=groups)


@pytest.mark.parametrize("plain", [True, False])
@pytest.mark.parametrize("cv", [splitters.KFold(4), splitters.GroupKFold(4)], ids=str)
def test_grouped_folds_score_random_labels_at_chance(cv, plain):
    rows, labels, groups = make_grouped_rows()
    model = AutoKNNClassifier(plain=plain, k=1, cv=cv).fit(rows, labels, groups=groups)
    assert model.expected_error_ > 0.25


@pytest.mark.parametrize("options", [FIXED_PARAMS, {"k": 1}], ids=["plain", "default"])
@pytest.mark.parametrize("cause", ["no target", "zero weight"])
@pytest.mark.parametrize(
    "make_cv",
    [
        lambda: [(range(5, 15), range(15, 20))],
        lambda: iter([(TRAIN, TEST)]),
        lambda: [(np.isin(range(30), TRAIN), np.isin(range(30), TEST))],
        lambda: [(TRAIN, range(5)), (TRAIN, TEST)],
        lambda: splitters.PredefinedSplit(np.where(np.isin(range(30), TEST), 0, -1)),
        FixedSplitter,
    ],
    ids=["list", "iterator", "masks", "emptied fold", "PredefinedSplit", "custom"],
)
def test_fold_indices_refer_to_input_rows(make_cv, cause, options):
    y, keep_mask = np.arange(30.0), np.arange(30) >= 5
    arguments = (np.where(keep_mask, y, np.nan), None) if cause == "no target" else (y, keep_mask * 1.0)
    assert get_test_rows(AutoKNNRegressor(cv=make_cv(), **options).fit(X, *arguments)) == TEST.tolist()


def test_time_series_split_boundaries_ignore_missing_targets():
    y = np.where(np.arange(30) < 6, np.nan, 1.0)
    model = AutoKNNRegressor(cv=splitters.TimeSeriesSplit(2), **FIXED_PARAMS).fit(X, y)
    assert get_test_rows(model) == list(range(10, 30))


@pytest.mark.parametrize("cv", [splitters.StratifiedKFold(3), splitters.StratifiedShuffleSplit(3)], ids=str)
def test_stratified_splitters_accept_a_missing_target(cv):
    model = AutoKNNClassifier(cv=cv, **FIXED_PARAMS).fit(X, [None] + ["a"] * 14 + ["b"] * 15)
    assert len(model.cv_results_[0]["fold_errors"]) == 3


@pytest.mark.parametrize(
    ("cv", "message"),
    [
        ([(range(20), range(20, 31))], "indices below 30"),
        (splitters.PredefinedSplit(np.arange(25) % 2), "25 entries.*30 rows"),
        ([], "no fold"),
    ],
)
def test_fit_rejects_invalid_folds(cv, message):
    with pytest.raises(ValueError, match=message):
        AutoKNNRegressor(cv=cv, **FIXED_PARAMS).fit(X, np.arange(30.0))


def test_dask_estimator_rejects_fixed_folds_on_a_sample():
    da, sharded = pytest.importorskip("dask.array"), pytest.importorskip("nearkin.dask")
    rows, model = da.from_array(X, chunks=10), sharded.AutoKNNRegressor(cv=[(TRAIN, TEST)], **FIXED_PARAMS)
    assert get_test_rows(model.fit(rows, X[:, 0]).sample_model_) == TEST.tolist()
    with pytest.raises(ValueError, match="sample_rows"):
        model.set_params(sample_rows=25).fit(rows, X[:, 0])
