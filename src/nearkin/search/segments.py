"""Insertion and removal on top of immutable engines, as in a log-structured merge tree.

New rows form a new segment, and adjacent segments of similar size are merged, so a row is indexed a logarithmic number
of times. A removed row stays in its engine, filtered out of results, until a rebuild is worthwhile. No engine is built
before a query needs it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from nearkin.search.batching import MAX_RESULT_SLOTS
from nearkin.search.distance import DistanceFormula, compute_reduced_bounds
from nearkin.search.engines.base import Engine
from nearkin.search.results import NO_ROW, Floats, Ints, KnnResult, Matrix, find_in_sorted, iter_batches
from nearkin.search.topk import merge_knn_results
from nearkin.search.validation import is_sparse, stack_rows

# Each segment is at least this many times the size of the next. A larger ratio means fewer searches per query, and more
# rebuilds.
MIN_SIZE_RATIO = 8

# A segment is rebuilt above this fraction of removed rows, or if skipping every removed row in every query could take
# more than MAX_WASTED_SLOTS_PER_ROW result slots per row of the segment.
MAX_REMOVED_FRACTION, MAX_WASTED_SLOTS_PER_ROW = 0.25, 64


class Segment(NamedTuple):
    """An immutable set of rows, with a mask of those that have not been removed."""

    numbers: Ints  # ascending, and above those of earlier segments
    is_live: Matrix
    live_count: int
    engine: Engine | None
    rows: Matrix | None  # None if `engine.iter_rows` can recover them

    @classmethod
    def from_rows(cls, numbers: Ints, engine: Engine | None, rows: Matrix | None) -> Self:
        """Create a segment in which every row is live."""
        is_live = np.ones(len(numbers), bool)
        return cls(numbers=numbers, is_live=is_live, live_count=len(numbers), engine=engine, rows=rows)

    def get_live_rows(self) -> Matrix:
        """Return the rows that have not been removed."""
        rows = self.rows
        if rows is None and self.engine is not None:
            for indices, block in self.engine.iter_rows(1 << 12):
                rows = np.empty((len(self.numbers), block.shape[1])) if rows is None else rows
                rows[indices] = block
        assert rows is not None
        return rows if self.live_count == len(self.numbers) else rows[self.is_live]


def remove_rows(segments: Sequence[Segment], numbers: Ints) -> list[Segment]:
    """Return `segments` without the rows `numbers`, which must be distinct and live."""
    remaining, is_removed = [], np.zeros(len(numbers), bool)
    for segment in segments:
        indices, is_member = find_in_sorted(numbers, segment.numbers)
        if (mask := is_member & segment.is_live[indices]).any():
            segment = segment._replace(is_live=segment.is_live.copy(), live_count=segment.live_count - int(mask.sum()))
            segment.is_live[indices[mask]], is_removed[mask] = False, True
        if segment.live_count:
            remaining.append(segment)
    if not is_removed.all():
        raise ValueError(f"There is no row {numbers[~is_removed][0]} to remove: it was never added, or already removed")
    return remaining


def compact_segments(
    segments: Sequence[Segment], build_segment: Callable[[Ints, Matrix], Segment], query_count: float
) -> list[Segment]:
    """Merge and rebuild `segments` for `query_count` queries. Infinity yields one segment with no removed rows."""
    groups: list[list[Segment]] = []
    sizes: list[int] = []
    for segment in segments:
        groups.append([segment])
        sizes.append(segment.live_count)
        while len(groups) > 1 and (sizes[-2] < MIN_SIZE_RATIO * sizes[-1] or query_count == np.inf):
            last_group, last_size = groups.pop(), sizes.pop()
            groups[-1] += last_group
            sizes[-1] += last_size
    return [
        group[0] if len(group) == 1 and _is_reusable(group[0], query_count) else _merge_segments(group, build_segment)
        for group in groups
    ]


def _is_reusable(segment: Segment, query_count: float) -> bool:
    row_count = len(segment.numbers)
    max_removed = row_count * min(MAX_REMOVED_FRACTION, MAX_WASTED_SLOTS_PER_ROW / max(query_count, 1))
    return segment.engine is not None and row_count - segment.live_count <= max_removed


def _merge_segments(segments: list[Segment], build_segment: Callable[[Ints, Matrix], Segment]) -> Segment:
    rows = stack_rows([segment.get_live_rows() for segment in segments])
    if not is_sparse(rows) and rows.dtype == np.float64:
        with np.errstate(over="ignore"):  # `iter_rows` yields float64 for any storage dtype
            rows = downcast if np.array_equal(downcast := rows.astype(np.float32), rows) else rows
    return build_segment(np.concatenate([segment.numbers[segment.is_live] for segment in segments]), rows)


class SegmentedEngine(Engine):
    """Searches compacted segments, and returns row numbers instead of indices."""

    def __init__(self, segments: Sequence[Segment], formula: DistanceFormula, is_exact: bool) -> None:
        self.segments = [(segment, segment.engine) for segment in segments if segment.engine is not None]
        self.formula, self.is_exact, self.name = formula, is_exact, self.segments[0][1].name

    def prepare_for_queries(self, query_count: int, k: int, thread_count: int) -> None:
        for segment, engine in self.segments:
            engine.prepare_for_queries(query_count, min(k, segment.live_count), thread_count)

    def search(self, queries: Matrix, bounds: Floats, result: KnnResult, thread_count: int) -> None:
        result.distances[:], result.rows[:] = np.inf, NO_ROW
        k = result.rows.shape[1]
        for segment, engine in self.segments:
            output = KnnResult.empty(len(bounds), min(k, segment.live_count))
            removed_count = len(segment.numbers) - segment.live_count
            fetch_k = min(k + min(removed_count, 2 + k * 2 * removed_count // segment.live_count), len(segment.numbers))
            _search_live_rows(segment, engine, queries, bounds, np.arange(len(bounds)), fetch_k, output, thread_count)
            merge_knn_results(result, output)
            if self.is_exact:  # A bound would force the next approximate search to be exact.
                bounds = np.minimum(bounds, compute_reduced_bounds(self.formula, result.distances[:, -1]))

    def iter_rows(self, batch_size: int) -> Iterator[tuple[Ints, Matrix]]:
        raise NotImplementedError("Segments must be merged before the indexed rows are used as queries")


def _search_live_rows(
    segment: Segment,
    engine: Engine,
    queries: Matrix,
    bounds: Floats,
    query_indices: Ints,
    fetch_k: int,
    output: KnnResult,
    thread_count: int,
) -> None:
    """Fill `output` at `query_indices` from `fetch_k` neighbors, and retry with more where too few of them are live."""
    k = output.rows.shape[1]
    for batch in iter_batches(query_indices, max(MAX_RESULT_SLOTS // fetch_k, 1)):
        result = KnnResult.empty(len(batch), fetch_k)
        engine.search(queries[batch], bounds[batch], result, thread_count)
        is_live = segment.is_live[result.rows] & (result.rows != NO_ROW)
        selected = np.arange(len(batch))[:, None], np.argsort(~is_live, axis=1, kind="stable")[:, :k]
        output.distances[batch] = np.where(is_live[selected], result.distances[selected], np.inf)
        output.rows[batch] = np.where(is_live[selected], segment.numbers[result.rows[selected]], NO_ROW)
        if fetch_k < len(segment.numbers):
            retry_indices = batch[(output.rows[batch, -1] == NO_ROW) & (result.rows[:, -1] != NO_ROW)]
            retry_k = min(4 * fetch_k, len(segment.numbers))
            _search_live_rows(segment, engine, queries, bounds, retry_indices, retry_k, output, thread_count)
