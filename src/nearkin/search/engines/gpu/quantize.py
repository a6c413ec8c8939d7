"""Scalar quantization on the device. docs/proofs.md derives the bounds that the statistics give.

A point's residual is `(point - center) * scale`. Its codes are the residual divided by a step and rounded to 8 bits.
For the Euclidean distance, each query and each tile of rows has its own step. For the Manhattan distance, one step
serves all points, and residuals are clipped to its range.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from nearkin.search.distance import ScaledMatrix
from nearkin.search.engines.gpu.device import upload_array
from nearkin.search.engines.quantized.matmul import draw_row_sample, fit_normalization

MAX_CODE = tl.constexpr(127)

# Steps within these limits keep every term of the filter's threshold within float32's range.
MIN_STEP, MAX_STEP = tl.constexpr(2.0**-40), tl.constexpr(2.0**40)

# The fraction of cells that the Manhattan grid clips. A larger one gives a finer step, and looser bounds for outliers.
CLIPPED_FRACTION = 0.001
GRID_SAMPLE_ROWS = 256


class Quantizer(NamedTuple):
    is_euclidean: bool
    column_count: int
    parameters: torch.Tensor  # float64: the scale, the Manhattan step, and then the center

    @property
    def code_width(self) -> int:
        """The bytes of a point's codes: a multiple of the tensor cores' depth."""
        if self.column_count <= 128:
            return max(triton.next_power_of_2(self.column_count), 32)
        return triton.cdiv(self.column_count, 64) * 64


class Points(NamedTuple):
    """`distance.ScaledMatrix` on the device."""

    values: torch.Tensor
    scaling: torch.Tensor | None = None  # float64, points x (shift, factor)


class QuantizedPoints(NamedTuple):
    codes: torch.Tensor  # points x code_width int8 for the Euclidean distance; four uint8 to an int32 otherwise
    # float64, points x (step, norm, error). The norm is of the residual for the Euclidean distance, and of the clipped
    # part for the Manhattan distance. The error is the norm of the rounding errors. Both are in steps.
    statistics: torch.Tensor


def fit_quantizer(rows: ScaledMatrix, is_euclidean: bool, device: torch.device) -> Quantizer:
    center, scale = fit_normalization(rows)
    magnitudes = np.abs(draw_row_sample(rows, GRID_SAMPLE_ROWS) - center) * scale
    step = np.clip(np.quantile(magnitudes, 1 - CLIPPED_FRACTION) / MAX_CODE.value, MIN_STEP.value, MAX_STEP.value)
    return Quantizer(is_euclidean, len(center), upload_array(np.r_[scale, step, center], device))


def quantize_points(
    quantizer: Quantizer, points: Points, order: torch.Tensor | None = None, tile_rows: int | None = None
) -> QuantizedPoints:
    """Quantize `points`, or those at the indices `order`. Each run of `tile_rows` points shares one step, if given."""
    point_count, block_rows = len(points.values if order is None else order), tile_rows or 16
    codes = points.values.new_empty((point_count, quantizer.code_width), dtype=torch.int8)
    statistics = quantizer.parameters.new_empty((point_count, 3))
    _quantize_kernel[(triton.cdiv(point_count, block_rows),)](
        *points,
        order,
        quantizer.parameters,
        codes,
        statistics,
        point_count,
        points.values.shape[1],
        quantizer.column_count,
        quantizer.code_width,
        IS_EUCLIDEAN=quantizer.is_euclidean,
        SHARES_STEP=tile_rows is not None,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=32,
        num_warps=8 if tile_rows else 4,
        enable_fp_fusion=False,
    )
    return QuantizedPoints(codes if quantizer.is_euclidean else codes.view(torch.int32), statistics)


@triton.jit
def _load_residuals(
    row_pointers: tl.tensor,
    scaling: tl.tensor,
    row_indices: tl.tensor,
    parameters: tl.tensor,
    columns: tl.tensor,
    column_count: int,
) -> tl.tensor:
    is_column = (columns < column_count)[None, :]
    values = tl.load(row_pointers[:, None] + columns[None, :], is_column, 0).to(tl.float64)
    if scaling is not None:
        shifts, factors = tl.load(scaling + 2 * row_indices), tl.load(scaling + 2 * row_indices + 1)
        values = (values - shifts[:, None]) * factors[:, None]
    center = tl.load(parameters + 2 + columns[None, :], is_column, 0)
    return tl.where(is_column, (values - center) * tl.load(parameters), 0.0)


@triton.jit(do_not_specialize=["point_count", "row_stride", "column_count"])
def _quantize_kernel(
    values: tl.tensor,
    scaling: tl.tensor,
    order: tl.tensor,
    parameters: tl.tensor,
    codes: tl.tensor,
    statistics: tl.tensor,
    point_count: int,
    row_stride: int,
    column_count: int,
    code_width: int,
    IS_EUCLIDEAN: tl.constexpr,
    SHARES_STEP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    positions = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_point = positions < point_count
    row_indices = tl.where(is_point, positions, 0) if order is None else tl.load(order + positions, is_point, 0)
    row_indices = row_indices.to(tl.int64)
    row_pointers = values + row_indices * row_stride

    steps = tl.zeros((BLOCK_ROWS,), tl.float64)
    if IS_EUCLIDEAN:
        for first_column in range(0, code_width, BLOCK_COLUMNS):
            columns = first_column + tl.arange(0, BLOCK_COLUMNS)
            residuals = _load_residuals(row_pointers, scaling, row_indices, parameters, columns, column_count)
            steps = tl.maximum(steps, tl.max(tl.abs(residuals), 1))
        if SHARES_STEP:
            steps = tl.maximum(steps, tl.max(steps))
        steps = tl.maximum(steps / MAX_CODE, MIN_STEP)
    else:
        steps += tl.load(parameters + 1)

    inverse_steps = (1 / steps)[:, None]
    norms, errors = tl.zeros_like(steps), tl.zeros_like(steps)
    for first_column in range(0, code_width, BLOCK_COLUMNS):
        columns = first_column + tl.arange(0, BLOCK_COLUMNS)
        scaled = _load_residuals(row_pointers, scaling, row_indices, parameters, columns, column_count) * inverse_steps
        clipped = tl.minimum(tl.maximum(scaled, -MAX_CODE), MAX_CODE)
        rounded = tl.floor(clipped + 0.5)
        if IS_EUCLIDEAN:
            norms += tl.sum(scaled * scaled, 1)
            errors += tl.sum((scaled - rounded) * (scaled - rounded), 1)
        else:
            norms += tl.sum(tl.abs(scaled - clipped), 1)
            errors += tl.sum(tl.abs(clipped - rounded), 1)
            rounded += 128
        code_pointers = codes + positions[:, None] * code_width + columns[None, :]
        tl.store(code_pointers, rounded.to(tl.int32).to(tl.int8), is_point[:, None])

    if IS_EUCLIDEAN:
        norms, errors = tl.sqrt(norms), tl.sqrt(errors)
    tl.store(statistics + 3 * positions, steps, is_point)
    tl.store(statistics + 3 * positions + 1, norms, is_point)
    tl.store(statistics + 3 * positions + 2, errors, is_point)
