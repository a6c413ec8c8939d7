"""Pure functions from neighborhoods and a weighting to predictions, and to the row weights that explain them.

Targets are summed once per group of identical rows. Every prediction is a weighted sum of those sums.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from typing import NamedTuple

import numpy as np

from nearkin.neighbors.neighborhoods import (
    NO_SELF_INDICES,
    TIE_TOLERANCE,
    GroupedRows,
    LocalFitWeights,
    Neighborhoods,
    RowWeights,
)
from nearkin.neighbors.source import NeighborSource, find_truncated_ties
from nearkin.neighbors.weights import RANK, WEIGHTINGS, Weighting, compute_kernel_weights, fill_kernel_weights
from nearkin.preprocessing.target import Target
from nearkin.runtime.jit import inline, kernel, unsigned
from nearkin.search.engines.deduplicate import DuplicateGroups
from nearkin.search.results import Floats, Ints

# Probabilities within this relative tolerance are tied, because fractional votes sum with rounding error.
CLASS_TIE_TOLERANCE = 1e-12

# Groups that single queries fetch beyond k after one had a truncated tie. They cost far less than a second search.
EXTRA_GROUPS_AFTER_TIE = 11

# A pseudo-weighting that measures how the nearest rows differ from each other: their class proportions, or the standard
# deviation of their targets. A larger k lowers its variance; a smaller k keeps it local.
LOCAL_DISPERSION = Weighting(16, "local dispersion")

# Several weightings, each with its fraction of the prediction.
WeightingMixture = Mapping[Weighting, float]


class SparseTargetSums(NamedTuple):
    """A groups x outputs CSR matrix. Group `g` owns the sums `starts[g]:starts[g + 1]`: one per class, or just one."""

    starts: np.ndarray
    outputs: np.ndarray  # The output column of each sum.
    values: np.ndarray
    row_sum_indices: np.ndarray  # For leave-one-out: the index of the sum that contains each row,
    row_values: np.ndarray  # and that row's contribution to it.


@dataclass(frozen=True, eq=False)
class GroupTargetSums:
    """A target, with its sample-weighted sums over each group of identical rows."""

    target: Target
    groups: DuplicateGroups
    sums: SparseTargetSums

    @cached_property
    def output_range(self) -> tuple[float, float]:
        """The minimum and maximum possible prediction."""
        return (self.target.values.min(), self.target.values.max()) if self.target.classes is None else (0.0, 1.0)

    @cached_property
    def moments(self) -> tuple[float, GroupTargetSums, GroupTargetSums]:
        """A scale, and the sums of the scaled deviations from the median target and of their squares."""
        deviations = self.target.values - np.median(self.target.values)
        scale = float(np.abs(deviations).max()) or 1.0
        first, second = (
            sum_targets_by_group(replace(self.target, values=(deviations / scale) ** n), self.groups) for n in (1, 2)
        )
        return scale, first, second


def sum_targets_by_group(target: Target, groups: DuplicateGroups) -> GroupTargetSums:
    """Sum `target`, times its sample weights, over each of `groups`."""
    if target.classes is None:
        outputs, row_values = np.zeros(len(target.values), np.int64), target.values
    else:
        outputs, row_values = target.values, np.ones(len(target.values))
    if target.sample_weights is not None:
        row_values = row_values * target.sample_weights
    starts, sum_indices, values = groups.starts, groups.group_ids, row_values
    if groups.has_duplicates:
        keys, sum_indices = np.unique(groups.group_ids * target.output_count + outputs, return_inverse=True)
        starts = np.searchsorted(keys, np.arange(len(starts)) * target.output_count)
        outputs, values = keys % target.output_count, np.bincount(sum_indices, row_values)
    sums = SparseTargetSums(
        starts=starts, outputs=outputs, values=values, row_sum_indices=sum_indices, row_values=row_values
    )
    return GroupTargetSums(target, groups, sums)


def compute_weighted_sum(neighbors: Neighborhoods, weights: RowWeights, target_sums: GroupTargetSums) -> np.ndarray:
    """Return one row per query: its class probabilities or its predicted value. NaN if it has no neighbor."""
    predictions = np.zeros((len(neighbors.query_indices), target_sums.target.output_count))
    inputs = (
        neighbors.starts,
        neighbors.distances,
        neighbors.group_ids,
        neighbors.self_indices,
        neighbors.rows.fair_ties,
    )
    _accumulate_predictions(*inputs, *weights, target_sums.sums, predictions)
    return predictions


@kernel
def _accumulate_predictions(
    starts: np.ndarray,
    distances: np.ndarray,
    group_ids: np.ndarray,
    self_indices: np.ndarray,
    fair_ties: bool,
    stops: np.ndarray,
    weights: np.ndarray,
    totals: np.ndarray,
    sums: SparseTargetSums,
    predictions: np.ndarray,
) -> None:
    """Fill the zeroed `predictions` from the arrays of `Neighborhoods` and `RowWeights`."""
    for query in range(len(predictions)):
        prediction, self_index = predictions[query], self_indices[query] if len(self_indices) else -1
        entries = range(unsigned(starts[query]), unsigned(stops[query]))
        if len(prediction) == 1 and len(sums.values) == len(sums.starts) - 1:  # Sum g then belongs to group g.
            total = 0.0
            for entry in entries:
                total += weights[entry] * _get_sum(sums, group_ids[entry], self_index)
            prediction[0] = total / totals[query]
            continue
        for entry in entries:
            group = unsigned(group_ids[entry])
            i, stop = sums.starts[group], sums.starts[group + unsigned(1)]
            while i < stop:
                prediction[unsigned(sums.outputs[unsigned(i)])] += weights[entry] * _get_sum(sums, i, self_index)
                i += 1
        max_probability = 0.0
        for output in range(unsigned(len(prediction))):
            prediction[output] /= totals[query]
            max_probability = prediction[output] if prediction[output] > max_probability else max_probability
        tied_count = 0
        for output in range(unsigned(len(prediction))):
            is_tied = prediction[output] >= max_probability * (1 - CLASS_TIE_TOLERANCE)
            prediction[output] = max_probability if is_tied else prediction[output]
            tied_count += is_tied
        if fair_ties and tied_count > 1:
            span = slice(starts[query], starts[query + 1])
            _break_tie(distances[span], group_ids[span], sums, self_index, prediction, max_probability)


@inline
def _get_sum(sums: SparseTargetSums, sum_index: int, self_index: int) -> float:
    """Return the sum at `sum_index`, without the contribution of row `self_index` unless that is -1."""
    if self_index >= 0 and sums.row_sum_indices[unsigned(self_index)] == sum_index:
        return sums.values[unsigned(sum_index)] - sums.row_values[unsigned(self_index)]
    return sums.values[unsigned(sum_index)]


@inline
def _break_tie(
    distances: Floats,
    group_ids: Ints,
    sums: SparseTargetSums,
    self_index: int,
    probabilities: Floats,
    max_probability: float,
) -> None:
    """Select, among the classes at `max_probability`, the one with the nearest row; among several, the first.

    Its probability is raised by one unit in the last place, so that labels and probabilities always agree.
    """
    winner, max_distance = len(probabilities), np.inf
    for entry in range(len(group_ids)):
        if distances[entry] > max_distance:
            break
        for i in range(sums.starts[group_ids[entry]], sums.starts[group_ids[entry] + 1]):
            output = sums.outputs[i]
            if output < winner and probabilities[output] == max_probability and _get_sum(sums, i, self_index) > 0:
                if winner == len(probabilities):
                    max_distance = distances[entry] * (1 + TIE_TOLERANCE)
                winner = output
    if winner < len(probabilities):
        probabilities[winner] = np.nextafter(max_probability, np.inf)


def aggregate_targets(neighbors: Neighborhoods, weighting: Weighting, target_sums: GroupTargetSums) -> np.ndarray:
    """Return one row per query under `weighting`: its class probabilities or its predicted value."""
    if weighting.name == LOCAL_DISPERSION.name:
        return _compute_local_dispersion(neighbors, weighting.k, target_sums)
    weights = WEIGHTINGS[weighting.name](neighbors, weighting.k)
    if isinstance(weights, LocalFitWeights):
        return _predict_local_fit(neighbors, weights, target_sums)[0]
    return compute_weighted_sum(neighbors, weights, target_sums)


def aggregate_mixture(neighbors: Neighborhoods, mixture: WeightingMixture, target_sums: GroupTargetSums) -> np.ndarray:
    """Return the weighted sum of the predictions under each weighting of `mixture`."""
    terms = (fraction * aggregate_targets(neighbors, weighting, target_sums) for weighting, fraction in mixture.items())
    return reduce(np.add, terms)


def compute_row_weights(
    neighbors: Neighborhoods, mixture: WeightingMixture, target_sums: GroupTargetSums
) -> np.ndarray:
    """Return, for each entry, the weight of each of its rows in the prediction of `mixture`, before sample weights."""
    combined = np.zeros(len(neighbors.group_ids))
    for (k, name), fraction in mixture.items():
        weights = WEIGHTINGS[name](neighbors, k)
        if isinstance(weights, LocalFitWeights):
            constant, linear = (fit.entry_weights / neighbors.repeat_per_entry(fit.totals) for fit in weights)
            slope_factors = neighbors.repeat_per_entry(_predict_local_fit(neighbors, weights, target_sums)[1])
            combined += fraction * (constant + slope_factors * (linear - constant))
        else:
            combined += fraction * (weights.entry_weights / neighbors.repeat_per_entry(weights.totals))
    return combined


def _compute_local_dispersion(neighbors: Neighborhoods, k: int, target_sums: GroupTargetSums) -> np.ndarray:
    weights = compute_kernel_weights(RANK, neighbors, k)
    if target_sums.target.classes is not None:
        return compute_weighted_sum(neighbors, weights, target_sums)
    scale, *moments = target_sums.moments
    mean, mean_square = (compute_weighted_sum(neighbors, weights, moment) for moment in moments)
    return scale * np.sqrt(np.maximum(mean_square - mean * mean, 0))


def _predict_local_fit(
    neighbors: Neighborhoods, weights: LocalFitWeights, target_sums: GroupTargetSums
) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictions, with slopes shrunk to stay within the target's range, and each query's slope factor."""
    means, (low, high) = compute_weighted_sum(neighbors, weights.constant, target_sums), target_sums.output_range
    slope_terms = compute_weighted_sum(neighbors, weights.linear, target_sums) - means
    margins = np.where(slope_terms < 0, low, high) - means
    overshoots = np.abs(slope_terms) > np.abs(margins) + 1e-12 * (high - low)
    factors = np.divide(margins, slope_terms, out=np.ones_like(margins), where=overshoots).min(axis=1).clip(0, 1)
    return (means + factors[:, None] * slope_terms).clip(low, high), factors


@cache
def _get_single_query_starts(entry_count: int) -> np.ndarray:
    return np.array((0, entry_count))


def predict_single_query(
    source: NeighborSource,
    grouped: GroupedRows,
    query: np.ndarray,
    k: int,
    kernel_id: int,
    target_sums: GroupTargetSums,
) -> np.ndarray | None:
    """Return `aggregate_targets` for one `query`, or None if the tie at rank `k` extends past the fetched groups.

    This fast path calls the batch kernels directly. For one query, building `Neighborhoods` and `RowWeights` would add
    half the cost of a tree search.
    """
    fair_ties, group_count = grouped.fair_ties, grouped.group_count
    extra_count = source.get_extra_group_counts(k)[0] if source.is_approximate else grouped.extra_group_count
    fetch_count = min(k + extra_count * fair_ties, group_count)
    distances, group_ids = source.query_groups(grouped, query, fetch_count, k)
    starts, distances, group_ids = _get_single_query_starts(fetch_count), distances[0], group_ids[0]
    (counts, group_weights), totals = grouped.get_counts_and_weights(group_ids), np.empty(1)
    if fair_ties and fetch_count < group_count and find_truncated_ties(starts, distances, counts, k, totals):
        grouped.extra_group_count = EXTRA_GROUPS_AFTER_TIE
        return None
    stops, weights, predictions = (
        np.empty(1, np.int64),
        np.empty(fetch_count),
        np.zeros((1, target_sums.target.output_count)),
    )
    fill_kernel_weights(starts, distances, counts, group_weights, fair_ties, k, kernel_id, stops, weights, totals)
    _accumulate_predictions(
        starts, distances, group_ids, NO_SELF_INDICES, fair_ties, stops, weights, totals, target_sums.sums, predictions
    )
    return predictions
