"""Build the k-NN graph of the indexed rows at a target recall, by IVF and one iteration of NN-descent.

A sample of the rows calibrates `nprobe`. NN-descent, which tries each row's neighbors' neighbors, about halves it.

A row's *edges* are its neighbors and some of its reverse neighbors. Its candidates are its edges and their edges.
Most of those lie in lists that it has already probed, so few distances are left to compute.
"""

from typing import NamedTuple

import numpy as np

from nearkin.runtime.jit import inline, kernel, unsigned
from nearkin.runtime.parallel import run_blocks
from nearkin.search.distance import DistanceFormula, ScaledMatrix, compute_reduced_bounds
from nearkin.search.engines.ivf.inverted_lists import CoarseQuantizer, search_exact
from nearkin.search.engines.ivf.recall import (
    MAX_SAMPLE_SIZE,
    compute_miss_rates,
    find_min_nprobe,
    isin_rowwise,
    meets_recall,
)
from nearkin.search.engines.quantized.engine import ScanEngine
from nearkin.search.engines.quantized.matmul import gather_rows
from nearkin.search.engines.quantized.quantizer import read_point
from nearkin.search.engines.quantized.rerank import Reranker, rerank_candidates
from nearkin.search.results import NO_ROW, Floats, Ints, KnnResult, Matrix
from nearkin.search.topk import CandidateBuffer, allocate_sort_scratch, merge_knn_results, write_neighbors
from nearkin.simd.vector import scalar_min

# Above this fraction of the rows scanned, the exact search is as fast, since it scores each pair once.
MAX_SCANNED_FRACTION = 0.3

# The fraction of IVF's misses that is assumed to remain after NN-descent; on embeddings it is 0.3 to 0.55. If the
# recall is not met, `nprobe` is chosen again for RETRY_MARGIN times the observed fraction, since each pass is costly.
REMAINING_MISS_FRACTION, RETRY_MARGIN = 0.33, 1.25

# The cost of NN-descent per neighbor, in scanned rows.
DESCENT_COST = 350

# The rows that a thread searches for at a time.
GRAPH_BATCH_ROWS = 2048

# The reverse neighbors kept per row, and the edges followed per edge. Doubling them finds 1% more neighbors.
MAX_REVERSE_EDGES, MAX_FOLLOWED_EDGES = 8, 24

# The candidates of one kernel call, which limits the time between checks for Ctrl-C.
MAX_CANDIDATES_PER_CALL = 1 << 19


class Graph(NamedTuple):
    """The input of NN-descent. Each array has one entry per row."""

    edges: Matrix  # reverse neighbors, then neighbors; NO_ROW where there is none
    probed_lists: Matrix  # the lists that the row has scanned
    list_ids: Matrix  # the list that contains the row


class VisitedTable(NamedTuple):
    """For each row and each list, the last query that visited it."""

    rows: Matrix
    lists: Matrix


def build_approximate_graph(
    engine: ScanEngine, quantizer: CoarseQuantizer, target_recall: float, k: int, thread_count: int
) -> tuple[KnnResult, float] | None:
    """Return each row's k nearest rows, itself included, and the recall on the others; None if exact is as fast.

    `engine` must scan the inverted lists that `quantizer` ranks.
    """
    rows, row_count = engine.rows, len(engine.rows.values)
    sample = np.random.default_rng(1).choice(row_count, min(MAX_SAMPLE_SIZE, row_count), replace=False)
    true_rows = search_exact(engine, gather_rows(rows, sample), k, thread_count).rows[:, k > 1 :]
    ranks, scanned_fractions = quantizer.rank_all_lists(gather_rows(rows, sample), true_rows, thread_count)
    ivf_only_nprobe = find_min_nprobe(ranks, target_recall, len(scanned_fractions)) or len(scanned_fractions)

    def choose_nprobe(remaining_miss_fraction: float, min_nprobe: int) -> int:
        """Return the nprobe that NN-descent needs, or `ivf_only_nprobe` if NN-descent costs more than it saves."""
        nprobe = find_min_nprobe(ranks, target_recall, ivf_only_nprobe, remaining_miss_fraction) or ivf_only_nprobe
        nprobe = min(max(nprobe, min_nprobe), ivf_only_nprobe)
        saved_rows = (scanned_fractions[ivf_only_nprobe - 1] - scanned_fractions[nprobe - 1]) * row_count
        return nprobe if saved_rows >= DESCENT_COST * k else ivf_only_nprobe

    nprobe = choose_nprobe(REMAINING_MISS_FRACTION, 1)
    if scanned_fractions[nprobe - 1] > MAX_SCANNED_FRACTION:
        return None
    result, probed_lists = KnnResult.create_unfilled(row_count, k), np.empty((row_count, 0), np.uint16)
    order = np.argsort(quantizer.list_ids, kind="stable")  # The rows of one list probe mostly the same lists.
    while nprobe < ivf_only_nprobe:
        previous_lists, probed_lists = probed_lists, np.empty((row_count, nprobe), np.uint16)
        _probe_more_lists(engine, quantizer, order, result, previous_lists, nprobe, thread_count, probed_lists)
        graph, sample_result = Graph(_build_edges(result.rows), probed_lists, quantizer.list_ids), result.take(sample)
        _run_descent(engine.formula, rows, graph, sample, sample_result, thread_count)
        if meets_recall(target_recall, miss_rates := compute_miss_rates(true_rows, sample_result.rows)):
            _run_descent(engine.formula, rows, graph, order, ordered_result := result.take(order), thread_count)
            result.distances[order], result.rows[order] = ordered_result
            break
        remaining_miss_fraction = (
            RETRY_MARGIN * miss_rates.mean() / max((ranks >= nprobe).mean(), miss_rates.mean(), 1e-9)
        )
        nprobe = choose_nprobe(remaining_miss_fraction, nprobe * 4 // 3 + 1)
    else:  # No NN-descent follows, so the probed lists need not be recorded.
        _probe_more_lists(engine, quantizer, order, result, probed_lists, nprobe, thread_count)
    if len(incomplete := np.flatnonzero(result.rows[:, -1] == NO_ROW)):
        result.distances[incomplete], result.rows[incomplete] = search_exact(
            engine, gather_rows(rows, incomplete), k, thread_count
        )
    return result, 1 - float(compute_miss_rates(true_rows, result.rows[sample]).mean())


def _probe_more_lists(
    engine: ScanEngine,
    quantizer: CoarseQuantizer,
    order: Ints,
    result: KnnResult,
    previous_lists: Matrix,
    nprobe: int,
    thread_count: int,
    output_lists: Matrix | None = None,
) -> None:
    """Update `result` from lists beyond each row's `previous_lists`, up to `nprobe`. Write all to `output_lists`."""
    previous_nprobe, k = previous_lists.shape[1], result.rows.shape[1]

    def process_block(start: int, stop: int) -> None:
        row_indices = order[start:stop]
        queries, neighbors, new_neighbors = (
            gather_rows(engine.rows, row_indices),
            result.take(row_indices),
            KnnResult.empty(len(row_indices), k),
        )
        list_ids = quantizer.find_nearest_lists(queries, nprobe, 1)
        if previous_nprobe:  # A larger nprobe may change the estimated ranking, and no list may be scanned twice.
            is_probed = isin_rowwise(list_ids, previous_lists[row_indices])
            list_ids = np.take_along_axis(
                list_ids, np.argsort(is_probed, axis=1, kind="stable")[:, : nprobe - previous_nprobe], axis=1
            )
        engine.search_lists(
            queries, list_ids, compute_reduced_bounds(engine.formula, neighbors.distances[:, -1]), new_neighbors, 1
        )
        merge_knn_results(neighbors, new_neighbors)
        result.distances[row_indices], result.rows[row_indices] = neighbors
        if output_lists is not None:
            output_lists[row_indices, :previous_nprobe], output_lists[row_indices, previous_nprobe:] = (
                previous_lists[row_indices],
                list_ids,
            )

    run_blocks(process_block, len(order), GRAPH_BATCH_ROWS, thread_count)


def _build_edges(neighbors: Ints) -> Matrix:
    edges = np.full((len(neighbors), MAX_REVERSE_EDGES + neighbors.shape[1]), NO_ROW, np.int32)
    edges[:, MAX_REVERSE_EDGES:] = neighbors
    _add_reverse_edges(edges, np.zeros(len(edges), np.uint8))
    return edges


@kernel
def _add_reverse_edges(edges: Matrix, reverse_counts: Matrix) -> None:
    """Fill in each row's reverse neighbors: first those that have it as their nearest, then as their second, etc."""
    for edge_index in range(MAX_REVERSE_EDGES, scalar_min(edges.shape[1], MAX_FOLLOWED_EDGES)):
        for row in range(len(edges)):
            neighbor = edges[row, edge_index]
            if neighbor != NO_ROW and neighbor != row and reverse_counts[neighbor] < MAX_REVERSE_EDGES:
                edges[neighbor, reverse_counts[neighbor]] = row
                reverse_counts[neighbor] += 1


def _run_descent(
    formula: DistanceFormula, rows: ScaledMatrix, graph: Graph, row_indices: Ints, result: KnnResult, thread_count: int
) -> None:
    """Improve `result`, which holds the neighbors of `row_indices`, by one iteration of NN-descent."""
    k, nlist, idle_tables = result.rows.shape[1], int(graph.list_ids.max()) + 1, list[VisitedTable]()
    capacity = graph.edges.shape[1] * (MAX_FOLLOWED_EDGES + 1) + 32

    def process_block(start: int, stop: int) -> None:
        try:
            visited = idle_tables.pop()
        except IndexError:
            visited = VisitedTable(np.full(len(graph.edges), NO_ROW, np.int32), np.full(nlist, NO_ROW, np.int32))
        reranker = Reranker(formula=formula, rows=rows, k=k, scratch=allocate_sort_scratch(capacity))
        candidates = CandidateBuffer(np.empty(capacity), np.empty(capacity), np.empty(capacity, np.int64))
        buffers, new_neighbors = (visited, candidates, np.empty(rows.values.shape[1])), KnnResult.empty(stop - start, k)
        _search_two_hops(
            reranker,
            graph,
            row_indices[start:stop],
            compute_reduced_bounds(formula, result.distances[start:stop, -1]),
            buffers,
            new_neighbors,
        )
        merge_knn_results(result.slice_queries(start, stop), new_neighbors)
        idle_tables.append(visited)

    run_blocks(process_block, len(row_indices), MAX_CANDIDATES_PER_CALL // capacity, thread_count)


@inline
def _append_unvisited(
    graph: Graph, visited: VisitedTable, candidates: CandidateBuffer, count: int, query: int, row: int
) -> int:
    """Append `row` to `candidates`, unless `query` has visited it or its list. Return the new count."""
    if row == NO_ROW or visited.lists[graph.list_ids[unsigned(row)]] == query or visited.rows[unsigned(row)] == query:
        return count
    visited.rows[unsigned(row)] = query
    candidates.lower[count], candidates.upper[count], candidates.rows[count] = 0.0, np.inf, row
    return count + 1


@kernel
def _search_two_hops(
    reranker: Reranker,
    graph: Graph,
    row_indices: Ints,
    bounds: Floats,
    buffers: tuple[VisitedTable, CandidateBuffer, Floats],
    result: KnnResult,
) -> None:
    """Fill `result` with the nearest rows within two edges of each of `row_indices`, outside its probed lists."""
    visited, candidates, point = buffers
    for index in range(len(row_indices)):
        query, count = row_indices[index], 0
        for list_id in graph.probed_lists[query]:
            visited.lists[list_id] = query
        for neighbor in graph.edges[query]:
            count = _append_unvisited(graph, visited, candidates, count, query, neighbor)
            for edge_index in range(0 if neighbor == NO_ROW else scalar_min(graph.edges.shape[1], MAX_FOLLOWED_EDGES)):
                count = _append_unvisited(
                    graph, visited, candidates, count, query, graph.edges[unsigned(neighbor), edge_index]
                )
        if count:
            count = rerank_candidates(
                reranker, read_point(reranker.rows, query, point), candidates, count, bounds[index], 0
            )[0]
        write_neighbors(reranker.formula, candidates, count, reranker.scratch, result, index)
