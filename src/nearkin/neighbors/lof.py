"""The local outlier factor of Breunig, Kriegel, Ng and Sander (2000): the density of a row's neighbors over its own.

A row's *k-distance* is the distance to its k-th neighbor. The *reachability distance* to a row is the larger of its
distance and its k-distance. A row's density is the inverse of its mean reachability distance to its neighbors.

More than k identical rows have a k-distance of 0 and so an infinite density, which would make every nearby row an
outlier. As the paper suggests, duplicates are then ignored: such a *duplicate group* gets the distance to the k-th row
that differs from it. That changes the factor only of rows with such a group among their neighbors.
"""

from typing import NamedTuple

import numpy as np

from nearkin.neighbors.source import NeighborSource
from nearkin.search.results import Floats, Ints
from nearkin.search.validation import is_sparse

# scikit-learn adds this to every mean reachability distance, so it is needed for identical factors.
REACHABILITY_EPSILON = 1e-10


class Densities(NamedTuple):
    """The k-distances and local reachability densities of the training rows."""

    k_distances: Floats
    densities: Floats

    @classmethod
    def from_neighbors(cls, distances: Floats, neighbors: Ints, k_distances: Floats) -> Densities:
        return cls(k_distances, 1 / _compute_mean_reachability(distances, neighbors, k_distances))

    def compute_factors(self, distances: Floats, neighbors: Ints) -> Floats:
        """Return each query's local outlier factor, from the `distances` to its nearest training rows `neighbors`."""
        mean_densities: Floats = self.densities[neighbors].mean(axis=1)
        return mean_densities * _compute_mean_reachability(distances, neighbors, self.k_distances)


class OutlierFactors(NamedTuple):
    """The training rows' densities with duplicates counted and, if any k-distance is 0, with duplicates ignored."""

    with_duplicates: Densities
    without_duplicates: Densities | None

    @classmethod
    def fit(cls, source: NeighborSource, distances: Floats, neighbors: Ints) -> OutlierFactors:
        """Fit to the `distances` and indices `neighbors` of the k nearest other rows of each row of `source`."""
        k_distances = distances[:, -1].copy()
        with_duplicates = Densities.from_neighbors(distances, neighbors, k_distances)
        duplicates = np.flatnonzero(k_distances == 0)
        if not len(duplicates):
            return cls(with_duplicates, None)
        # Equidistant neighbors are ordered by row index, so this minimum is the first row of each duplicate group.
        representatives, group_ids = np.unique(np.minimum(duplicates, neighbors[duplicates, 0]), return_inverse=True)
        default = np.median(k_distances[k_distances > 0]) if len(duplicates) < len(k_distances) else 1.0
        k_distances = k_distances.copy()
        k_distances[duplicates] = _find_nonzero_k_distances(source, representatives, distances.shape[1], default)[
            group_ids
        ]
        return cls(with_duplicates, Densities.from_neighbors(distances, neighbors, k_distances))

    def compute_factors(self, distances: Floats, neighbors: Ints) -> Floats:
        """Return each query's local outlier factor, ignoring duplicates if one of its `neighbors` has k-distance 0."""
        factors = self.with_duplicates.compute_factors(distances, neighbors)
        if self.without_duplicates is not None:
            is_affected = (self.with_duplicates.k_distances == 0)[neighbors].any(axis=1)
            factors[is_affected] = self.without_duplicates.compute_factors(
                distances[is_affected], neighbors[is_affected]
            )
        return factors


def _compute_mean_reachability(distances: Floats, neighbors: Ints, k_distances: Floats) -> Floats:
    reachability = k_distances[neighbors]
    return np.asarray(np.maximum(reachability, distances, out=reachability).mean(axis=1) + REACHABILITY_EPSILON)


def _find_nonzero_k_distances(source: NeighborSource, row_indices: Ints, k: int, default: float) -> Floats:
    """Return the distance from each of `row_indices` to the `k`-th row that differs, or `default` if none is found."""
    is_graph = source.index_options.get("metric") == "precomputed" and is_sparse(source.get_rows())
    k_distances, pending, fetch_count = np.full(len(row_indices), default), np.arange(len(row_indices)), k
    while len(pending):  # `fetch_count` grows geometrically, so the cost is a small multiple of the group's size.
        fetch_count, points = min(4 * fetch_count, source.row_count), source.get_rows()[row_indices[pending]]
        if is_graph:
            distances, _ = source.query_groups(source.prepare_groups(), points, fetch_count, 0)
        else:
            distances, _ = source.query(points, fetch_count)
        zero_counts, finite_counts = (distances == 0).sum(axis=1), np.isfinite(distances).sum(axis=1)
        nonzero_counts, indices = finite_counts - zero_counts, np.arange(len(pending))
        first, kth = (distances[indices, np.minimum(zero_counts + rank, finite_counts - 1)] for rank in (0, k - 1))
        # If all but fewer than k rows are identical, those few are outliers, and fewer of them get larger factors.
        radii = np.where((nonzero_counts < k) & (finite_counts == source.row_count), first * nonzero_counts / k, kth)
        k_distances[pending[nonzero_counts > 0]] = radii[nonzero_counts > 0]
        pending = pending[(nonzero_counts < k) & (finite_counts == fetch_count) & (fetch_count < source.row_count)]
    return k_distances
