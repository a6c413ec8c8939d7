"""The drop-in `KNNImputer`, which searches for donors instead of computing a full distance matrix."""

from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn import impute
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from nearkin.runtime.parallel import resolve_thread_count
from nearkin.search.engines.deduplicate import group_duplicate_rows
from nearkin.search.engines.nan_euclidean import NanEuclideanEngine
from nearkin.search.results import NO_ROW, Floats, Ints, KnnResult, Matrix
from nearkin.search.validation import as_matrix

FLOAT_DTYPES = (np.float64, np.float32, np.float16)

# A larger batch improves thread utilization, at about 60 bytes for each donor.
MAX_DONORS_PER_BATCH = 1 << 18


class KNNImputer(impute.KNNImputer):
    """Fill each missing cell with the mean of its column among the nearest training rows that have it, its donors.

    It has the parameters, attributes and results of scikit-learn's `KNNImputer`. Of donors at the same distance, the
    earlier row comes first. A cell with no donor gets its column's mean.

    Parameters
    ----------
    missing_values : int, float, str, numpy.nan or None, default=nan
        The value that marks a missing cell.
    n_neighbors : int, default=5
        The number of donors of each cell.
    weights : {"uniform", "distance"} or callable, default="uniform"
        Equal weights, the inverse of the distance, or a function from an array of distances to one of weights.
    metric : "nan_euclidean" or callable, default="nan_euclidean"
        The Euclidean distance over the columns that both rows have, scaled up to all columns. A function
        `f(row, row, *, missing_values)` is delegated to scikit-learn, with no speedup.
    copy : bool, default=True
        With False, cells are filled in place where possible.
    add_indicator : bool, default=False
        Whether to append a column of 0 and 1 for each column that had missing cells in training.
    keep_empty_features : bool, default=False
        Whether a column that was all missing in training is kept, as zeros. Otherwise it is dropped.

    Attributes
    ----------
    indicator_ : sklearn.impute.MissingIndicator or None
        The transformer that produces the columns of `add_indicator`.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : numpy.ndarray of shape (columns,)
        The column names, if the training rows had any.

    Examples
    --------
    >>> from numpy import nan
    >>> from nearkin import KNNImputer
    >>> KNNImputer(n_neighbors=2).fit_transform([[1, 2, nan], [3, 4, 3], [nan, 6, 5], [8, 8, 7]]).tolist()
    [[1.0, 2.0, 4.0], [3.0, 4.0, 3.0], [5.5, 6.0, 5.0], [8.0, 8.0, 7.0]]
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keep a copy of the training rows.

        Parameters
        ----------
        X : array-like of shape (rows, columns)
            The training rows.
        y : None
            Ignored.

        Returns
        -------
        self
        """
        self._engine: NanEuclideanEngine | None = None
        super().fit(X)
        if not callable(self.metric):
            array = validate_data(self, X, reset=False, dtype=FLOAT_DTYPES, ensure_all_finite=False)
            is_missing, thread_count = self._get_missing_mask(array), resolve_thread_count(None)
            rows = as_matrix(np.where(is_missing, np.nan, array), "rows", thread_count, allow_nan=True)
            self._donor_counts = np.count_nonzero(~is_missing, axis=0)
            self._means = rows.sum(axis=0, dtype=np.float64, where=~is_missing) / self._donor_counts.clip(1)
            self._engine = NanEuclideanEngine(rows, thread_count)
        return self

    def transform(self, X: Any) -> Any:
        """Fill the missing cells.

        Parameters
        ----------
        X : array-like of shape (queries, columns)
            The rows to fill.

        Returns
        -------
        numpy.ndarray of shape (queries, output columns)
            The columns of `get_feature_names_out`. It is a frame after `set_output`.
        """
        check_is_fitted(self)
        if self._engine is None or callable(self.metric):
            return super().transform(X)
        ensure_finite = "allow-nan" if get_tags(self).input_tags.allow_nan else True
        array = validate_data(
            self,
            X,
            reset=False,
            dtype=FLOAT_DTYPES,
            force_writeable=True,
            ensure_all_finite=ensure_finite,
            copy=self.copy,
        )
        is_missing, is_empty = self._get_missing_mask(array), self._donor_counts == 0
        self._impute_in_place(self._engine, array, is_missing, is_missing & ~is_empty)
        if self.keep_empty_features:
            array[:, is_empty] = 0
        elif is_empty.any():
            array = array[:, ~is_empty]
        return np.hstack([array, self.indicator_.transform(is_missing)]) if self.add_indicator else array

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Name the columns that `transform` returns.

        Parameters
        ----------
        input_features : array-like of str, optional
            The names of the input columns. By default those in training, or else x0, x1 and so on.

        Returns
        -------
        numpy.ndarray of shape (output columns,)
        """
        if not self.keep_empty_features:
            return np.asarray(super().get_feature_names_out(input_features))
        # scikit-learn would omit the names of the retained empty columns.
        names = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        return np.concatenate([names, self.indicator_.get_feature_names_out(names) if self.add_indicator else []])

    def _get_missing_mask(self, array: Matrix) -> Matrix:
        is_number = isinstance(self.missing_values, Real) and not get_tags(self).input_tags.allow_nan
        return array == self.missing_values if is_number else np.isnan(array)

    def _impute_in_place(
        self, engine: NanEuclideanEngine, array: Matrix, is_missing: Matrix, impute_mask: Matrix
    ) -> None:
        """Impute the elements of `array` that `impute_mask` selects. Duplicate rows are searched once."""
        incomplete_rows, thread_count = np.flatnonzero(impute_mask.any(axis=1)), resolve_thread_count(None)
        if not len(incomplete_rows):
            return
        queries = as_matrix(np.where(is_missing, np.nan, array), "queries", thread_count, allow_nan=True)[
            incomplete_rows
        ]
        groups = group_duplicate_rows(queries, thread_count)
        queries = queries[groups.representative_indices].astype(np.float64, copy=False)
        query_mask = impute_mask[incomplete_rows[groups.representative_indices]]
        k = min(int(self.n_neighbors), engine.strips.row_count)
        batch_size = max(MAX_DONORS_PER_BATCH // (k * int(query_mask.sum(axis=1).max())), thread_count)
        for start in range(0, len(queries), batch_size):
            batch, batch_mask = queries[start : start + batch_size], query_mask[start : start + batch_size]
            donors = engine.find_donors(batch, batch_mask, k, thread_count)
            batch[batch_mask] = self._average_donors(engine, donors, np.nonzero(batch_mask)[1])
        array[impute_mask] = queries[groups.group_ids][impute_mask[incomplete_rows]]

    def _average_donors(self, engine: NanEuclideanEngine, donors: KnnResult, columns: Ints) -> Floats:
        """Return the imputed value of each cell, given its `donors` and its column index in `columns`."""
        averages, has_donor = self._means[columns], donors.rows[:, 0] != NO_ROW
        # As in scikit-learn, a callable `weights` gets at most as many distances as the column has observed values.
        donor_counts = np.minimum(self._donor_counts[columns], donors.rows.shape[1])
        for donor_count in np.unique(donor_counts[has_donor]):
            selected = np.flatnonzero(has_donor & (donor_counts == donor_count))
            rows = donors.rows[selected, :donor_count]
            distances = np.where(rows == NO_ROW, np.nan, donors.distances[selected, :donor_count])
            weights = _compute_donor_weights(self.weights, distances)
            values = np.where(rows == NO_ROW, 0, engine.strips.get_values(rows, columns[selected, None]))
            weight_sums = weights.sum(axis=1)
            averages[selected] = np.divide(
                (weights * values).sum(axis=1), weight_sums, averages[selected], where=weight_sums != 0
            )
        return averages


def _compute_donor_weights(weighting: Any, distances: Floats) -> Floats:
    """Return weights scaled to at most 1. Padding, whose distance is NaN, gets 0; infinite weights exclude the rest."""
    is_padding, raw_weights = np.isnan(distances), None
    if weighting == "distance":
        with np.errstate(divide="ignore"):
            raw_weights = 1 / distances
    elif callable(weighting):
        raw_weights = weighting(distances)
    if raw_weights is None:
        return np.where(is_padding, 0.0, 1.0)
    if np.shape(raw_weights) != distances.shape:
        raise ValueError(
            f"weights must return the same shape as its input, {distances.shape}; got {np.shape(raw_weights)}."
        )
    weights = np.where(is_padding | np.isnan(raw_weights), 0.0, raw_weights)
    weights = np.where(np.isinf(weights).any(axis=1, keepdims=True), np.isinf(weights), weights)
    max_weights = np.abs(weights).max(axis=1, keepdims=True)
    return weights / np.where(max_weights > 0, max_weights, 1)
