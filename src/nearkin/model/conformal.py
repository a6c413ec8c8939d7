"""A model's held-out predictions, and the prediction intervals and label sets that they calibrate.

The method is cross-conformal prediction: nonconformity scores come from the fold models, and predictions from the model
of all rows. Unlike split conformal prediction, it trains on every row, and its coverage is approximate.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from nearkin._logging import log_warning
from nearkin.metrics.evaluation import Estimate, Evaluation
from nearkin.metrics.scorers import Scorer, get_ranking_scorers, get_scorers, get_true_class_probabilities
from nearkin.metrics.thresholds import predict_classes_out_of_fold, should_tune_threshold
from nearkin.model.importance import FoldModel, Importances
from nearkin.preprocessing.target import Target, uses_ranking_metric

# Rows held out only for calibration. They give a 90% level a standard error of 0.7 points; more take longer.
TARGET_CALIBRATION_ROWS = 2000

# Held-out rows that a class needs for its own quantile in label sets. With fewer, one outlier would set the quantile.
MIN_CLASS_CALIBRATION_ROWS = 20

# The fraction of the mean local dispersion that is added to each one, since a few neighbors often agree by chance.
DISPERSION_OFFSET = 0.25


class ConformalConfig(NamedTuple):
    """The settings for a model's intervals and label sets."""

    is_class_conditional: bool = True  # Whether a class with enough held-out rows gets its own quantile in label sets.
    clips_at_zero: bool = True  # Whether intervals are clipped at 0 if no training target is negative.
    skips_repeated_rows: bool = False  # Whether an untuned model omits duplicates instead of grouping them in folds.


class CalibrationSet(NamedTuple):
    """Predictions for some training rows, each made without that row's target in any learning or selection."""

    rows: np.ndarray
    y_pred: np.ndarray
    conformal_statistics: np.ndarray  # The probability of the row's true class or, in regression, its local dispersion.
    error: Estimate
    fold_models: tuple[FoldModel, ...] = ()  # The models that made the predictions, to compute importances on demand.
    importances: Importances | None = None  # Replaces `fold_models` once computed.
    is_outdated: bool = False  # Whether rows were added or removed since tuning.
    period_count: int = 1  # In temporal validation, `rows` consists of this many equal blocks, one per time period.
    tuning_score: Estimate | None = None  # The estimate under the scorer that tuning used. It is not saved.
    ranking_estimates: tuple[Estimate, ...] = ()  # AUC and average precision, if the model is evaluated by those.

    def get_class_probabilities(self, target: Target, class_index: int) -> np.ndarray:
        """Return each row's probability of the class at `class_index` of a binary `target`."""
        return np.where(
            target.values[self.rows] == class_index, self.conformal_statistics, 1 - self.conformal_statistics
        )

    def compute_intervals(
        self, target: Target, y_pred: np.ndarray, dispersions: np.ndarray, level: float
    ) -> np.ndarray:
        """Return `y_pred` +/- the multiple of `dispersions` that covers a fraction `level` of the held-out errors."""
        errors = np.abs(target.values[self.rows] - self.y_pred)
        factor = _compute_conformal_quantile(
            errors / regularize_dispersions(self.conformal_statistics, self.conformal_statistics),
            level,
            self.period_count,
        )
        half_widths = factor * regularize_dispersions(dispersions, self.conformal_statistics)
        return np.column_stack([y_pred - half_widths, y_pred + half_widths])

    def compute_class_sets(
        self, target: Target, probabilities: np.ndarray, level: float, is_class_conditional: bool
    ) -> list[np.ndarray]:
        """Return a set of class indices for each row of `probabilities`, by descending probability.

        A set has the predicted class, and each class with a probability that a fraction `level` of its rows reached.
        """
        cutoffs = np.full(
            target.output_count, -_compute_conformal_quantile(-self.conformal_statistics, level, self.period_count)
        )
        y_true = target.values[self.rows]
        for group in _group_classes(target, y_true, level) if is_class_conditional else ():
            mask = np.isin(y_true, group)
            cutoffs[group] = -_compute_conformal_quantile(-self.conformal_statistics, level, self.period_count, mask)
        is_included = probabilities >= cutoffs * (1 - 1e-9)
        is_included[np.arange(len(is_included)), target.apply_decision_rule(probabilities)] = True
        order = np.argsort(np.where(is_included, -probabilities, np.inf), axis=1, kind="stable")
        return [classes[:size] for classes, size in zip(order, is_included.sum(axis=1).tolist(), strict=True)]


def _group_classes(target: Target, y_true: np.ndarray, level: float) -> list[np.ndarray]:
    """Return the class groups with enough rows in `y_true` for their own quantile. Smaller classes form one group."""
    counts = np.bincount(y_true, minlength=target.output_count)
    min_count = max(MIN_CLASS_CALIBRATION_ROWS, level / (1 - level) - 1e-9)
    groups = [*np.flatnonzero(counts >= min_count)[:, None], np.flatnonzero(counts < min_count)]
    return [group for group in groups if counts[group].sum() >= min_count]


def build_calibration_set(
    target: Target,
    rows: np.ndarray,
    fold_outputs: Sequence[np.ndarray],
    *,
    baseline: np.ndarray,
    groups: np.ndarray | None = None,
    fold_models: Sequence[FoldModel] = (),
    scoring: Scorer | None = None,
    period_count: int = 1,
) -> CalibrationSet:
    """Assemble and score the held-out predictions for the indices `rows` of `target`.

    `fold_outputs` has a result of `Model.predict_with_dispersions` for each fold, in the order of `rows`. `baseline`
    and `groups` are as in `Evaluation`.
    """
    y_true, (outputs, dispersions) = target.take(rows), np.concatenate(fold_outputs, axis=1)
    evaluation = Evaluation(y_true=y_true, outputs=outputs, baseline=baseline, groups=groups)
    statistics = dispersions[:, 0] if y_true.classes is None else get_true_class_probabilities(outputs, y_true)
    ranking_evaluation = replace(evaluation, baseline=y_true.compute_prior())
    is_ranked = uses_ranking_metric(y_true) and len(np.unique(y_true.values)) > 1
    ranking_estimates = tuple(map(ranking_evaluation.estimate_score, get_ranking_scorers(y_true))) if is_ranked else ()
    if scoring is not None and should_tune_threshold(scoring, y_true):
        outputs = np.eye(2)[predict_classes_out_of_fold(outputs, y_true, scoring, evaluation.groups)]
        evaluation = replace(evaluation, outputs=outputs)
    default_scorer = get_scorers(y_true)[0]
    estimates = {scorer: evaluation.estimate_score(scorer) for scorer in {default_scorer, scoring or default_scorer}}
    return CalibrationSet(
        rows=rows,
        y_pred=y_true.apply_decision_rule(outputs),
        conformal_statistics=statistics,
        error=estimates[default_scorer],
        tuning_score=estimates[scoring or default_scorer],
        ranking_estimates=ranking_estimates,
        fold_models=tuple(fold_models),
        period_count=period_count,
    )


def regularize_dispersions(dispersions: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return `dispersions` plus a fraction of the mean of the `reference` dispersions.

    One mistyped target can make a few of those huge, so the top decile is winsorized, unless all the others are 0.
    """
    mean = np.minimum(reference, np.quantile(reference, 0.9)).mean()
    return dispersions + (DISPERSION_OFFSET * (mean if mean > 1e-6 * reference.mean() else reference.mean()) or 1.0)


def check_level(level: Any) -> float:
    """Return the coverage `level` as a float, or raise ValueError."""
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must be a fraction between 0 and 1, such as 0.9, not {level!r}.")
    return float(level)


def _compute_conformal_quantile(
    scores: np.ndarray, level: float, period_count: int, mask: np.ndarray | None = None
) -> float:
    """Return a bound that a new row's score meets with probability `level`, if it is exchangeable with `scores[mask]`.

    Errors are correlated within a time period, and the next period may resemble the worst. So the bound must reach
    `level` in each of the `period_count` periods.
    """
    mask = np.ones(len(scores), bool) if mask is None else mask
    blocks = zip(np.array_split(scores, period_count), np.array_split(mask, period_count), strict=True)
    period_scores = [block[block_mask] for block, block_mask in blocks if period_count > 1 and block_mask.any()]
    scores = scores[mask]
    rank = math.ceil((len(scores) + 1) * check_level(level) - 1e-9)
    if rank > len(scores):
        log_warning(
            f"{len(scores):,} held-out rows are too few for level {level:g}, so no value is excluded. Lower it."
        )
        return math.inf
    quantiles = (np.quantile(block, level, method="inverted_cdf") for block in period_scores)
    return float(max([np.partition(scores, rank - 1)[rank - 1], *quantiles]))
