"""The tuning side of `model/scenarios.py`: which scenarios a dataset needs, and how each splits its rows."""

from typing import Any

import numpy as np

from nearkin.model.scenarios import Condition, LaterRows
from nearkin.model_selection.grid_search import TuningConfig
from nearkin.model_selection.seasonality import detect_time_column
from nearkin.model_selection.split import CrossValidationConfig
from nearkin.preprocessing.column_types.datetime import find_last_day
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.target import Target


def detect_scenarios(dataset: Dataset, target: Target, config: TuningConfig) -> list[tuple[Condition, ...]]:
    """Return the conditions of each scenario to tune besides the default one.

    In shuffled folds a held-out row has neighbors from its own week, which underestimates forecast error. So a date
    that affects `target` gets a scenario. A plain model gets none, nor does one with user-specified folds.
    """
    if config.search_space.plain or not config.validation.is_shuffled:
        return []
    column_index = detect_time_column(dataset, target)
    return [] if column_index is None else [(LaterRows(column_index, find_last_day(dataset.values[:, column_index])),)]


def build_validation(conditions: tuple[Condition, ...], dataset: Dataset, seed: Any) -> CrossValidationConfig:
    """Return a validation whose test rows meet `conditions` with respect to their training rows."""
    (condition,) = conditions
    days = dataset.values[:, condition.column_index]
    # A row with a missing or outlying date is assigned the earliest date.
    return CrossValidationConfig(seed=seed).with_times(
        np.where(days <= find_last_day(days), days, np.fmin.reduce(days))
    )


def record_validated_range(
    conditions: tuple[Condition, ...], validation: CrossValidationConfig, target: Target
) -> tuple[Condition, ...]:
    """Return `conditions` with the horizon that `validation`, the result of `build_validation`, covers."""
    (condition,), days = conditions, np.asarray(validation.groups)
    horizon_days = max(days[fold.test_rows].max() - days[fold.train].max() for fold in validation.split(target))
    return (condition._replace(horizon_days=float(horizon_days)),)
