"""The public interface of `Index`: known results, radius queries, and input validation."""

import pickle

import numpy as np
import pytest
from search_oracle import compute_distances

from nearkin import Index

parametrize_engine = pytest.mark.parametrize("engine", ["tree", "scan"])


@parametrize_engine
@pytest.mark.parametrize("column_count", [1, 16, 128])
def test_query_keeps_precision_under_large_offset(engine, column_count):
    rows = np.zeros((4, column_count))
    rows[:, 0] = 1.7e9 + np.array([0, 1, 2, 10])
    distances, numbers = Index(rows, engine=engine).query(rows[2:3], 4)
    assert (distances.tolist(), numbers.tolist()) == ([[0, 1, 2, 8]], [[2, 1, 0, 3]])


@parametrize_engine
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "correlation", "mahalanobis", "seuclidean"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_query_returns_exactly_zero_for_indexed_row(engine, metric, dtype):
    rows = np.random.default_rng(0).normal(100, 1, (200, 37)).astype(dtype)
    distances, numbers = Index(rows, metric, engine=engine).query(rows[5:50], 1)
    assert not distances.any()
    assert numbers[:, 0].tolist() == list(range(5, 50))


@parametrize_engine
def test_query_with_none_excludes_each_row_from_its_neighbors(engine):
    assert Index([[0], [0], [5]], engine=engine).query(None, 1)[1].tolist() == [[1], [0], [0]]


@parametrize_engine
@pytest.mark.parametrize(
    ("metric", "p"),
    [("euclidean", None), ("manhattan", None), ("chebyshev", None), ("minkowski", 3), ("hamming", None)],
)
def test_query_radius_includes_boundary_and_excludes_farther_rows(engine, metric, p):
    rng = np.random.default_rng(1)
    rows, queries = rng.integers(0, 4, (1500, 6)), rng.integers(0, 4, (200, 6))
    index = Index(rows, metric, p=p, engine=engine)
    all_distances, all_numbers = index.query(queries, len(rows))
    radii = all_distances[np.arange(200), rng.choice([0, 5, 60, 1499], 200)]
    radii[::9] = np.nextafter(radii[::9], 0)
    starts, distances, numbers = index.query_radius(queries, radii)
    is_within = all_distances <= radii[:, None]
    assert np.diff(starts).tolist() == is_within.sum(axis=1).tolist()
    np.testing.assert_array_equal((distances, numbers), (all_distances[is_within], all_numbers[is_within]))


@parametrize_engine
@pytest.mark.parametrize(("metric", "radius"), [("euclidean", 2.5), ("cosine", 0.2), ("cosine", 1), ("l1", np.inf)])
def test_query_radius_with_none_matches_oracle(engine, metric, radius):
    rows = np.random.default_rng(2).normal(size=(300, 8))
    rows[[3, 200]] = 0
    starts, _, numbers = Index(rows, metric, engine=engine).query_radius(None, radius)
    for i, row in enumerate(rows):
        expected = np.flatnonzero(compute_distances(rows, row, metric.replace("l1", "manhattan")) <= radius)
        assert set(numbers[starts[i] : starts[i + 1]]) == set(expected) - {i}


@parametrize_engine
def test_query_and_query_radius_accept_zero_queries(engine):
    index = Index(np.eye(3), engine=engine)
    assert index.query(np.empty((0, 3)), 2)[1].shape == (0, 2)
    assert index.query_radius(np.empty((0, 3)), 1).starts.tolist() == [0]


@parametrize_engine
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "jaccard", "canberra"])
def test_index_copies_its_input_and_is_picklable(engine, metric):
    rows = np.random.default_rng(3).integers(0, 3, (100, 9)).astype(float)
    queries, index = rows[:5].copy(), Index(rows, metric, engine=engine)
    expected = Index(rows.copy(), metric).query(queries, 4)
    rows[:] = 0
    np.testing.assert_array_equal(index.query(queries, 4), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(index)).query(queries, 4), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Index(np.eye(3)).query(np.eye(3), 4), "k=4 is above the number of rows, 3"),
        (lambda: Index(np.eye(3)).query(None, 3), "other rows, 2"),
        (lambda: Index(np.eye(3)).query(np.eye(3), 0), "at least 1"),
        (lambda: Index(np.eye(3)).query(np.eye(3), 1.5), "must be an integer"),
        (lambda: Index([[0, 1], [2, np.nan]]), "NaN at row 1, column 1"),
        (lambda: Index(np.eye(2)).query([[0, -np.inf]], 1), "queries contain infinity at row 0, column 1"),
        (lambda: Index([[1e200]]), "scale them"),
        (lambda: Index(np.eye(3)).query(np.eye(2), 1), "2 columns, but the rows have 3"),
        (lambda: Index([1, 2, 3]), "two dimensions"),
        (lambda: Index([[1, 2], [3]]), "equal length"),
        (lambda: Index([["a"]]), "table of numbers"),
        (lambda: Index([[1j]]), "complex"),
        (lambda: Index(np.empty((0, 2))), "1 to"),
        (lambda: Index(np.eye(2), "nearest"), "Unknown metric"),
        (lambda: Index(np.eye(2), "minkowski", p=0), "p above 0"),
        (lambda: Index(np.eye(2), p=3), "p=3 requires metric='minkowski'"),
        (lambda: Index(np.eye(2), metric_params={"V": 1}), "no parameter 'V'"),
        (lambda: Index(np.eye(2), engine="ball"), "engine must be"),
        (lambda: Index(np.eye(2), n_jobs=0), "n_jobs"),
        (lambda: Index(np.eye(2)).query_radius(np.eye(2), -1), "radius"),
        (lambda: Index(np.eye(2)).query_radius(np.eye(2), [1, 2, 3]), "each of the 2 queries"),
        (lambda: Index([[48.9, 2.4]], "haversine"), "radians"),
        (lambda: Index([[0], [1e9]], "minkowski", p=99).query([[0]], 2), "overflow"),
        (lambda: Index(np.eye(2), lambda a, b: np.nan).query(np.eye(2), 1), "undefined"),
    ],
)
def test_index_rejects_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_index_rejects_internal_engine_name():
    with pytest.raises(ValueError, match="engine must be one of"):
        Index([[0.0]], engine="deferred")
