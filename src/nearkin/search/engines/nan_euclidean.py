"""The engine for rows with missing values, under the `nan_euclidean` distance.

The reduced distance is the mean squared difference over the columns that both rows have, times the column count.

Rows are stored column-major twice: in float32 strips of 64 rows for a filter, and exactly in groups of eight. A block
of queries scans the strips in row order, and the rows that pass the filter get the exact distance. docs/proofs.md
derives the filter's limit.

A query has one or more *requests*, each for the k nearest rows that have a given column: one request for a search, and
one per missing value for imputation. Each request has its own candidate buffer and limit, so one scan serves them all,
and a rarely observed column does not loosen the other requests' limits.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nearkin.runtime.jit import inline, kernel, noinline_function, unsigned
from nearkin.runtime.parallel import BLOCK_ELEMENTS, raise_if_cancelled, run_blocks
from nearkin.search.distance import compute_reduced_bounds
from nearkin.search.engines.base import Engine
from nearkin.search.metrics import EUCLIDEAN
from nearkin.search.results import UNBOUNDED, Floats, Ints, KnnResult, Matrix, allocate_aligned, iter_index_batches
from nearkin.search.topk import (
    MAX_APPEND_COUNT,
    CandidateBuffer,
    SequentialScanState,
    SortScratch,
    allocate_exact_buffers,
    append_strip,
    write_neighbors,
)
from nearkin.search.validation import MAX_VALUE
from nearkin.simd.vector import (
    Vector,
    count_trailing_zeros,
    load8,
    load64,
    maximum,
    multiply_add,
    scalar_max,
    scalar_min,
    splat8,
    store,
    where,
)

# Rows per strip: one int64 has a bit for each.
STRIP_SIZE = 64

# Columns of a strip that the filter processes at a time, so that they stay in the L1 cache between queries.
PANEL_COLUMNS = 32

# Filter values are clamped to MAX_FILTER_VALUE, so that no mean squared difference reaches MAX_FILTER_LIMIT. That
# limit therefore passes every row that shares a column with the query.
MAX_FILTER_VALUE, MAX_FILTER_LIMIT = 2.0**40, 1e28

# Rows sampled to choose the centers and the scale. A poor choice only costs time.
SCALING_SAMPLE_ROWS = 256

# Distance terms that one kernel call sums, between two cancellation checks.
MAX_TERMS_PER_CALL = 1 << 27

# With this many strips or more, a preliminary scan of a sample of them saves more time than it costs.
MIN_STRIPS_FOR_PRESCAN = 64

# Queries that share each load of a strip, unless their candidate buffers would exceed MAX_BLOCK_CANDIDATES slots.
MAX_BLOCK_QUERIES, MAX_BLOCK_CANDIDATES = 128, 1 << 19

_ZERO_STRIP = np.zeros(STRIP_SIZE, np.float32)


class Strips(NamedTuple):
    """The indexed rows, in both layouts."""

    row_count: int
    exact: Floats  # (8 * strips) x columns x 8, NaN where missing
    filter_values: Matrix  # strips x columns x 2 x STRIP_SIZE in float32: scaled values, then ones; 0 where missing
    observed_masks: Ints  # strips x (columns + 1): a bit for each row that has the column; all bits in the last column
    centers: Floats
    scale: float
    error_factor: float  # covers the filter's relative rounding error

    @classmethod
    def from_rows(cls, rows: Matrix, thread_count: int) -> "Strips":
        strip_count, column_count = -(-len(rows) // STRIP_SIZE), rows.shape[1]
        centers, scale = _fit_scaling(rows[:: len(rows) // SCALING_SAMPLE_ROWS + 1].astype(np.float64))
        strips = cls(
            row_count=len(rows),
            exact=allocate_aligned((strip_count * 8, column_count, 8), np.float64),
            filter_values=allocate_aligned((strip_count, column_count, 2, STRIP_SIZE), np.float32),
            observed_masks=np.full((strip_count, column_count + 1), -1),
            centers=centers,
            scale=scale,
            error_factor=1.002 * math.exp((column_count + 8) * 2.0**-23),
        )

        def transpose_groups(block: Matrix, group_size: int) -> Matrix:
            return block.reshape(-1, group_size, column_count).transpose(0, 2, 1)

        def process_block(start: int, stop: int) -> None:
            input_rows = rows[start * STRIP_SIZE : stop * STRIP_SIZE]
            block = np.full(((stop - start) * STRIP_SIZE, column_count), np.nan)
            block[: len(input_rows)] = input_rows
            observed = np.ascontiguousarray(transpose_groups(~np.isnan(block), STRIP_SIZE))
            strips.exact[start * 8 : stop * 8] = transpose_groups(block, 8)
            strips.filter_values[start:stop, :, 0] = transpose_groups(strips.to_filter_values(block), STRIP_SIZE)
            strips.filter_values[start:stop, :, 1] = observed
            masks = np.packbits(observed, axis=2, bitorder="little").view("<i8")
            strips.observed_masks[start:stop, :column_count] = masks[:, :, 0]

        run_blocks(process_block, strip_count, BLOCK_ELEMENTS // (STRIP_SIZE * column_count), thread_count)
        return strips

    def to_filter_values(self, rows: Floats) -> Matrix:
        """Return `rows` centered, scaled and clamped, in float32, with 0 for missing values."""
        scaled = ((rows - self.centers) * self.scale).clip(-MAX_FILTER_VALUE, MAX_FILTER_VALUE)
        return np.where(np.isnan(rows), 0, scaled).astype(np.float32)

    def get_values(self, row_indices: Ints, column_indices: Ints | slice) -> Floats:
        """Return the exact values at `row_indices` and `column_indices`."""
        return self.exact[row_indices // 8, column_indices, row_indices % 8]


def _fit_scaling(sample: Floats) -> tuple[Floats, float]:
    """Return each column's median in `sample`, and the factor that makes the median nonzero deviation 1."""
    median_ranks = np.count_nonzero(~np.isnan(sample), axis=0) // 2
    centers = np.nan_to_num(np.sort(sample, axis=0)[median_ranks, np.arange(sample.shape[1])])
    deviations = np.abs(sample - centers)
    deviations = deviations[deviations > 0]
    return centers, 1 / max(float(np.median(deviations)), 1e-140) if len(deviations) else 1.0


class ObservedQueries(NamedTuple):
    """The observed values of a block of queries, concatenated."""

    starts: Ints  # queries x (panels + 1): the offset of each panel's first value, then the end of the last panel
    columns: Matrix
    values: Floats
    negated_filter_values: Matrix
    rounding_errors: Floats  # per query, what rounding may add to a squared difference of filter values

    @classmethod
    def from_queries(cls, queries: Floats, strips: Strips) -> "ObservedQueries":
        observed, filter_values = ~np.isnan(queries), strips.to_filter_values(queries)
        flat_indices, column_count = np.flatnonzero(observed), queries.shape[1]
        panel_starts = np.arange(0, column_count + PANEL_COLUMNS, PANEL_COLUMNS).clip(max=column_count)
        return cls(
            starts=np.searchsorted(flat_indices, np.arange(len(queries))[:, None] * column_count + panel_starts),
            columns=(flat_indices % column_count).astype(np.uint32),
            values=queries[observed],
            negated_filter_values=-filter_values[observed],
            rounding_errors=2.0**-33 * np.abs(filter_values).max(axis=1).astype(np.float64) ** 2 + 1e-36,
        )


class Requests(NamedTuple):
    starts: Ints  # query i owns the requests `starts[i]:starts[i + 1]`
    columns: Ints  # the column that a neighbor must have; the column count if any row qualifies
    bounds: Floats
    disjoint_distance: float  # the reduced distance of a row that shares no column; NaN to exclude such rows


class ScanState(NamedTuple):
    """The state that a scan keeps between strips."""

    k: int
    counts: Ints  # per request: the candidate count, and the count that triggers pruning
    bounds: Floats
    cutoffs: Floats
    candidate_distances: Floats  # per request, reduced
    candidate_rows: Ints
    limits: Matrix  # per request, in float32: the filter limit, or infinity if every row needs the exact distance
    max_limits: Matrix  # per query, the largest limit of its requests
    partial_sums: Matrix  # per query, the filter's sums and shared column counts between two panels
    strip_distances: Floats  # the exact reduced distances to the current strip
    scratch: SortScratch


class NanEuclideanEngine(Engine):
    """Exact search where NaN marks a missing value. In `search`, rows that share no column are MAX_VALUE apart."""

    name = "incomplete"

    def __init__(self, rows: Matrix, thread_count: int) -> None:
        self.strips = Strips.from_rows(rows, thread_count)

    def search(self, queries: Floats, bounds: Floats, result: KnnResult, thread_count: int) -> None:
        any_column = np.full(len(queries), queries.shape[1])
        requests = Requests(np.arange(len(queries) + 1), any_column, bounds, MAX_VALUE**2)
        self._run_requests(queries, requests, result, thread_count)

    def find_donors(self, queries: Floats, missing_mask: Matrix, k: int, thread_count: int) -> KnnResult:
        """Return the `k` nearest donors for each true element of `missing_mask`, in row-major order.

        A donor has that element's column, and shares another column with the query.
        """
        query_indices, columns = np.nonzero(missing_mask)
        starts, result = np.searchsorted(query_indices, np.arange(len(queries) + 1)), KnnResult.empty(len(columns), k)
        requests = Requests(starts, columns.copy(), np.full(len(columns), UNBOUNDED), np.nan)
        self._run_requests(queries, requests, result, thread_count)
        return result

    def iter_rows(self, batch_size: int) -> Iterator[tuple[Ints, Floats]]:
        for row_indices in iter_index_batches(self.strips.row_count, batch_size):
            yield row_indices, self.strips.get_values(row_indices, slice(None))

    def _run_requests(self, queries: Floats, requests: Requests, result: KnnResult, thread_count: int) -> None:
        def process_block(start: int, stop: int) -> None:
            first, last = requests.starts[start], requests.starts[stop]
            starts, span = requests.starts[start : stop + 1] - first, slice(first, last)
            block = requests._replace(starts=starts, columns=requests.columns[span], bounds=requests.bounds[span])
            _search_block(self.strips, queries[start:stop], block, result.slice_queries(first, last))

        slots_per_query = int(np.diff(requests.starts).max(initial=1)) * 3 * (result.rows.shape[1] + MAX_APPEND_COUNT)
        block_size = min(MAX_BLOCK_QUERIES, MAX_BLOCK_CANDIDATES // slots_per_query, -(-len(queries) // thread_count))
        run_blocks(process_block, len(queries), block_size, thread_count)


def _search_block(strips: Strips, queries: Floats, requests: Requests, result: KnnResult) -> None:
    """Fill one row of `result` for each of `requests`."""
    observed, strip_count = ObservedQueries.from_queries(queries, strips), len(strips.filter_values)
    # If the rows are sorted, for example by time, each strip before a query is nearer than the previous one, so none
    # is pruned. A prescan of a few evenly spaced strips gives bounds that prune most.
    if strip_count >= MIN_STRIPS_FOR_PRESCAN:
        _run_scan(strips, range(0, strip_count, math.isqrt(strip_count)), observed, requests, result)
        requests = requests._replace(
            bounds=np.minimum(requests.bounds, compute_reduced_bounds(EUCLIDEAN, result.distances[:, -1]))
        )
    _run_scan(strips, range(strip_count), observed, requests, result)


def _run_scan(
    strips: Strips, strip_range: range, queries: ObservedQueries, requests: Requests, result: KnnResult
) -> None:
    """Fill `result` from the strips in `strip_range`, checking for cancellation between kernel calls."""
    (request_count, k), query_count = result.rows.shape, len(queries.starts)
    candidates, scratch = allocate_exact_buffers(k)
    state = ScanState(
        k=k,
        counts=np.full((request_count, 2), (0, k)),
        bounds=requests.bounds.copy(),
        cutoffs=np.full(request_count, np.inf),
        candidate_distances=np.empty((request_count, len(candidates.rows))),
        candidate_rows=np.empty((request_count, len(candidates.rows)), np.int64),
        limits=np.empty(request_count, np.float32),
        max_limits=np.empty(query_count, np.float32),
        partial_sums=allocate_aligned((query_count, 2, STRIP_SIZE), np.float32),
        strip_distances=np.zeros(STRIP_SIZE),
        scratch=scratch,
    )
    _initialize_limits(strips, queries, requests, state)
    chunk_size = MAX_TERMS_PER_CALL // (STRIP_SIZE * query_count * len(strips.centers)) + 1
    for start in range(0, len(strip_range), chunk_size):
        chunk = strip_range[start : start + chunk_size]
        _scan_strips(strips, (chunk.start, chunk.stop, chunk.step), queries, requests, state)
        raise_if_cancelled()
    _write_results(state, result)


@kernel
def _initialize_limits(strips: Strips, queries: ObservedQueries, requests: Requests, state: ScanState) -> None:
    for query in range(len(state.max_limits)):
        state.max_limits[query] = 0
        for request in range(requests.starts[query], requests.starts[query + 1]):
            state.limits[request] = _compute_request_limit(
                strips, queries.rounding_errors[query], requests.disjoint_distance, state, request
            )
            state.max_limits[query] = scalar_max(state.max_limits[query], state.limits[request])


@kernel
def _scan_strips(
    strips: Strips, strip_range: tuple[int, int, int], queries: ObservedQueries, requests: Requests, state: ScanState
) -> None:
    """Filter the strips in `strip_range` (start, stop, step) for every query, and rerank the rows that pass."""
    panel_count = queries.starts.shape[1] - 1
    for strip in range(strip_range[0], strip_range[1], strip_range[2]):
        for panel in range(panel_count):
            for query in range(len(state.max_limits)):
                max_limit, partial_sums = state.max_limits[unsigned(query)], state.partial_sums[unsigned(query)]
                if max_limit == 0:
                    continue
                sums = shared_counts = load64(_ZERO_STRIP, 0)
                if panel:
                    sums, shared_counts = load64(partial_sums, 0), load64(partial_sums, STRIP_SIZE)
                sums, shared_counts = _accumulate_panel(strips, strip, queries, query, panel, sums, shared_counts)
                if panel < panel_count - 1:
                    store(partial_sums, 0, sums)
                    store(partial_sums, STRIP_SIZE, shared_counts)
                elif _apply_filter(sums, shared_counts, max_limit):
                    _rerank_strip(strips, strip, queries, query, requests, state, sums, shared_counts)


@kernel
def _write_results(state: ScanState, result: KnnResult) -> None:
    for request in range(len(result.rows)):
        write_neighbors(
            EUCLIDEAN, _get_candidates(state, request), state.counts[request, 0], state.scratch, result, request
        )


@inline
def _accumulate_panel(
    strips: Strips, strip: int, queries: ObservedQueries, query: int, panel: int, sums: Vector, shared_counts: Vector
) -> tuple[Vector, Vector]:
    """Add `panel` to each row's sum of squared differences and count of shared columns, in float32."""
    values, starts = strips.filter_values[unsigned(strip)], queries.starts[unsigned(query)]
    for entry in range(unsigned(starts[unsigned(panel)]), unsigned(starts[unsigned(panel + 1)])):
        offset = queries.columns[entry] * 2 * STRIP_SIZE
        observed, broadcast = load64(values, offset + STRIP_SIZE), where(0, sums, queries.negated_filter_values[entry])
        difference = multiply_add(observed, broadcast, load64(values, offset))
        sums, shared_counts = multiply_add(difference, difference, sums), shared_counts + observed
    return sums, shared_counts


@inline
def _apply_filter(sums: Vector, shared_counts: Vector, limit: float) -> int:
    """Return a bitmask of the rows that `limit` does not exclude."""
    return sums < shared_counts * limit if limit < np.inf else -1


@inline
def _compute_filter_limit(strips: Strips, rounding_error: float, reduced: float) -> float:
    """Return a limit that `_apply_filter` passes for every row within the reduced distance `reduced`."""
    mean = (reduced / strips.exact.shape[1] + 1e-300) * strips.scale * strips.scale
    return scalar_min((mean + rounding_error) * strips.error_factor, MAX_FILTER_LIMIT)


@inline
def _compute_request_limit(
    strips: Strips, rounding_error: float, disjoint_distance: float, state: ScanState, request: int
) -> float:
    bound, cutoff = state.bounds[request], state.cutoffs[request]
    if cutoff == 0:  # k rows are at distance 0, and a later row would lose the tie
        return 0.0
    if disjoint_distance <= bound and disjoint_distance < cutoff:  # the filter would drop rows that share no column
        return np.inf
    return _compute_filter_limit(strips, rounding_error, scalar_min(bound, cutoff))


@inline
def _replace_nan_with_zero(non_negative: Vector) -> Vector:
    return maximum(non_negative, 0.0)


@inline
def _compute_exact_distances(strips: Strips, first_row: int, queries: ObservedQueries, query: int) -> Vector:
    """Return the reduced distances to the 8 rows from `first_row`, a multiple of 8; NaN where no column is shared."""
    sums, shared_counts, column_count = splat8(0.0), splat8(0.0), strips.exact.shape[1]
    for entry in range(unsigned(queries.starts[query, 0]), unsigned(queries.starts[query, -1])):
        difference = load8(strips.exact, first_row * column_count + queries.columns[entry] * 8) - queries.values[entry]
        sums = sums + _replace_nan_with_zero(difference * difference)
        shared_counts = shared_counts + _replace_nan_with_zero(difference * 0.0 + 1.0)
    return sums / shared_counts * column_count


@inline
def _get_candidates(state: ScanState, request: int) -> CandidateBuffer:
    return CandidateBuffer(
        state.candidate_distances[request], state.candidate_distances[request], state.candidate_rows[request]
    )


@inline
def _rerank_strip(
    strips: Strips,
    strip: int,
    queries: ObservedQueries,
    query: int,
    requests: Requests,
    state: ScanState,
    sums: Vector,
    shared_counts: Vector,
) -> None:
    """Add the rows of `strip` that pass each request's limit to its candidates.

    Exact distances are computed eight rows at a time, and at most once per query.
    """
    computed_mask, max_limit = 0, np.float32(0)
    for request in range(unsigned(requests.starts[query]), unsigned(requests.starts[query + 1])):
        observed_mask = strips.observed_masks[unsigned(strip), unsigned(requests.columns[request])]
        mask = _apply_filter(sums, shared_counts, state.limits[request]) & observed_mask
        if mask:
            pending_mask = mask & ~computed_mask
            while pending_mask:
                offset = count_trailing_zeros(pending_mask) // 8 * 8
                reduced = _compute_exact_distances(strips, strip * STRIP_SIZE + offset, queries, query)
                store(state.strip_distances, offset, where(reduced >= 0.0, reduced, requests.disjoint_distance))
                computed_mask |= 0xFF << offset
                pending_mask &= ~computed_mask
            _add_candidates(state, request, mask, strip * STRIP_SIZE, strips.row_count)
            state.limits[request] = _compute_request_limit(
                strips, queries.rounding_errors[query], requests.disjoint_distance, state, request
            )
        max_limit = scalar_max(max_limit, state.limits[request])
    state.max_limits[query] = max_limit


@noinline_function
def _add_candidates(state: ScanState, request: int, mask: int, first_row: int, row_count: int) -> None:
    """Add the rows in `mask`, of the strip that starts at `first_row`, to the candidates of `request`."""
    counts, reduced = state.counts[request], where(mask, load64(state.strip_distances, 0), np.nan)
    top_k = SequentialScanState(
        candidate_count=counts[0], prune_threshold=counts[1], bound=state.bounds[request], cutoff=state.cutoffs[request]
    )
    candidates = _get_candidates(state, request)
    top_k = append_strip(
        EUCLIDEAN, candidates, state.scratch, state.k, top_k, reduced, first_row, row_count - first_row
    )
    counts[0], counts[1], state.bounds[request], state.cutoffs[request] = top_k
