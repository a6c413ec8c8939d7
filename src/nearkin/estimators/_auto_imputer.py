"""`AutoKNNImputer`, which imputes the missing values of raw columns."""

from typing import Any, Self

import narwhals as nw
import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from nearkin._logging import Progress, format_list, log_warning
from nearkin.estimators._base import generate_init
from nearkin.estimators._table_base import ColumnNames, RawColumnsEstimator
from nearkin.impute.formatting import build_cell_formatter, update_table
from nearkin.impute.imputer import Imputer, find_missing_rows, find_skipped_columns, prepare_for_imputation
from nearkin.preprocessing.dataframes import (
    are_records,
    get_input_columns,
    is_record,
    read_query_dataset,
    read_training_dataset,
)
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.queries import warn_unseen_categories
from nearkin.preprocessing.schema_inference import IGNORED_REASON
from nearkin.search.validation import convert_to_numpy, is_sparse


@generate_init
class AutoKNNImputer(OneToOneFeatureMixin, TransformerMixin, RawColumnsEstimator):
    """Impute the missing cells of a mixed-type table from each row's neighbors, leaving other cells unchanged.

    It imputes numbers, categories, booleans and dates, each column with its own learned metric. It never imputes IDs,
    names or free text. A column's model is fitted when `transform` first encounters a missing value in it.

    Parameters
    ----------
    ignore : str, int or iterable of those, optional
        Columns to neither use nor impute, by name or zero-based index.
    use : str, int or iterable of those, optional
        Columns to use and impute even if they look like IDs or names.
    categorical : str, int or iterable of those, optional
        Columns to treat as categorical even if they are numeric.
    text : str, int or iterable of those, optional
        Columns to treat as free text, which helps to find neighbors and is not imputed.
    keep_whole : bool, default=False
        Whether a column of floats that are all integral in training, such as counts or 0 and 1, is rounded.
        Unrounded estimates have less squared error. A column of integers is always rounded.
    progress : bool, default=True
        Whether long operations show a progress bar, if stderr is a terminal.
    n_jobs : int, optional
        The number of threads. None or -1 uses all available cores, and -2 all but one.

    Attributes
    ----------
    unfilled_ : dict
        The columns that are never imputed, each with the reason.

    Examples
    --------
    >>> import polars as pl
    >>> from nearkin import AutoKNNImputer
    >>> X = pl.DataFrame({"grams": [10, 10, 150, 150] * 5, "skin": ["red", "red", "green", "green"] * 5})
    >>> AutoKNNImputer().fit(X).transform(pl.DataFrame({"grams": [None, 140], "skin": ["red", None]})).rows()
    [(10, 'red'), (140, 'green')]
    """

    ignore: ColumnNames = None
    use: ColumnNames = None
    categorical: ColumnNames = None
    text: ColumnNames = None
    keep_whole: bool = False
    progress: bool = True
    n_jobs: int | None = None

    def fit(self, X: Any, y: Any = None) -> Self:
        """Infer the column types, and store a copy of the rows.

        Parameters
        ----------
        X : pandas or polars frame, array or list of rows
            The training rows. None, NaN and masked cells are missing values, and so are strings such as "NA".
        y : None
            Ignored. Pipelines pass it.

        Returns
        -------
        self
        """
        X, overrides = _validate_table(X), self._get_column_overrides()
        dataset = prepare_for_imputation(read_training_dataset(X, overrides, for_imputation=True))
        skip_reasons = find_skipped_columns(dataset, overrides.resolve_names(dataset.input_names).forced_columns)
        self._formatters = {
            index: build_cell_formatter(dataset.schema[index], dataset.values[:, index], cells, self.keep_whole)
            for index, (_, cells) in enumerate(get_input_columns(X, dataset))
            if dataset.schema[index].name not in skip_reasons
        }
        self._imputer, self.unfilled_ = Imputer(dataset, self.n_jobs), skip_reasons
        if descriptions := [f"{name} ({reason})" for name, reason in skip_reasons.items() if reason != IGNORED_REASON]:
            log_warning(f"will not fill {format_list(descriptions)}.")
        return self

    def transform(self, X: Any) -> Any:
        """Impute the missing cells. Only the training rows are used as neighbors.

        Parameters
        ----------
        X : pandas or polars frame, array or list of rows
            Columns are matched by name if both these and the training rows have names, and otherwise by position.

        Returns
        -------
        pandas.DataFrame, polars.DataFrame or numpy.ndarray
            A copy of `X`, with its columns, types and index. A list of rows gives an array.
        """
        dataset, X, imputer = self._training_dataset, _validate_table(X), self._imputer
        queries = read_query_dataset(X, dataset, type(self).__name__)
        warn_unseen_categories(dataset, queries, set())
        input_indices = [input_index for input_index, _ in get_input_columns(X, dataset)]
        missing_rows, updates = find_missing_rows(queries, self.unfilled_), {}
        points = imputer.encode_queries(queries) if missing_rows else np.empty(0)
        with Progress("Filling", self.progress) as progress:
            for index, rows in missing_rows.items():
                formatted = self._formatters[index].format_values(imputer.predict_column(index, points[rows]))
                updates[input_indices[index]] = rows, formatted.cells
                progress.update(len(updates) / len(missing_rows))
        return update_table(X, updates)

    @property
    def _training_dataset(self) -> Dataset:
        check_is_fitted(self)
        return self._imputer.dataset

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _validate_table(X: Any) -> Any:
    """Return `X` unchanged if it is a pandas or polars frame, and otherwise as an array."""
    if nw.dependencies.is_pandas_dataframe(X) or nw.dependencies.is_polars_dataframe(X):
        return X
    if is_sparse(X) or is_record(X) or are_records(X) or nw.dependencies.is_into_dataframe(X):
        raise TypeError(
            "X must be a pandas or polars frame, a dense array or a list of lists, and not sparse or dicts."
        )
    if isinstance(X, np.ma.MaskedArray):
        return X
    if not isinstance(X, list | tuple):
        return np.asarray(convert_to_numpy(X))
    array = np.array(X, dtype=object)
    is_float = (isinstance(cell, float | None) or (type(cell) is int and abs(cell) <= 2**53) for cell in array.flat)
    return array.astype(np.float64) if all(is_float) else array
