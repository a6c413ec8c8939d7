"""Plan a filter, distribute the queries over threads, and fall back to a finer filter for those on which it fails.

`search_all_pairs` is the special case in which the queries are the indexed rows.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from threading import Event, Lock
from typing import Any

import numpy as np

from nearkin.runtime.parallel import get_global_lock, raise_if_cancelled, run_blocks
from nearkin.search.distance import DistanceFormula, ScaledMatrix, compute_reduced_distances
from nearkin.search.engines.base import Engine
from nearkin.search.engines.brute_force import search_brute_force
from nearkin.search.engines.quantized.filter import (
    BRUTE_FORCE_FRACTION,
    Filter,
    FilterPlan,
    get_min_capacity,
    select_filter_kind,
    slice_batch,
)
from nearkin.search.engines.quantized.kernels import (
    FAILED,
    NO_FINAL_STEP,
    NO_THRESHOLDS,
    TIGHTEN_BOUNDS,
    UNLIMITED_BUDGET,
    WRITE_EXACT,
    ListProbes,
    Queries,
    QueryBatch,
    ScanTask,
    SymmetricPairState,
    Worker,
    scan_blocks,
)
from nearkin.search.engines.quantized.matmul import gather_rows
from nearkin.search.engines.quantized.partitions import MAX_PLANNED_QUERIES, QUERIES_PER_PARTITION
from nearkin.search.engines.quantized.projection import fit_projection
from nearkin.search.results import UNBOUNDED, Floats, Ints, KnnResult, iter_index_batches
from nearkin.search.topk import search_rows_in_parallel
from nearkin.simd.tiles import INT8_DOT, TILE_QUERIES

# Queries per batch, for codes up to and above MAX_CACHED_BYTES. More queries amortize loading a block; fewer keep
# their own state in the cache.
BATCH_QUERIES = 128, 512

# Codes of up to this many bytes stay in the cache from one batch to the next.
MAX_CACHED_BYTES = 1 << 20

# The total capacity of one batch's candidate buffers. It makes batches smaller for very large k.
MAX_BATCH_CANDIDATES = 1 << 18

# In an IVF search, few queries of a batch probe any one block, so batches are larger by this factor.
IVF_BATCH_FACTOR = 4

# Up to this many bytes are scanned by one thread, because waking another takes longer.
MAX_SINGLE_THREAD_BYTES = 6 << 20

# The filter is rebuilt once the number of queries so far is this many times the number that it was planned for.
REPLAN_FACTOR = 4

# In an all-pairs search, keeping every row's candidates costs about this many products of codes per neighbor.
# The half of the scan that is saved must exceed that.
ALL_PAIRS_COST_PER_NEIGHBOR = 60_000

# The total capacity of the candidate buffers in an all-pairs search, at 24 bytes per candidate.
MAX_ALL_PAIRS_CANDIDATES = 1 << 26

_FIRST_QUERY, _NO_QUERIES = np.arange(1), np.arange(0)


class ScanEngine(Engine):
    """Exact search by a filter on scalar-quantized rows, followed by reranking."""

    name = "scan"
    final_step = WRITE_EXACT  # see kernels.ScanTask

    def __init__(self, rows: ScaledMatrix, formula: DistanceFormula) -> None:
        self.rows, self.formula = rows, formula
        self.total_query_count = 0
        self.filters: list[Filter] = []  # Each handles the queries on which the previous one fails.
        self._scanner_cache: dict[tuple[Filter, int], _BatchScanner] = {}  # for single queries, by (filter, k)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the codes, which are specific to the CPU."""
        return ScanEngine, (self.rows, self.formula)

    def prepare_for_queries(self, query_count: int, k: int, thread_count: int) -> None:
        """Encode the rows. As queries accumulate, encode them again with more partitions or with a projection."""
        self.total_query_count += query_count
        if self._needs_new_filter():
            with get_global_lock():
                if self._needs_new_filter():
                    self.filters = [self._build_first_filter(k, thread_count)]

    def _build_first_filter(self, k: int, thread_count: int) -> Filter:
        kind = select_filter_kind(self.formula, self.rows.values.shape[1])[0]
        projection = fit_projection(self.rows, self.total_query_count, k, thread_count) if kind == INT8_DOT else None
        return Filter(self.rows, self.formula, FilterPlan(self.total_query_count, kind, projection), thread_count)

    def _needs_new_filter(self) -> bool:
        if not self.filters:
            return True
        planned_count = max(self.filters[0].plan.query_count, QUERIES_PER_PARTITION * 2)
        return planned_count < MAX_PLANNED_QUERIES and self.total_query_count >= REPLAN_FACTOR * planned_count

    def search(self, queries: Floats, bounds: Floats, result: KnnResult, thread_count: int) -> None:
        self._search_with_fallback(self.filters, 0, queries, bounds, result, thread_count)

    def search_lists(
        self, queries: Floats, list_ids: Ints, bounds: Floats, result: KnnResult, thread_count: int
    ) -> None:
        """Search only the inverted lists `list_ids`, of shape (queries, nprobe). The first filter must have lists."""
        self._search_filter(self.filters[0], queries, bounds, result, thread_count, list_ids)

    def _search_with_fallback(
        self, filters: list[Filter], level: int, queries: Floats, bounds: Floats, result: KnnResult, thread_count: int
    ) -> None:
        """Search with `filters[level]`, and retry the queries on which it fails with a finer filter or brute force."""
        failed = self._search_filter(filters[level], queries, bounds, result, thread_count)
        if not len(failed):
            return
        queries, bounds, retry_result = (
            queries[failed],
            bounds[failed],
            KnnResult.empty(len(failed), result.rows.shape[1]),
        )
        plan = filters[level].get_finer_plan()
        if plan is None or self._has_many_ties(queries[:1], result.rows.shape[1]):
            search_brute_force(self.formula, self.rows, queries, bounds, retry_result, thread_count)
        else:
            with self._get_build_lock():
                if len(filters) == level + 1:
                    # Slice assignment is idempotent, in case another thread has built the filter too.
                    filters[level + 1 : level + 2] = [Filter(self.rows, self.formula, plan, thread_count)]
            self._search_with_fallback(filters, level + 1, queries, bounds, retry_result, thread_count)
        result.distances[failed], result.rows[failed] = retry_result

    def _get_build_lock(self) -> AbstractContextManager[object]:
        """Return the lock that keeps concurrent searches from each building a finer filter."""
        return get_global_lock()

    def _has_many_ties(self, query: Floats, k: int) -> bool:
        """Return whether so many of the first rows tie with their k-th nearest, in float32, that no filter helps."""
        row_count = min(len(self.rows.values), 1024 + 16 * k)
        distances = np.sort(compute_reduced_distances(self.formula, self.rows, query, 0, row_count)[0, :row_count])
        return bool(distances[int(row_count * BRUTE_FORCE_FRACTION)] <= distances[min(k, row_count) - 1] * (1 + 1e-5))

    def search_all_pairs(self, k: int, thread_count: int) -> KnnResult | None:
        scan_filter = self.filters[0]
        return (
            search_all_pairs(scan_filter, k, thread_count)
            if should_search_all_pairs(scan_filter, k, thread_count)
            else None
        )

    def iter_rows(self, batch_size: int) -> Iterator[tuple[Ints, Floats]]:
        order = self.filters[0].codes.layout.order if self.filters else np.arange(len(self.rows.values))
        order = order[order >= 0]
        for positions in iter_index_batches(len(order), batch_size):
            yield order[positions].astype(np.int64), gather_rows(self.rows, order[positions])

    def _search_filter(
        self,
        scan_filter: Filter,
        values: Floats,
        bounds: Floats,
        result: KnnResult,
        thread_count: int,
        list_ids: Ints | None = None,
    ) -> Ints:
        """Search for the queries `values` with `scan_filter`, among all rows or in each query's `list_ids`.

        Return the indices of the queries on which the filter failed.
        """
        (query_count, k), queries = result.rows.shape, scan_filter.prepare_queries(values, bounds, result, thread_count)
        code_bytes, block_count = scan_filter.codes.tiles.nbytes, len(scan_filter.codes.layout.blocks)
        if list_ids is not None and scan_filter.plan.lists:
            code_bytes = code_bytes * list_ids.shape[1] // len(scan_filter.plan.lists.centroids)
        if query_count == 1 and (thread_count == 1 or code_bytes <= MAX_SINGLE_THREAD_BYTES):
            # The scanner leaves the cache while in use, so that no other thread gets it.
            scanner = self._scanner_cache.pop((scan_filter, k), None) or _BatchScanner(
                scan_filter, k, 1, self.final_step
            )
            succeeded, self._scanner_cache = (
                scanner.search_batch(queries, _FIRST_QUERY, 0, block_count, list_ids),
                {(scan_filter, k): scanner},
            )
            return _NO_QUERIES if succeeded else _FIRST_QUERY
        order = (queries.nearest_partition if list_ids is None else list_ids[:, 0]).argsort(kind="stable")
        max_batch_size = min(
            BATCH_QUERIES[code_bytes > MAX_CACHED_BYTES], MAX_BATCH_CANDIDATES // _get_batch_capacity(scan_filter, k)
        )
        batch_size = min(max_batch_size * (1 if list_ids is None else IVF_BATCH_FACTOR), query_count) or 1
        idle_scanners, failed = list[_BatchScanner](), list[Ints]()

        def process_batch(query_indices: Ints, start_block: int, stop_block: int, output: KnnResult) -> None:
            try:
                scanner = idle_scanners.pop()
            except IndexError:
                scanner = _BatchScanner(scan_filter, k, batch_size, self.final_step)
            if failed or not scanner.search_batch(
                queries._replace(result=output), query_indices, start_block, stop_block, list_ids
            ):
                failed.append(query_indices)
            idle_scanners.append(scanner)

        if (
            query_count <= min(batch_size, 16 * thread_count)
            and thread_count > 1
            and code_bytes * query_count > MAX_SINGLE_THREAD_BYTES
        ):
            # There are too few queries to occupy the threads, so each thread scans a range of the blocks.
            search_rows_in_parallel(partial(process_batch, order), block_count, result, thread_count)
        else:
            batch_count = -(-query_count // (batch_size * thread_count)) * thread_count or 1
            balanced_size = min(batch_size, -(-query_count // (batch_count * TILE_QUERIES)) * TILE_QUERIES)
            run_blocks(
                lambda start, stop: process_batch(order[start:stop], 0, block_count, result),
                query_count,
                balanced_size,
                thread_count,
            )
        return np.unique(np.concatenate(failed)) if failed else _NO_QUERIES


def _get_batch_capacity(scan_filter: Filter, k: int) -> int:
    """Return the size of a query's candidate buffer. More columns give looser bounds, and so more candidates."""
    return get_min_capacity(k) + k + min(scan_filter.rows.values.shape[1] + 32, 4 * k + 256)


class _BatchScanner:
    """One thread's buffers, reused from one batch to the next."""

    def __init__(self, scan_filter: Filter, k: int, slot_count: int, final_step: int) -> None:
        capacity, self.final_step = _get_batch_capacity(scan_filter, k), final_step
        self.worker, self.batch = (
            scan_filter.make_worker(k, slot_count, capacity),
            scan_filter.make_batch(slot_count, capacity),
        )
        self.forward_only, self.query_indices = (
            SymmetricPairState(self.batch, NO_THRESHOLDS),
            self.batch.states["query_index"],
        )
        self.is_partitioned, self.lists = len(scan_filter.partitions.centers) > 1, scan_filter.plan.lists

    def search_batch(self, queries: Queries, query_indices: Ints, start: int, stop: int, list_ids: Ints | None) -> bool:
        """Search the blocks from `start` to `stop` for `query_indices`, each in its nearest partition or list first.

        Return False, without writing results, if the filter passes too many rows.
        """
        batch = (
            self.batch
            if len(query_indices) == len(self.query_indices)
            else slice_batch(self.batch, 0, len(query_indices))
        )
        self.query_indices[: len(query_indices)] = query_indices
        task = ScanTask(
            start=start, stop=stop, is_new_batch=True, in_nearest_partition=True, final_step=self.final_step
        )
        worker, first_batch, second_batch = self.worker, batch, batch
        if list_ids is not None and self.lists:
            # No fallback: it would be exact, so the results would depend on which batches had failed.
            worker, nlist = worker._replace(rerank_budget=UNLIMITED_BUDGET), len(self.lists.centroids)
            first_batch, second_batch = (
                batch._replace(probes=ListProbes.from_list_ids(ids, nlist))
                for ids in np.hsplit(list_ids[query_indices], [1])
            )
        elif not self.is_partitioned:
            return self._run_task(worker, queries, batch, task)
        if not self._run_task(worker, queries, first_batch, task._replace(final_step=TIGHTEN_BOUNDS)):
            return False
        return self._run_task(
            worker, queries, second_batch, task._replace(is_new_batch=False, in_nearest_partition=False)
        )

    def _run_task(self, worker: Worker, queries: Queries, batch: QueryBatch, task: ScanTask) -> bool:
        while (next_block := scan_blocks(worker, queries, batch, task, self.forward_only)) not in (task.stop, FAILED):
            raise_if_cancelled()
            task = task._replace(start=next_block, is_new_batch=False)
        return next_block != FAILED


def _get_all_pairs_capacity(scan_filter: Filter, k: int) -> int:
    return get_min_capacity(k) + scan_filter.codes.column_count // 4


def should_search_all_pairs(scan_filter: Filter, k: int, thread_count: int) -> bool:
    """Return whether `search_all_pairs` is valid, and faster than querying each row.

    The bounds on a pair hold for both of its rows only if the transform is the identity. Several partitions already
    skip more than half of the pairs.
    """
    layout = scan_filter.codes.layout
    return (
        scan_filter.transform.is_identity
        and len(layout.centers) == 1
        and len(layout.blocks) >= 4 * thread_count
        and len(layout.order) * scan_filter.codes.column_count >= 2 * ALL_PAIRS_COST_PER_NEIGHBOR * k
        and len(layout.order) * _get_all_pairs_capacity(scan_filter, k) <= MAX_ALL_PAIRS_CANDIDATES
    )


def search_all_pairs(scan_filter: Filter, k: int, thread_count: int) -> KnnResult | None:
    """Return the k nearest rows of each row, itself included, or None if the filter passes too many rows.

    Each pair is scored once, and every row keeps a candidate buffer throughout. The rows of a block scan the earlier
    blocks, whose rows collect candidates from the same scores, and then their own block. Earlier blocks lie nearer the
    center and hold most rows' neighbors, so few pairs pass in the reverse direction. A thread locks both blocks that it
    works on, the later one first.
    """
    layout, row_count, capacity = (
        scan_filter.codes.layout,
        len(scan_filter.rows.values),
        _get_all_pairs_capacity(scan_filter, k),
    )
    queries = Queries(
        values=np.empty((0, 0)),
        points=ScaledMatrix(np.empty((0, 0))),
        nearest_partition=np.zeros(row_count, np.uint8),
        bounds=np.full(row_count, UNBOUNDED),
        projection_errors=np.empty(0),
        result=KnnResult.empty(row_count, k),
    )
    all_rows = scan_filter.make_batch(len(layout.order), capacity)
    all_rows.states["query_index"] = layout.order
    # A single partition has padding only at its end, so the first `row_count` slots are the rows' positions.
    forward_only, symmetric = (
        SymmetricPairState(all_rows, NO_THRESHOLDS),
        SymmetricPairState(all_rows, np.empty(len(layout.order), np.float32)),
    )
    batches = [slice_batch(all_rows, block["start"], min(block["stop"], row_count)) for block in layout.blocks]
    locks, failed = [Lock() for _ in batches], Event()
    empty_task = ScanTask(start=0, stop=0, is_new_batch=False, in_nearest_partition=True, final_step=NO_FINAL_STEP)

    def scan_earlier_blocks(block: int, _: int) -> None:
        worker = scan_filter.make_worker(k, scan_filter.max_block_size, capacity)
        with locks[block]:
            for other_block in range(block + 1):
                if failed.is_set():
                    return
                task = empty_task._replace(start=other_block, stop=other_block + 1)
                lock, pair_state = (
                    (locks[other_block], symmetric) if other_block < block else (nullcontext(), forward_only)
                )
                with lock:
                    if scan_blocks(worker, queries, batches[block], task, pair_state) == FAILED:
                        failed.set()
                raise_if_cancelled()

    def write_results(block: int, _: int) -> None:
        worker = scan_filter.make_worker(k, scan_filter.max_block_size, capacity)
        scan_blocks(worker, queries, batches[block], empty_task._replace(final_step=WRITE_EXACT), forward_only)

    scan_blocks(
        scan_filter.make_worker(k, 0, capacity),
        queries,
        slice_batch(all_rows, 0, row_count),
        empty_task._replace(is_new_batch=True),
        forward_only,
    )
    run_blocks(scan_earlier_blocks, len(batches), 1, thread_count)
    if failed.is_set():
        return None
    run_blocks(write_results, len(batches), 1, thread_count)
    return queries.result
