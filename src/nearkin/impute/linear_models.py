"""The two linear models that imputation uses in addition to k-NN.

A multivariate normal distribution, fitted to incomplete points, provides the initial imputation.

Kernel ridge regression on a few landmarks (the Nyström method) is a smooth weighted sum of many donors' values. It
captures global trends, whereas k-NN captures local structure with higher variance.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import eigh
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

# More expectation-maximization iterations take longer, and improve the covariance of rarely co-observed columns.
EM_ITERATIONS = 6

# Added to each variance: a constant, and a term proportional to dimensions per row. Smaller values overfit.
COVARIANCE_RIDGE, COVARIANCE_RIDGE_PER_DIMENSION = 0.003, 0.3

# The total number of elements in one batch of matrix inversions. It bounds memory.
MAX_BATCH_ELEMENTS = 1 << 20

# From this many missing coordinates, as in a one-hot encoded category, rows with equal patterns share one inversion.
MIN_MISSING_TO_SHARE_INVERSE = 32

# More landmarks resolve finer detail, at quadratic cost.
LANDMARK_COUNT = 250

# The kernel bandwidth divided by the mean distance. A smaller value is more local, and so redundant with k-NN.
RELATIVE_BANDWIDTH = 3.0

# The ridge penalties that leave-one-out cross-validation selects from.
RIDGE_PENALTIES = np.logspace(-3, 3, 13)

# The penalty on the linear coefficients, relative to that on the kernel coefficients.
LINEAR_PENALTY = 70.0

# Keeps the kernel matrix invertible when landmarks coincide.
JITTER = 1e-6


def fit_covariance(points: np.ndarray) -> np.ndarray:
    """Estimate the covariance of standardized `points` by expectation-maximization. NaN marks a missing coordinate."""
    row_count, dimension_count = points.shape
    ridge = (COVARIANCE_RIDGE + COVARIANCE_RIDGE_PER_DIMENSION * dimension_count / row_count) * np.eye(dimension_count)
    covariance = np.eye(dimension_count)
    for _ in range(EM_ITERATIONS):
        imputed, residual_scatter = np.nan_to_num(points), np.zeros(covariance.size)
        for rows, missing, means, covariances in _iter_conditionals(points, covariance, np.matmul):
            imputed[rows[:, None], missing] = means
            flat_indices = missing[:, :, None] * dimension_count + missing[:, None, :]
            np.add.at(residual_scatter, flat_indices.ravel(), covariances.ravel() * (len(rows) // len(missing)))
        covariance = (imputed.T @ imputed + residual_scatter.reshape(covariance.shape)) / row_count + ridge
    return covariance


def impute_conditional_means(
    points: np.ndarray, covariance: np.ndarray, coefficients: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `points` with conditional means for NaN, and the conditional variance of each `point @ coefficients`."""
    imputed, variances = points.copy(), np.zeros(len(points))
    for rows, missing, means, covariances in _iter_conditionals(points, covariance, multiply_rowwise):
        imputed[rows[:, None], missing] = means
        variances[rows] = (coefficients[missing] * (covariances @ coefficients[missing])).sum(axis=(1, 2))
    return imputed, variances


def multiply_rowwise(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return `points @ matrix`, with rounding that is independent of the batch. It is slow in high dimensions."""
    return np.asarray((np.ascontiguousarray(points)[:, None, :] @ matrix)[:, 0])


def _iter_conditionals(
    points: np.ndarray, covariance: np.ndarray, multiply: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield each batch of `_iter_incomplete_batches`, with the conditional means and covariances of what is missing."""
    precision, is_missing = np.linalg.inv(covariance), np.isnan(points)
    for rows, missing in _iter_incomplete_batches(is_missing):
        covariances = np.linalg.inv(precision[missing[:, :, None], missing[:, None, :]])
        cross_terms = np.take_along_axis(multiply(np.where(is_missing[rows], 0, points[rows]), precision), missing, 1)
        yield rows, missing, -(covariances @ cross_terms[:, :, None])[:, :, 0], covariances


def _iter_incomplete_batches(is_missing: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices of rows with equally many missing coordinates, and the indices of those coordinates.

    The second array has one row for each row of the batch, or a single row if they all share one pattern.
    """
    missing_counts = is_missing.sum(axis=1)
    for missing_count in np.unique(
        missing_counts[(missing_counts > 0) & (missing_counts < MIN_MISSING_TO_SHARE_INVERSE)]
    ):
        matching_rows = np.flatnonzero(missing_counts == missing_count)
        for rows in np.array_split(matching_rows, len(matching_rows) * missing_count**2 // MAX_BATCH_ELEMENTS + 1):
            yield rows, np.nonzero(is_missing[rows])[1].reshape(len(rows), missing_count)
    rows_by_pattern: dict[bytes, list[int]] = {}
    for row in np.flatnonzero(missing_counts >= MIN_MISSING_TO_SHARE_INVERSE).tolist():
        rows_by_pattern.setdefault(is_missing[row].tobytes(), []).append(row)
    for pattern_rows in rows_by_pattern.values():
        yield np.array(pattern_rows), np.flatnonzero(is_missing[pattern_rows[0]])[None]


class NystromBasis(NamedTuple):
    """A feature map: a Laplacian kernel at each landmark, followed by the coordinates.

    The methods take rows as `points`, and as `embeddings`: the same rows in the space of each Manhattan metric.
    """

    landmarks: list[np.ndarray]  # One matrix for each embedding.
    bandwidths: list[float]

    @classmethod
    def fit(cls, embeddings: Sequence[np.ndarray]) -> Self:
        landmarks = [embedding[:LANDMARK_COUNT].copy() for embedding in embeddings]
        bandwidths = [RELATIVE_BANDWIDTH * float(cdist(rows, rows, "cityblock").mean()) or 1.0 for rows in landmarks]
        return cls(landmarks, bandwidths)

    def transform(self, embeddings: Sequence[np.ndarray], points: np.ndarray) -> np.ndarray:
        spaces = zip(embeddings, self.landmarks, self.bandwidths, strict=True)
        kernels = [np.exp(cdist(rows, landmarks, "cityblock") / -bandwidth) for rows, landmarks, bandwidth in spaces]
        return np.hstack([np.mean(kernels, axis=0), points])


class NystromKernelRidge(NamedTuple):
    basis: NystromBasis
    coefficients: np.ndarray
    intercept: np.ndarray

    @classmethod
    @threadpool_limits.wrap(limits=1, user_api="blas")  # On matrices this small, thread synchronization dominates.
    def fit(cls, embeddings: Sequence[np.ndarray], points: np.ndarray, y_true: np.ndarray) -> tuple[Self, np.ndarray]:
        """Return the model and its leave-one-out predictions. The first rows become the landmarks, so shuffle them."""
        basis = NystromBasis.fit(embeddings)
        features, landmark_count = basis.transform(embeddings, points), len(basis.landmarks[0])
        penalty_matrix, kernel_block = LINEAR_PENALTY * np.eye(features.shape[1]), (slice(landmark_count),) * 2
        penalty_matrix[kernel_block] = features[kernel_block] + JITTER * np.eye(landmark_count)
        feature_means, y_mean = features.mean(axis=0), y_true.mean(axis=0)
        coefficients, residuals = fit_ridge(features - feature_means, y_true - y_mean, penalty_matrix)
        return cls(basis, coefficients, y_mean - feature_means @ coefficients), y_true - residuals

    def predict(self, embeddings: Sequence[np.ndarray], points: np.ndarray) -> np.ndarray:
        features = self.basis.transform(embeddings, points)
        return np.asarray(self.intercept + multiply_rowwise(features, self.coefficients))


def fit_ridge(features: np.ndarray, y_true: np.ndarray, penalty_matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients and leave-one-out residuals of ridge regression on centered `features` and `y_true`.

    `penalty_matrix` is scaled by the element of `RIDGE_PENALTIES` that minimizes those residuals.
    """
    eigenvalues, eigenvectors = eigh(features.T @ features, penalty_matrix)
    rotated = features @ eigenvectors
    projections, shrinkages = rotated.T @ y_true, 1 / (eigenvalues.clip(0) + RIDGE_PENALTIES[:, None])
    leverages = 1 / len(y_true) + shrinkages @ (rotated**2).T
    residuals = [
        (y_true - rotated @ (shrinkage[:, None] * projections)) / (1 - leverage[:, None])
        for shrinkage, leverage in zip(shrinkages, leverages, strict=True)
    ]
    y_scale = np.abs(y_true).max() or 1.0
    best_index = np.argmin([np.sum((residual / y_scale) ** 2) for residual in residuals])
    return eigenvectors @ (shrinkages[best_index, :, None] * projections), residuals[best_index]
