"""The linear algebra of `RidgeProjection`: truncated SVD, and cross-fitted ridge regression.

Both solve the dual problem, with one unknown per row instead of per feature, and need only sparse matrix products.
"""

import time
from typing import Any, NamedTuple

import numpy as np

from nearkin.runtime.parallel import raise_if_cancelled, run_blocks

# The sample size and the subspace iterations of the SVD. Increasing either did not change the measured error.
MAX_SVD_ROWS, SVD_ITERATIONS = 5000, 3

# The ridge penalty, for features whose variances sum to 1. On a noisy target, early stopping regularizes further.
RIDGE_PENALTY = 0.5

# Conjugate gradients stop when a step lowers the out-of-fold error by less than this fraction, or after these steps.
MIN_RELATIVE_IMPROVEMENT, MAX_ITERATIONS = 0.002, 40

# The number of columns that one thread multiplies at once. More would not fit in the CPU cache.
BLOCK_COLUMNS = 40


class RidgeResult(NamedTuple):
    coefficients: np.ndarray  # Features by outputs, averaged over the folds.
    out_of_fold_scores: np.ndarray  # Rows by outputs.


def compute_principal_axes(matrix: Any, axis_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return at most `axis_count` orthonormal principal axes of `matrix`, as features by axes."""
    matrix = matrix[np.sort(rng.permutation(matrix.shape[0])[:MAX_SVD_ROWS])]
    left_vectors = rng.standard_normal((matrix.shape[0], axis_count + 8), np.float32)
    for _ in range(SVD_ITERATIONS):
        left_vectors = _orthonormalize(_center_columns(matrix @ (matrix.T @ _center_columns(left_vectors))))
    return _orthonormalize(matrix.T @ left_vectors)[:, :axis_count]


def _orthonormalize(vectors: np.ndarray) -> np.ndarray:
    """Return the left singular vectors of `vectors`, up to its numerical rank.

    This uses einsum, because the rounding of BLAS depends on the thread count.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(np.einsum("ri,rj->ij", vectors, vectors, dtype=np.float64))
    retained = np.flatnonzero(eigenvalues > 1e-10 * eigenvalues.max(initial=0))[::-1]
    whitening = (eigenvectors[:, retained] / np.sqrt(eigenvalues[retained])).astype(np.float32)
    return np.asarray(np.einsum("ri,ij->rj", vectors, whitening))


def _center_columns(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors - vectors.mean(axis=0, dtype=np.float64).astype(np.float32))


def cross_fit_ridge(
    matrix: Any, outputs: np.ndarray, weights: np.ndarray, folds: np.ndarray, deadline: float, thread_count: int
) -> RidgeResult:
    """Regress the centered `outputs` on `matrix` with sample `weights`, once without each of `folds`.

    All folds are solved at once, by conjugate gradients for least squares (CGLS), until convergence or `deadline`. A
    vector in feature space is a weighted sum of the centered rows, and is stored as those dual coefficients.
    `apply_kernel` maps them to its product with each row. The arrays are rows by folds by outputs.
    """
    row_count, rows = matrix.shape[0], np.arange(matrix.shape[0])
    means = matrix.T @ np.full(row_count, 1 / row_count, np.float32)
    mean_square = np.einsum("i,i", matrix.data, matrix.data, dtype=np.float64) / row_count
    penalty = np.float32(RIDGE_PENALTY * max(mean_square - np.square(means, dtype=float).sum(), 1e-12))
    train_weights = (weights[:, None] * (folds[:, None] != np.arange(folds.max() + 1)))[:, :, None].astype(np.float32)

    def apply_kernel(dual: np.ndarray) -> np.ndarray:
        flat, products = dual.reshape(row_count, -1), np.empty((row_count, dual[0].size), np.float32)

        def process_block(start: int, stop: int) -> None:
            products[:, start:stop] = _center_columns(matrix @ (matrix.T @ _center_columns(flat[:, start:stop])))

        run_blocks(process_block, flat.shape[1], BLOCK_COLUMNS, thread_count)
        return products.reshape(dual.shape)

    shape = row_count, train_weights.shape[1], outputs.shape[1]
    dual, scores, direction, score_direction = np.zeros((4, *shape), np.float32)
    previous_squared_norm, best_error = np.zeros(dual.shape[1:], np.float32), _sum_squared_errors(outputs, weights)
    for _ in range(MAX_ITERATIONS):
        raise_if_cancelled()
        gradient = train_weights * (outputs[:, None] - scores) - penalty * dual
        products = apply_kernel(gradient)
        squared_norm = _dot_columns(gradient, products)
        momentum, previous_squared_norm = _safe_divide(squared_norm, previous_squared_norm), squared_norm
        direction, score_direction = gradient + momentum * direction, products + momentum * score_direction
        curvature = _dot_columns(score_direction, train_weights * score_direction + penalty * direction)
        step = _safe_divide(squared_norm, curvature)
        error = _sum_squared_errors(
            outputs - (scores[rows, folds] + step[folds] * score_direction[rows, folds]), weights
        )
        if dual.any() and error > best_error:
            break
        dual += step * direction
        scores += step * score_direction
        if 0 <= best_error - error < MIN_RELATIVE_IMPROVEMENT * error or time.monotonic() > deadline:
            break
        best_error = error
    return RidgeResult(matrix.T @ _center_columns(dual.mean(axis=1)), scores[rows, folds])


def _sum_squared_errors(residuals: np.ndarray, weights: np.ndarray) -> float:
    return float(np.einsum("ro,ro,r->", residuals, residuals, weights, dtype=np.float64))


def _dot_columns(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("rfo,rfo->fo", left, right))


def _safe_divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator / denominator`, or 0 where either vanishes because a fit has converged."""
    return np.divide(
        numerator, denominator, out=np.zeros_like(numerator), where=(numerator > 0) & (denominator > 1e-20)
    )
