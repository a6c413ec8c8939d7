"""Normalize and sample rows, and multiply them by one small matrix, in float32.

The projection and the partitioning use this instead of BLAS, whose threads `n_jobs` does not control.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.runtime.jit import kernel
from nearkin.runtime.parallel import BLOCK_ELEMENTS, run_blocks
from nearkin.search.distance import ScaledMatrix
from nearkin.search.engines.quantized.quantizer import pad_column_count, read_point
from nearkin.search.results import Floats, Matrix, allocate_aligned
from nearkin.simd.tiles import FLOAT32_DOT, TILE_QUERIES, TILE_ROWS, compute_tile_sums, load_tile, load_tile_slots
from nearkin.simd.vector import load8, maximum, minimum, scalar_min, store

Float32Array = NDArray[np.floating]  # NumPy's stubs do not preserve float32 through arithmetic.

# Normalized values are clipped to this, so that sums of their squares fit float32. Clipping increases no distance.
MAX_NORMALIZED_VALUE = 1e15

# One slot for each of the rows that are normalized together, and so share each load of a tile.
_SLOTS = np.arange(32)


class Normalization(NamedTuple):
    """The map `(row - center) * scale`, after which a typical row has a norm of about 1."""

    center: Floats
    scale: float


class LinearMap(NamedTuple):
    """A normalization, followed by the dot products with `output_count` directions."""

    normalization: Normalization
    output_count: int
    tiles: Float32Array  # the directions, TILE_ROWS per tile


def pad_columns(points: Floats) -> Floats:
    """Return `points` with columns of zeros appended, up to a multiple of 8."""
    result = np.zeros((*points.shape[:-1], pad_column_count(points.shape[-1])))
    result[..., : points.shape[-1]] = points
    return result


def make_linear_map(normalization: Normalization, directions: Matrix) -> LinearMap:
    """Return the map `rows -> normalize_rows(normalization, rows) @ directions.T`."""
    output_count, column_count = directions.shape
    row_major = np.zeros((-(-output_count // TILE_ROWS), TILE_ROWS, pad_column_count(column_count)), np.float32)
    row_major.reshape(-1, pad_column_count(column_count))[:output_count, :column_count] = directions
    tiles = allocate_aligned((len(row_major), pad_column_count(column_count), TILE_ROWS), np.float32)
    tiles[:] = row_major.transpose(0, 2, 1)
    return LinearMap(
        normalization._replace(center=pad_columns(normalization.center)),
        output_count,
        tiles.reshape(len(row_major), -1),
    )


def apply_linear_map(linear_map: LinearMap, rows: ScaledMatrix, start: int, stop: int) -> Float32Array:
    """Return `linear_map` applied to the rows from `start` to `stop`."""
    column_count = pad_column_count(rows.values.shape[1])
    products = np.empty((stop - start, len(linear_map.tiles) * TILE_ROWS), np.float32)
    normalized, sums = np.zeros((len(_SLOTS), column_count), np.float32), np.empty(TILE_QUERIES * TILE_ROWS, np.float32)
    _multiply_rows(linear_map, rows, start, products, np.zeros(column_count), normalized, sums)
    return products[:, : linear_map.output_count]


def project_rows(linear_map: LinearMap, rows: ScaledMatrix, thread_count: int) -> Float32Array:
    """Return `linear_map` applied to all `rows`, in parallel."""
    points = np.empty((len(rows.values), linear_map.output_count), np.float32)

    def process_block(start: int, stop: int) -> None:
        points[start:stop] = apply_linear_map(linear_map, rows, start, stop)

    run_blocks(
        process_block,
        len(points),
        max(16, BLOCK_ELEMENTS // max(rows.values.shape[1], linear_map.output_count) // 16 * 16),
        thread_count,
    )
    return points


def dot_rows(left: Float32Array, right: Float32Array, thread_count: int) -> Float32Array:
    """Return `left @ right.T`."""
    return project_rows(
        make_linear_map(Normalization(np.zeros(left.shape[1]), 1.0), right),
        ScaledMatrix(np.ascontiguousarray(left)),
        thread_count,
    )


def compute_squared_norms(points: Float32Array) -> Float32Array:
    return np.einsum("ij,ij->i", points, points)


@kernel
def _multiply_rows(
    linear_map: LinearMap,
    rows: ScaledMatrix,
    start: int,
    products: Float32Array,
    point: Floats,
    normalized: Float32Array,
    sums: Float32Array,
) -> None:
    center = linear_map.normalization.center
    for offset in range(0, len(products), len(normalized)):
        row_count = len(normalized) if offset + len(normalized) < len(products) else len(products) - offset
        for row in range(row_count):
            read_point(rows, start + offset + row, point)
            for column in range(0, len(point), 8):
                scaled = (load8(point, column) - load8(center, column)) * linear_map.normalization.scale
                store(
                    normalized,
                    row * len(point) + column,
                    minimum(maximum(scaled, -MAX_NORMALIZED_VALUE), MAX_NORMALIZED_VALUE),
                )
        for tile in range(len(linear_map.tiles)):
            for row in range(0, row_count, TILE_QUERIES):
                slots = load_tile_slots(_SLOTS, row)
                store(
                    sums,
                    0,
                    compute_tile_sums(FLOAT32_DOT, linear_map.tiles, tile, normalized, slots, rows.values.shape[1]),
                )
                for member in range(scalar_min(TILE_QUERIES, row_count - row)):
                    output_index = (offset + row + member) * products.shape[1] + tile * TILE_ROWS
                    store(products, output_index, load_tile(sums, member * TILE_ROWS))


def gather_rows(rows: ScaledMatrix, row_indices: Matrix) -> Floats:
    """Return the rows `row_indices` in float64, with their shifts and factors applied."""
    values = rows.values[row_indices].astype(np.float64, copy=False)
    return (values - rows.shifts[row_indices, None]) * rows.factors[row_indices, None] if len(rows.factors) else values


def draw_row_sample(rows: ScaledMatrix, size: int) -> Floats:
    """Return up to `size` random rows, with a fixed seed."""
    row_count = len(rows.values)
    return gather_rows(rows, np.random.default_rng(0).choice(row_count, min(size, row_count), replace=False))


def select_quantile(values: Matrix, quantile: float = 0.5) -> float:
    """Return the element of `values` at `quantile`, without interpolation. The default is the median."""
    return float(np.sort(values)[int(len(values) * quantile)])


def fit_normalization(rows: ScaledMatrix) -> Normalization:
    """Estimate a center and a scale of `rows` that are robust to outliers."""
    sample = draw_row_sample(rows, 128)
    median = np.sort(sample[:15], axis=0)[min(15, len(sample)) // 2]
    norms = np.linalg.norm(sample - median, axis=1)
    median_norm = max(select_quantile(norms), 1e-140)
    weights = median_norm / np.maximum(norms, median_norm)
    center = median + np.einsum("i,ij->j", weights / weights.sum(), sample - median)
    return Normalization(center, 2.0 ** -round(math.log2(median_norm)))


def normalize_rows(normalization: Normalization, sample: Floats) -> Float32Array:
    return np.clip(
        (sample - normalization.center) * normalization.scale, -MAX_NORMALIZED_VALUE, MAX_NORMALIZED_VALUE
    ).astype(np.float32)
