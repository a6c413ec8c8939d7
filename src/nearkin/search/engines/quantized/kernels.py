"""Scan the codes for a batch of queries. The entry point is `scan_blocks`.

for each block:                                                     _scan_block
    select the queries that cannot skip it, and encode them         _select_active_queries
    for each group of TILE_QUERIES of those:
        convert each query's bound to a score threshold             _load_query_group
        score the block, and keep the tiles in which a row passes   scoring.score_block
        append those rows to the query's candidates                 _collect_candidates
        tighten the bound once enough have accumulated              _prune_candidates
rerank the remaining candidates, and write the k nearest
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nearkin.runtime.jit import inline, kernel, noinline_function, signed, unsigned
from nearkin.search.distance import ScaledMatrix
from nearkin.search.engines.quantized.bounds import (
    PASS_ALL_THRESHOLD,
    BoundTransform,
    bound_filter_distance,
    bound_reduced_distance,
    can_skip_block,
    get_score_unit,
    set_bound,
    set_scoring,
    to_score_threshold,
)
from nearkin.search.engines.quantized.matmul import Float32Array
from nearkin.search.engines.quantized.quantizer import (
    MAX_SCALE,
    QUERY,
    Block,
    Codes,
    EncodingScratch,
    Words,
    compute_residuals,
    deinterleave_words,
    quantize_on_grid,
    quantize_scaled,
    read_point,
)
from nearkin.search.engines.quantized.rerank import Reranker, can_rank_by_lower_bounds, rerank_candidates
from nearkin.search.engines.quantized.scoring import (
    QueryGroup,
    TileHits,
    estimate_kth_score,
    mask_passing_rows,
    mask_reverse_pairs,
    score_block,
    select_passing_vectors,
)
from nearkin.search.results import Floats, Ints, KnnResult, Matrix
from nearkin.search.topk import CandidateBuffer, advance_to_next_bit, prune_candidates, write_neighbors
from nearkin.simd.tiles import ABS_DIFF_SUM, TILE_QUERIES, TILE_ROWS, load_tile_slots
from nearkin.simd.vector import Vector, count_trailing_zeros, extract_lane, scalar_max, scalar_min

# What a scan does after its last block: nothing; tighten every bound; rerank and write the result; or write the lower
# bounds as estimated distances where they are comparable, and rerank otherwise.
NO_FINAL_STEP, TIGHTEN_BOUNDS, WRITE_EXACT, WRITE_ESTIMATES = range(4)

# A scan returns after this many products of codes, a few milliseconds, so that Ctrl-C is handled.
MAX_PRODUCTS_PER_CALL = 1 << 30

# Costs in products of codes: the overhead of scoring one pair, and one column of a reranked row.
PAIR_COST, RERANK_COST = 12, 36

# A scan returns FAILED once more than one in QUERIES_PER_FAILURE of its queries have exceeded their rerank budget.
FAILED, QUERIES_PER_FAILURE = -1, 16

# Above this many times k passing rows per query in one block, selecting the best first costs less than appending all.
BEST_FIRST_FACTOR = 3

# Unused entries at the end of a candidate buffer, so that whole vectors can be read and written past its count.
BUFFER_PADDING = 8

NO_THRESHOLDS = np.empty(0, np.float32)

# Per batch: the rows reranked, and the queries that exceeded their rerank budget.
COUNTERS = np.dtype([("reranked", np.int64), ("failed", np.int64)])


class RerankBudget(NamedTuple):
    """The number of rows that a query may rerank before a finer filter would have been faster."""

    initial: float
    per_scanned_row: float


UNLIMITED_BUDGET = RerankBudget(initial=np.inf, per_scanned_row=0.0)


class Queries(NamedTuple):
    """All queries of a search, indexed by `query_index`."""

    values: Floats  # empty if the queries are the indexed rows themselves
    points: ScaledMatrix  # `values`, after the filter's projection if it has one
    nearest_partition: NDArray[np.uint8]
    bounds: Floats
    projection_errors: Floats  # empty without a projection
    result: KnnResult


class ListProbes(NamedTuple):
    """The slots of the queries that probe each inverted list. List i has `slots[starts[i]:starts[i + 1]]`."""

    starts: Ints
    slots: Ints

    @classmethod
    def from_list_ids(cls, list_ids: Ints, nlist: int) -> Self:
        """Invert `list_ids`, of shape (slots, nprobe)."""
        flat_ids = list_ids.astype(np.uint16).ravel()  # NumPy uses radix sort for 16 bits.
        starts = np.append(0, np.bincount(flat_ids, minlength=nlist).cumsum())
        return cls(starts, np.argsort(flat_ids, kind="stable") // list_ids.shape[1])


class QueryBatch(NamedTuple):
    """Queries that scan each block together. A query's index in these arrays is its *slot*."""

    states: Matrix  # records of bounds.QUERY_STATE
    words: Words  # each query's codes
    candidates: CandidateBuffer  # slots x capacity
    probes: ListProbes = ListProbes(np.arange(0), np.arange(0))  # empty if every query scans every list


class Worker(NamedTuple):
    """One thread's inputs and scratch space."""

    codes: Codes
    transform: BoundTransform
    rerank_budget: RerankBudget
    reranker: Reranker
    group: QueryGroup
    hits: TileHits
    active_slots: Ints  # the queries that cannot skip the current block
    unencoded_slots: Ints  # those that have no codes for its partition yet
    point: Floats  # scratch space for one row
    encoding_scratch: EncodingScratch
    counters: Matrix  # one record of COUNTERS


class SymmetricPairState(NamedTuple):
    """The indexed rows as queries, when each pair is scored once for both. A row's slot is its position."""

    batch: QueryBatch
    thresholds: Float32Array  # empty if the scanned rows collect no candidates


class ScanTask(NamedTuple):
    """The work of one call of `scan_blocks`."""

    start: int  # block indices
    stop: int
    is_new_batch: bool  # the batch's states hold only `query_index` so far
    in_nearest_partition: bool  # whether a query scans the blocks of its nearest partition, or those of all others
    final_step: int


@kernel
def scan_blocks(
    worker: Worker, queries: Queries, batch: QueryBatch, task: ScanTask, pair_state: SymmetricPairState
) -> int:
    """Scan the blocks of `task` for `batch`. Return the first block that is left for another call, or FAILED."""
    reranker, cost = worker.reranker, 0
    if task.is_new_batch:
        _initialize_batch(worker, queries, batch)
    for block_index in range(task.start, task.stop):
        if cost > MAX_PRODUCTS_PER_CALL:
            return block_index
        block, reranked_before = worker.codes.layout.blocks[block_index], worker.counters[0].reranked
        active_count = _scan_block(worker, queries, batch, block, task.in_nearest_partition, pair_state)
        if active_count == FAILED:
            return FAILED
        cost += active_count * (block.stop - block.start) * (worker.codes.column_count + PAIR_COST)
        cost += (worker.counters[0].reranked - reranked_before) * (len(worker.point) + PAIR_COST) * RERANK_COST
    for slot in range(0 if task.final_step == NO_FINAL_STEP else len(batch.states)):
        query, candidates = batch.states[slot], _get_candidates(batch, slot)
        _prune_candidates(worker, queries, batch, slot, task.final_step == WRITE_EXACT)
        if task.final_step == WRITE_ESTIMATES and not can_rank_by_lower_bounds(candidates, query.candidate_count):
            _prune_candidates(worker, queries, batch, slot, True)
        if task.final_step >= WRITE_EXACT:
            write_neighbors(
                reranker.formula, candidates, query.candidate_count, reranker.scratch, queries.result, query.query_index
            )
    return task.stop


@inline
def _initialize_batch(worker: Worker, queries: Queries, batch: QueryBatch) -> None:
    worker.counters[0].reranked = worker.counters[0].failed = 0
    for slot in range(len(batch.states)):
        query = batch.states[slot]
        query.nearest_partition, query.partition = queries.nearest_partition[query.query_index], -1
        query.candidate_count, query.prune_at_count, query.rerank_budget = (
            0,
            worker.reranker.k,
            worker.rerank_budget.initial,
        )
        query.projection_error = queries.projection_errors[query.query_index] if len(queries.projection_errors) else 0.0
        set_bound(worker.transform, query, queries.bounds[query.query_index])


@inline
def _scan_block(
    worker: Worker,
    queries: Queries,
    batch: QueryBatch,
    block: Block,
    in_nearest_partition: bool,
    pair_state: SymmetricPairState,
) -> int:
    """Scan `block` for the queries of `batch` that cannot skip it. Return their number, or FAILED."""
    codes, group, hits, is_symmetric = worker.codes, worker.group, worker.hits, len(pair_state.thresholds) > 0
    max_row_bound = _update_row_thresholds(worker, pair_state, block) if is_symmetric else 0.0
    active_count = _select_active_queries(worker, queries, batch, block, in_nearest_partition, max_row_bound)
    for start in range(0, active_count, TILE_QUERIES):
        member_count = scalar_min(TILE_QUERIES, active_count - start)
        _load_query_group(worker, batch, block, worker.active_slots[start : start + member_count])
        if member_count == 1:  # The length of the tuple selects a tile that is compiled for one query.
            hit_count = score_block(codes, block, batch.words, (group.slots[0],), group, pair_state.thresholds, hits)
        else:
            hit_count = score_block(
                codes, block, batch.words, load_tile_slots(group.slots, 0), group, pair_state.thresholds, hits
            )
        if hit_count:
            _collect_candidates(worker, queries, batch, member_count, hit_count, pair_state)
        if is_symmetric:
            mask_count = mask_reverse_pairs(hits, hit_count, group, pair_state.thresholds)
            _append_masked_pairs(worker, queries, batch, mask_count, pair_state, True)
        if worker.counters[0].failed * QUERIES_PER_FAILURE > len(batch.states):
            return FAILED
    return active_count


@inline
def _update_row_thresholds(worker: Worker, pair_state: SymmetricPairState, block: Block) -> float:
    """Recompute `pair_state.thresholds` for the rows of `block`. Return the largest `filter_bound` among those rows."""
    unit, max_row_bound = get_score_unit(worker.codes.kind, block), 0.0
    for position in range(block.start, block.stop):
        filter_bound = pair_state.batch.states[position].filter_bound
        pair_state.thresholds[position], max_row_bound = (
            to_score_threshold(filter_bound, unit),
            scalar_max(max_row_bound, filter_bound),
        )
    return max_row_bound


@noinline_function
def _select_active_queries(
    worker: Worker, queries: Queries, batch: QueryBatch, block: Block, in_nearest_partition: bool, max_row_bound: float
) -> int:
    """Write the queries that cannot skip `block` to `worker.active_slots`, and encode them. Return their number.

    A query is also active if it may be within the filter distance `max_row_bound` of some row of the block.
    """
    kind, active, unencoded, active_count, unencoded_count = (
        worker.codes.kind,
        worker.active_slots,
        worker.unencoded_slots,
        0,
        0,
    )
    (starts, probing_slots), is_ivf = batch.probes, len(batch.probes.starts) > 0
    start, stop = (starts[block.list_id], starts[block.list_id + 1]) if is_ivf else (0, len(batch.states))
    for index in range(start, stop):
        slot = probing_slots[unsigned(index)] if is_ivf else index
        query = batch.states[unsigned(slot)]
        if not is_ivf and (query.nearest_partition == block.partition) != in_nearest_partition:
            continue
        has_norm, filter_bound = query.partition == block.partition, scalar_max(query.filter_bound, max_row_bound)
        is_too_far = can_skip_block(kind, worker.transform, query.residual_norm, block, filter_bound)
        is_active = not (has_norm & is_too_far)
        # Branchless append: always write the slot, and advance a count only if the slot belongs in that array.
        active[unsigned(active_count)] = unencoded[unsigned(unencoded_count)] = slot
        active_count, unencoded_count = (
            active_count + is_active,
            unencoded_count + (is_active & (not (has_norm & (query.is_encoded != 0)))),
        )
    for offset in range(0, unencoded_count, 8):
        _compute_query_residuals(
            worker, queries, batch, block, unencoded[offset : scalar_min(offset + 8, unencoded_count)], max_row_bound
        )
    if unencoded_count:  # Repeat the test, now that every query has its residual norm for this partition.
        previous_count, active_count = active_count, 0
        for slot in active[:previous_count]:
            query, active[unsigned(active_count)] = batch.states[unsigned(slot)], slot
            active_count += not can_skip_block(
                kind, worker.transform, query.residual_norm, block, scalar_max(query.filter_bound, max_row_bound)
            )
    return active_count


@inline
def _compute_query_residuals(
    worker: Worker, queries: Queries, batch: QueryBatch, block: Block, slots: Ints, max_row_bound: float
) -> None:
    """Compute the residuals of up to eight `slots` for the partition of `block`. Encode them unless all can skip it."""
    kind, scratch, center = worker.codes.kind, worker.encoding_scratch, worker.codes.layout.centers[block.partition]
    for lane_index in range(8):
        scratch.row_indices[lane_index] = batch.states[
            unsigned(slots[scalar_min(lane_index, len(slots) - 1)])
        ].query_index
    if len(queries.values):
        norms = compute_residuals(kind, queries.points, center, scratch)
    else:
        norms = compute_residuals(kind, worker.reranker.rows, center, scratch)
    is_any_active = False
    for lane_index in range(len(slots)):
        query = batch.states[unsigned(slots[lane_index])]
        query.partition, query.residual_norm, query.is_encoded = block.partition, extract_lane(norms, lane_index), False
        is_any_active |= not can_skip_block(
            kind, worker.transform, query.residual_norm, block, scalar_max(query.filter_bound, max_row_bound)
        )
    if is_any_active:
        _encode_queries(kind, block, scratch, norms, batch.states, batch.words, slots)


@inline
def _encode_queries(
    kind: int, block: Block, scratch: EncodingScratch, norms: Vector, states: Matrix, words: Words, slots: Ints
) -> None:
    """Encode up to eight queries from `scratch.residuals` into `words[slots]` and `states[slots]`."""
    scales = clipped_norms = norms  # Placeholders: each kind overwrites the one that it uses.
    if kind >= ABS_DIFF_SUM:
        errors, clipped_norms = quantize_on_grid(kind, scratch.residuals, block.grid_step, scratch.words, 8)
    else:
        scales, errors = quantize_scaled(kind, QUERY, scratch.residuals, norms, MAX_SCALE, scratch.words, 8)
    for lane_index in range(len(slots)):
        query = states[slots[lane_index]]
        query.scale, query.quantization_error, query.clipped_norm = (
            extract_lane(scales, lane_index),
            extract_lane(errors, lane_index),
            extract_lane(clipped_norms, lane_index),
        )
        query.is_encoded = True
        deinterleave_words(kind, scratch.words, lane_index, words[slots[lane_index]])


@inline
def _load_query_group(worker: Worker, batch: QueryBatch, block: Block, slots: Ints) -> None:
    """Fill `worker.group` from `slots`. Padding repeats the last slot, with NaN thresholds that nothing passes."""
    group = worker.group
    for member in range(TILE_QUERIES):
        group.slots[member] = slots[unsigned(scalar_min(member, len(slots) - 1))]
        query, scoring = batch.states[unsigned(group.slots[member])], group.scorings[member]
        set_scoring(scoring, worker.codes.kind, worker.transform, query, block)
        group.a[member], group.b[member], group.processed_thresholds[member] = scoring.a, scoring.b, -np.inf
        is_valid = member < len(slots)
        query.rerank_budget += is_valid * worker.rerank_budget.per_scanned_row * (block.stop - block.start)
        group.thresholds[member] = (
            to_score_threshold(query.filter_bound - scoring.lower_offset, scoring.unit) if is_valid else np.nan
        )
        group.row_offsets[member] = to_score_threshold(-scoring.lower_offset, scoring.unit) if is_valid else np.nan


@inline
def _collect_candidates(
    worker: Worker,
    queries: Queries,
    batch: QueryBatch,
    member_count: int,
    hit_count: int,
    pair_state: SymmetricPairState,
) -> None:
    """Append the rows that passed in `worker.hits` to the candidates of `worker.group`.

    If many passed, as in the first block, about k of the best are appended first. The bounds that they give then filter
    the rest in a second pass.
    """
    group, hits, k = worker.group, worker.hits, worker.reranker.k
    is_best_first = group.thresholds[0] > PASS_ALL_THRESHOLD / 2
    if not is_best_first:
        vector_count, pass_count = select_passing_vectors(hits, hit_count, group)
        is_best_first = pass_count > member_count * (BEST_FIRST_FACTOR * k + 8)
    if is_best_first:
        for member in range(member_count):
            group.thresholds[member] = scalar_min(
                group.thresholds[member], estimate_kth_score(hits, hit_count, member, k)
            )
        vector_count, pass_count = select_passing_vectors(hits, hit_count, group)
    while True:
        _append_masked_pairs(worker, queries, batch, mask_passing_rows(hits, vector_count, group), pair_state, False)
        for slot in group.slots[:member_count]:
            if batch.states[unsigned(slot)].candidate_count >= batch.states[unsigned(slot)].prune_at_count:
                _prune_candidates(worker, queries, batch, slot, False)
        if not is_best_first:
            return
        for member in range(member_count):
            query, scoring = batch.states[group.slots[member]], group.scorings[member]
            group.processed_thresholds[member] = group.thresholds[member]
            group.thresholds[member] = to_score_threshold(query.filter_bound - scoring.lower_offset, scoring.unit)
        is_best_first, (vector_count, pass_count) = False, select_passing_vectors(hits, hit_count, group)


@noinline_function
def _append_masked_pairs(
    worker: Worker,
    queries: Queries,
    batch: QueryBatch,
    mask_count: int,
    pair_state: SymmetricPairState,
    is_reverse: bool,
) -> None:
    """Append each row in `worker.hits.masks` to its query's candidates or, if `is_reverse`, the query to the row's."""
    hits, group, terms = worker.hits, worker.group, worker.codes.terms
    entry, mask = 0, hits.masks[0]
    while entry < mask_count:
        vector_id, offset = unsigned(hits.vector_ids[unsigned(entry)]), unsigned(count_trailing_zeros(mask))
        tile, member = unsigned(hits.tiles[vector_id // unsigned(TILE_QUERIES)]), vector_id % unsigned(TILE_QUERIES)
        scoring, slot, position = group.scorings[member], group.slots[member], signed(tile) * TILE_ROWS + signed(offset)
        u, v = np.float64(terms[tile, 0, offset]), np.float64(terms[tile, 1, offset])
        lower, upper = bound_filter_distance(scoring, np.float64(hits.scores[vector_id, offset]), u, v)
        if is_reverse:
            row_state = pair_state.batch.states[unsigned(position)]
            _append_candidate(
                worker, pair_state.batch, position, batch.states[unsigned(slot)].query_index, lower, upper
            )
            if row_state.candidate_count >= row_state.prune_at_count:
                _prune_candidates(worker, queries, pair_state.batch, position, False)
                pair_state.thresholds[position] = to_score_threshold(row_state.filter_bound, scoring.unit)
        elif _append_candidate(worker, batch, slot, worker.codes.layout.order[unsigned(position)], lower, upper):
            _prune_candidates(worker, queries, batch, slot, False)
        entry, mask = advance_to_next_bit(hits.masks, entry, mask)


@inline
def _append_candidate(worker: Worker, batch: QueryBatch, slot: int, row: int, lower: float, upper: float) -> bool:
    """Append `row` to the candidates of `slot`, given bounds on its filter distance. Return whether they are full."""
    query, (lower_bounds, upper_bounds, rows) = batch.states[unsigned(slot)], batch.candidates
    index = unsigned(slot), unsigned(query.candidate_count)
    lower, upper = bound_reduced_distance(worker.transform, query, lower, upper)
    lower_bounds[index], upper_bounds[index], rows[index] = lower, upper, row
    query.candidate_count += lower <= query.bound
    return query.candidate_count >= rows.shape[1] - BUFFER_PADDING


@inline
def _get_candidates(batch: QueryBatch, slot: int) -> CandidateBuffer:
    return CandidateBuffer(batch.candidates.lower[slot], batch.candidates.upper[slot], batch.candidates.rows[slot])


@noinline_function
def _prune_candidates(worker: Worker, queries: Queries, batch: QueryBatch, slot: int, rerank_all: bool) -> None:
    """Tighten the bound of `slot` and drop the candidates beyond it. `rerank_all` leaves only exact distances."""
    query, reranker, candidates = batch.states[slot], worker.reranker, _get_candidates(batch, slot)
    capacity = len(candidates.rows) - BUFFER_PADDING
    max_count = 0 if rerank_all else capacity * 3 // 4
    count, bound = query.candidate_count, query.bound
    if worker.transform.is_identity:  # The upper bounds may drop enough candidates without reranking.
        rerank_above_count = max_count
        count, bound = prune_candidates(reranker.formula, candidates, count, reranker.k, bound)
    else:
        rerank_above_count = 0
    if count > rerank_above_count:
        if len(queries.values):
            values = queries.values[query.query_index]
        else:
            values = read_point(reranker.rows, query.query_index, worker.point)
        count, bound, reranked_count = rerank_candidates(reranker, values, candidates, count, bound, max_count)
        counters = worker.counters[0]
        counters.reranked, query.rerank_budget = (
            counters.reranked + reranked_count,
            query.rerank_budget - reranked_count,
        )
        if query.rerank_budget < 0:  # An infinite budget keeps the query from being counted again.
            counters.failed, query.rerank_budget = counters.failed + 1, np.inf
    query.candidate_count, query.prune_at_count = count, scalar_min(count + (count >> 1) + 4, capacity)
    set_bound(worker.transform, query, bound)
