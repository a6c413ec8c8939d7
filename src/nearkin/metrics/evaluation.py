"""Scores with their bootstrap standard errors and baselines, their text and JSON forms, and regression errors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nearkin._logging import format_significant
from nearkin.metrics.scorers import Scorer
from nearkin.preprocessing.target import Target
from nearkin.search.results import concatenate_ranges

# Bootstrap resamples for one standard error. More reduce its noise and take longer.
RESAMPLE_COUNT = 100

# Output values in one resample. With more, the standard error of a smaller resample is rescaled, which bounds the time.
MAX_RESAMPLE_VALUES = 40_000


class Estimate(NamedTuple):
    """A score, its standard error, and the score of the prior."""

    value: float
    standard_error: float
    baseline: float

    def to_dict(self) -> dict[str, float]:
        """Return the fields under their keys in model files and JSON output."""
        return {"value": self.value, "standard_error": self.standard_error, "baseline": self.baseline}


@dataclass(frozen=True, eq=False, kw_only=True)
class Evaluation:
    """A model's outputs for some rows, and the true targets of those rows."""

    y_true: Target
    outputs: np.ndarray
    baseline: np.ndarray  # The prior, which ignores the columns: one for all rows, or one per row.
    groups: np.ndarray | None = None  # A group ID per row. Rows of one group are not independent.

    def estimate_score(self, scorer: Scorer) -> Estimate:
        """Return the value of `scorer`, with its standard error and baseline."""
        priors = np.broadcast_to(self.baseline, self.outputs.shape)
        value = scorer.loss_to_value(scorer.compute_loss(self.outputs, self.y_true))
        # With no threshold, the baseline always predicts the majority class.
        baseline = scorer.loss_to_value(scorer.compute_loss(priors, replace(self.y_true, threshold=None)))
        return Estimate(value, self._bootstrap_standard_error(scorer), baseline)

    def _bootstrap_standard_error(self, scorer: Scorer) -> float:
        """Return the standard error of `scorer`, resampling whole groups if there are any."""
        reduced, row_count = scorer.reduce_outputs(self.outputs, self.y_true), len(self.outputs)
        order = np.arange(row_count) if self.groups is None else np.argsort(self.groups, kind="stable")
        starts = order if self.groups is None else np.unique(self.groups[order], return_index=True)[1]
        sizes, fraction = np.diff(starts, append=row_count), min(MAX_RESAMPLE_VALUES / reduced.size, 1)
        draw_count, values = max(round(fraction * len(starts)), min(len(starts), 50)), []
        for draws in np.random.default_rng(0).integers(len(starts), size=(RESAMPLE_COUNT, draw_count)):
            rows = draws if self.groups is None else order[concatenate_ranges(starts[draws], sizes[draws])]
            values.append(scorer.loss_to_value(scorer.loss(reduced[rows], self.y_true.take(rows))))
        values = [value for value in values if not np.isnan(value)]
        return float(np.std(values) * np.sqrt(draw_count / len(starts))) if values else np.nan


def format_score_value(scorer: Scorer, value: float, formatter: Callable[[float], str] = format_significant) -> str:
    """Format a `value` of `scorer`: as a percentage for the accuracies, and otherwise with `formatter`."""
    if math.isnan(value):
        return "undefined"
    return f"{value:.2%}" if scorer.name in ("accuracy", "balanced_accuracy") else formatter(value)


def format_estimate(scorer: Scorer, estimate: Estimate, formatter: Callable[[float], str] = format_significant) -> str:
    """Format each field of `estimate` as `format_score_value` does."""
    value, error, baseline = (format_score_value(scorer, number, formatter) for number in estimate)
    return f"{value} +/- {error} (always guessing: {baseline})"


def positive_class_to_json(scorer: Scorer) -> dict[str, str]:
    """Return the JSON field that names the positive class of `scorer`, or no field if it scores all classes."""
    return {} if scorer.positive is None else {"class": scorer.positive}


def estimate_to_json(estimate: Estimate) -> dict[str, float | None]:
    """Return the JSON fields of `estimate`, with None for NaN."""
    return {name: None if math.isnan(value) else float(value) for name, value in estimate.to_dict().items()}


class ErrorSummary(NamedTuple):
    """Statistics of a regressor's errors. RMSE alone misleads, since a few large errors can dominate it."""

    median: float  # The median absolute error.
    mae: float
    r_squared: float | None  # None if the target is constant.


def summarize_errors(y_true: Target, y_pred: np.ndarray) -> ErrorSummary:
    """Summarize the errors of `y_pred`, weighted by the sample weights of `y_true`."""
    errors, weights = np.abs(y_true.values - y_pred), y_true.sample_weights
    median = np.median(errors) if weights is None else np.quantile(errors, 0.5, weights=weights, method="inverted_cdf")
    variance = np.average((y_true.values - np.average(y_true.values, weights=weights)) ** 2, weights=weights)
    has_variance = np.ptp(y_true.values) > 0 and variance > 0
    return ErrorSummary(
        median=float(median),
        mae=float(np.average(errors, weights=weights)),
        r_squared=float(1 - np.average(errors**2, weights=weights) / variance) if has_variance else None,
    )
