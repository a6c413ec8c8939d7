"""Validation scenarios: the kinds of query that a model has a separate ensemble and calibration set for.

A scenario is a conjunction of conditions on a query. A model's first scenario, the default, has none, so it accepts
every query. Each query is routed to the matching scenario with the most conditions.

To add a kind of scenario, define its condition here, its splitter in `model_selection/scenarios.py`, and its keys in
`serialization/`. Routing, tuning, adding and removing rows, and Dask need no change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nearkin.model.conformal import CalibrationSet
from nearkin.model.member import EnsembleMember
from nearkin.preprocessing.column_types.datetime import find_last_day
from nearkin.preprocessing.dataset import Dataset


class LaterRows(NamedTuple):
    """The condition that a query's date is after those of all training rows."""

    column_index: int
    last_date: float  # The latest training date, in days, ignoring outliers.
    horizon_days: float = 0.0  # The maximum number of days by which a validation row followed its training rows.

    def match_queries(self, queries: Dataset) -> np.ndarray:
        """Return a mask of the `queries` that meet the condition. A missing date does not."""
        return queries.values[:, self.column_index] > self.last_date

    def update_from_rows(self, dataset: Dataset) -> LaterRows:
        """Return the condition for a model whose training rows are now `dataset`."""
        return self._replace(last_date=find_last_day(dataset.values[:, self.column_index]))

    def get_extrapolation_limits(self) -> dict[int, float]:
        """Return, by column index, the training maximum that matching queries are expected to exceed."""
        return {self.column_index: self.last_date}


# The union of all condition types. Each has the three methods of `LaterRows`.
type Condition = LaterRows


@dataclass(frozen=True, eq=False)
class Scenario:
    """The ensemble and calibration set for the queries that meet all of `conditions`."""

    members: tuple[EnsembleMember, ...]
    calibration_set: CalibrationSet | None = None  # None if nothing was tuned, or once all its rows are removed.
    conditions: tuple[Condition, ...] = ()


def assign_scenarios(scenarios: Sequence[Scenario], queries: Dataset) -> np.ndarray:
    """Return, for each of `queries`, the index of the most specific of `scenarios` that it belongs to."""
    scenario_indices = np.zeros(len(queries), np.intp)
    for index in sorted(range(1, len(scenarios)), key=lambda index: len(scenarios[index].conditions)):
        masks = [condition.match_queries(queries) for condition in scenarios[index].conditions]
        scenario_indices[np.logical_and.reduce(masks)] = index
    return scenario_indices


def find_scenario(scenarios: Sequence[Scenario], *condition_types: type[Condition]) -> int | None:
    """Return the index of the scenario whose conditions are of exactly `condition_types`, or None."""
    for index, scenario in enumerate(scenarios):
        if set(map(type, scenario.conditions)) == set(condition_types):
            return index
    return None
