"""The drop-in classifiers and regressors, which take scikit-learn's parameters and a few more."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import field
from typing import Any, Self

import numpy as np
from sklearn import neighbors as scikit_learn
from sklearn.base import is_classifier

from nearkin.estimators._base import (
    ClassWeight,
    KNeighborsMixin,
    NeighborsBase,
    RadiusNeighborsMixin,
    allows_nan,
    generate_init,
    overridable_property,
    rollback_on_error,
)
from nearkin.estimators._validation import (
    validate_declared_classes,
    validate_multioutput_target,
    validate_sample_weight,
)
from nearkin.model.member import check_choice
from nearkin.neighbors.aggregation import aggregate_targets, compute_weighted_sum, predict_single_query
from nearkin.neighbors.neighborhoods import Neighborhoods, concatenate_neighborhoods, map_neighborhoods
from nearkin.neighbors.source import Ties
from nearkin.neighbors.weights import (
    KERNEL_IDS,
    LOCAL_FITS,
    WEIGHTINGS,
    Weighting,
    WeightingName,
    compute_custom_weights,
)
from nearkin.preprocessing.target import Target, compute_class_weights
from nearkin.search.results import Floats, Matrix, Within
from nearkin.search.validation import is_sparse

# Maps a target and a batch of its aggregated outputs to what the caller needs, such as labels or probabilities.
Postprocessor = Callable[[Target, np.ndarray], np.ndarray]


@generate_init
class SupervisedBase(NeighborsBase):
    """Stores the targets, and aggregates them over the neighborhoods that a subclass finds."""

    weights: WeightingName | Callable[[np.ndarray], Any] | None = "uniform"
    ties: Ties = "fair"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Index a copy of the training rows, and keep their targets.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (rows, columns)
            The training rows. If `metric` is "precomputed", the square matrix of their distances.
        y : array-like of shape (rows,) or (rows, outputs)
            The target of each row.
        sample_weight : array-like of shape (rows,), optional
            A multiplier for each row's vote. A row of weight 0 is excluded.

        Returns
        -------
        self
        """
        return self._add_rows(X, y, sample_weight, reset=True)

    def _fit(self, X: Any, y: Any = None) -> Self:
        return self._add_rows(X, y, None, reset=True)

    @overridable_property
    def _y(self) -> np.ndarray:
        """Each row's target value, or the index of its class in `classes_`."""
        return self._stack_outputs([target.values for target in self._get_training_set().get_targets()])

    def _add_rows(self, X: Any, y: Any, sample_weight: Any, reset: bool, classes: Any = None) -> Self:
        with rollback_on_error(self):
            rows = self._validate_training_rows(X, reset)
            targets, is_2d = validate_multioutput_target(self, y, rows.shape[0])
            metric = self.effective_metric_
            lacks_coordinates = is_sparse(rows) or metric == "precomputed" or allows_nan(metric)
            if self._get_weighting_name() in LOCAL_FITS and lacks_coordinates:
                raise ValueError(f"weights={self.weights!r} requires dense rows without missing values.")
            if reset:
                self._output_count, self.outputs_2d_ = len(targets), is_2d
            if len(targets) != self._output_count:
                raise ValueError(f"y has {len(targets)} outputs, but the earlier rows have {self._output_count}.")
            declared_targets = validate_declared_classes(classes, targets)
            class_weight = getattr(self, "class_weight", None)
            if reset and not (declared_targets or is_2d) and isinstance(class_weight, Mapping):
                # Rejects an unknown class. After `fit`, classes may change.
                compute_class_weights(targets[0], class_weight)
            self._training_set.add(
                rows, targets, validate_sample_weight(sample_weight, rows.shape[0], allow_all_zero=not reset)
            )
            if declared_targets:
                self._training_set.declared_targets = declared_targets
            if reset:
                self._prepare_for_queries()
        return self

    def _prepare_for_queries(self) -> None:
        """Build the lazily computed state during `fit`, to reduce the latency of the first query."""
        self._training_set.get_targets()
        self._training_set.get_target_sums(self._source.prepare_groups().groups)

    def _get_weighting_name(self) -> str:
        if self.weights is None or callable(self.weights):
            return "uniform"
        return check_choice("weights", self.weights, WEIGHTINGS)

    def _find_neighborhoods(self, queries: Matrix, outliers: list[int]) -> tuple[int, Iterable[Neighborhoods]]:
        """Return the weighting's k (0 for no limit) and the neighborhoods. Append empty ones' queries to `outliers`."""
        raise NotImplementedError

    def _call_search_override(self, X: Any) -> tuple[int, Within] | None:
        """Return the weighting's k and the indices from the public search method, or None if it is not overridden."""
        raise NotImplementedError

    def _predict_single_query(
        self, query: np.ndarray, kernel: int, postprocess: Postprocessor
    ) -> list[np.ndarray] | None:
        """Predict one output for one `query` by a fast path. Return None if there is none."""
        return None

    def _predict_outputs(self, X: Any, postprocess: Postprocessor) -> tuple[list[np.ndarray], list[int]]:
        """Return the result of `postprocess` for each output, and the indices of the queries with no neighbors."""
        training_set, weighting_name = self._get_training_set(), self._get_weighting_name()
        targets = training_set.get_targets()
        outliers: list[int] = []
        batches: Iterable[Neighborhoods]
        if override_result := self._call_search_override(X):
            k, result = override_result
            queries = np.empty((len(result.starts) - 1, 0))  # An override may accept an X that is not numeric.
            if weighting_name in LOCAL_FITS:
                queries = training_set.source.get_rows() if X is None else self._validate_queries(X)
            batches = [training_set.source.build_neighborhoods(queries, result)]
            outliers += np.flatnonzero(np.diff(result.starts) == 0).tolist()
        else:
            queries = self._validate_queries(X)
            is_single = type(queries) is np.ndarray and len(queries) == len(targets) == 1
            has_fast_path = is_single and self.weights == weighting_name in KERNEL_IDS
            if has_fast_path and (
                outputs := self._predict_single_query(queries, KERNEL_IDS[weighting_name], postprocess)
            ):
                return outputs, []
            if weighting_name in LOCAL_FITS:
                training_set.source.prepare_groups()
            search_input = np.arange(training_set.source.row_count) if queries is None else queries
            k, batches = self._find_neighborhoods(search_input, outliers)
        if callable(self.weights):
            return self._apply_custom_weights(
                self.weights, k, concatenate_neighborhoods([*batches]), postprocess
            ), outliers
        weighting = Weighting(k, weighting_name)

        def predict_batch(batch: Neighborhoods) -> list[np.ndarray]:
            target_sums = training_set.get_target_sums(batch.rows.groups)
            return [postprocess(sums.target, aggregate_targets(batch, weighting, sums)) for sums in target_sums]

        return map_neighborhoods(predict_batch, batches, targets[0].output_count, self.n_jobs), outliers

    def _apply_custom_weights(
        self, weight_function: Callable[[np.ndarray], Any], k: int, batch: Neighborhoods, postprocess: Postprocessor
    ) -> list[np.ndarray]:
        weights = compute_custom_weights(weight_function, batch, k)
        if is_classifier(self) and (weights.totals[batch.count_rows() > 0] == 0).any():
            raise ValueError(
                "All neighbors of some sample is getting zero weights. Please modify 'weights' to avoid this case if "
                "you are using a user-defined function."
            )
        target_sums = self._training_set.get_target_sums(batch.rows.groups)
        return [postprocess(sums.target, compute_weighted_sum(batch, weights, sums)) for sums in target_sums]

    def _stack_outputs(self, outputs: list[np.ndarray]) -> np.ndarray:
        return np.column_stack(outputs) if self.outputs_2d_ else outputs[0]


class ClassifierBase(SupervisedBase):
    """Single-output and multi-output classification."""

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add training rows, numbered after all earlier ones. On an unfitted estimator this is `fit`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (rows, columns)
            The new rows. Not supported if `metric` is "precomputed".
        y : array-like of shape (rows,) or (rows, outputs)
            The target of each row.
        classes : array-like, optional
            All classes, or a list of them for each output. They are kept even while no row has them.
        sample_weight : array-like of shape (rows,), optional
            A multiplier for each row's vote. A row of weight 0 is excluded.

        Returns
        -------
        self
        """
        return self._add_rows(X, y, sample_weight, reset=not hasattr(self, "_training_set"), classes=classes)

    @property
    def classes_(self) -> np.ndarray | Any:
        """The sorted classes. For several outputs, a list of such arrays."""
        classes = [target.classes for target in self._get_training_set().get_targets()]
        return classes if self.outputs_2d_ else classes[0]

    @classes_.setter
    def classes_(self, classes: Any) -> None:
        """Ignore `classes`. Subclasses often assign it in `fit`, but it is derived from the training set."""

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class of each query.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns), or None
            The queries. With None, each training row is a query, and is not its own neighbor.

        Returns
        -------
        numpy.ndarray of shape (queries,) or (queries, outputs)
        """
        labels, outliers = self._predict_outputs(X, Target.decode_predictions)
        return self._stack_outputs(self._assign_outliers(labels, np.sort(outliers), False) if outliers else labels)

    def predict_proba(self, X: Any) -> Floats | Any:
        """Estimate the probability of each class, as its fraction of the vote.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns), or None
            The queries. With None, each training row is a query, and is not its own neighbor.

        Returns
        -------
        numpy.ndarray of shape (queries, classes)
            The columns are in the order of `classes_`. For several outputs, a list of such arrays.
        """
        probabilities, outliers = self._predict_outputs(X, lambda target, outputs: outputs)
        probabilities = self._assign_outliers(probabilities, np.sort(outliers), True) if outliers else probabilities
        return probabilities if self.outputs_2d_ else probabilities[0]

    def _assign_outliers(self, outputs: list[np.ndarray], outliers: np.ndarray, as_proba: bool) -> list[np.ndarray]:
        """Set `outputs` at the indices `outliers` to the outlier label or, with `as_proba`, to its one-hot encoding."""
        raise NotImplementedError


class RegressorBase(SupervisedBase):
    """Single-output and multi-output regression."""

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add training rows, numbered after all earlier ones. On an unfitted estimator this is `fit`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (rows, columns)
            The new rows. Not supported if `metric` is "precomputed".
        y : array-like of shape (rows,) or (rows, outputs)
            The target of each row.
        sample_weight : array-like of shape (rows,), optional
            A multiplier for each row's vote. A row of weight 0 is excluded.

        Returns
        -------
        self
        """
        return self._add_rows(X, y, sample_weight, reset=not hasattr(self, "_training_set"))

    def predict(self, X: Any) -> np.ndarray:
        """Predict the weighted mean target of each query's neighbors.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns), or None
            The queries. With None, each training row is a query, and is not its own neighbor.

        Returns
        -------
        numpy.ndarray of shape (queries,) or (queries, outputs)
        """
        outputs, outliers = self._predict_outputs(X, Target.apply_decision_rule)
        y_pred = self._stack_outputs(outputs)
        if outliers:
            warnings.warn(
                "One or more samples have no neighbors within specified radius; predicting NaN.", stacklevel=2
            )
            y_pred[outliers] = np.nan
        return y_pred


class KNeighborsPredictorMixin(KNeighborsMixin, SupervisedBase):
    """Predicts from the `n_neighbors` nearest rows of each query."""

    def _predict_single_query(
        self, query: np.ndarray, kernel: int, postprocess: Postprocessor
    ) -> list[np.ndarray] | None:
        training_set = self._training_set
        grouped_rows = training_set.source.prepare_groups(1)
        (target_sums,) = training_set.get_target_sums(grouped_rows.groups)
        output = predict_single_query(
            training_set.source, grouped_rows, query, self._resolve_k(None, False), kernel, target_sums
        )
        return None if output is None else [postprocess(target_sums.target, output)]

    def _find_neighborhoods(self, queries: Matrix, outliers: list[int]) -> tuple[int, Iterable[Neighborhoods]]:
        k = self._resolve_k(None, exclude_self=queries.ndim == 1)
        return k, self._source.find_neighborhoods(queries, k)

    def _call_search_override(self, X: Any) -> tuple[int, Within] | None:
        if (result := self._call_kneighbors_override(X)) is None:
            return None
        distances, indices = result
        query_count, k = indices.shape
        return k, Within(np.arange(query_count + 1) * k, distances.ravel(), indices.ravel())


class RadiusPredictorMixin(RadiusNeighborsMixin, SupervisedBase):
    """Predicts from the rows within `radius` of each query."""

    def _find_neighborhoods(self, queries: Matrix, outliers: list[int]) -> tuple[int, Iterable[Neighborhoods]]:
        def iter_batches() -> Iterator[Neighborhoods]:
            for batch in self._source.find_radius_neighborhoods(queries, self.radius):
                outliers.extend(batch.query_indices[batch.count_rows() == 0].tolist())
                yield batch

        return 0, iter_batches()

    def _call_search_override(self, X: Any) -> tuple[int, Within] | None:
        result = self._call_radius_override(X)
        return result and (0, result._replace(rows=self._find_row_indices(result.rows)))


@generate_init
class KNeighborsClassifier(ClassifierBase, KNeighborsPredictorMixin, scikit_learn.KNeighborsClassifier):
    """Predict the class that the nearest training rows vote for.

    A drop-in replacement for `sklearn.neighbors.KNeighborsClassifier`. It neither scales nor encodes the columns.

    Parameters
    ----------
    n_neighbors : int, default=5
        The number of neighbors of each query.
    weights : str, callable or None, default="uniform"
        The weighting of the neighbors: "uniform", "distance", "inverse-square", "triangular", "epanechnikov",
        "gaussian", "exponential", "rank", "samworth", "linear" or "damped-linear". None is "uniform". A function
        takes the distances, and returns weights in the same shape.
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
    ties : {"fair", "first"}, default="fair"
        With "fair", rows tied for the k-th rank share it, and a tied vote goes to the class with the nearest row.
        With "first", the earlier row and the first class win.
    class_weight : "balanced", dict or list of those, optional
        A multiplier for the votes of each class. "balanced" gives all classes the same total. A list has an
        entry for each output.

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
    outputs_2d_ : bool
        Whether predictions have a column for each output.

    Examples
    --------
    >>> from nearkin import KNeighborsClassifier
    >>> model = KNeighborsClassifier(3).fit([[0], [1], [2], [3]], ["a", "a", "b", "b"])
    >>> model.predict([[0.9]]).tolist()
    ['a']
    >>> model.predict_proba([[0.9]]).round(2).tolist()
    [[0.67, 0.33]]
    """

    n_neighbors: int = field(default=5, kw_only=False)
    class_weight: ClassWeight | list[ClassWeight] = None


@generate_init
class KNeighborsRegressor(RegressorBase, KNeighborsPredictorMixin, scikit_learn.KNeighborsRegressor):
    """Predict the weighted mean target of the nearest training rows.

    A drop-in replacement for `sklearn.neighbors.KNeighborsRegressor`. It neither scales nor encodes the columns.

    Parameters
    ----------
    n_neighbors : int, default=5
        The number of neighbors of each query.
    weights : str, callable or None, default="uniform"
        The weighting of the neighbors: "uniform", "distance", "inverse-square", "triangular", "epanechnikov",
        "gaussian", "exponential", "rank", "samworth", "linear" or "damped-linear". None is "uniform". A function
        takes the distances, and returns weights in the same shape.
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
    ties : {"fair", "first"}, default="fair"
        With "fair", rows tied for the k-th rank share it. With "first", the earlier rows take it.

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
    >>> from nearkin import KNeighborsRegressor
    >>> KNeighborsRegressor(2).fit([[0], [1], [2], [3]], [0, 10, 20, 30]).predict([[1.4]]).tolist()
    [15.0]
    """

    n_neighbors: int = field(default=5, kw_only=False)


@generate_init
class RadiusNeighborsRegressor(RegressorBase, RadiusPredictorMixin, scikit_learn.RadiusNeighborsRegressor):
    """Predict the weighted mean target of the training rows within a radius.

    A drop-in replacement for `sklearn.neighbors.RadiusNeighborsRegressor`. It neither scales nor encodes the columns.
    A query with no row within the radius gets NaN, with a warning.

    Parameters
    ----------
    radius : float, default=1.0
        The maximum distance at which a row is a neighbor.
    weights : str, callable or None, default="uniform"
        The weighting of the neighbors: "uniform", "distance", "inverse-square", "triangular", "epanechnikov",
        "gaussian", "exponential", "rank", "samworth", "linear" or "damped-linear". None is "uniform". A function
        takes the distances, and returns weights in the same shape.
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
    ties : {"fair", "first"}, default="fair"
        Under "rank" and "samworth" weights, whether rows at one distance share their ranks, or the earlier row
        comes first.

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
    >>> from nearkin import RadiusNeighborsRegressor
    >>> RadiusNeighborsRegressor(1.0).fit([[0], [1], [2], [3]], [0, 10, 20, 30]).predict([[1.4]]).tolist()
    [15.0]
    """

    radius: float = field(default=1.0, kw_only=False)


@generate_init
class RadiusNeighborsClassifier(ClassifierBase, RadiusPredictorMixin, scikit_learn.RadiusNeighborsClassifier):
    """Predict the class that the training rows within a radius vote for.

    A drop-in replacement for `sklearn.neighbors.RadiusNeighborsClassifier`. It neither scales nor encodes the columns.

    Parameters
    ----------
    radius : float, default=1.0
        The maximum distance at which a row is a neighbor.
    weights : str, callable or None, default="uniform"
        The weighting of the neighbors: "uniform", "distance", "inverse-square", "triangular", "epanechnikov",
        "gaussian", "exponential", "rank", "samworth", "linear" or "damped-linear". None is "uniform". A function
        takes the distances, and returns weights in the same shape.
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
    ties : {"fair", "first"}, default="fair"
        With "fair", rows at one distance share their ranks, and a tied vote goes to the class with the nearest row.
        With "first", the earlier row and the first class win.
    outlier_label : label, list of labels or "most_frequent", optional
        The label of a query with no row within the radius. A list has a label for each output. By default such a query
        is an error.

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
    outputs_2d_ : bool
        Whether predictions have a column for each output.

    Examples
    --------
    >>> from nearkin import RadiusNeighborsClassifier
    >>> model = RadiusNeighborsClassifier(1.0, outlier_label="most_frequent").fit([[0], [1], [5]], ["a", "a", "b"])
    >>> model.predict([[4.5], [20]]).tolist()
    ['b', 'a']
    """

    radius: float = field(default=1.0, kw_only=False)
    outlier_label: Any = None

    @property
    def outlier_label_(self) -> list[Any] | None:
        """For each output, the label of a query with no neighbors. None if such a query raises an error."""
        outlier_label, targets = self.outlier_label, self._training_set.get_targets()
        if outlier_label is None:
            return None
        if isinstance(outlier_label, str) and outlier_label == "most_frequent":
            return [np.asarray(target.classes)[target.compute_prior().argmax()] for target in targets]
        labels = list(outlier_label) if np.ndim(outlier_label) else [outlier_label] * len(targets)
        if len(labels) != len(targets):
            raise ValueError(f"The length of outlier_label is {len(labels)}, but y has {len(targets)} outputs.")
        for target, label in zip(targets, labels, strict=True):
            classes = np.asarray(target.classes)
            if np.ndim(label) or np.append(classes, label).dtype.kind != classes.dtype.kind:
                raise TypeError(f"The outlier_label {label!r} must be a scalar of the same type as the classes.")
        return labels

    def _prepare_for_queries(self) -> None:
        super()._prepare_for_queries()
        self.outlier_label_  # noqa: B018 - raises for a label of the wrong type

    def _assign_outliers(self, outputs: list[np.ndarray], outliers: np.ndarray, as_proba: bool) -> list[np.ndarray]:
        if (labels := self.outlier_label_) is None:  # scikit-learn's checks require "class" in the message.
            raise ValueError(
                f"No neighbors found for test samples {outliers!r}. Increase radius, or set outlier_label to a class."
            )
        for index, (target, label) in enumerate(zip(self._training_set.get_targets(), labels, strict=True)):
            if not (one_hot := target.classes == label).any():
                warnings.warn(
                    f"Outlier label {label} is not in training classes, so its probabilities are 0.", stacklevel=3
                )
            if not as_proba:  # Widen the dtype, in case `label` is a longer string.
                outputs[index] = outputs[index].astype(np.append(outputs[index][:0], label).dtype)
            outputs[index][outliers] = one_hot if as_proba else label
        return outputs
