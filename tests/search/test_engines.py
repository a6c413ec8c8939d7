"""The tree and scan engines against the oracle, including the code paths that only special data reach."""

import numpy as np
import pytest
from search_cases import DISTRIBUTIONS, run_case
from search_oracle import assert_matches_oracle

from nearkin import Index
from nearkin.search.engines.quantized import engine as scan_engine
from nearkin.search.engines.quantized import partitions, projection
from nearkin.simd.tiles import FLOAT32_DOT

ENGINES = ["tree", "scan"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def get_scan_engine(index):
    return getattr(index._initial_engine, "engine", index._initial_engine)


def get_lazy_engine(index):
    return index._initial_engine.engine if index._metric.is_directional else index._initial_engine


@pytest.mark.parametrize("first_seed", range(0, 400, 50))
def test_query_matches_oracle_on_fuzzed_cases(first_seed):
    for seed in range(first_seed, first_seed + 50):
        run_case(seed)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_query_is_independent_of_threads_batch_size_and_memory_layout(rng, engine, metric):
    rows, queries = rng.integers(0, 5, (3000, 20)) / 10, rng.integers(0, 5, (70, 20)) / 10
    expected = Index(rows, metric, engine="tree", n_jobs=1).query(queries, 7)
    read_only_rows = np.asfortranarray(rows)
    read_only_rows.flags.writeable = False
    index = Index(read_only_rows, metric, engine=engine, n_jobs=3)
    np.testing.assert_array_equal(index.query(queries.tolist(), 7), expected)
    single_results = [index.query(query[None], 7) for query in queries]
    np.testing.assert_array_equal(np.concatenate(single_results, axis=1), expected)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.int64, np.float16, np.float32])
def test_query_matches_oracle_for_each_dtype(rng, engine, dtype):
    rows, queries = rng.integers(0, 120, (500, 13)).astype(dtype), rng.normal(50, 30, (9, 13))
    rows[:, ::2] = rng.integers(0, 2, (500, 7))
    assert_matches_oracle(rows, queries, Index(rows, engine=engine).query(queries, 6))


def test_index_does_not_round_large_integers():
    rows = 2**40 + np.array([[0], [1], [3]])
    assert Index(rows).query(rows[:1], 3)[0].tolist() == [[0, 1, 3]]


@pytest.mark.parametrize("value", [7, 7.5, -1, 256])
def test_index_stores_wide_rows_as_uint8_only_if_lossless(rng, value):
    rows = rng.integers(0, 256, (300, 260)).astype(np.float32)
    rows[200, 5] = value
    assert_matches_oracle(rows, rows[198:202], Index(rows, engine="scan").query(rows[198:202], 3))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_self_query_matches_oracle(rng, engine, metric):
    rows = rng.integers(0, 3, (900, 5))
    assert_matches_oracle(rows, None, Index(rows, metric, engine=engine).query(None, 8), metric)


@pytest.mark.parametrize("engine", ENGINES)
def test_query_accepts_k_equal_to_row_count(rng, engine):
    rows = rng.integers(0, 9, (2500, 9))
    assert_matches_oracle(rows, rows[:3], Index(rows, engine=engine).query(rows[:3], len(rows)))


def test_tree_built_by_several_threads_matches_oracle(rng):
    rows, queries = rng.standard_t(2, (150_000, 3)), rng.standard_t(2, (3000, 3))
    distances, indices = Index(rows, n_jobs=3).query(queries, 5)
    assert_matches_oracle(rows, queries[::100], (distances[::100], indices[::100]))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", "cosine"])
@pytest.mark.parametrize("center_scale", [3, 1e7])
def test_partitioned_scan_matches_tree(rng, metric, center_scale):
    data = center_scale * rng.normal(size=(25, 24))[rng.integers(25, size=12_500)] + rng.normal(size=(12_500, 24))
    data[::500] *= 1e6
    rows, queries = data[:12_000], data[12_000:]
    index = Index(rows, metric, engine="scan")
    result = index.query(queries, 12)
    assert len(get_scan_engine(index).filters[0].partitions.centers) > 1
    np.testing.assert_array_equal(result, Index(rows, metric, engine="tree").query(queries, 12))


@pytest.mark.parametrize(("metric", "p"), [("euclidean", None), ("cosine", None), ("minkowski", 3)])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-20, 0), (1, 1e9)])
def test_projected_scan_matches_tree(rng, monkeypatch, metric, p, scale, offset):
    monkeypatch.setattr(projection, "MIN_SCAN_PRODUCTS", 0)
    data = rng.normal(size=(9400, 6)) @ rng.normal(size=(6, 100)) + 0.02 * rng.normal(size=(9400, 100))
    data[::700] *= 1e25
    rows, queries = np.split(data * scale + offset, [9000])
    index = Index(rows, metric, p=p, engine="scan")
    result = index.query(queries, 5)
    assert get_scan_engine(index).filters[0].plan.projection
    np.testing.assert_array_equal(result, Index(rows, metric, p=p, engine="tree").query(queries, 5))


def test_scan_drops_projection_for_queries_outside_its_subspace(rng, monkeypatch):
    monkeypatch.setattr(projection, "MIN_SCAN_PRODUCTS", 0)
    rows = rng.normal(size=(9000, 4)) @ rng.normal(size=(4, 100)) + 0.01 * rng.normal(size=(9000, 100))
    queries = 30 * rng.normal(size=(300, 100))
    index = Index(rows, engine="scan")
    distances, indices = index.query(queries, 3)
    assert [bool(scan_filter.plan.projection) for scan_filter in index._initial_engine.filters[:2]] == [True, False]
    assert_matches_oracle(rows, queries[::10], (distances[::10], indices[::10]))


def test_scan_falls_back_to_float32_when_8_bit_codes_are_too_coarse(rng):
    data = rng.normal(size=(30040, 40))
    data[:, 0] += 300 * rng.choice([-1, 1], len(data))
    rows, queries = data[:30000], data[30000:]
    index = Index(rows, engine="scan")
    assert_matches_oracle(rows, queries, index.query(queries, 4))
    assert index._initial_engine.filters[-1].codes.kind == FLOAT32_DOT


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
def test_scan_falls_back_to_brute_force_when_rows_tie(rng, monkeypatch, metric):
    calls, search = [], scan_engine.search_brute_force
    monkeypatch.setattr(scan_engine, "search_brute_force", lambda *args: (calls.append(1), search(*args)))
    rows, queries = rng.choice([-0.1, 0.1], (9000, 24)), np.zeros((70, 24))
    rows[[4000, 8999], 3], queries[::9] = 0.05, rng.normal(size=(8, 24))
    assert_matches_oracle(rows, queries, Index(rows, metric, engine="scan").query(queries, 5), metric)
    assert calls


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("n_jobs", [1, 3])
def test_auto_engine_defers_encoding_for_first_queries(rng, metric, n_jobs):
    rows, queries = rng.integers(0, 3, (5003, 301)).astype(np.float32), rng.integers(0, 3, (40, 301))
    index = Index(rows, metric, n_jobs=n_jobs)
    assert_matches_oracle(rows, queries[:3], index.query(queries[:3], 40), metric)
    assert get_lazy_engine(index).engine is None
    assert_matches_oracle(rows, queries, index.query(queries, 40), metric)
    assert get_lazy_engine(index).engine.filters


@pytest.mark.parametrize("shape", DISTRIBUTIONS)
def test_search_all_pairs_matches_tree(monkeypatch, shape):
    monkeypatch.setattr(scan_engine, "ALL_PAIRS_COST_PER_NEIGHBOR", 0)
    monkeypatch.setattr(partitions, "MAX_BLOCK_ROWS", 64)
    seed = [*DISTRIBUTIONS].index(shape)
    rows = DISTRIBUTIONS[shape](np.random.default_rng(seed), (1000 + seed, 9 + 4 * seed))
    for metric, k, n_jobs in ("euclidean", 5, 3), ("cosine", 40, 1), ("manhattan", 1, 2), ("chebyshev", 9, 2):
        result = Index(rows, metric, engine="scan", n_jobs=n_jobs).query(None, k)
        np.testing.assert_array_equal(result, Index(rows, metric, engine="tree").query(None, k))


def test_self_query_on_wide_rows_uses_search_all_pairs(rng, monkeypatch):
    results, search = [], scan_engine.search_all_pairs
    monkeypatch.setattr(scan_engine, "search_all_pairs", lambda *args: results.append(search(*args)) or results[-1])
    rows = rng.normal(size=(2500, 900)).astype(np.float32)
    distances, indices = Index(rows, n_jobs=2).query(None, 3)
    assert results[0] is not None
    with_self = Index(rows).query(rows, 4)
    np.testing.assert_array_equal([distances, indices], [array[:, 1:] for array in with_self])


@pytest.mark.parametrize(
    ("scale", "offset"), [(1, 0), (1, 1e7), (1e-25, 0), (1e-44, 0), (1e18, 0), (1e38, 0), (1, 1e39)]
)
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_tree_float32_filter_keeps_every_neighbor(rng, scale, offset, metric):
    rows, queries = np.split(rng.normal(size=(3060, 6)) * scale * max(offset / 1e7, 1) + offset, [3000])
    assert_matches_oracle(rows, queries, Index(rows, metric, engine="tree").query(queries, 5), metric)


@pytest.mark.parametrize("n_jobs", [2, 7])
def test_scan_splits_rows_among_threads_for_few_queries(rng, monkeypatch, n_jobs):
    monkeypatch.setattr(scan_engine, "MAX_SINGLE_THREAD_BYTES", 0)
    rows, queries = rng.integers(0, 3, (4000, 30)), rng.integers(0, 3, (3, 30))
    for k in 1, 20, 3000:
        assert_matches_oracle(rows, queries, Index(rows, engine="scan", n_jobs=n_jobs).query(queries, k))


def test_auto_engine_depends_on_intrinsic_dimension(rng):
    assert Index(rng.normal(size=(20_000, 24))).engine == "scan"
    assert Index(rng.normal(size=(20_000, 2)) @ rng.normal(size=(2, 24))).engine == "tree"


@pytest.mark.parametrize("engine", ENGINES)
def test_index_searches_duplicate_rows_once(rng, engine):
    rows = rng.integers(0, 2, (200_000, 2)).astype(float)
    index = Index(rows, engine=engine)
    assert len(index._initial_engine.starts) == 4 + 1
    distances, indices = index.query(None, 2)
    duplicates = np.flatnonzero((rows == rows[-1]).all(axis=1))
    assert not distances.any()
    assert indices[duplicates[[0, 1, -1]]].tolist() == duplicates[[[1, 2], [0, 2], [0, 1]]].tolist()


@pytest.mark.parametrize("k", [8, 30, 150])
def test_query_matches_oracle_with_large_small_and_tied_duplicate_groups(rng, k):
    rows = np.vstack([rng.integers(0, 6, (4000, 2)), rng.normal(20, 1, (12, 2))])
    queries = np.vstack([rng.integers(0, 12, (60, 2)) / 2, rng.normal(20, 1, (5, 2))])
    assert_matches_oracle(rows, queries, Index(rows).query(queries, k))
