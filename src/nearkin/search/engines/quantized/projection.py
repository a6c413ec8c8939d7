"""Reduce the filter's dimension by approximate PCA, where most variance lies in few directions, as in images.

A projection onto orthonormal directions increases no distance, so the filter still discards only rows that are too far.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from nearkin.search.distance import ScaledMatrix
from nearkin.search.engines.quantized.kernels import PAIR_COST, RERANK_COST
from nearkin.search.engines.quantized.matmul import (
    Float32Array,
    LinearMap,
    Normalization,
    compute_squared_norms,
    dot_rows,
    draw_row_sample,
    fit_normalization,
    make_linear_map,
    normalize_rows,
)
from nearkin.search.results import Floats

# The numbers of components whose costs are compared.
DIMENSIONS = 16, 24, 32, 48, 64, 96, 128, 192, 256

# The largest ratio of components to columns. It limits memory: projected rows are float32 until they are encoded.
MAX_DIMENSION_FRACTION = 1 / 3

# Below this value of rows * columns * queries, fitting a projection takes too large a fraction of the search.
MIN_SCAN_PRODUCTS = 1e10

# The components are fitted on TRAINING_ROWS, and validated on as many others, of which VALIDATION_QUERIES are queries.
TRAINING_ROWS, VALIDATION_QUERIES = 1024, 64

# A small trial runs first. If more than this fraction of its rows are candidates, there is no projection.
TRIAL_ROWS, TRIAL_DIMENSION, MAX_TRIAL_CANDIDATE_FRACTION = 256, 64, 0.2

# The cost of a float32 product, in products of codes.
FLOAT32_PRODUCT_COST = 3

# The t of docs/proofs.md, "The projection". It trades a larger `gain` for a smaller `error`.
ERROR_SPLIT = 2.0**-7


class Projection(NamedTuple):
    """A projected squared distance is at most `gain` * the true one + `error` * the query's squared residual norm."""

    linear_map: LinearMap
    gain: float
    error: float


@cache
def _get_blas_controller() -> Any:
    return ThreadpoolController().select(user_api="blas")


def fit_projection(rows: ScaledMatrix, query_count: int, k: int, thread_count: int) -> Projection | None:
    """Return the projection that minimizes the cost of `query_count` queries, or None if it would save too little."""
    row_count, column_count = rows.values.shape
    dimensions = [
        dimension
        for dimension in DIMENSIONS
        if dimension <= min(MAX_DIMENSION_FRACTION * column_count, query_count / (2 * FLOAT32_PRODUCT_COST))
    ]
    if not dimensions or row_count < 8 * TRAINING_ROWS or row_count * column_count * query_count < MIN_SCAN_PRODUCTS:
        return None
    normalization = fit_normalization(rows)
    sample = normalize_rows(normalization, draw_row_sample(rows, 2 * TRAINING_ROWS))
    train, validation, trial_dimension = (
        sample[:TRAINING_ROWS],
        sample[TRAINING_ROWS:],
        min(dimensions[-1], TRIAL_DIMENSION),
    )
    with _get_blas_controller().limit(limits=1):  # Idle BLAS threads spin, and would compete with the search.
        components = _fit_components(train[:TRIAL_ROWS], trial_dimension, thread_count)
        if (
            _count_candidates(validation[:TRIAL_ROWS], components, [trial_dimension], thread_count)[0]
            > MAX_TRIAL_CANDIDATE_FRACTION * TRIAL_ROWS
        ):
            return None
        components = _fit_components(train, dimensions[-1], thread_count)
        # Neighbors are nearer among all rows than in the sample, so the projection gives more false positives.
        false_positive_factor = (1 + row_count / (k * TRAINING_ROWS)) ** 0.7
        costs = [
            row_count * (dimension + PAIR_COST + FLOAT32_PRODUCT_COST * column_count * dimension / query_count)
            + RERANK_COST * column_count * k * (1 + (candidate_count - 1) * false_positive_factor)
            for dimension, candidate_count in zip(
                dimensions, _count_candidates(validation, components, dimensions, thread_count), strict=True
            )
        ]
        if min(costs) > 0.75 * (row_count * (column_count + PAIR_COST) + RERANK_COST * column_count * k):
            return None
        return _build_projection(normalization, components[: dimensions[int(np.argmin(costs))]], thread_count)


def compute_projection_errors(projection: Projection, queries: Floats) -> Floats:
    """Return the additive term of the bound in `Projection` for each of `queries`."""
    residuals = queries - projection.linear_map.normalization.center[: queries.shape[1]]
    with np.errstate(over="ignore"):
        return projection.error * np.einsum("ij,ij->i", residuals, residuals) + 1e-60


def _scale_to_unit_norm(sample: Float32Array) -> Float32Array:
    return sample / np.maximum(np.linalg.norm(sample, axis=1, keepdims=True), np.float32(1e-15))


def _orthonormalize_rows(vectors: Float32Array, thread_count: int) -> Float32Array:
    """Apply Cholesky QR to `vectors`. A linearly dependent one gets a norm below 1, which keeps the bounds valid."""
    vectors = _scale_to_unit_norm(vectors)
    gram = dot_rows(vectors, vectors, thread_count).astype(np.float64)
    gram += np.eye(len(gram)) * len(gram) * 2e-6  # This exceeds the rounding error of the products.
    return dot_rows(np.linalg.inv(np.linalg.cholesky(gram)).astype(np.float32), vectors.T, thread_count)


def _fit_components(sample: Float32Array, dimension: int, thread_count: int) -> Float32Array:
    """Approximate the first `dimension` principal components of `sample` by subspace iteration from its first rows."""
    sample = _scale_to_unit_norm(sample)
    components, transposed = sample[:dimension], np.ascontiguousarray(sample.T)
    for _ in range(2):
        components = dot_rows(
            transposed, dot_rows(sample, _orthonormalize_rows(components, thread_count), thread_count).T, thread_count
        ).T
    return _orthonormalize_rows(_orthonormalize_rows(components, thread_count), thread_count)


def _count_candidates(
    sample: Float32Array, components: Float32Array, dimensions: list[int], thread_count: int
) -> list[float]:
    """Return, for each of `dimensions`, the mean number of rows projected within a query's true nearest distance."""

    def compute_squared_distances(points: Float32Array) -> Float32Array:
        squared_norms = compute_squared_norms(points)
        return (
            squared_norms[VALIDATION_QUERIES:, None]
            + squared_norms[:VALIDATION_QUERIES]
            - 2 * dot_rows(points[VALIDATION_QUERIES:], points[:VALIDATION_QUERIES], thread_count)
        )

    min_distances, points = compute_squared_distances(sample).min(axis=0), dot_rows(sample, components, thread_count)
    return [
        max(
            1.0,
            np.count_nonzero(compute_squared_distances(points[:, :dimension]) <= min_distances) / VALIDATION_QUERIES,
        )
        for dimension in dimensions
    ]


def _build_projection(normalization: Normalization, components: Float32Array, thread_count: int) -> Projection:
    dimension, column_count = components.shape
    # A random rotation equalizes the variances of the output columns, so that each uses the range of a byte.
    gaussian = np.random.default_rng(0).standard_normal((dimension, dimension), np.float32)
    rotation = _orthonormalize_rows(_orthonormalize_rows(gaussian, thread_count), thread_count)
    components = dot_rows(rotation, components.T, thread_count)
    # Bound the operator norm of the stored components (Gershgorin), and the relative error of a float32 projection.
    matrix = components.astype(np.float64)
    operator_norm = np.sqrt(np.abs(matrix @ matrix.T).sum(axis=1).max()) * (1 + 1e-9)
    error = 1.1 * (column_count + 4) * 2.0**-24 * np.sqrt(dimension) * operator_norm
    gain = (normalization.scale * (operator_norm + error)) ** 2 * (1 + ERROR_SPLIT)
    error = (normalization.scale * 2 * error) ** 2 * (1 + 1 / ERROR_SPLIT)
    return Projection(make_linear_map(normalization, components), float(gain), float(error))
