"""Weightings, which assign a weight to each row of a neighborhood.

A weighting is a function `(neighborhoods, k)` that returns `RowWeights` or, for a local fit, `LocalFitWeights`. It does
not see targets. To add one, list its name in `WEIGHTINGS` and `WeightingName`.

Under a kernel, a row's weight decreases with its distance or its rank. The k nearest rows fill k *slots*. Under fair
ties, rows at equal distance share their slots equally.

A local linear fit is a ridge regression on a query's neighbors, evaluated at the query, which is a weighted sum of
their targets. A row with triangular weight w and coordinates z gets w (1 + (z - mean) . t), where
(covariance + ridge) t = query - mean.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from nearkin.neighbors.neighborhoods import (
    MAX_AXES,
    TIE_TOLERANCE,
    LocalFitWeights,
    Neighborhoods,
    ProjectedPoints,
    RowWeights,
    find_kth_entry,
)
from nearkin.runtime.jit import inline, kernel, unsigned
from nearkin.search.results import Floats, Ints, allocate_aligned
from nearkin.simd.vector import load16, reduce_add, store

DistanceKernelName = Literal[
    "uniform", "distance", "inverse-square", "triangular", "epanechnikov", "gaussian", "exponential"
]
WeightingName = Literal[DistanceKernelName, "rank", "samworth", "linear", "damped-linear"]

# Kernel IDs, in the order of the names above. Those below RANK depend only on distance.
# CUSTOM takes the weights that a user's function returned.
UNIFORM, DISTANCE, INVERSE_SQUARE, TRIANGULAR, EPANECHNIKOV, GAUSSIAN, EXPONENTIAL, RANK, SAMWORTH, CUSTOM = range(10)
KERNEL_IDS = {name: kernel_id for kernel_id, name in enumerate([*get_args(DistanceKernelName), "rank", "samworth"])}


class Weighting(NamedTuple):
    """The name of a weighting, and the k that it is applied with."""

    k: int  # 0 for all rows of a neighborhood
    name: str


def compute_kernel_weights(
    kernel_id: int, neighbors: Neighborhoods, k: int, custom_weights: np.ndarray | None = None
) -> RowWeights:
    """Apply a kernel to `neighbors`. For CUSTOM, `custom_weights` has each entry's total weight, and is overwritten."""
    entry_weights = np.zeros(len(neighbors.group_ids)) if custom_weights is None else custom_weights
    weights = RowWeights(
        np.empty(len(neighbors.query_indices), np.int64), entry_weights, np.empty(len(neighbors.query_indices))
    )
    inputs = neighbors.starts, neighbors.distances, neighbors.counts, neighbors.group_weights, neighbors.rows.fair_ties
    fill_kernel_weights(*inputs, k, kernel_id, *weights)
    return weights


@kernel
def fill_kernel_weights(
    starts: np.ndarray,
    distances: np.ndarray,
    counts: np.ndarray,
    group_weights: np.ndarray,
    fair_ties: bool,
    k: int,
    kernel_id: int,
    stops: np.ndarray,
    weights: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Fill `stops`, `weights` and `totals`, the fields of `RowWeights`, from the arrays of `Neighborhoods`."""
    for query in range(len(totals)):
        entry, stop = starts[query], starts[query + 1]
        total_slots = k if k else _sum_range(counts, entry, stop)
        used_slots = total = min_distance = kth_distance = 0.0
        if total_slots:
            min_distance = distances[find_kth_entry(counts, entry, 1.0)]
            kth_distance = distances[find_kth_entry(counts, entry, total_slots)]
        bandwidth = kth_distance * (1 + 1 / total_slots)
        # Each row nearer than the k-th fills a whole slot, so ties among them matter only to a rank kernel.
        while kernel_id < RANK and total_slots and distances[unsigned(entry)] < kth_distance * (1 - TIE_TOLERANCE):
            weight = weights[unsigned(entry)] = _evaluate_kernel(
                kernel_id, distances[unsigned(entry)], min_distance, bandwidth
            )
            total += weight * group_weights[unsigned(entry)]
            entry, used_slots = entry + 1, used_slots + counts[unsigned(entry)]
        while used_slots < total_slots:
            tie_stop = _find_tie_stop(distances, entry, stop, kth_distance) if fair_ties else entry + 1
            row_count = _sum_range(counts, entry, tie_stop)
            slots = row_count if used_slots + row_count < total_slots else total_slots - used_slots
            tie_weight = (
                _sum_range(weights, entry, tie_stop)
                if kernel_id == CUSTOM
                else _integrate_rank_kernel(kernel_id, used_slots, slots, total_slots)
            )
            weight = tie_weight / row_count if row_count else 0.0
            for tied in range(unsigned(entry), unsigned(tie_stop)):
                weights[tied] = weight * _evaluate_kernel(kernel_id, distances[tied], min_distance, bandwidth)
                total += weights[tied] * group_weights[tied]
            entry, used_slots = tie_stop, used_slots + slots
        stops[query], totals[query] = entry, total


@inline
def _sum_range(values: np.ndarray, start: int, stop: int) -> float:
    total = 0.0
    for i in range(unsigned(start), unsigned(stop)):
        total += values[i]
    return total


@inline
def _find_tie_stop(distances: np.ndarray, entry: int, stop: int, kth_distance: float) -> int:
    """Return the end of the entries tied with `entry`. All entries tied with `kth_distance` form one tie."""
    last_tie_min = kth_distance * (1 - TIE_TOLERANCE)
    if distances[unsigned(entry)] >= last_tie_min:
        tie_max, next_tie_min = kth_distance * (1 + TIE_TOLERANCE), np.inf
    else:
        tie_max, next_tie_min = distances[unsigned(entry)] * (1 + TIE_TOLERANCE), last_tie_min
    entry += 1
    while entry < stop and distances[unsigned(entry)] <= tie_max and distances[unsigned(entry)] < next_tie_min:
        entry += 1
    return entry


@inline
def _integrate_rank_kernel(kernel_id: int, first_slot: float, slot_count: float, total_slots: float) -> float:
    """Return the total weight of `slot_count` slots from `first_slot`. Under a distance kernel, each has weight 1."""
    if kernel_id < RANK:
        return slot_count
    start, stop = first_slot / total_slots, (first_slot + slot_count) / total_slots
    if kernel_id == RANK:
        return (stop - start) * (2 - start - stop)
    return 3 * (stop - start) - 2 * (stop * math.sqrt(stop) - start * math.sqrt(start))  # Samworth's, for 4 dimensions


@inline
def _evaluate_kernel(kernel_id: int, distance: float, min_distance: float, bandwidth: float) -> float:
    """Return the weight at `distance`, relative to that at `min_distance` where this prevents over- or underflow."""
    if kernel_id == UNIFORM or kernel_id >= RANK or bandwidth <= 0:
        return 1.0
    u, min_u = distance / bandwidth, min_distance / bandwidth
    if kernel_id == INVERSE_SQUARE:
        return 1 / ((u + 0.001) * (u + 0.001))
    if kernel_id == TRIANGULAR:
        return 1 - u
    if kernel_id == EPANECHNIKOV:
        return 1 - u * u
    if distance <= min_distance:
        return 1.0
    if kernel_id == DISTANCE:  # If there is an exact match, all other rows get weight 0.
        return min_distance / distance
    return math.exp(min_distance - distance if kernel_id == EXPONENTIAL else -4.5 * (u * u - min_u * min_u))


def compute_linear_weights(ridge: float, neighbors: Neighborhoods, k: int) -> LocalFitWeights:
    """Return the weights of a local linear fit. `ridge` is a fraction of the neighbors' mean variance."""
    constant = compute_kernel_weights(TRIANGULAR, neighbors, k)
    linear = constant._replace(entry_weights=constant.entry_weights.copy())
    scratch = allocate_aligned((MAX_AXES + 2, MAX_AXES), np.float64)
    _add_slope_terms(neighbors.starts, neighbors.group_weights, neighbors.projected, ridge, linear, scratch)
    return LocalFitWeights(constant, linear)


@kernel
def _add_slope_terms(
    starts: Ints, group_weights: Floats, projected: ProjectedPoints, ridge: float, weights: RowWeights, scratch: Floats
) -> None:
    """Convert kernel `weights` to the linear fit's, in place. The first rows of `scratch` hold the covariance."""
    points, indices, queries, axis_count = projected
    centered, slopes = scratch[MAX_AXES], scratch[MAX_AXES + 1]
    for query in range(len(queries)):
        entries, total = range(unsigned(starts[query]), unsigned(weights.stops[query])), weights.totals[query]
        mean = load16(queries, 0) * 0.0
        for axis in range(axis_count):
            store(scratch, axis * MAX_AXES, mean)
        for entry in entries:
            mean += load16(points, indices[entry] * MAX_AXES) * (weights.entry_weights[entry] * group_weights[entry])
        mean = mean / total
        for entry in entries:
            weighted = load16(points, indices[entry] * MAX_AXES) - mean
            store(centered, 0, weighted)
            weighted *= weights.entry_weights[entry] * group_weights[entry] / total
            for axis in range(axis_count):
                store(scratch, axis * MAX_AXES, load16(scratch, axis * MAX_AXES) + weighted * centered[unsigned(axis)])
        trace = 0.0
        for axis in range(axis_count):
            trace += scratch[axis, axis]
        for axis in range(axis_count):
            scratch[axis, axis] += ridge * trace / axis_count + 1e-12
        store(slopes, 0, load16(queries, query * MAX_AXES) - mean)
        _solve_in_place(scratch, slopes, axis_count)
        for entry in entries:
            weights.entry_weights[entry] *= 1 + reduce_add(
                (load16(points, indices[entry] * MAX_AXES) - mean) * load16(slopes, 0)
            )


@inline
def _solve_in_place(matrix: np.ndarray, vector: np.ndarray, size: int) -> None:
    """Overwrite `vector` with the solution, by Gaussian elimination. A positive definite `matrix` needs no pivoting."""
    for axis in range(size):
        pivot_row, inverse = load16(matrix, axis * MAX_AXES), 1 / matrix[axis, axis]
        for row in range(axis + 1, size):
            factor = matrix[unsigned(row), unsigned(axis)] * inverse
            store(matrix, row * MAX_AXES, load16(matrix, row * MAX_AXES) - pivot_row * factor)
            vector[unsigned(row)] -= factor * vector[unsigned(axis)]
    for axis in range(size - 1, -1, -1):
        for column in range(axis + 1, size):
            vector[axis] -= matrix[axis, unsigned(column)] * vector[unsigned(column)]
        vector[axis] /= matrix[axis, axis]


def compute_custom_weights(function: Callable[[Any], Any], neighbors: Neighborhoods, k: int) -> RowWeights:
    """Call `function` as scikit-learn does: with `k` distances per query or, if `k` is 0, an object array of arrays."""
    query_count, slot_counts = len(neighbors.query_indices), neighbors.counts.astype(np.int64)
    if k:
        offsets = np.cumsum(slot_counts) - slot_counts
        slot_counts = np.clip(
            k - (offsets - neighbors.repeat_per_entry(offsets[neighbors.starts[:-1]])), 0, slot_counts
        )
    entries = np.repeat(np.arange(len(slot_counts)), slot_counts)
    distances, query_indices = neighbors.distances[entries], neighbors.repeat_per_entry(np.arange(query_count))[entries]
    if k:
        weights = np.array(function(distances.reshape(query_count, k)), np.float64).ravel()
    else:
        per_query = function(
            split_into_object_array(distances, np.searchsorted(query_indices, np.arange(query_count + 1)))
        )
        weights = np.concatenate([np.ravel(query_weights) for query_weights in per_query]).astype(np.float64)
    if weights.shape != distances.shape or np.isnan(weights).any():
        raise ValueError("The weights function must return a number for each distance, in the same shape.")
    # As with 1 / 0 under "distance", a query's infinite weights become 1 and its other weights 0.
    is_infinite = np.isinf(weights)
    weights = np.where(np.bincount(query_indices, is_infinite, query_count)[query_indices] > 0, is_infinite, weights)
    entry_totals = np.bincount(entries, weights, len(slot_counts)).astype(np.float64)
    return compute_kernel_weights(CUSTOM, neighbors, k, entry_totals)


def split_into_object_array(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return an object array whose element i is `values[starts[i]:starts[i + 1]]`."""
    return np.fromiter((values[start:stop] for start, stop in pairwise(starts.tolist())), object, len(starts) - 1)


# The weightings that need the rows' coordinates.
LOCAL_FITS = {"linear": partial(compute_linear_weights, 0.03), "damped-linear": partial(compute_linear_weights, 0.3)}

WEIGHTINGS: dict[str, Callable[[Neighborhoods, int], RowWeights | LocalFitWeights]] = {
    **{name: partial(compute_kernel_weights, kernel_id) for name, kernel_id in KERNEL_IDS.items()},
    **LOCAL_FITS,
}
