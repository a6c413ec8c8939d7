"""One shard of a distributed index, and the search of all shards.

A batch of queries searches the shards in rounds. The k-th distances from earlier rounds bound the search in later ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.delayed import Delayed, delayed

from nearkin import search
from nearkin.search.metrics import Metric
from nearkin.search.results import NO_ROW, Floats, KnnResult, Matrix
from nearkin.search.topk import merge_knn_results
from nearkin.search.validation import as_matrix

# Each round searches this many times as many shards as the last. A larger factor gives fewer rounds but looser bounds.
ROUND_GROWTH_FACTOR = 4

# The number of results that one task of a tree reduction merges.
FAN_IN = 16

# Stepping by this fraction of the shards distributes the first shards of any sequence of batches evenly.
INVERSE_GOLDEN_RATIO = 0.6180339887498949


def search_in_rounds(
    shards: Sequence[Any],
    batch_index: int,
    submit_search: Callable[[Any, Delayed | None], Delayed],
    merge_results: Callable[..., Any],
    get_radii: Callable[..., Any],
) -> Delayed:
    """Return the merged results of `submit_search(shard, radii)` for all `shards`. `batch_index` selects the first."""
    first = int(batch_index * INVERSE_GOLDEN_RATIO % 1 * len(shards))
    pending = [*shards[first:], *shards[:first]]
    merged, round_size = submit_search(pending.pop(0), None), ROUND_GROWTH_FACTOR
    while pending:
        radii = delayed(get_radii)(merged)
        results = [merged, *(submit_search(shard, radii) for shard in pending[:round_size])]
        pending, round_size = pending[round_size:], round_size * ROUND_GROWTH_FACTOR
        merged = tree_reduce(results, merge_results)
    return merged


def tree_reduce(results: Sequence[Delayed], combine: Callable[..., Any], *args: Any) -> Delayed:
    """Reduce `results` to one, with tasks that each call `combine` on `args` and up to `FAN_IN` results."""
    while len(results) > 1:
        starts = range(0, len(results), FAN_IN)
        results = [delayed(combine)(*args, *results[start : start + FAN_IN]) for start in starts]
    return results[0]


@dataclass(frozen=True, eq=False)
class Shard:
    """A subset of the rows, indexed on one worker."""

    index: search.Index
    row_ids: int | np.ndarray  # The first row's ID if the IDs are consecutive; otherwise all IDs, ascending.
    mapping: Callable[[Matrix], Matrix] | None  # The metric's transform, if it was fitted on the rows of all shards.
    bounding_box: Floats | None = None  # The minimum and maximum of each coordinate, if the shard is a region.

    def __sizeof__(self) -> int:
        """Return the size in bytes, which Dask uses to decide on data transfers and on spilling to disk."""
        return self.index.nbytes + np.asarray(self.row_ids).nbytes


def build_shard(rows: Matrix, row_ids: int | np.ndarray, metric: Metric, options: dict[str, Any]) -> Shard:
    """Index `rows`, passing `options` as keyword arguments to the local `Index`."""
    mapping = metric.mapping if metric.is_fitted else None
    return Shard(search.Index(mapping(as_matrix(rows, "rows", 1)) if mapping else rows, **options), row_ids, mapping)


def search_shard(shard: Shard, radii: Floats | None, queries: Matrix, k: int, total_query_count: int) -> KnnResult:
    """Find the `k` nearest rows of `shard` within `radii`. `total_query_count` is what it expects over all batches."""
    queries = shard.mapping(as_matrix(queries, "queries", 1)) if shard.mapping else queries
    distances, rows = shard.index.search(queries, min(k, len(shard.index)), radii, total_query_count)
    row_ids = rows + shard.row_ids if isinstance(shard.row_ids, int) else shard.row_ids.take(rows)
    row_ids[rows == NO_ROW] = NO_ROW
    result = KnnResult(distances, row_ids)
    return result if k <= len(shard.index) else merge_shard_results(KnnResult.create_unfilled(len(rows), k), result)


def merge_shard_results(*results: KnnResult) -> KnnResult:
    """Merge `results` for the same queries, keeping as many neighbors as the first has."""
    merged = KnnResult.create_unfilled(*results[0].rows.shape)
    for result in results:  # Copy, because deserialized arrays may be read-only.
        merge_knn_results(merged, KnnResult(result.distances.copy(), result.rows.astype(np.int64)))
    return merged


def get_kth_distances(result: KnnResult) -> Floats:
    return result.distances[:, -1].copy()
