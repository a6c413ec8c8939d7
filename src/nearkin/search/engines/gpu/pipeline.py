"""Search one shard of rows for one batch of queries.

1. Estimate each query's bound from a random sample of the rows.
2. Filter all rows by that bound, and rerank the candidates.
3. Verify that k rows are within the bound. A query for which they are not is repeated with a higher estimate.

So the estimate decides only the speed.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton

from nearkin.runtime.jit import kernel
from nearkin.runtime.parallel import run_blocks
from nearkin.search.distance import FINISH_HALF, DistanceFormula, ScaledMatrix
from nearkin.search.engines.gpu import rerank, scan
from nearkin.search.engines.gpu.device import LAUNCH_LOCK, download_tensor, get_multiprocessor_count, upload_array
from nearkin.search.engines.gpu.quantize import Points, QuantizedPoints, Quantizer, quantize_points
from nearkin.search.results import Floats, Ints, KnnResult, Matrix, iter_batches
from nearkin.search.topk import CandidateBuffer, SortScratch, allocate_exact_buffers, write_neighbors

TILE_ROWS, LANE_COUNT = scan.TILE_ROWS.value, scan.LANE_COUNT.value

# The rows of the sample. More take longer to scan, and give tighter bounds and so fewer candidates.
SAMPLE_FRACTION, MIN_SAMPLE_ROWS = 1 / 16, 4096

# Filter programs for each multiprocessor. More shorten the last, partial wave, and give each query more lists.
PROGRAMS_PER_MULTIPROCESSOR = 6

# Neighbors that one thread sorts in one call.
SORT_BLOCK_NEIGHBORS = 1 << 16

# Launch options of the kernels in rerank.py: one candidate for each thread, and one warp for each query.
DISTANCE_OPTIONS = {"BLOCK": 128, "UNROLL": 8, "num_warps": 4}
SELECT_OPTIONS = {"BLOCK": 128, "num_warps": 1, "enable_fp_fusion": False}


class Shard(NamedTuple):
    """Rows at *positions*: first the sample and then the others, each sorted by norm, then padding to a whole tile."""

    values: torch.Tensor  # in the caller's order, with columns of zeros up to a multiple of 4
    scaling: torch.Tensor | None  # see Points
    order: torch.Tensor  # the row at each position
    codes: torch.Tensor
    tile_terms: torch.Tensor

    def move_to(self, device: torch.device | str) -> "Shard":
        return Shard._make(tensor if tensor is None else tensor.to(device) for tensor in self)


class SearchContext(NamedTuple):
    shard: Shard
    quantizer: Quantizer
    formula: DistanceFormula
    max_candidates: int  # of one batch; at least the shard's positions
    thread_count: int

    @property
    def has_tolerance(self) -> int:
        """1 if `distance.widen_bound` adds PARALLEL_TOLERANCE, and otherwise 0."""
        return int(self.formula.finish == FINISH_HALF)


class QueryBatch(NamedTuple):
    values: torch.Tensor  # float64, padded as the rows are
    quantized: QuantizedPoints
    bounds: torch.Tensor  # the caller's


class Candidates(NamedTuple):
    pairs: torch.Tensor  # capacity x (query, position)
    ranges: torch.Tensor  # see rerank.py
    counters: torch.Tensor


def build_shard(rows: ScaledMatrix, quantizer: Quantizer) -> Shard:
    """Upload and quantize `rows`."""
    device, row_count = quantizer.parameters.device, len(rows.values)
    scaling = upload_array(np.column_stack([rows.shifts, rows.factors]), device) if len(rows.factors) else None
    points = Points(_pad_columns(upload_array(rows.values, device)), scaling)
    steps, norms, _ = quantize_points(quantizer, points).statistics.unbind(1)
    shuffled = torch.randperm(row_count, generator=torch.Generator(device).manual_seed(0), device=device)
    parts = shuffled.tensor_split([_count_sample_tiles(row_count) * TILE_ROWS])
    order = torch.cat([part[(steps * norms)[part].argsort(stable=True)] for part in parts])
    order = torch.cat([order, order[-1:].expand(-row_count % TILE_ROWS)]).int()
    quantized = quantize_points(quantizer, points, order, TILE_ROWS)
    tile_terms = scan.compute_tile_terms(quantizer, quantized)
    return Shard(values=points.values, scaling=scaling, order=order, codes=quantized.codes, tile_terms=tile_terms)


def search_batch(context: SearchContext, queries: Matrix, bounds: Floats, result: KnnResult) -> None:
    """Fill `result` as `Engine.search` does, with rows numbered within the shard."""
    k, row_count = result.rows.shape[1], len(context.shard.values)
    rank = choose_sample_rank(k, _count_sample_tiles(row_count) * TILE_ROWS / row_count)
    _search_with_retries(context, queries, bounds, rank, result)


def _search_with_retries(context: SearchContext, queries: Matrix, bounds: Floats, rank: int, result: KnnResult) -> None:
    """Repeat the queries that fail, in batches of as many queries as the candidate buffer held."""
    counts, k = _attempt_search(context, queries, bounds, rank, result), result.rows.shape[1]
    pending, batch_size = np.flatnonzero(counts < 0), int((counts != rerank.BUFFER_FULL.value).sum())
    if (counts == rerank.BOUND_TOO_LOW.value).any():
        rank = min(2 * rank, k)
    for batch in iter_batches(pending, batch_size):
        retried = KnnResult.empty(len(batch), k)
        _search_with_retries(context, queries[batch], bounds[batch], rank, retried)
        result.distances[batch], result.rows[batch] = retried


def choose_sample_rank(k: int, sample_fraction: float) -> int:
    """Return a rank in the sample whose distance is below the k-th of all rows for only about 1 query in 10,000.

    The number of the k - 1 nearest rows that are in the sample is binomial. This approximates its upper quantile.
    """
    mean = (k - 1) * sample_fraction
    return min(math.ceil(mean + 3.7 * math.sqrt(mean) + 1.5), k)


def _count_sample_tiles(row_count: int) -> int:
    return triton.cdiv(min(max(int(row_count * SAMPLE_FRACTION), MIN_SAMPLE_ROWS), row_count), TILE_ROWS)


def _pad_columns(matrix: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(matrix, (0, padding)) if (padding := -matrix.shape[1] % 4) else matrix


def _attempt_search(context: SearchContext, queries: Matrix, bounds: Floats, rank: int, result: KnnResult) -> Ints:
    """Fill `result`, and return each query's count of neighbors. A query with a negative count must be repeated."""
    device, k = context.shard.values.device, result.rows.shape[1]
    values = _pad_columns(upload_array(queries, device).double())
    device_bounds = upload_array(bounds, device)
    with LAUNCH_LOCK:
        batch = QueryBatch(values, quantize_points(context.quantizer, Points(values)), device_bounds)
        filter_bounds = _estimate_bounds(context, batch, rank)
        candidates = _filter_candidates(context, batch, filter_bounds)
        device_neighbors = _select_nearest(context, batch, candidates, filter_bounds, k)
    ranges = download_tensor(candidates.ranges)
    neighbors = download_tensor(device_neighbors[: np.maximum(ranges[:, 1], 0).sum()])

    def write_block(start: int, stop: int) -> None:
        buffers = allocate_exact_buffers(int(ranges[start:stop, 1].max(initial=0)))
        _write_results(context.formula, neighbors, ranges[start:stop], *buffers, result.slice_queries(start, stop))

    run_blocks(write_block, len(ranges), SORT_BLOCK_NEIGHBORS // k, context.thread_count)
    return ranges[:, 1]


def _estimate_bounds(context: SearchContext, batch: QueryBatch, rank: int) -> torch.Tensor:
    """Return each query's `rank`-th distance among the winners of the sample's buckets, or its own bound if lower."""
    shard, query_count, device = context.shard, len(batch.values), batch.values.device
    config, tile_count = scan.choose_tile_config(context.quantizer, query_count), _count_sample_tiles(len(shard.values))
    block_count = triton.cdiv(query_count, config.query_count)
    # With 4 * rank buckets, few of the sample's nearest rows share one.
    split_count = min(max(rank, get_multiprocessor_count(device) // block_count), tile_count)
    pairs = shard.order.new_empty((query_count * split_count * LANE_COUNT, 2))
    options = scan.get_launch_options(context.quantizer, config)
    scan.find_bucket_winners[block_count, split_count](
        shard.codes, shard.tile_terms, *batch.quantized, pairs, query_count, tile_count, **options
    )
    distances, estimates = _compute_distances(context, batch, pairs, None), torch.empty_like(batch.bounds)
    rerank.estimate_bounds[(query_count,)](
        distances, batch.bounds, estimates, split_count * LANE_COUNT, rank, context.has_tolerance, **SELECT_OPTIONS
    )
    return estimates


def _filter_candidates(context: SearchContext, batch: QueryBatch, filter_bounds: torch.Tensor) -> Candidates:
    """Return candidates that include every row within `filter_bounds`."""
    shard, query_count, device = context.shard, len(batch.values), batch.values.device
    config, tile_count = scan.choose_tile_config(context.quantizer, query_count), len(shard.tile_terms)
    block_count = triton.cdiv(query_count, config.query_count)
    split_count = min(max(PROGRAMS_PER_MULTIPROCESSOR * get_multiprocessor_count(device) // block_count, 1), tile_count)
    bucket_count = split_count * LANE_COUNT
    entry_counts = shard.order.new_empty((query_count, bucket_count))
    entries = shard.order.new_empty((triton.cdiv(tile_count, split_count), *entry_counts.shape), dtype=torch.int64)
    scan.filter_rows[block_count, split_count](
        shard.codes,
        shard.tile_terms,
        *batch.quantized,
        context.quantizer.parameters,
        filter_bounds,
        entries,
        entry_counts,
        query_count,
        tile_count,
        **scan.get_launch_options(context.quantizer, config),
    )
    capacity = min(query_count * len(shard.order), context.max_candidates)
    candidates = Candidates(
        shard.order.new_empty((capacity, 2)), entries.new_empty((query_count, 2)), entries.new_zeros(3)
    )
    block = 128 if bucket_count <= 256 else 1024
    rerank.expand_masks[(query_count,)](
        entries,
        entry_counts,
        *candidates,
        bucket_count,
        capacity,
        BLOCK=block,
        num_warps=block // 128,
        enable_fp_fusion=False,
    )
    return candidates


def _compute_distances(
    context: SearchContext, batch: QueryBatch, pairs: torch.Tensor, counters: torch.Tensor | None
) -> torch.Tensor:
    shard, distances = context.shard, batch.values.new_empty(len(pairs))
    max_programs = 16 * get_multiprocessor_count(distances.device)
    rerank.compute_distances[(min(triton.cdiv(len(pairs), DISTANCE_OPTIONS["BLOCK"]), max_programs),)](
        shard.values,
        shard.scaling,
        shard.order,
        batch.values,
        pairs,
        counters,
        distances,
        len(pairs),
        len(shard.values),
        IS_EUCLIDEAN=context.quantizer.is_euclidean,
        COLUMNS=context.quantizer.column_count,
        enable_fp_fusion=False,
        **DISTANCE_OPTIONS,
    )
    return distances


def _select_nearest(
    context: SearchContext, batch: QueryBatch, candidates: Candidates, filter_bounds: torch.Tensor, k: int
) -> torch.Tensor:
    """Rerank `candidates`, and return a buffer of neighbors. `candidates.ranges` then refers to that buffer."""
    distances = _compute_distances(context, batch, candidates.pairs, candidates.counters)
    neighbors = distances.new_empty((len(distances), 2))
    rerank.select_nearest[(len(batch.values),)](
        *candidates,
        distances,
        context.shard.order,
        batch.bounds,
        filter_bounds,
        neighbors,
        k,
        context.has_tolerance,
        **SELECT_OPTIONS,
    )
    return neighbors


@kernel
def _write_results(
    formula: DistanceFormula,
    neighbors: Floats,
    ranges: Ints,
    buffer: CandidateBuffer,
    scratch: SortScratch,
    result: KnnResult,
) -> None:
    """Sort each query's neighbors into `result`, with the ordering that every engine uses."""
    for query in range(len(ranges)):
        start, count = ranges[query, 0], max(ranges[query, 1], 0)
        for index in range(count):
            buffer.lower[index], buffer.rows[index] = neighbors[start + index, 0], int(neighbors[start + index, 1])
        write_neighbors(formula, buffer, count, scratch, result, query)
