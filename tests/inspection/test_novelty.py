"""The warnings of the Python API: `predict` warns about far queries, and `fit` about target leakage."""

import logging

import numpy as np
import polars as pl
import pytest

from nearkin import AutoKNNClassifier, AutoKNNRegressor
from nearkin.inspection import novelty
from nearkin.preprocessing.dataframes import read_query_dataset


@pytest.fixture(scope="module")
def houses():
    rng = np.random.default_rng(0)
    X = pl.DataFrame({"feet": rng.normal(1500, 200, 200), "age": rng.normal(30, 9, 200)})
    return X, AutoKNNRegressor(plain=True, k=5).fit(X, X["feet"] + 20 * X["age"])


@pytest.mark.parametrize("method", ["predict", "predict_interval"])
def test_predict_warns_about_a_far_query(houses, method, caplog):
    X, model = houses
    getattr(model, method)(X)
    assert not caplog.text
    getattr(model, method)(pl.DataFrame({"feet": [1500, 15_930, 1400], "age": [30, 30, 25]}))
    assert "1 of 3 queries is far" in caplog.text and "row 1" in caplog.text and "range in feet" in caplog.text


def test_predict_skips_the_novelty_search_if_warnings_are_disabled(houses, caplog, monkeypatch):
    monkeypatch.setattr(novelty, "compute_far_mask", None)
    with caplog.at_level(logging.ERROR, "nearkin"):
        assert len(houses[1].predict(houses[0])) == 200


@pytest.mark.parametrize("column_count", [2, 12])
def test_far_mask_with_screening_matches_explain(column_count, monkeypatch):
    monkeypatch.setattr(novelty, "SCREEN_ROWS", 50)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, column_count))
    Q = rng.normal(size=(600, column_count)) * rng.uniform(0.5, 3, (600, 1))
    Q[rng.random(Q.shape) < np.linspace(-1, 0.9, 600)[:, None]] = np.nan
    model = AutoKNNRegressor(plain=True, k=3).fit(X, X.sum(axis=1))
    far = [explanation.far for explanation in model.explain(Q)]
    assert novelty.compute_far_mask(model.model_, read_query_dataset(Q, model.model_.dataset)).tolist() == far
    assert 10 < sum(far) < 300


def test_novelty_check_accepts_any_query_that_the_model_accepts(caplog):
    X = np.random.default_rng(0).normal(size=(50, 2))
    AutoKNNRegressor(plain=True, k=1, scale="none").fit(X * 1e-10, X.sum(axis=1)).predict([[1e149, 0]])
    assert "the answer is a guess" in caplog.text


def test_fit_warns_about_target_leakage(caplog):
    X = np.random.default_rng(0).normal(size=(200, 3))
    AutoKNNClassifier(plain=True, k=3).fit(X, X.sum(axis=1) > 0)
    assert not caplog.text
    AutoKNNClassifier(plain=True, k=3).fit(X, X[:, 1] > 0)
    assert "away: column 2" in caplog.text
