"""Run k-NN and radius queries in chunks, so that a search needs little memory besides its results."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nearkin.search.distance import DistanceFormula, compute_reduced_bounds
from nearkin.search.engines.base import Engine
from nearkin.search.engines.deduplicate import group_duplicate_rows
from nearkin.search.engines.ivf.recall import MAX_SAMPLE_SIZE, freeze_calibration
from nearkin.search.results import (
    NO_ROW,
    UNBOUNDED,
    Floats,
    Ints,
    KnnResult,
    Matrix,
    Within,
    concatenate_ranges,
    iter_batches,
    iter_index_batches,
)

# The maximum of queries times k in one engine call, which limits the size of temporary results.
MAX_RESULT_SLOTS = 1 << 21

# A radius search starts at INITIAL_RADIUS_K and multiplies k by K_GROWTH_FACTOR on each retry. A smaller factor repeats
# the search more often; a larger one spends memory bandwidth on unused slots.
INITIAL_RADIUS_K, K_GROWTH_FACTOR = 16, 6

# The number of radius queries that are run first, to estimate k for the rest.
PILOT_QUERY_COUNT = 128

# A chunk's scratch space is about CHUNK_MEMORY_FRACTION of the rows and results. The minimum size in bytes and the
# minimum queries per thread keep every thread busy.
CHUNK_MEMORY_FRACTION, MIN_CHUNK_BYTES, MIN_QUERIES_PER_THREAD = 1 / 8, 1 << 22, 256

# A bound that excludes no row, but forces an exact search, as any bound below UNBOUNDED does.
EXACT_BOUND = float(np.nextafter(UNBOUNDED, 0))


class RadiusCollector:
    """Radius search on any engine: finds k rows, and retries with a larger k where all are within the radius."""

    def __init__(
        self, engine: Engine, formula: DistanceFormula, *, row_count: int, exclude_self: bool, thread_count: int
    ) -> None:
        self.engine, self.formula, self.row_count = engine, formula, row_count
        self.exclude_self, self.thread_count = exclude_self, thread_count
        self.k = 0  # enough for most queries, once the pilot queries have run
        self.batches: list[tuple[Ints, Ints, Floats, Ints]] = []  # query indices, neighbor counts, distances, rows

    def add_queries(self, query_indices: Ints, queries: Matrix, radii: Floats) -> None:
        """Search `queries` within `radii`, and store their neighbors under `query_indices`."""
        pending = np.arange(len(query_indices))
        if not self.k:
            is_pilot = pending % -(-len(pending) // PILOT_QUERY_COUNT) == 0
            self._search_pending(pending[is_pilot], INITIAL_RADIUS_K, query_indices, queries, radii)
            counts = np.sort(np.concatenate([batch_counts for _, batch_counts, _, _ in self.batches]))
            pending, self.k = pending[~is_pilot], int(counts[len(counts) * 15 // 16] * 1.2) + 4
        self._search_pending(pending, self.k, query_indices, queries, radii)

    def _search_pending(self, pending: Ints, k: int, query_indices: Ints, queries: Matrix, radii: Floats) -> None:
        k = min(k, self.row_count)
        for batch in iter_batches(pending, max(MAX_RESULT_SLOTS // k, 1)):
            result = KnnResult.empty(len(batch), k)
            self.engine.search(
                queries[batch], compute_reduced_bounds(self.formula, radii[batch]), result, self.thread_count
            )
            keep_mask = (result.distances <= radii[batch, None]) & (result.rows != NO_ROW)
            is_truncated = keep_mask[:, -1] & (k < self.row_count)
            keep_mask[is_truncated] = False
            if self.exclude_self:
                keep_mask &= result.rows != query_indices[batch, None]
            finished_indices, counts = query_indices[batch[~is_truncated]], np.count_nonzero(keep_mask, axis=1)
            self.batches.append(
                (finished_indices, counts[~is_truncated], result.distances[keep_mask], result.rows[keep_mask])
            )
            self._search_pending(batch[is_truncated], K_GROWTH_FACTOR * k, query_indices, queries, radii)

    def build_result(self, query_count: int) -> Within:
        """Assemble the stored neighbors in query order, releasing each batch once it is copied."""
        starts = np.zeros(query_count + 1, np.int64)
        for query_indices, counts, _, _ in self.batches:
            starts[query_indices + 1] = counts
        np.cumsum(starts, out=starts)
        result = Within(starts, np.empty(starts[-1]), np.empty(starts[-1], np.int64))
        while self.batches:
            query_indices, counts, distances, rows = self.batches.pop()
            slots = concatenate_ranges(starts[query_indices], counts)
            result.distances[slots], result.rows[slots] = distances, rows
        return result


def choose_chunk_size(
    query_count: int, k: int, query_bytes: int, index_bytes: float, thread_count: int, is_exact: bool
) -> int:
    """Return the number of queries per chunk that splits `query_count` evenly within the memory budget."""
    size = max(MIN_CHUNK_BYTES, int((index_bytes + 32 * k * query_count) * CHUNK_MEMORY_FRACTION)) // query_bytes
    if is_exact:
        size = max(size, MIN_QUERIES_PER_THREAD * thread_count)
    else:
        # The first chunk calibrates the probe count. It must contain a full sample for any `thread_count`, and reach
        # the engine in one call.
        size = min(max(size, 2 * MAX_SAMPLE_SIZE), MAX_RESULT_SLOTS // (2 * k + 2) + 1)
    chunk_count = -(-query_count // size)
    return -(-query_count // chunk_count) if query_count else 1


class QueryRunner(NamedTuple):
    """The queries of one call, and an engine that is prepared for them."""

    engine: Engine
    row_numbers: Ints | None  # of the engine's rows; None if the engine already returns row numbers
    queries: Matrix | None  # None if the indexed rows are the queries
    query_count: int
    transform_queries: Callable[[Matrix], Matrix]  # to the coordinates that the engine takes
    chunk_size: int
    thread_count: int

    def search_knn(self, k: int, bounds: Floats | None, is_exact: bool) -> KnnResult:
        """Return the `k` nearest rows of each query. Rows beyond a query's entry in `bounds` may be omitted."""
        result = KnnResult.empty(self.query_count, k)
        if self.queries is None:
            self.engine.search_indexed_rows(result, self.chunk_size, self.thread_count)
        elif not is_exact and bounds is None:
            self._search_shuffled(self.queries, result)
        else:
            bounds = np.full(self.query_count, UNBOUNDED) if bounds is None else bounds
            for start in range(0, self.query_count, self.chunk_size):
                stop = start + self.chunk_size
                chunk = self.transform_queries(self.queries[start:stop])
                self.engine.search(chunk, bounds[start:stop], result.slice_queries(start, stop), self.thread_count)
        if self.row_numbers is None:
            return result
        return result._replace(rows=np.where(result.rows == NO_ROW, NO_ROW, self.row_numbers[result.rows]))

    def search_radius(self, radii: Floats, formula: DistanceFormula, row_count: int) -> Within:
        """Return the rows within `radii` of each query, among the engine's `row_count` rows."""
        collector = RadiusCollector(
            self.engine, formula, row_count=row_count, exclude_self=self.queries is None, thread_count=self.thread_count
        )
        if self.queries is None:
            for indices, rows in self.engine.iter_rows(self.chunk_size):
                collector.add_queries(indices, rows, radii[indices])
        else:
            for indices in iter_index_batches(self.query_count, self.chunk_size):
                collector.add_queries(indices, self.transform_queries(self.queries[indices]), radii[indices])
        result = collector.build_result(self.query_count)
        return result if self.row_numbers is None else result._replace(rows=self.row_numbers[result.rows])

    def _search_shuffled(self, queries: Matrix, result: KnnResult) -> None:
        """Search `queries` in random chunks, so that the probe count calibrated on the first is valid for the rest."""
        permutation, k = np.random.default_rng(0).permutation(self.query_count), result.rows.shape[1]
        for chunk_index, indices in enumerate(map(np.sort, iter_batches(permutation, self.chunk_size))):
            with freeze_calibration(chunk_index > 0):
                chunk_result = self._search_distinct(self.transform_queries(queries[indices]), k)
            result.distances[indices], result.rows[indices] = chunk_result

    def _search_distinct(self, queries: Matrix, k: int) -> KnnResult:
        """Search each distinct query once, and a duplicated one exactly, since its misses count once per duplicate."""
        groups = group_duplicate_rows(queries, self.thread_count)
        distinct = queries[groups.representative_indices] if groups.has_duplicates else queries
        result = KnnResult.empty(distinct.shape[0], k)
        self.engine.search(distinct, np.where(groups.sizes > 1, EXACT_BOUND, UNBOUNDED), result, self.thread_count)
        return result.take(groups.group_ids) if groups.has_duplicates else result
