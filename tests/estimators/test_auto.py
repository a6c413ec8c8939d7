import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from nearkin import AutoKNNClassifier, AutoKNNRegressor, read_table
from nearkin.cli.options import EXAMPLE
from nearkin.model import ensemble


@pytest.fixture(scope="module")
def penguins():
    frame = read_table(EXAMPLE)
    return frame.drop("species"), frame["species"]


def test_classifier_is_accurate_on_raw_columns(penguins):
    X, y = penguins
    model = AutoKNNClassifier().fit(X[::2], y[::2])
    assert model.score(X[1::2], y[1::2]) > 0.96
    assert list(model.classes_) == ["Adelie", "Chinstrap", "Gentoo"]
    assert list(model.feature_names_in_) == X.columns
    assert_allclose(model.predict_proba(X).sum(axis=1), 1)
    assert_array_equal(model.classes_[model.predict_proba(X).argmax(axis=1)], model.predict(X))


def test_regressor_is_accurate_on_raw_columns():
    frame = read_table(EXAMPLE).drop_nulls("body_mass_g").sample(fraction=1, shuffle=True, seed=0)
    X, y = frame.drop("body_mass_g"), frame["body_mass_g"]
    assert AutoKNNRegressor().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.7


def test_pandas_and_polars_give_same_cv_results(penguins):
    X, y = penguins
    frame = pd.read_csv(EXAMPLE)
    assert (
        AutoKNNClassifier().fit(frame[X.columns], frame["species"]).cv_results_
        == AutoKNNClassifier().fit(X, y).cv_results_
    )


def test_fit_keeps_fixed_hyperparameters(penguins):
    model = AutoKNNClassifier(k=7, metric="cosine", weights=["uniform", "distance"]).fit(*penguins)
    assert {(result["k"], result["metric"]) for result in model.cv_results_} == {(7, "cosine")}
    assert {candidate["weights"] for candidate in model.blend_} <= {"uniform", "distance"}


def test_predict_proba_is_unchanged_by_clone_pickle_and_batch_size(penguins, monkeypatch):
    X, y = penguins
    model = AutoKNNClassifier(k=[3, 4]).fit(X, y)
    expected = model.predict_proba(X)
    assert_array_equal(clone(model).fit(X, y).predict_proba(X), expected)
    monkeypatch.setattr(ensemble, "MAX_BATCH_VALUES", 500)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X), expected)


def test_predict_proba_accepts_empty_input(penguins):
    X, y = penguins
    assert AutoKNNClassifier(k=3).fit(X, y).predict_proba(X[:0]).shape == (0, 3)


def test_unfitted_estimator_and_invalid_targets_raise():
    with pytest.raises(NotFittedError):
        AutoKNNRegressor().predict([[1]])
    with pytest.raises(ValueError, match="NaN"):
        AutoKNNRegressor().fit([[1], [2]], [np.nan, np.nan])
    with pytest.raises(ValueError, match="2 rows but y has 3"):
        AutoKNNRegressor().fit([[1], [2]], [1, 2, 3])
    with pytest.raises(ValueError, match="continuous"):
        AutoKNNClassifier().fit([[1], [2]], [0.5, 0.7])
