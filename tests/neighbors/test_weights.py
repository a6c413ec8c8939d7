"""Kernels and local linear fits, compared with their formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from nearkin import KNeighborsClassifier, KNeighborsRegressor
from nearkin.neighbors.weights import WEIGHTINGS

K = 9
RIDGE_PENALTIES = {"linear": 0.03, "damped-linear": 0.3}

# Each takes the distances d, and u = d / bandwidth.
KERNEL_FORMULAS = {
    "inverse-square": lambda d, u: 1 / (u + 0.001) ** 2,
    "triangular": lambda d, u: 1 - u,
    "epanechnikov": lambda d, u: 1 - u**2,
    "gaussian": lambda d, u: np.exp(-4.5 * u**2),
    "exponential": lambda d, u: np.exp(-d),
    "rank": lambda d, u: K + 0.5 - np.arange(1, K + 1),
    "samworth": lambda d, u: 3 / K - 2 * np.diff((np.arange(K + 1) / K) ** 1.5),
}


def generate_data(seed):
    """Return (X, y, sample_weights)."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=(80, 3)) * [1, 2, 3], rng.normal(size=80), rng.random(80) + 0.1


def find_origin_neighbors(X):
    """Return the indices of the K rows of `X` nearest the origin, their distances, and those over the bandwidth."""
    indices = np.argsort(np.linalg.norm(X, axis=1))[:K]
    distances = np.linalg.norm(X[indices], axis=1)
    return indices, distances, distances / (distances[-1] * (1 + 1 / K))


@pytest.mark.parametrize("name", KERNEL_FORMULAS)
def test_kernel_matches_formula(name):
    X, y, sample_weights = generate_data(0)
    prediction = KNeighborsRegressor(K, weights=name).fit(X, y, sample_weights).predict(np.zeros((1, 3)))
    indices, distances, u = find_origin_neighbors(X)
    expected = np.average(y[indices], weights=sample_weights[indices] * KERNEL_FORMULAS[name](distances, u))
    assert_allclose(prediction, [expected])


@pytest.mark.parametrize("name", RIDGE_PENALTIES)
@pytest.mark.parametrize("seed", range(4))
def test_local_linear_fit_matches_weighted_ridge_regression(name, seed):
    X, y, sample_weights = generate_data(seed)
    prediction = KNeighborsRegressor(K, weights=name).fit(X, y, sample_weights).predict(np.zeros((1, 3)))
    indices, _, u = find_origin_neighbors(X)
    Z, y, weights = X[indices] / np.sqrt(X.std(axis=0)), y[indices], sample_weights[indices] * (1 - u)
    weights /= weights.sum()
    centered = Z - weights @ Z
    covariance = centered.T @ (centered * weights[:, None])
    ridge = RIDGE_PENALTIES[name] * np.trace(covariance) / 3 * np.eye(3)
    slopes = np.linalg.solve(covariance + ridge, centered.T @ (weights * y))
    assert_allclose(prediction, [weights @ y - weights @ Z @ slopes], rtol=1e-7)


@pytest.mark.parametrize("name", WEIGHTINGS)
def test_probabilities_are_valid_and_independent_of_row_order(name):
    rng = np.random.default_rng(0)
    X, y, queries = rng.integers(3, size=(60, 3)) * 1.0, rng.integers(3, size=60), rng.integers(-3, 9, (40, 3)) / 2
    probabilities, reversed_probabilities = (
        KNeighborsClassifier(7, weights=name).fit(X[order], y[order]).predict_proba(queries)
        for order in (slice(None), slice(None, None, -1))
    )
    assert probabilities.min() >= 0
    assert_allclose(probabilities.sum(axis=1), 1)
    assert_allclose(probabilities, reversed_probabilities, atol=1e-9)
