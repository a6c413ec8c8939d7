"""Attribution of a prediction to the training rows: their weights, and how far the query is from them.

`explanation_view.py` renders an `Attribution`, and `explanation.py` combines the two in the public `Explanation`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nearkin.inspection.column_profile import get_column_profile
from nearkin.inspection.novelty import NoveltyScores, compute_far_mask, score_novelty
from nearkin.model.ensemble import Model
from nearkin.model.scenarios import LaterRows
from nearkin.neighbors.aggregation import aggregate_mixture, compute_row_weights
from nearkin.preprocessing.dataset import Dataset
from nearkin.search.engines.deduplicate import DuplicateGroups
from nearkin.search.results import concatenate_ranges


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelSubset(Model):
    """The rows of a sharded model that are needed to explain some queries.

    Its members use the full model's distances, so those queries get the same predictions. Besides their neighbors, it
    holds the first row of each class, and the rows with the minimum and the maximum target.
    """

    sample_model: Model  # Holds a sample of all rows, and their extremes. `cache_per_model` computes statistics on it.
    full_prior: np.ndarray

    @cached_property
    def prior(self) -> np.ndarray:
        return self.full_prior

    @property
    def statistics_model(self) -> Model:
        return self.sample_model

    def _create_scenario_model(self, index: int) -> Model:
        scenario = replace(self.scenarios[index], conditions=())
        return replace(self, scenarios=(scenario,), sample_model=self.sample_model.select_scenario(index))

    @property
    def has_held_out_rows(self) -> bool:
        return False


class _GroupWeights(NamedTuple):
    """One member's weights for one query, per group of duplicate rows, because a group can be very large."""

    groups: DuplicateGroups
    group_ids: np.ndarray
    weights: np.ndarray


class WeightedRows(NamedTuple):
    """The training rows that contribute to one prediction, by descending weight."""

    row_indices: np.ndarray
    weights: np.ndarray
    neighbor_count: int  # The rows after the neighbors only hold the prior weight of their class.


@dataclass(kw_only=True)
class AttributionBatch:
    """The outputs and neighbor weights of queries that were explained together."""

    model: Model
    scenario_index: int
    queries: Dataset
    outputs: np.ndarray
    group_weights: list[list[_GroupWeights]]  # indexed by query, then by member

    @cached_property
    def far(self) -> np.ndarray:
        """The mask of far queries, which is cheaper to compute than `novelty_scores`."""
        if isinstance(self.model, ModelSubset):
            return self.novelty_scores.far
        return compute_far_mask(self.model, self.queries)

    @cached_property
    def novelty_scores(self) -> NoveltyScores:
        """The queries' novelty scores. They are computed lazily, because they need a separate search."""
        if not isinstance(self.model, ModelSubset):
            return score_novelty(self.model, self.queries)
        neighbor_indices = [
            np.concatenate([groups.members[groups.starts[group_ids]] for groups, group_ids, _ in by_member])
            for by_member in self.group_weights
        ]
        return score_novelty(self.model, self.queries, neighbor_indices)


class Attribution:
    """The training rows and weights that produce the prediction for the query at `query_index` in `batch`."""

    def __init__(self, batch: AttributionBatch, query_index: int) -> None:
        self.model, self.output, self._scenario_index = batch.model, batch.outputs[query_index], batch.scenario_index
        self._batch, self._query_index = batch, query_index

    @cached_property
    def query(self) -> Dataset:
        """The query, as the model parsed it."""
        return self._batch.queries.take(slice(self._query_index, self._query_index + 1))

    @property
    def later(self) -> bool:
        """Whether the query is later than all training rows, and so uses the ensemble from forward validation."""
        conditions = self.model.scenarios[self._scenario_index].conditions
        return any(isinstance(condition, LaterRows) for condition in conditions)

    @property
    def remoteness(self) -> float:
        """The distance to the nearest training row, divided by the median of that distance among the training rows."""
        return float(self._batch.novelty_scores.remoteness[self._query_index])

    @property
    def prediction(self) -> Any:
        """The predicted class or number."""
        return self.model.target.decode_predictions(self.output[None]).tolist()[0]

    @property
    def probabilities(self) -> dict[Any, float] | None:
        """The probability of each class, or None for a regressor."""
        classes = self.model.target.classes
        return None if classes is None else dict(zip(classes.tolist(), self.output.tolist(), strict=True))

    @property
    def rows(self) -> np.ndarray:
        """The numbers of the training rows that contribute to the prediction, by descending weight."""
        return self.model.row_metadata.numbers[self.weighted_rows.row_indices]

    @property
    def ids(self) -> np.ndarray:
        """The IDs of `rows`: the ID column's values, or labels of the pandas index. With neither, their numbers."""
        ids = self.model.row_metadata.ids
        # The object dtype keeps `remove` from interpreting the IDs as row numbers.
        return self.rows if ids is None else ids.values[self.weighted_rows.row_indices].astype(object)

    @property
    def weights(self) -> np.ndarray:
        """The weights of `rows`. They sum to 1, and the weighted sum of `targets` is the model's output."""
        return self.weighted_rows.weights

    @property
    def targets(self) -> np.ndarray:
        """The targets of `rows`."""
        return self.model.target.decode_labels(self.model.target.values[self.weighted_rows.row_indices])

    @property
    def lines(self) -> np.ndarray | None:
        """The line numbers of `rows` in the training file, or 0 for a row added later. None if there was no file."""
        line_numbers = self.model.row_metadata.line_numbers
        return None if line_numbers is None else line_numbers[self.weighted_rows.row_indices]

    @property
    def outside(self) -> list[str]:
        """The names of the columns in which the query lies far outside the training range."""
        out_of_range = get_column_profile(self.model).is_out_of_range(self.query.values[0])
        return [self.query.schema[index].name for index in np.flatnonzero(out_of_range)]

    @property
    def far(self) -> bool:
        """Whether the query is far from all training rows."""
        return bool(self._batch.far[self._query_index])

    @cached_property
    def weighted_rows(self) -> WeightedRows:
        """The rows with a nonzero weight, as indices into the model's training rows."""
        target, indices_by_member, weights_by_member = self.model.target, [], []
        for groups, indices, weights in self._batch.group_weights[self._query_index]:
            if groups.has_duplicates:  # Expand group IDs to row indices. Without duplicates they are equal.
                sizes = groups.starts[indices + 1] - groups.starts[indices]
                indices = groups.members[concatenate_ranges(groups.starts[indices], sizes)]
                weights = np.repeat(weights, sizes)
            indices_by_member.append(indices)
            weights_by_member.append(weights)
        row_indices, first_occurrences, inverse = np.unique(
            np.concatenate(indices_by_member), return_index=True, return_inverse=True
        )
        totals = np.bincount(inverse, np.concatenate(weights_by_member))
        if target.sample_weights is not None:
            totals *= target.sample_weights[row_indices]
        order = np.lexsort([first_occurrences, -totals])  # Among equal weights, the nearer row comes first.
        order = order[totals[order] != 0]
        return _add_prior_weights(self.model, row_indices[order], totals[order])


def attribute_queries(model: Model, scenario_index: int, queries: Dataset) -> AttributionBatch:
    """Predict `queries` with the scenario at `scenario_index`, and record each member's neighbor weights."""
    members = model.scenarios[scenario_index].members
    group_weights: list[list[_GroupWeights]] = [[] for _ in range(len(queries))]
    member_outputs = np.zeros((len(members), len(queries), model.target.output_count))
    for member, outputs in zip(members, member_outputs, strict=True):
        for batch in member.iter_neighborhoods(queries, member.k):
            outputs[batch.query_indices] = aggregate_mixture(batch, member.ensemble_weights, member.target_sums)
            weights = compute_row_weights(batch, member.ensemble_weights, member.target_sums)
            for query_index, (start, stop) in zip(
                batch.query_indices.tolist(), pairwise(batch.starts.tolist()), strict=True
            ):
                group_ids = batch.group_ids[start:stop]
                group_weights[query_index].append(_GroupWeights(batch.rows.groups, group_ids, weights[start:stop]))
    outputs = model.sum_member_outputs(member_outputs)
    return AttributionBatch(
        model=model, scenario_index=scenario_index, queries=queries, outputs=outputs, group_weights=group_weights
    )


def _add_prior_weights(model: Model, row_indices: np.ndarray, weights: np.ndarray) -> WeightedRows:
    """Add each class's prior smoothing weight to its top neighbor or, if it has none, to its first training row."""
    if not model.prior_smoothing:
        return WeightedRows(row_indices, weights, len(row_indices))
    prior_weights = model.prior_smoothing * model.prior
    present_classes, top_neighbors = np.unique(model.target.values[row_indices], return_index=True)
    weights[top_neighbors] += prior_weights[present_classes]
    prior_weights[present_classes] = 0
    order, absent_classes = np.argsort(-weights, kind="stable"), np.flatnonzero(prior_weights)
    extra_indices = model.first_row_by_class[absent_classes]
    weights = np.append(weights[order], prior_weights[absent_classes])
    return WeightedRows(np.append(row_indices[order], extra_indices), weights, len(row_indices))
