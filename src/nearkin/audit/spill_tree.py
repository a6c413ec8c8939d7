"""Approximate all-rows neighbor search with a spill tree, which avoids the quadratic cost of exact search.

The rows are split recursively by 2-means. Each node has its *primary* rows, which partition the table, and *spill*
rows: the nearest rows on the other side of its split hyperplanes. A row is searched only in the leaf where it is
primary. The results are estimates, so callers search again, among all rows, for the rows with the highest scores.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nearkin.search import Index
from nearkin.search.engines.kdtree.cost_model import MAX_LOW_DIMENSION_COLUMNS

# Up to this row count, exact search is barely slower than the spill tree.
MAX_EXACT_SEARCH_ROWS = 30_000

# Primary rows per leaf, and spill rows per primary row. Larger values raise recall and cost time.
MAX_PRIMARY_ROWS, SPILL_FACTOR = 2000, 3

# Rows that are scored again exactly, per type of finding. Each costs a search of all rows.
RESCORE_ROW_COUNT = 1000

# The sample size and the 2-means iterations of one split, and the minimum fraction of the rows on each of its sides.
SPLIT_SAMPLE_ROWS, SPLIT_ITERATIONS, MIN_SPLIT_FRACTION = 500, 5, 0.2


class Leaf(NamedTuple):
    row_indices: np.ndarray  # Ascending.
    is_primary: np.ndarray  # Every row is primary in exactly one leaf.


def should_use_spill_tree(distinct_row_count: int, dimension_count: int) -> bool:
    """Return whether a spill tree beats exact search. In low dimensions, a kd-tree is as fast, and exact."""
    return distinct_row_count > MAX_EXACT_SEARCH_ROWS and dimension_count > MAX_LOW_DIMENSION_COLUMNS


def select_rescore_candidates(scores: np.ndarray) -> np.ndarray:
    """Return the indices of the `RESCORE_ROW_COUNT` highest `scores`."""
    return np.argsort(-scores, kind="stable")[:RESCORE_ROW_COUNT]


def iter_leaves(points: np.ndarray) -> Iterator[Leaf]:
    """Build a spill tree over `points`, and yield its leaves."""
    # After shuffling, any prefix of a node is a random sample, and ties do not depend on the order of the table.
    shuffled = np.random.default_rng(0).permutation(len(points))
    # Each node is (primary rows, spill rows, squared distance from each spill row to the node's region).
    stack = [(shuffled, shuffled[:0], np.zeros(0))]
    while stack:
        primary, spill, spill_distances = stack.pop()
        if len(primary) <= MAX_PRIMARY_ROWS:
            rows = np.append(primary, spill)
            yield Leaf(np.sort(rows), np.argsort(rows) < len(primary))
            continue
        normal, midpoint = _fit_split(points[primary[:SPLIT_SAMPLE_ROWS]])
        projections, spill_projections = (
            np.einsum("ij,j->i", points.take(rows, axis=0), normal) for rows in (primary, spill)
        )
        threshold = np.clip(
            midpoint, *np.quantile(projections[:SPLIT_SAMPLE_ROWS], [MIN_SPLIT_FRACTION, 1 - MIN_SPLIT_FRACTION])
        )
        is_lower = np.where(projections == threshold, np.arange(len(primary)) % 2, projections < threshold).astype(bool)
        for sign, is_inside in (1, is_lower), (-1, ~is_lower):
            rows = np.append(primary[~is_inside], spill)
            margins = np.maximum(sign * (spill_projections - threshold), 0)
            distances = np.append((projections[~is_inside] - threshold) ** 2, spill_distances + margins**2)
            nearest = _select_smallest(distances, SPILL_FACTOR * max(int(is_inside.sum()), MAX_PRIMARY_ROWS // 2))
            stack.append((primary[is_inside], rows[nearest], distances[nearest]))


def iter_leaf_neighbors(
    points: np.ndarray, k: int, n_jobs: int | None
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each leaf's primary rows, with the distances and indices of their `k` nearest other `points` in it."""
    for rows, is_primary in iter_leaves(points):
        distances, neighbors = find_neighbors_without_self(points[rows], np.flatnonzero(is_primary), k, n_jobs)
        yield rows[is_primary], distances, rows[neighbors]


def find_neighbors_without_self(
    points: np.ndarray, rows: np.ndarray, k: int, n_jobs: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances and indices of the `k` nearest other `points` of each of `points[rows]`."""
    return drop_self_neighbors(*Index(points, engine="scan", n_jobs=n_jobs).query(points[rows], k + 1), rows)


def drop_self_neighbors(
    distances: np.ndarray, indices: np.ndarray, self_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `distances` and `indices` without each query's own row, or without its last neighbor if that is absent."""
    is_other = indices != self_indices[:, None]
    is_other[is_other.all(axis=1), -1] = False  # Duplicates with lower indices can displace the query's own row.
    k = indices.shape[1] - 1
    return distances[is_other].reshape(-1, k), indices[is_other].reshape(-1, k)


def _fit_split(points: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the unit normal and the offset of the 2-means hyperplane of `points`.

    Distances from the median are clipped first, so that outliers do not determine the split.
    """
    center = np.median(points, axis=0)
    norms = np.linalg.norm(points - center, axis=1, keepdims=True)
    points = (points - center) * np.minimum(np.quantile(norms, 0.75) / np.maximum(norms, 1e-150), 1)
    lower_mean, upper_mean = points.mean(axis=0), points[0]
    for _ in range(SPLIT_ITERATIONS):
        projections = np.einsum("ij,j->i", points - (lower_mean + upper_mean) / 2, upper_mean - lower_mean)
        if projections.min() < 0 < projections.max():
            lower_mean, upper_mean = points[projections <= 0].mean(axis=0), points[projections > 0].mean(axis=0)
    normal = (upper_mean - lower_mean) / max(np.linalg.norm(upper_mean - lower_mean), 1e-150)
    return normal, float(np.sum((center + (lower_mean + upper_mean) / 2) * normal))


def _select_smallest(values: np.ndarray, k: int) -> np.ndarray:
    """Return the ascending indices of the `k` smallest `values`. Unlike in `argpartition`, lower indices win ties."""
    if len(values) <= k:
        return np.arange(len(values))
    threshold = np.partition(values, k)[k]
    is_selected = values < threshold
    is_selected[np.flatnonzero(values == threshold)[: k - np.count_nonzero(is_selected)]] = True
    return np.flatnonzero(is_selected)
