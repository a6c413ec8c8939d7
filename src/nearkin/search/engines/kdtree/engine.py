"""The kd-tree engines, which distribute queries over threads in a cache-friendly order."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from nearkin.runtime.parallel import BLOCK_ELEMENTS, raise_if_cancelled, run_blocks
from nearkin.search.distance import DistanceFormula, ScaledMatrix
from nearkin.search.engines.base import Engine
from nearkin.search.engines.kdtree.build import LEAF_ROWS, build_tree
from nearkin.search.engines.kdtree.cost_model import should_use_scan
from nearkin.search.engines.kdtree.query import (
    MAX_VALUES_PER_CALL,
    NO_SELF_INDICES,
    Traversal,
    TreeQueries,
    allocate_traversal,
    locate_queries,
    search_tree,
)
from nearkin.search.engines.quantized.engine import ScanEngine
from nearkin.search.results import UNBOUNDED, Floats, Ints, KnnResult, Matrix

# A range of rows of this size stays in cache while the queries located in it are searched.
WORKING_SET_BYTES = 1 << 15

# A smaller tree fits in cache entirely, so sorting the queries would only cost time.
MIN_TREE_BYTES_TO_SORT = 1 << 18

# Queries per parallel block. Fewer balance the threads better; more amortize the call overhead.
MIN_BLOCK_QUERIES, MAX_BLOCK_QUERIES = 256, 4096

# Fewer queries do not amortize quantizing the rows for a scan.
MIN_FALLBACK_QUERIES = 256

_SINGLE_QUERY_INDICES = np.arange(1)


class TreeEngine(Engine):
    """Exact search in a kd-tree."""

    name = "tree"

    def __init__(self, rows: Matrix, formula: DistanceFormula, thread_count: int) -> None:
        self.formula, self.row_count = formula, len(rows)
        self.tree = build_tree(rows, thread_count)
        self._traversal_cache: dict[int, Traversal] = {}  # keyed by k, for single queries

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_traversal_cache": {}}

    def search(self, queries: Floats, bounds: Floats, result: KnnResult, thread_count: int) -> None:
        batch, k = TreeQueries(queries, bounds, NO_SELF_INDICES), result.rows.shape[1]
        if len(queries) == 1:
            # `pop` gives this thread exclusive use of the scratch space.
            state = self._traversal_cache.pop(k, None) or allocate_traversal(self.tree, k)
            search_tree(self.tree, self.formula, batch, _SINGLE_QUERY_INDICES, state, result)
            self._traversal_cache = {k: state}
            return
        order = self._order_by_locality(queries, thread_count)
        self._run_query_blocks(
            lambda start, stop: self._search_block(batch, order[start:stop], result), len(queries), thread_count
        )

    def search_indexed_rows(self, result: KnnResult, batch_size: int, thread_count: int) -> None:
        def process_block(start: int, stop: int) -> None:
            bounds = np.full(stop - start, UNBOUNDED)
            batch = TreeQueries(self._get_rows(start, stop), bounds, self.tree.order[start:stop])
            self._search_block(batch, np.arange(stop - start), result)

        self._run_query_blocks(process_block, self.row_count, thread_count)

    def iter_rows(self, batch_size: int) -> Iterator[tuple[Ints, Floats]]:
        for start in range(0, self.row_count, batch_size):
            stop = min(start + batch_size, self.row_count)
            yield self.tree.order[start:stop].astype(np.int64), self._get_rows(start, stop)

    def _get_rows(self, start: int, stop: int) -> Floats:
        """Return the rows at the tree positions `start:stop`."""
        return np.ascontiguousarray(self.tree.values[:, start:stop].T, np.float64)

    def _search_block(self, queries: TreeQueries, query_indices: Ints, result: KnnResult) -> None:
        state = allocate_traversal(self.tree, result.rows.shape[1])
        while len(query_indices):
            completed_count, _ = search_tree(self.tree, self.formula, queries, query_indices, state, result)
            query_indices = query_indices[completed_count:]
            raise_if_cancelled()

    def _run_query_blocks(self, process_block: Callable[[int, int], None], query_count: int, thread_count: int) -> None:
        # With many columns one query may visit much of the tree, so even a few queries are worth parallelizing.
        values = self.tree.values
        min_size = MIN_BLOCK_QUERIES if len(values) <= 8 else min(MAX_VALUES_PER_CALL // values.size + 1, 32)
        block_size = min(max(query_count // (8 * thread_count), min_size), MAX_BLOCK_QUERIES)
        run_blocks(process_block, query_count, block_size, thread_count)

    def _order_by_locality(self, queries: Floats, thread_count: int) -> Ints:
        """Return a permutation of `queries` in which consecutive queries visit the same part of the tree."""
        values = self.tree.values
        if values.nbytes < MIN_TREE_BYTES_TO_SORT or len(queries) < MIN_BLOCK_QUERIES or _has_locality(queries):
            return np.arange(len(queries))
        keys = np.empty(len(queries), np.uint16)  # NumPy uses radix sort for 16-bit keys
        resolution = max(WORKING_SET_BYTES // values[:, 0].nbytes, LEAF_ROWS)

        def process_block(start: int, stop: int) -> None:
            nodes = np.zeros(stop - start, np.int64)
            locate_queries(self.tree, self.formula, queries[start:stop], resolution, nodes, keys[start:stop])

        run_blocks(process_block, len(queries), max(BLOCK_ELEMENTS // 2 // queries.shape[1], 16), thread_count)
        return np.argsort(keys, kind="stable")


class TreeWithScanFallback(TreeEngine):
    """A tree that delegates a large batch to a scan if a sample of its queries visits too many nodes.

    The tree was selected by its cost for a few neighbors of its own rows. Other queries, or a larger k, can cost more.
    """

    def search(self, queries: Floats, bounds: Floats, result: KnnResult, thread_count: int) -> None:
        query_count, k = result.rows.shape
        is_large_batch = query_count >= MIN_FALLBACK_QUERIES
        if is_large_batch and should_use_scan(self.tree, self.formula, queries, bounds, k, query_count):
            self._scan_engine.prepare_for_queries(query_count, k, thread_count)
            self._scan_engine.search(queries, bounds, result, thread_count)
        else:
            super().search(queries, bounds, result, thread_count)

    def search_indexed_rows(self, result: KnnResult, batch_size: int, thread_count: int) -> None:
        row_count, k = result.rows.shape
        stride = row_count // MIN_FALLBACK_QUERIES + 1
        sample = np.array(self.tree.values[:, :row_count:stride].T, np.float64, order="C")
        if should_use_scan(self.tree, self.formula, sample, np.full(len(sample), UNBOUNDED), k + 1, row_count):
            self._scan_engine.prepare_for_queries(row_count, k + 1, thread_count)
            self._scan_engine.search_indexed_rows(result, batch_size, thread_count)
        else:
            super().search_indexed_rows(result, batch_size, thread_count)

    @cached_property
    def _scan_engine(self) -> ScanEngine:
        rows = np.empty((self.row_count, len(self.tree.values)), self.tree.values.dtype)
        rows[self.tree.order[: self.row_count]] = self.tree.values[:, : self.row_count].T
        return ScanEngine(ScaledMatrix(rows), self.formula)


def _has_locality(queries: Floats) -> bool:
    """Return whether consecutive `queries` are much nearer than those far apart in the batch, as in tree order."""
    stride = len(queries) // 33
    sample, successors = queries[: 32 * stride : stride], queries[1 : 32 * stride : stride]
    adjacent_distances = np.abs(sample - successors).sum(axis=1)
    baseline_distances = np.abs(sample - np.roll(sample, 16, axis=0)).sum(axis=1)
    return bool(np.count_nonzero(3 * adjacent_distances < baseline_distances) > 24)
