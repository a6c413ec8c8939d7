"""Rerank candidates: compute exact distances for as few as possible, those with the smallest lower bounds first.

A candidate is *exact* when its lower and upper bounds are equal.
"""

from typing import NamedTuple

from nearkin.runtime.jit import inline, noinline_function, unsigned
from nearkin.search.distance import (
    DistanceFormula,
    ScaledMatrix,
    compute_eight_distances,
    prefetch_eight_rows,
    widen_bound,
)
from nearkin.search.results import Floats
from nearkin.search.topk import (
    CandidateBuffer,
    SortScratch,
    find_kth_upper_bound,
    prune_candidates,
    prune_exact_candidates,
)
from nearkin.simd.vector import extract_lane, scalar_min


class Reranker(NamedTuple):
    """The inputs and scratch space that one thread needs to compute exact distances."""

    formula: DistanceFormula
    rows: ScaledMatrix
    k: int
    scratch: SortScratch


@inline
def _compute_exact_distances(
    reranker: Reranker, query: Floats, candidates: CandidateBuffer, count: int, cutoff: float
) -> int:
    """Make exact each inexact candidate whose lower bound is at most `cutoff`. Return how many there were."""
    lower, upper, rows = candidates
    indices, pending_rows, pending_count = reranker.scratch.buckets, reranker.scratch.rows, 0
    for index in range(unsigned(count)):
        indices[unsigned(pending_count)], pending_rows[unsigned(pending_count)] = index, rows[index]
        pending_count += (lower[index] <= cutoff) & (lower[index] != upper[index])
    for offset in range(16):  # Pad the last vector, and the prefetch after it.
        indices[unsigned(pending_count + offset)], pending_rows[unsigned(pending_count + offset)] = (
            indices[0],
            pending_rows[0],
        )
    prefetch_eight_rows(reranker.rows, pending_rows, 0)
    for start in range(0, pending_count, 8):
        prefetch_eight_rows(reranker.rows, pending_rows, start + 8)
        distances = compute_eight_distances(reranker.formula, reranker.rows, pending_rows[start:], query)
        for lane_index in range(8):
            index = unsigned(indices[unsigned(start + lane_index)])
            lower[index] = upper[index] = extract_lane(distances, lane_index)
    return pending_count


@inline
def _count_exact_candidates(candidates: CandidateBuffer, count: int) -> tuple[int, float]:
    """Return how many of the first `count` candidates are exact, and the largest reduced distance among those."""
    exact_count, max_distance = 0, 0.0
    for index in range(unsigned(count)):
        lower = candidates.lower[index]
        is_exact = lower == candidates.upper[index]
        exact_count += is_exact
        max_distance = lower if is_exact & (lower > max_distance) else max_distance
    return exact_count, max_distance


@inline
def can_rank_by_lower_bounds(candidates: CandidateBuffer, count: int) -> bool:
    """Return whether the lower bounds are comparable estimates: none is exact, and none is an uninformative 0."""
    are_comparable = True
    for index in range(unsigned(count)):
        are_comparable &= (candidates.lower[index] > 0) & (candidates.lower[index] < candidates.upper[index])
    return are_comparable


@noinline_function
def rerank_candidates(
    reranker: Reranker, query: Floats, candidates: CandidateBuffer, count: int, bound: float, max_count: int
) -> tuple[int, float, int]:
    """Rerank about k of the `count` candidates, then more, until at most `max_count` remain or all are exact.

    Return the new count, the new bound, and the number of exact distances computed.
    """
    formula, k = reranker.formula, reranker.k
    cutoff_rank, reranked_count = (k + (k >> 3) + 7) // 8 * 8 - 1, 0  # Distances are computed eight at a time.
    while True:
        cutoff = (
            bound if count <= cutoff_rank + 1 else find_kth_upper_bound(candidates.lower, count, cutoff_rank, bound)
        )
        reranked_count += _compute_exact_distances(reranker, query, candidates, count, cutoff)
        exact_count, max_distance = _count_exact_candidates(candidates, count)
        if exact_count == count:
            if count > k + 8:
                count, bound = prune_exact_candidates(formula, candidates, count, k, bound, reranker.scratch)
            elif count >= k:
                bound = scalar_min(bound, widen_bound(formula, max_distance))
            return count, bound, reranked_count
        count, bound = prune_candidates(
            formula,
            candidates,
            count,
            k,
            scalar_min(bound, widen_bound(formula, max_distance)) if exact_count >= k else bound,
        )
        if count <= max_count:
            return count, bound, reranked_count
        cutoff_rank = 2 * cutoff_rank + 17
