"""Base classes of the drop-in estimators: metric resolution, a mutable training set, and k-NN and radius search.

Some error messages reuse scikit-learn's wording, because callers match on it.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field, make_dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Literal, Self, dataclass_transform, get_args, get_type_hints, overload

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, csr_matrix, issparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.metrics import DistanceMetric, pairwise_distances
from sklearn.neighbors import BallTree, KDTree
from sklearn.utils.validation import check_is_fitted, check_non_negative, validate_data

from nearkin.estimators._trees import get_tree_metric
from nearkin.model.member import check_choice, check_positive_int
from nearkin.neighbors.aggregation import GroupTargetSums, sum_targets_by_group
from nearkin.neighbors.precomputed import PrecomputedSource
from nearkin.neighbors.source import EMPTY_ROW_ID_MAP, TIE_POLICIES, NeighborSource, RowIdMap
from nearkin.neighbors.weights import split_into_object_array
from nearkin.preprocessing.target import Target, compute_class_weights, concatenate_targets
from nearkin.runtime.parallel import resolve_thread_count
from nearkin.search import Within
from nearkin.search.engines.deduplicate import DuplicateGroups
from nearkin.search.factory import EngineName
from nearkin.search.metrics import METRIC_NAME_BY_P, copy_metric_params, get_metric_record
from nearkin.search.results import Floats, Ints, Matrix, find_in_sorted
from nearkin.search.validation import check_recall, convert_to_numpy, copy_for_storage, is_sparse

Algorithm = Literal["auto", "ball_tree", "kd_tree", "brute"]
ClassWeight = Literal["balanced"] | Mapping[Any, float] | None
GraphMode = Literal["connectivity", "distance"]
type Graph = csr_matrix | csr_array

# For these metrics scikit-learn casts the input to bool, whereas SciPy would treat its values as weights.
BOOLEAN_METRICS = ("dice", "matching", "rogerstanimoto", "russellrao", "sokalmichener", "sokalsneath", "yule")


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(field,))
def generate_init[Estimator](cls: type[Estimator]) -> type[Estimator]:
    """Generate a dataclass-style `__init__` from the annotated public attributes of `cls` and its bases.

    As scikit-learn requires, it names every parameter and only stores it. `cls` does not become a dataclass, because
    Dask would then hash and copy it by its parameters alone, and so confuse two fitted instances.
    """
    annotations = {name: annotation for name, annotation in get_type_hints(cls).items() if not name.startswith("_")}
    fields = [(name, annotation, getattr(cls, name)) for name, annotation in annotations.items()]
    template = make_dataclass(cls.__name__, fields, kw_only=True, eq=False, repr=False)
    for name in (*annotations, "__init__"):
        setattr(cls, name, getattr(template, name))
    return cls


@contextmanager
def rollback_on_error(estimator: object) -> Iterator[None]:
    """Restore the attributes of `estimator` if the block raises. In-place changes to their values are not undone."""
    snapshot = dict(vars(estimator))
    try:
        yield
    except BaseException:
        estimator.__dict__ = snapshot
        raise


class overridable_property:
    """A non-data descriptor: a computed attribute that an instance attribute of the same name can shadow."""

    def __init__(self, getter: Callable[[Any], Any]) -> None:
        self._getter = getter

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self._getter(instance)


def check_graph_mode(mode: str) -> None:
    if mode not in get_args(GraphMode):
        raise ValueError(f'Unsupported mode, must be one of "connectivity", or "distance" but got "{mode}" instead.')


def _get_effective_metric(
    metric: Any, p: Any, metric_params: Mapping[str, Any] | None, algorithm: str
) -> tuple[Any, dict[str, Any]]:
    """Return the values of `effective_metric_` and `effective_metric_params_` that scikit-learn would report."""
    params = copy_metric_params(metric_params)
    if "p" in params and p is not None:
        warnings.warn("Parameter p is found in metric_params, and overrides the argument p.", SyntaxWarning, 2)
    if metric != "minkowski":
        return metric, params
    p, w = params.pop("p", p), params.pop("w", None)
    if not isinstance(p, Real) or not float(p) > 0:
        raise ValueError(f"p must be a number above 0; got p={p!r}.")
    if float(p) < 1 and algorithm.endswith("tree"):
        raise ValueError(
            f'algorithm="{algorithm}" does not support 0 < p < 1 for the Minkowski metric. '
            'To resolve this problem either set p >= 1 or algorithm="brute".'
        )
    if float(p) < 1:
        warnings.warn(
            "Mind that for 0 < p < 1, Minkowski metrics are not distance metrics. Continuing the execution with "
            "`algorithm='brute'`.",
            stacklevel=2,
        )
    if float(p) in METRIC_NAME_BY_P and w is None:
        return METRIC_NAME_BY_P[float(p)], params
    return metric, {**params, "p": p, "w": w}


def _build_source(rows: Matrix, ties: str, row_id_map: RowIdMap, index_options: dict[str, Any]) -> NeighborSource:
    """Return a source backed by an `Index` if that supports `index_options`, or else by scikit-learn's distances."""
    metric, params = index_options["metric"], dict(index_options["metric_params"])
    if metric == "pyfunc" and "func" in params:
        metric = params.pop("func")
    elif metric == "sokalmichener":  # The same formula; SciPy removed this name.
        metric = "rogerstanimoto"
    elif metric == "braycurtis":  # SciPy's definition differs for negative values.
        metric = DistanceMetric.get_metric(metric)
    # scikit-learn fits haversine on any column count, and raises at the first query. It passes sparse rows to a
    # callable metric, whereas `Index` would densify them.
    needs_pairwise = (metric == "nan_euclidean" and bool(params)) or (metric == "haversine" and rows.shape[1] != 2)
    if isinstance(metric, DistanceMetric):
        metric = metric.pairwise
    elif needs_pairwise or (callable(metric) and is_sparse(rows)):
        metric = partial(pairwise_distances, metric=metric, **params)
    elif metric != "precomputed":
        index_options = {**index_options, "metric": metric, "metric_params": params}
        return NeighborSource(rows, ties, row_id_map=row_id_map, **index_options)
    return PrecomputedSource(rows, ties, row_id_map=row_id_map, metric=metric)


def allows_nan(metric: Any) -> bool:
    """Return whether `metric` treats NaN as a missing value."""
    return (record := get_metric_record(metric)) is not None and record.allows_nan


def _is_validated_by_index(metric: Any) -> bool:
    """Return whether rows under `metric` are passed unchanged to an `Index`, which rejects non-finite values."""
    is_special = metric in ("precomputed", "braycurtis", *BOOLEAN_METRICS) or allows_nan(metric)
    return isinstance(metric, str) and not is_special


class TrainingSet:
    """A neighbor source, and one `Target` for each output. Values derived from the targets are computed lazily."""

    source: NeighborSource

    def __init__(self, index_options: dict[str, Any], ties: str, class_weight: Any) -> None:
        self._index_options, self._ties, self._class_weight = index_options, ties, class_weight
        self._target_batches: list[list[Target]] = []  # One for each `add`, until a query concatenates them.
        self.declared_targets: list[Target] = []  # Their classes are retained even if no row has them.
        self._cached_targets: list[Target] | None = None
        self._cached_sums: list[GroupTargetSums] = []

    def add(self, rows: Matrix, targets: Sequence[Target] = (), weights: np.ndarray | None = None) -> None:
        """Append a copy of `rows`. A row whose weight is 0 is not stored, but consumes a row number."""
        row_count = rows.shape[0]
        retained = np.arange(row_count) if weights is None else np.flatnonzero(weights)
        targets = [replace(target, sample_weights=weights) for target in targets]
        if len(retained) < row_count:
            rows, targets = rows[retained], [target.take(retained) for target in targets]
        if len(retained):
            rows = (
                rows.copy()
                if is_sparse(rows)
                else copy_for_storage(rows, resolve_thread_count(self._index_options["n_jobs"]))
            )
        if self._target_batches:
            for old, new in zip(self._target_batches[0], targets, strict=True):
                # Raises if the label types differ.
                concatenate_targets([old.take(retained[:0]), new.take(retained[:0])])
            self.source.add(rows, row_count, retained)
        else:
            self.source = _build_source(
                rows, self._ties, EMPTY_ROW_ID_MAP.add_rows(row_count, retained), self._index_options
            )
        self._target_batches.append(targets)
        self._cached_targets, self._cached_sums = None, []

    def remove(self, rows: Any) -> None:
        retained = self.source.remove(rows)
        self._target_batches = [[target.take(retained).drop_unused_classes() for target in self._merge_batches()]]
        self._cached_targets, self._cached_sums, self.source.sample_weights = None, [], None

    def get_targets(self) -> list[Target]:
        """Return the targets, with the classes of a refit and with class weights applied, also to the source."""
        if self._cached_targets is None:
            targets = [target.drop_unused_classes() for target in self._merge_batches()]
            if self.declared_targets:
                targets = [concatenate_targets(pair) for pair in zip(targets, self.declared_targets, strict=True)]
            self.source.sample_weights = weights = _apply_class_weights(targets, self._class_weight)
            self._cached_targets = [replace(target, sample_weights=weights) for target in targets]
        return self._cached_targets

    def get_target_sums(self, groups: DuplicateGroups) -> list[GroupTargetSums]:
        """Return each output's sums over `groups`. The source may regroup its rows between queries."""
        target_sums = self._cached_sums
        if not target_sums or target_sums[0].groups is not groups:
            target_sums = self._cached_sums = [sum_targets_by_group(target, groups) for target in self.get_targets()]
        return target_sums

    def _merge_batches(self) -> list[Target]:
        if len(self._target_batches) > 1:
            self._target_batches = [[concatenate_targets(output) for output in zip(*self._target_batches, strict=True)]]
        return self._target_batches[0]


def _apply_class_weights(targets: list[Target], class_weights: Any) -> np.ndarray | None:
    """Return each row's sample weight, multiplied by the weight of its class in each of `targets`."""
    if not isinstance(class_weights, list):
        class_weights = [class_weights] * len(targets)
    if len(class_weights) != len(targets):
        raise ValueError(f"class_weight is a list of {len(class_weights)}, but y has {len(targets)} outputs.")
    weighted = targets[0]
    for target, class_weight in zip(targets, class_weights, strict=True):
        if isinstance(class_weight, Mapping):
            class_weight = {label: class_weight.get(label, 1) for label in np.asarray(target.classes).tolist()}
        if (factors := compute_class_weights(target, class_weight)) is not None:
            weighted = weighted.scale_weights(factors[target.values])
    return weighted.sample_weights


@generate_init
class NeighborsBase(BaseEstimator):
    """The base class of every drop-in estimator. It holds the metric and the training set.

    Each drop-in lists scikit-learn's class as its last base, so that `isinstance` holds while these methods come first
    in the MRO. These bases must not inherit scikit-learn's mixins, which would move that class ahead of them.
    """

    # scikit-learn reads these from a fitted estimator. The values make it search `_fit_X` by brute force.
    _fit_method, _tree = "brute", None
    _parameter_constraints: ClassVar[dict[str, Any]] = {}  # The inherited ones reject our options. `fit` validates.

    algorithm: Algorithm = "auto"
    leaf_size: int = 30
    p: float | None = 2
    metric: str | Callable[..., float] | DistanceMetric = "minkowski"
    metric_params: dict[str, Any] | None = None
    n_jobs: int | None = None
    engine: EngineName = "auto"

    def remove(self, rows: ArrayLike | set[int]) -> Self:
        """Remove training rows. The others keep their numbers, and the results equal those of a refit.

        Parameters
        ----------
        rows : int, or array-like or set of int
            The row numbers. Rows are numbered from 0, in insertion order.

        Returns
        -------
        self
        """
        self._get_training_set().remove(rows)
        return self

    @property
    def n_samples_fit_(self) -> int:
        """The current number of training rows."""
        return self._get_training_set().source.row_count

    @overridable_property
    def _fit_X(self) -> Matrix:
        rows = self._get_training_set().source.get_rows()
        return rows if rows.dtype.kind == "f" else rows.astype(np.float64)  # Differences of uint8 would overflow.

    def _build_index_options(self) -> dict[str, Any]:
        check_positive_int("leaf_size", self.leaf_size)
        metric, params = self.effective_metric_, copy_metric_params(self.effective_metric_params_)
        return {"metric": metric, "metric_params": params, "engine": self.engine, "n_jobs": self.n_jobs}

    def _resolve_metric(self, X: Any) -> tuple[Any, dict[str, Any]]:
        """Return the metric and its parameters for `fit(X)`.

        A tree's metric overrides the arguments, as in scikit-learn. A fitted estimator's overrides only the defaults.
        """
        check_choice("algorithm", self.algorithm, get_args(Algorithm))
        configured_metric = _get_effective_metric(self.metric, self.p, self.metric_params, self.algorithm)
        tree = getattr(X, "_tree", None) if isinstance(X, BaseEstimator) else X
        if isinstance(tree, BallTree | KDTree):
            return get_tree_metric(tree)
        is_default = self.metric == "minkowski" and self.p == 2 and not self.metric_params
        if is_default and isinstance(X, BaseEstimator) and hasattr(X, "effective_metric_"):
            return X.effective_metric_, copy_metric_params(X.effective_metric_params_)
        return configured_metric

    def _validate_training_rows(self, X: Any, reset: bool) -> Matrix:
        """Return the validated rows of `X`. With `reset`, also resolve the metric and create an empty training set."""
        if reset:
            self.effective_metric_, self.effective_metric_params_ = self._resolve_metric(X)
        if isinstance(X, BaseEstimator | BallTree | KDTree):
            X = getattr(X, "_fit_X", X) if isinstance(X, BaseEstimator) else np.asarray(X.data)
        rows = self._validate_rows(X, reset)
        if reset:
            ties = check_choice("ties", getattr(self, "ties", "first"), TIE_POLICIES)
            self._training_set = TrainingSet(self._build_index_options(), ties, getattr(self, "class_weight", None))
        elif self.effective_metric_ == "precomputed":
            raise ValueError("Precomputed distances do not support partial_fit. Call fit on the full matrix.")
        if self.effective_metric_ == "precomputed" and rows.shape[0] != rows.shape[1]:
            raise ValueError(f"Precomputed matrix must be square; got shape {rows.shape}.")
        return rows

    def _validate_queries(self, X: Any) -> Matrix:
        """Return the validated queries. X=None, which denotes the training rows, is returned unchanged."""
        self._get_training_set()  # Raises NotFittedError.
        # scikit-learn's validation takes longer than predicting one row.
        skips_validation = (
            type(X) is np.ndarray
            and X.dtype.kind in "fiu"  # The index rejects NaN and infinity.
            and X.shape[1:] == (self.n_features_in_,)
            and len(X) > 0
            and self._can_skip_validation
        )
        return X if X is None or skips_validation else self._validate_rows(X, reset=False)

    def _validate_rows(self, X: Any, reset: bool) -> Matrix:
        metric = self.effective_metric_
        is_precomputed = metric == "precomputed"
        if is_precomputed and issparse(X) and X.format not in ("csr", "csc", "coo", "lil"):
            raise TypeError(f"The {X.format} format is not supported due to its handling of explicit zeros. Use csr.")
        if metric == "haversine" and reset and issparse(X):
            raise ValueError("Metric 'haversine' not valid for sparse input. Call X.toarray() first.")
        index_validates = reset and _is_validated_by_index(metric)
        ensure_finite = "allow-nan" if allows_nan(metric) else not index_validates
        rows = validate_data(
            self, convert_to_numpy(X), reset=reset, accept_sparse="csr", ensure_all_finite=ensure_finite
        )
        if reset:
            self._can_skip_validation = index_validates and not hasattr(self, "feature_names_in_")
        if is_precomputed:
            check_non_negative(rows, "precomputed distance matrix")
        return rows != 0 if metric in BOOLEAN_METRICS else rows

    def _get_training_set(self) -> TrainingSet:
        """Return the training set, or raise NotFittedError."""
        if not hasattr(self, "_training_set"):
            check_is_fitted(self)
        return self._training_set

    @property
    def _source(self) -> NeighborSource:
        return self._training_set.source

    def _get_row_numbers(self, indices: np.ndarray) -> np.ndarray:
        """Map `indices` among the current rows to row numbers, which are stable under `remove`."""
        row_id_map = self._source.row_id_map
        return indices if len(row_id_map) == row_id_map.next_id else row_id_map.row_ids[indices]

    def _find_row_indices(self, row_numbers: np.ndarray) -> Ints:
        """Return the indices of the `row_numbers` that an overridden search returned."""
        indices, is_present = find_in_sorted(row_numbers, self._source.row_id_map.row_ids)
        if not is_present.all():
            raise ValueError(f"The overridden search returned row {row_numbers[~is_present][0]}, which does not exist.")
        return indices

    def _build_graph(self, result: Within, mode: GraphMode) -> Graph:
        weights = result.distances if mode == "distance" else np.ones(len(result.rows))
        graph_class = csr_array if get_config().get("sparse_interface") == "sparray" else csr_matrix
        shape = len(result.starts) - 1, self._source.row_id_map.next_id
        return graph_class((weights, result.rows, result.starts), shape=shape)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_training_set")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.multi_output = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.allow_nan = allows_nan(self.metric)
        return tags


@generate_init
class KNeighborsMixin(NeighborsBase):
    """Adds k-nearest-neighbor search."""

    n_neighbors: int = 5
    recall: float | None = None

    @property
    def recall_(self) -> float | None:
        """The recall of the latest k-nearest-neighbor search, measured on a sample of queries.

        It is 1.0 for an exact search. If `recall` is set, it is None before the first search.
        """
        source = self._get_training_set().source
        return source.recall if source.is_approximate else 1.0

    @overload
    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: Literal[True] = True
    ) -> tuple[Floats, Ints]: ...
    @overload
    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Ints | Any: ...
    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Find the nearest training rows of each query, ordered by (distance, row).

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns), or None
            The queries. With None, each training row is a query, and is not its own neighbor.
        n_neighbors : int, optional
            The number of neighbors of each query, by default the estimator's.
        return_distance : bool, default=True
            Whether to return the distances too.

        Returns
        -------
        distances : numpy.ndarray of shape (queries, n_neighbors)
            Only if `return_distance`.
        rows : numpy.ndarray of shape (queries, n_neighbors)
            The numbers of the training rows.
        """
        queries = self._validate_queries(X)
        k = self._resolve_k(n_neighbors, X is None, None if X is None else queries.shape[0])
        distances, indices = self._source.query(queries, k)
        row_numbers = self._get_row_numbers(indices)
        return (distances, row_numbers) if return_distance else row_numbers

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: GraphMode = "connectivity"
    ) -> Graph:
        """Build the graph from each query to its nearest training rows.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns), or None
            The queries. With None, each training row is a query, and is not its own neighbor.
        n_neighbors : int, optional
            The number of neighbors of each query, by default the estimator's.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the graph holds a 1 for each neighbor, or its distance.

        Returns
        -------
        sparse CSR matrix of shape (queries, training rows)
            A removed row keeps its column, which is empty.
        """
        check_graph_mode(mode)
        distances, rows = self.kneighbors(X, n_neighbors)
        return self._build_graph(
            Within(np.arange(0, rows.size + 1, rows.shape[1]), distances.ravel(), rows.ravel()), mode
        )

    def _call_kneighbors_override(self, X: Any, **options: Any) -> tuple[Floats, Ints] | None:
        """Return the distances and indices from `kneighbors`, or None if it is not overridden."""
        if getattr(self.kneighbors, "__func__", None) is KNeighborsMixin.kneighbors:
            return None
        distances, row_numbers = self.kneighbors(X, **options)
        return np.asarray(distances, np.float64), self._find_row_indices(np.asarray(row_numbers))

    def _resolve_k(self, n_neighbors: Any, exclude_self: bool, query_count: int | None = None) -> int:
        """Validate and return `n_neighbors`, by default the estimator's. `query_count` is for the error message."""
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        if not isinstance(k, int | np.integer):
            raise TypeError(f"n_neighbors must be an integer; got {k!r}.")
        if not 0 < k <= self._source.row_count - exclude_self:
            bound = "> 0" if k <= 0 else "< n_samples_fit" if exclude_self else "<= n_samples_fit"
            query_count = self._source.row_count if exclude_self else query_count
            raise ValueError(
                f"Expected n_neighbors {bound}, but n_neighbors = {k}, n_samples_fit = {self._source.row_count}"
                f"{f', n_samples = {query_count}' if query_count else ''}. Change n_neighbors, or fit more rows."
            )
        return int(k)

    def _build_index_options(self) -> dict[str, Any]:
        if self.n_neighbors is not None:
            check_positive_int("n_neighbors", self.n_neighbors)
        check_recall(self.recall)  # With precomputed distances, there is no index to validate it.
        return super()._build_index_options() | {"recall": self.recall}


@generate_init
class RadiusNeighborsMixin(NeighborsBase):
    """Adds radius search."""

    radius: float = 1.0

    def radius_neighbors(
        self, X: Any = None, radius: ArrayLike | None = None, return_distance: bool = True, sort_results: bool = False
    ) -> tuple[np.ndarray, np.ndarray] | np.ndarray:
        """Find the training rows within a radius of each query, boundary included.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns), or None
            The queries. With None, each training row is a query, and is not its own neighbor.
        radius : float or array-like of shape (queries,), optional
            The maximum distance of a neighbor, by default the estimator's.
        return_distance : bool, default=True
            Whether to return the distances too.
        sort_results : bool, default=False
            Whether each query's neighbors are ordered by (distance, row), rather than by row. It needs
            `return_distance`.

        Returns
        -------
        distances : numpy.ndarray of shape (queries,)
            An array of distances for each query. Only if `return_distance`.
        rows : numpy.ndarray of shape (queries,)
            An array of row numbers for each query.
        """
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        starts, distances, rows = self._query_radius(X, radius, sort_results)
        row_numbers = split_into_object_array(rows, starts)
        return (split_into_object_array(distances, starts), row_numbers) if return_distance else row_numbers

    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: ArrayLike | None = None,
        mode: GraphMode = "connectivity",
        sort_results: bool = False,
    ) -> Graph:
        """Build the graph from each query to the training rows within a radius.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns), or None
            The queries. With None, each training row is a query, and is not its own neighbor.
        radius : float or array-like of shape (queries,), optional
            The maximum distance of a neighbor, by default the estimator's.
        mode : {"connectivity", "distance"}, default="connectivity"
            Whether the graph holds a 1 for each neighbor, or its distance.
        sort_results : bool, default=False
            Whether each query's neighbors are ordered by (distance, row), rather than by row.

        Returns
        -------
        sparse CSR matrix of shape (queries, training rows)
            A removed row keeps its column, which is empty.
        """
        check_graph_mode(mode)
        radius = self.radius if radius is None else radius
        result = self._call_radius_override(X, radius=radius, sort_results=sort_results)
        return self._build_graph(result or self._query_radius(X, radius, sort_results), mode)

    def _call_radius_override(self, X: Any, **options: Any) -> Within | None:
        """Return the distances and row numbers from `radius_neighbors`, or None if it is not overridden."""
        if getattr(self.radius_neighbors, "__func__", None) is RadiusNeighborsMixin.radius_neighbors:
            return None
        distances, rows = self.radius_neighbors(X, **options)
        starts = np.cumsum([0, *map(len, rows)])
        return Within(starts, np.concatenate(distances).astype(np.float64), np.concatenate(rows).astype(np.int64))

    def _query_radius(self, X: Any, radius: Any, sort_by_distance: bool) -> Within:
        queries = self._validate_queries(X)
        radii = np.squeeze(self.radius if radius is None else radius)
        starts, distances, indices = self._source.query_radius(queries, radii)
        if not sort_by_distance:
            graph = csr_array((distances, indices, starts), shape=(len(starts) - 1, self._source.row_count))
            graph.sort_indices()
            distances, indices = graph.data, graph.indices.astype(np.int64, copy=False)
        return Within(starts, distances, self._get_row_numbers(indices))

    def _build_index_options(self) -> dict[str, Any]:
        if self.radius is not None and not (isinstance(self.radius, Real) and float(self.radius) >= 0):
            raise ValueError(f"radius must be a number of at least 0; got radius={self.radius!r}.")
        return super()._build_index_options()
