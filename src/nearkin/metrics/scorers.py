"""The scorers that compare candidates, and the counts behind precision-recall and ROC curves.

Every score is expressed as a loss, so lower is better. *Outputs* have one row per query: its class probabilities, or
its predicted value.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from nearkin._logging import truncate_text
from nearkin.preprocessing.target import THRESHOLD_DIGITS, Target

# Log-loss clips probabilities at this value, as scikit-learn does.
MIN_PROBABILITY = float(np.finfo(np.float64).eps)


class ThresholdCurve(NamedTuple):
    """For each distinct probability, in descending order, the weight of the rows with at least that probability."""

    thresholds: np.ndarray
    true_positives: np.ndarray
    false_positives: np.ndarray

    @property
    def has_both_classes(self) -> bool:
        """Whether there are both positive and negative rows. If not, the rates below are undefined."""
        return bool(self.true_positives[-1] > 0 and self.false_positives[-1] > 0)

    @property
    def precision(self) -> np.ndarray:
        return np.asarray(self.true_positives / (self.true_positives + self.false_positives))

    @property
    def recall(self) -> np.ndarray:
        return np.asarray(self.true_positives / self.true_positives[-1])

    @property
    def false_positive_rate(self) -> np.ndarray:
        return np.asarray(self.false_positives / self.false_positives[-1])

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.recall, prepend=0) @ self.precision)

    def score_thresholds(self, scorer: Scorer) -> np.ndarray:
        """Return the value of `scorer` at each threshold: balanced accuracy, the positive class's F1, or macro F1."""
        if scorer.name == "balanced_accuracy":
            return np.asarray((self.recall + 1 - self.false_positive_rate) / 2)
        errors = self.false_positives + self.true_positives[-1] - self.true_positives
        true_negatives = self.false_positives[-1] - self.false_positives
        positive_f1, negative_f1 = (2 * n / (2 * n + errors) for n in (self.true_positives, true_negatives))
        return np.asarray((positive_f1 + negative_f1) / 2 if scorer.positive is None else positive_f1)


def compute_threshold_curve(probabilities: np.ndarray, y_true: Target, class_index: int) -> ThresholdCurve:
    """Compute the curve from each row's `probabilities` of the class at `class_index`."""
    negated, inverse = np.unique(-probabilities.round(THRESHOLD_DIGITS), return_inverse=True)
    weights, is_positive = 1.0 if y_true.sample_weights is None else y_true.sample_weights, y_true.values == class_index
    return ThresholdCurve(
        -negated, *(np.cumsum(np.bincount(inverse, weights * mask)) for mask in (is_positive, ~is_positive))
    )


class Scorer(NamedTuple):
    """A scorer. It has two steps, so that only the reduced outputs of each candidate need to be stored."""

    name: str
    title: str
    reduce_outputs: Callable[[np.ndarray, Target], np.ndarray]  # From outputs and true targets to the input of `loss`.
    loss: Callable[[np.ndarray, Target], float]  # An average over rows, or NaN if it is undefined on those rows.
    loss_to_value: Callable[[float], float] = lambda loss: 1 - loss  # From the loss to the reported value.
    # With 3 or more classes, the best class factor is the inverse class frequency to this power.
    class_balance: float = 0.0
    positive: str | None = None  # The class that is scored, or None for all classes.
    uses_best_threshold: bool = False  # Whether the threshold is tuned on the scored rows, which is optimistic.

    @property
    def full_title(self) -> str:
        return self.title if self.positive is None else f"{self.title} of {truncate_text(self.positive)}"

    def compute_loss(self, outputs: np.ndarray, y_true: Target) -> float:
        """Return the loss of `outputs` against `y_true`."""
        return self.loss(self.reduce_outputs(outputs, y_true), y_true)

    def loss_to_error(self, loss: float) -> float:
        """Convert `loss` to the reported error. They differ only for RMSE, whose loss is its square."""
        return self.loss_to_value(loss) if self.name == "rmse" else loss


def _apply_decision_rule(outputs: np.ndarray, y_true: Target) -> np.ndarray:
    return y_true.apply_decision_rule(outputs)


def get_true_class_probabilities(outputs: np.ndarray, y_true: Target) -> np.ndarray:
    return outputs[np.arange(len(outputs)), y_true.values]


def _average_rows(losses: np.ndarray, y_true: Target) -> float:
    return float(np.average(losses, weights=y_true.sample_weights))


def count_class_outcomes(y_pred: np.ndarray, y_true: Target) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, by class, the weighted counts of true positives, of true rows (the support), and of predictions."""
    weights = np.ones(len(y_pred)) if y_true.sample_weights is None else y_true.sample_weights
    return (
        np.bincount(y_true.values, weights * (y_pred == y_true.values), y_true.output_count),
        np.bincount(y_true.values, weights, y_true.output_count),
        np.bincount(y_pred, weights, y_true.output_count),
    )


def _compute_error_rate(y_pred: np.ndarray, y_true: Target) -> float:
    return _average_rows(y_pred != y_true.values, y_true)


def _compute_balanced_error_rate(y_pred: np.ndarray, y_true: Target) -> float:
    correct, support, _ = count_class_outcomes(y_pred, y_true)
    return 1 - float(np.mean(correct[support > 0] / support[support > 0]))


def _compute_f1_loss(y_pred: np.ndarray, y_true: Target, classes: slice = slice(None)) -> float:
    """Return 1 minus the mean F1 of `classes`."""
    correct, support, predicted = (counts[classes] for counts in count_class_outcomes(y_pred, y_true))
    is_present = support + predicted > 0
    f1_scores = 2 * correct[is_present] / (support + predicted)[is_present]
    return 1 - float(np.mean(f1_scores)) if is_present.any() else np.nan


def _compute_auc_loss(outputs: np.ndarray, y_true: Target) -> float:
    """Return 1 minus the mean one-vs-rest AUC: the probability that a negative row outranks a positive row."""
    weights, losses = np.ones(len(outputs)) if y_true.sample_weights is None else y_true.sample_weights, []
    for class_index in np.unique(y_true.values)[y_true.output_count == 2 :]:
        ranks, is_positive = np.unique(outputs[:, class_index], return_inverse=True)[1], y_true.values == class_index
        positives, negatives = (np.bincount(ranks, weights * mask) for mask in (is_positive, ~is_positive))
        if negatives.sum() > 0:
            losses.append(negatives @ (np.cumsum(positives) - positives / 2) / (positives.sum() * negatives.sum()))
    return float(np.mean(losses)) if losses else np.nan


def _compute_average_precision_loss(outputs: np.ndarray, y_true: Target, class_index: int | None = None) -> float:
    """Return 1 minus the average precision of the class at `class_index` or, if None, its mean over all classes."""
    class_indices = np.unique(y_true.values) if class_index is None else [class_index]
    curves = (compute_threshold_curve(outputs[:, index], y_true, index) for index in class_indices)
    precisions = [curve.average_precision for curve in curves if curve.has_both_classes]
    return 1 - float(np.mean(precisions)) if precisions else np.nan


def _compute_log_loss(true_class_probabilities: np.ndarray, y_true: Target) -> float:
    return _average_rows(-np.log(np.maximum(true_class_probabilities, MIN_PROBABILITY)), y_true)


def _compute_mse(y_pred: np.ndarray, y_true: Target) -> float:
    return _average_rows((y_pred - y_true.values) ** 2, y_true)


def _compute_mae(y_pred: np.ndarray, y_true: Target) -> float:
    return _average_rows(np.abs(y_pred - y_true.values), y_true)


MACRO_F1 = Scorer("f1", "F1", _apply_decision_rule, _compute_f1_loss, class_balance=0.5)
AUC = Scorer("auc", "AUC", lambda outputs, y_true: outputs, _compute_auc_loss)
AVERAGE_PRECISION = Scorer(
    "average_precision", "average precision", AUC.reduce_outputs, _compute_average_precision_loss
)
CLASSIFICATION_SCORERS = [
    Scorer("accuracy", "error", _apply_decision_rule, _compute_error_rate, float),
    Scorer(
        "balanced_accuracy", "balanced accuracy", _apply_decision_rule, _compute_balanced_error_rate, class_balance=1.0
    ),
    MACRO_F1,
    AUC,
    AVERAGE_PRECISION,
    Scorer("log_loss", "log-loss", get_true_class_probabilities, _compute_log_loss, float),
]
REGRESSION_SCORERS = [
    Scorer("rmse", "RMSE", _apply_decision_rule, _compute_mse, math.sqrt),
    Scorer("mae", "MAE", _apply_decision_rule, _compute_mae, float),
]

# From scikit-learn's scorer names to ours.
_SKLEARN_ALIASES = {
    "roc_auc": "auc",
    "roc_auc_ovr": "auc",
    "neg_log_loss": "log_loss",
    "neg_mean_absolute_error": "mae",
    "neg_root_mean_squared_error": "rmse",
    "neg_mean_squared_error": "rmse",
}

NativeScoreName = Literal[
    "accuracy", "balanced_accuracy", "f1", "f1_macro", "auc", "average_precision", "log_loss", "rmse", "mae"
]
NegatedErrorName = Literal["neg_root_mean_squared_error", "neg_mean_squared_error", "neg_mean_absolute_error"]
ScoreName = Literal[NativeScoreName, NegatedErrorName, "neg_log_loss", "roc_auc", "roc_auc_ovr"]


def get_scorers(y_train: Target) -> list[Scorer]:
    """Return the scorers for the task of `y_train`, the default first.

    With two classes, F1 and average precision score the positive class, by default the minority class of `y_train`.
    Those of the majority class would be high for a model that never predicts the other class.
    """
    if y_train.classes is None:
        return REGRESSION_SCORERS
    if y_train.output_count != 2:
        return CLASSIFICATION_SCORERS
    class_index = y_train.positive_index
    losses = {
        MACRO_F1: partial(_compute_f1_loss, classes=slice(class_index, class_index + 1)),
        AVERAGE_PRECISION: partial(_compute_average_precision_loss, class_index=class_index),
    }
    label = str(y_train.classes[class_index])
    return [
        scorer._replace(loss=losses[scorer], positive=label) if scorer in losses else scorer
        for scorer in CLASSIFICATION_SCORERS
    ]


def get_ranking_scorers(y_train: Target) -> list[Scorer]:
    """Return the AUC and average precision scorers for `y_train`, in that order."""
    return [resolve_scorer(scorer.name, y_train) for scorer in (AUC, AVERAGE_PRECISION)]


def resolve_scorer(name: str | Scorer | None, y_train: Target) -> Scorer:
    """Return the scorer called `name`, by nearkin or scikit-learn.

    None means accuracy or RMSE, or AUC if `y_train` has a threshold. A low threshold trades accuracy for recall, so
    accuracy would favor the model with the fewest positive predictions.
    """
    if isinstance(name, Scorer):
        return name
    if name is None:
        return get_scorers(y_train)[0] if y_train.threshold is None else resolve_scorer(AUC.name, y_train)
    key = name.lower().replace("-", "_") if isinstance(name, str) else name
    if key == "f1_macro" and y_train.classes is not None:
        return MACRO_F1
    scorers = {scorer.name: scorer for scorer in get_scorers(y_train)}
    if (key := _SKLEARN_ALIASES.get(key, key)) not in scorers:
        raise ValueError(f"scoring for {y_train.task} must be one of {', '.join(scorers)}, not {key!r}.")
    return scorers[key]
