"""Convert the sum of a tile to bounds on a distance. docs/proofs.md derives each formula, rounding included.

The *filter distance* of two points is what the codes approximate: their squared Euclidean distance for products, and
their Manhattan or Chebyshev distance for differences. A pair's *score* is a float32 that increases with a lower bound
on it. From the tile's sum, the row's terms (u, v) and the query's terms (a, b), the score is

    products                  u + v * (sum * a + b)
    differences, Manhattan    u + sum + |v - a|
    differences, Chebyshev    u + max(sum, |v - a|)
"""

from typing import Any, NamedTuple

import numpy as np

from nearkin.runtime.jit import inline
from nearkin.search.distance import compute_power
from nearkin.search.engines.quantized.quantizer import FLOAT32_MARGIN, MAX_CLIPPED_NORM, Block
from nearkin.simd.tiles import ABS_DIFF_SUM
from nearkin.simd.vector import scalar_max

# The state of one query during a scan.
QUERY_STATE = np.dtype(
    [
        ("query_index", np.int64),  # among all queries of the search
        ("nearest_partition", np.int64),  # scanned first
        ("candidate_count", np.int64),
        ("prune_at_count", np.int64),  # the candidate_count that triggers the next pruning
        ("rerank_budget", np.float64),  # rows that it may still rerank before it counts as a failure of the filter
        ("bound", np.float64),  # upper bound on the reduced distances of its k nearest rows
        ("filter_bound", np.float64),  # `bound` as a filter distance
        ("projection_error", np.float64),  # see BoundTransform
        ("partition", np.int64),  # the partition that the fields below refer to
        ("is_encoded", np.int64),
        ("residual_norm", np.float64),
        ("scale", np.float64),  # for products, code units per unit of distance
        ("quantization_error", np.float64),  # a norm, in code units
        ("clipped_norm", np.float64),  # for differences, the norm of the part outside the grid
    ]
)

# The coefficients with which one query scores the rows of one block. The filter distance of a pair is
#   at least   unit * score + lower_offset
#   at most    unit * (score + u * u_weight + v * v_weight) + upper_offset
SCORING = np.dtype(
    [(name, np.float64) for name in ("a", "b", "unit", "lower_offset", "upper_offset", "u_weight", "v_weight")]
)

Scoring = Any  # one record of SCORING
QueryState = Any  # one record of QUERY_STATE

# Absolute margin for reduced distances so small that their terms underflow.
UNDERFLOW_MARGIN = 1e-290

# Within this range, a query's term `a` neither overflows a score nor underflows to 0.
MIN_QUERY_TERM, MAX_QUERY_TERM = 1e-30, 1e20

# No score exceeds MAX_SCORE in magnitude. A larger threshold becomes PASS_ALL_THRESHOLD, which still fits float32.
MAX_SCORE, PASS_ALL_THRESHOLD = 1e37, 3e38


class BoundTransform(NamedTuple):
    """The inequality: filter distance <= gain * reduced distance^(1 / power) + the query's projection_error."""

    gain: float
    power: float
    is_identity: bool  # the filter distance is the reduced distance itself, so it gives upper bounds too
    relative_error: float  # of rounding, in a float64 sum over the columns


@inline
def set_bound(transform: BoundTransform, query: QueryState, bound: float) -> None:
    """Set `query.bound` to the reduced distance `bound`, and `query.filter_bound` to the matching filter distance."""
    query.bound = bound
    root = (
        bound + UNDERFLOW_MARGIN
        if transform.power == 1.0
        else compute_power(bound + UNDERFLOW_MARGIN, 1.0 / transform.power)
    )
    query.filter_bound = (transform.gain * root + query.projection_error) * (1 + transform.relative_error)


@inline
def can_skip_block(kind: int, transform: BoundTransform, norm: float, block: Block, filter_bound: float) -> bool:
    """Return whether, by the triangle inequality, `block` is beyond `filter_bound` of a query with residual `norm`."""
    separation = (
        scalar_max(norm - block.max_norm, block.min_norm - norm) - (norm + block.max_norm) * transform.relative_error
    )
    return (separation if kind >= ABS_DIFF_SUM else separation * abs(separation)) > filter_bound


@inline
def get_score_unit(kind: int, block: Block) -> float:
    """Return the filter distance that corresponds to a score of 1 in `block`."""
    return block.grid_step if kind >= ABS_DIFF_SUM else block.norm_unit * block.norm_unit


@inline
def _bound_product_error(query: QueryState, block: Block) -> float:
    """Bound the error of a dot product of codes against that of the scaled residuals, float32 rounding included."""
    code_norm = query.residual_norm * query.scale + query.quantization_error
    error = block.max_quantization_error * code_norm + block.max_scaled_norm * query.quantization_error
    return error + FLOAT32_MARGIN * ((block.max_scaled_norm + block.max_quantization_error) * code_norm + error) + 1e-9


@inline
def set_scoring(scoring: Scoring, kind: int, transform: BoundTransform, query: QueryState, block: Block) -> None:
    """Fill `scoring` with the coefficients of `query` for `block`."""
    scoring.unit = get_score_unit(kind, block)
    if kind >= ABS_DIFF_SUM:
        scoring.a, scoring.b, scoring.u_weight, scoring.v_weight = query.clipped_norm, 0.0, -2.0, 1.0
        scoring.lower_offset = -query.quantization_error * block.grid_step
        scoring.upper_offset = (
            (query.clipped_norm + query.quantization_error) * block.grid_step
            if query.clipped_norm < MAX_CLIPPED_NORM / 2
            else np.inf
        )
        return
    a, squared_norm = 2 / (query.scale * block.norm_unit), query.residual_norm * query.residual_norm
    b = a * _bound_product_error(query, block)
    scoring.lower_offset, scoring.upper_offset = (
        squared_norm * (1 - transform.relative_error),
        squared_norm * (1 + transform.relative_error),
    )
    if a < MIN_QUERY_TERM:  # The query's residual is negligible, and no sum exceeds 2^33.
        a, b = 0.0, MIN_QUERY_TERM * 2.0**33
    if a > MAX_QUERY_TERM:  # The block's residuals are negligible beside the query's, so scores bound nothing.
        a, b, scoring.lower_offset, scoring.upper_offset = 0.0, 0.0, -np.inf, np.inf
    scoring.a, scoring.b, scoring.u_weight, scoring.v_weight = -a, -b, 4 * FLOAT32_MARGIN, 2 * b


@inline
def to_score_threshold(filter_distance: float, unit: float) -> float:
    """Convert `filter_distance` to a score, rounded up by more than the float32 error of it or of a nearby score."""
    score = filter_distance / unit
    if score > MAX_SCORE:
        return PASS_ALL_THRESHOLD
    return score + abs(score) * (4 * FLOAT32_MARGIN) + 1e-35 if score > -MAX_SCORE else -MAX_SCORE


@inline
def bound_filter_distance(scoring: Scoring, score: float, u: float, v: float) -> tuple[float, float]:
    """Return a lower and an upper bound on a pair's filter distance, from its `score` and the row's terms."""
    rounding_error = abs(score) * FLOAT32_MARGIN + 1e-36
    upper_score = score + rounding_error + u * scoring.u_weight + v * scoring.v_weight
    upper = upper_score * scoring.unit + scoring.upper_offset if v < MAX_CLIPPED_NORM / 2 else np.inf
    return (score - rounding_error) * scoring.unit + scoring.lower_offset, upper


@inline
def bound_reduced_distance(
    transform: BoundTransform, query: QueryState, lower: float, upper: float
) -> tuple[float, float]:
    """Convert the bounds `lower` and `upper` on a filter distance to bounds on the reduced distance."""
    lower = lower * (1 - transform.relative_error)
    if transform.is_identity:
        return (
            lower - UNDERFLOW_MARGIN if lower > UNDERFLOW_MARGIN else 0.0,
            upper * (1 + transform.relative_error) + UNDERFLOW_MARGIN,
        )
    lower = (lower - query.projection_error) / transform.gain - UNDERFLOW_MARGIN
    if lower <= 0.0:
        return 0.0, np.inf
    return (
        lower if transform.power == 1.0 else compute_power(lower, transform.power) * (1 - transform.relative_error),
        np.inf,
    )
