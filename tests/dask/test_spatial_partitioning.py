import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from search_oracle import assert_matches_oracle

import nearkin
from nearkin.dask import Index

UNEVEN_CHUNKS = (3, 0, 400, 1, 96, 100)
RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=(600, 3))
DISTRIBUTIONS = {
    "normal": NORMAL.astype(np.float32),
    "ties": RNG.integers(4, size=(600, 3)),
    "duplicates": NORMAL * (RNG.random((600, 1)) < 0.1),
    "constant": np.ones((600, 3), bool),
    "sorted": np.sort(NORMAL, axis=0),
    "skewed": np.exp(20 * NORMAL),
}


@pytest.fixture(autouse=True)
def route_every_batch(monkeypatch):
    monkeypatch.setattr("nearkin.dask.index.MIN_ROUTED_QUERIES", 1)
    with dask.config.set(scheduler="synchronous"):
        yield


def make_queries(X):
    return np.concatenate([X[::20], NORMAL[:30], NORMAL[:10] * 1e9, np.zeros((1, 3))])


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_routed_query_matches_local_index_for_each_distribution(distribution):
    X, Q = DISTRIBUTIONS[distribution], make_queries(DISTRIBUTIONS[distribution])
    local, index = nearkin.Index(X), Index(da.from_array(X, (UNEVEN_CHUNKS, 2)))
    for queries, k in (Q, 1), (Q, 200), (Q[:1], 600), (None, 4), (Q[:0], 2), (csr_array(Q), 3):
        assert_array_equal(index.query(queries, k), local.query(queries, k))
    assert_array_equal(dask.compute(*index.query(da.from_array(Q, 40), 3)), local.query(Q, 3))
    assert_matches_oracle(X, Q[:5], index.query(Q[:5], 7), "euclidean", None)


@pytest.mark.parametrize(
    ("metric", "p"),
    [(name, None) for name in ("sqeuclidean", "manhattan", "chebyshev", "cosine", "correlation", "hamming", "jaccard")]
    + [("minkowski", 0.5), ("minkowski", 3), ("haversine", None)],
)
def test_routed_query_matches_local_index_for_each_metric(metric, p):
    for X in DISTRIBUTIONS["ties"] / 2 - 0.5, np.tanh(DISTRIBUTIONS["duplicates"]):
        Q = np.concatenate([X[::20], np.tanh(NORMAL[:30])])
        X, Q = (X[:, :2] * [1, 3], Q[:, :2] * [1, 3]) if metric == "haversine" else (X, Q)
        local, index = nearkin.Index(X, metric, p=p), Index(da.from_array(X, (UNEVEN_CHUNKS, -1)), metric, p=p)
        for k in 5, 150:
            assert_array_equal(index.query(Q, k), local.query(Q, k))


@pytest.mark.parametrize("metric", ["mahalanobis", "seuclidean"])
def test_regions_use_coordinates_of_fitted_metric(metric):
    X = NORMAL.cumsum(axis=1) * [1e-3, 1, 1e3]
    actual, local = (
        Index(da.from_array(X, (UNEVEN_CHUNKS, -1)), metric).query(None, 5),
        nearkin.Index(X, metric).query(None, 5),
    )
    assert_array_equal(actual[1], local[1])
    assert_allclose(actual[0], local[0], rtol=1e-10)


@pytest.mark.parametrize("distribution", ["normal", "sorted", "constant"])
def test_multistage_shuffle_bounds_block_sizes(monkeypatch, distribution):
    sizes, concatenate = [], nearkin.dask.spatial_partitioning._concatenate_rows
    monkeypatch.setattr("nearkin.dask.spatial_partitioning.LEVELS_PER_STAGE", 2)
    monkeypatch.setattr("nearkin.dask.spatial_partitioning.SAMPLE_ROWS_PER_REGION", 16)
    monkeypatch.setattr(
        "nearkin.dask.spatial_partitioning._concatenate_rows",
        lambda *args: sizes.append(len(concatenate(*args).rows)) or concatenate(*args),
    )
    X, Q = DISTRIBUTIONS[distribution], make_queries(DISTRIBUTIONS[distribution])
    assert_array_equal(Index(da.from_array(X, (32, -1))).query(Q, 5), nearkin.Index(X).query(Q, 5))
    sample_size, *block_sizes = sizes
    assert sample_size < len(X)
    assert sum(block_sizes) > 2 * len(X)
    assert max(block_sizes) <= 3 * 32


def test_few_queries_search_secondary_region(monkeypatch):
    query_counts, search = [], nearkin.Index.search
    monkeypatch.setattr(nearkin.Index, "search", lambda *args: query_counts.append(len(args[1])) or search(*args))
    Index(da.random.default_rng(0).random((80_000, 2), chunks=(10_000, 2))).query(RNG.random((1000, 2)), 3)
    assert 1000 < sum(query_counts) < 1100


def test_nan_euclidean_query_matches_local_index():
    X = np.where(RNG.random(NORMAL.shape) < 0.4, np.nan, NORMAL)
    local, index = nearkin.Index(X, "nan_euclidean"), Index(da.from_array(X, (UNEVEN_CHUNKS, -1)), "nan_euclidean")
    for queries, k in (X[:50], 400), (None, 4):
        assert_array_equal(index.query(queries, k), local.query(queries, k))
