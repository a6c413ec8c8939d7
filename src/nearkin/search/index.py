"""`Index`, the public interface of the search."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from nearkin.runtime.parallel import get_global_lock, resolve_thread_count
from nearkin.search.batching import INITIAL_RADIUS_K, QueryRunner, choose_chunk_size
from nearkin.search.distance import compute_reduced_bounds
from nearkin.search.engines.base import Engine
from nearkin.search.engines.ivf.recall import Recall
from nearkin.search.factory import EngineName, build_engine, create_zero_row, uses_sparse_engine
from nearkin.search.metrics import copy_metric_params, get_metric_record, resolve_metric
from nearkin.search.results import NO_ROW, UNBOUNDED, Floats, Ints, KnnResult, Matrix, Within
from nearkin.search.segments import Segment, SegmentedEngine, compact_segments, remove_rows
from nearkin.search.serialization.index_file import IndexState, read_index, write_index
from nearkin.search.validation import (
    MAX_ROWS,
    MAX_VALUE,
    as_csr,
    as_matrix,
    as_row_numbers,
    check_neighbor_count,
    check_recall,
    copy_for_storage,
    is_sparse,
)

_SINGLE_QUERY_BOUNDS = np.array([UNBOUNDED])


class Index:
    """Nearest-neighbor search over a copy of `X`. It is exact unless `recall` is set.

    Rows are numbered from 0. Neighbors are ordered by (distance, row), so the engine, the thread count and the batch
    size never change an exact result. An index can be saved, pickled, and queried from several threads.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (rows, columns)
        The rows: finite numbers of magnitude up to 1e150. Under "nan_euclidean", NaN marks a missing value.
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
        estimated to be faster. It changes the speed, never the result.
    n_jobs : int, optional
        The number of threads. None or -1 is every usable core, and -2 all but one.
    recall : float, optional
        The fraction of the true k nearest rows that `query` must find on average, such as 0.95. It then scans only as
        many rows as a sample of the queries shows to be needed. Distances stay exact, and so does `query_radius`.

    Attributes
    ----------
    shape : tuple of int
        The row count and the column count.
    recall_ : float or None
        The recall on the sample that calibrated the latest search, which may consist of earlier queries. It is 1 if
        that search was exact, and None if `recall` is set and there has been no search.

    Examples
    --------
    >>> from nearkin import Index
    >>> index = Index([[0, 0], [3, 4], [6, 8]])
    >>> distances, rows = index.query([[0, 0]], k=2)
    >>> distances.tolist(), rows.tolist()
    ([[0.0, 5.0]], [[0, 1]])
    >>> index.query_radius([[6, 8]], 5).rows.tolist()
    [2, 1]
    """

    def __init__(
        self,
        X: Any,
        metric: str | Callable[..., float] = "euclidean",
        *,
        p: float | None = None,
        metric_params: Mapping[str, Any] | None = None,
        engine: EngineName = "auto",
        n_jobs: int | None = None,
        recall: float | None = None,
    ) -> None:
        thread_count, record = resolve_thread_count(n_jobs), get_metric_record(metric)
        self._recall = Recall(target_recall) if (target_recall := check_recall(recall)) < 1 else None
        rows = as_matrix(X, "rows", thread_count, allow_nan=record is not None and record.allows_nan)
        if not (0 < rows.shape[0] <= MAX_ROWS and rows.shape[1]):
            raise ValueError(f"An index needs 1 to {MAX_ROWS:,} rows and at least one column, not shape {rows.shape}")
        self.shape: tuple[int, int] = rows.shape
        self.n_jobs, self._requested_engine = n_jobs, engine
        self._metric_arguments = metric, p, copy_metric_params(metric_params)
        self._metric = resolve_metric(metric, p, metric_params, rows)
        self._is_sparse, self._uses_sparse_engine = is_sparse(rows), uses_sparse_engine(rows, self._metric)
        self._row_bytes = (rows.data.nbytes if self._is_sparse else rows.nbytes) / len(self)
        self._query_bytes = 16 + 12 * rows.nnz // len(self) if self._uses_sparse_engine else 8 * rows.shape[1]
        # The only engine until the first `add` or `remove`, which moves it into `_segments`.
        self._initial_engine: Engine | None = build_engine(rows, self._metric, engine, thread_count, self._recall)
        # A rebuild recovers coordinates from the engines, except for sparse rows and fitted metrics.
        self._raw_rows = rows if self._is_sparse else rows.copy() if self._metric.is_fitted else None
        self._stores_raw_rows = self._raw_rows is not None
        self._segments: list[Segment] = []
        self._next_row_number = len(self)

    @property
    def engine(self) -> str:
        """The engine in use, such as "tree", "scan", "gpu", "sparse", "bits", "incomplete" or "pairwise"."""
        return self._prepare_engine(query_count=1)[0].name if len(self) else "none"

    @property
    def recall_(self) -> float | None:
        """The recall on the query sample that calibrated the latest search; 1 if that search was exact."""
        return 1.0 if self._recall is None else self._recall.measured

    @property
    def numbers(self) -> Ints:
        """The numbers of the rows in the index, ascending."""
        if self._initial_engine is not None or not len(self):
            return np.arange(len(self))
        return np.concatenate([segment.numbers[segment.is_live] for segment in self._segments])

    @property
    def nbytes(self) -> int:
        """The approximate memory usage of the index, in bytes."""
        return int(len(self) * (self._row_bytes + (16 if self._is_sparse else self.shape[1] + 16)))

    def add(self, X: Any) -> Ints:
        """Add a copy of the rows `X`. Results then equal those of a newly built index.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (rows, columns)
            The new rows.

        Returns
        -------
        numpy.ndarray of shape (rows,)
            Their row numbers, which follow all earlier ones. A number is never reused.
        """
        thread_count = resolve_thread_count(self.n_jobs)
        rows = as_matrix(X, "rows", thread_count, self._metric.allows_nan)
        if rows.shape[1] != self.shape[1]:
            raise ValueError(f"The new rows have {rows.shape[1]} columns, but the index has {self.shape[1]}")
        if len(self) + rows.shape[0] > MAX_ROWS:
            raise ValueError(f"An index holds at most {MAX_ROWS:,} rows, not {len(self) + rows.shape[0]:,}")
        if not rows.shape[0]:
            return np.arange(0)
        rows = (
            as_csr(rows)
            if self._is_sparse
            else copy_for_storage(rows.toarray() if is_sparse(rows) else rows, thread_count)
        )
        rows = rows if self._stores_raw_rows else self._metric.transform_rows(rows)
        with get_global_lock():
            numbers = self._next_row_number + np.arange(rows.shape[0])
            self._convert_to_segments().append(Segment.from_rows(numbers, None, rows))
            self._next_row_number += len(numbers)
            self.shape = len(self) + len(numbers), self.shape[1]
        return numbers.copy()

    def remove(self, rows: ArrayLike | set[int]) -> None:
        """Remove `rows`. The remaining rows keep their numbers.

        Parameters
        ----------
        rows : int, or array-like or set of int
            The row numbers. Rows are numbered from 0, in insertion order.
        """
        numbers = as_row_numbers(rows)
        with get_global_lock():
            self._segments = remove_rows(self._convert_to_segments(), numbers)
            self.shape = len(self) - len(numbers), self.shape[1]

    def save(self, path: str | PathLike[str]) -> None:
        """Write the index to `path`, for `Index.load`. The file contains every row in the index, and no code.

        Parameters
        ----------
        path : str or path-like
            The file. If saving fails, an existing file stays intact.

        Raises
        ------
        ValueError
            If the metric is a function.
        """
        if len(self):
            self._prepare_engine(query_count=1)
        state = IndexState(
            metric_arguments=self._metric_arguments,
            metric=self._metric,
            column_count=self.shape[1],
            is_sparse=self._is_sparse,
            next_row_number=self._next_row_number,
            row_bytes=self._row_bytes,
            recall=self._recall,
            segments=[Segment.from_rows(self.numbers, self._initial_engine, self._raw_rows)]
            if self._initial_engine
            else self._segments,
        )
        write_index(state, Path(path))

    @classmethod
    def load(cls, path: str | PathLike[str], *, engine: EngineName = "auto", n_jobs: int | None = None) -> Self:
        """Open an index that `save` wrote, on any machine. Its exact results are bit-identical.

        A large file is memory-mapped and shared between processes. While it is in use, replace it only with `save` or
        by renaming, and never modify it in place.

        Parameters
        ----------
        path : str or path-like
            The index file.
        engine : {"auto", "tree", "scan", "gpu"}, default="auto"
            As in `Index`.
        n_jobs : int, optional
            The number of threads. None or -1 is every usable core, and -2 all but one.

        Returns
        -------
        Index

        Raises
        ------
        ValueError
            If the file is damaged, or is not an index.

        Examples
        --------
        >>> from nearkin import Index
        >>> Index([[0, 0], [3, 4], [6, 8]]).save("points.index")
        >>> Index.load("points.index").query([[3, 3]])[1].tolist()
        [[1]]
        """
        state = read_index(Path(path), engine, resolve_thread_count(n_jobs))
        (metric, p, metric_params), segments = state.metric_arguments, state.segments
        placeholder = create_zero_row(state.column_count, state.is_sparse)
        index = cls(placeholder, metric, p=p, metric_params=metric_params, n_jobs=n_jobs)
        index.shape = sum(segment.live_count for segment in segments), state.column_count
        index._metric, index._requested_engine, index._next_row_number = state.metric, engine, state.next_row_number
        if len(segments) == 1 and len(index) == state.next_row_number:
            index._initial_engine, index._raw_rows = segments[0].engine, segments[0].rows
        else:
            index._initial_engine, index._raw_rows, index._segments = None, None, segments
        index._row_bytes, index._recall = state.row_bytes, state.recall
        index._query_bytes += int(1.5 * state.row_bytes) if index._uses_sparse_engine else 0
        return index

    def __getstate__(self) -> dict[str, Any]:
        if any(segment.live_count < len(segment.numbers) for segment in self._segments):
            self._prepare_engine(query_count=np.inf)  # The pickle must not contain removed rows.
        return self.__dict__

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Index({len(self):,} rows x {self.shape[1]:,}, metric={self._metric.name!r}, engine={self.engine!r})"

    def query(self, Q: Any = None, k: int = 1) -> tuple[Floats, Ints]:
        """Find the `k` nearest rows of each query, ordered by (distance, row).

        Parameters
        ----------
        Q : array-like or sparse matrix of shape (queries, columns), or None
            The queries. With None, each row is a query, in the order of `numbers`, and is not its own neighbor.
        k : int, default=1
            The number of neighbors of each query. The index must have that many rows.

        Returns
        -------
        distances : numpy.ndarray of shape (queries, k)
        rows : numpy.ndarray of shape (queries, k)
            The row numbers.
        """
        result = self.search(Q, check_neighbor_count(k, len(self), Q is None))
        if self._metric.may_be_non_finite and (result.rows[:, -1] == NO_ROW).any():
            raise ValueError(
                f"Some {self._metric.name} distances overflow or are undefined; check or scale the columns"
            )
        return result.distances, result.rows

    def search(self, Q: Any, k: int, radii: Floats | None = None, total_query_count: int = 0) -> KnnResult:
        """Run `query` without validating `k`, for an index that is one shard of a larger search.

        Parameters
        ----------
        Q : array-like or sparse matrix of shape (queries, columns), or None
            The queries. With None, each row is a query, in the order of `numbers`, and is not its own neighbor.
        k : int
            The number of neighbors of each query. The index must have that many rows.
        radii : numpy.ndarray of shape (queries,), optional
            For each query, a distance beyond which rows may be omitted.
        total_query_count : int, default=0
            The number of queries in all batches, if known. More queries justify more preprocessing.

        Returns
        -------
        KnnResult
            `distances` and `rows`, each of shape (queries, k). An unused slot holds infinity and -1.
        """
        thread_count, engine = self._start_search(), self._initial_engine
        if engine is not None and radii is None and not total_query_count and self._can_use_fast_path(Q):
            engine.prepare_for_queries(1, k, thread_count)
            engine.search(Q.astype(np.float64), _SINGLE_QUERY_BOUNDS, result := KnnResult.empty(1, k), thread_count)
            return result
        bounds = None if radii is None else compute_reduced_bounds(self._metric.formula, radii)
        runner = self._create_runner(Q, k, thread_count, total_query_count)
        return runner.search_knn(k, bounds, is_exact=self._recall is None)

    def search_all_pairs(self, k: int) -> KnnResult | None:
        """Search with the indexed rows as the queries, scoring each pair once. Each row is also its own neighbor.

        Parameters
        ----------
        k : int
            The number of neighbors of each row. The index must have that many rows.

        Returns
        -------
        KnnResult or None
            As from `search`, but with indices into `numbers`. None if this would be no faster than `search`.
        """
        thread_count = self._start_search()
        if self._metric.may_be_non_finite:
            return None
        return self._create_runner(None, k, thread_count).engine.search_all_pairs(k, thread_count)

    def query_radius(self, Q: Any, radius: ArrayLike) -> Within:
        """Find the rows within `radius` of each query, inclusive, ordered by (distance, row).

        Parameters
        ----------
        Q : array-like or sparse matrix of shape (queries, columns), or None
            The queries. With None, each row is a query, in the order of `numbers`, and is not its own neighbor.
        radius : float or array-like of shape (queries,)
            The maximum distance of a neighbor.

        Returns
        -------
        Within
            A named tuple of the arrays `starts`, `distances` and `rows`. The neighbors of query i are
            `rows[starts[i]:starts[i + 1]]`.
        """
        runner = self._create_runner(Q, INITIAL_RADIUS_K, self._start_search())
        radii, query_count = np.asarray(radius), runner.query_count
        if radii.dtype.kind not in "iuf" or radii.shape not in ((), (query_count,)) or not (radii >= 0).all():
            raise ValueError(f"radius must be a number of at least 0, or one for each of the {query_count} queries")
        radii = np.broadcast_to(radii.astype(np.float64), query_count)
        return runner.search_radius(radii, self._metric.formula, len(self))

    def _start_search(self) -> int:
        """Reset the measured recall to 1, which an approximate engine overwrites, and return the thread count."""
        if self._recall is not None:
            self._recall.measured = 1.0
        return resolve_thread_count(self.n_jobs)

    def _can_use_fast_path(self, Q: Any) -> bool:
        """Return whether `Q` is one row that can skip chunking and conversion, which cost more than a tree search."""
        return (
            type(Q) is np.ndarray
            and Q.shape == (1, self.shape[1])
            and Q.dtype.kind in "fiu"
            and not (self._uses_sparse_engine or self._metric.mapping or self._metric.may_be_non_finite)
            and (Q.dtype.kind != "f" or float(np.vdot(Q, Q)) <= MAX_VALUE)
        )

    def _convert_to_segments(self) -> list[Segment]:
        """Move the initial engine, if any, into a segment, and return the segments."""
        if self._initial_engine is not None:
            self._segments = [Segment.from_rows(self.numbers, self._initial_engine, self._raw_rows)]
            self._initial_engine = self._raw_rows = None
        return self._segments

    def _prepare_engine(self, query_count: float) -> tuple[Engine, Ints | None]:
        """Return an engine for `query_count` queries, and its row numbers, or None if its results need no mapping."""
        if (engine := self._initial_engine) is not None:
            return engine, None
        if not len(self):
            raise ValueError("Every row has been removed from the index; call add() before searching")
        with get_global_lock():
            query_count = np.inf if self._metric.is_fitted else query_count
            segments = self._segments = compact_segments(self._segments, self._build_segment, query_count)
        segment = segments[0]
        if segment.engine is None or len(segments) > 1 or segment.live_count < len(segment.numbers):
            return SegmentedEngine(segments, self._metric.formula, self._recall is None), None
        return segment.engine, segment.numbers

    def _build_segment(self, numbers: Ints, rows: Matrix) -> Segment:
        if self._metric.is_fitted:
            self._metric = resolve_metric(*self._metric_arguments, rows)
        metric = self._metric if self._stores_raw_rows else replace(self._metric, mapping=None)
        engine = build_engine(rows, metric, self._requested_engine, resolve_thread_count(self.n_jobs), self._recall)
        return Segment.from_rows(numbers, engine, rows if self._stores_raw_rows else None)

    def _create_runner(self, Q: Any, k: int, thread_count: int, total_query_count: int = 0) -> QueryRunner:
        """Validate `Q`, prepare an engine for it, and choose the chunk size."""
        queries = None if Q is None else as_matrix(Q, "queries", thread_count, self._metric.allows_nan)
        query_count, column_count = self.shape if queries is None else queries.shape
        if column_count != self.shape[1]:
            raise ValueError(f"The queries have {column_count} columns, but the rows have {self.shape[1]}")
        engine, row_numbers = self._prepare_engine(np.inf if queries is None else query_count)
        engine.prepare_for_queries(max(query_count, total_query_count), min(k, len(self)), thread_count)
        query_bytes, index_bytes = self._query_bytes + (16 * k if queries is None else 0), self._row_bytes * len(self)
        return QueryRunner(
            engine=engine,
            row_numbers=row_numbers,
            queries=queries,
            query_count=query_count,
            transform_queries=partial(self._transform_queries, thread_count=thread_count),
            chunk_size=choose_chunk_size(query_count, k, query_bytes, index_bytes, thread_count, self._recall is None),
            thread_count=thread_count,
        )

    def _transform_queries(self, queries: Matrix, thread_count: int) -> Matrix:
        if self._uses_sparse_engine:
            return self._metric.transform_rows(queries if is_sparse(queries) else as_csr(queries))
        dense = queries.toarray() if is_sparse(queries) else queries
        coordinates = self._metric.transform_rows(dense, thread_count)
        is_converted_on_device = self._requested_engine == "gpu" and coordinates.dtype == np.float32
        return np.require(coordinates, None if is_converted_on_device else np.float64, ["C", "A", "W"])
