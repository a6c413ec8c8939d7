"""The GPU engine against the oracle and the CPU: on a GPU if there is one, and otherwise in Triton's interpreter.

Triton selects its mode on import, so test_gpu.py runs this file in a subprocess.
"""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

os.environ.setdefault("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))

from numpy.testing import assert_array_equal
from scipy.stats import binom
from search_cases import DISTRIBUTIONS
from search_oracle import assert_matches_oracle

import nearkin
from nearkin import Index
from nearkin.search.engines.gpu import device, engine, pipeline, rerank

# The factor on the numbers of rows and queries.
SCALE = 1 if device.IS_INTERPRETED else 60


@pytest.fixture(autouse=True)
def _scale_sample_size(monkeypatch):
    """Keep the sample smaller than the table, so that the interpreter's small tables use estimated bounds too."""
    if device.IS_INTERPRETED:
        monkeypatch.setattr(pipeline, "MIN_SAMPLE_ROWS", 256)


@pytest.fixture
def attempts(monkeypatch):
    """The result counts of each call of `_attempt_search`."""
    counts, attempt_search = [], pipeline._attempt_search

    def record_attempt(*arguments):
        counts.append(attempt_search(*arguments).copy())
        return counts[-1]

    monkeypatch.setattr(pipeline, "_attempt_search", record_attempt)
    return counts


def assert_matches_cpu(rows, queries, k, metric="euclidean"):
    index = Index(rows, metric, engine="gpu")
    result = index.query(queries, k)
    assert index.engine in ("gpu", "none")  # Under cosine, rows of zeros need no engine.
    assert_array_equal(result, Index(rows, metric, engine="scan").query(queries, k))
    return result


@pytest.mark.parametrize("seed", range(len(DISTRIBUTIONS) * (3 if device.IS_INTERPRETED else 12)))
def test_query_matches_oracle_on_adversarial_rows(seed):
    rng, distribution = np.random.default_rng(seed), [*DISTRIBUTIONS][seed % len(DISTRIBUTIONS)]
    metric = ("euclidean", "cosine", "manhattan")[seed % 3]
    data = DISTRIBUTIONS[distribution](rng, (rng.choice([130, 700]) * SCALE, rng.choice([2, 7, 9, 33])))
    rows, queries = data[3 * SCALE :], data[: 3 * SCALE]
    rows = rows.astype(np.float32) if rng.random() < 0.5 and np.abs(rows).max() < 1e38 else rows
    distances, indices = assert_matches_cpu(rows, queries, rng.choice([1, 10]), metric)
    assert_matches_oracle(rows, queries[:3], (distances[:3], indices[:3]), metric, None)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("row_scale", [1e-200, 1e-30, 1, 1e140])
def test_query_matches_cpu_for_queries_of_any_scale(metric, row_scale):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(400 * SCALE, 7)) * row_scale
    query_scales = np.array(
        [0, 1e-300, 1e-13 * row_scale, row_scale, 1e3 * row_scale, min(1e13 * row_scale, 1e149), 1e149]
    )
    assert_matches_cpu(rows, rng.normal(size=(7, 7)) * query_scales[:, None], 3, metric)


@pytest.mark.parametrize(
    ("column_count", "dtype", "metric"),
    [
        (96, "f4", "euclidean"),
        (256, "u1", "cosine"),
        (64, "f8", "correlation"),
        (130, "f4", "manhattan"),
        (301, "f4", "euclidean"),
        (4200, "f4", "euclidean"),
    ],
)
def test_query_matches_cpu_for_each_width_and_dtype(column_count, dtype, metric):
    data = (np.random.default_rng(0).random((140 * SCALE, column_count)) * 255).astype(dtype)
    assert_matches_cpu(data[2 * SCALE :], data[: 2 * SCALE], 3, metric)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_query_matches_cpu_with_large_k(metric):
    data = np.random.default_rng(0).normal(size=(1100 * SCALE, 7))
    assert_matches_cpu(data, data[:2] / 2, 256, metric)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_query_matches_cpu_with_one_row(metric):
    data = np.random.default_rng(0).normal(size=(2, 7))
    assert_matches_cpu(data[:1], data, 1, metric)


def test_self_query_matches_cpu_across_batches(monkeypatch):
    monkeypatch.setattr(engine, "BATCH_QUERIES", 70)
    assert_matches_cpu(np.random.default_rng(0).normal(size=(131 * SCALE, 7)), None, 2)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_filter_discards_most_rows(monkeypatch, metric):
    candidate_counts, filter_candidates = [], pipeline._filter_candidates

    def count_candidates(*arguments):
        candidates = filter_candidates(*arguments)
        candidate_counts.append(int(candidates.ranges[:, 1].sum()))
        return candidates

    monkeypatch.setattr(pipeline, "_filter_candidates", count_candidates)
    monkeypatch.setattr(pipeline, "MIN_SAMPLE_ROWS", 2048)
    data = np.random.default_rng(0).normal(size=(5000, 9))
    assert_matches_cpu(data[4:], data[:4], 5, metric)
    assert 4 * 5 <= sum(candidate_counts) < 4 * 400


def test_query_is_repeated_when_estimated_bound_is_too_low(monkeypatch, attempts):
    monkeypatch.setattr(pipeline, "choose_sample_rank", lambda k, sample_fraction: 1)
    data = np.random.default_rng(0).normal(size=(900 * SCALE, 7))
    assert_matches_cpu(data[5:], data[:5], 20)
    assert rerank.BOUND_TOO_LOW.value in attempts[0]


def test_query_is_repeated_when_candidate_buffer_is_full(monkeypatch, attempts):
    monkeypatch.setattr(engine, "MAX_BUFFER_BYTES", 1024 * engine.CANDIDATE_BYTES)
    corners = 2.0 * (np.arange(700)[:, None] >> np.arange(10) & 1) - 1
    _, indices = assert_matches_cpu(corners, np.zeros((3, 10)), 3)
    assert indices.tolist() == [[0, 1, 2]] * 3
    assert sorted(attempts[0]) == [rerank.BUFFER_FULL.value, rerank.BUFFER_FULL.value, 700]


@pytest.mark.parametrize("k", [2, 10, 100, 1000])
@pytest.mark.parametrize("sample_fraction", [1 / 16, 1 / 4, 1])
def test_choose_sample_rank_rarely_underestimates(k, sample_fraction):
    rank = pipeline.choose_sample_rank(k, sample_fraction)
    assert binom.sf(rank - 1, k - 1, sample_fraction) < 3e-4


@pytest.mark.parametrize("metric", ["cosine", "manhattan"])
def test_query_matches_cpu_when_shards_exceed_device_memory(monkeypatch, metric):
    monkeypatch.setattr(engine, "get_free_bytes", lambda device: 60_000)
    data = np.sort(np.random.default_rng(0).normal(size=(1000, 9)), axis=0)
    assert_matches_cpu(data, data[::333] + 0.1, 150, metric)


def test_concurrent_queries_match_cpu():
    data = np.random.default_rng(0).normal(size=(200 * SCALE, 7))
    index, batches = Index(data, engine="gpu"), np.split(data[: 8 * SCALE] + 0.1, 8)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda queries: index.query(queries, 3), batches))
    assert_array_equal(np.concatenate(results, axis=1), Index(data).query(np.concatenate(batches), 3))


def test_index_accepts_tensors_and_survives_pickling():
    rng = np.random.default_rng(0)
    X, Q = rng.integers(6, size=(200, 2)) / 2, rng.integers(6, size=(3, 2)) / 2
    rows, queries = (torch.tensor(array, device=device.find_device()) for array in (X, Q))
    index = Index(rows.requires_grad_()[:150], engine="gpu")
    index.add(rows[150:].bfloat16())
    assert_array_equal(pickle.loads(pickle.dumps(index)).query(queries, 4), Index(X).query(Q, 4))


def test_query_radius_matches_cpu():
    data = np.random.default_rng(0).integers(9, size=(300 * SCALE, 7)) / 2
    result = Index(data, engine="gpu").query_radius(data[:3], 3.0)
    for actual, expected in zip(result, Index(data).query_radius(data[:3], 3.0), strict=True):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("KNeighborsClassifier", {}),
        ("AutoKNNClassifier", {"plain": True, "k": 3, "metric": "euclidean", "scale": "standard"}),
    ],
)
def test_estimator_predictions_match_cpu(name, options):
    rng, estimator = np.random.default_rng(0), getattr(nearkin, name)
    X, Q, y = rng.integers(6, size=(30, 2)) / 2, rng.integers(6, size=(3, 2)) / 2, rng.integers(3, size=30)
    rows, queries, labels = (torch.tensor(array, device=device.find_device()) for array in (X, Q, y))
    model = estimator(engine="gpu", **options).fit(rows, labels)
    assert_array_equal(model.predict_proba(queries), estimator(**options).fit(X, y).predict_proba(Q))
    if name == "AutoKNNClassifier":
        assert model.model_.members[0].source.get_index().engine == "gpu"


def test_search_with_recall_stays_exact():
    data = np.random.default_rng(0).normal(size=(300, 33))
    index = Index(data[2:], engine="gpu", recall=0.5)
    assert_array_equal(index.query(data[:2], 5), Index(data[2:]).query(data[:2], 5))
    assert (index.engine, index.recall_) == ("gpu", 1)


@pytest.mark.parametrize(("metric", "column_count"), [("euclidean", 7), ("cosine", 33), ("mahalanobis", 7)])
@pytest.mark.parametrize(("save_engine", "load_engine"), [("gpu", "scan"), ("scan", "gpu")])
def test_modified_index_loads_under_other_engine(tmp_path, metric, column_count, save_engine, load_engine):
    data = np.random.default_rng(0).normal(size=(303, column_count)).astype(np.float32)
    queries, removed = data[300:], [0, 7, 250]
    retained = np.delete(np.arange(300), removed)
    data[removed] = queries  # Each removed row would be a nearest neighbor.
    distances, positions = Index(data[retained], metric).query(queries, 4)
    index = Index(data[:200], metric, engine=save_engine)
    index.add(data[200:300])
    index.remove(removed)
    index.save(tmp_path / "rows.index")
    loaded = Index.load(tmp_path / "rows.index", engine=load_engine)
    for searched in index, loaded:
        assert_array_equal(searched.query(queries, 4), (distances, retained[positions]))
    assert (index.engine, loaded.engine) == (save_engine, load_engine)
