"""Unsupervised detection of rows that were entered twice, exactly or with a typo.

As in Fellegi-Sunter record linkage, each cell on which two rows agree adds a *match weight*: minus the log of the
frequency of its value. Columns are correlated, so unrelated rows agree on much by chance. A pair is therefore scored by
its *excess weight* over the rows' other close matches. Each differing cell is penalized, and less so if it is a typo.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import product, takewhile
from operator import eq
from typing import NamedTuple

import numpy as np

from nearkin.audit.spill_tree import (
    find_neighbors_without_self,
    iter_leaf_neighbors,
    select_rescore_candidates,
    should_use_spill_tree,
)
from nearkin.inspection.column_profile import decode_column, format_value
from nearkin.model.duplicate_leakage import hash_column, replace_nan_with_sentinel
from nearkin.model.member import encode_training_rows
from nearkin.preprocessing.column_types import Column, DateColumn, TextColumn
from nearkin.preprocessing.column_types.feature import get_feature_columns
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.encoder import fit_encoder
from nearkin.preprocessing.schema_inference import NAMES_OR_CODES_REASON, ColumnOverrides
from nearkin.search import Index
from nearkin.search.engines.deduplicate import group_duplicate_rows
from nearkin.search.factory import EngineName
from nearkin.search.results import NO_ROW

# The number of nearest neighbors that each row is compared with.
CANDIDATE_COUNT = 8

# The match of this rank is the baseline for chance agreement. With a lower rank, triplicates would mask each other.
BASELINE_RANK = 3

# A pair's excess weight must be above log(row count) plus this margin.
WEIGHT_MARGIN = 2.0

# Near duplicates differ in one cell, or by typos in up to this fraction of their cells.
MAX_MISMATCH_FRACTION = 0.25

# Each differing cell costs log(column count), plus this penalty unless it is a typo. With a lower penalty, repeated
# measurements of one instrument or household are reported as duplicates.
NON_TYPO_PENALTY = 3.0

# Shorter strings are always about one edit apart, so their edit distance is no sign of a typo.
MIN_TYPO_LENGTH = 3

# Two numbers agree within this fraction of the column's 5th-to-95th percentile range.
NUMERIC_TOLERANCE = 0.003

# Two texts or vectors agree within this fraction of the column's mean squared pairwise distance.
FEATURE_TOLERANCE = 0.35

# The match weight of a text, relative to another cell with the same frequency.
TEXT_WEIGHT = 2.5

# Name columns are compared only up to this row count, because encoding them as text takes much time and memory.
MAX_NAME_MATCHING_ROWS = 50_000

# The number of cells compared per batch, which bounds memory use.
COMPARISON_BATCH_SIZE = 1 << 21


class Duplicates(NamedTuple):
    """Results per row. Other rows are given by index, or as NO_ROW if there is none."""

    copy_of: np.ndarray  # The first identical row, if it is an earlier one.
    is_significant: np.ndarray  # Whether the row's values are jointly too rare to be repeated by chance.
    near_duplicate_of: np.ndarray  # An earlier row of which this is a near duplicate. An exact copy has none.
    excess_weight: np.ndarray  # Of that near-duplicate pair.


class _CandidateMatches(NamedTuple):
    """Arrays of shape (rows, candidates) that compare each row with its candidate duplicates."""

    candidates: np.ndarray
    weights: np.ndarray
    mismatch_counts: np.ndarray

    @property
    def baseline_weight(self) -> np.ndarray:
        """Each row's match weight by chance. Even with independent columns, its best match has about log(row count)."""
        return np.asarray(np.maximum(np.sort(self.weights, axis=1)[:, -BASELINE_RANK], np.log(len(self.candidates))))


def add_name_columns(dataset: Dataset, read_dataset: Callable[[ColumnOverrides], Dataset]) -> Dataset:
    """Return `dataset` plus, as text, the columns that were dropped as names. `read_dataset` reads the table again."""
    names = [name for name, reason in dataset.dropped_columns.items() if reason == NAMES_OR_CODES_REASON]
    if not names or len(dataset) > MAX_NAME_MATCHING_ROWS:
        return dataset
    texts = read_dataset(
        ColumnOverrides(text=names, ignore=[name for name in dataset.input_names if name not in names])
    )
    schema, values = (*dataset.schema, *texts.schema), np.hstack([dataset.values, texts.values])
    order = np.argsort([dataset.input_names.index(column.name) for column in schema])
    dropped = {name: reason for name, reason in dataset.dropped_columns.items() if name not in names}
    return replace(
        dataset,
        schema=tuple(schema[index] for index in order),
        values=values.take(order, axis=1),
        dropped_columns=dropped,
    )


def find_duplicates(dataset: Dataset, engine: EngineName = "auto", n_jobs: int | None = None) -> Duplicates:
    """Find the exact and the near duplicates among the rows of `dataset`."""
    values, rows = replace_nan_with_sentinel(dataset.values), np.arange(len(dataset))
    groups = group_duplicate_rows(values)
    representatives, group_count = groups.representative_indices, len(groups.representative_indices)
    result = Duplicates(
        copy_of=np.where(representatives[groups.group_ids] < rows, representatives[groups.group_ids], NO_ROW),
        is_significant=np.zeros(len(rows), bool),
        near_duplicate_of=np.full(len(rows), NO_ROW),
        excess_weight=np.zeros(len(rows)),
    )
    if group_count <= BASELINE_RANK:
        return result

    matcher = _RecordMatcher(dataset.take(representatives), n_jobs)
    neighbors = _find_candidates(matcher.points, engine, n_jobs)
    variants = _find_single_cell_variants(matcher.values)
    matches = matcher.compare_candidates(np.arange(group_count), neighbors, variants)
    left, right, excess = matcher.select_pairs(matches)
    if len(left) and should_use_spill_tree(*matcher.points.shape):
        # A leaf may lack a row's other close matches, which would show that a pair agrees by chance.
        best = select_rescore_candidates(excess)
        rescored = np.union1d(left[best], right[best])
        neighbors = find_neighbors_without_self(matcher.points, rescored, CANDIDATE_COUNT, n_jobs)[1]
        exact_matches = matcher.compare_candidates(rescored, neighbors, variants[rescored])
        for estimated, exact in zip(matches, exact_matches, strict=True):
            estimated[rescored] = exact
        left, right, excess = matcher.select_pairs(matches)
    copy_excess = matcher.exact_weights.sum(axis=1) - matches.baseline_weight
    result.is_significant[:] = (copy_excess > matcher.threshold)[groups.group_ids]
    earlier, later = representatives[np.minimum(left, right)], representatives[np.maximum(left, right)]
    order = np.lexsort([earlier, -excess])
    best = order[np.unique(later[order], return_index=True)[1]]
    result.near_duplicate_of[later[best]], result.excess_weight[later[best]] = earlier[best], excess[best]
    return result


def _find_candidates(points: np.ndarray, engine: EngineName, n_jobs: int | None) -> np.ndarray:
    """Return the indices of up to `CANDIDATE_COUNT` nearest other `points` of each point."""
    if not should_use_spill_tree(*points.shape):
        return Index(points, engine=engine, n_jobs=n_jobs).query(None, min(CANDIDATE_COUNT, len(points) - 1))[1]
    candidates = np.empty((len(points), CANDIDATE_COUNT), np.int64)
    for rows, _, neighbors in iter_leaf_neighbors(points, CANDIDATE_COUNT, n_jobs):
        candidates[rows] = neighbors
    return candidates


class _RecordMatcher:
    """Compares the rows of `dataset`, which must be distinct, by the match weights of their cells."""

    def __init__(self, dataset: Dataset, n_jobs: int | None) -> None:
        # Quantile scaling bounds how far a typo can move a row.
        encoder = fit_encoder(dataset, "quantile", "euclidean", compact=True)
        self.schema, self.points = dataset.schema, encode_training_rows(dataset, encoder, None, n_jobs)
        self.values, self.is_missing = replace_nan_with_sentinel(dataset.values), np.isnan(dataset.values)
        self.threshold = np.log(len(dataset)) + WEIGHT_MARGIN
        self.feature_coordinates = {
            index: np.flatnonzero(encoder.coordinate_to_column == index)
            for index in get_feature_columns(dataset)
            if index in encoder.coordinate_to_column
        }
        self.mean_squared_distances = {
            index: 2 * self.points[:, coordinates].var(axis=0).sum()
            for index, coordinates in self.feature_coordinates.items()
        }
        self.tolerances = np.array([*map(_compute_tolerance, self.schema, dataset.values.T, strict=True)])
        factors = ~self.is_missing * [TEXT_WEIGHT if isinstance(column, TextColumn) else 1 for column in self.schema]
        self.exact_weights = factors * np.column_stack([_compute_surprisal(values, 0) for values in self.values.T])
        self.fuzzy_weights = factors * np.column_stack(
            [*map(_compute_surprisal, self.values.T, self.tolerances, strict=True)]
        )

    def compare_candidates(self, rows: np.ndarray, neighbors: np.ndarray, variants: np.ndarray) -> _CandidateMatches:
        """Compare each of `rows` with its `neighbors`, and with its entry in `variants`, which differs in one cell."""
        candidates = np.column_stack(
            [neighbors, np.where((neighbors == variants[:, None]).any(axis=1), NO_ROW, variants)]
        )
        weights, mismatch_counts = np.empty(candidates.shape), np.empty(candidates.shape, np.int32)
        batch_size = COMPARISON_BATCH_SIZE // max(self.points.shape[1], self.values.shape[1]) + 1
        for start, rank in product(range(0, len(candidates), batch_size), range(candidates.shape[1])):
            batch = slice(start, start + batch_size)
            left, right = rows[batch], candidates[batch, rank]
            agrees, is_equal = self._compute_agreement(left, right), self.values[left] == self.values[right]
            fuzzy_weights = np.minimum(self.fuzzy_weights[left], self.fuzzy_weights[right])
            weights[batch, rank] = np.where(is_equal, self.exact_weights[left], fuzzy_weights * agrees).sum(axis=1)
            mismatch_counts[batch, rank] = (~agrees).sum(axis=1)
        return _CandidateMatches(candidates, weights * (candidates != NO_ROW), mismatch_counts)

    def select_pairs(self, matches: _CandidateMatches) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the two rows and the excess weight of each pair in `matches` that is a near duplicate."""
        (candidates, weights, mismatches), baseline, column_count = matches, matches.baseline_weight, len(self.schema)
        excess = weights - np.maximum(baseline[:, None], baseline[candidates]) - mismatches * np.log(column_count)
        max_mismatches = max(1, MAX_MISMATCH_FRACTION * column_count)
        left, ranks = np.nonzero((excess > self.threshold) & (mismatches <= max_mismatches))
        right = candidates[left, ranks]
        non_typo_counts = self._count_non_typos(left, right)
        excess = excess[left, ranks] - NON_TYPO_PENALTY * non_typo_counts
        is_match = (excess > self.threshold) & ((non_typo_counts == 0) | (mismatches[left, ranks] == 1))
        return left[is_match], right[is_match], excess[is_match]

    def _count_non_typos(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Count the cells in which rows `left` and `right` differ by more than a typo. A missing cell is a typo."""
        differs = ~self._compute_agreement(left, right) & ~self.is_missing[left] & ~self.is_missing[right]
        for index in np.flatnonzero(differs.any(axis=0)):
            pairs = np.flatnonzero(differs[:, index])
            sides = (self.values[rows[pairs], index] for rows in (left, right))
            texts = (
                [format_value(value, 15) for value in decode_column(self.schema[index], side, side)] for side in sides
            )
            differs[pairs, index] = [not _is_typo(*pair) for pair in zip(*texts, strict=True)]
        return np.asarray(differs.sum(axis=1))

    def _compute_agreement(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return a mask of the cells in which rows `left` and `right` are equal within tolerance."""
        agrees = np.abs(self.values[left] - self.values[right]) <= self.tolerances
        for index, coordinates in self.feature_coordinates.items():
            block = slice(coordinates[0], coordinates[-1] + 1)
            squared_distances = np.square(self.points[left, block] - self.points[right, block]).sum(axis=1)
            is_observed = ~self.is_missing[left, index] & ~self.is_missing[right, index]
            is_close = squared_distances < FEATURE_TOLERANCE * self.mean_squared_distances[index]
            agrees[:, index] |= is_observed & is_close
        return np.asarray(agrees)


def _compute_tolerance(column: Column, values: np.ndarray) -> float:
    """Return the largest difference at which two `values` of `column` agree."""
    observed = values[~np.isnan(values)]
    if column.is_nominal or not len(observed):
        return 0.0
    tolerance = NUMERIC_TOLERANCE * np.ptp(np.quantile(observed, [0.05, 0.95]))
    if isinstance(column, DateColumn) and len(steps := np.diff(np.unique(observed))):
        return float(min(tolerance, np.median(steps) / 2))  # Consecutive dates of a time series must not agree.
    return float(tolerance)


def _compute_surprisal(values: np.ndarray, tolerance: float) -> np.ndarray:
    """Return, for each of `values`, minus the log of the fraction of the others that are within `tolerance` of it."""
    order, surprisal = np.argsort(values), np.empty(len(values))
    ordered = values[order]
    counts = np.searchsorted(ordered, ordered + tolerance, "right") - np.searchsorted(ordered, ordered - tolerance) - 1
    surprisal[order] = np.log(len(values) / np.maximum(counts, 1))
    return surprisal


def _is_typo(left: str, right: str) -> bool:
    """Return whether `left` and `right` differ by a moved decimal point, or by one Damerau-Levenshtein edit."""
    left, right = (text.casefold().replace(".", "").lstrip("0") for text in (left, right))
    if (is_equal := left.rstrip("0") == right.rstrip("0")) or max(len(left), len(right)) < MIN_TYPO_LENGTH:
        return is_equal
    for _ in range(2):  # Strip the common prefix, and then the common suffix.
        prefix_length = sum(takewhile(bool, map(eq, left, right, strict=False)))
        left, right = left[prefix_length:][::-1], right[prefix_length:][::-1]
    return max(len(left), len(right)) <= 1 or (len(left) == 2 and left == right[::-1])


def _find_single_cell_variants(values: np.ndarray) -> np.ndarray:
    """Return, for each row of `values`, a row that differs from it in one cell, by any amount; or NO_ROW."""
    hashes = sum(hash_column(column, index) for index, column in enumerate(values.T))
    variants = np.full(len(values), NO_ROW)
    for index, column in enumerate(values.T):
        order = np.argsort(partial_hashes := hashes - hash_column(column, index), kind="stable")
        collisions = np.flatnonzero(np.diff(partial_hashes[order]) == 0)
        variants[order[collisions + 1]] = order[collisions]
    return variants
