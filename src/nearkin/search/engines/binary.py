"""The engine for binary rows: Hamming and Jaccard distances by popcount.

Rows are packed 64 columns to a word. A strip of rows is stored word-major, so a vector holds one word of each row.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nearkin.runtime.jit import kernel, unsigned
from nearkin.runtime.parallel import BLOCK_ELEMENTS, run_blocks
from nearkin.search.distance import STRIP_ROWS, ZEROS, DistanceFormula
from nearkin.search.engines.base import Engine
from nearkin.search.results import Floats, Ints, KnnResult, Matrix, iter_index_batches
from nearkin.search.topk import (
    ZERO_COUNTS,
    CandidateBuffer,
    SortScratch,
    allocate_exact_buffers,
    append_strip,
    search_row_blocks,
    start_sequential_scan,
    write_neighbors,
)
from nearkin.simd.math import MAX_BIT_COUNT_WORDS, add_bit_counts, finish_bit_counts
from nearkin.simd.vector import load32, load32_int64, maximum, scalar_min

# A chunk of rows of this size stays in the L2 cache while a block of queries scans it.
CHUNK_BYTES, MAX_BLOCK_QUERIES = 1 << 18, 128


class PackedRows(NamedTuple):
    is_jaccard: bool
    row_count: int
    strips: Ints  # strips x words x STRIP_ROWS
    popcounts: Floats  # per row, for Jaccard


class PackedQueries(NamedTuple):
    words: Ints
    non_binary: Ints  # for Hamming, a bit for each value that is neither 0 nor 1, and so differs from every row
    popcounts: Floats


def _pack_bits(mask: Matrix, row_count: int) -> Ints:
    """Pack the boolean `mask` into `row_count` rows of 64-bit words, padded with zeros."""
    packed = np.packbits(mask, axis=1)
    words = np.zeros((row_count, -(-mask.shape[1] // 64)), np.int64)
    words.view(np.uint8)[: len(packed), : packed.shape[1]] = packed
    return words


def _count_set_bits(words: Ints) -> Floats:
    return np.bitwise_count(words.view(np.uint64)).sum(axis=1, dtype=np.float64)


class BinaryEngine(Engine):
    """Exact Hamming or Jaccard search over bit-packed rows."""

    name = "bits"

    def __init__(self, rows: Matrix, formula: DistanceFormula, is_jaccard: bool, thread_count: int) -> None:
        self.formula, self.column_count, strip_count = formula, rows.shape[1], -(-len(rows) // STRIP_ROWS)
        strips = np.empty((strip_count, -(-self.column_count // 64), STRIP_ROWS), np.int64)
        popcounts = np.zeros(strip_count * STRIP_ROWS)

        def process_block(start: int, stop: int) -> None:
            block = slice(start * STRIP_ROWS, stop * STRIP_ROWS)
            words = _pack_bits(rows[block].astype(bool, copy=False), block.stop - block.start)
            strips[start:stop] = words.reshape(stop - start, STRIP_ROWS, -1).transpose(0, 2, 1)
            if is_jaccard:
                popcounts[block] = _count_set_bits(words)

        run_blocks(process_block, strip_count, 8 * BLOCK_ELEMENTS // (STRIP_ROWS * self.column_count), thread_count)
        self.rows = PackedRows(is_jaccard=is_jaccard, row_count=len(rows), strips=strips, popcounts=popcounts)

    def search(self, queries: Floats, bounds: Floats, result: KnnResult, thread_count: int) -> None:
        strips = self.rows.strips
        chunk_size = CHUNK_BYTES // strips[0].nbytes + 1

        def process_block(start: int, stop: int) -> None:
            block, buffers = queries[start:stop], allocate_exact_buffers(result.rows.shape[1])
            words = _pack_bits(block != 0, len(block))
            non_binary = (block != 0) & (block != 1) & (not self.rows.is_jaccard)
            packed_queries = PackedQueries(words, _pack_bits(non_binary, len(block)), _count_set_bits(words))

            def search_chunk(first_strip: int, bounds: Floats, chunk_result: KnnResult) -> None:
                rows = self.rows._replace(strips=strips[: first_strip + chunk_size])
                _search_strips(self.formula, rows, first_strip, packed_queries, bounds, buffers, chunk_result)

            chunk_starts = range(0, len(strips), chunk_size)
            search_row_blocks(
                search_chunk, chunk_starts, self.formula, bounds[start:stop], result.slice_queries(start, stop)
            )

        run_blocks(process_block, len(queries), min(MAX_BLOCK_QUERIES, -(-len(queries) // thread_count)), thread_count)

    def iter_rows(self, batch_size: int) -> Iterator[tuple[Ints, Floats]]:
        for row_indices in iter_index_batches(self.rows.row_count, batch_size):
            yield row_indices, self.unpack_rows(row_indices).astype(np.float64)

    def unpack_rows(self, row_indices: Ints) -> Matrix:
        """Return the rows at `row_indices`, with one byte per value."""
        words = np.ascontiguousarray(self.rows.strips[row_indices // STRIP_ROWS, :, row_indices % STRIP_ROWS])
        return np.unpackbits(words.view(np.uint8), axis=1, count=self.column_count)


@kernel
def _search_strips(
    formula: DistanceFormula,
    rows: PackedRows,
    first_strip: int,
    queries: PackedQueries,
    bounds: Floats,
    buffers: tuple[CandidateBuffer, SortScratch],
    result: KnnResult,
) -> None:
    """Fill `result` with each query's nearest rows among the strips from `first_strip` on."""
    (candidates, scratch), k, word_count = buffers, result.rows.shape[1], rows.strips.shape[1]
    for query in range(len(bounds)):
        words, non_binary, state = (
            queries.words[query],
            queries.non_binary[query],
            start_sequential_scan(k, bounds[query]),
        )
        for strip in range(first_strip, len(rows.strips)):
            reduced, first_row = load32(ZEROS, 0), strip * STRIP_ROWS
            for start in range(0, word_count, MAX_BIT_COUNT_WORDS):
                counts = load32_int64(ZERO_COUNTS, 0)
                for word in range(start, scalar_min(start + MAX_BIT_COUNT_WORDS, word_count)):
                    xor = load32_int64(rows.strips, (strip * word_count + word) * STRIP_ROWS) ^ words[unsigned(word)]
                    counts = add_bit_counts(counts, xor | non_binary[unsigned(word)])
                reduced += finish_bit_counts(counts)
            if rows.is_jaccard:
                union = (load32(rows.popcounts, first_row) + queries.popcounts[query] + reduced) * 0.5
                reduced = reduced / maximum(union, 1.0)
            state = append_strip(formula, candidates, scratch, k, state, reduced, first_row, rows.row_count - first_row)
        write_neighbors(formula, candidates, state.candidate_count, scratch, result, query)
