"""The result types of a search, and the array types and index operations that they are built from."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Matrix = Any  # rows by columns: a NumPy array of uint8, float32 or float64, or a SciPy CSR array

NO_ROW = -1

# The initial bound of a query. It is finite, so that infinity can mark a row that no bound accepts.
UNBOUNDED = float(np.finfo(np.float64).max)


class KnnResult(NamedTuple):
    """The k nearest rows of each query, ordered by (distance, row). Unused slots hold infinity and NO_ROW."""

    distances: Floats
    rows: Ints

    @classmethod
    def empty(cls, query_count: int, k: int) -> Self:
        """Allocate an uninitialized result."""
        return cls(np.empty((query_count, k)), np.empty((query_count, k), np.int64))

    @classmethod
    def create_unfilled(cls, query_count: int, k: int) -> Self:
        """Allocate a result in which every slot is unused."""
        return cls(np.full((query_count, k), np.inf), np.full((query_count, k), NO_ROW))

    def slice_queries(self, start: int, stop: int) -> "KnnResult":
        """Return a view of queries `start:stop`."""
        return KnnResult(self.distances[start:stop], self.rows[start:stop])

    def take(self, query_indices: Ints) -> "KnnResult":
        """Return a copy of the queries `query_indices`."""
        return KnnResult(self.distances[query_indices], self.rows[query_indices])


class Within(NamedTuple):
    """The rows within a radius of each query, ordered by (distance, row), in CSR layout.

    The neighbors of query i are the slice `starts[i]:starts[i + 1]` of `distances` and `rows`.
    """

    starts: Ints
    distances: Floats
    rows: Ints


def allocate_aligned(shape: tuple[int, ...], dtype: type) -> Matrix:
    """Allocate an uninitialized array that starts on a cache line, so that no vector load spans two lines."""
    size = math.prod(shape)
    buffer: Matrix = np.empty(size + 16, dtype)
    start = -buffer.ctypes.data % 64 // buffer.itemsize
    return buffer[start : start + size].reshape(shape)


def iter_batches(array: Matrix, batch_size: int) -> Iterator[Matrix]:
    """Yield views of `array`, in batches of `batch_size` along its first axis."""
    return (array[start : start + batch_size] for start in range(0, len(array), batch_size))


def iter_index_batches(count: int, batch_size: int) -> Iterator[Ints]:
    """Yield the indices below `count`, in batches of `batch_size`."""
    return (np.arange(start, min(start + batch_size, count)) for start in range(0, count, batch_size))


def concatenate_ranges(starts: Ints, sizes: Ints) -> Ints:
    """Concatenate `arange(start, start + size)` for each pair of `starts` and `sizes`."""
    return np.arange(sizes.sum()) + np.repeat(starts + sizes - np.cumsum(sizes), sizes)


def find_in_sorted(values: Matrix, sorted_values: Matrix) -> tuple[Ints, Matrix]:
    """Return the index of each of `values` in `sorted_values`, and a mask of those that are present."""
    indices = np.searchsorted(sorted_values, values).clip(max=len(sorted_values) - 1)
    return indices, sorted_values[indices] == values
