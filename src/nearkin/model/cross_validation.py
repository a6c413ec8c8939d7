"""Cross-validation of a fitted model, on demand: its calibration set, intervals, label sets and column importances.

A tuned model has the held-out predictions that tuning made. An untuned one is cross-validated here when first needed,
without scikit-learn.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nearkin._logging import Message, Option
from nearkin._sampling import assign_folds
from nearkin.model.conformal import TARGET_CALIBRATION_ROWS, CalibrationSet, build_calibration_set, check_level
from nearkin.model.duplicate_leakage import drop_repeated_rows, find_leaking_duplicates
from nearkin.model.ensemble import Model, cache_per_model
from nearkin.model.importance import (
    MAX_IMPORTANCE_COLUMNS,
    FoldModel,
    Importances,
    build_fold_model,
    compute_permutation_importances,
)
from nearkin.preprocessing.dataset import Dataset

# The minimum fold count for an untuned model. With fewer, each fold's model has far fewer rows than the fitted one.
MIN_FOLD_COUNT = 5


@cache_per_model
def get_calibration(model: Model) -> CalibrationSet:
    """Return the held-out predictions of `model`: from tuning, by leave-one-out, or by folds that group duplicates."""
    if model.calibration_set is not None:
        return model.calibration_set
    if (duplicates := find_leaking_duplicates(model.dataset, model.target)) is None:
        return _calibrate_leave_one_out(model, model.sample_row_indices(TARGET_CALIBRATION_ROWS))
    folds = _split_groups(duplicates.group_ids)
    outputs = [
        model.build_submodel(train, model.members).predict_with_dispersions(model.dataset.take(test))
        for train, test in folds
    ]
    rows = np.concatenate([test for _, test in folds])
    return build_calibration_set(model.target, rows, outputs, baseline=model.prior, groups=duplicates.group_ids[rows])


@cache_per_model
def _get_conformal_calibration(model: Model) -> CalibrationSet:
    """Return the calibration set for intervals and label sets."""
    if model.calibration_set is None and model.conformal_config.skips_repeated_rows:
        rows = drop_repeated_rows(model.dataset, model.target, model.sample_row_indices(TARGET_CALIBRATION_ROWS))
        return _calibrate_leave_one_out(model, rows)
    return get_calibration(model)


def _calibrate_leave_one_out(model: Model, rows: np.ndarray) -> CalibrationSet:
    return build_calibration_set(model.target, rows, [model.predict_with_dispersions(rows)], baseline=model.prior)


def _split_groups(group_ids: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return (train, test) indices of enough shuffled folds to calibrate. Rows with equal `group_ids` share a fold."""
    fold_count = max(MIN_FOLD_COUNT, len(group_ids) // TARGET_CALIBRATION_ROWS)
    fold_ids = assign_folds(group_ids, fold_count)
    used_count = min(fold_count, group_ids.max() + 1, -(-TARGET_CALIBRATION_ROWS * fold_count // len(group_ids)))
    return [(np.flatnonzero(fold_ids != index), np.flatnonzero(fold_ids == index)) for index in range(used_count)]


def predict_intervals(model: Model, queries: Dataset, level: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictions for `queries`, and the bounds of intervals that cover a fraction `level` of targets."""
    check_level(level)

    def predict_scenario(scenario_model: Model, batch: Dataset) -> np.ndarray:
        predictions, dispersions = scenario_model.predict_with_dispersions(batch)
        calibration = _get_conformal_calibration(scenario_model)
        bounds = calibration.compute_intervals(model.target, predictions[:, 0], dispersions[:, 0], level)
        if model.conformal_config.clips_at_zero and model.target.values.min() >= 0:
            bounds = np.maximum(bounds, 0)
        return np.hstack([predictions, bounds])

    outputs = model.route_queries(queries, predict_scenario)
    return outputs[:, :1], outputs[:, 1:]


def predict_label_sets(model: Model, queries: Dataset, probabilities: np.ndarray, level: float) -> list[list[Any]]:
    """Return sets of labels that cover a fraction `level` of true classes, given the `probabilities` of `queries`."""
    labels, class_sets = np.asarray(model.target.classes).tolist(), dict[int, np.ndarray]()
    is_class_conditional = model.conformal_config.is_class_conditional
    for scenario_index, rows in model.group_by_scenario(queries):
        calibration = _get_conformal_calibration(model.select_scenario(scenario_index))
        sets = calibration.compute_class_sets(model.target, probabilities[rows], level, is_class_conditional)
        class_sets.update(zip(rows.tolist(), sets, strict=True))
    return [[labels[class_index] for class_index in class_sets[row].tolist()] for row in range(len(queries))]


class PredictionOptions(NamedTuple):
    """The optional output columns of `nearkin predict`."""

    proba: bool  # Whether to add class probabilities.
    level: float | None  # The coverage level of the intervals or label sets to add.

    def validate(self, model: Model) -> PredictionOptions:
        """Return the options with `level` as a float, or raise ValueError if they are invalid for `model`."""
        if self.proba and model.target.classes is None:
            advice = t"Omit {Option('proba', True)}."
            raise ValueError(Message(t"This model is a regressor, so it has no probabilities. {advice}"))
        return self._replace(level=None if self.level is None else check_level(self.level))


def predict_output_columns(model: Model, queries: Dataset, options: PredictionOptions) -> dict[str, Any]:
    """Return, by name, the columns that `nearkin predict` appends to `queries`."""
    target, columns = model.target, dict[str, Any]()
    if options.level is not None and target.classes is None:
        outputs, bounds = predict_intervals(model, queries, options.level)
        columns |= {"lower": bounds[:, 0], "upper": bounds[:, 1]}
    else:
        outputs = model.predict_outputs(queries)
        if options.level is not None:
            label_sets = predict_label_sets(model, queries, outputs, options.level)
            columns["set"] = [" | ".join(map(str, labels)) for labels in label_sets]
    if options.proba and target.classes is not None:
        columns |= {f"probability {label}": values for label, values in zip(target.classes, outputs.T, strict=True)}
    return {"prediction": target.decode_predictions(outputs).tolist(), **columns}


@cache_per_model
def get_importances(model: Model) -> Importances | None:
    """Return the importances, or None if `model` has no held-out rows, is too wide, or saved none."""
    if model.calibration_set is not None and not model.calibration_set.fold_models:
        return model.calibration_set.importances
    if not model.has_held_out_rows or len(model.dataset.schema) > MAX_IMPORTANCE_COLUMNS:
        return None
    folds, n_jobs = [], model.members[0].n_jobs
    for members, train, test in (
        model.calibration_set.fold_models if model.calibration_set else _build_fold_models(model)
    ):
        members = tuple(replace(member, n_jobs=n_jobs, engine="auto") for member in members)
        folds.append((model.build_submodel(train, members).predict_outputs, test))
    return compute_permutation_importances(model.dataset, model.target, folds)


def _build_fold_models(model: Model) -> list[FoldModel]:
    duplicates = find_leaking_duplicates(model.dataset, model.target)
    group_ids = np.arange(len(model.dataset)) if duplicates is None else duplicates.group_ids
    return [build_fold_model(model.members, train, test) for train, test in _split_groups(group_ids)]
