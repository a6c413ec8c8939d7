"""Build a filter, which is the rows projected, partitioned and encoded, and allocate the state for scanning it."""

from typing import NamedTuple

import numpy as np

from nearkin.search.distance import TERM_ABSOLUTE, TERM_MAXIMUM, TERM_POWER, TERM_SQUARED, DistanceFormula, ScaledMatrix
from nearkin.search.engines.quantized.bounds import QUERY_STATE, BoundTransform
from nearkin.search.engines.quantized.kernels import BUFFER_PADDING, COUNTERS, Queries, QueryBatch, RerankBudget, Worker
from nearkin.search.engines.quantized.matmul import project_rows
from nearkin.search.engines.quantized.partitions import (
    InvertedLists,
    assign_partitions,
    build_layout,
    fit_partitions,
)
from nearkin.search.engines.quantized.projection import Projection, compute_projection_errors
from nearkin.search.engines.quantized.quantizer import (
    QUERY,
    count_code_words,
    encode_rows,
    make_encoding_scratch,
)
from nearkin.search.engines.quantized.rerank import Reranker
from nearkin.search.engines.quantized.scoring import make_query_group, make_tile_hits
from nearkin.search.results import Floats, KnnResult
from nearkin.search.topk import MAX_APPEND_COUNT, CandidateBuffer, allocate_sort_scratch
from nearkin.simd.math import MAX_POWER_RELATIVE_ERROR
from nearkin.simd.tiles import ABS_DIFF_MAX, ABS_DIFF_SUM, FLOAT32_DOT, INT8_DOT, TILE_ROWS

# Reranking this fraction of the rows costs as much as the fallback: a finer filter, or a brute-force search.
FINER_FILTER_FRACTION, BRUTE_FORCE_FRACTION = 0.04, 0.2

_NO_PROJECTION_ERRORS = np.empty(0)


def select_filter_kind(formula: DistanceFormula, column_count: int) -> tuple[int, BoundTransform]:
    """Return the kind of tile that bounds `formula`, and the bound. A general Minkowski p uses Hölder's inequality."""
    relative_error = (column_count + 64) * 2.0**-50
    if formula.term != TERM_POWER:
        kind = {TERM_SQUARED: INT8_DOT, TERM_ABSOLUTE: ABS_DIFF_SUM, TERM_MAXIMUM: ABS_DIFF_MAX}[formula.term]
        return kind, BoundTransform(gain=1.0, power=1.0, is_identity=True, relative_error=relative_error)
    p = formula.parameter
    if p < 2:
        kind, gain, power = ABS_DIFF_SUM, column_count ** (1 - 1 / p), p
    elif p < 8:
        kind, gain, power = INT8_DOT, column_count ** (1 - 2 / p), p / 2
    else:
        kind, gain, power = ABS_DIFF_MAX, 1.0, p
    relative_error = (relative_error + MAX_POWER_RELATIVE_ERROR) * max(p, 1 / p)
    return kind, BoundTransform(gain=max(1.0, gain), power=power, is_identity=False, relative_error=relative_error)


class FilterPlan(NamedTuple):
    """The parameters of a `Filter`."""

    query_count: int  # over which its build time is amortized
    kind: int
    projection: Projection | None
    lists: InvertedLists | None = None


class Filter:
    """The encoded rows, with factories for the arguments of `scan_blocks`."""

    def __init__(self, rows: ScaledMatrix, formula: DistanceFormula, plan: FilterPlan, thread_count: int) -> None:
        self.rows, self.formula, self.plan = rows, formula, plan
        points, self.transform = rows, select_filter_kind(formula, rows.values.shape[1])[1]
        if plan.projection:
            points = ScaledMatrix(project_rows(plan.projection.linear_map, rows, thread_count))
            self.transform = self.transform._replace(gain=self.transform.gain * plan.projection.gain, is_identity=False)
        self.partitions = fit_partitions(points, plan.query_count)
        layout = build_layout(points, self.partitions, plan.kind, plan.lists, thread_count)
        self.codes = encode_rows(points, layout, plan.kind, thread_count)
        self.max_block_size = int((layout.blocks["stop"] - layout.blocks["start"]).max())

    def get_finer_plan(self) -> FilterPlan | None:
        """Return the plan for queries on which this filter fails: first without the projection, then in float32."""
        if self.plan.projection:
            return self.plan._replace(projection=None)
        return (
            self.plan._replace(kind=FLOAT32_DOT) if self.plan.kind == INT8_DOT and self.transform.is_identity else None
        )

    def _get_rerank_budget(self, k: int) -> RerankBudget:
        """Return a query's budget. With partitions, all of it is initial: most reranking is in the nearest one."""
        fraction, base = FINER_FILTER_FRACTION if self.get_finer_plan() else BRUTE_FORCE_FRACTION, 16.0 * k + 128
        if len(self.partitions.centers) > 1 or self.plan.lists:
            return RerankBudget(initial=base + fraction * len(self.rows.values), per_scanned_row=0.0)
        return RerankBudget(initial=base, per_scanned_row=fraction)

    def prepare_queries(self, values: Floats, bounds: Floats, result: KnnResult, thread_count: int) -> Queries:
        """Project the queries `values`, and find the nearest partition of each."""
        points, errors = ScaledMatrix(values), _NO_PROJECTION_ERRORS
        if projection := self.plan.projection:
            points = ScaledMatrix(project_rows(projection.linear_map, points, thread_count).astype(np.float64))
            errors = compute_projection_errors(projection, values)
        return Queries(
            values=values,
            points=points,
            nearest_partition=assign_partitions(self.partitions, points, thread_count),
            bounds=bounds,
            projection_errors=errors,
            result=result,
        )

    def make_worker(self, k: int, slot_count: int, capacity: int) -> Worker:
        """Allocate one thread's state, for batches of up to `slot_count` queries with `capacity` candidates each."""
        return Worker(
            codes=self.codes,
            transform=self.transform,
            rerank_budget=self._get_rerank_budget(k),
            reranker=Reranker(formula=self.formula, rows=self.rows, k=k, scratch=allocate_sort_scratch(capacity + 16)),
            group=make_query_group(),
            hits=make_tile_hits(self.max_block_size // TILE_ROWS),
            active_slots=np.zeros(slot_count + 1, np.int64),
            unencoded_slots=np.empty(slot_count + 1, np.int64),
            point=np.empty(self.rows.values.shape[1]),
            encoding_scratch=make_encoding_scratch(self.codes.kind, self.codes.column_count),
            counters=np.zeros(1, COUNTERS),
        )

    def make_batch(self, slot_count: int, capacity: int) -> QueryBatch:
        """Allocate a batch of `slot_count` queries with `capacity` candidates each."""
        shape = slot_count, capacity
        return QueryBatch(
            states=np.zeros(slot_count, QUERY_STATE),
            words=np.empty((slot_count, count_code_words(self.codes.kind, self.codes.column_count, QUERY)), np.int32),
            candidates=CandidateBuffer(np.empty(shape), np.empty(shape), np.empty(shape, np.int64)),
        )


def get_min_capacity(k: int) -> int:
    """Return the smallest size of a candidate buffer: what pruning may leave in it, plus free entries to append to."""
    return 2 * k + k // 4 + MAX_APPEND_COUNT // 2 + 8 + BUFFER_PADDING


def slice_batch(batch: QueryBatch, start: int, stop: int) -> QueryBatch:
    lower, upper, rows = batch.candidates
    candidates = CandidateBuffer(lower[start:stop], upper[start:stop], rows[start:stop])
    return QueryBatch(batch.states[start:stop], batch.words[start:stop], candidates)
