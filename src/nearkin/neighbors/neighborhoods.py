"""The records passed between a neighbor source, a weighting and aggregation, and parallel mapping over them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nearkin.preprocessing.encoder import Points
from nearkin.runtime.jit import inline
from nearkin.runtime.parallel import resolve_thread_count, run_blocks
from nearkin.search import Index
from nearkin.search.engines.deduplicate import DuplicateGroups
from nearkin.search.results import Matrix, Within, allocate_aligned, concatenate_ranges
from nearkin.search.validation import is_sparse

# A local linear fit has a slope along at most this many coordinates, those of largest variance. Its cost is quadratic.
MAX_AXES = 16

# Up to this many groups of a larger table are projected on every call. For more, all groups are projected and cached.
MAX_UNCACHED_GROUPS = 4096

# Distances within this relative tolerance are tied. Scaling spreads an exact tie over a few units in the last place.
TIE_TOLERANCE = 1e-9

# Neighbors plus outputs in one block of queries. A smaller block stays in cache from one weighting to the next; a
# larger one amortizes the call overhead.
BLOCK_VALUES = 1 << 16

# `Neighborhoods.self_indices` for queries that are not training rows.
NO_SELF_INDICES = np.arange(0)


class LocalFitAxes(NamedTuple):
    """The coordinates along which a local linear fit has a slope, and their scale factors."""

    coordinates: np.ndarray
    scales: np.ndarray

    @classmethod
    def fit(cls, points: np.ndarray) -> LocalFitAxes:
        """Scale halfway to equal variances, so that the ridge penalty damps minor coordinates but keeps them."""
        stds = points[:: len(points) // 4096 + 1].std(axis=0)
        selected = np.argsort(-stds, kind="stable")[: min(MAX_AXES, np.count_nonzero(stds))]
        return cls(selected, 1 / np.sqrt(stds[selected] * stds.max(initial=0)))

    def project_points(self, points: Matrix) -> np.ndarray:
        """Project `points` onto the axes, padded with zeros to MAX_AXES columns."""
        selected, projected = points[:, self.coordinates], np.zeros((points.shape[0], MAX_AXES))
        selected = selected.toarray() if is_sparse(selected) else selected
        projected[:, : len(self.coordinates)] = np.clip(selected * self.scales, -1e100, 1e100)
        return projected


@dataclass(eq=False, kw_only=True)
class GroupedRows:
    """A source's rows in groups of identical ones, with their coordinates for the weightings that need them."""

    groups: DuplicateGroups
    fair_ties: bool  # Whether rows at equal distance share their slots. Otherwise the lower row index wins.
    points: Matrix = None  # Of every row; None if they are remote or not yet concatenated.
    sample_weights: np.ndarray | None = None
    index: Index | None = None  # Over one row of each group, if there are duplicates.
    sizes: np.ndarray = field(default_factory=lambda: np.ones(1))  # Per group, as floats; or one size for all.
    group_weights: np.ndarray | None = None  # The sum of each group's sample weights.
    extra_group_count: int = 1  # The groups beyond k that `predict_single_query` fetches.
    axes: LocalFitAxes | None = None  # Fitted on first use.
    projected_points: np.ndarray | None = None  # Each group's projection onto `axes`, computed on first use.

    @cached_property
    def group_count(self) -> int:
        return len(self.groups.starts) - 1

    def get_counts_and_weights(self, group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row counts and total weights of `group_ids`. Without sample weights, both are the same array."""
        counts = self.sizes.take(group_ids, mode="clip")
        return counts, counts if self.group_weights is None else self.group_weights.take(group_ids)

    def project_groups(self, group_ids: np.ndarray) -> tuple[LocalFitAxes, np.ndarray, np.ndarray]:
        """Return the axes, an array of projected points, and the row of that array for each of `group_ids`."""
        axes = self.axes = self.axes or LocalFitAxes.fit(self.points)
        if self.projected_points is None:
            if len(group_ids) <= MAX_UNCACHED_GROUPS < self.group_count:
                return axes, axes.project_points(self.get_group_points(group_ids)), np.arange(len(group_ids))
            buffer = allocate_aligned((self.group_count, MAX_AXES), np.float64)
            self.projected_points = axes.project_points(self.points).take(
                self.groups.representative_indices, axis=0, out=buffer, mode="clip"
            )
        return axes, self.projected_points, group_ids

    def get_query_points(self, queries: Matrix) -> Matrix:
        """Return the points of `queries`, which are either points or a 1-D array of row indices."""
        return self.points[queries] if queries.ndim == 1 else queries

    def get_group_points(self, group_ids: np.ndarray) -> Matrix:
        """Return the point of each of `group_ids`."""
        return self.points[self.groups.members[self.groups.starts[group_ids]]]


class ProjectedPoints(NamedTuple):
    """Entries and queries projected onto the `LocalFitAxes`. Entry `e` is at `points[point_indices[e]]`."""

    points: np.ndarray
    point_indices: np.ndarray
    queries: np.ndarray
    axis_count: int  # The remaining columns are padding.


class Neighborhoods:
    """The neighbors of a subset of `all_queries`, in CSR layout.

    Query `query_indices[i]` owns the *entries* `starts[i]:starts[i + 1]`, nearest first. An entry is a group of
    identical rows: `counts` has its row count, and `group_weights` the sum of its sample weights. If the queries are
    training rows, `self_indices` has their row indices, and each is excluded from its own group's count and weight.

    Kernels take these arrays as separate arguments, because Numba takes longer to type a record than to run one query.
    """

    def __init__(self, rows: GroupedRows, all_queries: Matrix, query_indices: np.ndarray, result: Within) -> None:
        self.rows, self.all_queries, self.query_indices = rows, all_queries, query_indices
        self.starts, self.distances, self.group_ids = result
        self.counts, self.group_weights = rows.get_counts_and_weights(self.group_ids)
        self.self_indices = all_queries[query_indices] if all_queries.ndim == 1 else NO_SELF_INDICES
        if len(self.self_indices):
            is_self = self.group_ids == self.repeat_per_entry(rows.groups.group_ids[self.self_indices])
            self.counts -= is_self
            if rows.sample_weights is not None:
                self.group_weights -= is_self * self.repeat_per_entry(rows.sample_weights[self.self_indices])

    @cached_property
    def projected(self) -> ProjectedPoints:
        axes, points, indices = self.rows.project_groups(self.group_ids)
        queries = axes.project_points(self.rows.get_query_points(self.all_queries[self.query_indices]))
        return ProjectedPoints(points=points, point_indices=indices, queries=queries, axis_count=len(axes.coordinates))

    def repeat_per_entry(self, per_query: np.ndarray) -> np.ndarray:
        """Repeat each element of `per_query` once for each entry of its query."""
        return np.repeat(per_query, np.diff(self.starts))

    def count_rows(self) -> np.ndarray:
        """Return the number of rows in each query's neighborhood."""
        return np.diff(np.append(0, np.cumsum(self.counts, dtype=np.int64))[self.starts])

    def add_offsets(self, points: Points) -> Neighborhoods:
        """Add `points.offsets`, the part of each distance that no coordinate represents, in place. Return self."""
        if points.offsets is not None:
            self.distances = points.add_offsets(self.distances, self.repeat_per_entry(self.query_indices))
        return self

    def take(self, indices: np.ndarray) -> Neighborhoods:
        """Return the neighborhoods at `indices`."""
        lengths = np.diff(self.starts)[indices]
        return self._select_entries(
            indices, np.append(0, np.cumsum(lengths)), concatenate_ranges(self.starts[indices], lengths)
        )

    def slice_queries(self, start: int, stop: int) -> Neighborhoods:
        """Return the neighborhoods `start:stop`."""
        starts = self.starts[start : stop + 1]
        return self._select_entries(slice(start, stop), starts - starts[0], slice(starts[0], starts[-1]))

    def _select_entries(
        self, indices: np.ndarray | slice, starts: np.ndarray, entries: np.ndarray | slice
    ) -> Neighborhoods:
        result = Within(starts, self.distances[entries], self.group_ids[entries])
        return Neighborhoods(self.rows, self.all_queries, self.query_indices[indices], result)


class RowWeights(NamedTuple):
    """Each row of entry `e` has weight `entry_weights[e] / totals[query]` times its sample weight.

    Entries from `stops[query]` on have weight 0. Dividing last keeps integer votes exact: three rows of five give 0.6.
    """

    stops: np.ndarray
    entry_weights: np.ndarray
    totals: np.ndarray


class LocalFitWeights(NamedTuple):
    """The weights of a local fit. `constant` gives the weighted mean; `linear` adds the slope, and may be negative."""

    constant: RowWeights
    linear: RowWeights


def concatenate_neighborhoods(batches: Sequence[Neighborhoods]) -> Neighborhoods:
    """Concatenate `batches`, in query order."""
    arrays = [(batch.query_indices, np.diff(batch.starts), batch.distances, batch.group_ids) for batch in batches]
    query_indices, lengths, distances, group_ids = map(np.concatenate, zip(*arrays, strict=True))
    result = Within(np.append(0, np.cumsum(lengths)), distances, group_ids)
    return Neighborhoods(batches[0].rows, batches[0].all_queries, query_indices, result).take(np.argsort(query_indices))


def map_neighborhoods(
    compute: Callable[[Neighborhoods], list[np.ndarray]],
    batches: Iterable[Neighborhoods],
    output_count: int,
    n_jobs: int | None,
) -> list[np.ndarray]:
    """Apply `compute` to blocks of `batches` in parallel, and return its arrays concatenated in query order.

    `compute` returns arrays with one row per query, and may use `output_count` elements per query.
    """
    outputs: list[np.ndarray] = []

    def process_block(start: int, stop: int) -> None:
        block = batch.slice_queries(start, stop)
        for output, block_output in zip(outputs, compute(block), strict=True):
            output[block.query_indices] = block_output

    for batch in batches:
        query_count, total_count = len(batch.query_indices), batch.all_queries.shape[0]
        block_count = (len(batch.group_ids) + query_count * output_count) // BLOCK_VALUES + 1
        if query_count == total_count and block_count == 1:
            return compute(batch)
        if not outputs:
            templates = compute(batch.slice_queries(0, 0))
            outputs = [np.empty((total_count, *template.shape[1:]), template.dtype) for template in templates]
        run_blocks(process_block, query_count, -(-query_count // block_count), resolve_thread_count(n_jobs))
    return outputs


@inline
def find_kth_entry(counts: np.ndarray, entry: int, k: float) -> int:
    """Return the entry that contains the `k`-th row, counting from `entry`."""
    row_count = counts[entry]
    while row_count < k:
        entry += 1
        row_count += counts[entry]
    return entry
