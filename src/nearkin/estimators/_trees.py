"""The drop-in `KDTree` and `BallTree`, backed by an `Index`.

They inherit from scikit-learn's classes only for `isinstance`. Operations that an `Index` lacks or does more slowly
are delegated to a separate scikit-learn tree, the fallback, which is built lazily.
"""

from functools import cached_property
from operator import attrgetter
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.typing import ArrayLike
from sklearn import neighbors as scikit_learn
from sklearn.metrics import DistanceMetric
from sklearn.utils import check_array

from nearkin.neighbors.weights import split_into_object_array
from nearkin.search import Index
from nearkin.search.batching import MAX_RESULT_SLOTS
from nearkin.search.metrics import METRIC_REGISTRY, copy_metric_params
from nearkin.search.results import NO_ROW, Floats, Ints

# An index counts neighbors by enumerating them, in one pass for each of these limits. Above the last, the fallback
# is faster in low dimensions, because it counts whole nodes.
ENUMERATION_LIMITS = 64, 1024


class TreeBase:
    _fallback_class: ClassVar[Any]

    def __init__(
        self, data: Any, leaf_size: int = 40, metric: Any = "minkowski", sample_weight: Any = None, **kwargs: Any
    ) -> None:
        self._rows = check_array(data, dtype=np.float64, order="C", copy=True)
        weights = None if sample_weight is None else np.array(sample_weight, np.float64)
        if weights is not None and weights.shape != (len(self._rows),):
            raise ValueError(f"sample_weight must be {len(self._rows)} numbers, one for each row.")
        self._metric_params = copy_metric_params(kwargs)
        self._tree_params = {"leaf_size": leaf_size, "metric": metric, "sample_weight": weights, **self._metric_params}
        self._fallback_class(self._rows[:1], **self._tree_params)  # Applies scikit-learn's argument validation.
        self._build_index()

    @property
    def data(self) -> Floats:
        """The rows, as a read-only array."""
        rows = self._rows.view()
        rows.flags.writeable = False
        return rows

    def query(
        self,
        X: Any,
        k: int = 1,
        return_distance: bool = True,
        dualtree: bool = False,
        breadth_first: bool = False,
        sort_results: bool = True,
    ) -> Any:
        """Find the k nearest rows of each query, nearest first.

        Parameters
        ----------
        X : array-like of shape (..., columns)
            The queries, in two or more dimensions.
        k : int, default=1
            The number of neighbors of each query.
        return_distance : bool, default=True
            Whether to return the distances too.
        dualtree : bool, default=False
            Ignored; accepted for compatibility with scikit-learn.
        breadth_first : bool, default=False
            Ignored; accepted for compatibility with scikit-learn.
        sort_results : bool, default=True
            Ignored; accepted for compatibility with scikit-learn. The neighbors are always sorted.

        Returns
        -------
        distances : numpy.ndarray of shape (..., k)
            Only if `return_distance`.
        rows : numpy.ndarray of shape (..., k)
            The row numbers.
        """
        queries, shape = self._validate_queries(X)
        if k > len(self._rows):
            raise ValueError(f"k must be less than or equal to the number of training points, {len(self._rows)}.")
        distances, rows = (self._index or self._fallback).query(queries, k)
        return (distances.reshape(*shape, k), rows.reshape(*shape, k)) if return_distance else rows.reshape(*shape, k)

    def query_radius(
        self, X: Any, r: ArrayLike, return_distance: bool = False, count_only: bool = False, sort_results: bool = False
    ) -> Any:
        """Find or count the rows within a radius of each query, boundary included.

        Parameters
        ----------
        X : array-like of shape (..., columns)
            The queries, in two or more dimensions.
        r : float or array-like of shape (...)
            The maximum distance of a neighbor: one for all queries, or one for each.
        return_distance : bool, default=False
            Whether to return the distances too.
        count_only : bool, default=False
            Whether to return only the number of each query's neighbors.
        sort_results : bool, default=False
            Whether each query's neighbors must come nearest first. It needs `return_distance`.

        Returns
        -------
        rows : numpy.ndarray of shape (...)
            An array of row numbers for each query or, if `count_only`, their count.
        distances : numpy.ndarray of shape (...)
            An array of distances for each query. Only if `return_distance`.
        """
        if count_only and return_distance:
            raise ValueError("count_only and return_distance cannot both be true.")
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        (queries, shape), radii = self._validate_queries(X), np.asarray(r, np.float64)
        if radii.shape not in ((), (1,), shape) or np.isnan(radii).any():
            raise ValueError(f"r must be broadcastable to X.shape: one number, or numbers of shape {shape}.")
        radii = np.full(shape, radii).ravel()
        if self._index is None or (radii < 0).any():  # An index rejects a negative radius, which matches no row.
            result = self._fallback.query_radius(queries, radii, return_distance, count_only, sort_results)
        elif count_only:
            result = self._count_neighbors(self._index, queries, radii)
        else:
            starts, distances, rows = self._index.query_radius(queries, radii)
            result = split_into_object_array(rows, starts)
            result = (result, split_into_object_array(distances, starts)) if return_distance else result
        return tuple(array.reshape(shape) for array in result) if return_distance else result.reshape(shape)

    kernel_density = property(attrgetter("_fallback.kernel_density"))
    two_point_correlation = property(attrgetter("_fallback.two_point_correlation"))
    get_arrays = property(attrgetter("_fallback.get_arrays"))
    idx_array = property(attrgetter("_fallback.idx_array"))
    node_data = property(attrgetter("_fallback.node_data"))
    node_bounds = property(attrgetter("_fallback.node_bounds"))
    sample_weight = property(attrgetter("_fallback.sample_weight"))
    sum_weight = property(attrgetter("_fallback.sum_weight"))

    def get_n_calls(self) -> NoReturn:
        """Raise NotImplementedError, because the search does not count distance computations."""
        raise NotImplementedError("nearkin does not collect search statistics. Use scikit-learn's tree for them.")

    get_tree_stats = get_n_calls

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_index", "_fallback")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._rows = np.array(self._rows)  # A read-only array, as from joblib, would trigger recompilation.
        self._build_index()

    @cached_property
    def _fallback(self) -> Any:
        return self._fallback_class(self.data, **self._tree_params)

    def _build_index(self) -> None:
        self._index = _try_build_index(self._rows, self._tree_params["metric"], self._metric_params)
        # Initialize the base class with a different dimension, so that its Cython methods reject our queries.
        self._fallback_class.__init__(self, np.zeros((1, self._rows.shape[1] + 1)))

    def _validate_queries(self, X: Any) -> tuple[np.ndarray, tuple[int, ...]]:
        """Return the queries in `X` as a 2-D array, and the shape of its leading dimensions."""
        queries, column_count = np.asarray(X), self._rows.shape[1]
        if queries.dtype.kind not in "fiu" or queries.ndim < 2:  # Otherwise the search validates them, faster.
            queries = check_array(X, dtype=np.float64, allow_nd=True)
        if queries.shape[-1] != column_count:
            raise ValueError(f"query data dimension must match training data dimension, which is {column_count}.")
        return queries.reshape(-1, column_count), queries.shape[:-1]

    def _count_neighbors(self, index: Index, queries: np.ndarray, radii: Floats) -> Ints:
        """Return the number of rows within `radii` of each of `queries`."""
        counts, pending = np.empty(len(queries), np.int64), np.arange(len(queries))
        for limit in ENUMERATION_LIMITS:
            batch_size = MAX_RESULT_SLOTS // limit
            for start in range(0, len(pending), batch_size):
                batch = pending[start : start + batch_size]
                distances, rows = index.search(queries[batch], min(limit, len(index)), radii[batch], len(pending))
                counts[batch] = np.count_nonzero((distances <= radii[batch, None]) & (rows != NO_ROW), axis=1)
            pending = pending[counts[pending] == limit]
        if len(pending):
            counts[pending] = self._fallback.query_radius(queries[pending], radii[pending], count_only=True)
        return counts


def get_tree_metric(tree: Any) -> tuple[Any, dict[str, Any]]:
    """Return the metric of a nearkin or scikit-learn `tree`, and its parameters."""
    if isinstance(tree, TreeBase):
        metric = DistanceMetric.get_metric(tree._tree_params["metric"], **tree._metric_params)
    else:  # Only the pickled state exposes it.
        metric = next(item for item in tree.__getstate__() if isinstance(item, DistanceMetric))
    name, (power, vector, matrix, *_) = _get_metric_name(metric), metric.__getstate__()
    if name not in METRIC_REGISTRY:
        return metric, {}
    parameters: dict[str, dict[str, Any]] = {
        "minkowski": {"p": power, "w": vector if len(vector) else None},
        "seuclidean": {"V": vector},
        "mahalanobis": {"VI": matrix},
    }
    return name, parameters.get(name, {})


def _get_metric_name(metric: DistanceMetric) -> str:
    return type(metric).__name__.removesuffix("Distance64").lower()


def _try_build_index(rows: Floats, metric: Any, metric_params: dict[str, Any]) -> Index | None:
    """Index `rows`. Return None if `metric` would need brute force, or holds its parameters in an opaque object."""
    name = _get_metric_name(DistanceMetric.get_metric(metric, **metric_params))
    has_parameters = name in METRIC_REGISTRY and bool(METRIC_REGISTRY[name].parameter_names)
    if (
        name not in METRIC_REGISTRY
        or metric_params.get("w") is not None
        or (has_parameters and not isinstance(metric, str))
    ):
        return None
    return Index(rows, name, metric_params=metric_params if has_parameters else None)


class KDTree(TreeBase, scikit_learn.KDTree):
    """Exact nearest-neighbor search over a copy of `data`, in a Minkowski distance.

    A drop-in replacement for `sklearn.neighbors.KDTree`. It searches on all cores, with the engine `Index` selects.

    Parameters
    ----------
    data : array-like of shape (rows, columns)
        The rows.
    leaf_size : int, default=40
        The leaf size of scikit-learn's own tree, which is built only for such methods as `kernel_density`.
    metric : str or DistanceMetric, default="minkowski"
        One of `valid_metrics`. The default is the Euclidean distance.
    sample_weight : array-like of shape (rows,), optional
        The weight of each row in `kernel_density`.
    **kwargs
        Arguments of the metric, such as `p`.

    Examples
    --------
    >>> from nearkin import KDTree
    >>> tree = KDTree([[0, 0], [3, 4], [6, 8]])
    >>> distances, rows = tree.query([[0, 0]], k=2)
    >>> distances.tolist(), rows.tolist()
    ([[0.0, 5.0]], [[0, 1]])
    >>> tree.query_radius([[3, 4], [9, 9]], 5, count_only=True).tolist()
    [3, 1]
    """

    _fallback_class = scikit_learn.KDTree


class BallTree(TreeBase, scikit_learn.BallTree):
    """Exact nearest-neighbor search over a copy of `data`, in any true metric.

    A drop-in replacement for `sklearn.neighbors.BallTree`. It searches on all cores, with the engine `Index` selects.

    Parameters
    ----------
    data : array-like of shape (rows, columns)
        The rows.
    leaf_size : int, default=40
        The leaf size of scikit-learn's own tree, which is built only for such methods as `kernel_density`, and for
        a metric that `Index` does not compute itself.
    metric : str, callable or DistanceMetric, default="minkowski"
        One of `valid_metrics`, or a function of two rows. The default is the Euclidean distance.
    sample_weight : array-like of shape (rows,), optional
        The weight of each row in `kernel_density`.
    **kwargs
        Arguments of the metric, such as `p`.

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin import BallTree
    >>> paris, london, berlin = np.radians([[48.86, 2.35], [51.51, -0.13], [52.52, 13.40]])
    >>> angles, rows = BallTree([berlin, london], metric="haversine").query([paris])
    >>> rows.item(), round(angles.item() * 6371)  # kilometers
    (1, 343)
    """

    _fallback_class = scikit_learn.BallTree
