"""The approximate audit of large tables. The tests lower its thresholds, so that a small table uses a spill tree."""

import numpy as np
import polars as pl
import pytest

from nearkin import AutoKNNClassifier, AutoKNNRegressor, AutoNeighbors
from nearkin.audit import spill_tree
from nearkin.audit.audit import audit_model
from nearkin.search import Index

ROW_COUNT, CORRUPTED_ROWS = 3000, np.arange(0, 200, 10)


@pytest.fixture
def use_small_leaves(monkeypatch):
    def configure(rescore_count=60):
        for name, value in {
            "MAX_EXACT_SEARCH_ROWS": 1000,
            "MAX_PRIMARY_ROWS": 300,
            "RESCORE_ROW_COUNT": rescore_count,
        }.items():
            monkeypatch.setattr(spill_tree, name, value)

    return configure


def make_clusters():
    rng = np.random.default_rng(0)
    labels = np.arange(ROW_COUNT) * 6 // ROW_COUNT
    return 4 * rng.normal(size=(6, 8))[labels] + rng.normal(size=(ROW_COUNT, 8)), labels


@pytest.mark.parametrize(
    "transform",
    [lambda X: X, lambda X: X * 0, lambda X: X.round(-1), lambda X: X**101 / 1e50, lambda X: X * (X > 9)],
    ids=["clusters", "one point", "few points", "extreme values", "mostly zero"],
)
def test_iter_leaves_partitions_primary_rows_into_bounded_leaves(use_small_leaves, transform):
    use_small_leaves()
    points = transform(make_clusters()[0])
    result = list(spill_tree.iter_leaves(points))
    assert sorted(np.concatenate([leaf.row_indices[leaf.is_primary] for leaf in result])) == list(range(ROW_COUNT))
    assert all(450 <= len(leaf.row_indices) <= 1200 and (np.diff(leaf.row_indices) > 0).all() for leaf in result)
    for rows, distances, other_rows in spill_tree.iter_leaf_neighbors(points, 3, 1):
        assert (other_rows != rows[:, None]).all()
        np.testing.assert_allclose(distances, np.linalg.norm(points[other_rows] - points[rows, None], axis=2))


@pytest.mark.parametrize("dimension_count", [8, 50])
def test_iter_leaf_neighbors_has_high_recall_at_low_intrinsic_dimension(use_small_leaves, dimension_count):
    use_small_leaves()
    rng = np.random.default_rng(0)
    points = rng.normal(size=(ROW_COUNT, 5)) @ rng.normal(size=(5, dimension_count))
    exact = Index(points).query(None, 5)[1]
    hit_count = sum(
        (result[:, :, None] == exact[rows, None]).sum()
        for rows, _, result in spill_tree.iter_leaf_neighbors(points, 5, 1)
    )
    assert hit_count > 0.97 * exact.size


@pytest.mark.parametrize("estimator", [AutoKNNClassifier, AutoKNNRegressor])
def test_approximate_model_audit_matches_exact_audit(use_small_leaves, estimator):
    X, y = make_clusters()
    y[CORRUPTED_ROWS] += 3
    X[CORRUPTED_ROWS + 1001, CORRUPTED_ROWS // 10 % 8] += 60
    X[2900:], weights = X[2800:2900], 1 + np.arange(ROW_COUNT) % 2
    model = estimator(plain=True, k=10, scale="none").fit(X, y, sample_weight=weights)
    exact, expected = model.audit(), audit_model(model.model_, np.arange(ROW_COUNT)).build_findings(10)
    use_small_leaves()
    approximate, result = model.audit(), audit_model(model.model_, np.arange(ROW_COUNT)).build_findings(10)
    assert "estimated" not in exact
    assert approximate["estimated"].sum() >= ROW_COUNT - 120
    assert set(approximate["row"][:20]) == set(CORRUPTED_ROWS)
    assert (
        set(approximate.filter("outlier")["row"]) == set(exact.filter("outlier")["row"]) >= set(CORRUPTED_ROWS + 1001)
    )
    assert [finding.text for finding in result[:-1]] == [finding.text for finding in expected]
    assert "counts may" in result[-1].text
    assert result[3] == expected[3]
    assert [row[:3] for row in result[1].rows] == [row[:3] for row in expected[1].rows]
    joined = approximate.join(exact, on="row")
    np.testing.assert_allclose(joined["remoteness"], joined["remoteness_right"], rtol=0.2)
    rescored = joined.filter(~pl.col("estimated"))
    for name, tolerance in ("predicted", 1e-9), ("remoteness", 1e-9), ("suspicion", 0.01):
        np.testing.assert_allclose(rescored[name], rescored[f"{name}_right"], atol=tolerance)


def test_approximate_table_audit_keeps_near_duplicates_and_outliers_beyond_rescore_count(use_small_leaves):
    X = make_clusters()[0].round(4)
    X[CORRUPTED_ROWS, CORRUPTED_ROWS // 10 % 8] += 60
    X[CORRUPTED_ROWS + 2001] = X[CORRUPTED_ROWS + 1] + [0.1, 0, 0, 0, 0, 0, 0, 0]
    exact = AutoNeighbors().fit(X).audit().sort("row")
    use_small_leaves(rescore_count=5)
    approximate = AutoNeighbors().fit(X).audit().sort("row")
    assert approximate["near_duplicate_of"].equals(exact["near_duplicate_of"])
    assert approximate["near_duplicate_of"].gather(CORRUPTED_ROWS + 2001).to_list() == list(CORRUPTED_ROWS + 1)
    assert approximate["outlier"].arg_true().to_list() == list(CORRUPTED_ROWS)
    assert approximate["estimated"].sum() == ROW_COUNT - 5
    first_cells = (frame["odd_cells"].gather(CORRUPTED_ROWS).str.extract(r"^(\S+) =") for frame in (approximate, exact))
    assert next(first_cells).equals(next(first_cells))


def test_audit_is_exact_for_low_dimensions_and_samples(use_small_leaves):
    use_small_leaves()
    X, y = make_clusters()
    assert "estimated" not in AutoKNNClassifier(plain=True, k=5).fit(X[:, :4], y).audit()
    model = AutoKNNClassifier(plain=True, k=5).fit(X, y).model_
    assert not audit_model(model, model.sample_row_indices(1000)).outlier_scores.is_estimated.any()


def test_rescoring_drops_pair_that_is_significant_only_within_leaf(use_small_leaves, monkeypatch):
    X = make_clusters()[0].round(4)
    X[1:6] = X[0]
    X[1:6, 0] += np.arange(1, 6) / 10  # With six such rows, this much agreement is the baseline.
    assert AutoNeighbors().fit(X).audit()["near_duplicate_of"].is_null().all()
    use_small_leaves()
    other_rows = np.arange(6, ROW_COUNT)
    leaves = [np.array([0, 1, *other_rows[:1000]]), np.array([2, 3, 4, 5, *other_rows[1000:]])]
    monkeypatch.setattr(spill_tree, "iter_leaves", lambda points: (spill_tree.Leaf(rows, rows >= 0) for rows in leaves))
    assert AutoNeighbors().fit(X).audit()["near_duplicate_of"].is_null().all()
