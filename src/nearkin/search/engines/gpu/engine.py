"""Split the rows into shards that fit the device and the queries into batches, and merge the shards' results."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from queue import SimpleQueue
from typing import Any

import torch

from nearkin.runtime.parallel import run_blocks
from nearkin.search.distance import TERM_SQUARED, DistanceFormula, ScaledMatrix
from nearkin.search.engines.base import Engine
from nearkin.search.engines.gpu.device import IS_INTERPRETED, LAUNCH_LOCK, find_device, get_free_bytes
from nearkin.search.engines.gpu.pipeline import TILE_ROWS, SearchContext, Shard, build_shard, search_batch
from nearkin.search.engines.gpu.quantize import fit_quantizer
from nearkin.search.engines.quantized.matmul import gather_rows
from nearkin.search.results import NO_ROW, Floats, Ints, KnnResult, Matrix, iter_index_batches
from nearkin.search.topk import search_row_blocks

# Batches in progress at once, each on its own thread and stream, so that transfers and host work overlap the kernels.
STREAM_COUNT = 1 if IS_INTERPRETED else 4

# Smaller batches start the device sooner and finish sooner after it. Each costs a fixed time on the host.
BATCH_QUERIES = 2560

# Fractions of the free memory: for one shard, for the shards that stay on the device, and for the streams' buffers.
SHARD_FRACTION, RESIDENT_FRACTION, WORKSPACE_FRACTION = 0.1, 0.6, 0.15

# These keep every index within a shard or a buffer below 2**31.
MAX_SHARD_ROWS, MAX_BUFFER_BYTES = 1 << 24, 1 << 30

# A candidate's query and position, its distance, and its copy in the results.
CANDIDATE_BYTES = 8 + 8 + 16

# For each row while a shard is built: its statistics, its index in several orders, and the sort's buffers.
BUILD_BYTES = 128


class GpuEngine(Engine):
    name = "gpu"

    def __init__(self, rows: ScaledMatrix, formula: DistanceFormula) -> None:
        self.rows, self.formula, self.device = rows, formula, find_device()
        self.quantizer = fit_quantizer(rows, formula.term == TERM_SQUARED, self.device)
        free_bytes, row_count = get_free_bytes(self.device), len(rows.values)
        self.buffer_bytes = int(min(free_bytes * WORKSPACE_FRACTION / (2 * STREAM_COUNT), MAX_BUFFER_BYTES))
        row_bytes = rows.values[0].nbytes + self.quantizer.code_width + BUILD_BYTES
        shard_rows = min(free_bytes * SHARD_FRACTION / row_bytes, self.buffer_bytes / CANDIDATE_BYTES, MAX_SHARD_ROWS)
        self.shard_starts = range(0, row_count, max(int(shard_rows) // TILE_ROWS, 1) * TILE_ROWS)
        self.shards: dict[int, Shard] = {}
        resident_budget = free_bytes * RESIDENT_FRACTION
        for start in self.shard_starts:
            stop = min(start + self.shard_starts.step, row_count)
            with LAUNCH_LOCK:
                shard = build_shard(ScaledMatrix(*(array[start:stop] for array in rows)), self.quantizer)
            resident_budget -= sum(tensor.nbytes for tensor in shard if tensor is not None)
            self.shards[start] = shard if resident_budget >= 0 else shard.move_to("cpu")
        if not IS_INTERPRETED:
            torch.cuda.current_stream().synchronize()  # Searches run on other streams.

    def __reduce__(self) -> tuple[Any, ...]:
        return GpuEngine, (self.rows, self.formula)

    def search(self, queries: Matrix, bounds: Floats, result: KnnResult, thread_count: int) -> None:
        def search_shard(start: int, shard_bounds: Floats, shard_result: KnnResult) -> None:
            self._search_shard(self.shards[start], queries, shard_bounds, shard_result, thread_count)
            if start:
                shard_result.rows[shard_result.rows != NO_ROW] += start

        if len(self.shards) == 1:
            search_shard(0, bounds, result)
        else:
            search_row_blocks(search_shard, self.shard_starts, self.formula, bounds, result)

    def iter_rows(self, batch_size: int) -> Iterator[tuple[Ints, Floats]]:
        return (
            (indices, gather_rows(self.rows, indices))
            for indices in iter_index_batches(len(self.rows.values), batch_size)
        )

    def _search_shard(
        self, shard: Shard, queries: Matrix, bounds: Floats, result: KnnResult, thread_count: int
    ) -> None:
        if shard.values.device != self.device:
            shard = shard.move_to(self.device)
        context = SearchContext(
            shard=shard,
            quantizer=self.quantizer,
            formula=self.formula,
            max_candidates=max(self.buffer_bytes // CANDIDATE_BYTES, len(shard.order)),
            thread_count=thread_count,
        )
        streams = _get_streams(self.device)

        def search_block(start: int, stop: int) -> None:
            stream = streams.get()
            try:
                with nullcontext() if stream is None else torch.cuda.stream(stream):
                    search_batch(context, queries[start:stop], bounds[start:stop], result.slice_queries(start, stop))
            finally:
                try:
                    if stream is not None:
                        stream.synchronize()  # After an error, kernels may still read a shard that is then freed.
                finally:
                    streams.put(stream)

        # A query needs 2 bits for each row in the filter's lists, and 13 bytes for each column.
        query_bytes = max(len(shard.order) // 4, 13 * queries.shape[1])
        batch_size = min(BATCH_QUERIES, self.buffer_bytes // query_bytes)
        run_blocks(search_block, len(queries), batch_size, min(thread_count, STREAM_COUNT))


@cache
def _get_streams(device: torch.device) -> SimpleQueue[Any]:
    """Return the idle streams of `device`. All engines share them, since PyTorch caches memory for each stream."""
    streams: SimpleQueue[Any] = SimpleQueue()
    for _ in range(STREAM_COUNT):
        streams.put(None if IS_INTERPRETED else torch.cuda.Stream(device))
    return streams
