"""The decision threshold of a binary classifier: set by the user, or tuned for a scorer."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from nearkin._logging import format_list, truncate_text
from nearkin._sampling import assign_folds
from nearkin.metrics.scorers import Scorer, compute_threshold_curve
from nearkin.preprocessing.target import Target

# Folds for scoring a tuned threshold. More tune each fold's threshold on more of the rows, and take longer.
THRESHOLD_FOLD_COUNT = 10


def set_decision_threshold(target: Target, positive: Any = None, threshold: Any = None) -> Target:
    """Return `target` with a `positive` class and `threshold`. `positive` may be a label's text, in any letter case."""
    if positive is None and threshold is None:
        return target
    if target.output_count != 2:
        actual = "is numeric" if target.classes is None else f"has {target.output_count:,}"
        raise ValueError(f"A positive class and a threshold are only valid for two classes, and the target {actual}.")
    if threshold is not None and not (isinstance(threshold, Real) and 0 < float(threshold) <= 1):
        raise ValueError(f"threshold must be a probability above 0, such as 0.2, not {threshold!r}.")
    labels, class_index = np.asarray(target.classes).tolist(), target.positive_index
    if positive is not None:
        matches = [i for i, label in enumerate(labels) if label == positive or str(label) == str(positive)]
        matches = matches or [i for i, label in enumerate(labels) if str(label).lower() == str(positive).lower()]
        if len(matches) != 1:
            raise ValueError(f"The positive class must be one of {format_list(labels)}, not {positive!r}.")
        class_index = matches[0]
    return replace(target, positive=labels[class_index], threshold=None if threshold is None else float(threshold))


def override_threshold(target: Target, positive: Any, threshold: Any) -> Target:
    """Return a fitted model's `target` with the `positive` class and `threshold` of one call to `predict`."""
    if positive is not None and threshold is None:
        raise ValueError(f"The positive class {positive!r} must be given along with a threshold; got no threshold.")
    return set_decision_threshold(target, positive, threshold)


def describe_threshold(target: Target) -> str:
    """Return a sentence that states the decision rule of `target`."""
    assert target.threshold is not None
    name = truncate_text(str(target.positive))
    return f"The prediction is {name} wherever the probability of {name} is at least {100 * target.threshold:.4g}%."


def should_tune_threshold(scorer: Scorer, target: Target) -> bool:
    """Return whether to tune a threshold for `scorer`. The optimum of F1 and balanced accuracy is not at 0.5."""
    return scorer.class_balance > 0 and target.output_count == 2 and target.threshold is None


def make_best_threshold_scorer(scorer: Scorer, target: Target) -> Scorer:
    """Return a variant of `scorer` that scores each candidate at its own best threshold."""
    class_index = target.positive_index

    def compute_loss(probabilities: np.ndarray, y_true: Target) -> float:
        curve = compute_threshold_curve(probabilities, y_true, class_index)
        return 1 - float(curve.score_thresholds(scorer).max()) if curve.has_both_classes else np.nan

    return scorer._replace(
        reduce_outputs=lambda outputs, y_true: outputs[:, class_index].copy(),
        loss=compute_loss,
        uses_best_threshold=True,
    )


def find_best_threshold(probabilities: np.ndarray, y_true: Target, scorer: Scorer) -> float:
    """Return the best threshold for `scorer`: midway between two adjacent `probabilities`, and always above 0."""
    curve = compute_threshold_curve(probabilities, y_true, y_true.positive_index)
    if not curve.has_both_classes or curve.thresholds[0] <= 0:
        return 0.5
    best_index = curve.score_thresholds(scorer)[curve.thresholds > 0].argmax()
    upper, lower = np.append(curve.thresholds, 0)[best_index : best_index + 2]
    midpoint = float(upper + lower) / 2
    return rounded if lower < (rounded := float(f"{midpoint:.3g}")) < upper else midpoint


def predict_classes_out_of_fold(
    outputs: np.ndarray, y_true: Target, scorer: Scorer, groups: np.ndarray | None
) -> np.ndarray:
    """Return each row's predicted class index, under a threshold that was tuned without that row or its group."""
    fold_ids = assign_folds(np.arange(len(outputs)) if groups is None else groups, THRESHOLD_FOLD_COUNT)
    y_pred = y_true.apply_decision_rule(outputs)
    for fold_id in np.unique(fold_ids):
        if len(train := np.flatnonzero(fold_ids != fold_id)):
            threshold = find_best_threshold(outputs[train, y_true.positive_index], y_true.take(train), scorer)
            y_pred[fold_ids == fold_id] = replace(y_true, threshold=threshold).apply_decision_rule(
                outputs[fold_ids == fold_id]
            )
    return y_pred
