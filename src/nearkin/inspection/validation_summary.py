"""Held-out results that `fit`, `evaluate` and the report show beside a model's expected error.

They cover the two cases in which that error is misleading: a rare class, which is evaluated by how the model ranks its
rows, and rows that are later than the training rows, which have their own error from forward validation.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nearkin._logging import format_count
from nearkin.inspection.column_profile import decode_column, format_value
from nearkin.metrics.evaluation import Estimate, Evaluation
from nearkin.metrics.scorers import Scorer, ThresholdCurve, compute_threshold_curve, get_ranking_scorers
from nearkin.model.conformal import CalibrationSet
from nearkin.model.cross_validation import get_calibration
from nearkin.model.ensemble import Model
from nearkin.model.scenarios import LaterRows, assign_scenarios, find_scenario
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.target import Target, meets_threshold, uses_ranking_metric

# The thresholds to display. A rare class gets 0.5, and the lowest candidates that are at least half its prior.
RARE_CLASS_THRESHOLDS = [digit / 10**power for power in range(1, 7) for digit in (5, 2, 1)]
RARE_CLASS_THRESHOLD_COUNT = 4
COMMON_CLASS_THRESHOLDS = [0.9, 0.7, 0.5, 0.3, 0.1]

# The largest unit comes first.
UNITS_PER_DAY = {"day": 1, "hour": 24, "minute": 1440, "second": 86_400}


class OperatingPoint(NamedTuple):
    threshold: float
    flagged_fraction: float  # The fraction of rows whose probability is at least `threshold`.
    precision: float | None  # None if that fraction is zero.
    recall: float


@dataclass(frozen=True, eq=False)
class BinaryRanking:
    """A binary classifier's probabilities of the positive class, for rows whose true classes are `y_true`."""

    training_target: Target
    y_true: Target
    probabilities: np.ndarray

    @property
    def positive_label(self) -> object:
        return np.asarray(self.training_target.classes).tolist()[self.training_target.positive_index]

    @cached_property
    def is_positive(self) -> np.ndarray:
        return np.asarray(self.y_true.values == self.training_target.positive_index)

    @cached_property
    def weights(self) -> np.ndarray:
        return np.ones(len(self.probabilities)) if self.y_true.sample_weights is None else self.y_true.sample_weights

    @property
    def prevalence(self) -> float:
        """The weighted fraction of the rows that are positive."""
        return float(np.average(self.is_positive, weights=self.weights))

    @cached_property
    def curve(self) -> ThresholdCurve:
        return compute_threshold_curve(self.probabilities, self.y_true, self.training_target.positive_index)

    @cached_property
    def operating_points(self) -> list[OperatingPoint]:
        """The operating points at a few round thresholds and at the model's own, by descending threshold."""
        prior = self.training_target.compute_prior()[self.training_target.positive_index]
        low_thresholds = [value for value in RARE_CLASS_THRESHOLDS if value >= prior / 2][-RARE_CLASS_THRESHOLD_COUNT:]
        round_thresholds = low_thresholds if prior <= 0.2 else COMMON_CLASS_THRESHOLDS
        thresholds = {0.5, *round_thresholds, self.training_target.threshold or 0.5}
        return [self.compute_operating_point(threshold) for threshold in sorted(thresholds, reverse=True)]

    def compute_operating_point(self, threshold: float) -> OperatingPoint:
        weights = self.weights * meets_threshold(self.probabilities, threshold)
        predicted_positives, true_positives = float(weights.sum()), float(weights @ self.is_positive)
        precision = true_positives / predicted_positives if predicted_positives else None
        recall = true_positives / float(self.weights @ self.is_positive)
        return OperatingPoint(threshold, predicted_positives / float(self.weights.sum()), precision, recall)


def build_ranking(training_target: Target, y_true: Target, outputs: np.ndarray) -> BinaryRanking | None:
    """Build the ranking of `outputs`. Return None unless there are two classes, and `y_true` contains both."""
    if training_target.output_count != 2:
        return None
    ranking = BinaryRanking(training_target, y_true, outputs[:, training_target.positive_index])
    return ranking if ranking.curve.has_both_classes else None


def build_held_out_ranking(model: Model) -> BinaryRanking | None:
    """Build the ranking of the held-out rows. Return None unless `model` is binary, and they contain both classes."""
    if model.target.output_count != 2 or not model.has_held_out_rows:
        return None
    evaluation = _build_binary_evaluation(model, get_calibration(model))
    return build_ranking(model.target, evaluation.y_true, evaluation.outputs)


def estimate_ranking_scores(model: Model) -> dict[Scorer, Estimate]:
    """Return the held-out AUC and average precision, if `model` is evaluated by them and they are defined."""
    if not uses_ranking_metric(model.target) or not model.has_held_out_rows:
        return {}
    scores, calibration_set = get_ranking_scorers(model.target), get_calibration(model)
    if model.target.output_count == 2:
        if build_held_out_ranking(model) is None:
            return {}
        # The estimates from fitting account for groups of rows, but may be absent, or based on other rows or weights.
        if not calibration_set.ranking_estimates or calibration_set.is_outdated or model.class_factors:
            return {score: _build_binary_evaluation(model, calibration_set).estimate_score(score) for score in scores}
    return dict(zip(scores, calibration_set.ranking_estimates, strict=False))


def _build_binary_evaluation(model: Model, calibration_set: CalibrationSet) -> Evaluation:
    """Evaluate `calibration_set` with sample weights, but without class weights."""
    y_true = model.unbalanced_target.take(calibration_set.rows)
    outputs = np.column_stack(
        [calibration_set.get_class_probabilities(model.target, class_index) for class_index in (0, 1)]
    )
    return Evaluation(y_true=y_true, outputs=outputs, baseline=model.prior)


class ForwardSummary(NamedTuple):
    """The result of forward validation, which applies to rows that are later than the training rows."""

    model: Model  # The model that predicts those rows.
    calibration_set: CalibrationSet
    column_name: str
    last_date: str
    horizon_days: float

    @property
    def horizon_text(self) -> str:
        """`horizon_days` in the largest unit in which it is at least 2."""
        unit = next((unit for unit, per_day in UNITS_PER_DAY.items() if self.horizon_days * per_day >= 2), "second")
        return format_count(round(self.horizon_days * UNITS_PER_DAY[unit]), unit)


def summarize_forward_validation(model: Model) -> ForwardSummary | None:
    """Summarize the forward validation of `model`. Return None if later rows have no error estimate of their own."""
    index = find_scenario(model.scenarios, LaterRows)
    if index is None or (calibration_set := model.scenarios[index].calibration_set) is None:
        return None
    (condition,) = model.scenarios[index].conditions
    column, days = model.dataset.schema[condition.column_index], model.dataset.values[:, condition.column_index]
    return ForwardSummary(
        model=model.select_scenario(index),
        calibration_set=calibration_set,
        column_name=column.name,
        last_date=format_value(decode_column(column, np.array([condition.last_date]), days)[0]),
        horizon_days=condition.horizon_days,
    )


def count_later_queries(model: Model, queries: Dataset, mask: np.ndarray) -> int:
    """Return how many of the `queries` selected by `mask` the scenario of `summarize_forward_validation` predicts."""
    index = find_scenario(model.scenarios, LaterRows)
    return 0 if index is None else int(np.sum(assign_scenarios(model.scenarios, queries)[mask] == index))
