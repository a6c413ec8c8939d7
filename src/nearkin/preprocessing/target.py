"""The target of a model: class labels or numbers, with sample weights and the decision rule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nearkin.preprocessing.conversion import convert_duration, to_exact_array, to_seconds

# Every output has a probability per class, so tuning time is linear in the class count. More are nearly always IDs.
MAX_CLASSES = 10_000

# The largest magnitude of a regression target. Beyond it, a sum of squared errors may overflow float64.
MAX_TARGET_MAGNITUDE = 1e150

# A target is imbalanced if its majority class has at least this fraction of the rows.
IMBALANCED_MAJORITY_FRACTION = 0.8

# Probabilities are rounded to this many decimals before thresholding, so that one vote in five meets 0.2.
THRESHOLD_DIGITS = 9


@dataclass(frozen=True, eq=False)
class Target:
    """One value per training row: a number, or an index into `classes`."""

    values: np.ndarray
    classes: np.ndarray | None = None
    name: str = "target"
    column_index: int | None = None  # In the training file.
    sample_weights: np.ndarray | None = None  # Positive. None means uniform weights.
    format: str | None = ""  # The decimal mark of its cells, as for `NumberColumn`.
    unit: str = ""  # As for `NumberColumn`.
    positive: Any = None  # The positive class of a binary target, if it was specified or has a threshold.
    threshold: float | None = None  # The minimum probability at which `positive` is predicted. None means argmax.

    @property
    def task(self) -> str:
        """Either "classification" or "regression"."""
        return "regression" if self.classes is None else "classification"

    @property
    def output_count(self) -> int:
        """The number of outputs per row: one probability per class, or 1 for regression."""
        return 1 if self.classes is None else len(self.classes)

    @property
    def positive_index(self) -> int:
        """The index of `positive` in `classes`. The default is the minority of two classes, or the second in a tie."""
        if self.positive is not None:
            return int(np.asarray(self.classes).tolist().index(self.positive))
        first_count, second_count = np.bincount(self.values, minlength=2)
        return int(second_count <= first_count)

    def take(self, row_indices: np.ndarray) -> Target:
        """Return the target of the rows at `row_indices`."""
        weights = None if self.sample_weights is None else self.sample_weights[row_indices]
        return replace(self, values=self.values[row_indices], sample_weights=weights)

    def scale_weights(self, factors: np.ndarray) -> Target:
        """Return a copy whose sample weights are multiplied by `factors`."""
        return replace(self, sample_weights=factors if self.sample_weights is None else self.sample_weights * factors)

    def drop_unused_classes(self) -> Target:
        """Return the target without the classes that no row has, and with the others renumbered."""
        if self.classes is None or (is_used := np.bincount(self.values, minlength=self.output_count) > 0).all():
            return self
        pruned = replace(self, values=(np.cumsum(is_used) - 1)[self.values], classes=self.classes[is_used])
        if self.positive is None or is_used[self.positive_index]:
            return pruned
        return replace(pruned, positive=None, threshold=None)

    def standardize(self) -> Target:
        """Return a regression target scaled to mean 0 and standard deviation 1, or a class target unchanged."""
        if self.classes is not None:
            return self
        values = self.values / max(np.abs(self.values).max(), 1e-300)
        return replace(self, values=(values - values.mean()) / max(values.std(), 1e-12))

    def compute_prior(self) -> np.ndarray:
        """Return the weighted mean, or the weighted class frequencies, of all rows."""
        if self.classes is None:
            return np.array([np.average(self.values, weights=self.sample_weights)])
        class_totals = np.bincount(self.values, self.sample_weights, self.output_count)
        return class_totals / class_totals.sum()

    def apply_decision_rule(self, outputs: np.ndarray) -> np.ndarray:
        """Convert model `outputs` to predictions in the form of `values`."""
        if self.threshold is None:
            return outputs[:, 0] if self.classes is None else outputs.argmax(axis=1)
        positive_index = self.positive_index
        best_negative = np.where(np.arange(self.output_count) == positive_index, -np.inf, outputs).argmax(axis=1)
        return np.where(meets_threshold(outputs[:, positive_index], self.threshold), positive_index, best_negative)

    def decode_labels(self, values: np.ndarray) -> np.ndarray:
        """Convert class indices in `values` to their labels. Regression values are returned unchanged."""
        return values if self.classes is None else self.classes[values]

    def decode_predictions(self, outputs: np.ndarray) -> np.ndarray:
        """Convert model `outputs` to predicted labels or numbers."""
        return self.decode_labels(self.apply_decision_rule(outputs))


def uses_ranking_metric(target: Target) -> bool:
    """Return whether `target` has a positive class, or is so imbalanced that the majority class is hard to beat."""
    if target.classes is None:
        return False
    majority_fraction = np.bincount(target.values).max() / len(target.values)
    return target.positive is not None or bool(IMBALANCED_MAJORITY_FRACTION <= majority_fraction < 1)


def meets_threshold(probabilities: np.ndarray, threshold: float) -> np.ndarray:
    """Return a mask of the `probabilities` that are at least `threshold`, after rounding both."""
    return probabilities.round(THRESHOLD_DIGITS) >= max(np.round(threshold, THRESHOLD_DIGITS), 10.0**-THRESHOLD_DIGITS)


def build_class_target(labels: np.ndarray) -> Target:
    """Build a classification target whose classes are the sorted unique `labels`."""
    if labels.dtype != object:
        classes, values = np.unique(labels, return_inverse=True)
        return Target(values, classes)
    # Sorting one Python object per row would take longer than building the search index.
    label_list = labels.tolist()
    index_by_label = {label: index for index, label in enumerate(sorted(set(label_list)))}
    return Target(np.array([index_by_label[label] for label in label_list]), np.array([*index_by_label], object))


def build_numeric_target(numbers: np.ndarray) -> Target:
    """Build a regression target from a copy of `numbers`. Durations and timestamps are converted to seconds."""
    if numbers.dtype == object:
        numbers = np.array([*map(convert_duration, numbers)], np.float64)
    return Target(to_seconds(numbers) if numbers.dtype.kind in "mM" else np.array(numbers, dtype=np.float64))


def concatenate_targets(targets: Sequence[Target]) -> Target:
    """Concatenate `targets`. The result has the union of their classes."""
    first, weights = targets[0], None
    if any(target.sample_weights is not None for target in targets):
        weights = np.concatenate(
            [np.ones(len(part.values)) if part.sample_weights is None else part.sample_weights for part in targets]
        )
    if first.classes is None:
        return replace(first, values=np.concatenate([target.values for target in targets]), sample_weights=weights)
    class_arrays = [np.asarray(target.classes) for target in targets]
    if len({isinstance(classes[0], str) for classes in class_arrays}) > 1:
        raise ValueError("The new labels and the earlier ones mix text with numbers. Pass labels of one type.")
    labels = np.concatenate(class_arrays)
    if labels.dtype.kind == "f" and all(classes.dtype.kind in "iu" for classes in class_arrays):  # int64 with uint64
        labels = to_exact_array([label for classes in class_arrays for label in classes.tolist()])
    merged, starts = build_class_target(labels), np.cumsum([0, *map(len, class_arrays)])
    values = [merged.values[start:][target.values] for start, target in zip(starts, targets, strict=False)]
    return replace(first, values=np.concatenate(values), classes=merged.classes, sample_weights=weights)


def check_target(target: Target) -> None:
    """Raise ValueError if `target` has more than `MAX_CLASSES` classes, or a number beyond `MAX_TARGET_MAGNITUDE`."""
    if target.classes is None and (is_too_large := np.abs(target.values) > MAX_TARGET_MAGNITUDE).any():
        raise ValueError(
            f"The target {target.name!r} holds {target.values[is_too_large][0]:g}. Beyond "
            f"{MAX_TARGET_MAGNITUDE:g}, squared errors overflow float64: correct the value, or rescale the target."
        )
    if target.output_count > MAX_CLASSES:
        raise ValueError(
            f"The target {target.name!r} has {target.output_count:,} classes, and the limit is {MAX_CLASSES:,}. "
            "If it is an ID or a quantity, choose another target or regression."
        )


def compute_class_weights(
    target: Target, class_weight: Mapping[object, float] | str | None, balance: float = 0.0
) -> np.ndarray | None:
    """Return the weight of each class of `target`, or None if there is neither `class_weight` nor `balance`.

    Unless `class_weight` is a mapping, a weight is the inverse class frequency to the power `balance`, or 1.
    """
    if class_weight is None and not balance:
        return None
    if target.classes is None:
        raise ValueError("Class weights are for classification, and this target is numeric.")
    if isinstance(class_weight, Mapping):
        labels = target.classes.tolist()
        unknown = [label for label in class_weight if label not in labels]
        # If every class has a weight, an unknown label is a class that is absent from these rows.
        if unknown and len(class_weight) - len(unknown) < len(labels):
            raise ValueError(f"class_weight names {unknown[0]!r}, which is not a class.")
        if not all(0 < weight < np.inf for weight in class_weight.values()):
            raise ValueError("Class weights must be finite and above 0. To exclude a class, remove its rows.")
        return np.array([class_weight.get(label, 1) for label in labels], np.float64)
    if class_weight not in (None, "balanced"):
        raise ValueError(f"class_weight must be 'balanced' or a dict from class to weight, not {class_weight!r}.")
    frequencies = target.compute_prior()
    return np.where(frequencies > 0, frequencies * target.output_count, 1) ** -(balance or 1)
