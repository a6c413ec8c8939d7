"""A neighbor source for external distances: a dense matrix, a sparse graph, or a callable metric."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nearkin.neighbors.source import DistancesAndIndices, NeighborSource
from nearkin.search import Within
from nearkin.search.engines.brute_force import select_k_smallest
from nearkin.search.results import KnnResult, Matrix
from nearkin.search.topk import copy_without_self
from nearkin.search.validation import MAX_VALUE, is_sparse

# Distances held in memory at once.
BLOCK_DISTANCES = 1 << 22


class PrecomputedSource(NeighborSource):
    """A source whose `metric` is a function from queries and rows to their pairwise distances, or "precomputed".

    With "precomputed", a query is its vector of distances to all rows ever added, including removed ones.
    """

    def query(self, points: Matrix, k: int) -> DistancesAndIndices:
        if points is not None:
            return self.query_groups(None, points, k, k)
        result = KnnResult.empty(self.row_count, k)
        copy_without_self(KnnResult(*self.query(self.get_rows(), k + 1)), np.arange(self.row_count), result, 1)
        return result

    def query_groups(self, grouped: object, points: Matrix, k: int, required_count: int) -> DistancesAndIndices:
        """Return the `k` nearest rows, since each row is its own group."""
        self.recall = 1.0
        parts = [
            _query_graph(block, k, required_count) if is_sparse(block) else select_k_smallest(block, k)
            for block in self._iter_distance_blocks(points)
        ]
        return np.concatenate([part.distances for part in parts]), np.concatenate([part.rows for part in parts])

    def query_radius(self, points: Matrix, radius: Any) -> Within:
        queries = self.get_rows() if points is None else points
        radii, parts, offset = np.broadcast_to(radius, queries.shape[0]), [], 0
        for block in self._iter_distance_blocks(queries):
            block_radii = radii[offset : offset + block.shape[0]]
            query_indices, row_indices, distances = _list_sorted_entries(block, block_radii)
            keep_mask = distances <= block_radii[query_indices]
            if points is None:
                keep_mask &= row_indices != query_indices + offset
            parts.append((query_indices[keep_mask] + offset, distances[keep_mask], row_indices[keep_mask]))
            offset += block.shape[0]
        query_indices, distances, row_indices = map(np.concatenate, zip(*parts, strict=True))
        return Within(np.searchsorted(query_indices, np.arange(offset + 1)), distances, row_indices)

    def get_index(self) -> None:
        """Return None, since this source has no index."""

    def __getstate__(self) -> dict[str, Any]:
        state, distances = super().__getstate__(), self.get_rows()
        if self.index_options["metric"] != "precomputed" or distances.shape[1] == self.row_count:
            return state
        # The columns of removed rows still hold the distances to those rows, which must not be pickled.
        distances, is_removed = distances.copy(), ~np.isin(np.arange(distances.shape[1]), self.row_id_map.row_ids)
        if is_sparse(distances):
            distances.data[is_removed[distances.indices]] = 0
        else:
            distances[:, is_removed] = 0
        state = state | {"_chunks": [distances], "_grouped": None}
        state.pop("_ungrouped", None)
        return state

    def _should_group_rows(self, points: Matrix) -> bool:
        return False

    def _iter_distance_blocks(self, queries: Matrix) -> Iterator[Matrix]:
        """Yield the distances from consecutive blocks of `queries` to the current rows."""
        metric, block_size = self.index_options["metric"], BLOCK_DISTANCES // self.row_count + 1
        if metric == "precomputed" and is_sparse(queries):
            block_size = queries.shape[0]
        for start in range(0, queries.shape[0], block_size):
            block = queries[start : start + block_size]
            if metric == "precomputed":
                yield block if block.shape[1] == self.row_count else block[:, self.row_id_map.row_ids]
            else:  # Two rows that share no column have a NaN distance, and rank last.
                yield np.nan_to_num(metric(block, self.get_rows()).astype(np.float64), nan=MAX_VALUE, posinf=MAX_VALUE)


def _list_sorted_entries(block: Matrix, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return query indices, row indices and distances, sorted by (query, distance, row).

    A sparse `block` gives all its stored entries, and a dense one the entries within `radii`.
    """
    if is_sparse(block):
        query_indices = np.repeat(np.arange(len(radii)), np.diff(block.indptr))
        row_indices, distances = block.indices, block.data
    else:
        query_indices, row_indices = np.nonzero(block <= radii[:, None])
        distances = block[query_indices, row_indices]
    order = np.lexsort([row_indices, distances, query_indices])
    return query_indices[order], row_indices[order].astype(np.int64), distances[order].astype(np.float64)


def _query_graph(graph: Matrix, k: int, required_count: int) -> KnnResult:
    """Return the `k` nearest stored entries of each row of `graph`, which must have at least `required_count`."""
    if (min_count := np.diff(graph.indptr).min()) < required_count:
        raise ValueError(
            f"{required_count} neighbors per samples are required, but some samples have only {min_count} in the "
            "precomputed graph. Lower n_neighbors, or recompute the graph with more neighbors."
        )
    query_indices, row_indices, distances = _list_sorted_entries(graph, np.empty(graph.shape[0]))
    ranks = np.arange(len(query_indices)) - graph.indptr[query_indices]
    keep_mask = ranks < k
    result = KnnResult(np.full((graph.shape[0], k), np.inf), np.zeros((graph.shape[0], k), np.int64))
    slots = query_indices[keep_mask], ranks[keep_mask]
    result.distances[slots], result.rows[slots] = distances[keep_mask], row_indices[keep_mask]
    return result
