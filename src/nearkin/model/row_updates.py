"""Adding and removing training rows. The tuned candidates and their ensemble weights do not change."""

from dataclasses import replace
from typing import Any

import numpy as np

from nearkin._logging import log_warning
from nearkin.model.conformal import CalibrationSet
from nearkin.model.cross_validation import get_importances
from nearkin.model.ensemble import Model
from nearkin.model.member import EnsembleMember
from nearkin.model.metadata import RowMetadata, TuningRecord
from nearkin.model.scenarios import Scenario
from nearkin.neighbors.source import RowIdMap
from nearkin.preprocessing.column_types.categorical import CategoryColumn
from nearkin.preprocessing.column_types.feature import FeatureColumn
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.row_ids import RowIds
from nearkin.preprocessing.target import Target, check_target, compute_class_weights, concatenate_targets
from nearkin.search.factory import LAZY_ENGINE
from nearkin.search.results import find_in_sorted


def add_rows(
    model: Model, dataset: Dataset, target: Target, indices: np.ndarray, input_count: int, ids: RowIds | None = None
) -> Model:
    """Return `model` with the rows of `dataset`, which has the layout of queries, and their `target` appended.

    They are the rows at `indices` of the `input_count` rows that the user passed.
    """
    old_count, target = len(model.dataset), concatenate_targets([model.target, target])
    check_target(target)
    if model.class_factors:
        assert target.sample_weights is not None
        target.sample_weights[old_count:] *= model.get_class_factors(target)[target.values[old_count:]]
    combined = model.dataset.concatenate(dataset)
    return _replace_rows(model, combined, target, model.row_metadata.append_rows(input_count, indices, ids))


def remove_rows(model: Model, row_numbers: Any) -> Model:
    """Return `model` without `row_numbers`. If they influenced it, `needs_learning` and `needs_validation` are set."""
    metadata = model.row_metadata
    _, retained = RowIdMap(metadata.numbers, metadata.input_row_count).remove_rows(row_numbers)
    if len(retained) < (k := max(member.k for member in model.all_members)):
        raise ValueError(f"The removal would leave {len(retained)} rows, fewer than k={k}. Fit a new model instead.")
    record = model.tuning_record or TuningRecord(row_count=len(model.dataset))
    if np.count_nonzero(retained < record.row_count) < record.row_count:  # A removed row influenced learning.
        model = _discard_learned_state(model, record, retained)
    dataset = model.dataset.subset_and_prune(retained)
    return _replace_rows(
        model, dataset, model.target.take(retained).drop_unused_classes(), metadata.select_rows(retained)
    )


def _discard_learned_state(model: Model, record: TuningRecord, retained: np.ndarray) -> Model:
    """Return `model` with no embeddings or fold models, and with class factors from the row indices `retained`."""
    if model.tuning_record is None and model.errors_by_k:
        log_warning(
            "this model's file does not record its folds, so it is learned and validated again on shuffled folds. "
            "If it was fitted with `groups`, `time` or `cv`, fit a new model."
        )
    if record.class_balance:
        unbalanced = model.unbalanced_target
        remaining = unbalanced.take(retained).drop_unused_classes()
        factors = np.asarray(compute_class_weights(remaining, None, record.class_balance))
        labels = np.asarray(remaining.classes).tolist()
        model = replace(model, class_factors=dict(zip(labels, factors.tolist(), strict=True)))
        model = replace(model, target=unbalanced.scale_weights(model.get_class_factors(unbalanced)[unbalanced.values]))
    model = model.replace_calibration_set(model.calibration_set and model.calibration_set._replace(fold_models=()))
    return model.map_members(
        lambda member: replace(member, embedding=None),
        tuning_record=record.select_rows(retained),
        needs_learning=True,
        needs_validation=True,
    )


def _sort_levels(dataset: Dataset) -> Dataset:
    """Return `dataset` with only the categories, texts and vectors in use, sorted as `fit` sorts them."""
    values, schema = dataset.values.copy(), list(dataset.schema)
    for index, column in enumerate(dataset.schema):
        if not (column.is_nominal and isinstance(column, FeatureColumn | CategoryColumn)):
            continue
        levels = column.items if isinstance(column, FeatureColumn) else column.categories
        is_present = ~np.isnan(values[:, index])
        used_codes, inverse = np.unique(values[is_present, index].astype(np.int64), return_inverse=True)
        used_levels = [levels[code] for code in used_codes.tolist()]
        new_codes = {level: code for code, level in enumerate(sorted(dict.fromkeys(used_levels)))}
        values[is_present, index] = np.array([new_codes[level] for level in used_levels])[inverse]
        if isinstance(column, FeatureColumn):
            schema[index] = column.with_items(list(new_codes))
        else:
            schema[index] = replace(column, categories=tuple(new_codes))
    return replace(dataset, schema=tuple(schema), values=values)


def _replace_rows(model: Model, dataset: Dataset, target: Target, metadata: RowMetadata) -> Model:
    """Return `model` with other training rows. A member with no embedding refits its encoder, as a new fit would."""

    def update_member(member: EnsembleMember) -> EnsembleMember:
        return replace(
            member.replace_rows(dataset, target), engine=LAZY_ENGINE if member.engine == "auto" else member.engine
        )

    calibration = model.calibration_set
    if calibration is not None and get_importances in model.cache:  # Reuse them instead of the fold models.
        calibration = calibration._replace(fold_models=(), importances=get_importances(model))
    fold_members = [member for fold in calibration.fold_models for member in fold.members] if calibration else []
    # An embedding depends on the order of the levels.
    if not any(member.embedding for member in (*model.all_members, *fold_members)):
        dataset = _sort_levels(dataset)
    updated = model.replace_calibration_set(calibration).map_members(
        update_member, dataset=dataset, target=target, explicit_row_metadata=metadata, novelty_reference=None
    )
    scenarios = (
        Scenario(
            scenario.members,
            _reindex_calibration(scenario.calibration_set, model, updated),
            tuple(condition.update_from_rows(dataset) for condition in scenario.conditions),
        )
        for scenario in updated.scenarios
    )
    return replace(updated, scenarios=tuple(scenarios))


def _reindex_calibration(calibration: CalibrationSet | None, before: Model, after: Model) -> CalibrationSet | None:
    """Convert the row and class indices of `calibration` from `before` to `after`. Return None if no row remains."""
    if calibration is None:
        return None
    old_numbers, new_numbers = before.row_metadata.numbers, after.row_metadata.numbers
    folds = (fold.reindex_rows(old_numbers, new_numbers, after.dataset) for fold in calibration.fold_models)
    rows, is_retained = find_in_sorted(old_numbers[calibration.rows], new_numbers)
    y_pred = calibration.y_pred
    if after.target.classes is not None:
        class_indices, has_class = find_in_sorted(np.asarray(before.target.classes), after.target.classes)
        y_pred, is_retained = class_indices[y_pred], is_retained & has_class[y_pred]
    if not is_retained.any():
        return None
    return calibration._replace(
        rows=rows[is_retained],
        y_pred=y_pred[is_retained],
        conformal_statistics=calibration.conformal_statistics[is_retained],
        fold_models=tuple(fold for fold in folds if len(fold.train) and len(fold.test)),
        is_outdated=calibration.is_outdated or len(after.dataset) != len(before.dataset),
    )
