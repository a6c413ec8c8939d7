"""Brute-force search: for precomputed distances, for a few queries, and where no filter can prune rows."""

from collections.abc import Callable, Iterator

import numpy as np

from nearkin.runtime.jit import kernel
from nearkin.runtime.parallel import get_global_lock, run_blocks
from nearkin.search.distance import STRIP_ROWS, DistanceFormula, ScaledMatrix, compute_reduced_distances
from nearkin.search.engines.base import Engine
from nearkin.search.metrics import PRECOMPUTED
from nearkin.search.results import UNBOUNDED, Floats, Ints, KnnResult
from nearkin.search.topk import (
    CandidateBuffer,
    SortScratch,
    allocate_exact_buffers,
    append_strip,
    search_row_blocks,
    search_rows_in_parallel,
    start_sequential_scan,
    write_neighbors,
)
from nearkin.simd.vector import load32

# The costs of building an engine and of loading the rows for one search, in passes of one query over cached rows.
BUILD_COST, LOAD_COST = 32, 6

# The queries that share one load of a strip, and the maximum (query, row) pairs and terms in one kernel call.
BLOCK_QUERIES, BLOCK_PAIRS, BLOCK_TERMS = 32, 1 << 17, 1 << 26


class LazyEngine(Engine):
    """Searches `rows` by brute force, without copying them, until the accumulated cost exceeds that of `build`."""

    def __init__(self, name: str, rows: ScaledMatrix, formula: DistanceFormula, build: Callable[[], Engine]) -> None:
        self.name, self.rows, self.formula, self.build, self.accumulated_cost = name, rows, formula, build, 0
        self.engine: Engine | None = None

    def prepare_for_queries(self, query_count: int, k: int, thread_count: int) -> None:
        self.accumulated_cost += query_count + LOAD_COST
        if self.accumulated_cost > BUILD_COST:
            self._get_or_build_engine().prepare_for_queries(query_count, k, thread_count)

    def search(self, queries: Floats, bounds: Floats, result: KnnResult, thread_count: int) -> None:
        if self.engine is None:
            search_brute_force(self.formula, self.rows, queries, bounds, result, thread_count)
        else:
            # Another thread may have built the engine and not yet prepared it.
            self.engine.prepare_for_queries(0, result.rows.shape[1], thread_count)
            self.engine.search(queries, bounds, result, thread_count)

    def search_all_pairs(self, k: int, thread_count: int) -> KnnResult | None:
        self._get_or_build_engine().prepare_for_queries(0, k, thread_count)
        return self._get_or_build_engine().search_all_pairs(k, thread_count)

    def search_indexed_rows(self, result: KnnResult, batch_size: int, thread_count: int) -> None:
        self._get_or_build_engine().prepare_for_queries(0, result.rows.shape[1], thread_count)
        self._get_or_build_engine().search_indexed_rows(result, batch_size, thread_count)

    def iter_rows(self, batch_size: int) -> Iterator[tuple[Ints, Floats]]:
        return self._get_or_build_engine().iter_rows(batch_size)

    def _get_or_build_engine(self) -> Engine:
        if self.engine is None:
            with get_global_lock():
                self.engine = self.engine or self.build()
        return self.engine


def search_brute_force(
    formula: DistanceFormula, rows: ScaledMatrix, queries: Floats, bounds: Floats, result: KnnResult, thread_count: int
) -> None:
    """Fill `result` by computing the distance from each of `queries` to each of `rows`."""
    (query_count, k), (row_count, column_count) = result.rows.shape, rows.values.shape

    def search_range(query_slice: slice, row_start: int, row_stop: int, output: KnnResult) -> None:
        batch, buffers = queries[query_slice], allocate_exact_buffers(k)
        block_size = min(BLOCK_PAIRS, BLOCK_TERMS // column_count) // len(batch) // STRIP_ROWS * STRIP_ROWS + STRIP_ROWS

        def search_block(start: int, bounds: Floats, block_result: KnnResult) -> None:
            stop = min(start + block_size, row_stop)
            reduced = compute_reduced_distances(formula, rows, batch, start, stop)
            select_from_block(formula, reduced, range(start, stop), bounds, buffers, block_result)

        search_row_blocks(search_block, range(row_start, row_stop, block_size), formula, bounds[query_slice], output)

    def process_block(start: int, stop: int) -> None:
        search_range(slice(start, stop), 0, row_count, result.slice_queries(start, stop))

    if query_count > BLOCK_QUERIES or thread_count == 1 or rows.values.size < BLOCK_PAIRS:
        run_blocks(process_block, query_count, BLOCK_QUERIES, thread_count)
    elif query_count:
        search_rows_in_parallel(lambda *args: search_range(slice(query_count), *args), row_count, result, thread_count)


def select_k_smallest(distances: Floats, k: int) -> KnnResult:
    """Select the `k` smallest values in each row of the matrix `distances`."""
    result, bounds = KnnResult.empty(len(distances), k), np.full(len(distances), UNBOUNDED)
    select_from_block(PRECOMPUTED, distances, range(distances.shape[1]), bounds, allocate_exact_buffers(k), result)
    return result


def select_from_block(
    formula: DistanceFormula,
    reduced: Floats,
    rows: range,
    bounds: Floats,
    buffers: tuple[CandidateBuffer, SortScratch],
    result: KnnResult,
) -> None:
    """Fill `result` from `reduced`, the matrix of reduced distances from each query to the range `rows`."""
    reduced = np.require(reduced, np.float64, ["C", "A", "W"])
    _select_per_query(formula, reduced, rows.start, len(rows), bounds, (*buffers, np.empty(STRIP_ROWS)), result)


@kernel
def _select_per_query(
    formula: DistanceFormula,
    reduced: Floats,
    first_row: int,
    row_count: int,
    bounds: Floats,
    buffers: tuple[CandidateBuffer, SortScratch, Floats],
    result: KnnResult,
) -> None:
    (candidates, scratch, tail), k = buffers, result.rows.shape[1]
    for query in range(len(reduced)):
        state, query_reduced = start_sequential_scan(k, bounds[query]), reduced[query]
        for start in range(0, row_count, STRIP_ROWS):
            if start + STRIP_ROWS <= row_count:
                strip = load32(query_reduced, start)
            else:  # A vector load would read out of bounds.
                for row in range(start, row_count):
                    tail[row - start] = query_reduced[row]
                strip = load32(tail, 0)
            state = append_strip(formula, candidates, scratch, k, state, strip, first_row + start, row_count - start)
        write_neighbors(formula, candidates, state.candidate_count, scratch, result, query)
