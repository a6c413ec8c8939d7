"""`KDTree` and `BallTree` against brute force, and against scikit-learn's."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn import neighbors as sklearn_neighbors
from sklearn.metrics import DistanceMetric

from nearkin import BallTree, KDTree, NearestNeighbors

rng = np.random.default_rng(0)
X, Q = rng.random((300, 2)), rng.random((24, 2))
parametrize_tree_class = pytest.mark.parametrize("tree_class", [KDTree, BallTree])

METRIC_PARAMS = {"seuclidean": {"V": np.array([1.0, 4.0])}, "mahalanobis": {"V": np.array([[2.0, 1.0], [1.0, 3.0]])}}
METRIC_PARAMS |= {"pyfunc": {"func": lambda a, b: np.abs(a - b).sum()}, "p": {"p": 3}}
METRICS = [(name, METRIC_PARAMS.get(name, {})) for name in BallTree.valid_metrics]
METRICS += [("minkowski", {"p": 1}), ("minkowski", {"p": 3, "w": np.array([1.0, 2.0])})]
METRICS += [(DistanceMetric.get_metric(name, **METRIC_PARAMS.get(name, {})), {}) for name in ("haversine", "p", "l1")]


@pytest.mark.parametrize(("metric", "options"), METRICS)
def test_queries_match_brute_force_for_every_metric(metric, options):
    rows, queries = X, Q
    if metric in ("hamming", "jaccard", "dice", "rogerstanimoto", "russellrao", "sokalmichener", "sokalsneath"):
        rows, queries = np.split(np.random.default_rng(1).integers(3, size=(200, 12)).astype(float), [180])
    pairwise_distances = DistanceMetric.get_metric(metric, **options).pairwise(queries, rows)
    tree = BallTree(rows, metric=metric, **options)
    distances, indices = tree.query(queries, 4)
    assert_allclose(distances, np.sort(pairwise_distances)[:, :4], atol=1e-12)
    assert_allclose(np.take_along_axis(pairwise_distances, indices, 1), distances, atol=1e-12)

    radii = np.sort(pairwise_distances)[np.arange(len(queries)), np.arange(len(queries)) * 6] + 1e-9
    is_within = pairwise_distances <= radii[:, None]
    assert_array_equal(tree.query_radius(queries, radii, count_only=True), is_within.sum(axis=1))
    indices, distances = tree.query_radius(queries, radii, return_distance=True, sort_results=True)
    for query in range(len(queries)):
        assert_array_equal(np.sort(indices[query]), np.flatnonzero(is_within[query]))
        assert_allclose(distances[query], np.sort(pairwise_distances[query, is_within[query]]), atol=1e-12)


@parametrize_tree_class
@pytest.mark.parametrize("metric", ["minkowski", "l1", DistanceMetric.get_metric("chebyshev")])
def test_queries_do_not_build_fallback_tree(tree_class, metric):
    tree = tree_class(X, metric=metric)
    tree.query(Q), tree.query_radius(Q, 0.1), tree.query_radius(Q, 0.1, count_only=True), tree.data
    assert "_fallback" not in vars(tree)


@parametrize_tree_class
@pytest.mark.parametrize("radius", [0.1, [0.1], 0, -1e-15, np.inf, np.linspace(-0.1, 0.5, 24)])
def test_result_shapes_and_dtypes_match_sklearn(tree_class, radius):
    actual_tree, reference, queries = tree_class(X), getattr(sklearn_neighbors, tree_class.__name__)(X), X[:24].tolist()
    assert isinstance(actual_tree, type(reference))
    assert_array_equal(actual_tree.query(queries, 3, False), reference.query(queries, 3, False), strict=True)
    counts = [tree.query_radius(queries, radius, count_only=True) for tree in (actual_tree, reference)]
    assert_array_equal(*counts, strict=True)
    indices, expected = (tree.query_radius(queries, radius) for tree in (actual_tree, reference))
    assert (indices.shape, indices.dtype) == (expected.shape, expected.dtype)
    for actual_rows, expected_rows in zip(indices, expected, strict=True):
        assert_array_equal(np.sort(actual_rows), np.sort(expected_rows), strict=True)


def test_count_only_is_exact_across_limits_and_batches(monkeypatch):
    monkeypatch.setattr("nearkin.estimators._trees.MAX_RESULT_SLOTS", 1 << 14)
    points, radii = np.arange(1200)[:, None], np.arange(1200)
    assert_array_equal(KDTree(points).query_radius(0 * points, radii, count_only=True), radii + 1)


def test_results_preserve_leading_query_dimensions():
    tree, grid, radii = KDTree(X), Q.reshape(4, 6, 2), np.linspace(0, 0.4, 24)
    assert_array_equal(tree.query(grid, 3), np.reshape(tree.query(Q, 3), (2, 4, 6, 3)))
    counts = tree.query_radius(grid, radii.reshape(4, 6), count_only=True)
    assert_array_equal(counts, tree.query_radius(Q, radii, count_only=True).reshape(4, 6))
    for result in tree.query_radius(grid, radii.reshape(4, 6), return_distance=True):
        assert_array_equal(np.vectorize(len)(result), counts)


@parametrize_tree_class
@pytest.mark.parametrize("copy_tree", [lambda tree: tree, copy.deepcopy, lambda tree: pickle.loads(pickle.dumps(tree))])
def test_inherited_members_match_sklearn_or_raise(tree_class, copy_tree):
    rows, weights, sklearn_class = X.copy(), np.arange(1.0, 301), getattr(sklearn_neighbors, tree_class.__name__)
    actual_tree, reference = (
        copy_tree(tree_class(rows, 10, sample_weight=weights)),
        sklearn_class(X, 10, sample_weight=weights.copy()),
    )
    rows[:], weights[:] = 0, 0
    assert_allclose(actual_tree.query(Q, 3), reference.query(Q, 3))
    assert_allclose(actual_tree.kernel_density(Q, 0.1), reference.kernel_density(Q, 0.1))
    assert_array_equal(
        actual_tree.two_point_correlation(Q, [0.2], True), reference.two_point_correlation(Q, [0.2], True)
    )
    for name in ("data", "idx_array", "node_data", "node_bounds", "sample_weight", "sum_weight", "valid_metrics"):
        assert_array_equal(getattr(actual_tree, name), getattr(reference, name))
    assert_array_equal(actual_tree.get_arrays()[1], reference.idx_array)
    assert not actual_tree.data.flags.writeable
    for get_statistics in (actual_tree.get_n_calls, actual_tree.get_tree_stats):
        with pytest.raises(NotImplementedError):
            get_statistics()
    with pytest.raises(ValueError):
        sklearn_class.query(actual_tree, Q)
    inherited = {
        name
        for name in dir(sklearn_class)
        if getattr(tree_class, name) is getattr(sklearn_class, name) and name[0] != "_"
    }
    assert inherited == {"valid_metrics", "reset_n_calls"}


@parametrize_tree_class
@pytest.mark.parametrize("estimator_class", [NearestNeighbors, sklearn_neighbors.NearestNeighbors])
def test_estimator_fit_accepts_tree(tree_class, estimator_class):
    model, reference = (
        estimator_class(radius=0.1).fit(tree_class(X)),
        sklearn_neighbors.NearestNeighbors(radius=0.1).fit(X),
    )
    assert_allclose(model.kneighbors(Q), reference.kneighbors(Q))
    assert_array_equal(model.radius_neighbors_graph(Q).toarray(), reference.radius_neighbors_graph(Q).toarray())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: KDTree(X, metric="haversine"), "not valid for KDTree"),
        (lambda: KDTree(X, leaf_size=0), "leaf_size"),
        (lambda: KDTree(X, sample_weight=[1]), "one for each row"),
        (lambda: KDTree([[np.nan]]), "NaN"),
        (lambda: KDTree(X).query([[np.nan, 0]]), "NaN"),
        (lambda: KDTree(X).query(Q[0]), "Expected 2D array"),
        (lambda: KDTree(X).query(csr_array(Q)), "Sparse data"),
        (lambda: KDTree(X).query(Q.T), "dimension must match"),
        (lambda: KDTree(X).query(Q, 301), "k must be less"),
        (lambda: KDTree(X).query(Q, 0), "at least 1"),
        (lambda: KDTree(X).query_radius(Q, [1, 2]), "broadcastable"),
        (lambda: KDTree(X).query_radius(Q, np.nan, count_only=True), "one number"),
        (lambda: KDTree(X).query_radius(Q, 1, True, True), "cannot both"),
        (lambda: KDTree(X).query_radius(Q, 1, sort_results=True), "must be True"),
    ],
)
def test_invalid_input_raises_descriptive_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
