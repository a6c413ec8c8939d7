"""Cluster the rows into partitions by k-means, and order each partition by distance from its center.

Small residuals give precise codes, a query finds a tight bound in its nearest partition first, and distant blocks can
be skipped. Every partitioning gives the same search results, so the clustering may be approximate.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.runtime.jit import kernel
from nearkin.runtime.parallel import BLOCK_ELEMENTS, run_blocks, run_row_blocks
from nearkin.search.distance import ScaledMatrix
from nearkin.search.engines.quantized.matmul import (
    Float32Array,
    LinearMap,
    apply_linear_map,
    compute_squared_norms,
    dot_rows,
    draw_row_sample,
    fit_normalization,
    gather_rows,
    make_linear_map,
    normalize_rows,
    pad_columns,
    select_quantile,
)
from nearkin.search.engines.quantized.quantizer import BLOCK, Layout, accumulate_norm, pad_column_count, read_point
from nearkin.search.results import Floats, Ints, Matrix
from nearkin.simd.tiles import ABS_DIFF_MAX, ABS_DIFF_SUM, TILE_ROWS
from nearkin.simd.vector import load8, reduce_add, reduce_max, splat8

# The smallest mean size of a partition, in rows and in elements. A query is encoded again for each partition.
MIN_PARTITION_ROWS, MIN_PARTITION_ELEMENTS = 512, 1 << 15

# Assigning the rows costs about three queries per partition, and may take a tenth of the expected work.
QUERIES_PER_PARTITION = 24

# Below the minimum, the rows stay in one partition. At the maximum, a partition's index still fits a byte.
MIN_PARTITIONS, MAX_PARTITIONS = 12, 256

# Beyond this number of queries, the plan of a filter no longer changes.
MAX_PLANNED_QUERIES = MAX_PARTITIONS * QUERIES_PER_PARTITION

# The squared distance to the nearest of a few rows per partition, divided by that to a random row. Above this ratio,
# few blocks could be skipped.
MAX_CLUSTERED_RATIO = 0.25

# Sample sizes, which trade accuracy for build time: for k-means, and for the queries of `_is_clustered`.
TRAINING_ROWS_PER_PARTITION, TRIAL_QUERIES = 16, 48

# A block stays in the L2 cache while a batch of queries scans it. Smaller blocks are skipped more often.
MAX_BLOCK_BYTES, MAX_BLOCK_ROWS = 1 << 18, 4096


class Partitions(NamedTuple):
    """The centers, and what `assign_partitions` needs to find the nearest one."""

    centers: Floats
    linear_map: LinearMap | None = None  # dot products with the normalized centers; None for a single partition
    half_squared_norms: Float32Array = np.empty(0, np.float32)  # of the normalized centers


class InvertedLists(NamedTuple):
    """The clusters of an IVF search (`ivf/inverted_lists.py`). Each list lies within one partition."""

    centroids: Floats
    variances: Floats  # the mean squared distance from a list's rows to its centroid
    list_ids: NDArray[np.uint16]  # the list of each row


def fit_partitions(points: ScaledMatrix, query_count: int) -> Partitions:
    """Run k-means on a sample, with as many partitions as `query_count` amortizes; or one, without clusters."""
    normalization = fit_normalization(points)
    max_count = min(
        len(points.values) // MIN_PARTITION_ROWS, max(points.values.size // MIN_PARTITION_ELEMENTS, MIN_PARTITIONS)
    )
    count = min(MAX_PARTITIONS, max_count, query_count // QUERIES_PER_PARTITION)
    if count < MIN_PARTITIONS or not _is_clustered(
        normalize_rows(normalization, draw_row_sample(points, TRIAL_QUERIES + 4 * count))
    ):
        return Partitions(normalization.center[None])
    sample = normalize_rows(normalization, draw_row_sample(points, count * TRAINING_ROWS_PER_PARTITION))
    centers = _initialize_centers(sample, count)
    for _ in range(2):
        centers = _update_centers(sample, centers)
    return Partitions(
        normalization.center + centers.astype(np.float64) / normalization.scale,
        make_linear_map(normalization, centers),
        compute_squared_norms(centers) / 2,
    )


def _is_clustered(sample: Float32Array) -> bool:
    """Apply MAX_CLUSTERED_RATIO. The origin may lie in the largest cluster, so a random row is at quantile 0.7."""
    _, squared_distances = _find_nearest_centers(sample[:TRIAL_QUERIES], sample[TRIAL_QUERIES:])
    return select_quantile(squared_distances) < MAX_CLUSTERED_RATIO * 2 * select_quantile(
        compute_squared_norms(sample), 0.7
    )


def _find_nearest_centers(sample: Float32Array, centers: Float32Array) -> tuple[Ints, Float32Array]:
    """Return the index of the nearest of `centers` for each row of `sample`, and the squared distance to it."""
    labels = (compute_squared_norms(centers) / 2 - dot_rows(sample, centers, 1)).argmin(axis=1)
    return labels, compute_squared_norms(sample - centers[labels])


def _initialize_centers(sample: Float32Array, count: int) -> Float32Array:
    """Draw `count` centers as in k-means++, in up to 8 batches, so that few clusters are left without one."""
    rng = np.random.default_rng(0)
    squared_distances = np.full(len(sample), np.inf, np.float32)
    batches: list[Float32Array] = []
    for center_indices in np.array_split(np.arange(count), min(count, 8)):
        weights = (
            np.minimum(squared_distances, np.quantile(squared_distances, 0.99, method="lower")) if batches else 1.0
        )
        batches.append(sample[np.argsort(weights / rng.exponential(size=len(sample)))[-len(center_indices) :]])
        squared_distances = np.minimum(squared_distances, _find_nearest_centers(sample, batches[-1])[1])
    return np.concatenate(batches)


def _update_centers(sample: Float32Array, centers: Float32Array) -> Float32Array:
    """Move each center to the mean of its rows, with Huber weights that limit the influence of outliers."""
    labels, squared_distances = _find_nearest_centers(sample, centers)
    median = max(select_quantile(squared_distances), 1e-20)
    weights = np.sqrt(median / np.maximum(squared_distances, median))
    order = np.argsort(labels)
    starts = np.flatnonzero(np.diff(labels[order], prepend=-1))
    sums = np.add.reduceat((sample * weights[:, None])[order], starts)
    return sums / np.add.reduceat(weights[order], starts)[:, None]


def assign_partitions(partitions: Partitions, points: ScaledMatrix, thread_count: int) -> NDArray[np.uint8]:
    """Return the index of the nearest partition for each of `points`."""
    labels = np.zeros(len(points.values), np.uint8)
    if (linear_map := partitions.linear_map) is not None:

        def process_block(start: int, stop: int) -> None:
            products = apply_linear_map(linear_map, points, start, stop)
            labels[start:stop] = np.subtract(products, partitions.half_squared_norms, out=products).argmax(axis=1)

        run_blocks(process_block, len(labels), BLOCK_ELEMENTS // max(linear_map.output_count, 64), thread_count)
    return labels


def build_layout(
    points: ScaledMatrix, partitions: Partitions, kind: int, lists: InvertedLists | None, thread_count: int
) -> Layout:
    """Order `points` by (partition, list, residual norm), and split that order into blocks."""
    row_count, column_count = points.values.shape
    norms, centers = np.empty(row_count), pad_columns(partitions.centers)
    list_ids: Matrix
    if lists is None:  # Each partition is treated as one list.
        list_partitions, list_ids = (
            np.arange(len(centers), dtype=np.uint8),
            assign_partitions(partitions, points, thread_count),
        )
    else:
        list_partitions, list_ids = (
            assign_partitions(partitions, ScaledMatrix(lists.centroids), thread_count),
            lists.list_ids,
        )
    row_partitions = list_ids if lists is None else list_partitions[list_ids]

    def process_block(start: int, stop: int) -> None:
        _compute_residual_norms(
            kind, points, centers, row_partitions, start, norms[start:stop], np.zeros(pad_column_count(column_count))
        )

    run_row_blocks(process_block, points.values.shape, thread_count)
    sorted_rows = _argsort_rows(row_partitions, norms)
    grid_steps = [
        _select_grid_step(points, row_indices, center) if kind >= ABS_DIFF_SUM and len(row_indices) else 1.0
        for row_indices, center in zip(
            split_by_label(sorted_rows, row_partitions, len(centers)), partitions.centers, strict=True
        )
    ]
    if lists is not None:
        sorted_rows = sorted_rows[np.argsort(list_ids[sorted_rows], kind="stable")]
    rows_by_list = split_by_label(sorted_rows, list_ids, len(list_partitions))
    block_size = -(-min(MAX_BLOCK_BYTES // column_count + 1, MAX_BLOCK_ROWS) // TILE_ROWS) * TILE_ROWS
    order, blocks, position = np.full(row_count + TILE_ROWS * len(list_partitions), -1, np.int32), [], 0
    for list_id in np.argsort(list_partitions, kind="stable").tolist():
        row_indices, partition = rows_by_list[list_id], list_partitions[list_id]
        order[position : position + len(row_indices)] = row_indices
        for offset in range(0, len(row_indices), block_size):
            block_rows = row_indices[offset : offset + block_size]
            size, norm_unit = -(-len(block_rows) // TILE_ROWS) * TILE_ROWS, max(norms[block_rows[-1]], 1e-140)
            # `encode_rows` fills in the last four fields.
            blocks.append((position, position + size, partition, list_id, grid_steps[partition], norm_unit, 0, 0, 0, 0))
            position += size
    return Layout(partitions.centers, np.array(blocks, BLOCK), order[:position])


def split_by_label(sorted_rows: Matrix, labels: Matrix, label_count: int) -> list[Matrix]:
    """Split `sorted_rows`, which are ordered by their `labels`, into one array per label."""
    return (
        np.split(sorted_rows, np.bincount(labels, minlength=label_count).cumsum()[:-1])
        if label_count > 1
        else [sorted_rows]
    )


def _argsort_rows(row_partitions: NDArray[np.uint8], norms: Floats) -> NDArray[np.int32]:
    """Return row indices ordered by (partition, truncated norm, row). Packed keys sort much faster than `lexsort`."""
    keys = np.empty(len(norms), [("row", "<i4"), ("norm", "V3"), ("partition", "u1")])  # least significant first
    # The bits of positive floats sort as the floats do. The leading three bytes hold twelve bits of the fraction.
    keys.view("<u8")[:] = norms.view(np.uint64) >> np.uint64(8)
    keys["row"], keys["partition"] = np.arange(len(norms), dtype=np.int32), row_partitions
    keys.view("<u8").sort()
    return keys["row"]


@kernel
def _compute_residual_norms(
    kind: int, points: ScaledMatrix, centers: Floats, row_partitions: Matrix, start: int, norms: Floats, point: Floats
) -> None:
    """Fill `norms` with the distance of each row, from `start` on, to the center of its partition."""
    for row in range(start, start + len(norms)):
        read_point(points, row, point)
        center, total = centers[row_partitions[row]], splat8(0.0)
        for column in range(0, len(point), 8):
            total = accumulate_norm(kind, total, load8(point, column) - load8(center, column))
        norm = reduce_max(total) if kind == ABS_DIFF_MAX else reduce_add(total)
        norms[row - start] = norm if kind >= ABS_DIFF_SUM else math.sqrt(norm)


def _select_grid_step(points: ScaledMatrix, row_indices: Matrix, center: Floats) -> float:
    """Return a step at which the median row just fits the grid. It trades clipping error for rounding error."""
    max_residuals = np.abs(gather_rows(points, row_indices[:: max(1, len(row_indices) // 32)]) - center).max(axis=1)
    return max(1.25 * select_quantile(max_residuals) / 127, 1e-140)
