"""Top-k selection for every engine, and the merging of top-k results.

An engine appends each row that may be within the query's bound to a `CandidateBuffer`, with a lower and an upper bound
on its reduced distance. Periodically, `prune_candidates` lowers the query's bound to one that k rows are known to be
within, and drops the rows beyond it. Nothing is sorted until `write_neighbors`, so a candidate costs a few cycles for
any k. An engine that has exact reduced distances passes one array as both `lower` and `upper`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nearkin.runtime.jit import cold_function, inline, kernel, noinline_function, signed, unsigned
from nearkin.runtime.parallel import BLOCK_ELEMENTS, raise_if_cancelled, run_blocks
from nearkin.search.distance import DistanceFormula, compute_reduced_bounds, finish_distance, widen_bound
from nearkin.search.results import NO_ROW, UNBOUNDED, Floats, Ints, KnnResult
from nearkin.simd.targets import TARGET
from nearkin.simd.vector import (
    Vector,
    compress_store,
    count_if_greater,
    count_if_greater_equal,
    count_set_bits,
    count_trailing_zeros,
    load8,
    load8_int64,
    load16,
    load16_int64,
    load32,
    load32_int64,
    make_prefix_mask,
    maximum,
    minimum,
    prefetch,
    reduce_max,
    reduce_min,
    scalar_min,
    splat8,
    store,
    where,
)

# The maximum number of candidates that an engine appends between two capacity checks.
MAX_APPEND_COUNT = 64

# Up to this many values are ranked by vectorized all-pairs comparison, which is quadratic but branch-free.
MAX_RANK_SORT_SIZE = 32
ZERO_COUNTS = np.zeros(MAX_RANK_SORT_SIZE, np.int64)
_HAS_512_BIT_VECTORS = TARGET.register_bits == 512  # With narrower vectors, bisection is faster above 16 values.

# Bisection steps in `find_kth_upper_bound`. More would only help with ties, which `_sort_neighbors` resolves anyway.
MAX_BISECTIONS = 10

# Above this bucket size, insertion sort alone is too slow, and Shell sort starts with a larger gap.
MAX_INSERTION_SORT_SIZE = 16


class CandidateBuffer(NamedTuple):
    """Candidate rows, with a lower and an upper bound on the reduced distance of each."""

    lower: Floats
    upper: Floats
    rows: Ints


class SortScratch(NamedTuple):
    """Scratch space for sorting candidates."""

    reduced: Floats
    rows: Ints
    buckets: Ints


class SequentialScanState(NamedTuple):
    """The state of one query in a scan that visits rows in ascending order and has exact reduced distances."""

    candidate_count: int
    prune_threshold: int  # the candidate count at which to lower `cutoff`
    bound: float
    cutoff: float  # k rows are within this. A later row would lose a tie, so it must be strictly nearer.


def allocate_sort_scratch(capacity: int) -> SortScratch:
    """Allocate the scratch space to sort `capacity` candidates."""
    return SortScratch(np.empty(capacity), np.empty(capacity, np.int64), np.empty(2 * capacity + 2, np.int64))


def allocate_exact_buffers(k: int) -> tuple[CandidateBuffer, SortScratch]:
    """Allocate the buffers for one query at a time, in an engine that has exact reduced distances."""
    reduced = np.empty(3 * k + 3 * MAX_APPEND_COUNT)
    return CandidateBuffer(reduced, reduced, np.empty(len(reduced), np.int64)), allocate_sort_scratch(len(reduced))


@inline
def advance_to_next_bit(masks: Ints, mask_index: int, mask: int) -> tuple[int, int]:
    """Clear the lowest bit of `mask`, the remainder of `masks[mask_index]`, and advance to the next mask at zero.

    One loop can then visit the bits of many masks. A loop per mask would end with a branch misprediction.
    """
    mask &= mask - 1
    mask_index += mask == 0
    return mask_index, mask | masks[unsigned(mask_index)] & -(mask == 0)


@inline
def _count_at_most(values: Floats, count: int, limit: float) -> int:
    total = 0
    for start in range(0, count, 8):
        total += count_set_bits((load8(values, start) <= limit) & make_prefix_mask(count - start))
    return total


@inline
def _find_min_max(values: Floats, count: int) -> tuple[float, float]:
    low = high = splat8(values[0])
    for start in range(0, count, 8):
        block = where(make_prefix_mask(count - start), load8(values, start), values[0])
        low, high = minimum(low, block), maximum(high, block)
    return reduce_min(low), reduce_max(high)


@inline
def _select_kth_by_rank(lanes: Vector, ranks: Vector, values: Floats, count: int, k: int) -> float:
    """Return the smallest of the first `count` `lanes` that is >= k of `values`. `ranks` must be zeros."""
    for i in range(unsigned(count)):
        ranks = count_if_greater_equal(ranks, lanes, values[i])
    return reduce_min(where((ranks >= k) & make_prefix_mask(count), lanes, np.inf))


@noinline_function
def find_kth_upper_bound(values: Floats, count: int, k: int, max_bound: float) -> float:
    """Return a tight upper bound on the k-th smallest of `values[:count]`, or `max_bound` if that is lower."""
    if count < k:
        return max_bound
    if count <= 16 and k > 1:
        return scalar_min(
            max_bound, _select_kth_by_rank(load16(values, 0), load16_int64(ZERO_COUNTS, 0), values, count, k)
        )
    if count <= MAX_RANK_SORT_SIZE and k > 1 and _HAS_512_BIT_VECTORS:
        return scalar_min(
            max_bound, _select_kth_by_rank(load32(values, 0), load32_int64(ZERO_COUNTS, 0), values, count, k)
        )
    low, high = _find_min_max(values, count)
    high = scalar_min(max_bound, low if k == 1 else high)
    for _ in range(MAX_BISECTIONS if low < high else 0):
        middle = low + (high - low) / 2
        rank = _count_at_most(values, count, middle)
        low, high = (low, middle) if rank >= k else (middle, high)
        if k <= rank <= k + (k >> 3) + 1:
            break
    return high


@noinline_function
def prune_candidates(
    formula: DistanceFormula, candidates: CandidateBuffer, count: int, k: int, bound: float
) -> tuple[int, float]:
    """Lower `bound`, drop the `candidates` beyond it, and return the new count and bound."""
    lower, upper, rows = candidates
    limit = widen_bound(formula, find_kth_upper_bound(upper, count, k, bound))
    bound = limit if limit < bound else bound
    new_count = start = 0
    while start < count:
        lower_block, upper_block, row_block = load8(lower, start), load8(upper, start), load8_int64(rows, start)
        keep_mask = (lower_block <= bound) & make_prefix_mask(count - start)
        compress_store(lower, new_count, lower_block, keep_mask)
        compress_store(upper, new_count, upper_block, keep_mask)
        compress_store(rows, new_count, row_block, keep_mask)
        new_count, start = new_count + count_set_bits(keep_mask), start + 8
    return new_count, bound


@inline
def _is_nearer(formula: DistanceFormula, reduced: float, row: int, other_reduced: float, other_row: int) -> bool:
    """Return whether `row` precedes `other_row` in (distance, row) order."""
    if reduced > widen_bound(formula, other_reduced):
        return False
    if other_reduced > widen_bound(formula, reduced):
        return True
    distance, other_distance = finish_distance(formula, reduced), finish_distance(formula, other_reduced)
    return distance < other_distance or (distance == other_distance and row < other_row)


@inline
def _distribute_to_buckets(reduced: Floats, rows: Ints, count: int, scratch: SortScratch) -> int:
    """Distribute candidates into `2 * count` buckets in `scratch`, by `reduced`. Return the largest bucket's size."""
    low, high = _find_min_max(reduced, count)
    scale = 2 * count / (high - low) if high - low > 1e-300 else 0.0
    offsets, size = scratch.buckets, unsigned(count)
    for bucket in range(unsigned(2 * count + 2)):
        offsets[bucket] = 0
    for i in range(size):
        offsets[unsigned(signed((reduced[i] - low) * scale))] += 1
    total = max_size = 0
    for bucket in range(unsigned(2 * count + 2)):
        max_size = offsets[bucket] if offsets[bucket] > max_size else max_size
        offsets[bucket], total = total, total + offsets[bucket]
    for i in range(size):
        bucket = unsigned(signed((reduced[i] - low) * scale))
        slot = unsigned(offsets[bucket])
        scratch.reduced[slot], scratch.rows[slot] = reduced[i], rows[i]
        offsets[bucket] += 1
    return max_size


@noinline_function
def _sort_neighbors(
    formula: DistanceFormula, input_reduced: Floats, input_rows: Ints, count: int, scratch: SortScratch
) -> None:
    """Sort `count` candidates into `scratch`: a bucket pass, then a Shell sort of the nearly sorted output."""
    gap = _distribute_to_buckets(input_reduced, input_rows, count, scratch)
    reduced, rows = scratch.reduced, scratch.rows
    while gap:
        gap = (gap // 3) | 1 if gap > MAX_INSERTION_SORT_SIZE else 1
        for start in range(gap, count):
            key, row, i = reduced[unsigned(start)], rows[unsigned(start)], start
            while i >= gap and _is_nearer(formula, key, row, reduced[unsigned(i - gap)], rows[unsigned(i - gap)]):
                reduced[unsigned(i)], rows[unsigned(i)] = reduced[unsigned(i - gap)], rows[unsigned(i - gap)]
                i -= gap
            reduced[unsigned(i)], rows[unsigned(i)] = key, row
        gap = 0 if gap == 1 else gap


@inline
def prune_exact_candidates(
    formula: DistanceFormula, candidates: CandidateBuffer, count: int, k: int, bound: float, scratch: SortScratch
) -> tuple[int, float]:
    """Prune `candidates` that have exact reduced distances. Despite ties, 2 * MAX_APPEND_COUNT slots become free."""
    count, bound = prune_candidates(formula, candidates, count, k, bound)
    if count > 2 * k + MAX_APPEND_COUNT // 2:
        return k, _truncate_ties(formula, candidates, count, k, scratch)
    return count, bound


@cold_function
def _truncate_ties(
    formula: DistanceFormula, candidates: CandidateBuffer, count: int, k: int, scratch: SortScratch
) -> float:
    _sort_neighbors(formula, candidates.lower, candidates.rows, count, scratch)
    for i in range(unsigned(k)):
        candidates.lower[i] = candidates.upper[i] = scratch.reduced[i]
        candidates.rows[i] = scratch.rows[i]
    return widen_bound(formula, scratch.reduced[k - 1])


@inline
def start_sequential_scan(k: int, bound: float) -> SequentialScanState:
    """Return the initial state of a sequential scan for the `k` nearest rows within `bound`."""
    return SequentialScanState(candidate_count=0, prune_threshold=k, bound=bound, cutoff=np.inf)


@inline
def append_strip(
    formula: DistanceFormula,
    candidates: CandidateBuffer,
    scratch: SortScratch,
    k: int,
    state: SequentialScanState,
    reduced: Vector,
    first_row: int,
    row_count: int,
) -> SequentialScanState:
    """Append the near rows of a strip of up to `row_count` rows, numbered from `first_row`. NaN is never near."""
    mask = (reduced <= (state.bound if state.bound < state.cutoff else state.cutoff)) & make_prefix_mask(row_count)
    if not mask:
        return state
    mask &= (reduced < state.cutoff) & (reduced > -UNBOUNDED / 2)
    count, threshold, bound, cutoff = state
    store(scratch.reduced, 0, reduced)
    while mask:
        lane, mask = count_trailing_zeros(mask), mask & (mask - 1)
        candidates.lower[unsigned(count)] = scratch.reduced[unsigned(lane)]
        candidates.rows[unsigned(count)] = first_row + lane
        count += 1
    if count >= threshold:
        cutoff = find_kth_upper_bound(candidates.lower, count, k, cutoff)
        count, bound = prune_exact_candidates(formula, candidates, count, k, bound, scratch)
        threshold = count + (k >> 1) + 4
    return SequentialScanState(candidate_count=count, prune_threshold=threshold, bound=bound, cutoff=cutoff)


@inline
def _write_by_rank(
    formula: DistanceFormula,
    candidates: CandidateBuffer,
    count: int,
    scratch: SortScratch,
    distances: Floats,
    rows: Ints,
) -> None:
    """Write `candidates` by rank sort: a row's slot is the number of nearer rows, which is counted without branches."""
    input_rows, input_distances, ranks, order = candidates.rows, scratch.reduced, scratch.buckets, scratch.rows
    for i in range(unsigned(count)):
        input_distances[i] = finish_distance(formula, candidates.lower[i])
    for start in range(0, count, 16):
        block, block_ranks = load16(input_distances, start), load16_int64(ZERO_COUNTS, 0)
        for i in range(unsigned(count)):
            block_ranks = count_if_greater(block_ranks, block, input_distances[i])
        store(ranks, start, block_ranks)
    occupied_mask = 0
    for i in range(count):
        rank = ranks[unsigned(i)]
        slot = rank + count_trailing_zeros(~occupied_mask >> rank)  # after the earlier rows at the same distance
        occupied_mask |= 1 << slot
        while slot > rank and input_rows[unsigned(order[unsigned(slot - 1)])] > input_rows[unsigned(i)]:
            order[unsigned(slot)] = order[unsigned(slot - 1)]
            slot -= 1
        order[unsigned(slot)] = i
    for slot in range(unsigned(scalar_min(count, len(rows)))):
        i = unsigned(order[slot])
        distances[slot], rows[slot] = input_distances[i], input_rows[i]


@noinline_function
def write_neighbors(
    formula: DistanceFormula,
    candidates: CandidateBuffer,
    count: int,
    scratch: SortScratch,
    result: KnnResult,
    query: int,
) -> None:
    """Sort `candidates`, which have exact reduced distances, and write the nearest to row `query` of `result`."""
    distances, rows = result.distances[unsigned(query)], result.rows[unsigned(query)]
    if count <= MAX_RANK_SORT_SIZE:
        _write_by_rank(formula, candidates, count, scratch, distances, rows)
    else:
        _sort_neighbors(formula, candidates.lower, candidates.rows, count, scratch)
        for slot in range(unsigned(scalar_min(count, len(rows)))):
            distances[slot], rows[slot] = finish_distance(formula, scratch.reduced[slot]), scratch.rows[slot]
    for slot in range(count, len(rows)):
        distances[unsigned(slot)], rows[unsigned(slot)] = np.inf, NO_ROW


@kernel
def merge_knn_results(result: KnnResult, other: KnnResult) -> None:
    """Merge `other` into `result` in place. They must cover the same queries and disjoint rows."""
    for query in range(len(result.rows)):
        distances, rows = result.distances[query], result.rows[query]
        other_distances, other_rows = other.distances[query], other.rows[query]
        i, j = len(rows) - 1, len(other_rows) - 1
        for slot in range(i + j + 1, -1, -1):  # backwards, so that no unread slot is overwritten
            if j < 0:
                break
            if i >= 0 and (distances[i], rows[i]) > (other_distances[j], other_rows[j]):
                distance, row, i = distances[i], rows[i], i - 1
            else:
                distance, row, j = other_distances[j], other_rows[j], j - 1
            if slot < len(rows):
                distances[slot], rows[slot] = distance, row


def search_row_blocks(
    search_block: Callable[[int, Floats, KnnResult], object],
    starts: range,
    formula: DistanceFormula,
    bounds: Floats,
    result: KnnResult,
) -> None:
    """Fill `result` by calling `search_block(start, bounds, output)` for each of `starts`, with tightening bounds."""
    result.distances[:], result.rows[:] = np.inf, NO_ROW
    block_result = KnnResult.empty(*result.rows.shape)
    for start in starts:
        search_block(start, np.minimum(bounds, compute_reduced_bounds(formula, result.distances[:, -1])), block_result)
        merge_knn_results(result, block_result)
        raise_if_cancelled()


def search_rows_in_parallel(
    search_range: Callable[[int, int, KnnResult], object], row_count: int, result: KnnResult, thread_count: int
) -> None:
    """Fill `result` by calling `search_range(start, stop, output)` on each thread, for too few queries to split."""
    outputs = [result] + [KnnResult.empty(*result.rows.shape) for _ in range(thread_count - 1)]

    def process_block(start: int, stop: int) -> None:
        search_range(row_count * start // thread_count, row_count * stop // thread_count, outputs[start])

    run_blocks(process_block, thread_count, 1, thread_count)
    for output in outputs[1:]:
        merge_knn_results(result, output)


def copy_without_self(with_self: KnnResult, row_indices: Ints, result: KnnResult, thread_count: int) -> None:
    """Copy `with_self` to the rows `row_indices` of `result`, dropping each row from its own neighbors.

    If duplicates displaced a row from its own neighbors, its last neighbor is dropped instead.
    """

    def process_block(start: int, stop: int) -> None:
        _copy_other_neighbors(with_self.slice_queries(start, stop), row_indices[start:stop], result)

    run_blocks(process_block, len(row_indices), BLOCK_ELEMENTS // 4 // result.rows.shape[1], thread_count)


@kernel
def _copy_other_neighbors(with_self: KnnResult, row_indices: Ints, result: KnnResult) -> None:
    for query in range(len(row_indices)):
        prefetch_offset = row_indices[query + 8 if query + 8 < len(row_indices) else query] * result.rows.shape[1]
        for slot in range(0, result.rows.shape[1] + 7, 8):
            prefetch(result.distances, prefetch_offset + slot)
            prefetch(result.rows, prefetch_offset + slot)
        row, source = row_indices[query], unsigned(0)
        for slot in range(unsigned(result.rows.shape[1])):
            source += unsigned(with_self.rows[query, source] == row)
            result.distances[row, slot] = with_self.distances[query, source]
            result.rows[row, slot] = with_self.rows[query, source]
            source += unsigned(1)
