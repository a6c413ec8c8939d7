"""`Index(recall=)`. The ground truth comes from the exact index, which other tests compare with the oracle."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from nearkin import Index
from nearkin.search import batching
from nearkin.search.distance import ScaledMatrix
from nearkin.search.engines.ivf import engine as ivf_engine
from nearkin.search.engines.ivf import nn_descent
from nearkin.search.engines.ivf.inverted_lists import CoarseQuantizer
from nearkin.search.engines.ivf.recall import CalibrationSample, DriftStatistics, find_min_nprobe
from nearkin.search.engines.quantized.partitions import InvertedLists

ROW_COUNT, COLUMN_COUNT = 20_000, 48


@pytest.fixture(autouse=True)
def lower_min_ivf_rows(monkeypatch):
    monkeypatch.setattr(ivf_engine, "MIN_IVF_ROWS", 5000)


def make_blobs(row_count, seed, noise=1.0):
    """Return overlapping clusters, as in embeddings. More `noise` makes queries whose neighbors are harder to find."""
    centers, rng = np.random.default_rng(0).normal(size=(300, COLUMN_COUNT)), np.random.default_rng(seed)
    return centers[rng.integers(len(centers), size=row_count)] + noise * rng.normal(size=(row_count, COLUMN_COUNT))


X = make_blobs(ROW_COUNT, 1)


def compute_recall(true_rows, rows):
    return np.mean(
        [len(set(expected) & set(actual)) / len(expected) for expected, actual in zip(true_rows, rows, strict=True)]
    )


@pytest.mark.parametrize(("target_recall", "k"), [(0.8, 1), (0.9, 10), (0.95, 10), (0.9, 40)])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_query_meets_and_reports_recall_with_exact_distances(metric, target_recall, k):
    index, Q = Index(X, metric, recall=target_recall), make_blobs(5000, 2, 1.3)
    assert index.recall_ is None
    distances, rows = index.query(Q, k)
    true_distances, true_rows = Index(X, metric).query(Q, k)
    assert target_recall - 0.005 <= compute_recall(true_rows, rows) < 0.99
    assert target_recall <= index.recall_ == pytest.approx(compute_recall(true_rows, rows), abs=0.03)
    assert np.array_equal(distances[rows == true_rows], true_distances[rows == true_rows])
    scipy_distances = cdist(Q[:20], X, metric.replace("manhattan", "cityblock"))
    assert np.allclose(distances[:20], np.take_along_axis(scipy_distances, rows[:20], axis=1))
    assert (np.diff(distances) >= 0).all()
    assert (np.diff(np.sort(rows)) > 0).all()


@pytest.mark.parametrize(
    ("descent_cost", "miss_fraction"), [(np.inf, 1), (0, 0.5), (0, 0.05)], ids=["ivf-only", "descent", "retry"]
)
@pytest.mark.parametrize(("metric", "k"), [("euclidean", 15), ("cosine", 2), ("manhattan", 40)])
def test_self_query_meets_recall(metric, k, descent_cost, miss_fraction, monkeypatch):
    monkeypatch.setattr(nn_descent, "DESCENT_COST", descent_cost)
    monkeypatch.setattr(nn_descent, "REMAINING_MISS_FRACTION", miss_fraction)
    monkeypatch.setattr(nn_descent, "MAX_SCANNED_FRACTION", 1)
    data = make_blobs(8000, 1, 1.15)
    index = Index(data, metric, recall=0.85)
    distances, rows = index.query(None, k)
    true_distances, true_rows = Index(data, metric).query(None, k)
    recall = compute_recall(true_rows, rows)
    assert 0.845 <= recall < 0.99
    assert index.recall_ == pytest.approx(recall, abs=0.025)
    assert np.array_equal(distances[rows == true_rows], true_distances[rows == true_rows])
    assert (rows != np.arange(len(rows))[:, None]).all()
    assert (np.diff(np.sort(rows)) > 0).all()
    assert (np.diff(distances) >= 0).all()
    index.n_jobs = 3
    assert np.array_equal(index.query(None, k)[1], rows)


@pytest.mark.parametrize("query_count", [1, 50, 500, 3000])
def test_query_is_deterministic_across_thread_counts_and_pickling(query_count):
    index, Q = Index(X, recall=0.9, n_jobs=1), make_blobs(query_count, 2, 1.3)
    expected = index.query(Q, 5)
    for other in index, Index(X, recall=0.9, n_jobs=3), pickle.loads(pickle.dumps(index)):
        assert np.array_equal(expected, other.query(Q, 5))


def test_chunked_query_is_deterministic_across_thread_counts(monkeypatch):
    """Every fifth query is hard, and there are five chunks."""
    monkeypatch.setattr(batching, "MIN_CHUNK_BYTES", 0)
    index, Q = (
        Index(X, recall=0.9, n_jobs=1),
        make_blobs(10_000, 2, np.where(np.arange(10_000)[:, None] % 5 < 4, 1, 1.6)),
    )
    expected = index.query(Q, 5)
    assert compute_recall(Index(X).query(Q, 5)[1], expected[1]) >= 0.895
    for other in index, Index(X, recall=0.9, n_jobs=12):
        assert np.array_equal(expected, other.query(Q, 5))


def test_find_nearest_lists_is_independent_of_thread_count_when_filter_falls_back():
    def make_points(count, dense_cluster_fraction):
        noise = rng.normal(size=(count, 32))
        return np.where(rng.random((count, 1)) < dense_cluster_fraction, 3 + 0.002 * noise, noise)

    rng = np.random.default_rng(0)
    centroids = make_points(1000, 0.42)
    quantizer = CoarseQuantizer(
        ScaledMatrix(centroids), InvertedLists(centroids, np.ones(1000), np.arange(1000, dtype=np.uint16))
    )
    for Q in make_points(3000, 0.03), make_points(3000, 0.04), make_points(3000, 0.06):
        serial, *parallel = (quantizer.find_nearest_lists(Q, 5, thread_count) for thread_count in (1, 2, 3, 8))
        assert (np.array(parallel) == serial).all()
    assert len(quantizer.engine.filters) == 2


@pytest.mark.parametrize("batch_size", [1, 30, 1500])
def test_query_meets_recall_when_queries_become_harder(batch_size):
    index, exact = Index(X, recall=0.9), Index(X)
    index.query(make_blobs(2000, 2, 0.8), 10)
    for Q in make_blobs(1500, 3, 1.4), make_blobs(1500, 4, 1.9):
        rows = np.concatenate([index.query(batch, 10)[1] for batch in np.split(Q, len(Q) // batch_size)])
        assert 0.895 <= compute_recall(exact.query(Q, 10)[1], rows) < 0.99


@pytest.mark.parametrize("batch_size", [1, 1000])
def test_detect_drift_reports_larger_distances_at_unchanged_ranks(batch_size):
    rng, sample = np.random.default_rng(0), CalibrationSample(ground_truth=[(np.empty((1024, 0)),) * 3])
    sample.set_reference(DriftStatistics(rng.normal(size=1024), rng.random(1024)))
    log_ranks, distances = rng.normal(size=1000), rng.random(1000) + (np.arange(1000) % 10 == 0)
    assert any(
        sample.detect_drift(DriftStatistics(log_ranks[batch], distances[batch]))
        for batch in np.arange(1000).reshape(-1, batch_size)
    )


def test_query_meets_recall_on_hard_subset_of_earlier_call():
    index, hard_queries = Index(X, recall=0.9), make_blobs(200, 2, 1.5)
    index.query(np.concatenate([X[:800], hard_queries]), 1)
    rows = index.query(hard_queries, 1)[1]
    assert compute_recall(Index(X).query(hard_queries, 1)[1], rows) >= 0.895
    assert np.array_equal(index.query(hard_queries, 1)[1], rows)


def test_detect_drift_has_few_false_alarms():
    def make_statistics(count):
        return DriftStatistics(rng.normal(size=count), rng.pareto(1, count).round())

    rng, alarm_count = np.random.default_rng(0), 0
    for _ in range(20):
        sample = CalibrationSample(ground_truth=[(np.empty((1024, 0)),) * 3])
        sample.set_reference(make_statistics(1024))
        alarm_count += any(sample.detect_drift(make_statistics(10)) for _ in range(200))
    assert alarm_count <= 2


def test_calibration_samples_sorted_queries_uniformly():
    Q = np.concatenate([make_blobs(20_000, 2, 0.5), make_blobs(10_000, 3, 1.5)])
    index = Index(X, recall=0.9)
    recall = compute_recall(Index(X).query(Q, 5)[1], index.query(Q, 5)[1])
    assert recall >= 0.895
    assert index.recall_ == pytest.approx(recall, abs=0.02)


def test_calibration_counts_repeated_query_once():
    index, Q = Index(X, recall=0.9), make_blobs(40, 2, 2)
    for _ in range(200):
        index.query(X[:1], 5)
    assert np.array_equal(index.query(Q, 5), Index(X).query(Q, 5))
    assert index.recall_ == 1


@pytest.mark.parametrize("is_first_call", [True, False])
@pytest.mark.parametrize("row_copy_count", [1, 3])
def test_query_meets_recall_when_a_missed_query_is_repeated(is_first_call, row_copy_count):
    rows, queries = np.repeat(X, row_copy_count, axis=0), make_blobs(300, 2, 1.3)
    index, exact = Index(rows, recall=0.9), Index(rows)
    missed = queries[(index.query(queries, 1)[1] != exact.query(queries, 1)[1]).ravel()][0]
    batch = np.concatenate([queries, np.tile(missed, (700, 1))])
    index = Index(rows, recall=0.9) if is_first_call else index
    recall = compute_recall(exact.query(batch, 1)[1], index.query(batch, 1)[1])
    assert 0.9 <= index.recall_ <= recall


@pytest.mark.parametrize("added_count", [0, 100])
def test_recall_attribute_reports_approximate_search_after_remove(added_count):
    index, exact, queries = Index(X, recall=0.9), Index(X), make_blobs(2000, 2, 1.3)
    removed = exact.query(queries[:2], 12)[1].ravel()  # These two queries need a second, larger search.
    for changed in index, exact:
        changed.add(make_blobs(added_count, 3))
        changed.remove(removed)
    recall = compute_recall(exact.query(queries, 5)[1], index.query(queries, 5)[1])
    assert 0.895 <= recall < 0.99
    assert index.recall_ == pytest.approx(recall, abs=0.04)


@pytest.mark.parametrize("shape", [(2000, 48), (20_000, 3), (8000, 200)], ids=["few-rows", "few-columns", "isotropic"])
def test_query_is_exact_when_ivf_is_not_faster(shape):
    rows = np.random.default_rng(0).normal(size=shape)
    index = Index(rows, recall=0.95)
    assert np.array_equal(index.query(rows[:1500] + 0.1, 10), Index(rows).query(rows[:1500] + 0.1, 10))
    assert index.recall_ == 1


def test_query_radius_and_k_near_row_count_are_exact():
    index, exact, Q = Index(X, recall=0.8), Index(X), make_blobs(200, 2)
    assert all(map(np.array_equal, index.query_radius(Q, 8.5), exact.query_radius(Q, 8.5), strict=True))
    assert np.array_equal(index.query(Q[:70], ROW_COUNT - 1), exact.query(Q[:70], ROW_COUNT - 1))


def test_query_meets_recall_with_duplicates_zero_vectors_add_and_remove():
    rows, Q = np.concatenate([X[:8000]] * 3 + [np.zeros((5, COLUMN_COUNT))]), make_blobs(3000, 2, 1.3)
    Q[7] = 0
    index, exact = Index(rows, "cosine", recall=0.9), Index(rows, "cosine")
    for apply_change in (
        lambda target: None,
        lambda target: target.add(X[8000:10_000]),
        lambda target: target.remove(range(0, 900, 9)),
    ):
        apply_change(index), apply_change(exact)
        assert 0.895 <= compute_recall(exact.query(Q, 12)[1], index.query(Q, 12)[1]) < 0.995


def test_concurrent_queries_meet_recall():
    index, Q = Index(X, recall=0.9), make_blobs(4000, 2, 1.3)
    with ThreadPoolExecutor(4) as pool:
        rows = np.concatenate([*pool.map(lambda batch: index.query(batch, 10)[1], np.split(Q, 200))])
    assert compute_recall(Index(X).query(Q, 10)[1], rows) >= 0.895


def test_pickle_excludes_calibration_queries():
    index, Q = Index(X, recall=0.9), make_blobs(100, 2)
    index.query(Q, 3)
    assert Q[0].tobytes() not in pickle.dumps(index)


@pytest.mark.parametrize("sample_size", [100, 1000])
@pytest.mark.parametrize("k", [1, 10])
def test_find_min_nprobe_meets_recall_out_of_sample(sample_size, k):
    def draw_ranks(count):
        return (rng.pareto(1.2, (count, k)) * rng.exponential(3, (count, 1))).astype(int)

    rng = np.random.default_rng(0)
    population_ranks = np.sort(draw_ranks(100_000), axis=None)
    nprobes = [find_min_nprobe(draw_ranks(sample_size), 0.9, 10**4) or np.inf for _ in range(100)]
    recalls = np.searchsorted(population_ranks, nprobes) / len(population_ranks)
    assert np.count_nonzero(recalls < 0.895) <= 1
    assert np.median(recalls) < 0.9 + 1 / np.sqrt(sample_size)


@pytest.mark.parametrize("recall", [0, -0.5, 95, np.nan, "0.9", True])
def test_index_rejects_invalid_recall(recall):
    with pytest.raises(ValueError, match="recall must be above 0 and at most 1"):
        Index(X[:10], recall=recall)


@pytest.mark.parametrize("metric", ["euclidean", "chebyshev"])
def test_query_meets_recall_with_lists_in_several_partitions(metric):
    rng = np.random.default_rng(0)
    centers = 1e4 * rng.normal(size=(15, COLUMN_COUNT))
    rows, Q = (points + centers[rng.integers(15, size=len(points))] for points in (X, make_blobs(2000, 2)))
    index = Index(rows, metric, engine="scan", recall=0.8)
    assert 0.795 <= compute_recall(Index(rows, metric).query(Q, 5)[1], index.query(Q, 5)[1]) < 0.99
    assert len(index._initial_engine.filters[0].partitions.centers) > 1


@pytest.mark.parametrize("recall", [None, 0.85])
def test_zero_vectors_do_not_change_graph_of_other_rows(recall, monkeypatch):
    monkeypatch.setattr(nn_descent, "MAX_SCANNED_FRACTION", 1)
    data, zero_indices = make_blobs(8000, 1, 1.15), [0, 77, 8001]
    nonzero_indices = np.delete(np.arange(8003), zero_indices)
    with_zeros = np.zeros((8003, COLUMN_COUNT))
    with_zeros[nonzero_indices] = data
    index, reference = Index(with_zeros, "cosine", recall=recall), Index(data, "cosine", recall=recall)
    (distances, rows), expected = index.query(None, 4), reference.query(None, 4)
    assert np.array_equal(distances[nonzero_indices], expected[0])
    assert np.array_equal(rows[nonzero_indices], nonzero_indices[expected[1]])
    assert rows[zero_indices].tolist() == [[1, 2, 3, 4], [0, 1, 2, 3], [0, 1, 2, 3]]
    assert (distances[zero_indices] == 1).all()
    assert index.recall_ == reference.recall_
