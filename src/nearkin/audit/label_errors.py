"""Checks of the target: label errors and target leakage.

A row's *suspicion*, from 0 to 1, measures how strongly its leave-one-out prediction contradicts its target. A column
leaks if it predicts the target almost perfectly on its own, as one that was recorded after the outcome does.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from nearkin._logging import format_list, log_warning
from nearkin.audit.spill_tree import iter_leaves, should_use_spill_tree
from nearkin.inspection.novelty import get_time_column_maxima
from nearkin.model.conformal import regularize_dispersions
from nearkin.model.duplicate_leakage import find_excess_duplicates, group_identical_rows, replace_nan_with_sentinel
from nearkin.model.ensemble import Model
from nearkin.preprocessing.column_types.datetime import is_date
from nearkin.search.results import concatenate_ranges

# A class with fewer rows may be a misspelled label, so its suspicion is not discounted.
MIN_CLASS_ROWS = 5

# Sample sizes for leak detection. With fewer rows, a column can predict the target by chance; more only cost time.
MIN_LEAK_CHECK_ROWS, MAX_LEAK_CHECK_ROWS = 20, 10_000

# A column leaks if the error of 1-NN on that column alone is below this fraction of a random neighbor's error.
MAX_LEAK_ERROR_RATIO = 0.05


class LabelErrorScorer:
    """Leave-one-out predictions for `row_indices`. For all rows of a large table, they come from a spill tree."""

    def __init__(self, model: Model, row_indices: np.ndarray, on_progress: Callable[[float], None]) -> None:
        self.y_true, self.is_classification = model.target.values[row_indices], model.target.classes is not None
        self.model, self.row_indices = model if self.is_classification else _clip_targets(model), row_indices
        # Per row: the result of `_summarize_class_votes`, or (prediction, dispersion) for regression.
        self.statistics = np.empty((len(row_indices), 2 + self.is_classification))
        self.is_estimated = np.zeros(len(row_indices), bool)
        completed_count = 0
        for submodel, query_rows, output_indices in _iter_submodels(self.model, row_indices):
            self.is_estimated[output_indices] = submodel is not self.model
            for batch_size in self._predict_batches(submodel, query_rows, output_indices):
                on_progress((completed_count := completed_count + batch_size) / len(row_indices))

    def rescore_exactly(self, indices: np.ndarray) -> None:
        """Replace the estimates for `self.row_indices[indices]` with predictions from all rows."""
        if len(indices := indices[self.is_estimated[indices]]):
            list(self._predict_batches(self.model, self.row_indices[indices], indices))
            self.is_estimated[indices] = False

    def compute_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's leave-one-out prediction and its suspicion."""
        if self.is_classification:
            return _score_classification(self.y_true, *self.statistics.T)
        return _score_regression(self.y_true, *self.statistics.T)

    def _predict_batches(self, model: Model, query_rows: np.ndarray, output_indices: np.ndarray) -> Iterator[int]:
        """Predict `query_rows` of `model` into `statistics[output_indices]`, yielding the size of each batch."""
        for outputs, dispersions in model.iter_outputs_with_dispersions(query_rows):
            batch, output_indices = np.split(output_indices, [len(outputs)])
            if self.is_classification:
                self.statistics[batch] = _summarize_class_votes(self.y_true[batch], outputs, dispersions)
            else:
                self.statistics[batch] = np.hstack([outputs, dispersions])
            yield len(batch)


def _iter_submodels(model: Model, row_indices: np.ndarray) -> Iterator[tuple[Model, np.ndarray, np.ndarray]]:
    """Yield `model`, or one submodel per spill tree leaf, with its rows to query and their indices in `row_indices`."""
    dimension_count = max(member.source.get_rows().shape[1] for member in model.members)
    groups = group_identical_rows(model.dataset.values) if len(row_indices) == len(model.dataset) else None
    if groups is None or not should_use_spill_tree(len(groups.sizes), dimension_count):
        yield model, row_indices, np.arange(len(row_indices))
        return
    # The tree is built in the space of the member with the largest weight. Duplicate rows stay in the same leaf.
    points = max(model.members, key=lambda member: sum(member.ensemble_weights.values())).source.get_rows()
    sizes, output_indices = groups.sizes, np.argsort(row_indices)
    for leaf in iter_leaves(points[groups.representative_indices] if groups.has_duplicates else points):
        rows = groups.members[concatenate_ranges(groups.starts[leaf.row_indices], sizes[leaf.row_indices])]
        primary = np.flatnonzero(np.repeat(leaf.is_primary, sizes[leaf.row_indices]))
        dataset, target = model.dataset.take(rows), model.target.take(rows)
        members = tuple(member.select_rows(rows, dataset, target) for member in model.members)
        submodel = model.replace_members(members, dataset=dataset, target=target, novelty_reference=None)
        yield submodel, primary, output_indices[rows[primary]]


def _summarize_class_votes(y_true: np.ndarray, outputs: np.ndarray, dispersions: np.ndarray) -> np.ndarray:
    """Return, per row, the predicted class, the probability of `y_true`, and the highest other probability."""
    # With k=1, the neighbor of a mislabeled row would score as high as that row. The model's `outputs` are therefore
    # averaged with the class frequencies of the 16 nearest rows, which is what `dispersions` holds for classification.
    probabilities, label_index = (outputs + dispersions) / 2, (np.arange(len(y_true)), y_true)
    y_pred, label_proba, probabilities[label_index] = probabilities.argmax(axis=1), probabilities[label_index], 0
    return np.column_stack([y_pred, label_proba, probabilities.max(axis=1)])


def _score_classification(
    y_true: np.ndarray, y_pred: np.ndarray, label_proba: np.ndarray, other_proba: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the predicted classes and the suspicion, which grows with the margin of another class over `y_true`."""
    # Discount the classes that the model never predicts well, where a low probability says little about the label.
    quantile = pl.when(pl.len() >= MIN_CLASS_ROWS).then(pl.col("proba").quantile(0.9)).otherwise(1.0).over("class")
    class_confidence = pl.DataFrame({"class": y_true, "proba": label_proba}).select(quantile).to_numpy()[:, 0]
    suspicion = (1 + other_proba - label_proba) / 2 * np.minimum(0.5 + class_confidence, 1)
    return y_pred.astype(np.int64), suspicion.clip(0, 1)


def _score_regression(y_true: np.ndarray, y_pred: np.ndarray, dispersions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictions and the suspicion, which grows with the residual in units of the local dispersion."""
    squared_residuals = (
        np.minimum(np.abs(y_true - y_pred) / regularize_dispersions(dispersions, dispersions), 1e100) ** 2
    )
    return y_pred, squared_residuals / (squared_residuals + 2)


def _clip_targets(model: Model) -> Model:
    """Return `model` with its extreme targets clipped, since each would distort the predictions of its neighbors."""
    values = model.target.values
    low, high = np.quantile(values, [0.02, 0.98], method="nearest")
    clipped = np.clip(values, 2 * low - high, 2 * high - low) if low < high else values
    if (clipped == values).all():
        return model
    target = replace(model.target, values=clipped)
    return model.replace_members((replace(member, target=target) for member in model.members), target=target)


def find_leaking_columns(model: Model) -> list[str] | None:
    """Return the names of the columns of `model` that leak the target, or None if the table is too small to test."""
    rows = np.random.default_rng(0).permutation(model.sample_row_indices(MAX_LEAK_CHECK_ROWS))
    if duplicates := find_excess_duplicates(model.dataset.take(rows), model.target.take(rows)):
        rows = rows[duplicates.representative_indices]  # A duplicate would predict its original from any column.
    if len(model.dataset.schema) < 2 or len(rows) < MIN_LEAK_CHECK_ROWS:
        return None
    is_classification, y = model.target.classes is not None, model.target.values[rows]
    y = y if is_classification else _compute_average_ranks(y)

    def is_leak(values: np.ndarray) -> bool:
        """Test `values` with and without the missing ones, which can either be the leak or mask it."""
        if _predicts_target(replace_nan_with_sentinel(values), y, is_classification):
            return True
        is_observed = ~np.isnan(values)
        is_partly_observed = max(MIN_LEAK_CHECK_ROWS, len(values) / 2) <= is_observed.sum() < len(values)
        return is_partly_observed and _predicts_target(values[is_observed], y[is_observed], is_classification)

    # The date always predicts a smooth time series, and the forward error already measures its value for later rows.
    time_indices = () if is_classification else get_time_column_maxima(model)
    exempt = [index for index in time_indices if is_date(model.dataset.schema[index])]
    names, columns = model.dataset.names, model.dataset.values[rows].T
    return [names[index] for index, values in enumerate(columns) if index not in exempt and is_leak(values)]


def format_leak_warning(model: Model, leaks: list[str]) -> str:
    """Return the warning that the columns named in `leaks` leak the target of `model`."""
    return (
        f"One column alone gives {model.target.name} away: {format_list(leaks)}. If it only numbers the rows, or is "
        "not known before the target is, ignore it and fit again, or the error will look better than it is."
    )


def warn_leaks(model: Model, leaks: list[str] | None) -> None:
    """Log a warning if `leaks` names any column."""
    if leaks:
        log_warning(format_leak_warning(model, leaks))


def _compute_average_ranks(values: np.ndarray) -> np.ndarray:
    """Return the rank of each of `values`, from 1. Ties get their average rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[inverse]


def _predicts_target(values: np.ndarray, y: np.ndarray, is_classification: bool) -> bool:
    """Return whether 1-NN on the single column `values` predicts `y` within `MAX_LEAK_ERROR_RATIO`."""
    order = np.argsort(values)
    steps = np.diff(values[order], prepend=-np.inf, append=np.inf)
    if not steps.all():  # The faster default sort orders ties differently on each CPU.
        order = np.argsort(values, kind="stable")
    errors = y[order] - y[order[np.arange(len(order)) + np.where(steps[:-1] <= steps[1:], -1, 1)]]
    if is_classification:
        return bool(np.mean(errors != 0) < MAX_LEAK_ERROR_RATIO * (1 - np.sum((np.bincount(y) / len(y)) ** 2)))
    return bool(np.mean(errors**2) < MAX_LEAK_ERROR_RATIO * 2 * y.var())
