"""The training pipeline of both the command line and the estimators: `train_model`.

The lowest of many validation errors is an optimistic estimate for its candidate. So the expected error comes from rows
not used for model selection: the calibration set or, in nested cross-validation, the test rows of outer folds.
"""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nearkin.metrics.scorers import Scorer, resolve_scorer
from nearkin.metrics.thresholds import find_best_threshold, make_best_threshold_scorer, should_tune_threshold
from nearkin.model.conformal import CalibrationSet, build_calibration_set
from nearkin.model.duplicate_leakage import find_excess_duplicates
from nearkin.model.ensemble import Model
from nearkin.model.importance import FoldModel, build_fold_model
from nearkin.model.member import CandidateConfig
from nearkin.model.metadata import RowMetadata, TuningRecord
from nearkin.model.scenarios import Condition, Scenario
from nearkin.model_selection.ensemble_training import fit_ensemble
from nearkin.model_selection.grid_search import (
    CVResults,
    TuningConfig,
    TuningData,
    create_single_model,
    run_grid_search,
)
from nearkin.model_selection.scenarios import build_validation, detect_scenarios, record_validated_range
from nearkin.model_selection.seasonality import detect_cycles, find_time_correlated_columns
from nearkin.model_selection.split import CrossValidationConfig, TooFewRowsError, encode_folds, limit_folds
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.target import Target, compute_class_weights

# Shuffled outer folds stop at this many test rows, which measure an error rate to within about a percentage point (one
# standard error). Each further fold would cost a whole tuning run. Rows above the maximum would only cost time.
TARGET_VALIDATION_ROWS, MAX_VALIDATION_ROWS = 2_000, 50_000

# The limit on test rows times classes. Each probability takes about 40 bytes while it is scored.
MAX_VALIDATION_OUTPUTS = 10_000_000


class _TuningResult(NamedTuple):
    model: Model
    cv_results: CVResults | None


class TrainingResult(NamedTuple):
    model: Model
    cv_results: CVResults | None  # None if there was one candidate, and it was not validated.
    validation: CrossValidationConfig  # That of the config, with any duplicate rows grouped.
    # Measured under the opposite assumption on whether repeated rows are duplicates.
    alternative_calibration: CalibrationSet | None


def train_model(
    dataset: Dataset,
    target: Target,
    config: TuningConfig,
    row_metadata: RowMetadata | None = None,
    *,
    full_assessment: bool = False,
) -> TrainingResult:
    """Tune and calibrate a model of `target` on `dataset`, with the IDs and numbers in `row_metadata`.

    `full_assessment` spends more time on the error estimate, as `nearkin fit` does. It validates even a single
    candidate, uses nested cross-validation for a plain model or for user-specified folds, and measures
    `alternative_calibration` if many rows repeat.
    """
    validation = config.validation.with_duplicate_groups(dataset, target)
    config, alternative_calibration = replace(config, validation=validation), None
    if not full_assessment:
        model, cv_results = _tune_scenarios(dataset, target, config)
    elif (alternative := _invert_duplicate_assumption(dataset, target, validation)) is None:
        model, cv_results = _tune_and_evaluate(dataset, target, config)
    else:
        model, cv_results = _tune_and_evaluate(dataset, target, config.create_stage(0, 0.6))
        alternative_calibration = _evaluate_with_validation(dataset, target, config.create_stage(0.6, 1), alternative)
    return TrainingResult(
        model=replace(model, explicit_row_metadata=row_metadata),
        cv_results=cv_results,
        validation=validation,
        alternative_calibration=alternative_calibration,
    )


def _tune_scenarios(
    dataset: Dataset, target: Target, config: TuningConfig, always_validate: bool = False
) -> _TuningResult:
    """Run `_tune_model` for the default scenario and for each from `detect_scenarios`, with equal time for each."""
    detected = detect_scenarios(dataset, target, config)
    stage_count = 1 + len(detected)
    model, cv_results = _tune_model(dataset, target, config.create_stage(0, 1 / stage_count), always_validate)
    # All scenarios share the default one's decision threshold.
    target = replace(target, positive=model.target.positive, threshold=model.target.threshold)
    scenarios = [
        _tune_scenario(dataset, target, conditions, config.create_stage(index / stage_count, (index + 1) / stage_count))
        for index, conditions in enumerate(detected, 1)
    ]
    return _TuningResult(replace(model, scenarios=(*model.scenarios, *filter(None, scenarios))), cv_results)


def _tune_scenario(
    dataset: Dataset, target: Target, conditions: tuple[Condition, ...], config: TuningConfig
) -> Scenario | None:
    """Return the scenario for `conditions`, or None if `dataset` has too few rows to validate it."""
    validation = build_validation(conditions, dataset, config.validation.seed)
    try:
        model = _tune_model(dataset, target, replace(config, validation=validation, calibrate=True)).model
    except TooFewRowsError:
        return None
    if model.calibration_set is None:
        return None
    # Only the default scenario's are used, for importances.
    calibration_set = model.calibration_set._replace(fold_models=())
    return Scenario(model.members, calibration_set, record_validated_range(conditions, validation, target))


def _invert_duplicate_assumption(
    dataset: Dataset, target: Target, validation: CrossValidationConfig
) -> CrossValidationConfig | None:
    """Return the validation with the opposite assumption on whether repeated rows are duplicates, if many repeat."""
    if not validation.is_shuffled or (duplicates := find_excess_duplicates(dataset, target)) is None:
        return None
    return replace(validation, duplicate_ids=duplicates.group_ids if validation.duplicate_ids is None else None)


def _tune_and_evaluate(dataset: Dataset, target: Target, config: TuningConfig) -> _TuningResult:
    """Tune a model whose calibration set comes from nested cross-validation if `_is_nested(config)`.

    Otherwise it comes from tuning, since repeating that for each outer fold would be slow.
    """
    if not _is_nested(config):
        return _tune_scenarios(dataset, target, config, always_validate=True)
    has_threshold_to_tune = should_tune_threshold(resolve_scorer(config.scoring, target), target)
    tuning_config = replace(config.create_stage(0, 0.4), calibrate=has_threshold_to_tune)
    model, cv_results = _tune_scenarios(dataset, target, tuning_config, always_validate=True)
    calibration_set = run_nested_cv(dataset, target, config.create_stage(0.4, 1))
    return _TuningResult(model.replace_calibration_set(calibration_set), cv_results)


def _evaluate_with_validation(
    dataset: Dataset, target: Target, config: TuningConfig, validation: CrossValidationConfig
) -> CalibrationSet | None:
    if _is_nested(config):
        return run_nested_cv(dataset, target, config, validation)
    return _tune_model(
        dataset, target, replace(config, validation=validation), always_validate=True
    ).model.calibration_set


def _is_nested(config: TuningConfig) -> bool:
    return config.search_space.plain or not config.validation.is_default


def run_nested_cv(
    dataset: Dataset, target: Target, config: TuningConfig, outer: CrossValidationConfig | None = None
) -> CalibrationSet | None:
    """Return the calibration set of the outer folds' test rows, or None if there are too few rows for the folds.

    `outer` makes the outer folds, and defaults to `config.validation`, which makes the inner folds.
    """
    scorer = resolve_scorer(config.scoring, target)
    # The minority class may differ between folds, so the scorer and the positive class are fixed here.
    config, target = replace(config, scoring=scorer), _fix_positive_class(target, scorer)
    outer = outer or config.validation
    if outer.is_leave_one_out:  # Tuning once per row would take quadratic time.
        outer = replace(outer, cv=None)
    folds, deadline = outer.split(target), config.compute_deadline()
    if outer.is_shuffled:
        folds = limit_folds(folds, TARGET_VALIDATION_ROWS)
    fold_models, results, priors = list[FoldModel](), [], []
    max_rows = min(MAX_VALIDATION_ROWS, MAX_VALIDATION_OUTPUTS // target.output_count)
    for fold_index, fold in enumerate(folds):
        if fold_models and time.monotonic() > deadline:
            break
        fold_config = config.create_stage(fold_index / len(folds), (fold_index + 1) / len(folds))
        fold_config = replace(
            fold_config, validation=config.validation.create_subset_config(fold.train), calibrate=False
        )
        train_target = target.take(fold.train)
        try:
            model = _tune_model(dataset.take(fold.train), train_target, fold_config).model
        except TooFewRowsError:
            return None
        test_rows = fold.test_rows[:: len(fold.test_rows) * len(folds) // max_rows + 1]
        fold_models.append(build_fold_model(model.members, fold.train, test_rows))
        results.append(model.predict_with_dispersions(dataset.take(test_rows)))
        priors.append(np.tile(train_target.compute_prior(), (len(test_rows), 1)))
    rows = np.concatenate([fold.test for fold in fold_models])
    return build_calibration_set(
        target,
        rows,
        results,
        baseline=np.concatenate(priors),
        groups=outer.get_bootstrap_groups(rows),
        fold_models=fold_models,
        scoring=scorer,
        period_count=outer.period_count,
    )


def _tune_model(dataset: Dataset, y_true: Target, config: TuningConfig, always_validate: bool = False) -> _TuningResult:
    """Tune a model for one scenario. A single candidate on default folds is validated only if `always_validate`."""
    scorer, candidates = resolve_scorer(config.scoring, y_true), _build_candidates(dataset, y_true, config)
    auto_balance = not config.search_space.plain and config.class_weight is None and y_true.output_count != 2
    # The exponent of the inverse class frequency in class weights.
    balance = scorer.class_balance if auto_balance else 0.0
    if has_threshold_to_tune := should_tune_threshold(scorer, y_true):
        y_true = _fix_positive_class(y_true, scorer)
        scorer, always_validate = make_best_threshold_scorer(scorer, y_true), always_validate or config.calibrate
    weights = compute_class_weights(y_true, config.class_weight, balance)
    data = TuningData(dataset, y_true if weights is None else y_true.scale_weights(weights[y_true.values]), y_true)
    if len(candidates) == 1 and config.validation.cv is config.validation.groups is None and not always_validate:
        model, cv_results = create_single_model(data, candidates[0], config.n_jobs), None
    else:
        select_model = run_grid_search if config.search_space.plain else fit_ensemble
        model, cv_results = select_model(data, config, candidates, scorer)
    if has_threshold_to_tune:
        model = _tune_threshold(model, y_true, scorer)
    class_factors = (
        {} if weights is None else dict(zip(np.asarray(y_true.classes).tolist(), weights.tolist(), strict=True))
    )
    if isinstance(config.class_weight, Mapping):  # It may name classes that `partial_fit` adds later.
        class_factors = {label: float(weight) for label, weight in config.class_weight.items()}
    record = TuningRecord(row_count=len(dataset), class_balance=1.0 if config.class_weight == "balanced" else balance)
    if cv_results is not None:
        record = _record_config(record, config, y_true)
    model = replace(
        model, scoring=scorer.name, scored_class=scorer.positive, class_factors=class_factors, tuning_record=record
    )
    return _TuningResult(model, cv_results)


def _record_config(record: TuningRecord, config: TuningConfig, y_true: Target) -> TuningRecord:
    """Return `record` with the seed, learning options and folds of `config`."""
    validation = config.validation
    record = record._replace(seed=validation.draw_seed(), may_rescale=config.search_space.scale is None)
    if validation.is_shuffled or validation.is_leave_one_out:
        return record
    fold_indices, is_ordered = encode_folds(validation.split(y_true), record.row_count)
    return record._replace(fold_indices=fold_indices, is_ordered=is_ordered, is_temporal=validation.is_temporal)


def _fix_positive_class(y_true: Target, scorer: Scorer) -> Target:
    """Return `y_true` with an explicit positive class if `scorer` tunes a threshold, so that all folds use the same."""
    if not should_tune_threshold(scorer, y_true):
        return y_true
    return replace(y_true, positive=np.asarray(y_true.classes).tolist()[y_true.positive_index])


def _tune_threshold(model: Model, y_true: Target, scorer: Scorer) -> Model:
    if (calibration_set := model.calibration_set) is None:
        return model
    probabilities = calibration_set.get_class_probabilities(y_true, y_true.positive_index)
    threshold = find_best_threshold(probabilities, y_true.take(calibration_set.rows), scorer)
    return replace(model, target=replace(model.target, threshold=threshold))


def _build_candidates(dataset: Dataset, y_true: Target, config: TuningConfig) -> list[CandidateConfig]:
    search_space, validation = config.search_space, config.validation
    if search_space.plain:
        return search_space.build_candidates(len(dataset.schema))
    times = validation.groups if validation.is_temporal else None
    trend_columns = () if times is None else find_time_correlated_columns(dataset, times)
    date_encoder = replace(detect_cycles(dataset, y_true), no_trend_columns=trend_columns)
    # Under temporal validation, boosting would overfit to rows of the same week, and a large k would mix seasons.
    return search_space.build_candidates(len(dataset.schema), date_encoder, None if validation.is_temporal else y_true)
