"""The kd-tree engine's fallback to a scan."""

import numpy as np
from search_oracle import find_nearest

from nearkin import Index


def has_used_scan(index: Index):
    return "_scan_engine" in vars(index._initial_engine)


def test_search_falls_back_to_scan_when_tree_cannot_prune():
    rng = np.random.default_rng(0)
    rows = np.eye(64)[rng.integers(32, size=20_000)] + 1e-3 * rng.normal(size=(20_000, 64))
    index = Index(rows)
    assert index.engine == "tree"
    index.query(rows[:300], 3)
    assert not has_used_scan(index)
    out_of_distribution = np.eye(64)[rng.integers(32, 64, size=300)]
    distances, row_indices = index.query(out_of_distribution, 3)
    assert has_used_scan(index)
    expected_distances, expected_indices = find_nearest(rows, out_of_distribution[:10], 3, "euclidean")
    assert np.array_equal(distances[:10], expected_distances)
    assert np.array_equal(row_indices[:10], expected_indices)


def test_self_search_falls_back_to_scan_for_large_k():
    rng = np.random.default_rng(0)
    rows = np.eye(64)[rng.integers(64, size=12_000)] + 1e-3 * rng.normal(size=(12_000, 64))
    index, tree_index = Index(rows), Index(rows, engine="tree")
    assert index.engine == "tree"
    for k, expects_scan in (2, False), (220, True):
        assert np.array_equal(index.query(None, k), tree_index.query(None, k))
        assert has_used_scan(index) == expects_scan
