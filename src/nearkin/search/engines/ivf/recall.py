"""Calibrate `nprobe` for a target recall on a sample of queries with known true neighbors, and detect query drift.

The *rank* of a neighbor is the index of its list among the lists ordered by distance from the query, so the neighbor
is found if `nprobe` exceeds its rank. docs/search.md describes the method.
"""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nearkin.search.engines.deduplicate import hash_rows
from nearkin.search.results import Floats, Ints, Matrix, find_in_sorted

# The smallest and largest number of calibration queries. Each costs an exact search; more allow a smaller margin.
MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE = 64, 1024

# The sample's recall, minus this many standard errors, may be at most RECALL_TOLERANCE below the target.
STANDARD_ERRORS, RECALL_TOLERANCE = 3.0, 0.004

# Two CUSUM tests monitor each drift statistic, a fast one and a sensitive one. Each ignores a shift of up to its slack,
# in standard deviations. A false alarm occurs about once in e^(2 * CUSUM_THRESHOLD) queries.
CUSUM_SLACKS, CUSUM_THRESHOLD = np.array([[0.5], [0.1]]), 6.0

# If nearly all neighbors lie in a query's first list, this floor keeps a single exception from counting as drift.
MIN_LOG_RANK_STD = 0.25

# The number of hashes of queries and calls that are kept, so that a repeated one does not count twice.
MAX_SEEN_HASHES = 1 << 16

_is_frozen = ContextVar("is_calibration_frozen", default=False)


@contextmanager
def freeze_calibration(is_frozen: bool) -> Iterator[None]:
    """If `is_frozen`, exclude this thread's queries from calibration and from drift detection within the block."""
    token = _is_frozen.set(is_frozen)
    try:
        yield
    finally:
        _is_frozen.reset(token)


@dataclass
class Recall:
    """The target and the measured recall, shared by an index and its engines."""

    target: float
    measured: float | None = None

    def record_measurement(self, recall: float) -> None:
        """Keep the lowest `recall` of one call, which may search several segments, and each more than once."""
        self.measured = recall if self.measured is None else min(self.measured, recall)


def meets_recall(target_recall: float, miss_rates: Floats) -> bool:
    """Return whether other queries can be expected to reach `target_recall`, given the sample's `miss_rates`."""
    with_worst_case = np.append(miss_rates, 1.0)  # The next query may miss every neighbor, whatever a small sample did.
    upper_bound = with_worst_case.mean() + STANDARD_ERRORS * with_worst_case.std() / np.sqrt(len(with_worst_case))
    return bool(miss_rates.mean() <= 1 - target_recall and upper_bound <= 1 - target_recall + RECALL_TOLERANCE)


def find_min_nprobe(
    ranks: Ints, target_recall: float, max_nprobe: int, remaining_miss_fraction: float = 1.0
) -> int | None:
    """Return the smallest nprobe that meets `target_recall`, or None if `max_nprobe` does not.

    `remaining_miss_fraction` is the fraction of the misses that a later step, such as NN-descent, does not recover.
    """
    nprobes = range(2, max_nprobe + 1)  # With nprobe=1 every rank found is 0, so ranks could not show drift.
    index = bisect_left(
        nprobes,
        True,
        key=lambda nprobe: meets_recall(target_recall, remaining_miss_fraction * (ranks >= nprobe).mean(axis=1)),
    )
    return nprobes[index] if index < len(nprobes) else None


def isin_rowwise(elements: Ints, test_elements: Ints) -> Matrix:
    """Return `np.isin(elements[i], test_elements[i])` for every i."""
    offsets = np.arange(len(elements))[:, None] << 32
    return find_in_sorted(elements + offsets, (np.sort(test_elements, axis=1) + offsets).ravel())[1]


def compute_miss_rates(true_rows: Ints, rows: Ints) -> Floats:
    """Return the fraction of each query's `true_rows` that is absent from its `rows`."""
    return np.asarray(1 - isin_rowwise(true_rows, rows).mean(axis=1))


class DriftStatistics(NamedTuple):
    """Measures of each query's difficulty that need no exact search. Larger values predict more misses."""

    log_ranks: Floats  # the mean of log(1 + rank) over the neighbors that it found
    kth_distances: Floats  # more informative than `log_ranks` if k or nprobe is small


def _compute_rank_scores(values: Floats, reference: Floats) -> Floats:
    """Standardize `values` by their ranks in the sorted `reference`, so that neither scale nor outliers matter."""
    midranks = (reference.searchsorted(values, "left") + reference.searchsorted(values, "right") + 1) / 2
    return np.asarray(np.log(midranks / (len(reference) + 1 - midranks)) * np.sqrt(3) / np.pi)  # a logit of variance 1


@dataclass
class CalibrationSample:
    """The calibration queries for one k, the `nprobe` chosen on them, and the state of the drift tests."""

    nprobe: int | None = None  # None while the search must be exact
    recall: float = 1.0
    ground_truth: list[tuple[Floats, Ints, Ints]] = field(default_factory=list)  # (queries, true rows, their ranks)
    pending: list[Floats] = field(default_factory=list)  # queries without ground truth, which is cheaper in batches
    seen_hashes: set[int] = field(default_factory=set)
    log_rank_mean: float = 0.0
    log_rank_std: float = 1.0
    reference_distances: Floats = field(default_factory=lambda: np.empty(0))  # sorted
    cusums: Floats | float = 0.0  # tests x statistics

    @property
    def size(self) -> int:
        return sum(len(queries) for queries, _, _ in self.ground_truth)

    def select_queries(self, queries: Floats) -> tuple[Floats, Floats]:
        """Return a random subset of `queries`, and the unseen ones in it. Both are empty for a repeated call.

        Seen queries in a different call still count toward drift, since they may be just the hard ones of the sample.
        """
        if _is_frozen.get():
            return queries[:0], queries[:0]
        indices = np.arange(len(queries))
        if len(queries) > MAX_SAMPLE_SIZE:
            indices = np.random.default_rng(0).choice(len(queries), MAX_SAMPLE_SIZE, replace=False)
        index_by_hash = dict(zip(hash_rows(queries[indices]).tolist(), indices.tolist(), strict=True))
        if (call_hash := hash(tuple(index_by_hash))) in self.seen_hashes:
            return queries[:0], queries[:0]
        unseen = [index for query_hash, index in index_by_hash.items() if query_hash not in self.seen_hashes]
        if len(self.seen_hashes) > MAX_SEEN_HASHES:
            self.seen_hashes = set()
        self.seen_hashes.update(index_by_hash, [call_hash])
        return queries[[*index_by_hash.values()]], queries[unseen]

    def enqueue_queries(self, queries: Floats) -> Floats | None:
        """Add `queries` to `pending`. Once those would double or fill the sample, remove and return them."""
        free_count = MAX_SAMPLE_SIZE - self.size
        if not free_count:
            return None
        self.pending.append(queries)
        if sum(map(len, self.pending)) < min(max(self.size, MIN_SAMPLE_SIZE), free_count):
            return None
        batch, self.pending = np.concatenate(self.pending)[:free_count], []
        return batch

    def set_reference(self, statistics: DriftStatistics) -> None:
        """Make `statistics` the reference distribution of the drift tests, and reset those."""
        self.log_rank_mean, self.log_rank_std = (
            float(statistics.log_ranks.mean()),
            max(float(statistics.log_ranks.std()), MIN_LOG_RANK_STD),
        )
        self.reference_distances, self.cusums = np.sort(statistics.kth_distances), 0.0

    def detect_drift(self, statistics: DriftStatistics) -> bool:
        """Update the CUSUM tests. Return whether the queries are harder than the sample, or many and much easier."""
        z_scores = (statistics.log_ranks - self.log_rank_mean) / self.log_rank_std
        shifts = np.array(
            [z_scores.sum(), _compute_rank_scores(statistics.kth_distances, self.reference_distances).sum()]
        )
        slacks = np.maximum(CUSUM_SLACKS, 3 / np.sqrt(self.size))  # The reference has a sampling error of its own.
        self.cusums = np.maximum(self.cusums + shifts - slacks * len(z_scores), 0)
        are_easier = 2 * len(z_scores) > MAX_SAMPLE_SIZE and z_scores.mean() < -CUSUM_SLACKS.max()
        return bool(are_easier or (self.cusums * slacks > CUSUM_THRESHOLD).any())
