"""Inverted lists (IVF): group the rows by their nearest k-means centroid, and rank the lists for a query.

This k-means has thousands of centroids, and uses the scan engine to find the nearest. The scan's own few partitions
therefore need a separate k-means, in `quantized/partitions.py`.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from nearkin.runtime.parallel import map_in_threads, run_blocks
from nearkin.search.distance import FINISH_IDENTITY, TERM_SQUARED, DistanceFormula, ScaledMatrix
from nearkin.search.engines.quantized.engine import ScanEngine
from nearkin.search.engines.quantized.kernels import WRITE_ESTIMATES
from nearkin.search.engines.quantized.matmul import gather_rows, select_quantile
from nearkin.search.engines.quantized.partitions import MAX_PLANNED_QUERIES, InvertedLists, split_by_label
from nearkin.search.results import UNBOUNDED, Floats, Ints, KnnResult

# Limits on `nlist`. More lists mean fewer rows to scan, but more centroids to rank, and more padding in tiles.
MIN_ROWS_PER_LIST, LISTS_PER_SQRT_ROWS, MAX_NLIST = 200, 3, 2**16 - 1

# The size of the k-means training. Doubling both values saves up to a tenth of the scan.
TRAINING_ROWS_PER_LIST, KMEANS_ITERATIONS = 24, 2

# A list is ranked by the squared distance to its centroid, plus this weight times its variance. At 0, a diffuse list
# ranks like a compact one; at 1, a list is ranked by its average row rather than its nearest.
VARIANCE_WEIGHT = 0.5

# The elements of the rows that a thread converts to float64 at a time, so that they stay in its cache.
ASSIGNMENT_BATCH_ELEMENTS = 1 << 17

# The queries for which a thread ranks the lists at a time. Fewer balance the load; more amortize the call.
MIN_RANKING_BATCH, MAX_RANKING_BATCH = 128, 512

SQUARED_EUCLIDEAN = DistanceFormula(TERM_SQUARED, FINISH_IDENTITY)


def choose_nlist(row_count: int) -> int:
    return min(row_count // MIN_ROWS_PER_LIST, LISTS_PER_SQRT_ROWS * math.isqrt(row_count), MAX_NLIST)


class _CentroidEngine(ScanEngine):
    """A scan of centroids that ranks them by the filter's estimated distances."""

    final_step = WRITE_ESTIMATES

    def __init__(self, centroids: ScaledMatrix, thread_count: int) -> None:
        super().__init__(centroids, SQUARED_EUCLIDEAN)
        # Build the final plan at once, so that the codes never change.
        self.prepare_for_queries(MAX_PLANNED_QUERIES, 1, thread_count)

    def search_in_batches(
        self, get_queries: Callable[[slice], Floats], result: KnnResult, batch_size: int, thread_count: int
    ) -> KnnResult:
        """Fill and return `result`.

        `batch_size` must not depend on `thread_count`: a batch on which the filter fails gets different estimates.
        """

        def process_block(start: int, stop: int) -> None:
            self.search(
                get_queries(slice(start, stop)), np.full(stop - start, UNBOUNDED), result.slice_queries(start, stop), 1
            )

        run_blocks(process_block, len(result.rows), batch_size, thread_count)
        return result

    def _get_build_lock(self) -> AbstractContextManager[object]:
        """Skip the lock: the thread that waits for the batches may hold it, and encoding centroids is cheap."""
        return nullcontext()


def train_lists(rows: ScaledMatrix, nlist: int, thread_count: int) -> InvertedLists:
    """Cluster `rows` by k-means into at most `nlist` lists, none of them empty."""
    all_indices = np.arange(len(rows.values))
    train_indices = np.random.default_rng(0).permutation(all_indices)[: nlist * TRAINING_ROWS_PER_LIST]
    centroids = gather_rows(rows, train_indices[:nlist])
    for _ in range(KMEANS_ITERATIONS):
        labels = _find_nearest_centroids(rows, train_indices, centroids, thread_count).rows[:, 0]
        clusters = split_by_label(train_indices[np.argsort(labels, kind="stable")], labels, len(centroids))
        centroids = np.array(
            map_in_threads(
                lambda cluster: gather_rows(rows, cluster).mean(axis=0), [*filter(len, clusters)], thread_count
            )
        )
    nearest = _find_nearest_centroids(rows, all_indices, centroids, thread_count)
    nonempty, list_ids, sizes = np.unique(nearest.rows[:, 0], return_inverse=True, return_counts=True)
    return InvertedLists(
        centroids[nonempty], np.bincount(list_ids, nearest.distances[:, 0]) / sizes, list_ids.astype(np.uint16)
    )


def _find_nearest_centroids(rows: ScaledMatrix, row_indices: Ints, centroids: Floats, thread_count: int) -> KnnResult:
    engine, result = _CentroidEngine(cast_like(rows, centroids), thread_count), KnnResult.empty(len(row_indices), 1)
    return engine.search_in_batches(
        lambda batch: gather_rows(rows, row_indices[batch]),
        result,
        ASSIGNMENT_BATCH_ELEMENTS // centroids.shape[1],
        thread_count,
    )


def cast_like(rows: ScaledMatrix, points: Floats) -> ScaledMatrix:
    """Cast `points` to float32 unless `rows` are float64. That halves memory traffic, and reuses compiled kernels."""
    max_value = np.finfo(np.float32).max
    return ScaledMatrix(
        points if rows.values.dtype == np.float64 else points.clip(-max_value, max_value).astype(np.float32)
    )


def search_exact(engine: ScanEngine, queries: Floats, k: int, thread_count: int) -> KnnResult:
    """Return the true k nearest rows of `queries`, even if `engine` is an `IVFEngine`."""
    result = KnnResult.empty(len(queries), k)
    engine.prepare_for_queries(len(queries), k, thread_count)
    ScanEngine.search(engine, queries, np.full(len(queries), UNBOUNDED), result, thread_count)
    return result


class CoarseQuantizer:
    """Ranks the lists for a query. Each centroid has an extra column, which adds its variance term to any distance."""

    def __init__(self, rows: ScaledMatrix, lists: InvertedLists) -> None:
        # Subtracting a constant keeps the extra column small, and so keeps the codes precise.
        excess_variances = np.maximum(lists.variances - select_quantile(lists.variances, 0.1), 0)
        self.points = np.column_stack([lists.centroids, np.sqrt(VARIANCE_WEIGHT * excess_variances)])
        self.engine = _CentroidEngine(cast_like(rows, self.points), 1)
        self.list_ids, self.list_sizes = lists.list_ids, np.bincount(lists.list_ids, minlength=len(self.points))

    def find_nearest_lists(self, queries: Floats, nprobe: int, thread_count: int) -> Ints:
        """Return the IDs of the `nprobe` nearest lists of each query, nearest first."""
        points = np.zeros((len(queries), self.points.shape[1]))
        points[:, :-1] = queries
        batch_size = min(max(len(points) // 8, MIN_RANKING_BATCH), MAX_RANKING_BATCH)
        return self.engine.search_in_batches(
            lambda batch: points[batch], KnnResult.empty(len(points), nprobe), batch_size, thread_count
        ).rows

    def get_list_ranks(self, nearest_lists: Ints, rows: Ints) -> Ints:
        """Return the rank in `nearest_lists` of the list of each of a query's `rows`, or nprobe if it is absent."""
        query_indices, nprobe = np.arange(len(nearest_lists))[:, None], nearest_lists.shape[1]
        ranks = np.full((len(nearest_lists), len(self.points)), nprobe, np.uint16)
        ranks[query_indices, nearest_lists] = np.arange(nprobe)
        return ranks[query_indices, self.list_ids[rows]].astype(np.int64)

    def rank_all_lists(self, queries: Floats, rows: Ints, thread_count: int) -> tuple[Ints, Floats]:
        """Return `get_list_ranks` among all lists, and the mean fraction of rows scanned at nprobe = 1, 2, 3..."""
        nearest_lists = self.find_nearest_lists(queries, len(self.list_sizes), thread_count)
        scanned_fractions = self.list_sizes[nearest_lists].mean(axis=0).cumsum() / self.list_sizes.sum()
        return self.get_list_ranks(nearest_lists, rows), scanned_fractions
