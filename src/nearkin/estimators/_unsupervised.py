"""The drop-in estimators without a target: `NearestNeighbors`, the graph transformers and the graph functions."""

from typing import Any, Literal, Self

from sklearn import neighbors as scikit_learn
from sklearn.base import BaseEstimator

from nearkin.estimators._base import (
    Graph,
    GraphMode,
    KNeighborsMixin,
    NeighborsBase,
    RadiusNeighborsMixin,
    check_graph_mode,
    generate_init,
    rollback_on_error,
)

IncludeSelf = bool | Literal["auto"]


class UnsupervisedBase(NeighborsBase):
    def fit(self, X: Any, y: Any = None) -> Self:
        """Index a copy of the training rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (rows, columns)
            The training rows. If `metric` is "precomputed", the square matrix of their distances.
        y : None
            Ignored. Pipelines pass it.

        Returns
        -------
        self
        """
        return self._add_rows(X, reset=True)

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add training rows, numbered after all earlier ones. On an unfitted estimator this is `fit`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (rows, columns)
            The new rows. Not supported if `metric` is "precomputed".
        y : None
            Ignored. Pipelines pass it.

        Returns
        -------
        self
        """
        return self._add_rows(X, reset=not hasattr(self, "_training_set"))

    _fit = fit  # Subclasses call `_fit`, and the inherited one would not build the index.

    def _add_rows(self, X: Any, reset: bool) -> Self:
        with rollback_on_error(self):
            rows = self._validate_training_rows(X, reset)
            self._training_set.add(rows)
            if reset:
                self._source.get_index()
        return self


@generate_init
class NearestNeighbors(KNeighborsMixin, RadiusNeighborsMixin, UnsupervisedBase, scikit_learn.NearestNeighbors):
    """Find the nearest training rows, or those within a radius.

    A drop-in replacement for `sklearn.neighbors.NearestNeighbors`. It neither scales nor encodes the columns.

    Parameters
    ----------
    n_neighbors : int, default=5
        The number of neighbors of each query.
    radius : float, default=1.0
        The maximum distance at which a row is a neighbor.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Ignored; accepted for compatibility with scikit-learn. See `engine`.
    leaf_size : int, default=30
        Ignored; accepted for compatibility with scikit-learn.
    p : float, default=2
        The exponent of the Minkowski distance, above 0: 1 is Manhattan, and 2 Euclidean.
    metric : str, callable or DistanceMetric, default="minkowski"
        Any of scikit-learn's metrics, or a function of two rows. With "precomputed", `X` holds the distances to the
        training rows.
    metric_params : dict, optional
        Additional keyword arguments for the metric.
    n_jobs : int, optional
        The number of threads. None or -1 uses all available cores, and -2 all but one.
    engine : {"auto", "tree", "scan", "gpu"}, default="auto"
        The search engine, as in `Index`. It affects the speed, never the results.
    recall : float, optional
        The target fraction of the true neighbors to find, in (0, 1], as in `Index`. It speeds up the search of large,
        high-dimensional data, and `recall_` reports the measured value. By default the search is exact.

    Attributes
    ----------
    effective_metric_ : str, callable or DistanceMetric
        The metric in use, such as "euclidean" for "minkowski" with p=2.
    effective_metric_params_ : dict
        The parameters of that metric.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : numpy.ndarray
        The column names, if `fit` was given a frame whose names are all strings.

    Examples
    --------
    >>> from nearkin import NearestNeighbors
    >>> distances, rows = NearestNeighbors(n_neighbors=2).fit([[0], [1], [5]]).kneighbors([[4]])
    >>> distances.tolist(), rows.tolist()
    ([[1.0, 3.0]], [[2, 1]])
    """


@generate_init
class GraphTransformerBase(UnsupervisedBase):
    mode: GraphMode = "distance"

    @property
    def _n_features_out(self) -> int:
        return self._source.row_id_map.next_id

    def _build_index_options(self) -> dict[str, Any]:
        check_graph_mode(self.mode)
        return super()._build_index_options()


@generate_init
class KNeighborsTransformer(GraphTransformerBase, KNeighborsMixin, scikit_learn.KNeighborsTransformer):
    """Transform rows into the graph of their nearest training rows, for estimators that take precomputed distances.

    A drop-in replacement for `sklearn.neighbors.KNeighborsTransformer`. It neither scales nor encodes the columns.

    Parameters
    ----------
    mode : {"connectivity", "distance"}, default="distance"
        Whether the graph holds a 1 for each neighbor, or its distance.
    n_neighbors : int, default=5
        The number of neighbors of each query. A graph of distances gets one more, since a training row is its own
        nearest.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Ignored; accepted for compatibility with scikit-learn. See `engine`.
    leaf_size : int, default=30
        Ignored; accepted for compatibility with scikit-learn.
    p : float, default=2
        The exponent of the Minkowski distance, above 0: 1 is Manhattan, and 2 Euclidean.
    metric : str, callable or DistanceMetric, default="minkowski"
        Any of scikit-learn's metrics, or a function of two rows. With "precomputed", `X` holds the distances to the
        training rows.
    metric_params : dict, optional
        Additional keyword arguments for the metric.
    n_jobs : int, optional
        The number of threads. None or -1 uses all available cores, and -2 all but one.
    engine : {"auto", "tree", "scan", "gpu"}, default="auto"
        The search engine, as in `Index`. It affects the speed, never the results.
    recall : float, optional
        The target fraction of the true neighbors to find, in (0, 1], as in `Index`. It speeds up the search of large,
        high-dimensional data, and `recall_` reports the measured value. By default the search is exact.

    Attributes
    ----------
    effective_metric_ : str, callable or DistanceMetric
        The metric in use, such as "euclidean" for "minkowski" with p=2.
    effective_metric_params_ : dict
        The parameters of that metric.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : numpy.ndarray
        The column names, if `fit` was given a frame whose names are all strings.

    Examples
    --------
    >>> from nearkin import KNeighborsTransformer
    >>> KNeighborsTransformer(n_neighbors=1).fit_transform([[0], [1], [5]]).toarray().tolist()
    [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0], [0.0, 4.0, 0.0]]
    """

    def transform(self, X: Any) -> Graph:
        """Build the graph from each query to its nearest training rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns)
            The queries.

        Returns
        -------
        sparse CSR matrix of shape (queries, training rows)
            Each query has `n_neighbors` entries, or one more if `mode` is "distance".
        """
        return self.kneighbors_graph(X, self.n_neighbors + (self.mode == "distance"), self.mode)


@generate_init
class RadiusNeighborsTransformer(GraphTransformerBase, RadiusNeighborsMixin, scikit_learn.RadiusNeighborsTransformer):
    """Transform rows into their radius neighbors graph, for estimators that take precomputed distances.

    A drop-in replacement for `sklearn.neighbors.RadiusNeighborsTransformer`. It neither scales nor encodes the columns.

    Parameters
    ----------
    mode : {"connectivity", "distance"}, default="distance"
        Whether the graph holds a 1 for each neighbor, or its distance.
    radius : float, default=1.0
        The maximum distance at which a row is a neighbor.
    algorithm : {"auto", "ball_tree", "kd_tree", "brute"}, default="auto"
        Ignored; accepted for compatibility with scikit-learn. See `engine`.
    leaf_size : int, default=30
        Ignored; accepted for compatibility with scikit-learn.
    p : float, default=2
        The exponent of the Minkowski distance, above 0: 1 is Manhattan, and 2 Euclidean.
    metric : str, callable or DistanceMetric, default="minkowski"
        Any of scikit-learn's metrics, or a function of two rows. With "precomputed", `X` holds the distances to the
        training rows.
    metric_params : dict, optional
        Additional keyword arguments for the metric.
    n_jobs : int, optional
        The number of threads. None or -1 uses all available cores, and -2 all but one.
    engine : {"auto", "tree", "scan", "gpu"}, default="auto"
        The search engine, as in `Index`. It affects the speed, never the results.

    Attributes
    ----------
    effective_metric_ : str, callable or DistanceMetric
        The metric in use, such as "euclidean" for "minkowski" with p=2.
    effective_metric_params_ : dict
        The parameters of that metric.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : numpy.ndarray
        The column names, if `fit` was given a frame whose names are all strings.

    Examples
    --------
    >>> from nearkin import RadiusNeighborsTransformer
    >>> RadiusNeighborsTransformer(radius=2, mode="connectivity").fit_transform([[0], [1], [5]]).toarray().tolist()
    [[1.0, 1.0, 0.0], [1.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """

    def transform(self, X: Any) -> Graph:
        """Build the graph from each query to the training rows within `radius`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns)
            The queries.

        Returns
        -------
        sparse CSR matrix of shape (queries, training rows)
            Each query's entries are ordered by (distance, row).
        """
        return self.radius_neighbors_graph(X, mode=self.mode, sort_results=True)


def kneighbors_graph(
    X: Any, n_neighbors: int, *, mode: GraphMode = "connectivity", include_self: IncludeSelf = False, **options: Any
) -> Graph:
    """Build the graph from each row to its nearest rows.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (rows, columns), or a fitted neighbors estimator
        The rows. An estimator must have the metric that `options` name, and any recall.
    n_neighbors : int
        The number of neighbors of each row.
    mode : {"connectivity", "distance"}, default="connectivity"
        Whether the graph holds a 1 for each neighbor, or its distance.
    include_self : bool or "auto", default=False
        Whether a row can be its own neighbor. "auto" is True for "connectivity", and False for "distance".
    **options
        Arguments of `NearestNeighbors`, such as `metric`, `p`, `metric_params`, `n_jobs`, `engine` and `recall`.

    Returns
    -------
    sparse CSR matrix of shape (rows, rows)

    Examples
    --------
    >>> from nearkin import kneighbors_graph
    >>> kneighbors_graph([[0], [1], [5]], 1).toarray().tolist()
    [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
    """
    model, queries = _prepare_graph_search(X, mode, include_self, options)
    return model.kneighbors_graph(queries, n_neighbors, mode)


def radius_neighbors_graph(
    X: Any, radius: float, *, mode: GraphMode = "connectivity", include_self: IncludeSelf = False, **options: Any
) -> Graph:
    """Build the graph from each row to the rows within a radius.

    Parameters
    ----------
    X : array-like or sparse matrix of shape (rows, columns), or a fitted neighbors estimator
        The rows. An estimator must have the metric that `options` name.
    radius : float
        The maximum distance at which a row is a neighbor.
    mode : {"connectivity", "distance"}, default="connectivity"
        Whether the graph holds a 1 for each neighbor, or its distance.
    include_self : bool or "auto", default=False
        Whether a row can be its own neighbor. "auto" is True for "connectivity", and False for "distance".
    **options
        Arguments of `NearestNeighbors`, such as `metric`, `p`, `metric_params`, `n_jobs` and `engine`.

    Returns
    -------
    sparse CSR matrix of shape (rows, rows)

    Examples
    --------
    >>> from nearkin import radius_neighbors_graph
    >>> radius_neighbors_graph([[0], [1], [5]], 2).toarray().tolist()
    [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0], [0.0, 0.0, 0.0]]
    """
    model, queries = _prepare_graph_search(X, mode, include_self, options)
    return model.radius_neighbors_graph(queries, radius, mode)


def _prepare_graph_search(
    X: Any, mode: GraphMode, include_self: IncludeSelf, options: dict[str, Any]
) -> tuple[Any, Any]:
    """Return an estimator fitted on `X`, and the queries: its rows if `include_self`, or else None."""
    if not isinstance(X, BaseEstimator):
        model = NearestNeighbors(**options).fit(X)
        rows = model._fit_X if isinstance(X, scikit_learn.BallTree | scikit_learn.KDTree) else X
    else:
        model, rows, requested = X, X._fit_X, NearestNeighbors(**options).get_params()
        for name in ("metric", "p", "metric_params", *options.keys() & {"recall"}):
            if requested[name] != (actual := getattr(X, name, None)):
                raise ValueError(
                    f"The estimator has {name}={actual!r}, but the call requests {name}={requested[name]!r}."
                )
    if include_self == "auto":
        include_self = mode == "connectivity"
    return model, rows if include_self else None
