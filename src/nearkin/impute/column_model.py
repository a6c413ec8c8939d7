"""The imputation model of one column: a stacked ensemble of k-NN under two learned metrics, and kernel ridge.

The donors are the rows in which the column is observed. Distances never use the column itself.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import norm
from scipy.optimize import nnls

from nearkin.impute.linear_models import NystromKernelRidge, impute_conditional_means, multiply_rowwise
from nearkin.neighbors.aggregation import GroupTargetSums, aggregate_targets, sum_targets_by_group
from nearkin.neighbors.neighborhoods import Neighborhoods, map_neighborhoods
from nearkin.neighbors.source import NeighborSource
from nearkin.neighbors.weights import Weighting
from nearkin.preprocessing.target import Target

WEIGHTINGS = [
    Weighting(3, "inverse-square"),
    Weighting(10, "inverse-square"),
    Weighting(30, "triangular"),
    Weighting(30, "linear"),
]

# The maximum coordinates of the dense and the sparse metric, and linear predictions in each. More slow the search.
DENSE_METRIC_DIMENSIONS, SPARSE_METRIC_DIMENSIONS, MAX_LINEAR_OUTPUTS = 24, 14, 6

# The weight of the linear predictions in the sparse metric, relative to its most relevant coordinate.
SPARSE_METRIC_LINEAR_WEIGHT = 0.3

# The quantile bins that measure a coordinate's nonlinear relevance. More resolve finer effects, with more noise.
QUANTILE_BIN_COUNT = 12

# Limits on the donors that fit the kernel ridge, on those that fit the ensemble weights, and on donors times classes.
# Larger values take longer and gain little.
MAX_KERNEL_RIDGE_ROWS, MAX_STACKING_ROWS, MAX_TARGET_ELEMENTS = 5000, 1500, 100_000

# The maximum number of dominant predictors, and their minimum relevance. Each may require another model, for the
# queries in which it is missing. To save that time, a categorical column has none.
MAX_DOMINANT_PREDICTORS, MIN_DOMINANT_RELEVANCE = 2, 0.35

# With fewer donors, stacking would overfit, so the model uses only the default weighting.
MIN_STACKING_ROWS, DEFAULT_WEIGHTING = 8, Weighting(10, "inverse-square")

# The pseudo-count of donors that shrinks the ensemble toward the prior. A larger value overfits less on an
# unpredictable column, and underfits more on a very small table.
PRIOR_PSEUDO_COUNT = 8

# For each metric, the neighbor source of the donors and their target sums.
DonorIndexes = list[tuple[NeighborSource, GroupTargetSums]]


class LearnedMetric(NamedTuple):
    """A Manhattan distance over the linear predictions, their standard deviation, and selected weighted coordinates."""

    linear_weight: float
    coordinates: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_relevance(cls, linear_weight: float, relevance: np.ndarray, max_dimensions: int, power: float) -> Self:
        selected = np.argsort(-relevance, kind="stable")[:max_dimensions]
        return cls(linear_weight, selected, (relevance[selected] / relevance.max(initial=1e-9)) ** power)


@dataclass(frozen=True, eq=False, kw_only=True)
class ColumnImputationModel:
    """Predicts one column from `points`, which hold only its predictors: standardized, and NaN where missing."""

    covariance: np.ndarray  # Of the predictors.
    coefficients: np.ndarray  # Map the predictors to the linear predictions.
    metrics: tuple[LearnedMetric, ...]
    dominant_predictors: np.ndarray  # In descending order of relevance.
    knn_weights: np.ndarray  # Ensemble weights, of shape (metrics, weightings).
    kernel_ridge: NystromKernelRidge | None = None
    kernel_ridge_weight: float = 0.0
    prior_weight: float = 0.0

    @classmethod
    def fit(
        cls, points: np.ndarray, encoded_target: np.ndarray, covariance: np.ndarray, target: Target, n_jobs: int | None
    ) -> tuple[Self, DonorIndexes]:
        """Fit the model to the donors. `covariance` covers the columns of `points`, then those of `encoded_target`."""
        predictor_count = points.shape[1]
        covariance, cross_covariance = np.hsplit(covariance[:predictor_count], [predictor_count])
        coefficients = np.linalg.solve(covariance, cross_covariance)
        residuals = encoded_target - impute_conditional_means(points, covariance, coefficients)[0] @ coefficients
        nonlinear_relevance = np.array([_compute_correlation_ratio(predictor, residuals) for predictor in points.T])
        relevance = _compute_row_rms(coefficients) + 2 * nonlinear_relevance
        principal_axes = np.linalg.eigh(coefficients.T @ cross_covariance)[1][:, ::-1][:, :MAX_LINEAR_OUTPUTS]
        strongest = np.argsort(-relevance, kind="stable")[: MAX_DOMINANT_PREDICTORS if target.classes is None else 0]
        metrics = (
            LearnedMetric.from_relevance(
                1.0, relevance + _compute_row_rms(cross_covariance), DENSE_METRIC_DIMENSIONS, power=0.5
            ),
            LearnedMetric.from_relevance(SPARSE_METRIC_LINEAR_WEIGHT, relevance, SPARSE_METRIC_DIMENSIONS, power=2.0),
        )
        default_weights = np.zeros((len(metrics), len(WEIGHTINGS)))
        default_weights[0, WEIGHTINGS.index(DEFAULT_WEIGHTING)] = 1
        model = cls(
            covariance=covariance,
            coefficients=coefficients @ principal_axes / np.sqrt(max(encoded_target.shape[1], 1)),
            metrics=metrics,
            dominant_predictors=strongest[relevance[strongest] >= MIN_DOMINANT_RELEVANCE],
            knn_weights=default_weights,
        )
        donors = model.index_donors(points, target, n_jobs)
        return model._fit_stack(points, donors, target, n_jobs) if len(points) >= MIN_STACKING_ROWS else model, donors

    def _fit_stack(self, points: np.ndarray, donors: DonorIndexes, target: Target, n_jobs: int | None) -> Self:
        """Return a copy with a kernel ridge model, and the ensemble weights that minimize the leave-one-out error."""
        max_rows = min(MAX_KERNEL_RIDGE_ROWS, max(MAX_TARGET_ELEMENTS // target.output_count, MIN_STACKING_ROWS))
        rows = np.random.default_rng(0).permutation(len(points))[:max_rows]
        values = target.values[rows, None]
        y_true = values if target.classes is None else (values == np.arange(target.output_count)).astype(float)
        kernel_ridge, y_ridge = NystromKernelRidge.fit(*self._embed_points(points[rows]), y_true)
        rows, y_true, y_ridge = rows[:MAX_STACKING_ROWS], y_true[:MAX_STACKING_ROWS], y_ridge[:MAX_STACKING_ROWS]
        y_knn = [output for source, sums in donors for output in _predict_knn(source, sums, rows, WEIGHTINGS, n_jobs)]
        *knn_weights, kernel_ridge_weight, prior_weight = _fit_shrunk_weights(
            [*y_knn, y_ridge, target.compute_prior()], y_true
        )
        return replace(
            self,
            knn_weights=np.reshape(knn_weights, self.knn_weights.shape),
            kernel_ridge=kernel_ridge,
            kernel_ridge_weight=kernel_ridge_weight,
            prior_weight=prior_weight,
        )

    def index_donors(self, points: np.ndarray, target: Target, n_jobs: int | None) -> DonorIndexes:
        sources = (NeighborSource(rows, metric="manhattan", n_jobs=n_jobs) for rows in self._embed_points(points)[0])
        return [(source, sum_targets_by_group(target, source.prepare_groups().groups)) for source in sources]

    def predict(self, points: np.ndarray, donors: DonorIndexes, target: Target, n_jobs: int | None) -> np.ndarray:
        """Return, for each of `points`, a weighted sum of the donors' values, or the class with the largest weight."""
        embeddings, imputed = self._embed_points(points)
        outputs = np.tile(self.prior_weight * target.compute_prior(), (len(points), 1))
        if self.kernel_ridge is not None:
            outputs += self.kernel_ridge_weight * self.kernel_ridge.predict(embeddings, imputed)
        for (source, target_sums), queries, weights in zip(donors, embeddings, self.knn_weights, strict=True):
            if len(active := np.flatnonzero(weights)):
                y_knn = _predict_knn(source, target_sums, queries, [WEIGHTINGS[index] for index in active], n_jobs)
                outputs += sum(weight * output for weight, output in zip(weights[active], y_knn, strict=True))
        values = target.decode_predictions(outputs)
        return values if target.classes is not None else values.clip(target.values.min(), target.values.max())

    def _embed_points(self, points: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Return `points` in the space of each metric, and `points` with conditional means in place of NaN.

        One coordinate is the conditional standard deviation of the linear predictions. It separates the rows whose
        informative predictors are observed from those in which they are imputed.
        """
        imputed, variances = impute_conditional_means(points, self.covariance, self.coefficients)
        y_linear, y_std = multiply_rowwise(imputed, self.coefficients), np.sqrt(variances)[:, None]
        embeddings = [
            np.hstack([metric.linear_weight * y_linear, y_std, imputed[:, metric.coordinates] * metric.weights])
            for metric in self.metrics
        ]
        return embeddings, imputed


def _compute_row_rms(matrix: np.ndarray) -> np.ndarray:
    """Return the root mean square of each row of `matrix`."""
    return np.asarray(np.linalg.norm(matrix, axis=1) / np.sqrt(max(matrix.shape[1], 1)))


def _compute_correlation_ratio(predictor: np.ndarray, residuals: np.ndarray) -> float:
    """Return the bias-corrected standard deviation of the mean of `residuals` across quantile bins of `predictor`."""
    is_observed = ~np.isnan(predictor)
    predictor, residuals = predictor[is_observed], residuals[is_observed]
    if not residuals.size:
        return 0.0
    edge_ranks = np.arange(1, QUANTILE_BIN_COUNT) * len(predictor) // QUANTILE_BIN_COUNT
    bins = np.searchsorted(np.sort(predictor)[edge_ranks], predictor)
    bin_sizes, residuals = np.bincount(bins), residuals - residuals.mean(axis=0)
    between_ss = np.mean([np.sum(np.bincount(bins, column) ** 2 / np.maximum(bin_sizes, 1)) for column in residuals.T])
    null_ss = (np.count_nonzero(bin_sizes) - 1) * np.mean(residuals**2)  # The expected sum of squares with no effect.
    return float(np.sqrt(max((between_ss - null_ss) / len(predictor), 1e-6)))


def _predict_knn(
    source: NeighborSource,
    target_sums: GroupTargetSums,
    queries: np.ndarray,
    weightings: list[Weighting],
    n_jobs: int | None,
) -> list[np.ndarray]:
    """Predict with each of `weightings` from one search. 1-D `queries` are donor indices, for leave-one-out."""
    max_k = source.row_count - (queries.ndim == 1)
    weightings = [Weighting(min(k, max_k), name) for k, name in weightings]

    def predict_batch(neighborhoods: Neighborhoods) -> list[np.ndarray]:
        return [aggregate_targets(neighborhoods, weighting, target_sums) for weighting in weightings]

    return map_neighborhoods(
        predict_batch,
        source.find_neighborhoods(queries, max(k for k, _ in weightings)),
        target_sums.target.output_count,
        n_jobs,
    )


def _fit_shrunk_weights(predictions: list[np.ndarray], y_true: np.ndarray) -> np.ndarray:
    """Return the stacking weights of `predictions`, shrunk toward the last, the prior, where the gain may be noise.

    The metrics and the weights were fitted on the rows that measure the gain, so a small sample overestimates it.
    """
    weights = _fit_stacking_weights(predictions, y_true)
    y_ensemble = sum(weight * prediction for weight, prediction in zip(weights, predictions, strict=True))
    ensemble_error, prior_error = (norm(np.ravel(y_pred - y_true)) for y_pred in (y_ensemble, predictions[-1]))
    unexplained_fraction = min(ensemble_error / prior_error, 1) ** 2 if prior_error else 1
    evidence = len(y_true) * (1 - unexplained_fraction)
    weights *= evidence / (evidence + PRIOR_PSEUDO_COUNT * unexplained_fraction)
    weights[-1] += max(1 - weights.sum(), 0)
    return weights


def _fit_stacking_weights(predictions: list[np.ndarray], y_true: np.ndarray) -> np.ndarray:
    """Return the convex combination of `predictions` that minimizes the squared error against `y_true`."""
    errors = np.column_stack([(prediction - y_true).ravel() for prediction in predictions])
    errors /= np.abs(errors).max() or 1.0
    # The errors are proportional to the weights, so the last equation sets only their sum and not their ratios.
    weights = nnls(np.vstack([errors, np.ones(errors.shape[1])]), np.append(np.zeros(len(errors)), 1), maxiter=1000)[0]
    return np.asarray(weights / weights.sum())
