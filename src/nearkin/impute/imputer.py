"""Select the columns to impute, fit a model for each on first use, and estimate its error by cross-validation."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nearkin._sampling import sample_indices
from nearkin.impute.column_model import ColumnImputationModel, DonorIndexes
from nearkin.impute.formatting import CellFormatter
from nearkin.impute.linear_models import LANDMARK_COUNT, fit_covariance
from nearkin.preprocessing.column_names import is_id_name
from nearkin.preprocessing.column_types import (
    BooleanColumn,
    CategoryColumn,
    Column,
    DateColumn,
    GeoCoordinateColumn,
    NumberColumn,
)
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.encoder import Encoder, fit_encoder
from nearkin.preprocessing.schema_inference import NAMES_OR_CODES_REASON, ROW_ID_REASON
from nearkin.preprocessing.target import Target, build_class_target, build_numeric_target

EMPTY_REASON, TEXT_REASON = "no value to learn from", "free text or a vector"

# Sample sizes for the covariance and for the donors of a column. They keep the time linear in the row count.
MAX_COVARIANCE_ROWS, MAX_DONORS = 10_000, 50_000

# The coordinates that a column is predicted from. The limit makes its time independent of the column count.
MAX_PREDICTORS = 48

# The covariance takes cubic time in the dimension. Above the first limit, categories get a compact encoding.
MAX_ONE_HOT_DIMENSIONS, MAX_DIMENSIONS = 1024, 4096

# A lower bound on the scale of a coordinate, so that a rare one-hot category is not distant from all other rows.
MIN_STANDARD_DEVIATION = 0.2

# A smaller batch suggests that more will follow, so the column's indexes stay cached. A larger one frees them.
SMALL_BATCH_SIZE = 16

# Most predictors vary within this many donors, which avoids scanning the rest.
CONSTANT_CHECK_ROWS = 256

# Queries times classes, or times landmarks, in one prediction batch. It bounds memory.
MAX_BATCH_ELEMENTS = 1 << 20

# Folds are held out until a column has the target number of test cells. Each fold costs as much as the imputation.
FOLD_COUNT, TARGET_TEST_CELLS, MAX_TEST_CELLS_PER_FOLD = 5, 500, 5000

# An error estimate from fewer cells is too noisy to report.
MIN_TEST_CELLS = 10


def prepare_for_imputation(dataset: Dataset) -> Dataset:
    """Drop the empty columns of `dataset`, and make latitude and longitude numeric, since one may be missing alone."""
    is_empty = np.isnan(dataset.values).all(axis=0)
    if is_empty.all():
        raise ValueError("There is no value to fill from: every column is empty or dropped.")
    schema = tuple(
        NumberColumn(column.name, format=column.format) if isinstance(column, GeoCoordinateColumn) else column
        for column, is_dropped in zip(dataset.schema, is_empty, strict=True)
        if not is_dropped
    )
    reasons = {dataset.names[column_index]: EMPTY_REASON for column_index in np.flatnonzero(is_empty)}
    return replace(
        dataset,
        schema=schema,
        values=dataset.values[:, ~is_empty],
        dropped_columns={**dataset.dropped_columns, **reasons},
    )


def find_skipped_columns(dataset: Dataset, forced_columns: Collection[str | int]) -> dict[str, str]:
    """Map each column that is never imputed to the reason. Some remain predictors. `forced_columns` are never IDs."""
    reasons = dict(dataset.dropped_columns)
    for column, values in zip(dataset.schema, dataset.values.T, strict=True):
        if not isinstance(column, NumberColumn | BooleanColumn | DateColumn | CategoryColumn):
            reasons[column.name] = TEXT_REASON
        elif column.name in forced_columns:
            continue
        elif is_id_name(column.name):
            reasons[column.name] = ROW_ID_REASON
        elif column.is_nominal and len(column.categories) == np.count_nonzero(~np.isnan(values)) > 1:
            reasons[column.name] = NAMES_OR_CODES_REASON
    return {name: reasons[name] for name in dataset.input_names if name in reasons}


def find_missing_rows(queries: Dataset, skipped_columns: Collection[str]) -> dict[int, np.ndarray]:
    """Map the index of each incomplete column of `queries`, except `skipped_columns`, to the rows that lack it."""
    missing_rows = enumerate(np.flatnonzero(np.isnan(values)) for values in queries.values.T)
    return {
        index: rows for index, rows in missing_rows if len(rows) and queries.schema[index].name not in skipped_columns
    }


def _build_target(dataset: Dataset, column_index: int, rows: np.ndarray) -> Target:
    values = dataset.values[rows, column_index]
    return build_class_target(values) if _is_categorical(dataset.schema[column_index]) else build_numeric_target(values)


def _is_categorical(column: Column) -> bool:
    return column.is_nominal or isinstance(column, BooleanColumn)


def _predict_baseline(target: Target, query_count: int) -> np.ndarray:
    """Return the mean or the mode of `target`, repeated `query_count` times."""
    return np.repeat(target.decode_predictions(target.compute_prior()[None]), query_count)


class Standardizer(NamedTuple):
    """Encodes rows as centered, non-constant coordinates, which are NaN where their column is missing."""

    encoder: Encoder
    retained_indices: np.ndarray
    means: np.ndarray
    scales: np.ndarray

    @classmethod
    def fit(cls, dataset: Dataset) -> Standardizer:
        encoder = fit_encoder(dataset, "standard", "euclidean")
        if encoder.coordinate_count > MAX_ONE_HOT_DIMENSIONS:
            encoder = fit_encoder(dataset, "standard", "euclidean", compact=True)
        observed = np.ma.masked_array(
            encoder.encode(dataset).coordinates, np.isnan(dataset.values)[:, encoder.coordinate_to_column]
        )
        retained = np.flatnonzero(np.ma.filled(observed.max(axis=0) > observed.min(axis=0), False))
        if len(retained) > MAX_DIMENSIONS:
            raise ValueError(
                f"The columns encode to {len(retained):,} coordinates, but imputation supports at most "
                f"{MAX_DIMENSIONS:,}. Ignore some columns, or impute subsets of the columns separately."
            )
        scales = np.maximum(observed.std(axis=0).data[retained], MIN_STANDARD_DEVIATION)
        return cls(
            encoder=encoder, retained_indices=retained, means=observed.mean(axis=0).data[retained], scales=scales
        )

    @property
    def coordinate_to_column(self) -> np.ndarray:
        return np.asarray(self.encoder.coordinate_to_column[self.retained_indices])

    def transform(self, dataset: Dataset) -> np.ndarray:
        points = (self.encoder.encode(dataset).coordinates[:, self.retained_indices] - self.means) / self.scales
        points[np.isnan(dataset.values)[:, self.coordinate_to_column]] = np.nan
        return np.asarray(points)


class ModelKey(NamedTuple):
    """Identifies a `ColumnImputationModel`, by column indices."""

    target_column: int
    excluded_column: int | None = None  # A predictor that is missing in the queries.


class JointGaussian(NamedTuple):
    """The standardized training rows and their covariance, which the models of all columns share."""

    standardizer: Standardizer
    points: np.ndarray
    covariance: np.ndarray
    precision: np.ndarray

    def select_predictors(self, key: ModelKey) -> np.ndarray:
        """Return the coordinates with the strongest marginal and partial association with `key.target_column`."""
        coordinate_to_column = self.standardizer.coordinate_to_column
        is_target = coordinate_to_column == key.target_column
        coefficients = np.linalg.solve(self.precision[np.ix_(is_target, is_target)], self.precision[is_target])
        relevance = (np.abs(coefficients) + np.abs(self.covariance[is_target])).sum(axis=0)
        candidates = np.flatnonzero(~is_target & (coordinate_to_column != key.excluded_column))
        return np.sort(candidates[np.argsort(-relevance[candidates], kind="stable")[:MAX_PREDICTORS]])

    def mask_unseen_values(self, points: np.ndarray, predictors: np.ndarray, donor_rows: np.ndarray) -> np.ndarray:
        """Return a copy of `points` in which each of `predictors` that is constant in `donor_rows` has that constant.

        Where a point had another value, the other coordinates of that column become NaN. For example, garage="none"
        explains why garage_year is missing, but does not predict it.
        """
        coordinate_to_column, points = self.standardizer.coordinate_to_column, points.copy()
        sample = self.points[np.ix_(donor_rows[:CONSTANT_CHECK_ROWS], predictors)]
        for predictor in predictors[~(np.fmax.reduce(sample) > np.fmin.reduce(sample))]:
            donor_values = self.points[donor_rows, predictor]
            if (constant := np.fmin.reduce(donor_values)) == np.fmax.reduce(donor_values):
                unseen_rows = np.flatnonzero(np.abs(points[:, predictor] - constant) > 0)
                points[np.ix_(unseen_rows, coordinate_to_column == coordinate_to_column[predictor])] = np.nan
                points[unseen_rows, predictor] = constant
        return points


@dataclass(eq=False)
class Imputer:
    """Predicts any column of the training `dataset` from the others. Each model is fitted on first use."""

    dataset: Dataset
    n_jobs: int | None = None
    _models: dict[ModelKey, ColumnImputationModel] = field(default_factory=dict)
    _donor_indexes: dict[ModelKey, DonorIndexes] = field(default_factory=dict)

    @cached_property
    def _gaussian(self) -> JointGaussian:
        rows = sample_indices(MAX_COVARIANCE_ROWS, len(self.dataset))
        standardizer = Standardizer.fit(self.dataset)
        points = standardizer.transform(self.dataset)
        covariance = fit_covariance(points[rows])
        precision = np.linalg.inv(covariance)
        return JointGaussian(standardizer=standardizer, points=points, covariance=covariance, precision=precision)

    def encode_queries(self, queries: Dataset) -> np.ndarray:
        """Encode `queries` as the standardized points that `predict_column` takes."""
        return self._gaussian.standardizer.transform(queries)

    def predict_column(self, column_index: int, points: np.ndarray) -> np.ndarray:
        """Predict the column at `column_index` for each of `points`, ignoring any value that it has there.

        A metric that depends on a dominant predictor is inaccurate where that predictor is itself imputed. Points that
        lack one therefore use a model that is fitted without it (a pattern submodel).
        """
        keep_indexes, values = len(points) < SMALL_BATCH_SIZE, np.empty(len(points))
        key, pending_rows = ModelKey(column_index), np.arange(len(points))
        model = self._get_model(key)
        for predictor in () if model is None else self._gaussian.select_predictors(key)[model.dominant_predictors]:
            is_missing = np.isnan(points[pending_rows, predictor])
            if len(rows := pending_rows[is_missing]):
                excluded_column = int(self._gaussian.standardizer.coordinate_to_column[predictor])
                values[rows] = self._predict(ModelKey(column_index, excluded_column), points[rows], keep_indexes)
            pending_rows = pending_rows[~is_missing]
        values[pending_rows] = self._predict(key, points[pending_rows], keep_indexes)
        return values

    def _predict(self, key: ModelKey, points: np.ndarray, keep_indexes: bool) -> np.ndarray:
        model, (rows, target) = self._get_model(key), self._sample_donors(key.target_column)
        donors, predictors = self._donor_indexes.pop(key, None), self._gaussian.select_predictors(key)
        if model is None or not len(points):
            return _predict_baseline(target, len(points))
        donors = donors or model.index_donors(self._gaussian.points[np.ix_(rows, predictors)], target, self.n_jobs)
        if keep_indexes:
            self._donor_indexes[key] = donors
        points = self._gaussian.mask_unseen_values(points, predictors, rows)[:, predictors]
        batches = np.array_split(
            points, len(points) * max(target.output_count, LANDMARK_COUNT) // MAX_BATCH_ELEMENTS + 1
        )
        return np.concatenate([model.predict(batch, donors, target, self.n_jobs) for batch in batches])

    def _get_model(self, key: ModelKey) -> ColumnImputationModel | None:
        """Return the model for `key`, fitted on first use; or None if the column is constant or has no predictor."""
        if key not in self._models:
            gaussian, (rows, target) = self._gaussian, self._sample_donors(key.target_column)
            predictors = gaussian.select_predictors(key)
            if not len(predictors) or not np.ptp(target.values):
                return None
            outputs = np.flatnonzero(gaussian.standardizer.coordinate_to_column == key.target_column)
            coordinates = np.append(predictors, outputs)
            X, y = gaussian.points[np.ix_(rows, predictors)], gaussian.points[np.ix_(rows, outputs)]
            covariance = gaussian.covariance[np.ix_(coordinates, coordinates)]
            self._models[key], self._donor_indexes[key] = ColumnImputationModel.fit(
                X, y, covariance, target, self.n_jobs
            )
        return self._models[key]

    def _sample_donors(self, column_index: int) -> tuple[np.ndarray, Target]:
        rows = sample_indices(MAX_DONORS, np.flatnonzero(~np.isnan(self.dataset.values[:, column_index])))
        return rows, _build_target(self.dataset, column_index, rows)


class ImputationErrors(NamedTuple):
    """The held-out RMSE of a column or, if it is categorical, its misclassification rate."""

    imputation_error: float
    baseline_error: float  # The error of predicting the mean or the mode.
    is_categorical: bool
    test_cell_count: int


def cross_validate_imputation(
    dataset: Dataset,
    formatters: Mapping[int, CellFormatter],
    progress: Callable[[float], None] = lambda fraction: None,
) -> dict[int, ImputationErrors]:
    """Estimate the imputation error of each column in `formatters`, by masking observed cells of held-out rows.

    Each of those columns must have missing values. One with fewer than `MIN_TEST_CELLS` test cells is omitted.
    """
    rng, is_missing = np.random.default_rng(0), np.isnan(dataset.values)
    fold_ids = rng.permutation(len(dataset)) % FOLD_COUNT
    # By column index, one row for each test cell: the true value, the imputed value and the baseline.
    results = {index: np.empty((0, 3)) for index in formatters if (~is_missing[:, index]).sum() >= MIN_TEST_CELLS}
    for fold in range(FOLD_COUNT):
        imputer = Imputer(dataset.take(fold_ids != fold))
        for completed_count, index in enumerate(results, 1):
            is_observed = ~is_missing[:, index]
            rows = rng.permutation(np.flatnonzero((fold_ids == fold) & is_observed))[:MAX_TEST_CELLS_PER_FOLD]
            donor_rows = np.flatnonzero((fold_ids != fold) & is_observed)
            if len(results[index]) < TARGET_TEST_CELLS and len(rows) and len(donor_rows):
                mask = _sample_missing_mask(index, is_missing, len(rows), rng)
                queries = replace(dataset, values=np.where(mask, np.nan, dataset.values[rows]))
                y_imputed = (
                    formatters[index]
                    .format_values(imputer.predict_column(index, imputer.encode_queries(queries)))
                    .values
                )
                y_baseline = _predict_baseline(_build_target(dataset, index, donor_rows), len(rows))
                fold_results = np.column_stack([dataset.values[rows, index], y_imputed, y_baseline])
                results[index] = np.vstack([results[index], fold_results])
            progress((fold + completed_count / len(results)) / FOLD_COUNT)
    return {
        index: _compute_errors(column_results, _is_categorical(dataset.schema[index]))
        for index, column_results in results.items()
        if len(column_results) >= MIN_TEST_CELLS
    }


def _sample_missing_mask(
    column_index: int, is_missing: np.ndarray, row_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a mask that gives `row_count` rows the missingness rates of the rows that lack `column_index`.

    If missingness is correlated, as when a sensor fails, masking one cell alone would underestimate the error.
    """
    patterns = is_missing[is_missing[:, column_index]]
    target_rates, base_rates = patterns.mean(axis=0), is_missing[~is_missing[:, column_index]].mean(axis=0)
    probabilities = (target_rates - base_rates) / np.maximum(target_rates * (1 - base_rates), 1e-12)
    return np.asarray(rng.choice(patterns, row_count) & (rng.random((row_count, 1)) < probabilities))


def _compute_errors(results: np.ndarray, is_categorical: bool) -> ImputationErrors:
    residuals = results[:, 1:] - results[:, :1]
    error, baseline_error = (residuals != 0).mean(axis=0) if is_categorical else np.sqrt((residuals**2).mean(axis=0))
    return ImputationErrors(
        imputation_error=float(error),
        baseline_error=float(baseline_error),
        is_categorical=is_categorical,
        test_cell_count=len(results),
    )
