"""The `nan_euclidean` engine, compared bit for bit with the reference distance."""

import os
import pickle
import signal
import tracemalloc

import numpy as np
import pytest
from incomplete_cases import DISTRIBUTIONS, compute_reference_distances, generate_case
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.metrics.pairwise import nan_euclidean_distances

from nearkin import Index
from nearkin.search.engines import nan_euclidean
from nearkin.search.engines.deduplicate import DeduplicatingEngine
from nearkin.search.engines.nan_euclidean import NanEuclideanEngine


def compute_search_distances(queries, rows):
    """Return the reference distances, with rows that share no column 1e150 apart."""
    return np.nan_to_num(compute_reference_distances(queries, rows), nan=1e150)


def select_nearest(matrix, k):
    row_indices = np.argsort(matrix, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(matrix, row_indices, axis=1), row_indices


def test_reference_distance_matches_scikit_learn():
    rows = np.random.default_rng(0).choice([np.nan, 0.5, 1, 7], (50, 3))
    assert_allclose(compute_reference_distances(rows, rows), nan_euclidean_distances(rows, rows.copy()))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_query_matches_reference_on_adversarial_rows(distribution, monkeypatch):
    monkeypatch.setattr(nan_euclidean, "MIN_STRIPS_FOR_PRESCAN", 4)
    for seed in range(25):
        rows, queries, k = generate_case(distribution, seed)
        index, matrix = Index(rows, "nan_euclidean", n_jobs=1 + seed % 3), compute_search_distances(queries, rows)
        expected = select_nearest(matrix, k)
        assert_array_equal(index.query(queries, k), expected, str(seed))
        assert_array_equal(index.query(queries[:1], k), select_nearest(matrix[:1], k))
        radius_result = index.query_radius(queries, expected[0][:, -1])
        sorted_distances, order = select_nearest(matrix, len(rows))
        assert_array_equal(radius_result.rows, order[sorted_distances <= expected[0][:, -1:]])
        if len(rows) < 100:
            self_distances = compute_search_distances(rows, rows)
            np.fill_diagonal(self_distances, np.inf)
            assert_array_equal(index.query(None, k), select_nearest(self_distances, k))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_find_donors_returns_nearest_donors_of_each_missing_value(distribution, monkeypatch):
    monkeypatch.setattr(nan_euclidean, "MAX_TERMS_PER_CALL", 100_000)
    monkeypatch.setattr(nan_euclidean, "MIN_STRIPS_FOR_PRESCAN", 4)
    for seed in range(25, 50):
        rows, queries, k = generate_case(distribution, seed)
        query_indices, columns = np.nonzero(np.isnan(queries))
        matrix = np.where(np.isnan(rows.T[columns]), np.nan, compute_reference_distances(queries, rows)[query_indices])
        expected_distances, expected_rows = select_nearest(np.nan_to_num(matrix, nan=np.inf), k)
        expected_rows = np.where(expected_distances < np.inf, expected_rows, -1)
        result = NanEuclideanEngine(rows, 2).find_donors(queries.astype(float), np.isnan(queries), k, 1 + seed % 3)
        assert_array_equal(result, (expected_distances, expected_rows), str(seed))


def test_query_matches_reference_after_add_remove_and_pickle():
    rows = np.random.default_rng(0).choice([np.nan, 0.1, 1, 7], (2000, 4))
    index = Index(rows[:1900], "nan_euclidean")
    assert index.engine == "incomplete"
    assert isinstance(index._initial_engine, DeduplicatingEngine)
    index.add(rows[1900:])
    index.remove(range(0, 2000, 50))
    expected_distances, row_indices = select_nearest(compute_search_distances(rows[:30], rows[index.numbers]), 60)
    for tested_index in index, pickle.loads(pickle.dumps(index)):
        assert_array_equal(tested_index.query(rows[:30], 60), (expected_distances, index.numbers[row_indices]))


def test_index_rejects_invalid_input_other_than_nan():
    with pytest.raises(ValueError, match="infinity at row 1, column 0"):
        Index([[np.nan, 1], [np.inf, 2]], "nan_euclidean")
    with pytest.raises(ValueError, match=r"1e\+200 at row 0, column 1"):
        Index([[np.nan, 1]], "nan_euclidean").query([[np.nan, 1e200]])
    with pytest.raises(ValueError, match="needs dense rows"):
        Index(csr_array(np.eye(2)), "nan_euclidean")
    with pytest.raises(ValueError, match='engine="gpu" takes'):
        Index(np.eye(2), "nan_euclidean", engine="gpu")


def test_query_memory_does_not_grow_with_rows_times_queries():
    rng = np.random.default_rng(0)
    rows = np.where(rng.random((10_000, 4)) < 0.2, np.nan, rng.normal(size=(10_000, 4)))
    Index(rows[:9], "nan_euclidean").query(rows[:9])
    tracemalloc.start()
    Index(rows, "nan_euclidean", n_jobs=2).query(rows, 5)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8e6


def test_sigint_interrupts_query_within_a_block(monkeypatch):
    rows, calls, scan_strips = np.random.default_rng(0).normal(size=(6400, 3)), [], nan_euclidean._scan_strips

    def interrupt_third_call(*args):
        calls.append(1)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        scan_strips(*args)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with SIGINT ignored
    monkeypatch.setattr(nan_euclidean, "MAX_TERMS_PER_CALL", 1)
    monkeypatch.setattr(nan_euclidean, "_scan_strips", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        Index(rows, "nan_euclidean", n_jobs=1).query(rows[:9])
    assert len(calls) == 3
