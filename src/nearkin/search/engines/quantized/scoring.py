"""The inner loop: score every row of a block for a group of queries, and keep the tiles in which any pair passes.

A pair *passes* if its score is at most the query's threshold. Three levels narrow down the pairs that do:

    score_block             tiles with any pair that passes: the *hits*
    select_passing_vectors  in those, the *score vectors* (one query against one tile) with any row that passes
    mask_passing_rows       in those, a bit for each row that passes
"""

from typing import Any, NamedTuple

import numpy as np

from nearkin.runtime.jit import inline, noinline_function, unsigned
from nearkin.search.engines.quantized.bounds import PASS_ALL_THRESHOLD, SCORING
from nearkin.search.engines.quantized.matmul import Float32Array
from nearkin.search.engines.quantized.quantizer import Block, Codes
from nearkin.search.results import Floats, Ints, Matrix, allocate_aligned
from nearkin.search.topk import MAX_RANK_SORT_SIZE, find_kth_upper_bound
from nearkin.simd.tiles import (
    ABS_DIFF_MAX,
    ABS_DIFF_SUM,
    FLOAT32_DOT,
    INT8_DOT,
    MINIMA_PER_QUERY,
    TILE_QUERIES,
    TILE_ROWS,
    broadcast_query_terms,
    broadcast_row_terms,
    compute_tile_sums,
    load_tile,
    reduce_query_minima,
)
from nearkin.simd.vector import (
    Vector,
    any_less_equal,
    count_set_bits,
    load16_float32,
    maximum,
    minimum,
    multiply_add,
    scalar_min,
    store,
)


class QueryGroup(NamedTuple):
    """The TILE_QUERIES queries that are scored together. Each array has one element per *member*."""

    slots: Ints  # the member's index in its batch
    scorings: Matrix  # records of bounds.SCORING
    a: Float32Array  # the member's terms in a score
    b: Float32Array
    thresholds: Float32Array  # the largest score that passes
    processed_thresholds: Float32Array  # rows with scores up to this have already been made candidates
    row_offsets: Float32Array  # in an all-pairs search, what the member adds to each row's own threshold


class TileHits(NamedTuple):
    """The tiles of a block in which some pair passed. A score vector's ID is `hit * TILE_QUERIES + member`."""

    tiles: Ints  # the tile of each hit
    scores: Float32Array  # score vectors x TILE_ROWS
    minima: Float32Array  # score vectors x MINIMA_PER_QUERY
    vector_ids: Ints  # the selected score vectors
    masks: Ints  # for each of `vector_ids`, a bit for each row that passed
    bucket_minima: Floats  # scratch space of `estimate_kth_score`


def make_query_group() -> QueryGroup:
    a, b, thresholds, processed_thresholds, row_offsets = np.zeros((5, TILE_QUERIES), np.float32)
    slots, scorings = np.zeros(TILE_QUERIES, np.int64), np.zeros(TILE_QUERIES, SCORING)
    return QueryGroup(
        slots=slots,
        scorings=scorings,
        a=a,
        b=b,
        thresholds=thresholds,
        processed_thresholds=processed_thresholds,
        row_offsets=row_offsets,
    )


def make_tile_hits(tile_count: int) -> TileHits:
    vector_count = tile_count * TILE_QUERIES
    return TileHits(
        tiles=np.empty(tile_count, np.int64),
        scores=allocate_aligned((vector_count, TILE_ROWS), np.float32),
        minima=allocate_aligned((vector_count, MINIMA_PER_QUERY), np.float32),
        vector_ids=np.empty(vector_count + 1, np.int64),
        masks=np.empty(vector_count + 1, np.int64),
        bucket_minima=np.empty(tile_count * MINIMA_PER_QUERY + MAX_RANK_SORT_SIZE),
    )


@inline
def _score_tile(kind: int, codes: Codes, tile: int, words: Matrix, slots: Any, group: QueryGroup) -> Vector:
    """Return the scores of all pairs of a row in `tile` and a query in `slots`, by the formulas in bounds.py."""
    if kind == INT8_DOT:  # Each branch passes a constant, from which its instructions are generated.
        sums = compute_tile_sums(INT8_DOT, codes.tiles, tile, words, slots, codes.column_count)
    elif kind == FLOAT32_DOT:
        sums = compute_tile_sums(FLOAT32_DOT, codes.tiles, tile, words, slots, codes.column_count)
    elif kind == ABS_DIFF_SUM:
        sums = compute_tile_sums(ABS_DIFF_SUM, codes.tiles, tile, words, slots, codes.column_count)
    else:
        sums = compute_tile_sums(ABS_DIFF_MAX, codes.tiles, tile, words, slots, codes.column_count)
    u = broadcast_row_terms(load_tile(codes.terms, 2 * tile * TILE_ROWS), slots)
    v = broadcast_row_terms(load_tile(codes.terms, (2 * tile + 1) * TILE_ROWS), slots)
    a = broadcast_query_terms(group.a, sums, slots)
    if kind == ABS_DIFF_SUM:
        return u + (sums + abs(v - a))
    if kind == ABS_DIFF_MAX:
        return u + maximum(sums, abs(v - a))
    return multiply_add(multiply_add(sums, a, broadcast_query_terms(group.b, sums, slots)), v, u)


@noinline_function
def score_block(
    codes: Codes,
    block: Block,
    words: Matrix,
    slots: Any,
    group: QueryGroup,
    row_thresholds: Float32Array,
    hits: TileHits,
) -> int:
    """Score `block` for the tuple of queries `slots`, whose codes are `words[slots]`. Return the number of hits."""
    hit_count = 0
    for tile in range(block.start // TILE_ROWS, block.stop // TILE_ROWS):
        scores = _score_tile(codes.kind, codes, tile, words, slots, group)
        min_scores = reduce_query_minima(scores)
        is_hit = any_less_equal(min_scores, broadcast_query_terms(group.thresholds, min_scores, slots))
        if len(row_thresholds):  # In an all-pairs search, a pair may also pass the row's threshold.
            margins = reduce_query_minima(
                scores - broadcast_row_terms(load_tile(row_thresholds, tile * TILE_ROWS), slots)
            )
            is_hit |= any_less_equal(margins, broadcast_query_terms(group.row_offsets, margins, slots))
        if is_hit:
            hits.tiles[unsigned(hit_count)] = tile
            store(hits.scores, hit_count * TILE_QUERIES * TILE_ROWS, scores)
            store(hits.minima, hit_count * TILE_QUERIES * MINIMA_PER_QUERY, min_scores)
            hit_count += 1
    return hit_count


@inline
def _load_vector_minima(hits: TileHits, vector_id: int) -> Vector:
    return load16_float32(hits.minima, vector_id * MINIMA_PER_QUERY)


@noinline_function
def select_passing_vectors(hits: TileHits, hit_count: int, group: QueryGroup) -> tuple[int, int]:
    """Write the score vectors in which some row passes to `hits.vector_ids`.

    Return their number, and a lower bound on the number of pairs that pass.
    """
    vector_count = pass_count = 0
    for hit in range(hit_count):
        for member in range(TILE_QUERIES):
            vector_id = hit * TILE_QUERIES + member
            mask = _load_vector_minima(hits, vector_id) <= group.thresholds[member]
            hits.vector_ids[unsigned(vector_count)] = vector_id
            vector_count, pass_count = vector_count + (mask != 0), pass_count + count_set_bits(mask)
    return vector_count, pass_count


@inline
def mask_passing_rows(hits: TileHits, vector_count: int, group: QueryGroup) -> int:
    """Set `hits.masks` to the unprocessed rows that pass, and drop score vectors with none. Return how many remain."""
    mask_count = 0
    for entry in range(unsigned(vector_count)):
        vector_id = hits.vector_ids[entry]
        scores, member = load_tile(hits.scores, vector_id * TILE_ROWS), unsigned(vector_id) % unsigned(TILE_QUERIES)
        mask = (scores <= group.thresholds[member]) & ~(scores <= group.processed_thresholds[member])
        hits.vector_ids[unsigned(mask_count)], hits.masks[unsigned(mask_count)] = vector_id, mask
        mask_count += mask != 0
    return mask_count


@inline
def mask_reverse_pairs(hits: TileHits, hit_count: int, group: QueryGroup, row_thresholds: Float32Array) -> int:
    """Select and mask the score vectors in which the query passes some row's own threshold. Return their number."""
    mask_count = 0
    for hit in range(hit_count):
        thresholds = load_tile(row_thresholds, hits.tiles[unsigned(hit)] * TILE_ROWS)
        for member in range(TILE_QUERIES):
            vector_id = hit * TILE_QUERIES + member
            mask = load_tile(hits.scores, vector_id * TILE_ROWS) - thresholds <= group.row_offsets[member]
            hits.vector_ids[unsigned(mask_count)], hits.masks[unsigned(mask_count)] = vector_id, mask
            mask_count += mask != 0
    return mask_count


@noinline_function
def estimate_kth_score(hits: TileHits, hit_count: int, member: int, k: int) -> float:
    """Return a close upper bound on the k-th smallest score of `member`.

    The rows are distributed over a few times k buckets. The k best rows then mostly lie in different ones, so the k-th
    smallest of the buckets' minima is close to the k-th smallest score.
    """
    stride = scalar_min(
        MAX_RANK_SORT_SIZE // MINIMA_PER_QUERY if 2 * k <= MAX_RANK_SORT_SIZE else 3 * k // MINIMA_PER_QUERY, hit_count
    )
    for first_hit in range(stride):
        min_scores = _load_vector_minima(hits, first_hit * TILE_QUERIES + member)
        for hit in range(first_hit + stride, hit_count, stride):
            min_scores = minimum(min_scores, _load_vector_minima(hits, hit * TILE_QUERIES + member))
        store(hits.bucket_minima, first_hit * MINIMA_PER_QUERY, min_scores)
    return find_kth_upper_bound(hits.bucket_minima, stride * MINIMA_PER_QUERY, k, PASS_ALL_THRESHOLD)
