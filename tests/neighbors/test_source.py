"""Ties, duplicate rows and row IDs in the neighbor source, and the votes that result."""

import numpy as np
import pytest
import vote_oracle
from numpy.testing import assert_allclose, assert_array_equal

from nearkin import KNeighborsClassifier, KNeighborsRegressor
from nearkin.neighbors import neighborhoods, source
from nearkin.neighbors.source import NeighborSource


def generate_tied_case(seed):
    """Return (X, y, Q, k, step) with few distinct values, so that duplicates, tied distances and tied votes occur."""
    rng = np.random.default_rng(seed)
    row_count, column_count, level_count = rng.integers(3, 70), rng.integers(1, 6), rng.integers(2, 5)
    step = rng.choice([1.0, 0.1])  # Multiples of 0.1 tie only up to rounding error.
    X, Q = (rng.integers(level_count, size=(count, column_count)) * step for count in (row_count, 12))
    y = rng.integers(rng.integers(1, 5), size=row_count)
    return X, y, None if seed % 3 == 0 else Q, int(rng.integers(1, min(row_count, 12))), step


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("ties", ["fair", "first"])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_predict_matches_oracle(weights, ties, metric):
    options = {"weights": weights, "ties": ties, "metric": metric}
    for seed in range(40):
        X, y, Q, k, step = generate_tied_case(seed)
        if ties == "first" and step != 1:
            continue  # The last bit of a distance decides the order, and the oracle sums in a different order.
        labels, probabilities = vote_oracle.classify(X, y, Q, k, **options)
        classifier = KNeighborsClassifier(k, **options).fit(X, y)
        assert_allclose(classifier.predict_proba(Q), probabilities, atol=1e-12, err_msg=f"seed {seed}")
        assert_array_equal(classifier.predict(Q), labels, err_msg=f"seed {seed}")
        assert_array_equal(classifier.classes_[classifier.predict_proba(Q).argmax(axis=1)], labels)

        targets = np.random.default_rng(seed).normal(size=len(X))
        predicted = KNeighborsRegressor(k, **options).fit(X, targets).predict(Q)
        assert_allclose(predicted, vote_oracle.regress(X, targets, Q, k, **options), atol=1e-12, err_msg=f"seed {seed}")


@pytest.mark.parametrize("seed", range(12))
def test_predict_proba_is_independent_of_batch_size(seed, monkeypatch):
    X, y, Q, k, _ = generate_tied_case(seed)
    model = KNeighborsClassifier(k).fit(X, y)
    expected = model.predict_proba(Q)
    monkeypatch.setattr(source, "BATCH_NEIGHBORS", 60)
    monkeypatch.setattr(neighborhoods, "BLOCK_VALUES", 20)
    assert_array_equal(model.predict_proba(Q), expected)


@pytest.mark.parametrize("seed", [1, 2, 4, 5, 7, 8])
def test_fair_ties_are_independent_of_row_order(seed):
    X, y, Q, k, _ = generate_tied_case(seed)
    model, reversed_model = KNeighborsClassifier(k).fit(X, y), KNeighborsClassifier(k).fit(X[::-1], y[::-1])
    assert_array_equal(model.predict(Q), reversed_model.predict(Q))
    assert_allclose(model.predict_proba(Q), reversed_model.predict_proba(Q), atol=1e-14)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_fair_ties_split_one_slot_between_equidistant_rows(order):
    model = KNeighborsClassifier(1).fit(np.array([[-1], [1]])[order], np.array(["a", "b"])[order])
    assert_allclose(model.predict_proba([[0]]), [[0.5, 0.5]])
    assert model.predict([[0]]) == ["a"]


@pytest.mark.parametrize("column_count", [2, 64])
def test_fair_ties_split_slots_among_duplicate_rows(column_count):
    model = KNeighborsClassifier(5).fit(np.ones((100, column_count)), [0] * 10 + [1] * 90)
    assert_allclose(model.predict_proba(np.ones((1, column_count))), [[0.1, 0.9]])


def test_fair_ties_include_all_of_many_distinct_equidistant_rows():
    model = KNeighborsClassifier(3).fit(np.eye(100), [0] * 10 + [1] * 90)
    assert_allclose(model.predict_proba(np.zeros((1, 100))), [[0.1, 0.9]])


def test_leave_one_out_returns_duplicate_rows_as_one_entry():
    row_count = 200_000
    X = np.zeros((row_count, 2))
    assert (
        sum(len(batch.distances) for batch in NeighborSource(X).find_neighborhoods(np.arange(row_count), 5))
        == row_count
    )
    y = np.arange(row_count, dtype=float)
    assert_allclose(KNeighborsRegressor(5).fit(X, y).predict(None), (y.sum() - y) / (row_count - 1))


def test_source_keeps_row_ids_after_add_and_remove():
    neighbor_source = NeighborSource(np.array([[0.0], [1], [2]]))
    neighbor_source.add(np.array([[2.0], [9]]), 3, np.array([0, 2]))
    assert neighbor_source.remove([1]).tolist() == [0, 2, 3, 4]
    _, row_indices = neighbor_source.query(np.array([[8.0]]), 4)
    assert neighbor_source.row_id_map.row_ids[row_indices].tolist() == [[5, 2, 3, 0]]
    (neighbors,) = neighbor_source.find_neighborhoods(np.arange(4), 1)
    assert neighbors.distances.reshape(4, 3)[1].tolist() == [0, 2, 7]
    assert neighbors.count_rows().tolist() == [3] * 4


@pytest.mark.parametrize("far_label", ["a", "z"])
def test_tied_vote_selects_class_of_nearest_row_for_any_label_order(far_label):
    assert KNeighborsClassifier(2).fit([[1], [9]], ["b", far_label]).predict([[0]]) == ["b"]


def test_ties_first_selects_earlier_row_and_first_class():
    assert KNeighborsClassifier(1, ties="first").fit([[1], [-1]], ["b", "a"]).predict([[0]]) == ["b"]
    assert KNeighborsClassifier(2, ties="first").fit([[1], [9]], ["b", "a"]).predict([[0]]) == ["a"]


def test_leave_one_out_excludes_row_but_not_its_duplicates():
    assert_allclose(KNeighborsRegressor(1).fit([[0], [0], [0]], [0, 10, 20]).predict(None), [15, 10, 5])


def test_distance_weighting_gives_all_weight_to_exact_matches():
    assert KNeighborsRegressor(3, weights="distance").fit([[0], [0], [1]], [2, 4, 100]).predict([[0]]) == [3]


def test_distance_weighting_does_not_overflow_on_subnormal_distances():
    model = KNeighborsRegressor(2, weights="distance", metric="manhattan").fit([[1e-320], [3e-320]], [0, 4])
    assert_allclose(model.predict([[0]]), [1], rtol=1e-3)
