"""Base classes of the Auto classifier and regressor: their arguments, training, row updates and prediction."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from nearkin._logging import Progress, format_count, is_warning_enabled, log_warning
from nearkin.audit.audit import audit_model
from nearkin.audit.label_errors import find_leaking_columns, warn_leaks
from nearkin.estimators._base import ClassWeight, generate_init, rollback_on_error
from nearkin.estimators._table_base import ColumnNames, NeighborsTransformer, RawColumnsEstimator, warn_dropped_columns
from nearkin.estimators._validation import (
    encode_groups,
    resolve_rows_to_remove,
    score_predictions,
    select_labeled_rows,
    validate_declared_classes,
)
from nearkin.inspection.explanation import Explanation, explain_queries
from nearkin.inspection.novelty import build_novelty_reference, warn_about_far_queries
from nearkin.metrics.scorers import ScoreName
from nearkin.metrics.thresholds import set_decision_threshold
from nearkin.model.cross_validation import get_calibration, get_importances
from nearkin.model.ensemble import Model, get_table_index
from nearkin.model.importance import NO_IMPORTANCES_MESSAGE
from nearkin.model.metadata import create_row_metadata
from nearkin.model.row_updates import add_rows, remove_rows
from nearkin.model.scenarios import LaterRows, find_scenario
from nearkin.model.serialization.write import write_model
from nearkin.model_selection.grid_search import CVResults, TuningConfig
from nearkin.model_selection.refit import relearn_distances, revalidate_model
from nearkin.model_selection.search_space import SearchSpace
from nearkin.model_selection.split import CrossValidationConfig
from nearkin.model_selection.train import train_model
from nearkin.neighbors.source import Ties
from nearkin.neighbors.table_index import TableIndex
from nearkin.neighbors.weights import WeightingName
from nearkin.preprocessing.column_names import to_column_tuple
from nearkin.preprocessing.dataframes import (
    is_record,
    materialize_table,
    read_added_ids,
    read_training_dataset,
    read_training_ids,
    read_training_times,
    should_return_pandas,
    to_pandas,
)
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.encoder import MetricName
from nearkin.preprocessing.scaling import ScaleName
from nearkin.preprocessing.target import Target
from nearkin.search import Index
from nearkin.search.factory import EngineName
from nearkin.search.results import Ints

ColumnPairs = Sequence[str | int] | Sequence[Sequence[str | int]] | None

type RowNumbers = ArrayLike | set[int] | None


class Splitter(Protocol):
    """A scikit-learn cross-validation splitter."""

    def split(self, X: Any, y: Any, groups: Any, /) -> Iterable[tuple[ArrayLike, ArrayLike]]: ...


@generate_init
class AutoEstimator(RawColumnsEstimator):
    """The arguments that the local and the Dask estimators share."""

    plain: bool = False
    k: int | Iterable[int] | None = None
    metric: MetricName | Iterable[MetricName] | None = None
    scale: ScaleName | Iterable[ScaleName] | None = None
    weights: WeightingName | Iterable[WeightingName] | None = None
    ties: Ties = "fair"
    cv: float | Literal["loo"] | Splitter | Iterable[tuple[ArrayLike, ArrayLike]] | None = None
    time: str | int | None = None
    shuffle: bool = True
    random_state: int | np.random.RandomState | None = 0
    scoring: ScoreName | None = None
    class_weight: ClassWeight = None
    time_limit: float | None = None
    progress: bool = True
    ignore: ColumnNames = None
    use: ColumnNames = None
    categorical: ColumnNames = None
    text: ColumnNames = None
    place: ColumnPairs = None
    engine: EngineName = "auto"
    n_jobs: int | None = None

    def _get_coordinate_pairs(self) -> tuple[tuple[str | int, ...], ...]:
        if not (entries := to_column_tuple(self.place)):
            return ()
        is_single_pair = all(isinstance(entry, str | Integral) for entry in entries)
        pairs = (entries,) if is_single_pair else tuple(map(to_column_tuple, entries))
        if any(len(pair) != 2 or pair[0] == pair[1] for pair in pairs):
            raise ValueError(
                f"place must be a (latitude, longitude) pair of two columns, or a list of pairs; got {self.place!r}."
            )
        return pairs

    @property
    def _training_dataset(self) -> Dataset:
        return self._model.dataset


class BaseAutoKNN(AutoEstimator, NeighborsTransformer):
    """An estimator that wraps an in-memory `Model`."""

    _fitted_on_pandas = False  # Not saved, since a model file may be loaded where pandas is not installed.

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Tune the model by cross-validation, and keep a copy of the rows.

        Parameters
        ----------
        X : pandas or polars frame, array, sparse matrix or list of rows
            The training rows. None and NaN are missing values.
        y : array-like of shape (rows,)
            The target of each row, paired by position. Rows whose target is missing are excluded.
        sample_weight : array-like of shape (rows,), optional
            The weight of each row, as a neighbor and in the error. A row of weight 0 is excluded.
        groups : array-like of shape (rows,), optional
            A label for each row. In validation, rows with the same label never predict each other, and a `cv` that
            would split a group is an error.

        Returns
        -------
        self
        """
        if self.engine != "auto":
            Index([[0]], engine=self.engine)  # Fail before tuning if `engine` is invalid or there is no GPU.
        X, row_count = materialize_table(X)
        rows, target = self._select_labeled_rows(y, sample_weight, row_count)
        if is_classifier(self):
            target = set_decision_threshold(target, self.positive, self.threshold)
        dataset = read_training_dataset(X, self._get_column_overrides(), rows if len(rows) < row_count else None)
        warn_dropped_columns(dataset)
        search_space = SearchSpace(
            k=self.k, metric=self.metric, scale=self.scale, weightings=self.weights, ties=self.ties, plain=self.plain
        )
        groups = None if groups is None else encode_groups(groups, row_count)
        validation = CrossValidationConfig(self.cv, shuffle=self.shuffle, seed=self.random_state, groups=groups)
        validation = validation.select_rows(rows, row_count, target)
        if self.time is not None:
            validation = validation.with_times(read_training_times(X, self.time, dataset, rows))
        row_metadata = create_row_metadata(row_count, rows, read_training_ids(X, dataset))
        with Progress("Fitting", self.progress) as progress:
            config = TuningConfig(
                search_space=search_space,
                validation=validation,
                scoring=self.scoring,
                class_weight=self.class_weight,
                time_limit=self.time_limit,
                engine=self.engine,
                n_jobs=self.n_jobs,
                progress=progress.update,
            )
            result = train_model(dataset, target, config, row_metadata)
            self.model_ = result.model.build_indexes(self.engine)
        self._fitted_on_pandas = should_return_pandas(X)
        self.cv_results_ = [] if result.cv_results is None else _format_cv_results(result.cv_results)
        if is_warning_enabled():
            warn_leaks(self.model_, find_leaking_columns(self.model_))
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add training rows, and keep the hyperparameters. On an unfitted estimator this is `fit`.

        The rows are numbered after all earlier ones. They may have new classes and categories.

        Parameters
        ----------
        X : pandas or polars frame, array, sparse matrix, list of rows, dict or pandas Series
            The new rows, with the columns of the earlier ones. A dict or a Series is one row.
        y : array-like of shape (rows,)
            The target of each row, paired by position. Rows whose target is missing are excluded.
        classes : array-like, optional
            For a classifier: all classes, so that `predict_proba` has a column even for those that no row has yet.
        sample_weight : array-like of shape (rows,), optional
            The weight of each row as a neighbor. A row of weight 0 is excluded.

        Returns
        -------
        self
        """
        if classes is not None and not is_classifier(self):
            raise ValueError("classes must be None for a regressor. Pass weights by keyword: sample_weight=...")
        if is_record(X):
            X, y = [X], _wrap_scalar_target(y)
        with rollback_on_error(self):
            if self.__sklearn_is_fitted__():
                X, row_count = materialize_table(X)
                dataset = self._read_dataset(X)
                rows, target = self._select_labeled_rows(y, sample_weight, row_count, self._model.target)
                ids = read_added_ids(X, self._model.dataset, self._model.row_metadata.ids)
                self.model_ = add_rows(self._model, dataset.take(rows), target, rows, row_count, ids)
            else:
                self.fit(X, y, sample_weight)
            for declared_target in validate_declared_classes(classes, [self._model.target]):
                no_rows = np.arange(0)
                self.model_ = add_rows(self._model, self._model.dataset.take(no_rows), declared_target, no_rows, 0)
        return self

    def remove(self, numbers: RowNumbers = None, /, *, rows: RowNumbers = None, ids: Any = None) -> Self:
        """Remove training rows and their IDs, and keep the hyperparameters. The other rows keep their numbers.

        The next query repeats metric learning, and validation is repeated when it is next needed, so that neither
        depends on the removed rows.

        Parameters
        ----------
        numbers : int, or array-like or set of int, optional
            As `rows`, but an error if they could be integer IDs that select different rows.
        rows : int, or array-like or set of int, optional
            Their numbers. Rows are numbered from 0, in the order in which they were given.
        ids : ID or iterable of IDs, optional
            Instead of `rows`: values of the ID column or labels of the pandas index, as in an explanation's `ids`.
            Every row with one of these IDs is removed.

        Returns
        -------
        self
        """
        model = self._stored_model
        self.model_ = remove_rows(model, resolve_rows_to_remove(model.row_metadata, numbers, rows, ids))
        if self._stored_model.needs_validation:
            self.cv_results_ = []
        return self

    def _select_labeled_rows(
        self, y: Any, sample_weight: Any, row_count: int, train_target: Target | None = None
    ) -> tuple[np.ndarray, Target]:
        """Return the indices and the target of the rows that have a target and a nonzero weight."""
        rows, target, self.n_without_target_ = select_labeled_rows(self, y, sample_weight, row_count, train_target)
        if self.n_without_target_:
            log_warning(f"set aside {format_count(self.n_without_target_, 'row')} with no target.")
        return rows, target

    def predict(self, X: Any) -> np.ndarray:
        """Predict the target of each query.

        Parameters
        ----------
        X : pandas or polars frame, array, sparse matrix, list of rows, dict or pandas Series
            The queries. A dict or a Series is one row. Columns are matched by name if both these and the training rows
            have names, and otherwise by position.

        Returns
        -------
        numpy.ndarray of shape (queries,)
            The weighted mean target of the neighbors.
        """
        return self._model.predict_outputs(self._read_checked_queries(X), self._model.target.decode_predictions)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy or, for a regressor, R squared.

        Parameters
        ----------
        X : pandas or polars frame, array, sparse matrix, list of rows, dict or pandas Series
            The queries. A dict or a Series is one row. Columns are matched by name if both these and the training rows
            have names, and otherwise by position.
        y : array-like of shape (queries,)
            The true targets. Queries whose target is missing are excluded.
        sample_weight : array-like of shape (queries,), optional
            The weight of each query.

        Returns
        -------
        float
        """
        y = _wrap_scalar_target(y) if is_record(X) else y
        return score_predictions(self, self.predict(X), y, sample_weight, self._model.target)

    def explain(self, X: Any) -> list[Explanation]:
        """Find the training rows behind each prediction, with weights that reproduce it.

        Parameters
        ----------
        X : pandas or polars frame, array, sparse matrix, list of rows, dict or pandas Series
            The queries. A dict or a Series is one row. Columns are matched by name if both these and the training rows
            have names, and otherwise by position.

        Returns
        -------
        list of Explanation
            One for each query. Print it, or read its attributes.
        """
        return explain_queries(self._model, self._read_queries(X), should_return_pandas(X, self._fitted_on_pandas))

    def audit(self) -> Any:
        """Check each training row against the others, for label errors, conflicts, outliers and target leakage.

        Returns
        -------
        pandas.DataFrame or polars.DataFrame
            It is pandas if `fit` was given pandas. A model from `load` gives polars.

            Every training row, the most suspect first: `row`, `line` if the model was fitted from a file, `target`,
            `predicted`, `suspicion`, `conflicts_with`, `outlier`, `remoteness`, `odd_cells`, `leak`, and then its
            cells. If rows have IDs, it also has `id` and `conflicts_with_id`. Above 30,000 rows, only the top scores
            are checked against all other rows, and `estimated` marks the rest.
        """
        with Progress("Auditing", self.progress) as progress:
            result = audit_model(self.model_, np.arange(len(self._model.dataset)), progress.update)
        warn_leaks(result.model, result.leaks)
        return to_pandas(result.to_frame()) if self._fitted_on_pandas else result.to_frame()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model to a file, for `nearkin.load`. The file contains every training row, with its ID.

        Parameters
        ----------
        path : str or path-like
            The output file. If saving fails, an existing file is left unchanged.
        """
        write_model(self.model_, Path(path), build_novelty_reference(self.model_))

    @property
    def chosen_(self) -> dict[str, Any]:
        """The `k`, `weights`, `metric`, `scale`, `ties` and `learned` of the predictor with the largest weight."""
        return self._model.weighted_candidates[0][0].to_dict()

    @property
    def blend_(self) -> list[dict[str, Any]]:
        """The hyperparameters and the weight (`share`) of each k-NN predictor in the ensemble, the largest first."""
        return [{**candidate.to_dict(), "share": weight} for candidate, weight in self._model.weighted_candidates]

    @property
    def by_k_(self) -> dict[int, float]:
        """The validation error of each k, with the other hyperparameters as selected. Empty if not validated."""
        return dict(self.model_.errors_by_k)

    @property
    def expected_error_(self) -> float:
        """The error rate, or the RMSE, on rows not used for model selection. NaN if there were too few rows."""
        self._warn_if_outdated()
        return get_calibration(self.model_).error.value if self.model_.has_held_out_rows else math.nan

    @property
    def forward_error_(self) -> float:
        """As `expected_error_`, for queries later than all training rows. NaN if they have no separate ensemble."""
        index = find_scenario(self.model_.scenarios, LaterRows)
        if index is None or (calibration_set := self.model_.scenarios[index].calibration_set) is None:
            return math.nan
        self._warn_if_outdated()
        return calibration_set.error.value

    @property
    def column_importances_(self) -> dict[str, float]:
        """The permutation importances: each column's increase in held-out log-loss, or RMSE, the largest first."""
        if (importances := get_importances(self.model_)) is None:
            raise AttributeError(NO_IMPORTANCES_MESSAGE)
        self._warn_if_outdated()
        return importances.to_named_dict(self._model.dataset.names)

    def _warn_if_outdated(self) -> None:
        if self.model_.calibration_set is not None and self.model_.calibration_set.is_outdated:
            log_warning(
                "the model was tuned before rows were added or removed, so this may be inaccurate. Refit to measure it."
            )

    @property
    def model_(self) -> Model:
        """The fitted model. After `remove`, reading it completes the deferred learning and validation."""
        model = self._model
        if model.needs_validation:
            model = self.model_ = revalidate_model(model)
        return model

    @model_.setter
    def model_(self, model: Model) -> None:
        self.__dict__["model_"] = model

    @property
    def _model(self) -> Model:
        """The model for queries. For its calibration set or its errors, use `model_`."""
        model = self._stored_model
        if model.needs_learning:
            model = self.model_ = relearn_distances(model)
        return model

    @property
    def _stored_model(self) -> Model:
        if "model_" not in vars(self):
            check_is_fitted(self)
        model: Model = vars(self)["model_"]
        return model

    def __getstate__(self) -> Any:
        if self.__sklearn_is_fitted__():
            self.model_  # noqa: B018 - replaces the state that depends on removed rows
        return super().__getstate__()

    @property
    def _table_index(self) -> TableIndex:
        return get_table_index(self._model)

    def _get_row_numbers(self, indices: Ints) -> Ints:
        return self._model.row_metadata.numbers[indices]

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def _read_checked_queries(self, X: Any) -> Dataset:
        """Return `X` as a dataset, and warn about unseen categories and out-of-distribution rows."""
        queries = self._read_queries(X)
        warn_about_far_queries(self._model, queries)
        return queries


def _wrap_scalar_target(y: Any) -> Any:
    """Return `y`, the target of one row, wrapped in a list if it is a scalar."""
    return y if np.ndim(y) else [y]


def _format_cv_results(cv_results: CVResults) -> list[dict[str, Any]]:
    """Return the value of `cv_results_`."""
    to_error, losses = cv_results.scorer.loss_to_error, cv_results.mean_losses.tolist()
    return [
        {**candidate.to_dict(), "error": to_error(loss), "fold_errors": [*map(to_error, fold_losses)]}
        for candidate, loss, fold_losses in zip(
            cv_results.candidates, losses, cv_results.fold_losses.tolist(), strict=True
        )
    ]
