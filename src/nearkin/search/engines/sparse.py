"""The engine for sparse rows.

A reduced distance is the row's reduced norm (its reduced distance from zero), plus the query's, minus a cross term for
each shared column. An inverted index of the columns gives the cross terms without reading any zero. That sum suffers
from cancellation, so it only gives bounds. The remaining candidates get the exact distance: the same terms in the same
order as for dense rows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nearkin.runtime.jit import inline, kernel, noinline_function, signed, unsigned
from nearkin.runtime.parallel import run_blocks
from nearkin.search.distance import TERM_MAXIMUM, TERM_POWER, TERM_SQUARED, DistanceFormula, add_term
from nearkin.search.engines.base import Engine
from nearkin.search.results import Floats, Ints, KnnResult, Matrix, iter_index_batches
from nearkin.search.topk import (
    MAX_APPEND_COUNT,
    CandidateBuffer,
    SortScratch,
    allocate_exact_buffers,
    prune_candidates,
    prune_exact_candidates,
    write_neighbors,
)
from nearkin.simd.math import MAX_POWER_RELATIVE_ERROR
from nearkin.simd.vector import count_trailing_zeros, extract_lane, load8, splat8, store

# Rows plus stored entries that one block of queries may read: tens of milliseconds of work.
BLOCK_ENTRIES = 1 << 24


class CompressedMatrix(NamedTuple):
    """The arrays of a CSR or CSC matrix, named as in SciPy."""

    indptr: Ints
    indices: Matrix
    data: Floats


class SparseIndex(NamedTuple):
    rows: CompressedMatrix
    columns: CompressedMatrix
    norms: Floats  # each row's reduced norm, padded with NaN to a multiple of eight


def _to_compressed(matrix: Matrix) -> CompressedMatrix:
    return CompressedMatrix(
        matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32), np.require(matrix.data, None, ["C", "A", "W"])
    )


class SparseEngine(Engine):
    """Exact search over CSR rows, with CSR queries."""

    name = "sparse"

    def __init__(self, rows: Matrix, formula: DistanceFormula) -> None:
        from scipy.sparse import csr_array

        self.formula, self.shape = formula, rows.shape
        # Only non-empty columns get a posting list, so hashed features with millions of empty columns cost nothing.
        self.used_columns, list_ids = np.unique(rows.indices, return_inverse=True)
        columns = csr_array((rows.data, list_ids, rows.indptr), (self.shape[0], len(self.used_columns) + 1)).tocsc()
        norms = np.full(-(-self.shape[0] // 8) * 8, np.nan)
        self.index = SparseIndex(_to_compressed(rows), _to_compressed(columns), norms)
        _compute_norms(formula, self.index.rows, norms)
        self.tolerance = (np.diff(rows.indptr).max() + 64) * 2.0**-50  # the relative rounding error of a row's sum
        if formula.term == TERM_POWER:
            self.tolerance = self.tolerance * max(1.0, formula.parameter) + MAX_POWER_RELATIVE_ERROR

    def search(self, queries: Matrix, bounds: Floats, result: KnnResult, thread_count: int) -> None:
        compressed, query_norms = _to_compressed(queries), np.empty(len(bounds))
        _compute_norms(self.formula, compressed, query_norms)
        list_ids = np.searchsorted(self.used_columns, queries.indices)
        is_unused = np.append(self.used_columns, -1)[list_ids] != queries.indices
        list_ids[is_unused] = len(self.used_columns)  # the last posting list is empty
        # Chebyshev distance is not a sum, so the estimate bounds nothing and every row gets the exact distance.
        tolerance = (
            2.0 if self.formula.term == TERM_MAXIMUM else self.tolerance + np.diff(queries.indptr).max() * 2.0**-50
        )
        batch = compressed, list_ids, query_norms, bounds

        def process_block(start: int, stop: int) -> None:
            exact, scratch = allocate_exact_buffers(result.rows.shape[1])
            buffers = exact._replace(upper=np.empty_like(exact.lower)), scratch, np.zeros(len(self.index.norms))
            _search_block(self.formula, self.index, tolerance, batch, start, stop, buffers, result)

        entries_per_query = self.shape[0] + len(self.index.rows.data) // 4
        block_size = min(max(BLOCK_ENTRIES // entries_per_query, 1), -(-len(bounds) // thread_count))
        run_blocks(process_block, len(bounds), block_size, thread_count)

    def iter_rows(self, batch_size: int) -> Iterator[tuple[Ints, Matrix]]:
        from scipy.sparse import csr_array

        indptr, indices, data = self.index.rows
        rows = csr_array((data, indices.astype(np.int64), indptr), shape=self.shape)
        for row_indices in iter_index_batches(self.shape[0], batch_size):
            yield row_indices, rows[row_indices]


@inline
def _add_scalar_term(formula: DistanceFormula, reduced: float, difference: float) -> float:
    return float(extract_lane(add_term(formula, splat8(reduced), splat8(difference)), 0))


@kernel
def _compute_norms(formula: DistanceFormula, matrix: CompressedMatrix, norms: Floats) -> None:
    """Write the reduced norm of each row of `matrix` to `norms`."""
    for row in range(len(matrix.indptr) - 1):
        norms[row] = 0.0
        for entry in range(matrix.indptr[row], matrix.indptr[row + 1]):
            norms[row] = _add_scalar_term(formula, norms[row], matrix.data[entry])


@noinline_function
def _compute_distance(
    formula: DistanceFormula, rows: CompressedMatrix, row: int, queries: CompressedMatrix, query: int
) -> float:
    """Return the exact reduced distance between `row` and `query`, over the union of their columns."""
    row_entry, row_stop = rows.indptr[row], rows.indptr[row + 1]
    query_entry, query_stop = queries.indptr[query], queries.indptr[query + 1]
    reduced = splat8(0.0)
    while row_entry < row_stop or query_entry < query_stop:
        row_column = signed(rows.indices[unsigned(row_entry)]) if row_entry < row_stop else 1 << 40
        query_column = signed(queries.indices[unsigned(query_entry)]) if query_entry < query_stop else 1 << 40
        row_value = rows.data[unsigned(row_entry)] if row_column <= query_column else 0.0
        query_value = queries.data[unsigned(query_entry)] if query_column <= row_column else 0.0
        reduced = add_term(formula, reduced, splat8(row_value - query_value))
        row_entry, query_entry = row_entry + (row_column <= query_column), query_entry + (query_column <= row_column)
    return float(extract_lane(reduced, 0))


@inline
def _add_cross_terms(
    formula: DistanceFormula, columns: CompressedMatrix, column: int, value: float, sums: Floats
) -> None:
    """Add the cross term with the query's `value` to `sums`, for each row that has an entry in `column`."""
    query_term = _add_scalar_term(formula, 0.0, value)
    for entry in range(unsigned(columns.indptr[column]), unsigned(columns.indptr[column + 1])):
        row_value = columns.data[entry]
        if formula.term == TERM_SQUARED:
            sums[columns.indices[entry]] += 2 * value * row_value
        else:
            sums[columns.indices[entry]] += _add_scalar_term(formula, query_term, row_value) - _add_scalar_term(
                formula, 0.0, row_value - value
            )


@noinline_function
def _rerank_candidates(
    formula: DistanceFormula,
    rows: CompressedMatrix,
    queries: CompressedMatrix,
    query: int,
    candidates: CandidateBuffer,
    count: int,
) -> None:
    """Replace the bounds of the first `count` candidates with their exact distances."""
    for i in range(count):
        if candidates.lower[i] != candidates.upper[i]:
            candidates.lower[i] = candidates.upper[i] = _compute_distance(
                formula, rows, candidates.rows[i], queries, query
            )


@kernel
def _search_block(
    formula: DistanceFormula,
    index: SparseIndex,
    tolerance: float,
    batch: tuple[CompressedMatrix, Ints, Floats, Floats],
    start: int,
    stop: int,
    buffers: tuple[CandidateBuffer, SortScratch, Floats],
    result: KnnResult,
) -> None:
    """Fill `result` for the queries `start:stop` of `batch`. `tolerance` is the relative error of an estimate."""
    queries, list_ids, query_norms, bounds = batch
    candidates, scratch, cross_terms = buffers
    k = result.rows.shape[1]
    for query in range(start, stop):
        for entry in range(queries.indptr[query], queries.indptr[query + 1]):
            _add_cross_terms(formula, index.columns, list_ids[entry], queries.data[entry], cross_terms)
        count, prune_count, bound = 0, k, bounds[query]
        for first_row in range(0, len(cross_terms), 8):
            norm_sums, cross_sums = load8(index.norms, first_row) + query_norms[query], load8(cross_terms, first_row)
            store(cross_terms, first_row, splat8(0.0))
            estimate, error = norm_sums - cross_sums, (norm_sums + abs(cross_sums)) * tolerance + 1e-290
            mask = estimate - error <= bound
            while mask:
                i = count_trailing_zeros(mask)
                mask &= mask - 1
                candidates.lower[count], candidates.upper[count] = (
                    extract_lane(estimate - error, i),
                    extract_lane(estimate + error, i),
                )
                candidates.rows[count] = first_row + i
                count += 1
            is_last = first_row + 8 == len(cross_terms)
            if count >= prune_count or is_last:
                count, bound = prune_candidates(formula, candidates, count, k, bound)
                if count > 2 * k + MAX_APPEND_COUNT // 2 or is_last:
                    _rerank_candidates(formula, index.rows, queries, query, candidates, count)
                    count, bound = prune_exact_candidates(formula, candidates, count, k, bound, scratch)
                prune_count = count + (k >> 1) + MAX_APPEND_COUNT // 2
        write_neighbors(formula, candidates, count, scratch, result, query)
