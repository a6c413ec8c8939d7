"""Repeat metric learning and validation after rows are removed, with the same candidates and ensemble weights.

Editing the fitted state would not be enough. A mean, a leaf value or a held-out prediction is a known function of the
rows, so subtracting the remaining rows from it gives the removed one. Both steps start from the remaining rows alone.
"""

import math
from dataclasses import replace

import numpy as np

from nearkin.metric_learning import LearningSettings, Splits
from nearkin.metrics.scorers import get_scorers, resolve_scorer
from nearkin.model.duplicate_leakage import find_leaking_duplicates
from nearkin.model.ensemble import Model
from nearkin.model.importance import build_fold_model
from nearkin.model.member import CandidateConfig, EnsembleMember
from nearkin.model.metadata import TuningRecord
from nearkin.model.scenarios import Scenario
from nearkin.model_selection.ensemble_training import (
    TEMPORAL_ITERATION_FRACTION,
    TRIAL_ITERATION_FRACTION,
    split_for_trials,
)
from nearkin.model_selection.grid_search import CVResults, TuningConfig, TuningData, calibrate_folds
from nearkin.model_selection.scenarios import build_validation, record_validated_range
from nearkin.model_selection.split import DEFAULT_FOLDS, CrossValidationConfig, Fold, TooFewRowsError, decode_folds
from nearkin.neighbors.weights import Weighting
from nearkin.preprocessing.column_types.base import ProjectionCache
from nearkin.runtime.parallel import map_in_threads, resolve_thread_count


def relearn_distances(model: Model) -> Model:
    """Return `model` with the embedding of every member learned from its current rows."""
    scenarios = tuple(_relearn_scenario(model, scenario) for scenario in model.scenarios)
    return replace(model, scenarios=scenarios, needs_learning=False)


def _relearn_scenario(model: Model, scenario: Scenario) -> Scenario:
    record, conditions = model.tuning_record, scenario.conditions
    assert record is not None
    if not conditions and all(member.space.learned == "none" for member in scenario.members):
        return scenario
    validation = _restore_validation(model, scenario, record)
    folds, splits = _split_rows(model, validation)
    iteration_fraction = TEMPORAL_ITERATION_FRACTION if validation.is_temporal else 1.0
    members = _learn_members(scenario.members, np.arange(len(model.dataset)), record, splits, iteration_fraction)
    if conditions and folds:
        conditions = record_validated_range(conditions, validation, model.target)
    return replace(scenario, members=members, conditions=conditions)


def revalidate_model(model: Model) -> Model:
    """Return `model` with its calibration sets, errors and `errors_by_k` measured on its current rows."""
    record = model.tuning_record
    assert record is not None
    rows = np.arange(record.row_count)
    tuned_model = replace(model, dataset=model.dataset.take(rows), target=model.target.take(rows))
    validated = _validate_ensemble(tuned_model, _restore_validation(tuned_model, model.scenarios[0], record), record)
    scenarios = [validated.scenarios[0]]
    for index, scenario in enumerate(model.scenarios[1:], 1):
        validation = _restore_validation(tuned_model, scenario, record)
        scenario_model = replace(tuned_model.select_scenario(index), errors_by_k={})
        calibration_set = _validate_ensemble(scenario_model, validation, record).calibration_set
        scenarios.append(
            replace(scenario, calibration_set=calibration_set and calibration_set._replace(fold_models=()))
        )
    return replace(model, scenarios=tuple(scenarios), errors_by_k=validated.errors_by_k, needs_validation=False)


def _restore_validation(model: Model, scenario: Scenario, record: TuningRecord) -> CrossValidationConfig:
    if scenario.conditions:
        return build_validation(scenario.conditions, model.dataset, record.seed)
    if record.fold_indices is not None:
        folds = decode_folds(record.fold_indices, record.is_ordered)
        # The groups are not recorded, so the standard error resamples whole folds, if there are several.
        groups = record.fold_indices if len(folds) > 2 else None
        return CrossValidationConfig(folds, groups=groups, is_temporal=record.is_temporal, fixed_folds=folds)
    duplicates = find_leaking_duplicates(model.dataset, model.target)
    validation = CrossValidationConfig(
        DEFAULT_FOLDS, seed=record.seed, duplicate_ids=None if duplicates is None else duplicates.group_ids
    )
    return validation.create_subset_config(np.arange(len(model.dataset)))


def _split_rows(model: Model, validation: CrossValidationConfig) -> tuple[list[Fold], Splits]:
    """Return the result of `split_for_trials`, or no folds if too few rows remain."""
    try:
        return ([], []) if validation.fixed_folds == [] else split_for_trials(model.target, validation)
    except TooFewRowsError:
        return [], []


def _learn_members(
    members: tuple[EnsembleMember, ...],
    rows: np.ndarray,
    record: TuningRecord,
    splits: Splits,
    iteration_fraction: float,
) -> tuple[EnsembleMember, ...]:
    """Learn the embeddings of `members`, whose training rows have the indices `rows` in the model."""
    settings = LearningSettings(
        may_rescale=record.may_rescale,
        splits=splits,
        seed=record.seed,
        deadline=math.inf,
        projections=ProjectionCache(),
        iteration_fraction=iteration_fraction,
    )
    thread_count = resolve_thread_count(members[0].n_jobs)
    return tuple(map_in_threads(lambda member: member.learn_embedding(settings, rows), members, thread_count))


def _validate_ensemble(model: Model, validation: CrossValidationConfig, record: TuningRecord) -> Model:
    """Return `model` with new values for its calibration set and its errors by k, if it has them."""
    folds, splits = _split_rows(model, validation) if model.calibration_set or model.errors_by_k else ([], [])
    if not folds:
        return replace(model, errors_by_k=dict.fromkeys(model.errors_by_k, math.nan)).replace_calibration_set(None)
    y_true, primary = model.unbalanced_target, model.weighted_candidates[0][0]
    scorer = resolve_scorer(model.scoring, y_true)
    iteration_fraction = TEMPORAL_ITERATION_FRACTION if validation.is_temporal else TRIAL_ITERATION_FRACTION
    candidates = [
        CandidateConfig(primary.space, Weighting(k, primary.weighting.name)) for k in model.errors_by_k or [primary.k]
    ]
    mixtures = [{candidate.weighting: 1.0} for candidate in candidates]

    def validate_fold(fold: Fold) -> tuple[tuple[EnsembleMember, ...], np.ndarray, list[float]]:
        """Return the fold's members without rows, their predictions and dispersions, and each candidate's loss."""
        untrained = [replace(member, embedding=None, engine="auto") for member in model.members]
        fold_ensemble = model.build_submodel(fold.train, untrained)
        members = _learn_members(fold_ensemble.members, fold.train, record, splits, iteration_fraction)
        queries, y_test = model.dataset.take(fold.test_rows), y_true.take(fold.test_rows)
        results = fold_ensemble.replace_members(members).predict_with_dispersions(queries)
        primary_member = next(member for member in members if member.space == primary.space)
        reduced_outputs = primary_member.predict_outputs(
            queries, mixtures, lambda outputs, rows: scorer.reduce_outputs(outputs, y_test.take(rows))
        )
        losses = [scorer.loss(reduced, y_test) for reduced in reduced_outputs]
        return tuple(member.drop_rows() for member in members), results, losses

    fold_members, fold_results, losses = zip(*map(validate_fold, folds), strict=True)
    fold_sizes = np.array([len(fold.test_rows) for fold in folds])
    cv_results = CVResults(candidates=candidates, scorer=scorer, fold_losses=np.array(losses).T, fold_sizes=fold_sizes)
    model = replace(model, errors_by_k=cv_results.get_errors_by_k(primary) if model.errors_by_k else {})
    if model.calibration_set is None:
        return model
    fold_models = [
        build_fold_model(members, fold.train, fold.test_rows) for members, fold in zip(fold_members, folds, strict=True)
    ]
    data = TuningData(model.dataset, model.target, y_true)
    config = TuningConfig(validation=validation, scoring=get_scorers(y_true)[0])
    calibration_set = calibrate_folds(data, config, fold_models, fold_results)
    return model.replace_calibration_set(calibration_set._replace(is_outdated=True))
