import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from search_oracle import assert_matches_oracle

import nearkin
from nearkin.dask import Index

UNEVEN_CHUNKS = (3, 0, 400, 1, 96, 7, 293)


@pytest.mark.parametrize(
    ("metric", "column_count"), [("euclidean", 3), ("euclidean", 70), ("manhattan", 40), ("cosine", 3), ("canberra", 3)]
)
def test_query_matches_local_index_with_uneven_shards_and_ties(client, metric, column_count):
    X, Q = np.random.default_rng(0).integers(3, size=(2, 800, column_count)).astype(np.float32)
    local, index = nearkin.Index(X, metric), Index(da.from_array(X, (UNEVEN_CHUNKS, 2)), metric)
    for queries, k in (Q, 10), (Q[:1], 800), (None, 4), (Q[:0], 2):
        assert_array_equal(index.query(queries, k), local.query(queries, k))
    assert_array_equal(dask.compute(*index.query(da.from_array(Q, 300), 3)), local.query(Q, 3))
    if metric != "canberra":
        assert_matches_oracle(X, Q[:5], index.query(Q[:5], 7), metric, None)


@pytest.mark.parametrize("metric", ["mahalanobis", "seuclidean"])
def test_data_dependent_metric_is_fitted_on_all_shards(metric):
    X = np.random.default_rng(0).normal(size=(800, 4)).cumsum(axis=1) * np.linspace(1, 9, 800)[:, None]
    actual, local = (
        Index(da.from_array(X, (UNEVEN_CHUNKS, -1)), metric).query(None, 5),
        nearkin.Index(X, metric).query(None, 5),
    )
    assert_array_equal(actual[1], local[1])
    assert_allclose(actual[0], local[0], rtol=1e-10)


def test_index_accepts_unknown_chunk_sizes_and_rejects_invalid_input():
    X = da.from_array(np.arange(40.0).reshape(20, 2), (5, 2))
    index = Index(X[X[:, 0] > 11])
    assert index.query([[0, 0]], 2)[1].tolist() == [[0, 1]]
    assert len(index) == 14
    for Q, k, message in ([[0, 0]], 15, "above"), ([[0]], 1, "columns"), ([[0, np.nan]], 1, "NaN"):
        with pytest.raises(ValueError, match=message):
            index.query(Q, k)
    with pytest.raises(ValueError, match="NaN"):
        Index(X * np.nan)
    with pytest.raises(ValueError, match="NaN"):
        Index(X * np.nan, "seuclidean")
    with pytest.raises(ValueError, match="at least one row"):
        Index(X[X[:, 0] < 0], "mahalanobis")
    assert Index(X[X[:, 0] > 11], "seuclidean").query([[0, 0]], 2)[1].tolist() == [[0, 1]]


def test_shards_are_built_once_and_all_but_first_receive_radii(monkeypatch):
    build_calls, has_radii, build, search = [], [], nearkin.Index.__init__, nearkin.Index.search
    monkeypatch.setattr(
        nearkin.Index, "__init__", lambda *args, **kwargs: build_calls.append(1) or build(*args, **kwargs)
    )
    monkeypatch.setattr(nearkin.Index, "search", lambda *args: has_radii.append(args[3] is not None) or search(*args))
    index = Index(da.random.default_rng(0).random((900, 3), chunks=(100, 3)))
    for _ in range(2):
        index.query(np.zeros((5, 3)), 3)
    assert len(build_calls) == 9
    assert sum(has_radii) == 2 * 8


def test_query_survives_loss_of_worker(client, tmp_path, monkeypatch):
    monkeypatch.setattr("nearkin.dask.index.MIN_ROUTED_QUERIES", 1)
    rows = da.random.default_rng(0).random((4000, 3), chunks=(500, 3))
    X, Q, marker_path = rows.compute(), np.random.default_rng(1).random((1200, 3)), tmp_path / "query_started"

    def delay_queries(queries):
        marker_path.touch()
        time.sleep(0.5)
        return queries

    index, pids = Index(rows), client.run(os.getpid)
    assert all(any("region" in key for key in keys) for keys in client.has_what().values())
    lazy = index.query(da.from_array(Q, (200, 3)).map_blocks(delay_queries, meta=Q), 5)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(dask.compute, *lazy)
        while not marker_path.exists():
            time.sleep(0.01)
        time.sleep(0.7)
        assert not result.done()
        os.kill(min(pids.values()), signal.SIGKILL)
        assert_array_equal(result.result(), nearkin.Index(X).query(Q, 5))
    assert_array_equal(index.query(Q, 5), result.result())


@pytest.mark.parametrize("column_count", [6, 12])
def test_query_is_exact_when_shards_spill_to_disk(small_client, column_count):
    rows = da.random.default_rng(0).random((100_000, column_count), chunks=(10_000, -1))
    index, Q = Index(rows), np.random.default_rng(1).random((50, column_count))
    spilled_keys = small_client.run(lambda dask_worker: [*dask_worker.data.disk]).values()
    assert sum(map(len, spilled_keys)) >= 6
    assert_array_equal(index.query(Q, 2), nearkin.Index(rows.compute()).query(Q, 2))


def compute_recall(result, exact):
    return np.mean([np.isin(actual, expected).mean() for actual, expected in zip(result[1], exact[1], strict=True)])


def test_recall_meets_target_and_covers_all_shards():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(61_000, 12)) @ rng.normal(size=(12, 64)) + rng.normal(size=(61_000, 64))
    X, Q = np.split(points.astype(np.float32), [60_000])
    index, exact = Index(da.from_array(X, (30_000, -1)), engine="scan", recall=0.8), nearkin.Index(X).query(Q, 10)
    assert index.recall_ is None
    result = index.query(Q, 10)
    assert 0.8 <= index.recall_ < 1
    assert index.recall_ == pytest.approx(compute_recall(result, exact))
    assert_allclose(result[0], np.linalg.norm(X[result[1]] - Q[:, None], axis=2), rtol=1e-5)
    lazy = dask.compute(*index.query(da.from_array(Q, (500, -1)), 10))
    assert index.recall_ == pytest.approx(compute_recall(lazy, exact), abs=0.02)


@pytest.mark.parametrize("column_count", [2, 20])
def test_exact_search_reports_recall_of_one(column_count):
    X = da.random.default_rng(0).random((300, column_count), chunks=(100, -1))
    index = Index(X, recall=0.9)
    for Q in None, X[:1].compute(), X[1:2].compute(), X[X[:, 0] > 0.5]:
        assert_array_equal(dask.compute(*index.query(Q, 3)), dask.compute(*Index(X).query(Q, 3)))
        assert index.recall_ == 1
    with pytest.raises(ValueError, match="recall must be"):
        Index(X, recall=95)
