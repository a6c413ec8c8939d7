"""The drop-in `LocalOutlierFactor`."""

import warnings
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import neighbors as scikit_learn
from sklearn.utils.metaestimators import available_if

from nearkin.estimators._base import KNeighborsMixin, generate_init, rollback_on_error
from nearkin.model.member import check_positive_int
from nearkin.neighbors.lof import OutlierFactors

# With contamination="auto", a row with a larger factor is an outlier. The value is scikit-learn's.
AUTO_OUTLIER_THRESHOLD = 1.5


@generate_init
class LocalOutlierFactor(KNeighborsMixin, scikit_learn.LocalOutlierFactor):
    """Detect the rows whose local density is lower than that of their neighbors.

    A drop-in replacement for `sklearn.neighbors.LocalOutlierFactor`. It neither scales nor encodes the columns. The
    scores equal scikit-learn's, except near more than `n_neighbors` duplicate rows, where those reach the billions.
    Such rows get the density that they would have without their duplicates.

    Parameters
    ----------
    n_neighbors : int, default=20
        The number of neighbors of each row, or all the other rows if they are fewer.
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
    contamination : "auto" or float, default="auto"
        The fraction of the training rows that are outliers, up to 0.5. With "auto", those whose factor exceeds 1.5.
    novelty : bool, default=False
        Whether to score new rows, with `predict`, `decision_function` and `score_samples`. Otherwise `fit_predict`
        labels the training rows.
    n_jobs : int, optional
        The number of threads. None or -1 uses all available cores, and -2 all but one.
    engine : {"auto", "tree", "scan", "gpu"}, default="auto"
        The search engine, as in `Index`. It affects the speed, never the results.
    recall : float, optional
        The target fraction of the true neighbors to find, in (0, 1], as in `Index`. It speeds up the search of large,
        high-dimensional data, and `recall_` reports the measured value. By default the search is exact.

    Attributes
    ----------
    negative_outlier_factor_ : numpy.ndarray of shape (rows,)
        The negated factor of each training row: about -1 for an inlier, and lower for an outlier.
    offset_ : float
        The score below which a row is an outlier.
    n_neighbors_ : int
        The number of neighbors in use.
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
    >>> from nearkin import LocalOutlierFactor
    >>> LocalOutlierFactor(n_neighbors=2).fit_predict([[0], [0], [0], [1], [2], [50]]).tolist()
    [1, 1, 1, 1, 1, -1]
    """

    n_neighbors: int = 20
    contamination: Literal["auto"] | float = "auto"
    novelty: bool = False

    def fit(self, X: Any, y: Any = None) -> Self:
        """Index a copy of the training rows, and score each against the others.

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
        check_positive_int("n_neighbors", self.n_neighbors)
        contamination = self.contamination
        if contamination != "auto" and not (isinstance(contamination, Real) and 0 < float(contamination) <= 0.5):
            raise ValueError(f'contamination must be "auto" or a number in (0, 0.5]; got {contamination!r}.')
        if not isinstance(self.novelty, bool | np.bool_):
            raise ValueError(f"novelty must be True or False; got {self.novelty!r}.")
        with rollback_on_error(self):
            rows = self._validate_training_rows(X, reset=True)
            self._training_set.add(rows)
            self._score_dtype = _get_score_dtype(rows)
            return self._score_training_rows()

    def remove(self, rows: ArrayLike | set[int]) -> Self:
        """Remove training rows, and rescore the others, which takes as long as `fit`. Row numbers do not change.

        Parameters
        ----------
        rows : int, or array-like or set of int
            The row numbers. Rows are numbered from 0, in insertion order.

        Returns
        -------
        self
        """
        if len(self._get_training_set().source.row_id_map.remove_rows(rows)[0]) < 2:
            raise ValueError("Removing these rows would leave one row, but LocalOutlierFactor requires at least 2.")
        return super().remove(rows)._score_training_rows()

    @available_if(scikit_learn.LocalOutlierFactor._check_novelty_score_samples)
    def score_samples(self, X: Any) -> np.ndarray:
        """Score new rows against the training rows. It needs `novelty=True`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (queries, columns)
            The new rows.

        Returns
        -------
        numpy.ndarray of shape (queries,)
            The negated local outlier factor of each row: about -1 for an inlier, and lower for an outlier.
        """
        if X is None:
            raise ValueError("X must not be None. For the training rows' scores, use negative_outlier_factor_.")
        queries = self._validate_queries(X)
        result = self._call_kneighbors_override(X, n_neighbors=self.n_neighbors_)
        factors = self._outlier_factors.compute_factors(*(result or self._source.query(queries, self.n_neighbors_)))
        return -factors.astype(np.promote_types(self._score_dtype, _get_score_dtype(queries)))

    _fit = fit  # Subclasses call `_fit`, and the inherited one would not build the index.

    def _score_training_rows(self) -> Self:
        row_count = self.n_samples_fit_
        if self.n_neighbors > row_count:
            warnings.warn(
                f"There are only {row_count} rows, so n_neighbors will be set to (n_samples - 1) for estimation.",
                stacklevel=3,
            )
        self.n_neighbors_ = max(1, min(self.n_neighbors, row_count - 1))
        k = self._resolve_k(self.n_neighbors_, exclude_self=True)
        result = self._call_kneighbors_override(None, n_neighbors=k) or self._source.query(None, k)
        recall = self._source.recall
        self._outlier_factors = OutlierFactors.fit(self._source, *result)
        self._source.recall = recall  # Discard the recall of the few extra searches around duplicate rows.
        scores: np.ndarray = -self._outlier_factors.compute_factors(*result).astype(self._score_dtype)
        self.negative_outlier_factor_ = scores
        is_auto = self.contamination == "auto"
        self.offset_ = -AUTO_OUTLIER_THRESHOLD if is_auto else np.percentile(scores, 100 * float(self.contamination))
        return self


def _get_score_dtype(rows: Any) -> type:
    """Return float32 for float32 `rows`, as scikit-learn does, and otherwise float64."""
    return np.float32 if rows.dtype == np.float32 else np.float64
