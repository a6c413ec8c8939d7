"""Validation and conversion of rows, queries and arguments. It runs once, at the entry point."""

import sys
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from nearkin.runtime.parallel import run_row_blocks
from nearkin.search.results import Matrix

# Squared differences, summed over the columns, must fit float64.
MAX_VALUE = 1e150

# The engines store row indices in 32 bits.
MAX_ROWS = 2**31 - 2**16

# From this many columns, loading a row costs more than computing its distance, so trying uint8 storage is worthwhile.
MIN_UINT8_COLUMNS = 256


def is_sparse(matrix: Any) -> bool:
    """Return whether `matrix` is a SciPy sparse matrix or array."""
    sparse = sys.modules.get("scipy.sparse")  # slow to import, and already loaded if the caller has a sparse matrix
    return sparse is not None and bool(sparse.issparse(matrix))


def convert_to_numpy(data: Any) -> Any:
    """Convert a PyTorch tensor on any device, or a masked array, to a NumPy array. Return other `data` unchanged.

    Masked elements become missing values.
    """
    if isinstance(data, np.ma.MaskedArray) and not data.dtype.names:
        return np.where(data.mask, _get_missing_value(data.dtype), data.data) if data.mask.any() else data.data
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(data, torch.Tensor):
        return data
    return (data.float() if data.dtype == torch.bfloat16 else data).numpy(force=True)


def _get_missing_value(dtype: np.dtype) -> Any:
    """Return NaN or NaT if `dtype` supports one, and otherwise None."""
    return np.array("NaT" if dtype.kind in "mM" else np.nan, dtype) if dtype.kind in "fcmM" else None


def as_matrix(data: Any, name: str, thread_count: int, allow_nan: bool = False) -> Matrix:
    """Return `data` as a 2D matrix of finite numbers. A dense result may alias `data`; a sparse one is a copy."""
    try:
        matrix: Matrix = data if is_sparse(data) else np.asarray(convert_to_numpy(data))
        if matrix.dtype.kind not in "buifc":
            matrix = matrix.astype(np.float64, casting="unsafe" if matrix.dtype.kind == "O" else "same_kind")
    except (TypeError, ValueError) as error:
        raise ValueError(f"The {name} must be a table of numbers, with rows of equal length: {error}") from None
    if matrix.dtype.kind == "c":
        raise ValueError(f"The {name} contain complex numbers; pass the real and imaginary parts as separate columns")
    if matrix.ndim != 2:
        raise ValueError(
            f"The {name} must have two dimensions, rows by columns, not shape {matrix.shape}; "
            "use reshape(1, -1) for one row or reshape(-1, 1) for one column"
        )
    if is_sparse(matrix):
        matrix = as_csr(matrix)
    values = matrix.data[:, None] if is_sparse(matrix) else matrix
    if values.dtype.kind == "f" and values.size:
        run_row_blocks(
            lambda start, stop: _check_range(values[start:stop], matrix, name, allow_nan), values.shape, thread_count
        )
    return matrix


def _check_range(block: Matrix, matrix: Matrix, name: str, allow_nan: bool) -> None:
    """If `block` has a value beyond MAX_VALUE, raise a ValueError that locates the first such value in `matrix`."""
    if allow_nan:
        block = np.where(np.isnan(block), 0, block)
    if float(block.min()) >= -MAX_VALUE and float(block.max()) <= MAX_VALUE:
        return
    values = matrix.data if is_sparse(matrix) else matrix
    index = int(np.argmin((np.abs(values) <= np.float64(MAX_VALUE)) | (np.isnan(values) & allow_nan)))
    row, column = (
        (axis[index] for axis in matrix.tocoo().coords) if is_sparse(matrix) else divmod(index, block.shape[1])
    )
    value = values.flat[index]
    if np.isfinite(value):
        raise ValueError(
            f"The {name} contain {value:g} at row {row}, column {column}; scale them to within {MAX_VALUE:g}"
        )
    label = "NaN" if np.isnan(value) else "infinity"
    raise ValueError(f"The {name} contain {label} at row {row}, column {column}; impute or drop such values first")


def check_neighbor_count(k: Any, row_count: int, exclude_self: bool) -> int:
    """Return `k` as an int, after checking that each query has that many possible neighbors."""
    if not isinstance(k, int | np.integer) or isinstance(k, bool) or k < 1:
        raise ValueError(f"k must be an integer of at least 1, not {k!r}")
    if k > (max_k := row_count - exclude_self):
        raise ValueError(f"k={k} is above the number of {'other ' * exclude_self}rows, {max_k}; lower k")
    return int(k)


def check_recall(recall: Any) -> float:
    """Return `recall` as a float in (0, 1]. None means 1."""
    if recall is not None and (not isinstance(recall, Real) or isinstance(recall, bool) or not 0 < float(recall) <= 1):
        raise ValueError(f"recall must be above 0 and at most 1, such as 0.95, or None for exact; not {recall!r}")
    return 1.0 if recall is None else float(recall)


def as_row_numbers(rows: Any) -> Matrix:
    """Return `rows`, one row number or several, as a sorted array without duplicates."""
    numbers = np.asarray(list(rows) if isinstance(rows, set | frozenset) else rows)
    if numbers.size and numbers.dtype.kind not in "iu":
        raise ValueError(f"rows must be integer row numbers, not {numbers.dtype}; for a mask, use np.flatnonzero")
    return np.unique(numbers.astype(np.int64))


def as_csr(matrix: Matrix) -> Matrix:
    """Return a float64 CSR copy of `matrix` with sorted indices, no duplicate entries and no explicit zeros."""
    from scipy.sparse import csr_array

    matrix = csr_array(matrix, dtype=np.float64, copy=True)
    matrix.check_format(full_check=True)  # The kernels do not check bounds.
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def stack_rows(blocks: Sequence[Matrix]) -> Matrix:
    """Stack `blocks` vertically. The result is sparse if the first block is."""
    if len(blocks) == 1:
        return blocks[0]
    if not is_sparse(blocks[0]):
        return np.concatenate([block.toarray() if is_sparse(block) else block for block in blocks])
    from scipy.sparse import vstack

    return vstack([*map(type(blocks[0]), blocks)], format="csr")


def get_storage_dtype(rows: Matrix) -> type:
    """Return the narrowest dtype that the kernels support (uint8, float32, float64) that stores `rows` losslessly."""
    if np.can_cast(rows.dtype, np.uint8):
        return np.uint8
    if np.can_cast(rows.dtype, np.float32):
        return np.float32
    fits_float32 = rows.dtype.kind in "iu" and max(-int(rows.min()), int(rows.max())) <= 2**24
    return np.float32 if fits_float32 else np.float64


def copy_for_storage(rows: Matrix, thread_count: int) -> Matrix:
    """Copy `rows` for storage. Wide rows of integers from 0 to 255, such as images, become uint8 to save bandwidth."""
    is_wide = rows.shape[1] >= MIN_UINT8_COLUMNS
    may_fit_uint8 = is_wide and rows.dtype != np.uint8 and _try_cast_to_uint8(rows[:16], 1) is not None
    if may_fit_uint8 and (copy := _try_cast_to_uint8(rows, thread_count)) is not None:
        return copy
    copy = np.empty(rows.shape, get_storage_dtype(rows))
    run_row_blocks(
        lambda start, stop: np.copyto(copy[start:stop], rows[start:stop], "unsafe"), rows.shape, thread_count
    )
    return copy


def _try_cast_to_uint8(rows: Matrix, thread_count: int) -> Matrix | None:
    """Return a uint8 copy of `rows`, or None if the cast would change a value."""
    copy, is_lossless = np.empty(rows.shape, np.uint8), []

    def process_block(start: int, stop: int) -> None:
        with np.errstate(invalid="ignore"):
            copy[start:stop] = rows[start:stop]
        is_lossless.append(np.array_equal(copy[start:stop], rows[start:stop]))

    run_row_blocks(process_block, rows.shape, thread_count)
    return copy if all(is_lossless) else None
