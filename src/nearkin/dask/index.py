"""`Index` over a Dask array, and the measurement of its recall over all shards."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed, delayed

from nearkin._sampling import sample_indices
from nearkin.dask.partitions import (
    Chunk,
    call_without_graph_warning,
    compute_in_groups,
    concatenate_blocks,
    make_batches,
    to_blocks,
    to_task,
)
from nearkin.dask.shards import (
    build_shard,
    get_kth_distances,
    merge_shard_results,
    search_in_rounds,
    search_shard,
    tree_reduce,
)
from nearkin.dask.spatial_partitioning import (
    RegionResult,
    assemble_results,
    build_region_shards,
    route_queries,
    should_partition_spatially,
)
from nearkin.runtime.parallel import resolve_thread_count
from nearkin.search.factory import EngineName
from nearkin.search.metrics import Metric, resolve_metric
from nearkin.search.results import NO_ROW, KnnResult
from nearkin.search.topk import copy_without_self
from nearkin.search.validation import as_matrix, check_neighbor_count, check_recall

# For a smaller batch, the tasks that route its queries take longer than searching all regions.
MIN_ROUTED_QUERIES = 4096

# A region receives only part of a batch, so routed batches can be this much larger, which amortizes the task overhead.
ROUTED_BATCH_FACTOR = 4

# The sample size for `recall_`. Each query costs an exact search; this many give an error of about 0.005.
MAX_RECALL_QUERIES = 1000

# The result for one batch: merged, or per region.
BatchResult = KnnResult | list[RegionResult]


class _RecallSample(NamedTuple):
    """A sample of the latest queries, and the distances that were returned. Either may be a Dask array."""

    queries: Any
    distances: Any
    k: int  # The k of the search, which is one more than was requested if the queries are the indexed rows.


class Index:
    """Nearest-neighbor search over the rows of a Dask array. It is exact unless `recall` is set.

    Each chunk of rows is indexed once. Rows of up to 6 columns are first shuffled into as many regions of space, so
    that a query searches few. The results are those of `nearkin.Index`.

    Parameters
    ----------
    X : dask.array.Array of shape (rows, columns)
        The rows: finite numbers. Under "nan_euclidean", NaN marks a missing value. Their source must stay readable and
        unchanged, to rebuild the shards of a lost worker.
    metric : str or callable, default="euclidean"
        "euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski", "cosine", "correlation", "mahalanobis",
        "seuclidean", "hamming", "jaccard", "haversine", "nan_euclidean", any other SciPy metric name, or a function of
        two rows.
    p : float, optional
        The exponent of "minkowski", above 0. By default 2.
    metric_params : dict, optional
        `V` or `VI` for "mahalanobis" and `V` for "seuclidean", which by default are estimated from `X`; or keyword
        arguments for the SciPy metric or the function.
    engine : {"auto", "tree", "scan", "gpu"}, default="auto"
        A kd-tree, a filtered scan of all rows, or that scan on a GPU. "auto" selects whichever of the first two is
        estimated to be faster. It affects the speed, never the results.
    n_jobs : int or None, default=1
        The number of threads of one task. Dask runs several tasks at once.
    recall : float, optional
        The fraction of the true k nearest rows that `query` must find on average, such as 0.95. Each shard meets it
        among its own rows. Distances stay exact, and so does a search of regions.

    Attributes
    ----------
    shape : tuple of int
        The row count and the column count.
    recall_ : float or None
        The recall of all shards together, on up to 1,000 of the latest queries. It is measured when it is read. It is
        1 for an exact index, and otherwise None before any search.

    Examples
    --------
    >>> import dask.array as da
    >>> from nearkin.dask import Index
    >>> distances, rows = Index(da.arange(100, chunks=50).reshape(-1, 1)).query([[49.75]], k=2)
    >>> distances.tolist(), rows.tolist()
    ([[0.25, 0.75]], [[50, 49]])
    """

    def __init__(
        self,
        X: da.Array,
        metric: str | Callable[..., float] = "euclidean",
        *,
        p: float | None = None,
        metric_params: Mapping[str, Any] | None = None,
        engine: EngineName = "auto",
        n_jobs: int | None = 1,
        recall: float | None = None,
    ) -> None:
        if not isinstance(X, da.Array) or X.ndim != 2 or not X.shape[1] > 0:
            raise ValueError("X must be a Dask array of shape (rows, columns). For a data frame, call to_dask_array().")
        X = X.copy().compute_chunk_sizes() if np.isnan(X.shape[0]) else X
        self.shape: tuple[int, int] = X.shape
        if not len(self):
            raise ValueError(f"X must have at least one row; got shape {X.shape}.")
        self._X, self._metric = X, _fit_metric(X, metric, p, dict(metric_params or {}))
        has_regions = np.count_nonzero(X.chunks[0]) > 1 and should_partition_spatially(X, self._metric)
        self._is_approximate = check_recall(recall) < 1 and not has_regions
        options: dict[str, Any] = {
            "engine": engine,
            "n_jobs": n_jobs,
            "recall": recall if self._is_approximate else None,
        }
        options |= {} if self._metric.is_fitted else {"metric": metric, "p": p, "metric_params": metric_params}
        blocks = [block for block, size in zip(to_blocks(X), X.chunks[0], strict=True) if size]
        offsets = np.cumsum([0, *filter(None, X.chunks[0])]).tolist()
        if has_regions:
            tree, shards = build_region_shards(blocks, offsets, self._metric, options)
        else:
            shared_tasks = to_task(self._metric), to_task(options)
            shards = [delayed(build_shard)(*pair, *shared_tasks) for pair in zip(blocks, offsets, strict=False)]
        self._shards = dask.persist(*shards)
        # This also waits for the shards, so that any build error is raised here.
        boxes = dask.compute(*(shard.bounding_box for shard in self._shards))
        self._regions = (tree, np.array(boxes)) if has_regions else ()
        self._recall_sample: _RecallSample | None = None
        self._measured_recall: float | None = None if self._is_approximate else 1.0

    @property
    def recall_(self) -> float | None:
        """The recall on up to 1,000 of the latest queries. Reading it runs an exact search for them."""
        if self._measured_recall is None and self._recall_sample is not None:
            self._measured_recall = _measure_recall(self._shards, self._recall_sample)
        return self._measured_recall

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        row_count, column_count = self.shape
        return f"Index({row_count:,} rows x {column_count:,}, metric={self._metric.name!r}, {len(self._shards)} shards)"

    def query(self, Q: Any = None, k: int = 1) -> tuple[np.ndarray, np.ndarray] | tuple[da.Array, da.Array]:
        """Find the `k` nearest rows of each query, ordered by (distance, row).

        Queries in a Dask array get lazy Dask arrays. All others get NumPy arrays.

        Parameters
        ----------
        Q : array-like or dask.array.Array of shape (queries, columns), or None
            The queries. With None, each row is a query, and is not its own neighbor.
        k : int, default=1
            The number of neighbors of each query. The index must have that many rows.

        Returns
        -------
        distances : numpy.ndarray or dask.array.Array of shape (queries, k)
        rows : numpy.ndarray or dask.array.Array of shape (queries, k)
            The row numbers.
        """
        k = check_neighbor_count(k, len(self), Q is None)
        queries, search_k = (self._X, k + 1) if Q is None else (Q, k)
        if not isinstance(queries, da.Array):
            queries = as_matrix(Q, "queries", 1, self._metric.allows_nan)
        if queries.ndim != 2 or queries.shape[1] != self.shape[1]:
            raise ValueError(f"Q has shape {queries.shape}, but the index has {self.shape[1]} columns.")
        if np.isnan(queries.shape[0]):
            queries = queries.copy().compute_chunk_sizes()
        tasks_per_batch, size_factor = (len(self._shards), ROUTED_BATCH_FACTOR) if self._regions else (1, 1)
        batches = make_batches(queries, -(-(self.shape[1] + 2 * k) // size_factor), tasks_per_batch)
        sizes, results = [batch.size for batch in batches], self._search_batches(batches, search_k)
        output: tuple[Any, Any]
        if isinstance(Q, da.Array):
            merged = [delayed(_to_knn_result)(result, size, k) for result, size in zip(results, sizes, strict=True)]
            distances, rows = ([result[field] for result in merged] for field in (0, 1))
            output = concatenate_blocks(distances, sizes, (k,), float), concatenate_blocks(rows, sizes, (k,), np.int64)
        else:
            output = _concatenate_results(compute_in_groups(results), sizes, k, Q is None)
        if self._is_approximate and sizes:
            self._recall_sample = _update_recall_sample(queries, output[0], search_k, self._recall_sample)
            self._measured_recall = None
        return output

    def _search_batches(self, batches: list[Chunk], k: int) -> Iterator[Any]:
        """Yield a lazy `BatchResult` with `k` neighbors for each of `batches`."""
        query_count, regions = sum(batch.size for batch in batches), [*map(to_task, self._regions)]
        for batch_index, batch in enumerate(batches):
            submit_search = partial(delayed(search_shard), queries=batch.data, k=k, total_query_count=query_count)
            if regions and batch.size >= MIN_ROUTED_QUERIES:
                yield route_queries(self._shards, regions[0], regions[1], batch.data, k, query_count)
            elif self._is_approximate:  # Passing radii would make the search exact.
                yield tree_reduce([submit_search(shard, None) for shard in self._shards], merge_shard_results)
            else:
                yield search_in_rounds(self._shards, batch_index, submit_search, merge_shard_results, get_kth_distances)


def _fit_metric(X: da.Array, metric: Any, p: float | None, params: dict[str, Any]) -> Metric:
    """Validate `metric`, `p` and `params` before any computation, and then fit the metric on all of `X` if needed."""
    resolved = resolve_metric(metric, p, params, np.zeros((1, X.shape[1])))
    if not resolved.is_fitted:
        return resolved
    rows = X.map_blocks(lambda block: as_matrix(block, "rows", 1).astype(np.float64), meta=np.empty((0, 0)))
    center = (rows[0] + (rows - rows[0]).mean(axis=0)).compute()  # The shift makes a constant column's mean exact.
    if all(value is None for value in params.values()):
        centered = rows - center
        scatter = (centered * centered).sum(axis=0) if resolved.record.has_diagonal_mapping else centered.T @ centered
        params = {"V": scatter.compute() / max(len(rows) - 1, 1)}
    return resolve_metric(metric, p, params, center[None])


def _concatenate_results(
    results: list[BatchResult], sizes: list[int], k: int, is_self_query: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances and rows of all `results`. If `is_self_query`, drop each row from its own neighbors."""
    output, start = KnnResult.empty(sum(sizes), k), 0
    for result, size in zip(results, sizes, strict=True):
        batch_output = output.slice_queries(start, start + size)
        if is_self_query:
            distances, rows = _to_knn_result(result, size, k + 1)
            copy_without_self(KnnResult(distances, rows - start), np.arange(size), batch_output, 1)
            batch_output.rows[:] += start
        else:
            _write_result(result, batch_output, resolve_thread_count(None))
        start += size
    return output.distances, output.rows


def _to_knn_result(result: BatchResult, query_count: int, k: int) -> KnnResult:
    _write_result(result, output := KnnResult.empty(query_count, k), 1)
    return output


def _write_result(result: BatchResult, output: KnnResult, thread_count: int) -> None:
    """Copy `result` into `output`, and raise ValueError if a query has fewer than k neighbors."""
    if isinstance(result, list):
        assemble_results(result, output, thread_count)
    else:
        output.distances[:], output.rows[:] = result
    if (output.rows[:, -1] == NO_ROW).any():
        raise ValueError("Some distances overflow or are undefined; check or scale the columns")


def _update_recall_sample(queries: Any, distances: Any, k: int, previous: _RecallSample | None) -> _RecallSample:
    """Sample `queries` and append them to a compatible `previous` sample, so that single queries are measured too."""
    indices = sample_indices(MAX_RECALL_QUERIES, distances.shape[0])
    latest = _RecallSample(queries[indices], distances[indices], k)
    if isinstance(distances, np.ndarray):
        latest = _RecallSample(*dask.compute(*latest))
    if previous is None or previous.distances.shape[1] != distances.shape[1] or previous.k != k:
        return latest
    if not all(isinstance(sample.queries, np.ndarray) for sample in (previous, latest)):
        return latest
    queries, distances = (np.concatenate([previous[field], latest[field]])[-MAX_RECALL_QUERIES:] for field in (0, 1))
    return _RecallSample(queries, distances, k)


def _measure_recall(shards: Sequence[Delayed], sample: _RecallSample) -> float:
    """Return the fraction of the neighbors in `sample` that are within the true k-th distance."""
    queries, distances = dask.compute(sample.queries, sample.distances)
    radii, queries = to_task(distances[:, -1]), to_task(queries)  # A search with radii is exact.
    results = [delayed(search_shard)(shard, radii, queries, sample.k, 0) for shard in shards]
    (exact,) = call_without_graph_warning(dask.compute, tree_reduce(results, merge_shard_results))
    return float((distances <= exact.distances[:, -1:]).mean())
