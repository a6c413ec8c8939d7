"""Spatial partitioning of low-dimensional rows into one shard per region, and the routing of queries to regions.

The regions are the leaves of a kd-tree that is fitted on a sample. A node is a `range` of region indices, and its split
is stored at the index of the first region of its upper child. A poor split costs time but never changes a result,
because queries are pruned by bounding boxes that are computed afterwards.

Each query searches its *primary* region, which contains it, and then every region whose bounding box is within its k-th
distance. Nearly all neighbors come from the primary region, so those results are transferred once, and only on demand.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.delayed import Delayed, delayed

from nearkin._sampling import sample_indices
from nearkin.dask.partitions import get_worker_addresses, to_task
from nearkin.dask.shards import Shard, build_shard, get_kth_distances, merge_shard_results, search_shard, tree_reduce
from nearkin.runtime.parallel import map_in_threads
from nearkin.search.distance import (
    TERM_MISMATCH,
    DistanceFormula,
    ScaledMatrix,
    compute_reduced_bounds,
    compute_reduced_distances,
)
from nearkin.search.engines.kdtree.cost_model import MAX_LOW_DIMENSION_COLUMNS
from nearkin.search.metrics import Metric
from nearkin.search.results import NO_ROW, Floats, Ints, KnnResult, Matrix
from nearkin.search.validation import as_matrix, is_sparse

# This sample size balances the sizes of the regions to within about 5%.
SAMPLE_ROWS_PER_REGION = 1024

# Tree levels per stage of the shuffle. More levels mean fewer transfers of each row, but more tasks.
LEVELS_PER_STAGE = 4

# NumPy's min and max are slow along the rows of a narrow array, so they first reduce blocks of this many rows.
REDUCTION_BLOCK_ROWS = 256


class RowBlock(NamedTuple):
    rows: Matrix
    row_ids: np.ndarray  # Ascending.

    def take(self, indices: Ints) -> RowBlock:
        return RowBlock(self.rows.take(indices, axis=0), self.row_ids.take(indices))


class SortedRun(NamedTuple):
    """A lazy `RowBlock` whose row IDs are above those of all earlier runs."""

    start: int  # A lower bound of its row IDs.
    block: Delayed


@dataclass(frozen=True, eq=False, kw_only=True)
class RegionTree:
    """A row goes to the lower child if its (value, row ID) is at most the split's, which divides duplicates evenly."""

    metric: Metric
    split_columns: Ints
    split_values: Floats
    split_row_ids: Ints

    @property
    def root(self) -> range:
        return range(len(self.split_columns))

    def partition_rows(self, block: RowBlock, node: range, levels: float = np.inf) -> list[RowBlock]:
        """Return the rows of `block` that belong to each of `_list_descendants(node, levels)`."""
        if len(node) == 1 or not levels:
            return [block]
        lower, upper = _get_children(node)
        values = _to_points(self.metric, block.rows)[:, self.split_columns[upper.start]]
        split_value = self.split_values[upper.start]
        is_lower, ties = values < split_value, np.flatnonzero(values == split_value)
        is_lower[ties] = block.row_ids[ties] <= self.split_row_ids[upper.start]
        below, above = block.take(np.flatnonzero(is_lower)), block.take(np.flatnonzero(~is_lower))
        return self.partition_rows(below, lower, levels - 1) + self.partition_rows(above, upper, levels - 1)


def should_partition_spatially(X: da.Array, metric: Metric) -> bool:
    """Return whether boxes give lower bounds for `metric`, and `X` has so few columns that they prune well."""
    is_bounded = "tree" in metric.record.engines
    is_low_dimensional = X.shape[1] <= MAX_LOW_DIMENSION_COLUMNS and not is_sparse(meta_from_array(X))
    return is_bounded and metric.formula.term != TERM_MISMATCH and is_low_dimensional


def _get_children(node: range) -> tuple[range, range]:
    return node[: len(node) // 2], node[len(node) // 2 :]


def _list_descendants(node: range, levels: int) -> list[range]:
    """Return the nodes that are `levels` below `node`, and the leaves above that depth."""
    if len(node) == 1 or not levels:
        return [node]
    return [descendant for child in _get_children(node) for descendant in _list_descendants(child, levels - 1)]


def _to_dense(rows: Any, argument_name: str) -> Matrix:
    rows = as_matrix(rows, argument_name, 1)
    return rows.toarray() if is_sparse(rows) else rows


def _to_points(metric: Metric, rows: Matrix) -> Matrix:
    """Return `rows` as the floating-point coordinates that the formula of `metric` compares."""
    points = metric.transform_rows(rows)
    return points if points.dtype == np.float32 else points.astype(np.float64, copy=False)


def build_region_shards(
    blocks: Sequence[Delayed], offsets: Sequence[int], metric: Metric, options: dict[str, Any]
) -> tuple[RegionTree, list[Delayed]]:
    """Shuffle `blocks` into as many regions, and index each. Block i has the row IDs `offsets[i]:offsets[i + 1]`."""
    pairs = list(zip(blocks, offsets[:-1], strict=True))
    fraction = min(SAMPLE_ROWS_PER_REGION * len(blocks) / offsets[-1], 1)
    sample = _concatenate_rows(*dask.compute(*(delayed(_sample_block)(*pair, fraction) for pair in pairs)))
    tree = _fit_tree(sample, len(blocks), metric)
    dtype = np.int32 if offsets[-1] < 2**31 else np.int64  # Smaller IDs reduce network traffic.
    runs = [SortedRun(start, delayed(_add_row_ids)(block, start, dtype)) for block, start in pairs]
    sample_ids = [region.row_ids for region in tree.partition_rows(sample, tree.root)]
    shards, workers, shared_tasks = [], get_worker_addresses(), (to_task(metric), to_task(options))
    for index, region_blocks in enumerate(_shuffle_runs(runs, tree.root, to_task(tree), sample_ids)):
        # Assign regions round-robin. Their inputs are on all workers, so Dask would often place them unevenly.
        with dask.annotate(workers=workers[index % max(len(workers), 1) :][:1], allow_other_workers=True):
            shards.append(delayed(_build_region)(region_blocks, *shared_tasks))
    return tree, shards


def _fit_tree(sample: RowBlock, region_count: int, metric: Metric) -> RegionTree:
    """Divide `sample` into `region_count` equal regions, splitting each node along its widest column."""
    columns, row_ids = np.zeros(region_count, np.int64), np.zeros(region_count, np.int64)
    values = np.zeros(region_count)
    points = _to_points(metric, sample.rows).astype(np.float64)
    stack = [(range(region_count), np.arange(len(points)))]
    while stack:
        node, indices = stack.pop()
        if len(node) > 1:
            lower, upper = _get_children(node)
            column = np.ptp(np.quantile(points[indices], [0.1, 0.9], axis=0), axis=0).argmax()
            indices = indices[np.lexsort([indices, points[indices, column]])]
            lower_count = len(indices) * len(lower) // len(node)
            columns[upper.start], pivot = column, indices[lower_count - 1]
            values[upper.start], row_ids[upper.start] = points[pivot, column], sample.row_ids[pivot]
            stack += (lower, indices[:lower_count]), (upper, indices[lower_count:])
    return RegionTree(metric=metric, split_columns=columns, split_values=values, split_row_ids=row_ids)


def _shuffle_runs(runs: list[SortedRun], node: range, tree: Delayed, sample_ids: list[Ints]) -> Iterator[list[Delayed]]:
    """Yield the lazy `RowBlock`s of each region under `node`. `sample_ids` has every region's sampled row IDs."""
    descendants = _list_descendants(node, LEVELS_PER_STAGE)
    partitioned = [delayed(RegionTree.partition_rows)(tree, run.block, node, LEVELS_PER_STAGE) for run in runs]
    for index, child in enumerate(descendants):
        child_runs = [SortedRun(run.start, blocks[index]) for run, blocks in zip(runs, partitioned, strict=True)]
        if len(child) == 1:
            yield [run.block for run in child_runs]
        else:
            child_ids = np.sort(np.concatenate(sample_ids[child.start : child.stop]))
            yield from _shuffle_runs(_coalesce_runs(child_runs, child_ids, len(child)), child, tree, sample_ids)


def _coalesce_runs(runs: list[SortedRun], sample_ids: Ints, max_count: int) -> list[SortedRun]:
    """Merge `runs` into at most `max_count`, balanced by `sample_ids`, so that sorted input gives even sizes too."""
    boundaries = sample_ids[np.arange(1, max_count) * len(sample_ids) // max_count]
    groups = (list(group) for _, group in groupby(runs, lambda run: np.searchsorted(boundaries, run.start, "right")))
    return [SortedRun(group[0].start, delayed(_concatenate_rows)(*(run.block for run in group))) for group in groups]


def _sample_block(block: Any, start: int, fraction: float) -> RowBlock:
    """Return a random `fraction` of the rows of `block`. `start` is its first row ID, and the seed."""
    row_count = block.shape[0]
    indices = sample_indices(int(np.ceil(fraction * row_count)), row_count, start)
    return RowBlock(_to_dense(block[indices], "rows"), start + indices)


def _add_row_ids(block: Any, start: int, dtype: type) -> RowBlock:
    rows = _to_dense(block, "rows")
    return RowBlock(rows, np.arange(start, start + len(rows), dtype=dtype))


def _concatenate_rows(*blocks: RowBlock) -> RowBlock:
    return RowBlock._make(map(np.concatenate, zip(*blocks, strict=True)))


def _build_region(blocks: list[RowBlock], metric: Metric, options: dict[str, Any]) -> Shard:
    """Index the rows of `blocks`, and compute their bounding box."""
    region = _concatenate_rows(*blocks)
    shard, points = build_shard(*region, metric, options), _to_points(metric, region.rows)
    aligned_count = len(points) // REDUCTION_BLOCK_ROWS * REDUCTION_BLOCK_ROWS
    if aligned_count:
        reshaped = points[:aligned_count].reshape(-1, REDUCTION_BLOCK_ROWS, points.shape[1])
        points = np.concatenate([reshaped.min(axis=0), reshaped.max(axis=0), points[aligned_count:]])
    return replace(shard, bounding_box=np.array([points.min(axis=0), points.max(axis=0)], np.float64))


class RegionRequest(NamedTuple):
    """The queries of a batch that one region must search."""

    query_indices: np.ndarray  # Within the batch.
    queries: Matrix
    radii: Floats | None


class RegionResult(NamedTuple):
    query_indices: np.ndarray
    neighbors: KnnResult


def route_queries(
    shards: Sequence[Delayed], tree: Delayed, boxes: Delayed, queries: Delayed, k: int, total_query_count: int
) -> list[Delayed]:
    """Return each shard's `RegionResult` for its primary `queries`, and then one for all secondary searches."""

    def submit_requests(requests: Delayed) -> list[Delayed]:
        query_count = total_query_count // len(shards)
        return [delayed(_search_region)(shard, requests[index], k, query_count) for index, shard in enumerate(shards)]

    primary_requests = delayed(_build_primary_requests)(tree, queries)
    primary = submit_requests(primary_requests)
    radii = map(delayed(_get_radii), primary)
    secondary = submit_requests(delayed(_build_secondary_requests)(tree, boxes, primary_requests, *radii))
    return [*primary, tree_reduce(secondary, _merge_region_results)]


def assemble_results(results: Sequence[RegionResult], output: KnnResult, thread_count: int) -> None:
    """Write the `results` of `route_queries` into `output`, which covers the whole batch."""
    *primary, secondary = results
    map_in_threads(lambda result: _scatter_result(result, output), primary, thread_count)
    _merge_result_into(secondary, output)


def _build_primary_requests(tree: RegionTree, queries: Any) -> list[RegionRequest]:
    """Return, for each region of `tree`, the `queries` that it contains."""
    queries = _to_dense(queries, "queries")
    blocks = tree.partition_rows(RowBlock(queries, np.arange(len(queries), dtype=np.int32)), tree.root)
    return [RegionRequest(block.row_ids, block.rows, None) for block in blocks]


def _build_secondary_requests(
    tree: RegionTree, boxes: Floats, primary_requests: list[RegionRequest], *primary_radii: Floats
) -> list[RegionRequest]:
    """Return, for each region, the queries of other regions whose `primary_radii` reach its entry in `boxes`."""
    query_indices, queries = (np.concatenate([request[field] for request in primary_requests]) for field in (0, 1))
    primary_regions = np.repeat(tree.root, [len(request.query_indices) for request in primary_requests])
    formula, radii = tree.metric.formula, np.concatenate(primary_radii)
    points, bounds = _to_points(tree.metric, queries), compute_reduced_bounds(formula, radii)

    def visit_node(active: Ints, node: range) -> list[RegionRequest]:
        if len(node) == 1:
            active = active[primary_regions[active] != node.start]
        if len(node) < len(boxes):
            distances = _compute_box_distances(formula, points.take(active, axis=0), boxes[node.start : node.stop])
            active = active[distances <= bounds[active]]
        if len(node) == 1:
            return [RegionRequest(query_indices[active], queries[active], radii[active])]
        return [request for child in _get_children(node) for request in visit_node(active, child)]

    return visit_node(np.arange(len(query_indices)), tree.root)


def _compute_box_distances(formula: DistanceFormula, points: Matrix, boxes: Floats) -> Floats:
    """Return lower bounds of the reduced distances from `points` to all rows in `boxes`.

    The bounds hold in floating point: their terms are summed in the same order as a row's, and rounding is monotonic.
    """
    offsets = np.empty(points.shape)
    for values, offset, lows, highs in zip(points.T, offsets.T, boxes[:, 0].T, boxes[:, 1].T, strict=True):
        offset[:] = values
        offset -= offset.clip(lows.min(), highs.max())
    origin = np.zeros((1, offsets.shape[1]))
    return compute_reduced_distances(formula, ScaledMatrix(offsets), origin, 0, len(offsets))[0, : len(offsets)]


def _search_region(shard: Shard, request: RegionRequest, k: int, total_query_count: int) -> RegionResult:
    """Search `shard` for `request`. A secondary search omits the queries that have no neighbor within their radius."""
    result = search_shard(shard, request.radii, request.queries, k, total_query_count)
    if request.radii is None:
        return RegionResult(request.query_indices, result)
    is_hit = result.rows[:, 0] != NO_ROW
    return RegionResult(request.query_indices[is_hit], KnnResult(result.distances[is_hit], result.rows[is_hit]))


def _get_radii(result: RegionResult) -> Floats:
    return get_kth_distances(result.neighbors)


def _merge_region_results(*results: RegionResult) -> RegionResult:
    """Merge `results` into one for the union of their queries."""
    query_indices = np.unique(np.concatenate([result.query_indices for result in results]))
    output = KnnResult.create_unfilled(len(query_indices), results[0].neighbors.rows.shape[1])
    for result in results:
        _merge_result_into(RegionResult(np.searchsorted(query_indices, result.query_indices), result.neighbors), output)
    return RegionResult(query_indices, output)


def _merge_result_into(result: RegionResult, output: KnnResult) -> None:
    current = KnnResult(output.distances[result.query_indices], output.rows[result.query_indices])
    _scatter_result(RegionResult(result.query_indices, merge_shard_results(current, result.neighbors)), output)


def _scatter_result(result: RegionResult, output: KnnResult) -> None:
    output.distances[result.query_indices], output.rows[result.query_indices] = result.neighbors
