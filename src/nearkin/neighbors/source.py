"""The neighbor source, which holds the training rows and finds each query's neighborhood. It needs no target.

It owns row IDs, duplicate rows, ties at rank k, and adding and removing rows. `precomputed.py` has a source for
external distances, and `nearkin.dask` has one that merges the sources of many shards.

A row's *ID* is permanent. Its *index* among the current rows changes when earlier rows are removed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np

from nearkin.neighbors.neighborhoods import TIE_TOLERANCE, GroupedRows, Neighborhoods, find_kth_entry
from nearkin.runtime.jit import kernel
from nearkin.runtime.parallel import get_global_lock, resolve_thread_count
from nearkin.search import Index, Within
from nearkin.search.engines.deduplicate import (
    MIN_DEDUPLICATION_ROWS,
    DuplicateGroups,
    create_singleton_groups,
    group_duplicate_rows,
    has_many_duplicates,
)
from nearkin.search.metrics import METRIC_REGISTRY
from nearkin.search.results import Floats, Ints, KnnResult, Matrix, find_in_sorted
from nearkin.search.validation import as_row_numbers, stack_rows

Ties = Literal["fair", "first"]
TIE_POLICIES = get_args(Ties)

# Neighbors held in memory at once. More improve the engines' thread utilization; each costs 24 bytes.
BATCH_NEIGHBORS = 1 << 21

# With this many queries or more, a sample of about 128 estimates the rate of truncated ties.
MIN_TIE_SAMPLING_QUERIES = 8192

# Below this rate of truncated ties, fewer extra groups are fetched.
MAX_RARE_TIE_RATE = 0.03

# These metrics fit their parameters to the indexed rows, so the index must include the duplicates.
FITTED_METRICS = tuple(name for name, record in METRIC_REGISTRY.items() if record.fit_mapping)

# Two arrays with one row per query.
DistancesAndIndices = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class RowIdMap:
    """An immutable map from the indices of the current rows to their IDs."""

    explicit_ids: np.ndarray  # The IDs of the current rows in ascending order, except for the last `tail_count`.
    next_id: int  # The ID of the next row to be added.
    tail_count: int = 0  # This many IDs just below `next_id` are implicit, so adding rows copies no array.

    def __len__(self) -> int:
        return len(self.explicit_ids) + self.tail_count

    @cached_property
    def row_ids(self) -> np.ndarray:
        """The IDs of all current rows, in ascending order."""
        return np.append(self.explicit_ids, np.arange(self.next_id - self.tail_count, self.next_id))

    def add_rows(self, input_count: int, retained_indices: np.ndarray) -> RowIdMap:
        """Return the map after adding `input_count` rows. Those not in `retained_indices` only consume an ID."""
        if len(retained_indices) == input_count:
            return RowIdMap(self.explicit_ids, self.next_id + input_count, self.tail_count + input_count)
        return RowIdMap(np.append(self.row_ids, self.next_id + retained_indices), self.next_id + input_count)

    def remove_rows(self, row_ids: Any) -> tuple[RowIdMap, np.ndarray]:
        """Return the map after removing `row_ids`, and the previous indices of the remaining rows."""
        removed_ids = as_row_numbers(row_ids)
        removed_indices, is_present = find_in_sorted(removed_ids, self.row_ids)
        if len(unknown_ids := removed_ids[~is_present]):
            raise ValueError(f"There is no row {unknown_ids[0]} to remove: it was never added, or is removed already.")
        if len(removed_indices) == len(self):
            raise ValueError("That would remove every row. Add the new rows first, or call fit again.")
        retained_indices = np.delete(np.arange(len(self)), removed_indices)
        return RowIdMap(self.row_ids[retained_indices], self.next_id), retained_indices


EMPTY_ROW_ID_MAP = RowIdMap(np.arange(0), 0)


class NeighborSource:
    """Training rows with a lazily built index.

    Queries are either points, or a 1-D array of row indices; each such row is excluded from its own neighborhood.
    Results hold row indices, which `row_id_map` maps to IDs. Changes to the rows are deferred until a query needs them.
    """

    _grouped: GroupedRows | None
    is_approximate = False  # Whether `index_options` has a recall below 1.
    recall: float | None = None  # Of the latest k-NN search, on either index.

    def __init__(
        self,
        rows: Matrix,
        ties: str = "fair",
        sample_weights: np.ndarray | None = None,
        row_id_map: RowIdMap | None = None,
        **index_options: Any,
    ) -> None:
        """Keep `rows` without copying. After `add` or `remove`, the caller must set `sample_weights` again."""
        self.fair_ties, self.sample_weights, self.index_options = ties == "fair", sample_weights, index_options
        self.row_id_map = row_id_map or RowIdMap(EMPTY_ROW_ID_MAP.explicit_ids, rows.shape[0], rows.shape[0])
        self._chunks, self._stored_ids = [rows], self.row_id_map  # These may still include removed rows.
        self._index: Index | None = None
        self.is_approximate = index_options.get("recall") not in (None, 1)
        self._index_has_removals = False
        self._invalidate_caches()

    def add(self, rows: Matrix, input_count: int, retained_indices: np.ndarray) -> None:
        """Add `rows`, which are those at `retained_indices` of `input_count` input rows. The others consume an ID."""
        if len(retained_indices):
            if self._index is not None:
                self._index.add(rows)
            self._chunks.append(rows)
        self.row_id_map = self.row_id_map.add_rows(input_count, retained_indices)
        self._stored_ids = self._stored_ids.add_rows(input_count, retained_indices)
        self._invalidate_caches()

    def remove(self, row_ids: Any) -> np.ndarray:
        """Remove `row_ids`, and return the previous indices of the remaining rows."""
        self.row_id_map, retained_indices = self.row_id_map.remove_rows(row_ids)
        if self._index is not None:
            self._index.remove(np.delete(self._index.numbers, retained_indices))
            self._index_has_removals = True
        self._invalidate_caches()
        if len(self._stored_ids) > 2 * self.row_count:
            self.get_rows()
        return retained_indices

    def get_rows(self) -> Matrix:
        """Return the current rows as one matrix, compacting the storage if rows were added or removed."""
        with get_global_lock():
            if len(self._chunks) > 1 or len(self._stored_ids) > self.row_count:
                current_indices = np.searchsorted(self._stored_ids.row_ids, self.row_id_map.row_ids)
                self._chunks, self._stored_ids = [stack_rows(self._chunks)[current_indices]], self.row_id_map
            return self._chunks[0]

    def query(self, points: Matrix, k: int) -> DistancesAndIndices:
        """Return exactly `k` rows for each of `points`, like `Index.query`."""
        is_self_query = (
            type(points) is np.ndarray and len(points) == self.row_count and np.array_equal(points, self.get_rows())
        )
        if is_self_query and (all_pairs_result := self._search_all_pairs(self.get_index(), k)):
            return all_pairs_result
        distances, index_ids = self._query_index(self.get_index(), points, k)
        return distances, self._to_row_indices(index_ids)

    def query_radius(self, points: Matrix, radius: Any) -> Within:
        """Return the rows within `radius` of each of `points`, like `Index.query_radius`."""
        result = self.get_index().query_radius(points, radius)
        return result._replace(rows=self._to_row_indices(result.rows))

    def find_neighborhoods(self, queries: Matrix, k: int, bounds: np.ndarray | None = None) -> Iterator[Neighborhoods]:
        """Yield batches with each query's `k` nearest rows and, under fair ties, all rows tied with the k-th.

        Entries beyond a query's element of `bounds` may be left empty.
        """
        query_count, excludes_self = queries.shape[0], queries.ndim == 1
        if k > (max_k := self.row_count - excludes_self):
            raise ValueError(f"k is {k}, but only {max_k} training rows can be neighbors. Use a smaller k.")
        grouped, required_count = self.prepare_groups(np.inf if excludes_self else query_count), k + excludes_self
        index, all_pairs_result = grouped.index or self.get_index(), None

        def fetch_groups(batch: slice, fetch_count: int) -> tuple[Neighborhoods, np.ndarray]:
            """Return each query's `fetch_count` nearest groups, and the radius of its tie if truncated, else -1."""
            if all_pairs_result is not None:
                distances, group_ids = (array[grouped.groups.group_ids[queries[batch]]] for array in all_pairs_result)
            elif bounds is None:
                points = grouped.get_query_points(queries[batch])
                distances, group_ids = self.query_groups(grouped, points, fetch_count, required_count)
            else:
                distances, group_ids = index.search(queries[batch], fetch_count, bounds[batch])
            result = Within(np.arange(0, group_ids.size + 1, fetch_count), distances.ravel(), group_ids.ravel())
            neighbors = Neighborhoods(grouped, queries, np.arange(*batch.indices(query_count)), result)
            radii = np.full(len(group_ids), -1.0)
            if self.fair_ties and fetch_count < grouped.group_count:
                find_truncated_ties(neighbors.starts, neighbors.distances, neighbors.counts, k, radii)
            return neighbors, radii

        min_count, fetch_count = (
            min(required_count + extra_count * self.fair_ties, grouped.group_count)
            for extra_count in self.get_extra_group_counts(k)
        )
        if min_count < fetch_count and query_count >= MIN_TIE_SAMPLING_QUERIES:
            _, sample_radii = fetch_groups(np.s_[:: query_count // 128], min_count)
            fetch_count = min_count if np.mean(sample_radii >= 0) < MAX_RARE_TIE_RATE else fetch_count
        if excludes_self and query_count == self.row_count and index is not None:
            all_pairs_result = self._search_all_pairs(index, fetch_count)
        for batch in self._split_batches(query_count, BATCH_NEIGHBORS // fetch_count + 1):
            neighbors, radii = fetch_groups(batch, fetch_count)
            if (is_truncated := radii >= 0).any():
                yield from self._search_radii(
                    grouped, queries, neighbors.query_indices[is_truncated], radii[is_truncated]
                )
                neighbors = neighbors.take(np.flatnonzero(~is_truncated))
            yield neighbors

    def get_extra_group_counts(self, k: int) -> tuple[int, int]:
        """Return how many groups to fetch beyond `k` to find the end of a tie: if ties are rare, and otherwise.

        More slow every search slightly; fewer send more ties to a second, exact search. An approximate index estimates
        its recall again for each neighbor count, so for it both counts are equal.
        """
        default_count = 3 + k // 4
        return default_count if self.is_approximate else 1 + k // 16, default_count

    def find_radius_neighborhoods(self, queries: Matrix, radius: Any) -> Iterator[Neighborhoods]:
        """Yield batches with the rows within `radius` of each query."""
        query_count = queries.shape[0]
        grouped = self.prepare_groups(np.inf if queries.ndim == 1 else query_count)
        return self._search_radii(grouped, queries, np.arange(query_count), np.full(query_count, radius))

    def build_neighborhoods(self, queries: Matrix, result: Within) -> Neighborhoods:
        """Return neighborhoods of exactly the row indices in `result`, which need not be sorted by distance."""
        query_indices = np.arange(len(result.starts) - 1)
        order = np.lexsort([result.distances, np.repeat(query_indices, np.diff(result.starts))])
        result = Within(result.starts, result.distances[order], result.rows[order])
        return Neighborhoods(self._ungrouped, queries, query_indices, result)

    def prepare_groups(self, query_count: float = np.inf) -> GroupedRows:
        """Index the rows and group identical ones. After a change, grouping waits for a large enough `query_count`."""
        grouped, is_large_batch = self._grouped, query_count * query_count >= self.row_count
        if grouped is not None and (grouped.points is not None or not is_large_batch):
            return grouped
        points, groups = self.get_rows() if is_large_batch else None, create_singleton_groups(self.row_count)
        if is_large_batch and self._should_group_rows(points):
            groups = group_duplicate_rows(points, resolve_thread_count(self.index_options.get("n_jobs")))
        grouped = self._create_grouped_rows(groups, points)
        if groups.has_duplicates:
            grouped.index = Index(self.get_rows()[groups.representative_indices], **self.index_options)
            grouped.sizes = groups.sizes.astype(np.float64)
            grouped.group_weights = (
                None if self.sample_weights is None else np.bincount(groups.group_ids, self.sample_weights)
            )
        else:
            self.get_index()
        self._grouped = grouped
        return grouped

    def query_groups(self, grouped: GroupedRows, points: Matrix, k: int, required_count: int) -> DistancesAndIndices:
        """Return the `k` nearest groups of each of `points`. Distances after `required_count` may be infinite."""
        if grouped.index is not None:
            return self._query_index(grouped.index, points, k)
        distances, index_ids = self._query_index(self.get_index(), points, k)
        return distances, self._to_row_indices(index_ids)

    def get_index(self) -> Any:
        """Return the index over all rows, building it on first use."""
        if self._index is None:
            self._index = Index(self.get_rows(), **self.index_options)
        return self._index

    def __getstate__(self) -> dict[str, Any]:
        self.get_rows()  # compacts the storage, so that no removed row is pickled
        return self.__dict__

    @cached_property
    def _ungrouped(self) -> GroupedRows:
        return self._create_grouped_rows(create_singleton_groups(self.row_count), self.get_rows())

    def _create_grouped_rows(self, groups: DuplicateGroups, points: Matrix) -> GroupedRows:
        weights = self.sample_weights
        return GroupedRows(
            groups=groups, fair_ties=self.fair_ties, points=points, sample_weights=weights, group_weights=weights
        )

    def _query_index(self, index: Index, points: Matrix, k: int) -> DistancesAndIndices:
        result = index.query(points, k)
        self.recall = index.recall_
        return result

    def _search_all_pairs(self, index: Index, k: int) -> KnnResult | None:
        if (result := index.search_all_pairs(k)) is not None:
            self.recall = index.recall_
        return result

    def _split_batches(self, query_count: int, batch_size: int) -> list[slice]:
        """Return the batches' slices. An approximate index calibrates on the first batch, so its slices are strided."""
        starts = range(0, query_count or 1, batch_size)
        if self.is_approximate:
            return [slice(offset, None, len(starts)) for offset in range(len(starts))]
        return [slice(start, start + batch_size) for start in starts]

    def _should_group_rows(self, points: Matrix) -> bool:
        """Return whether to group identical `points`: under fair ties, if there are enough duplicates to matter."""
        can_group = self.fair_ties and self.index_options.get("metric") not in FITTED_METRICS
        return can_group and (self.row_count < MIN_DEDUPLICATION_ROWS or has_many_duplicates(points))

    def _search_radii(
        self, grouped: GroupedRows, queries: Matrix, query_indices: np.ndarray, radii: np.ndarray
    ) -> Iterator[Neighborhoods]:
        # A radius may contain every group. The first batch allows for that; later ones grow while results stay small.
        start, batch_size = 0, BATCH_NEIGHBORS // grouped.group_count + 1
        while start < len(query_indices):
            batch = slice(start, start + batch_size)
            points = grouped.get_query_points(queries[query_indices[batch]])
            result = (grouped.index or self).query_radius(points, radii[batch])
            yield Neighborhoods(grouped, queries, query_indices[batch], result)
            start += batch_size
            batch_size = min(8 * batch_size, BATCH_NEIGHBORS // int(np.diff(result.starts).max(initial=1)) + 1)

    def _to_row_indices(self, index_ids: np.ndarray) -> np.ndarray:
        """Convert the index's own row IDs to row indices. They are equal until a row is removed from the index."""
        return np.searchsorted(self._index_ids, index_ids) if self._index_has_removals else index_ids

    @cached_property
    def _index_ids(self) -> np.ndarray:
        return np.asarray(self.get_index().numbers)

    def _invalidate_caches(self) -> None:
        self.row_count, self._grouped = len(self.row_id_map), None
        vars(self).pop("_index_ids", None)
        vars(self).pop("_ungrouped", None)


@kernel
def find_truncated_ties(starts: Ints, distances: Floats, counts: Floats, k: int, radii: Floats) -> bool:
    """Return whether any query's tie at rank `k` may extend past its last entry.

    `radii` receives the radius that contains the tie for such a query, and -1 for any other.
    """
    any_truncated = False
    for query in range(len(radii)):
        radius = distances[find_kth_entry(counts, starts[query], k)] * (1 + TIE_TOLERANCE)
        is_truncated = distances[starts[query + 1] - 1] <= radius < np.inf
        radii[query] = radius if is_truncated else -1.0
        any_truncated |= is_truncated
    return any_truncated
