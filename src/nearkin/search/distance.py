"""The exact float64 distance that decides every result.

A *reduced distance* accumulates one term per column, computed from the direct difference, in column order: for
Euclidean distance, it is the square. `finish_distance` converts it to the distance. Vector lanes hold different rows,
never different columns of one row, so no engine, CPU or memory layout changes the order of summation.
"""

import math
from typing import NamedTuple

import numpy as np

from nearkin.runtime.jit import cold_function, inline, kernel, noinline_function, unsigned
from nearkin.search.results import UNBOUNDED, Floats, Ints, Matrix, allocate_aligned
from nearkin.simd.math import power
from nearkin.simd.vector import (
    Vector,
    gather_column,
    gather_columns,
    load32,
    maximum,
    not_equal,
    prefetch,
    scalar_min,
    splat8,
    store,
)

# The per-column terms that `add_term` implements.
TERM_SQUARED, TERM_ABSOLUTE, TERM_MAXIMUM, TERM_MISMATCH, TERM_POWER = range(5)

# The final transforms that `finish_distance` implements.
FINISH_IDENTITY, FINISH_SQRT, FINISH_ROOT, FINISH_HALF, FINISH_MEAN, FINISH_ARC = range(6)

# Reduced distances within this relative tolerance may round to the same distance, so bounds are widened by it.
FINISH_TOLERANCE = 1e-12

# Parallel rows differ after normalization only by rounding. Up to this reduced distance, their distance is 0.
PARALLEL_TOLERANCE = 1e-29

# The rows in a strip: a column-major block that is processed at once. Its sums fill half the AVX2 registers.
STRIP_ROWS = 32
ZEROS = np.zeros(STRIP_ROWS)

# Only the first PREFETCH_BYTES of a row are prefetched. The hardware prefetcher continues from there.
CACHE_LINE_BYTES, PREFETCH_BYTES = 64, 512


class DistanceFormula(NamedTuple):
    """A distance, as a per-column term and a final transform."""

    term: int
    finish: int
    parameter: float = 0.0  # p for TERM_POWER and FINISH_ROOT; the column count for FINISH_MEAN


class ScaledMatrix(NamedTuple):
    """A matrix whose rows are compared as `(values - shifts) * factors`, with one shift and one factor per row.

    If `shifts` and `factors` are empty, `values` is compared directly. Scaling on the fly lets cosine and correlation,
    whose terms are squares, compute in float64 on rows that are stored in a narrower dtype.
    """

    values: Matrix
    shifts: Floats = np.empty(0)
    factors: Floats = np.empty(0)


@inline
def add_term(formula: DistanceFormula, reduced: Vector, difference: Vector) -> Vector:
    """Return `reduced` with the term for one column's `difference` accumulated."""
    if formula.term == TERM_SQUARED:
        return reduced + difference * difference
    if formula.term == TERM_ABSOLUTE:
        return reduced + abs(difference)
    if formula.term == TERM_MAXIMUM:
        return maximum(reduced, abs(difference))
    if formula.term == TERM_MISMATCH:
        return reduced + not_equal(difference, 0.0)
    return reduced + power(abs(difference), formula.parameter)


@inline
def finish_distance(formula: DistanceFormula, reduced: float) -> float:
    """Convert the reduced distance `reduced` to the distance."""
    if formula.finish == FINISH_SQRT:
        return math.sqrt(reduced)
    if formula.finish == FINISH_HALF:
        return reduced / 2.0 if reduced > PARALLEL_TOLERANCE else 0.0
    if formula.finish == FINISH_MEAN:
        return reduced / formula.parameter
    return reduced if formula.finish == FINISH_IDENTITY else _finish_transcendental(formula, reduced)


@cold_function
def _finish_transcendental(formula: DistanceFormula, reduced: float) -> float:
    if formula.finish == FINISH_ROOT:
        return compute_power(reduced, 1.0 / formula.parameter)
    return 2.0 * math.asin(math.sqrt(reduced) / 2.0) if reduced < 4.0 else math.pi


@cold_function
def compute_power(base: float, exponent: float) -> float:
    """Return `base ** exponent`. If this were inlined, LLVM would evaluate it even in a branch that is not taken."""
    return math.pow(base, exponent)


@inline
def widen_bound(formula: DistanceFormula, reduced: float) -> float:
    """Return an upper bound on every reduced distance whose final distance is at most that of `reduced`."""
    return reduced + abs(reduced) * FINISH_TOLERANCE + (PARALLEL_TOLERANCE if formula.finish == FINISH_HALF else 0.0)


def compute_reduced_bounds(formula: DistanceFormula, radii: Floats) -> Floats:
    """Return, for each of `radii`, an upper bound on every reduced distance whose final distance is within it."""
    with np.errstate(over="ignore"):
        reduced = {
            FINISH_IDENTITY: lambda: radii,
            FINISH_SQRT: lambda: radii * radii,
            FINISH_ROOT: lambda: radii**formula.parameter,
            FINISH_HALF: lambda: 2 * radii + PARALLEL_TOLERANCE,
            FINISH_MEAN: lambda: radii * formula.parameter,
            FINISH_ARC: lambda: (2 * np.sin(np.minimum(radii, np.pi) / 2)) ** 2,
        }[formula.finish]()
        return np.minimum(reduced + np.abs(reduced) * FINISH_TOLERANCE + np.finfo(np.float64).tiny, UNBOUNDED)


@inline
def compute_strip_distances(formula: DistanceFormula, values: Matrix, offset: int, query: Floats) -> Vector:
    """Return the reduced distances from `query` to STRIP_ROWS rows of column-major `values`, starting at `offset`."""
    reduced = load32(ZEROS, 0)
    for column in range(unsigned(len(query))):
        reduced = add_term(formula, reduced, load32(values, offset) - query[column])
        offset += values.shape[1]
    return reduced


@inline
def prefetch_eight_rows(rows: ScaledMatrix, row_indices: Ints, start: int) -> None:
    """Prefetch the first PREFETCH_BYTES of the rows `row_indices[start : start + 8]`."""
    column_count, itemsize = rows.values.shape[1], rows.values.itemsize
    step = CACHE_LINE_BYTES // itemsize
    for lane in range(8):
        offset = row_indices[unsigned(start + lane)] * column_count
        for column in range(0, scalar_min(column_count + step - 1, PREFETCH_BYTES // itemsize), step):
            prefetch(rows.values, offset + column)


@noinline_function
def compute_eight_distances(formula: DistanceFormula, rows: ScaledMatrix, row_indices: Ints, query: Floats) -> Vector:
    """Return the reduced distances from `query` to the eight rows `row_indices`."""
    if formula.term == TERM_SQUARED:  # A constant formula compiles to a branch-free loop.
        return _accumulate_eight_rows(DistanceFormula(TERM_SQUARED, FINISH_IDENTITY, 0.0), rows, row_indices, query)
    return _accumulate_eight_rows(formula, rows, row_indices, query)


@inline
def gather_scaling(rows: ScaledMatrix, row_indices: Ints) -> tuple[Vector, Vector]:
    """Gather the shifts and factors of the eight rows `row_indices`."""
    if not len(rows.factors):
        return splat8(0.0), splat8(1.0)
    return gather_column(rows.shifts[:, None], row_indices, 0), gather_column(rows.factors[:, None], row_indices, 0)


@inline
def gather_scaled_column(rows: ScaledMatrix, row_indices: Ints, scaling: tuple[Vector, Vector], column: int) -> Vector:
    """Gather `column` of the eight rows `row_indices`, with `scaling` applied."""
    return (gather_column(rows.values, row_indices, column) - scaling[0]) * scaling[1]


@inline
def gather_four_scaled_columns(
    rows: ScaledMatrix, row_indices: Ints, scaling: tuple[Vector, Vector], column: int
) -> tuple[Vector, ...]:
    """Gather four columns of the eight rows `row_indices`, starting at `column`, with `scaling` applied."""
    (a, b, c, d), (shift, factor) = gather_columns(rows.values, row_indices, column), scaling
    if len(rows.factors):
        return (a - shift) * factor, (b - shift) * factor, (c - shift) * factor, (d - shift) * factor
    return a, b, c, d


@inline
def _accumulate_eight_rows(formula: DistanceFormula, rows: ScaledMatrix, row_indices: Ints, query: Floats) -> Vector:
    scaling, reduced, unrolled_stop = gather_scaling(rows, row_indices), splat8(0.0), len(query) // 4 * 4
    for column in range(0, unrolled_stop, 4):
        a, b, c, d = gather_four_scaled_columns(rows, row_indices, scaling, column)
        reduced = add_term(formula, reduced, a - query[unsigned(column)])
        reduced = add_term(formula, reduced, b - query[unsigned(column + 1)])
        reduced = add_term(formula, reduced, c - query[unsigned(column + 2)])
        reduced = add_term(formula, reduced, d - query[unsigned(column + 3)])
    for column in range(unrolled_stop, len(query)):
        reduced = add_term(
            formula, reduced, gather_scaled_column(rows, row_indices, scaling, column) - query[unsigned(column)]
        )
    return reduced


@inline
def _transpose_eight_rows(rows: ScaledMatrix, row_indices: Ints, strip: Floats, offset: int) -> None:
    """Write the eight rows `row_indices` into `strip`, starting at lane `offset`."""
    scaling, unrolled_stop = gather_scaling(rows, row_indices), len(strip) // 4 * 4
    for column in range(0, unrolled_stop, 4):
        a, b, c, d = gather_four_scaled_columns(rows, row_indices, scaling, column)
        store(strip, column * STRIP_ROWS + offset, a)
        store(strip, (column + 1) * STRIP_ROWS + offset, b)
        store(strip, (column + 2) * STRIP_ROWS + offset, c)
        store(strip, (column + 3) * STRIP_ROWS + offset, d)
    for column in range(unrolled_stop, len(strip)):
        store(strip, column * STRIP_ROWS + offset, gather_scaled_column(rows, row_indices, scaling, column))


def compute_reduced_distances(
    formula: DistanceFormula, rows: ScaledMatrix, queries: Floats, start: int, stop: int
) -> Floats:
    """Return the reduced distances from `queries` to rows `start:stop`, padded to a multiple of STRIP_ROWS columns."""
    reduced = np.empty((len(queries), -(-(stop - start) // STRIP_ROWS) * STRIP_ROWS))
    strip, row_indices = allocate_aligned((rows.values.shape[1], STRIP_ROWS), np.float64), np.empty(8, np.int64)
    _fill_reduced_distances(formula, rows, queries, (start, stop), strip, row_indices, reduced)
    return reduced


@kernel
def _fill_reduced_distances(
    formula: DistanceFormula,
    rows: ScaledMatrix,
    queries: Floats,
    span: tuple[int, int],
    strip: Floats,
    indices: Ints,
    reduced: Floats,
) -> None:
    start, stop = span
    for strip_start in range(start, stop, STRIP_ROWS):
        for offset in range(0, STRIP_ROWS, 8):
            for lane in range(8):
                indices[lane] = scalar_min(strip_start + offset + lane, stop - 1)
            _transpose_eight_rows(rows, indices, strip, offset)
        for query in range(len(queries)):
            if formula.term == TERM_SQUARED:  # A constant formula compiles to a branch-free loop.
                distances = compute_strip_distances(
                    DistanceFormula(TERM_SQUARED, FINISH_IDENTITY, 0.0), strip, 0, queries[query]
                )
            else:
                distances = compute_strip_distances(formula, strip, 0, queries[query])
            store(reduced, query * reduced.shape[1] + strip_start - start, distances)
