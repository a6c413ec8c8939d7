"""Blockwise engines: one for SciPy's metrics, and one for sparse rows under a metric that needs dense input."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.spatial.distance import cdist

from nearkin.runtime.parallel import run_blocks
from nearkin.search.engines.base import Engine
from nearkin.search.engines.brute_force import select_from_block
from nearkin.search.metrics import Metric
from nearkin.search.results import NO_ROW, Floats, Ints, KnnResult, Matrix, iter_index_batches
from nearkin.search.topk import allocate_exact_buffers, merge_knn_results, search_row_blocks

# The maximum queries, row values and rows in one `cdist` call, so that it stays in the cache and takes milliseconds.
BLOCK_QUERIES, BLOCK_VALUES, BLOCK_ROWS = 32, 1 << 16, 4096

# The size of a densified block, in values. Larger blocks build fewer engines and take more memory.
DENSE_BLOCK_VALUES = 1 << 21


class PairwiseEngine(Engine):
    """Computes every distance with SciPy's `cdist`."""

    name = "pairwise"

    def __init__(self, rows: Matrix, metric: Metric) -> None:
        self.rows, self.metric = rows, metric

    def search(self, queries: Floats, bounds: Floats, result: KnnResult, thread_count: int) -> None:
        metric, block_size = self.metric, min(max(BLOCK_VALUES // self.rows.shape[1], 16), BLOCK_ROWS)

        def process_block(start: int, stop: int) -> None:
            buffers = allocate_exact_buffers(result.rows.shape[1])

            def search_block(row_start: int, bounds: Floats, output: KnnResult) -> None:
                rows = self.rows[row_start : row_start + block_size].astype(np.float64)
                distances = cdist(queries[start:stop], rows, metric.scipy_metric, **metric.options)
                row_range = range(row_start, row_start + len(rows))
                select_from_block(metric.formula, distances, row_range, bounds, buffers, output)

            row_starts = range(0, len(self.rows), block_size)
            search_row_blocks(
                search_block, row_starts, metric.formula, bounds[start:stop], result.slice_queries(start, stop)
            )

        # A Python function holds the GIL, and may not be thread-safe.
        thread_count = 1 if callable(metric.scipy_metric) else thread_count
        run_blocks(process_block, len(queries), min(BLOCK_QUERIES, -(-len(queries) // thread_count)), thread_count)

    def iter_rows(self, batch_size: int) -> Iterator[tuple[Ints, Floats]]:
        for indices in iter_index_batches(len(self.rows), batch_size):
            yield indices, self.rows[indices].astype(np.float64)


class DensifyingEngine(Engine):
    """Densifies sparse `rows` one block at a time, and searches each block with a temporary engine from `build`."""

    name = "pairwise"

    def __init__(self, rows: Matrix, metric: Metric, requested_engine: str, build: Callable[..., Engine]) -> None:
        self.rows, self.metric, self.requested_engine, self.build = rows, metric, requested_engine, build

    def search(self, queries: Floats, bounds: Floats, result: KnnResult, thread_count: int) -> None:
        block_size = max(DENSE_BLOCK_VALUES // self.rows.shape[1], 16)

        def search_block(start: int, bounds: Floats, output: KnnResult) -> None:
            block = self.rows[start : start + block_size]
            engine = self.build(block.toarray(), self.metric, self.requested_engine, thread_count)
            block_result = KnnResult.empty(len(queries), min(output.rows.shape[1], block.shape[0]))
            engine.prepare_for_queries(len(queries), block_result.rows.shape[1], thread_count)
            engine.search(queries, bounds, block_result, thread_count)
            block_result.rows[block_result.rows != NO_ROW] += start
            output.distances[:], output.rows[:] = np.inf, NO_ROW
            merge_knn_results(output, block_result)

        search_row_blocks(search_block, range(0, self.rows.shape[0], block_size), self.metric.formula, bounds, result)

    def iter_rows(self, batch_size: int) -> Iterator[tuple[Ints, Floats]]:
        for indices in iter_index_batches(self.rows.shape[0], batch_size):
            yield indices, self.metric.transform_rows(self.rows[indices].toarray())
