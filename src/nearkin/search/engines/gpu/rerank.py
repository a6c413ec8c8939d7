"""Turn the filter's bit masks into candidates, compute their exact distances, and select each query's nearest.

The candidates of a batch share one buffer. A query's `range` is the (start, count) of its part of a buffer, which it
reserves with one atomic addition. So no step waits for the host.
"""

import triton
import triton.language as tl

from nearkin.search import distance
from nearkin.search.engines.gpu.scan import LANE_COUNT, get_row_position, split_four_columns

FINISH_TOLERANCE, PARALLEL_TOLERANCE = (
    tl.constexpr(distance.FINISH_TOLERANCE),
    tl.constexpr(distance.PARALLEL_TOLERANCE),
)

# Counts that mark a query without a result: its candidates did not fit the buffer, or its estimated bound was too low.
BUFFER_FULL, BOUND_TOO_LOW = tl.constexpr(-1), tl.constexpr(-2)

# Indices of a batch's counters: the candidates requested, the candidates stored, and the neighbors stored.
REQUESTED, STORED, SELECTED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _count_bits(masks: tl.tensor) -> tl.tensor:
    masks -= (masks >> 1) & 0x55555555
    masks = (masks & 0x33333333) + ((masks >> 2) & 0x33333333)
    return ((((masks + (masks >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit(do_not_specialize=["bucket_count", "capacity"])
def expand_masks(
    entries: tl.tensor,  # see scan.filter_rows
    entry_counts: tl.tensor,
    candidates: tl.tensor,  # output: capacity x (query, position)
    ranges: tl.tensor,  # output
    counters: tl.tensor,
    bucket_count: int,
    capacity: int,
    BLOCK: tl.constexpr,
) -> None:
    """List a query's candidates: one pass counts them, and a second writes them."""
    query, list_count = tl.program_id(0), tl.num_programs(0) * bucket_count
    counts = tl.zeros((BLOCK,), tl.int32)
    for first_bucket in range(0, bucket_count, BLOCK):
        buckets = first_bucket + tl.arange(0, BLOCK)
        lengths = tl.load(entry_counts + query * bucket_count + buckets, buckets < bucket_count, 0)
        for slot in range(tl.max(lengths)):
            entry = tl.load(entries + slot * list_count + query * bucket_count + buckets, slot < lengths, 0)
            counts += _count_bits(entry.to(tl.uint32))

    count = tl.sum(counts).to(tl.int64)
    start = tl.atomic_add(counters + REQUESTED, count, sem="relaxed")
    tl.store(ranges + 2 * query, start)
    tl.store(ranges + 2 * query + 1, tl.where(start + count <= capacity, count, BUFFER_FULL))
    if start + count <= capacity:
        tl.atomic_max(counters + STORED, start + count, sem="relaxed")
        indices = start + tl.cumsum(counts, 0) - counts
        for first_bucket in range(0, bucket_count, BLOCK):
            buckets = first_bucket + tl.arange(0, BLOCK)
            lengths = tl.load(entry_counts + query * bucket_count + buckets, buckets < bucket_count, 0)
            for slot in range(tl.max(lengths)):
                entry = tl.load(entries + slot * list_count + query * bucket_count + buckets, slot < lengths, 0)
                tiles, masks = (entry >> 32).to(tl.int32), entry.to(tl.uint32)
                for _ in range(tl.max(_count_bits(masks))):
                    lowest_bit = _count_bits((masks ^ (masks - 1)) >> 1)
                    positions = get_row_position(tiles, buckets % LANE_COUNT, lowest_bit)
                    tl.store(candidates + 2 * indices, query, masks != 0)
                    tl.store(candidates + 2 * indices + 1, positions, masks != 0)
                    indices += (masks != 0).to(tl.int64)
                    masks &= masks - 1


@triton.jit
def _load_four_columns(pointers: tl.tensor) -> tl.tuple:
    """Load in vectors of at most 16 bytes, so that each thread holds one row's values."""
    if pointers.dtype.element_ty == tl.float64:
        first, second = tl.split(tl.load(pointers[:, None] + tl.arange(0, 2)[None, :]))
        third, fourth = tl.split(tl.load(pointers[:, None] + tl.arange(2, 4)[None, :]))
        return first, second, third, fourth
    return split_four_columns(tl.load(pointers[:, None] + tl.arange(0, 4)[None, :]).to(tl.float64))


@triton.jit(do_not_specialize=["capacity", "row_count"])
def compute_distances(
    values: tl.tensor,  # rows x PADDED_COLUMNS
    scaling: tl.tensor,  # see quantize.Points
    order: tl.tensor,  # the row at each position
    queries: tl.tensor,  # float64, queries x PADDED_COLUMNS
    candidates: tl.tensor,
    counters: tl.tensor,  # None if the buffer is full
    distances: tl.tensor,  # output
    capacity: int,
    row_count: int,
    IS_EUCLIDEAN: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Compute distance.py's reduced distance: in float64, in column order, with no fused multiply-add."""
    PADDED_COLUMNS: tl.constexpr = (COLUMNS + 3) // 4 * 4
    count = capacity if counters is None else tl.load(counters + STORED).to(tl.int32)
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        indices = start + tl.arange(0, BLOCK)
        pairs = candidates + 2 * tl.minimum(indices, count - 1)
        positions = tl.load(pairs + 1)
        rows = tl.load(order + positions).to(tl.int64)
        row_pointers, query_pointers = values + rows * PADDED_COLUMNS, queries + tl.load(pairs) * PADDED_COLUMNS
        if scaling is not None:
            shifts, factors = tl.load(scaling + 2 * rows), tl.load(scaling + 2 * rows + 1)
        sums = tl.zeros((BLOCK,), tl.float64)
        for column in tl.range(0, PADDED_COLUMNS, 4, loop_unroll_factor=UNROLL):
            row_values = _load_four_columns(row_pointers + column)
            query_values = _load_four_columns(query_pointers + column)
            for offset in tl.static_range(4):
                value = row_values[offset]
                if scaling is not None:
                    value = tl.where(column + offset < COLUMNS, (value - shifts) * factors, 0.0)
                difference = value - query_values[offset]
                sums += difference * difference if IS_EUCLIDEAN else tl.abs(difference)
        tl.store(distances + indices, tl.where(positions < row_count, sums, float("inf")), indices < count)


@triton.jit
def _find_kth_smallest(values: tl.tensor, count: int, k: int, bound: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Return the k-th smallest of `count` non-negative values, or infinity if it is above `bound`.

    It bisects their bit patterns, which sort as the values do, and moves each end of the interval onto a value.
    """
    low, high = tl.zeros((), tl.int64), tl.full((), float("inf"), tl.float64).to(tl.int64, bitcast=True)
    pivot = bound.to(tl.int64, bitcast=True)
    limit = pivot
    while (low < high) & (low <= limit):
        within_counts = tl.zeros((BLOCK,), tl.int32)
        below, above = tl.zeros((BLOCK,), tl.int64) + low, tl.zeros((BLOCK,), tl.int64) + high
        smallest = above
        for start in range(0, count, BLOCK):
            indices = start + tl.arange(0, BLOCK)
            keys = tl.load(values + indices, indices < count, float("inf")).to(tl.int64, bitcast=True)
            within_counts += (keys <= pivot).to(tl.int32)
            below = tl.where(keys <= pivot, tl.maximum(below, keys), below)
            above = tl.where(keys <= pivot, above, tl.minimum(above, keys))
            smallest = tl.where(keys >= low, tl.minimum(smallest, keys), smallest)
        within_count = tl.sum(within_counts)
        if within_count < k:
            low = tl.min(above)
        else:
            high = tl.max(below)
            low = tl.where(within_count == k, high, tl.min(smallest))
        pivot = low + (high - low) // 2
    return high.to(tl.float64, bitcast=True)


@triton.jit
def _widen_bound(reduced: tl.tensor, has_tolerance: int) -> tl.tensor:
    """Apply distance.widen_bound."""
    slack, tolerance = tl.full((), FINISH_TOLERANCE, tl.float64), tl.full((), PARALLEL_TOLERANCE, tl.float64)
    return reduced + reduced * slack + has_tolerance * tolerance


@triton.jit(do_not_specialize=["count", "rank", "has_tolerance"])
def estimate_bounds(
    distances: tl.tensor,
    bounds: tl.tensor,
    estimates: tl.tensor,
    count: int,
    rank: int,
    has_tolerance: int,
    BLOCK: tl.constexpr,
) -> None:
    """Store the `rank`-th smallest of each query's `count` distances, or its bound if that is lower."""
    query = tl.program_id(0)
    bound = tl.load(bounds + query)
    estimate = _widen_bound(_find_kth_smallest(distances + query * count, count, rank, bound, BLOCK), has_tolerance)
    tl.store(estimates + query, tl.minimum(bound, estimate))


@triton.jit(do_not_specialize=["k", "has_tolerance"])
def select_nearest(
    candidates: tl.tensor,
    ranges: tl.tensor,  # of the candidates on entry, and of the neighbors on return
    counters: tl.tensor,
    distances: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,  # the caller's; finite, since infinity marks padding and masked loads
    filter_bounds: tl.tensor,  # those that the candidates are complete within
    neighbors: tl.tensor,  # output: float64, neighbors x (reduced distance, row)
    k: int,
    has_tolerance: int,
    BLOCK: tl.constexpr,
) -> None:
    """Select a query's k nearest candidates, and those that may tie with the k-th, in no order."""
    query = tl.program_id(0)
    start, count = tl.load(ranges + 2 * query), tl.load(ranges + 2 * query + 1).to(tl.int32)
    filter_bound = tl.load(filter_bounds + query)
    kth = _find_kth_smallest(distances + start, count, k, filter_bound, BLOCK)
    bound = tl.minimum(tl.load(bounds + query), _widen_bound(kth, has_tolerance))
    tl.debug_barrier()  # Every thread has read the range.
    if count != BUFFER_FULL:
        if bound > filter_bound:
            tl.store(ranges + 2 * query + 1, BOUND_TOO_LOW)
        else:
            neighbor_count = tl.zeros((), tl.int64)
            for first in range(0, count, BLOCK):
                indices = first + tl.arange(0, BLOCK)
                is_near = tl.load(distances + start + indices, indices < count, float("inf")) <= bound
                neighbor_count += tl.sum(is_near.to(tl.int32))
            neighbor_start = tl.atomic_add(counters + SELECTED, neighbor_count, sem="relaxed")
            tl.store(ranges + 2 * query, neighbor_start)
            tl.store(ranges + 2 * query + 1, neighbor_count)
            for first in range(0, count, BLOCK):
                indices = first + tl.arange(0, BLOCK)
                values = tl.load(distances + start + indices, indices < count, float("inf"))
                is_near = values <= bound
                rows = tl.load(order + tl.load(candidates + 2 * (start + indices) + 1, is_near, 0), is_near, 0)
                pointers = neighbors + 2 * (neighbor_start + tl.cumsum(is_near.to(tl.int32), 0) - 1)
                tl.store(pointers, values, is_near)
                tl.store(pointers + 1, rows.to(tl.float64), is_near)
                neighbor_start += tl.sum(is_near.to(tl.int32))
