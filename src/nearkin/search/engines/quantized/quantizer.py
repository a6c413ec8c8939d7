"""Scalar quantization: encode points in 8 bits per column, as residuals from the center of a partition.

For products, each point has its own scale, the largest that the CPU's sums allow, so an outlier costs no other point
any precision. For differences, all points of a partition share one grid, and the norm of what is clipped is recorded.

Rows and queries are encoded alike, eight at a time, one per vector lane. The output is 32-bit words, interleaved as in
a tile that is `stride` points wide. A *step* is eight columns, which make two words, A and B.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nearkin.runtime.jit import inline, kernel, noinline_function, unsigned
from nearkin.runtime.parallel import run_blocks
from nearkin.search.distance import (
    ScaledMatrix,
    gather_four_scaled_columns,
    gather_scaled_column,
    gather_scaling,
    prefetch_eight_rows,
)
from nearkin.search.results import Floats, Ints, Matrix, allocate_aligned
from nearkin.simd.targets import TARGET
from nearkin.simd.tiles import ABS_DIFF_MAX, ABS_DIFF_SUM, FLOAT32_DOT, INT8_DOT, TILE_ROWS
from nearkin.simd.vector import (
    Vector,
    load8,
    maximum,
    minimum,
    pack_fields,
    reduce_max,
    reduce_min,
    scalar_max,
    scalar_min,
    splat8,
    store,
    store_float32,
)

Words = NDArray[np.int32]

# The largest scale of a residual, so that scales and their products stay finite.
MAX_SCALE = 1e140

# The largest scale of a row's residual relative to its block's `norm_unit`, so that the row's terms fit float32.
MAX_RELATIVE_SCALE = 1e12

# The norm of the clipped part saturates at this many grid steps, which fits float32.
MAX_CLIPPED_NORM = 1e30

# Relative margin that covers several float32 roundings.
FLOAT32_MARGIN = 2.0**-20

# The overflow limits of simd/targets.py, squared, with a margin for rounding each code by up to 0.5.
_SPAN_COLUMNS, _HAS_16_BIT_SUMS, _USES_WINOGRAD = (
    TARGET.span_columns,
    TARGET.max_pair_norm is not None,
    TARGET.name == "avx2-winograd",
)
_MAX_SQUARED_PEAK = (TARGET.max_pair_norm - 0.5 * math.sqrt(2) - 0.01 if TARGET.max_pair_norm else 127.0) ** 2
_MAX_SQUARED_LANE_NORM = (TARGET.max_lane_norm - 0.5 * math.sqrt(_SPAN_COLUMNS / 2) - 0.01) ** 2

# Indexed by [side, word A or B]: the offset that is added to a code, and the code's coefficient in the bias.
ROW, QUERY = range(2)
_CODE_OFFSETS = TARGET.offset * np.array([[1.0, 0.0 if _USES_WINOGRAD else 1.0], [0.0, 0.0]])
_BIAS_WEIGHTS = TARGET.offset * np.array([[0.0, 1.0], [1.0, 0.0]] if _USES_WINOGRAD else [[0.0, 0.0], [1.0, 1.0]])

# Rows of one partition and one inverted list, with residuals of similar norm.
BLOCK = np.dtype(
    [
        ("start", np.int64),  # positions in Layout.order; both are multiples of TILE_ROWS
        ("stop", np.int64),
        ("partition", np.int64),
        ("list_id", np.int64),  # the inverted list, if there are any
        ("grid_step", np.float64),  # for differences; the same throughout a partition
        ("norm_unit", np.float64),  # about the largest residual norm; it brings the rows' terms within float32
        ("min_norm", np.float64),  # of the residuals
        ("max_norm", np.float64),
        ("max_quantization_error", np.float64),  # a norm, in code units
        ("max_scaled_norm", np.float64),  # of the residuals, in code units
    ]
)
Block = Any  # one record of BLOCK


class Layout(NamedTuple):
    """The order in which rows are scanned."""

    centers: Floats  # of the partitions
    blocks: Matrix  # records of BLOCK
    order: NDArray[np.int32]  # the row at each position; -1 pads a partition or a list to whole tiles


class Codes(NamedTuple):
    """All rows, encoded."""

    kind: int  # what a tile sums; see simd/tiles.py
    column_count: int
    layout: Layout
    tiles: Words
    terms: NDArray[np.float32]  # tiles x 2 x TILE_ROWS: each row's terms u and v in a score; see bounds.py


class EncodingScratch(NamedTuple):
    """Scratch space for eight points that are encoded together."""

    row_indices: Ints  # their row indices, followed by the eight to prefetch
    residuals: Floats  # columns x 8, padded with zeros to whole steps
    words: Words  # the interleaved codes of queries, before `deinterleave_words`


def make_encoding_scratch(kind: int, column_count: int) -> EncodingScratch:
    words = np.empty(8 * count_code_words(kind, column_count, QUERY), np.int32)
    residuals = allocate_aligned((pad_column_count(column_count), 8), np.float64)
    residuals[column_count:] = 0
    return EncodingScratch(np.zeros(16, np.int64), residuals, words)


def pad_column_count(column_count: int) -> int:
    """Round `column_count` up to a multiple of 8."""
    return -(-column_count // 8) * 8


def count_code_words(kind: int, column_count: int, side: int) -> int:
    """Return the number of 32-bit words in one encoded point. `side` is ROW or QUERY."""
    if kind == FLOAT32_DOT:
        return pad_column_count(column_count)
    has_biases = kind == INT8_DOT and (side == QUERY or _USES_WINOGRAD)
    return pad_column_count(column_count) // 4 + (-(-column_count // _SPAN_COLUMNS) if has_biases else 0)


def encode_rows(points: ScaledMatrix, layout: Layout, kind: int, thread_count: int) -> Codes:
    """Encode `points` in the order of `layout`, and fill in the norms and errors of `layout.blocks`."""
    column_count, tile_count = points.values.shape[1], len(layout.order) // TILE_ROWS
    tiles = allocate_aligned((tile_count, count_code_words(kind, column_count, ROW) * TILE_ROWS), np.int32)
    codes = Codes(
        kind=kind,
        column_count=column_count,
        layout=layout,
        tiles=tiles,
        terms=allocate_aligned((tile_count, 2, TILE_ROWS), np.float32),
    )

    def process_block(start: int, stop: int) -> None:
        _encode_blocks(points, codes, start, stop, make_encoding_scratch(kind, column_count))

    run_blocks(process_block, len(layout.blocks), len(layout.blocks) // (8 * thread_count), thread_count)
    return codes


@inline
def _load_row_indices(order: Matrix, block: Block, start: int, row_indices: Ints) -> None:
    """Load 16 rows from position `start`: 8 to encode and 8 to prefetch. The block's first row replaces padding."""
    for offset in range(16):
        row = order[unsigned(scalar_min(start + offset, block.stop - 1))]
        row_indices[offset] = row if row >= 0 else order[block.start]


@kernel
def _encode_blocks(points: ScaledMatrix, codes: Codes, start: int, stop: int, scratch: EncodingScratch) -> None:
    kind, layout = codes.kind, codes.layout
    for block_index in range(start, stop):
        block = layout.blocks[block_index]
        block.min_norm, block.max_norm, block.max_quantization_error, block.max_scaled_norm = np.inf, 0.0, 0.0, 0.0
        max_scale = scalar_min(MAX_RELATIVE_SCALE / block.norm_unit, MAX_SCALE)
        for position in range(block.start, block.stop, 8):
            tile, offset = position // TILE_ROWS, position % TILE_ROWS
            _load_row_indices(layout.order, block, position, scratch.row_indices)
            prefetch_eight_rows(points, scratch.row_indices, 8)
            norms = compute_residuals(kind, points, layout.centers[block.partition], scratch)
            block.min_norm, block.max_norm = (
                scalar_min(block.min_norm, reduce_min(norms)),
                scalar_max(block.max_norm, reduce_max(norms)),
            )
            if kind >= ABS_DIFF_SUM:
                errors, v = quantize_on_grid(
                    kind, scratch.residuals, block.grid_step, codes.tiles[tile, 2 * offset :], TILE_ROWS
                )
                u = 0.0 - errors
            else:
                words = codes.tiles[tile, offset:]
                scales, errors = quantize_scaled(kind, ROW, scratch.residuals, norms, max_scale, words, TILE_ROWS)
                relative_norms = norms * (1 / block.norm_unit)
                u, v = relative_norms * relative_norms * (1 - FLOAT32_MARGIN), 1.0 / (scales * block.norm_unit)
                block.max_quantization_error = scalar_max(block.max_quantization_error, reduce_max(errors))
                block.max_scaled_norm = scalar_max(block.max_scaled_norm, reduce_max(norms * scales))
            store(codes.terms, 2 * tile * TILE_ROWS + offset, u)
            store(codes.terms, (2 * tile + 1) * TILE_ROWS + offset, v)
        for position in range(block.stop - TILE_ROWS, block.stop):
            if layout.order[position] < 0:
                codes.terms[position // TILE_ROWS, 0, position % TILE_ROWS] = np.inf  # Padding passes no threshold.


@inline
def accumulate_norm(kind: int, total: Vector, values: Vector) -> Vector:
    """Add `values` to the running norm `total`: squared Euclidean, Manhattan or Chebyshev, according to `kind`."""
    if kind == ABS_DIFF_MAX:
        return maximum(total, abs(values))
    return total + (abs(values) if kind == ABS_DIFF_SUM else values * values)


@inline
def _load_four_residuals(residuals: Floats, column: int) -> tuple[Vector, Vector, Vector, Vector]:
    start = 8 * column
    return (
        load8(residuals, start),
        load8(residuals, start + 8),
        load8(residuals, start + 16),
        load8(residuals, start + 24),
    )


@noinline_function
def compute_residuals(kind: int, points: ScaledMatrix, center: Floats, scratch: EncodingScratch) -> Vector:
    """Write the points `scratch.row_indices` minus `center` to `scratch.residuals`, and return their norms."""
    row_indices, residuals, scaling = (
        scratch.row_indices,
        scratch.residuals,
        gather_scaling(points, scratch.row_indices),
    )
    even_total = odd_total = splat8(0.0)
    unrolled_stop = len(center) // 4 * 4
    for column in range(0, unrolled_stop, 4):
        a, b, c, d = gather_four_scaled_columns(points, row_indices, scaling, column)
        a, b = a - center[unsigned(column)], b - center[unsigned(column + 1)]
        c, d = c - center[unsigned(column + 2)], d - center[unsigned(column + 3)]
        store(residuals, 8 * column, a)
        store(residuals, 8 * column + 8, b)
        store(residuals, 8 * column + 16, c)
        store(residuals, 8 * column + 24, d)
        even_total, odd_total = (
            accumulate_norm(kind, accumulate_norm(kind, even_total, a), c),
            accumulate_norm(kind, accumulate_norm(kind, odd_total, b), d),
        )
    for column in range(unrolled_stop, len(center)):
        a = gather_scaled_column(points, row_indices, scaling, column) - center[column]
        store(residuals, 8 * column, a)
        even_total = accumulate_norm(kind, even_total, a)
    if kind == ABS_DIFF_MAX:
        return maximum(even_total, odd_total)
    return even_total + odd_total if kind == ABS_DIFF_SUM else math.sqrt(even_total + odd_total)


@inline
def _round_lanes(values: Vector) -> Vector:
    """Round `values` to the nearest integers. A float64 near 1.5 * 2^52 has no fractional bits."""
    return values + 1.5 * 2.0**52 - 1.5 * 2.0**52


@inline
def _compute_max_scales(residuals: Floats) -> Vector:
    """Return the largest scales at which the codes of `residuals` stay within the target's overflow limits."""
    squared_peak = squared_lane_norm = splat8(0.0)
    for start in range(0, len(residuals), _SPAN_COLUMNS):
        first_lane = second_lane = splat8(0.0)
        for column in range(start, scalar_min(start + _SPAN_COLUMNS, len(residuals)), 4):
            a, b, c, d = _load_four_residuals(residuals, column)
            a, b, c, d = a * a, b * b, c * c, d * d
            first_lane, second_lane = first_lane + (a + b), second_lane + (c + d)
            squared_peak = maximum(
                squared_peak, maximum(a + b, c + d) if _HAS_16_BIT_SUMS else maximum(maximum(a, b), maximum(c, d))
            )
        squared_lane_norm = maximum(squared_lane_norm, maximum(first_lane, second_lane))
    return 1.0 / math.sqrt(
        maximum(squared_peak * (1 / _MAX_SQUARED_PEAK), squared_lane_norm * (1 / _MAX_SQUARED_LANE_NORM))
    )


@inline
def _quantize_word(residuals: Floats, column: int, scales: Vector, offset: float) -> tuple[Vector, Vector, Vector]:
    """Quantize four columns from `column`. Return their packed word, a tuple of their codes, and the squared error."""
    a, b, c, d = _load_four_residuals(residuals, column)
    a, b, c, d = a * scales, b * scales, c * scales, d * scales
    codes = _round_lanes(a), _round_lanes(b), _round_lanes(c), _round_lanes(d)
    a, b, c, d = a - codes[0], b - codes[1], c - codes[2], d - codes[3]
    word = pack_fields((codes[0] + offset, codes[1] + offset, codes[2] + offset, codes[3] + offset), 8)
    return word, codes, (a * a + b * b) + (c * c + d * d)


@inline
def _compute_pair_bias(side: int, a: Vector, next_a: Vector, b: Vector, next_b: Vector) -> Vector:
    """Return the excess that offsets and Winograd's identity add to a sum, for two adjacent codes of words A and B."""
    bias = (a + next_a) * _BIAS_WEIGHTS[side, 0] + (b + next_b) * _BIAS_WEIGHTS[side, 1]
    return bias + (a * b + next_a * next_b) if _USES_WINOGRAD else bias


@noinline_function
def quantize_scaled(
    kind: int, side: int, residuals: Floats, norms: Vector, max_scale: float, words: Words, stride: int
) -> tuple[Vector, Vector]:
    """Quantize `residuals` into `words`, for products. Return their scales, and their error norms in code units."""
    scales, column_count = minimum(_compute_max_scales(residuals), max_scale), len(residuals)
    if kind == FLOAT32_DOT:
        for column in range(column_count):
            store_float32(words, column * stride, load8(residuals, 8 * column) * scales)
        return scales, norms * scales * ((column_count + 8) * 2.0**-24) + 1e-30  # Includes the rounding of the sum.
    squared_errors, has_biases = splat8(0.0), side == QUERY or _USES_WINOGRAD
    for start in range(0, column_count, _SPAN_COLUMNS):
        first_lane = second_lane = splat8(0.0)
        for column in range(start, scalar_min(start + _SPAN_COLUMNS, column_count), 8):
            word_a, a, errors_a = _quantize_word(residuals, column, scales, _CODE_OFFSETS[side, 0])
            word_b, b, errors_b = _quantize_word(residuals, column + 4, scales, _CODE_OFFSETS[side, 1])
            store(words, (column >> 2) * stride, word_a)
            store(words, (column >> 2) * stride + stride, word_b)
            squared_errors += errors_a + errors_b
            if has_biases:
                first_lane = first_lane - _compute_pair_bias(side, a[0], a[1], b[0], b[1])
                second_lane = second_lane - _compute_pair_bias(side, a[2], a[3], b[2], b[3])
        if has_biases:
            bias = (
                pack_fields((first_lane, second_lane), 16)
                if _HAS_16_BIT_SUMS
                else pack_fields((first_lane + second_lane,), 32)
            )
            store(words, (column_count // 4 + start // _SPAN_COLUMNS) * stride, bias)
    return scales, math.sqrt(squared_errors)


@noinline_function
def quantize_on_grid(
    kind: int, residuals: Floats, grid_step: float, words: Words, stride: int
) -> tuple[Vector, Vector]:
    """Quantize `residuals` in place and into `words`, for differences.

    Return the norms of their quantization errors and of their clipped parts, in units of `grid_step`.
    """
    errors = clipped_norms = splat8(0.0)
    scale = 1.0 / grid_step
    for column in range(len(residuals)):
        values = load8(residuals, 8 * column) * scale
        clamped = minimum(maximum(values, -128.0), 127.0)
        codes = _round_lanes(clamped)
        errors, clipped_norms = (
            accumulate_norm(kind, errors, clamped - codes),
            accumulate_norm(kind, clipped_norms, values - clamped),
        )
        store(residuals, 8 * column, codes)
    for column in range(0, len(residuals), 8):
        (a, b, c, d), (e, f, g, h) = (
            _load_four_residuals(residuals, column),
            _load_four_residuals(residuals, column + 4),
        )
        step_words = pack_fields((a + 128, b + 128, c + 128, d + 128, e + 128, f + 128, g + 128, h + 128), 8)
        store(words, (column >> 2) * stride, step_words)
    clipped_norms = minimum(clipped_norms, MAX_CLIPPED_NORM)
    return (errors + clipped_norms * FLOAT32_MARGIN + 1e-3) * (1 + FLOAT32_MARGIN), clipped_norms


@inline
def deinterleave_words(kind: int, interleaved: Words, lane_index: int, words: Words) -> None:
    """Copy the codes of point `lane_index`, of the eight in `interleaved`, to the contiguous `words`."""
    if kind >= ABS_DIFF_SUM:
        for word in range(len(words)):
            words[unsigned(word)] = interleaved[unsigned(word // 2 * 16 + 2 * lane_index + word % 2)]
    else:
        for word in range(len(words)):
            words[unsigned(word)] = interleaved[unsigned(8 * word + lane_index)]


@inline
def read_point(points: ScaledMatrix, row: int, point: Floats) -> Floats:
    """Write `row` of `points`, with its shift and factor applied, to the start of `point`, and return `point`."""
    values = points.values[unsigned(row)]
    shift, factor = (points.shifts[row], points.factors[row]) if len(points.factors) else (0.0, 1.0)
    for column in range(unsigned(len(values))):
        point[column] = (values[column] - shift) * factor
    return point
