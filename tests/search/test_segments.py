"""`Index.add` and `Index.remove`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array

from nearkin import Index
from nearkin.search import index as index_module

CASES = [
    *((metric, 3, np.asarray) for metric in ("euclidean", "cosine", "mahalanobis", "hamming", "jaccard", "canberra")),
    *((metric, 40, np.asarray) for metric in ("euclidean", "manhattan", "cosine", "correlation", "seuclidean")),
    *((metric, 12, csr_array) for metric in ("euclidean", "cosine", "correlation")),
    ("haversine", 2, np.asarray),
]


@pytest.mark.parametrize(("metric", "column_count", "convert"), CASES)
def test_query_after_add_and_remove_matches_rebuilt_index(metric, column_count, convert):
    rng = np.random.default_rng(column_count)

    def generate_rows(row_count):
        return rng.integers(0, 3, (row_count, column_count)) * (rng.random((row_count, 1)) < 0.95) / 3

    rows, queries, engine = generate_rows(600), convert(generate_rows(6)), "scan" if column_count == 40 else "auto"
    index, live_numbers = Index(convert(rows), metric, engine=engine), np.arange(600)
    for step in range(24):
        if rng.random() < 0.5:
            new_rows = generate_rows(rng.choice([1, 3, 70]))
            assert_array_equal(numbers := index.add(convert(new_rows)), len(rows) + np.arange(len(new_rows)))
            rows, live_numbers = np.vstack([rows, new_rows]), np.append(live_numbers, numbers)
        else:  # Remove the neighbors of a query, so that the search must skip removed rows.
            query = generate_rows(1) if step % 2 else np.zeros((1, column_count))
            removed = Index(rows[live_numbers]).query(query, rng.choice([1, 40]))[1][0]
            index.remove(live_numbers[removed])
            live_numbers = np.delete(live_numbers, removed)
        if step % 3 == 2:
            continue
        rebuilt, Q = Index(convert(rows[live_numbers]), metric), None if step % 11 == 10 else queries
        (distances, numbers), (expected_distances, expected_indices) = index.query(Q, 7), rebuilt.query(Q, 7)
        assert_array_equal(numbers, live_numbers[expected_indices])
        assert_array_equal(distances, expected_distances)
        radii = distances[:, 3]
        assert_array_equal(index.query_radius(Q, radii).rows, live_numbers[rebuilt.query_radius(Q, radii).rows])
        assert_array_equal(index.numbers, live_numbers)


def test_add_of_single_rows_has_low_amortized_rebuild_cost(monkeypatch):
    rows, build_sizes, build = np.random.default_rng(0).random((20_400, 3)), [], index_module.build_engine
    index = Index(rows[:20_000])
    monkeypatch.setattr(
        index_module, "build_engine", lambda rows, *args: build_sizes.append(len(rows)) or build(rows, *args)
    )
    for number in range(20_000, 20_400):
        index.add(rows[[number]])
        index.remove(number - 20_000)
        assert index.query(rows[[number]])[1] == number
    assert sum(build_sizes) < 20 * 400


def test_invalid_add_or_remove_leaves_index_unchanged():
    index = Index([[0.0], [1], [2]])
    index.remove(1)
    for numbers, message in [([0, 1], "no row 1"), (3, "no row 3"), (-1, "no row -1"), ([True, False], "numbers")]:
        with pytest.raises(ValueError, match=message):
            index.remove(numbers)
    for rows, message in [([[1, 2]], "2 columns"), ([[np.nan]], "NaN")]:
        with pytest.raises(ValueError, match=message):
            index.add(rows)
    assert index.query([[0.9]], 2)[1].tolist() == [[0, 2]]
    index.remove([0, 2])
    with pytest.raises(ValueError, match="above the number"):
        index.query([[0]])
    assert index.add([[5]]) == 3
    assert index.query([[0]]) == (5, 3)


def test_pickle_omits_removed_rows():
    rows = np.random.default_rng(0).random((100, 1))
    index = Index(rows)
    index.remove(7)
    pickled = pickle.dumps(index)
    assert rows[8].tobytes() in pickled
    assert rows[7].tobytes() not in pickled
    assert pickle.loads(pickled).query(rows[[8]])[1] == 8
