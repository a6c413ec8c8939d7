"""Unsupervised neighbor search and outlier detection on raw columns."""

from typing import Any, Self, cast

import numpy as np
from sklearn.utils.validation import check_is_fitted

from nearkin.audit.audit import audit_queries, audit_table
from nearkin.audit.near_duplicates import add_name_columns, find_duplicates
from nearkin.audit.outliers import OutlierScorer
from nearkin.estimators._base import generate_init
from nearkin.estimators._table_base import ColumnNames, NeighborsTransformer, warn_dropped_columns
from nearkin.model.ensemble import Cache
from nearkin.model.member import check_choice
from nearkin.model.metadata import create_row_metadata
from nearkin.neighbors.table_index import TableIndex, build_table_index
from nearkin.preprocessing.dataframes import read_training_dataset, read_training_ids, should_return_pandas, to_pandas
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.encoder import METRIC_POWERS, MetricName
from nearkin.preprocessing.scaling import SCALES, ScaleName
from nearkin.search.factory import EngineName
from nearkin.search.results import Floats


@generate_init
class AutoNeighbors(NeighborsTransformer):
    """Find similar rows in a table of raw columns, without a target.

    It accepts and drops the same columns as `AutoKNNClassifier`. To match names, pass their column in `text`.

    Parameters
    ----------
    metric : {"euclidean", "manhattan", "cosine"}, default="euclidean"
        The distance between scaled rows.
    scale : {"standard", "minmax", "robust", "quantile", "none"}, optional
        How numeric columns are scaled. By default "standard"; but "none" under cosine, for a single column, and for 32
        or more numeric columns with similar ranges, such as pixels or an embedding.
    ignore : str, int or iterable of those, optional
        Columns to drop, by name or zero-based index.
    use : str, int or iterable of those, optional
        Columns to keep even if they look like IDs or names.
    categorical : str, int or iterable of those, optional
        Columns to treat as categorical even if they are numeric.
    text : str, int or iterable of those, optional
        Columns to treat as free text, compared by words and spelling, even if they look like names or categories.
    engine : {"auto", "tree", "scan", "gpu"}, default="auto"
        The search engine, as in `Index`. It affects the speed, never the results.
    recall : float, optional
        The target recall, above 0 and at most 1, as in `Index`. It speeds up the search of large, high-dimensional
        tables, and `recall_` has the measured value. By default the search is exact.
    n_jobs : int, optional
        The number of threads. None or -1 uses all available cores, and -2 all but one.

    Attributes
    ----------
    scale_ : str
        The scale that was given or inferred.

    Examples
    --------
    >>> import polars as pl
    >>> from nearkin import AutoNeighbors
    >>> X = pl.DataFrame({"grams": [9, 150, 12, 170], "skin": ["red", "green", "red", "green"]})
    >>> AutoNeighbors().fit(X).kneighbors(n_neighbors=1, return_distance=False).tolist()
    [[2], [3], [0], [1]]
    """

    metric: MetricName = "euclidean"
    scale: ScaleName | None = None
    ignore: ColumnNames = None
    use: ColumnNames = None
    categorical: ColumnNames = None
    text: ColumnNames = None
    engine: EngineName = "auto"
    recall: float | None = None
    n_jobs: int | None = None

    def fit(self, X: Any, y: Any = None) -> Self:
        """Infer the column types, and index a copy of the rows.

        Parameters
        ----------
        X : pandas or polars frame, array, sparse matrix or list of rows
            The rows. None and NaN are missing values.
        y : None
            Ignored. Pipelines pass it.

        Returns
        -------
        self
        """
        metric = check_choice("metric", self.metric, METRIC_POWERS)
        scale = None if self.scale is None else check_choice("scale", self.scale, SCALES)
        dataset = read_training_dataset(X, self._get_column_overrides())
        warn_dropped_columns(dataset)
        table_index = build_table_index(
            dataset, scale, metric, engine=self.engine, recall=self.recall, n_jobs=self.n_jobs
        )
        _ = table_index.index  # Build it now, so that an invalid `engine` or `recall` fails in `fit`, not in a query.
        self.table_index_, self.scale_, self._cache = table_index, table_index.scale, Cache()
        self._row_metadata = create_row_metadata(len(dataset), np.arange(len(dataset)), read_training_ids(X, dataset))
        self._dataset_with_names = add_name_columns(dataset, lambda overrides: read_training_dataset(X, overrides))
        self._fitted_on_pandas = should_return_pandas(X)
        return self

    @property
    def recall_(self) -> float | None:
        """The recall of the latest `kneighbors`, as measured on a sample of queries.

        It is 1.0 for an exact search. If `recall` is set, it is None before the first search.
        """
        return self._table_index.index.recall_

    def outlier_scores(self, X: Any = None) -> Floats:
        """Score how far rows are from the training rows.

        The score ignores `metric` and `scale`. Its distance also detects unusual combinations of typical values.

        Parameters
        ----------
        X : pandas or polars frame, array, sparse matrix, list of rows, dict or pandas Series, optional
            New rows. By default each training row is scored against the others. Above 30,000 training rows, all but
            the 1,000 highest of those scores may be estimates.

        Returns
        -------
        numpy.ndarray of shape (rows,)
            The mean distance to the nearest rows, divided by that of a typical training row: about 1 for an inlier,
            and higher for an outlier.
        """
        queries = np.arange(len(self._training_dataset)) if X is None else self._read_dataset(X)
        return self._get_outlier_scorer().score_rows(queries).relative_knn_distance

    def audit(self, X: Any = None) -> Any:
        """Find outliers and their anomalous values and, among the training rows, duplicates.

        Parameters
        ----------
        X : pandas or polars frame, array, sparse matrix, list of rows, dict or pandas Series, optional
            New rows. By default each training row is checked against the others.

        Returns
        -------
        pandas.DataFrame or polars.DataFrame
            It is pandas if `X` is, or if `fit` was given pandas and `X` is not polars.

            Every row, by descending score: `row`, `outlier`, `remoteness`, which is its outlier score, `odd_cells`,
            and then its cells. Training rows also have `copy_of`, `near_duplicate_of` and `differs_in`, and, if they
            have IDs, `id`, `copy_of_id` and `near_duplicate_of_id`. Above 30,000 training rows, only the top scores
            are checked against all other rows, and `estimated` marks the rest.
        """
        scorer = self._get_outlier_scorer()
        if X is None:
            duplicates = find_duplicates(self._dataset_with_names, self.engine, self.n_jobs)
            frame = audit_table(self._row_metadata, scorer, self._dataset_with_names, duplicates).to_frame()
        else:
            frame = audit_queries(scorer, self._read_dataset(X))
        return to_pandas(frame) if should_return_pandas(X, self._fitted_on_pandas) else frame

    @property
    def _table_index(self) -> TableIndex:
        check_is_fitted(self)
        return self.table_index_

    @property
    def _training_dataset(self) -> Dataset:
        return self._table_index.dataset

    def _get_outlier_scorer(self) -> OutlierScorer:
        table_index = self._table_index
        if OutlierScorer not in self._cache:
            self._cache[OutlierScorer] = OutlierScorer(table_index.dataset, table_index.engine, table_index.n_jobs)
        return cast(OutlierScorer, self._cache[OutlierScorer])
