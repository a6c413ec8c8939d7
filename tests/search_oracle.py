"""A naive reference implementation of nearest-neighbor search. It imports nothing from the package."""

import numpy as np

# For these metrics, the oracle performs the operations that define the distance, so results must be bit-identical.
BIT_EXACT_METRICS = {"euclidean", "sqeuclidean", "manhattan", "chebyshev", "hamming", "jaccard"}


def compute_distances(rows, query, metric="euclidean", p=None):
    """Return the distance from `query` to each of `rows`, accumulated in float64 in column order."""
    rows, query = np.asarray(rows), np.asarray(query, np.float64)
    if metric in ("cosine", "correlation"):
        return _compute_cosine_distances(rows.astype(np.float64), query, centered=metric == "correlation")
    if metric == "haversine":
        terms = np.sin((rows.astype(np.float64) - query) / 2) ** 2
        haversines = terms[:, 0] + np.cos(rows[:, 0].astype(np.float64)) * np.cos(query[0]) * terms[:, 1]
        return 2 * np.arcsin(np.sqrt(np.minimum(haversines, 1)))
    if metric == "jaccard":
        union_sizes = ((rows != 0) | (query != 0)).sum(axis=1)
        return ((rows != 0) != (query != 0)).sum(axis=1) / np.maximum(union_sizes, 1)
    total = np.zeros(len(rows))
    for column, value in zip(rows.T, query, strict=True):
        difference = np.abs(column.astype(np.float64) - value)
        if metric == "chebyshev":
            total = np.maximum(total, difference)
        elif metric == "minkowski":
            total += difference**p
        elif metric == "hamming":
            total += difference != 0
        else:
            total += difference if metric == "manhattan" else difference * difference
    if metric == "minkowski":
        return total ** (1 / p)
    return np.sqrt(total) if metric == "euclidean" else total / len(query) if metric == "hamming" else total


def _compute_cosine_distances(rows, query, centered):
    vectors = np.vstack([rows, query])
    if centered:
        vectors = vectors - vectors[:, :1]
        vectors = vectors - vectors.mean(axis=1, keepdims=True)
    max_magnitudes = np.abs(vectors).max(axis=1, keepdims=True)
    vectors = vectors / np.where(max_magnitudes > 0, max_magnitudes, 1)
    norms = np.sqrt((vectors**2).sum(axis=1))
    norm_products = norms[:-1] * norms[-1]
    return 1 - vectors[:-1] @ vectors[-1] / np.where(norm_products > 0, norm_products, 1)


def find_nearest(rows, queries, k, metric="euclidean", p=None):
    """Return distances and row numbers in (distance, row) order. If `queries` is None, each row excludes itself."""
    distances, numbers = [], []
    for i, query in enumerate(rows if queries is None else queries):
        all_distances = compute_distances(rows, query, metric, p)
        order = np.argsort(all_distances, kind="stable")
        order = (order[order != i] if queries is None else order)[:k]
        distances.append(all_distances[order])
        numbers.append(order)
    return np.array(distances), np.array(numbers)


def assert_matches_oracle(rows, queries, result, metric="euclidean", p=None):
    """Assert that `result` contains the nearest `rows` of each of `queries`."""
    distances, numbers = result
    expected_distances, expected_numbers = find_nearest(rows, queries, numbers.shape[1], metric, p)
    if metric in BIT_EXACT_METRICS:
        np.testing.assert_array_equal(numbers, expected_numbers)
        np.testing.assert_array_equal(distances, expected_distances)
        return
    tolerances = {"rtol": 1e-9, "atol": 1e-300 if metric == "minkowski" else 1e-9}
    np.testing.assert_allclose(distances, expected_distances, **tolerances)
    for i, query in enumerate(rows if queries is None else queries):
        np.testing.assert_allclose(distances[i], compute_distances(rows[numbers[i]], query, metric, p), **tolerances)
        pairs = list(zip(distances[i], numbers[i], strict=True))
        assert pairs == sorted(set(pairs))
        assert queries is not None or i not in numbers[i]
