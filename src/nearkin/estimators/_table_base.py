"""Base classes of the estimators for raw columns: column arguments and attributes, `kneighbors` and `transform`."""

from collections.abc import Iterable
from typing import Any, Literal, overload

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin

from nearkin._logging import format_list, log_warning
from nearkin.neighbors.table_index import TableIndex
from nearkin.preprocessing.column_names import to_column_tuple
from nearkin.preprocessing.dataframes import count_input_columns, read_query_dataset
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.queries import warn_unseen_categories
from nearkin.preprocessing.schema_inference import IGNORED_REASON, ColumnOverrides
from nearkin.search.results import Floats, Ints

ColumnNames = str | int | Iterable[str | int] | None


class RawColumnsEstimator(BaseEstimator):
    """Base class for raw-column input. A subclass must have the arguments `ignore`, `use`, `categorical` and `text`."""

    @property
    def _training_dataset(self) -> Dataset:
        """The training dataset. Raises NotFittedError before `fit`."""
        raise NotImplementedError

    def _get_column_overrides(self) -> ColumnOverrides:
        return ColumnOverrides(
            ignore=to_column_tuple(self.ignore),
            use=to_column_tuple(self.use),
            categorical=to_column_tuple(self.categorical),
            text=to_column_tuple(self.text),
            geo_columns=self._get_coordinate_pairs(),
        )

    def _get_coordinate_pairs(self) -> tuple[tuple[str | int, ...], ...]:
        """Return the (latitude, longitude) column pairs. Estimators with a `place` argument override it."""
        return ()

    @property
    def left_out_(self) -> dict[str, str]:
        """The dropped columns, each with the reason."""
        return dict(self._training_dataset.dropped_columns)

    @property
    def n_features_in_(self) -> int:
        """The number of columns that `fit` was given, including dropped columns."""
        return count_input_columns(self._training_dataset)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns that `fit` was given. It exists only if they had names."""
        if not self._training_dataset.has_names:
            raise AttributeError("The model was fitted on columns without names.")
        return np.array(self._training_dataset.input_names, dtype=object)

    @feature_names_in_.setter
    def feature_names_in_(self, names: Any) -> None:
        """Ignore `names`. SHAP assigns None before it predicts from arrays, whose columns are matched by position."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


def warn_dropped_columns(dataset: Dataset) -> None:
    """Log the columns of `dataset` that schema inference dropped, except those that the user named in `ignore`."""
    if dropped := [
        f"{name} ({reason})" for name, reason in dataset.dropped_columns.items() if reason != IGNORED_REASON
    ]:
        log_warning(f"left out {format_list(dropped)}. Name a column in `use` or `text` to keep it.")


class NeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, RawColumnsEstimator):
    """Adds `kneighbors` and `transform`, on the table index that a subclass provides."""

    @property
    def _table_index(self) -> TableIndex:
        """The index of the training rows. Raises NotFittedError before `fit`."""
        raise NotImplementedError

    def _get_row_numbers(self, indices: Ints) -> Ints:
        """Return the public row numbers of the training rows at `indices`."""
        return indices

    @overload
    def kneighbors(
        self, X: Any = None, n_neighbors: int = 5, return_distance: Literal[True] = True
    ) -> tuple[Floats, Ints]: ...

    @overload
    def kneighbors(self, X: Any = None, n_neighbors: int = 5, *, return_distance: Literal[False]) -> Ints: ...

    def kneighbors(self, X: Any = None, n_neighbors: int = 5, return_distance: bool = True) -> Any:
        """Find the nearest training rows of each query, ordered by (distance, row).

        Parameters
        ----------
        X : pandas or polars frame, array, sparse matrix, list of rows, dict or pandas Series, optional
            The queries. By default the training rows, ordered by row number, each excluded from its own
            neighbors.
        n_neighbors : int, default=5
            The number of neighbors of each query.
        return_distance : bool, default=True
            Whether to return the distances too.

        Returns
        -------
        distances : numpy.ndarray of shape (queries, n_neighbors)
            The distances between the coordinates of `transform`, under `effective_metric_`.
        rows : numpy.ndarray of shape (queries, n_neighbors)
            Rows are numbered from 0, in the order in which they were given.
        """
        distances, indices = self._table_index.query(None if X is None else self._read_queries(X), n_neighbors)
        rows = self._get_row_numbers(indices)
        return (distances, rows) if return_distance else rows

    def transform(self, X: Any) -> Any:
        """Encode rows as the coordinates that `kneighbors` searches, for example for UMAP or clustering.

        Parameters
        ----------
        X : pandas or polars frame, array, sparse matrix, list of rows, dict or pandas Series
            The rows. A dict or a Series is one row.

        Returns
        -------
        numpy.ndarray or scipy.sparse.csr_array of shape (rows, coordinates)
            Compare them by `effective_metric_`. Only `AutoNeighbors` returns a sparse array, for text or sparse input.
        """
        return self._table_index.encode_with_offsets(self._read_queries(X))

    @property
    def effective_metric_(self) -> str:
        """The metric under which the coordinates of `transform` have the distances of `kneighbors`."""
        return self._table_index.metric

    @property
    def _n_features_out(self) -> int:
        return int(self._table_index.encode_with_offsets(self._training_dataset.take(np.arange(1))).shape[1])

    def _read_dataset(self, X: Any) -> Dataset:
        return read_query_dataset(X, self._training_dataset, type(self).__name__)

    def _read_queries(self, X: Any) -> Dataset:
        """Return `X` as a dataset, and warn about categories that are not in the training rows."""
        queries = self._read_dataset(X)
        warn_unseen_categories(self._training_dataset, queries, set())
        return queries

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
