"""The engine of an index that has a `recall`: each query scans only its `nprobe` nearest inverted lists."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from nearkin.runtime.parallel import get_global_lock
from nearkin.search.distance import DistanceFormula, ScaledMatrix
from nearkin.search.engines.brute_force import LazyEngine
from nearkin.search.engines.ivf.inverted_lists import (
    CoarseQuantizer,
    cast_like,
    choose_nlist,
    search_exact,
    train_lists,
)
from nearkin.search.engines.ivf.nn_descent import GRAPH_BATCH_ROWS, build_approximate_graph
from nearkin.search.engines.ivf.recall import (
    MAX_SAMPLE_SIZE,
    CalibrationSample,
    DriftStatistics,
    Recall,
    compute_miss_rates,
    find_min_nprobe,
)
from nearkin.search.engines.quantized.engine import ScanEngine
from nearkin.search.engines.quantized.filter import Filter, FilterPlan, select_filter_kind
from nearkin.search.engines.quantized.matmul import draw_row_sample
from nearkin.search.engines.quantized.partitions import MAX_PLANNED_QUERIES, InvertedLists
from nearkin.search.results import NO_ROW, UNBOUNDED, Floats, Ints, KnnResult

# With fewer rows, an exact search takes no longer than training the lists and calibrating `nprobe`.
MIN_IVF_ROWS = 30_000

# Above this fraction of the rows scanned, IVF is no faster than the exact search.
MAX_SCANNED_FRACTION = 0.5

# The size of the trial that predicts the scanned fraction before the lists are trained.
TRIAL_ROWS, TRIAL_NLIST, TRIAL_QUERIES, TRIAL_K = 4096, 64, 128, 4

# The limit on queries * nprobe in one batch, at 16 bytes each.
MAX_BATCH_PROBES = 1 << 21

# Calibration samples are kept for this many of the most recently used values of k.
MAX_CACHED_SAMPLES = 8


def train_lists_if_faster(
    rows: ScaledMatrix, formula: DistanceFormula, target_recall: float, thread_count: int
) -> InvertedLists | None:
    """Train inverted lists. Return None if `rows` are too few or too uniform to skip many at `target_recall`."""
    if len(rows.values) < MIN_IVF_ROWS:
        return None
    nlist, sample = choose_nlist(len(rows.values)), draw_row_sample(rows, TRIAL_ROWS)
    queries, trial_rows = sample[:TRIAL_QUERIES], cast_like(rows, sample[TRIAL_QUERIES:])
    quantizer = CoarseQuantizer(trial_rows, train_lists(trial_rows, TRIAL_NLIST, thread_count))
    true_rows = search_exact(ScanEngine(trial_rows, formula), queries, TRIAL_K, thread_count).rows
    ranks, scanned_fractions = quantizer.rank_all_lists(queries, true_rows, thread_count)
    scanned_fraction = scanned_fractions[int(np.quantile(ranks, min(target_recall, 0.95)))]
    # Extrapolate to `nlist`: each further split into TRIAL_NLIST lists multiplies the fraction by about this factor.
    if scanned_fraction ** (np.log(nlist) / np.log(TRIAL_NLIST)) > MAX_SCANNED_FRACTION:
        return None
    return train_lists(rows, nlist, thread_count)


class IVFEngine(ScanEngine):
    """IVF search with a calibrated `nprobe`. A query that has a bound, as in a radius search, is searched exactly."""

    def __init__(self, rows: ScaledMatrix, formula: DistanceFormula, lists: InvertedLists, recall: Recall) -> None:
        super().__init__(rows, formula)
        self.lists, self.recall, self.quantizer = lists, recall, CoarseQuantizer(rows, lists)
        self._samples: dict[int, CalibrationSample] = {}  # by k, least recently used first

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the calibration samples, which hold the user's queries."""
        return IVFEngine, (self.rows, self.formula, self.lists, self.recall)

    def _build_first_filter(self, k: int, thread_count: int) -> Filter:
        kind = select_filter_kind(self.formula, self.rows.values.shape[1])[0]
        plan = FilterPlan(query_count=MAX_PLANNED_QUERIES, kind=kind, projection=None, lists=self.lists)
        return Filter(self.rows, self.formula, plan, thread_count)

    @cached_property
    def _flat_engine(self) -> ScanEngine:
        """An engine without inverted lists, which is faster for many exact queries."""
        return ScanEngine(self.rows, self.formula)

    def search(self, queries: Floats, bounds: Floats, result: KnnResult, thread_count: int) -> None:
        is_bounded = bounds < UNBOUNDED
        if not is_bounded.any():
            self._calibrate_and_search(queries, result, thread_count)
        elif is_bounded.all():
            super().search(queries, bounds, result, thread_count)
        else:
            for mask in is_bounded, ~is_bounded:
                subset_result = KnnResult.empty(int(mask.sum()), result.rows.shape[1])
                self.search(queries[mask], bounds[mask], subset_result, thread_count)
                result.distances[mask], result.rows[mask] = subset_result

    def search_all_pairs(self, k: int, thread_count: int) -> KnnResult | None:
        if (graph := build_approximate_graph(self, self.quantizer, self.recall.target, k, thread_count)) is not None:
            result, recall = graph
            self.recall.record_measurement(recall)
            return result
        self._flat_engine.prepare_for_queries(len(self.rows.values), k, thread_count)
        if (exact_graph := self._flat_engine.search_all_pairs(k, thread_count)) is not None:
            return exact_graph
        result = KnnResult.empty(len(self.rows.values), k)
        for row_indices, queries in self._flat_engine.iter_rows(GRAPH_BATCH_ROWS * thread_count):
            result.distances[row_indices], result.rows[row_indices] = search_exact(
                self._flat_engine, queries, k, thread_count
            )
        return result

    def _calibrate_and_search(self, queries: Floats, result: KnnResult, thread_count: int) -> None:
        """Test some of `queries` for drift, add the new ones to the calibration sample, and then search for all."""
        k, neighbors, statistics = result.rows.shape[1], None, None
        with get_global_lock():
            sample = self._samples.pop(k, None) or CalibrationSample()
            self._samples = dict([*self._samples.items(), (k, sample)][-MAX_CACHED_SAMPLES:])
            (selected, unseen), nprobe = sample.select_queries(queries), sample.nprobe
        if len(selected) and nprobe is not None:
            neighbors, statistics = self._probe_with_statistics(selected, nprobe, k, thread_count)
        with get_global_lock():
            if self._should_replace_sample(sample, statistics, len(unseen), len(queries)):
                sample = self._samples[k] = CalibrationSample()
                (_, unseen), neighbors = sample.select_queries(queries), None
            if len(unseen) and (batch := sample.enqueue_queries(unseen)) is not None:
                self._calibrate_nprobe(sample, batch, k, thread_count)
        # The drift test's result is reused if it covers all of `queries` at the current `nprobe`.
        if neighbors is None or sample.nprobe != nprobe or not np.array_equal(selected, queries):
            neighbors = self._search_calibrated(sample, queries, k, thread_count)
        result.distances[:], result.rows[:] = neighbors
        self.recall.record_measurement(sample.recall)

    @staticmethod
    def _should_replace_sample(
        sample: CalibrationSample, statistics: DriftStatistics | None, unseen_count: int, query_count: int
    ) -> bool:
        """Return whether to replace `sample`.

        An exact search gives no `statistics`, but for a large `query_count` a new sample adds little to its cost.
        """
        if statistics is not None:
            return sample.detect_drift(statistics)
        return unseen_count > 0 and sample.nprobe is None and query_count >= 8 * MAX_SAMPLE_SIZE

    def _calibrate_nprobe(self, sample: CalibrationSample, queries: Floats, k: int, thread_count: int) -> None:
        """Add `queries` and their true neighbors to `sample`, choose its `nprobe`, and measure its recall."""
        true_rows = search_exact(self, queries, k, thread_count).rows
        ranks, scanned_fractions = self.quantizer.rank_all_lists(queries, true_rows, thread_count)
        sample.ground_truth.append((queries, true_rows, ranks))
        queries, true_rows, ranks = map(np.concatenate, zip(*sample.ground_truth, strict=True))
        max_nprobe, recall = int((scanned_fractions <= MAX_SCANNED_FRACTION).sum()), 1.0
        if (nprobe := find_min_nprobe(ranks, self.recall.target, max_nprobe)) is not None:
            result, statistics = self._probe_with_statistics(queries, nprobe, k, thread_count)
            recall = 1 - float(compute_miss_rates(true_rows, result.rows).mean())
            sample.set_reference(statistics)
        sample.nprobe, sample.recall = nprobe, recall

    def _search_calibrated(self, sample: CalibrationSample, queries: Floats, k: int, thread_count: int) -> KnnResult:
        """Search with `sample.nprobe`, or exactly if that is None."""
        if (nprobe := sample.nprobe) is None:
            return search_exact(self._flat_engine if sample.size == MAX_SAMPLE_SIZE else self, queries, k, thread_count)
        result, batch_size = KnnResult.empty(len(queries), k), MAX_BATCH_PROBES // nprobe
        for start in range(0, len(queries), batch_size):
            batch = queries[start : start + batch_size]
            self._probe_lists(
                batch,
                self.quantizer.find_nearest_lists(batch, nprobe, thread_count),
                result.slice_queries(start, start + batch_size),
                thread_count,
            )
        return result

    def _probe_with_statistics(
        self, queries: Floats, nprobe: int, k: int, thread_count: int
    ) -> tuple[KnnResult, DriftStatistics]:
        list_ids, result = (
            self.quantizer.find_nearest_lists(queries, nprobe, thread_count),
            KnnResult.empty(len(queries), k),
        )
        self._probe_lists(queries, list_ids, result, thread_count)
        ranks = self.quantizer.get_list_ranks(list_ids, result.rows)
        return result, DriftStatistics(np.log1p(ranks).mean(axis=1), result.distances[:, -1])

    def _probe_lists(self, queries: Floats, list_ids: Ints, result: KnnResult, thread_count: int) -> None:
        """Search each query's `list_ids`. A query whose lists hold fewer than k rows is searched exactly."""
        self.search_lists(queries, list_ids, np.full(len(queries), UNBOUNDED), result, thread_count)
        if len(incomplete := np.flatnonzero(result.rows[:, -1] == NO_ROW)):
            result.distances[incomplete], result.rows[incomplete] = search_exact(
                self, queries[incomplete], result.rows.shape[1], thread_count
            )


class LazyIVFEngine(LazyEngine):
    """An `IVFEngine` that is built once enough queries amortize it. Its `lists` can be saved before then."""

    def __init__(self, rows: ScaledMatrix, formula: DistanceFormula, lists: InvertedLists, recall: Recall) -> None:
        super().__init__(ScanEngine.name, rows, formula, partial(IVFEngine, rows, formula, lists, recall))
        self.lists = lists
