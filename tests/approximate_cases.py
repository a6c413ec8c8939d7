"""A dataset with just enough rows and columns for an approximate search, and an assertion on its results."""

from functools import cache

import numpy as np
from numpy.testing import assert_allclose
from sklearn.neighbors import NearestNeighbors

K, RECALL, CHECKED_QUERY_COUNT = 5, 0.9, 1500


@cache
def make_rows_and_queries():
    rng = np.random.default_rng(0)
    scales = 1 / np.sqrt(np.arange(1, 41))
    points = rng.normal(size=(34_000, 40)) * scales @ np.linalg.qr(rng.normal(size=(40, 40)))[0]
    return np.split(points.astype(np.float32), [32_000])


@cache
def find_true_neighbors(is_self_query):
    rows, queries = make_rows_and_queries()
    oracle = NearestNeighbors(algorithm="brute").fit(rows)
    return oracle.kneighbors((rows if is_self_query else queries)[:CHECKED_QUERY_COUNT], K + is_self_query)[1][
        :, int(is_self_query) :
    ]


def assert_approximate(distances, indices, is_self_query=False):
    """Assert that `indices` meet RECALL without being exact, and that `distances` are correct. Return the recall."""
    rows, queries = make_rows_and_queries()
    indices, queries = (
        indices[:CHECKED_QUERY_COUNT],
        (rows if is_self_query else queries)[:CHECKED_QUERY_COUNT].astype(np.float64),
    )
    recall = (indices[:, :, None] == find_true_neighbors(is_self_query)[:, None]).any(axis=1).mean()
    assert RECALL - 0.005 <= recall < 0.99
    assert_allclose(
        distances[:CHECKED_QUERY_COUNT], np.linalg.norm(rows[indices] - queries[:, None], axis=2), rtol=1e-6
    )
    return recall
