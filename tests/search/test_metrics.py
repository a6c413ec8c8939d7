"""The metric registry, and each metric against SciPy or the oracle, on dense and sparse rows."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from search_oracle import assert_matches_oracle

from nearkin import Index
from nearkin.search.distance import FINISH_MEAN, TERM_ABSOLUTE, DistanceFormula
from nearkin.search.metrics import METRIC_REGISTRY, MetricRecord


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_matches_distance_matrix(result, matrix):
    distances, numbers = result
    np.testing.assert_allclose(distances, np.sort(matrix, axis=1)[:, : numbers.shape[1]], rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(distances, np.take_along_axis(matrix, numbers, axis=1), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("engine", ["auto", "tree", "scan"])
@pytest.mark.parametrize("name", METRIC_REGISTRY)
def test_index_selects_an_engine_from_the_metric_record(rng, name, engine):
    assert Index(rng.random((20, 2)), name, engine=engine).engine in METRIC_REGISTRY[name].engines


def test_new_metric_needs_only_a_record(rng, monkeypatch, tmp_path):
    record = MetricRecord(name="mean_absolute", formula=DistanceFormula(TERM_ABSOLUTE, FINISH_MEAN), engines=("tree",))
    monkeypatch.setitem(METRIC_REGISTRY, record.name, record)
    rows, queries = rng.normal(size=(100, 4)), rng.normal(size=(10, 4))
    Index(rows, record.name).save(tmp_path / "rows.index")
    result = Index.load(tmp_path / "rows.index").query(queries, 5)
    assert_matches_distance_matrix(result, cdist(queries, rows, "cityblock") / 4)


def test_index_rejects_metric_without_an_engine_for_its_rows(monkeypatch):
    record = MetricRecord(name="sparse_only", formula=DistanceFormula(TERM_ABSOLUTE, FINISH_MEAN), engines=("sparse",))
    monkeypatch.setitem(METRIC_REGISTRY, record.name, record)
    with pytest.raises(ValueError, match="None of the engines"):
        Index(np.eye(3), record.name)


@pytest.mark.parametrize("engine", ["tree", "scan"])
@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("sqeuclidean", {}),
        ("cityblock", {}),
        ("chebyshev", {}),
        ("correlation", {}),
        ("minkowski", {"p": 2.7}),
        ("minkowski", {"p": 3, "w": np.arange(10.0)}),
        ("seuclidean", {"V": np.arange(1.0, 11)}),
        ("mahalanobis", {"VI": np.eye(10) + 0.3}),
        ("canberra", {}),
        ("braycurtis", {}),
        (lambda a, b, shift: np.abs(a - b).max() - shift, {"shift": 2}),
    ],
)
def test_query_matches_scipy(rng, engine, metric, options):
    rows, queries = rng.normal(size=(4500 if isinstance(metric, str) else 200, 10)), rng.normal(size=(40, 10))
    result = Index(rows, metric, metric_params=options, engine=engine).query(queries, 7)
    assert_matches_distance_matrix(result, cdist(queries, rows, metric, **options))


@pytest.mark.parametrize("p", [0.3, 1.5, 2.5, 17.25])
def test_minkowski_with_fractional_p_is_accurate_across_float64_range(rng, p):
    differences = 10.0 ** rng.uniform(-min(300 / p, 300), min(300 / p, 149), 500)
    distances = Index(differences[:, None], "minkowski", p=p).query([[0]], len(differences))[0]
    np.testing.assert_allclose(distances[0], np.sort(differences), rtol=1e-12)


def test_mahalanobis_estimates_covariance_from_rows(rng):
    rows = rng.normal(size=(300, 4)) @ rng.normal(size=(4, 4))
    queries, covariance = rows[:20] + 0.1, np.cov(rows.T)
    expected = cdist(queries, rows, "mahalanobis", VI=np.linalg.inv(covariance))
    for params in (None, {"V": covariance}):
        assert_matches_distance_matrix(Index(rows, "mahalanobis", metric_params=params).query(queries, 5), expected)

    def make_singular(data):
        """Rescale the columns of `data`, and append a constant column and a duplicate column."""
        return np.column_stack([data * [1e-9, 1, 1e9, 1], np.full(len(data), 0.1), data[:, 1]])

    assert_matches_distance_matrix(Index(make_singular(rows), "mahalanobis").query(make_singular(queries), 5), expected)


@pytest.mark.parametrize("engine", ["tree", "scan"])
def test_haversine_matches_oracle(rng, engine):
    locations = rng.uniform([-np.pi / 2, -np.pi], [np.pi / 2, np.pi], (2050, 2))
    rows, queries = locations[:2000], locations[2000:]
    assert_matches_oracle(rows, queries, Index(rows, "haversine", engine=engine).query(queries, 5), "haversine")


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
@pytest.mark.parametrize(("row_count", "column_count"), [(1, 1), (701, 5), (702, 64), (703, 130)])
@pytest.mark.parametrize("cardinality", [2, 5])
def test_hamming_and_jaccard_match_oracle(rng, metric, row_count, column_count, cardinality):
    rows, queries = rng.integers(0, cardinality, (row_count, column_count)), rng.integers(0, 3, (30, column_count))
    rows[0] = queries[0] = 0
    index = Index(rows, metric)
    assert_matches_oracle(rows, queries, index.query(queries, min(row_count, 40)), metric)
    if row_count > 1:
        assert_matches_oracle(rows, None, index.query(None, 2), metric)


@pytest.mark.parametrize("column_count", [3, 20])
def test_cosine_distance_of_parallel_rows_is_zero(column_count):
    row = np.resize([1.0, 2, 4], column_count)
    assert Index([2 * row, 3 * row, 0.7 * row], "cosine").query([row], 3)[0].tolist() == [[0, 0, 0]]


@pytest.mark.parametrize(("metric", "zero"), [("cosine", [0, 0, 0]), ("correlation", [0.1, 0.1, 0.1])])
def test_zero_vector_is_at_distance_one_from_every_row(metric, zero):
    distances, numbers = Index([[-1, 0, 1], zero, [1, 0, -1], zero], metric).query([[1, 0, -1], zero], 4)
    np.testing.assert_allclose(distances, [[0, 1, 1, 2], [1, 1, 1, 1]])
    assert numbers.tolist() == [[2, 1, 3, 0], [0, 1, 2, 3]]
    assert Index([zero, zero], metric).query(None, 1)[0].tolist() == [[1], [1]]


@pytest.mark.parametrize(
    "metric",
    ["euclidean", "manhattan", "cosine", "chebyshev", "minkowski", "hamming", "jaccard", "correlation", "canberra"],
)
@pytest.mark.parametrize("offset", [0, 1e9])
def test_sparse_index_matches_dense_index(rng, monkeypatch, metric, offset):
    monkeypatch.setattr("nearkin.search.engines.pairwise.DENSE_BLOCK_VALUES", 10_000)
    data = rng.integers(1, 4, (640, 50)) * (rng.random((640, 50)) < 0.06) * 1.0
    data[1::2, 0] += offset
    data[:600, 7] = 0
    rows, queries, p = data[:600], data[600:], 2.5 if metric == "minkowski" else None
    dense, index = Index(rows, metric, p=p), Index(sparse.coo_matrix(rows), metric, p=p)
    expected = dense.query(queries, 9)
    np.testing.assert_array_equal(index.query(sparse.csc_array(queries), 9), expected)
    np.testing.assert_array_equal(index.query(queries, 9), expected)
    np.testing.assert_array_equal(dense.query(sparse.csr_array(queries), 9), expected)
    np.testing.assert_array_equal(index.query(None, 3), dense.query(None, 3))
    radii = expected[0][:, 4]
    np.testing.assert_array_equal(index.query_radius(queries, radii).rows, dense.query_radius(queries, radii).rows)


def test_sparse_index_does_not_densify_rows(rng):
    coordinates = np.repeat(np.arange(2000), 5), rng.integers(0, 300, 10_000) * 3_000_000
    rows = sparse.csr_array((np.ones(10_000), coordinates), shape=(2000, 10**9))
    Index(rows[:9], "cosine").query(None, 2)
    tracemalloc.start()
    distances = Index(rows, "cosine").query(rows, 2)[0]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1e7
    assert not distances[:, 0].any()
