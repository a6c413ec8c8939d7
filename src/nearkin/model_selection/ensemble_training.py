"""Train the default model: learn several metrics, and combine the candidates with the best out-of-fold predictions.

A candidate is a metric space with one weighting. `ensemble_selection.py` computes their ensemble weights.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nearkin._sampling import sample_indices
from nearkin.metric_learning import LearningSettings, Splits
from nearkin.metrics.scorers import Scorer, resolve_scorer
from nearkin.model.conformal import CalibrationSet
from nearkin.model.ensemble import Model
from nearkin.model.importance import build_fold_model
from nearkin.model.member import CandidateConfig, EnsembleMember, MetricSpaceConfig
from nearkin.model.scenarios import Scenario
from nearkin.model_selection.ensemble_selection import (
    PRIOR_SMOOTHING,
    EnsembleSelectionData,
    OutOfFoldPredictions,
    select_ensemble_weights,
)
from nearkin.model_selection.grid_search import (
    CVResults,
    TuningConfig,
    TuningData,
    calibrate_folds,
    create_fold_member,
    group_weightings_by_space,
    run_trials,
)
from nearkin.model_selection.split import CrossValidationConfig, Fold, limit_folds
from nearkin.neighbors.aggregation import LOCAL_DISPERSION, WeightingMixture
from nearkin.neighbors.weights import Weighting
from nearkin.preprocessing.column_types.base import ProjectionCache
from nearkin.preprocessing.target import Target

# Each fold costs one round of metric learning, so shuffled folds stop once they have this many test rows.
TRIAL_FOLDS, TARGET_VALIDATION_ROWS = 3, 1300

# Trials only select the ensemble, so they run this fraction of the final model's iterations.
TRIAL_ITERATION_FRACTION = 0.3

# The fraction for all metric learning under temporal validation, where a closer fit does not improve forecasts.
TEMPORAL_ITERATION_FRACTION = 0.2

# Limits on a fold's test rows, and on its outputs per candidate. More would not change the selected ensemble.
MAX_TRIAL_ROWS, MAX_TRIAL_OUTPUTS = 4000, 100_000


class _TrialResult(NamedTuple):
    """The result of one metric space on one fold."""

    member: EnsembleMember
    weightings: list[Weighting]
    predictions: OutOfFoldPredictions  # One candidate for each of `weightings`.
    dispersions: np.ndarray

    def iter_weighted_outputs(self, mixture: WeightingMixture) -> Iterator[np.ndarray]:
        """Yield the stacked predictions and dispersions of each weighting in `mixture`, multiplied by its weight."""
        for weighting, weight in mixture.items():
            yield weight * np.array([self.predictions[self.weightings.index(weighting)], self.dispersions])


def fit_ensemble(
    data: TuningData, config: TuningConfig, candidates: Sequence[CandidateConfig], scorer: Scorer
) -> tuple[Model, CVResults]:
    """Evaluate `candidates` on a few folds, select an ensemble by `scorer`, and refit its metrics on all rows."""
    validation, search_space, final_deadline = config.validation, config.search_space, config.compute_deadline(0.8)
    # If rows are independent, a fold is held out of metric learning only, and its rows are predicted leave-one-out.
    leave_one_out = validation.duplicate_ids is None and (validation.is_default or validation.is_leave_one_out)
    folds, splits = (_split_leave_one_out if leave_one_out else split_for_trials)(data.y_true, validation)
    max_k = len(data.dataset) - 1 if leave_one_out else min(fold.max_k for fold in folds)
    space_weightings = group_weightings_by_space(candidates, max_k)
    learning_settings = LearningSettings(
        may_rescale=search_space.scale is None,
        splits=splits,
        seed=validation.draw_seed(),
        deadline=config.compute_deadline(0.5),
        projections=ProjectionCache(),
        iteration_fraction=TEMPORAL_ITERATION_FRACTION if validation.is_temporal else TRIAL_ITERATION_FRACTION,
    )

    def run_trial(space: MetricSpaceConfig, fold: Fold) -> _TrialResult:
        member = create_fold_member(data, space, fold.train, config.engine, 1).learn_embedding(
            learning_settings, fold.train
        )
        if leave_one_out:
            member = replace(member, dataset=data.dataset, target=data.target)
        weightings = Weighting(min(LOCAL_DISPERSION.k, max_k), LOCAL_DISPERSION.name), *space_weightings[space]
        mixtures, dispersions, batches = [{weighting: 1.0} for weighting in weightings], [], []
        for rows in np.array_split(
            fold.test_rows, -(-len(fold.test_rows) * data.target.output_count // MAX_TRIAL_OUTPUTS)
        ):
            dispersion, *candidate_outputs = member.predict_outputs(
                rows if leave_one_out else data.dataset.take(rows), mixtures
            )
            dispersions.append(dispersion)
            batches.append(OutOfFoldPredictions.from_dense(candidate_outputs))
        return _TrialResult(
            member=member.drop_rows(),
            weightings=space_weightings[space],
            predictions=OutOfFoldPredictions.concatenate_rows(batches),
            dispersions=np.concatenate(dispersions),
        )

    trials = run_trials(run_trial, space_weightings, folds, config.create_stage(0, 0.5), len(folds))
    evaluated = [CandidateConfig(space, weighting) for space in trials for weighting in space_weightings[space]]
    fold_predictions = [
        OutOfFoldPredictions.concatenate_candidates([trials[space][index].predictions for space in trials])
        for index in range(len(folds))
    ]
    fold_targets = [data.y_true.take(fold.test_rows) for fold in folds]
    fold_sizes = np.array([len(fold.test_rows) for fold in folds])
    losses = [
        [scorer.compute_loss(outputs, y_true) for outputs in candidate_outputs]
        for candidate_outputs, y_true in zip(fold_predictions, fold_targets, strict=True)
    ]
    cv_results = CVResults(
        candidates=evaluated,
        scorer=scorer,
        fold_losses=np.array(losses).T,
        fold_sizes=fold_sizes,
        is_leave_one_out=leave_one_out,
    )
    is_unconstrained = search_space.weightings is None and search_space.k is None
    smoothing = PRIOR_SMOOTHING if data.target.classes is not None and is_unconstrained else 0.0
    predictions = OutOfFoldPredictions.concatenate_rows(fold_predictions)
    test_rows = np.concatenate([fold.test_rows for fold in folds])

    def select_mixtures(row_mask: np.ndarray) -> dict[MetricSpaceConfig, dict[Weighting, float]]:
        """Return the ensemble weights by metric space, selected on `test_rows[row_mask]`."""
        mixtures: dict[MetricSpaceConfig, dict[Weighting, float]] = {}
        weights = select_ensemble_weights(evaluated, predictions, data.target.take(test_rows), row_mask, scorer)
        for (space, weighting), weight in weights.items():
            mixtures.setdefault(space, {})[weighting] = weight * (1 - smoothing)
        return mixtures

    def calibrate_splits(split_ids: np.ndarray) -> CalibrationSet:
        """Predict each split with the ensemble selected on the others. No row's metric was learned from that row."""
        fold_models, results = [], []
        for split_id in np.unique(split_ids):
            mixtures = select_mixtures(split_ids != split_id).items()
            for index, mask in enumerate(np.split(split_ids == split_id, np.cumsum(fold_sizes)[:-1])):
                if mask.any():
                    pairs = [(trials[space][index], mixture) for space, mixture in mixtures]
                    terms = (term[:, mask] for trial, mixture in pairs for term in trial.iter_weighted_outputs(mixture))
                    results.append(sum(terms, smoothing * data.target.compute_prior()))
                    members = [replace(trial.member, ensemble_weights=mixture) for trial, mixture in pairs]
                    fold_models.append(build_fold_model(members, folds[index].train, folds[index].test_rows[mask]))
        outputs = np.concatenate(results, axis=1)
        if split_by_fold:
            # Dispersion differs widely between spaces with and without a trend, so use the final ensemble's.
            space_dispersions = {
                space: np.concatenate([trial.dispersions for trial in trials[space]]) for space in selected
            }
            outputs[1] = sum(sum(mixture.values()) * space_dispersions[space] for space, mixture in selected.items())
        return calibrate_folds(data, config, fold_models, [outputs])

    def fit_final_member(space: MetricSpaceConfig, fold: Fold) -> EnsembleMember:
        fraction = TEMPORAL_ITERATION_FRACTION if validation.is_temporal else 1.0
        settings = learning_settings._replace(deadline=final_deadline, iteration_fraction=fraction)
        member = create_fold_member(data, space, fold.train, config.engine, config.n_jobs).learn_embedding(
            settings, fold.train
        )
        return replace(member, ensemble_weights=selected[space])

    # Rows that are close in time are correlated, so random halves would leak into each other's selection.
    split_by_fold = validation.is_temporal and len(folds) > 1
    split_ids = np.repeat(np.arange(len(folds)), fold_sizes) if split_by_fold else ~validation.split_in_half(test_rows)
    selected = select_mixtures(np.ones(len(test_rows), bool))
    calibration_set = calibrate_splits(split_ids) if config.calibrate and split_ids.any() else None
    if split_ids.any():
        selection_data = EnsembleSelectionData(
            candidates=evaluated,
            predictions=predictions,
            y_true=data.y_true.take(test_rows),
            split_ids=split_ids,
            groups=validation.get_bootstrap_groups(test_rows),
            select_mixtures=select_mixtures,
            smoothing=smoothing * data.target.compute_prior(),
            scorer=resolve_scorer(config.scoring, data.y_true),
        )
        cv_results = replace(cv_results, selection_data=selection_data)
    full_fold = Fold(np.arange(len(data.dataset)), None)
    final_members = run_trials(fit_final_member, selected, [full_fold], config.create_stage(0.5, 1), len(selected))
    scenario = Scenario(tuple(member for (member,) in final_members.values()), calibration_set)
    model = Model(dataset=data.dataset, target=data.target, scenarios=(scenario,), prior_smoothing=smoothing)
    return replace(model, errors_by_k=cv_results.get_errors_by_k(model.weighted_candidates[0][0])), cv_results


def _split_leave_one_out(y_true: Target, validation: CrossValidationConfig) -> tuple[list[Fold], Splits]:
    """Return folds that each train on every row that they do not test, and no splits for metric learning."""
    all_rows = np.arange(len(y_true.values))
    validation = replace(validation, cv=max(min(TRIAL_FOLDS, len(all_rows)), 2))
    folds = _subsample_folds(validation.split(y_true), validation, y_true.output_count)
    return [Fold(np.setdiff1d(all_rows, fold.test_rows), fold.test) for fold in folds], []


def split_for_trials(y_true: Target, validation: CrossValidationConfig) -> tuple[list[Fold], Splits]:
    """Return a subsample of the folds of `validation`, and the splits that metric learning must respect.

    There are such splits only if groups, a splitter or duplicates constrain which rows may predict each other.
    """
    if validation.is_leave_one_out and validation.duplicate_ids is not None:
        validation = replace(validation, cv=None)
    splits = validation.split(y_true)
    folds = _subsample_folds(splits, validation, y_true.output_count)
    # Temporal splits would restrict metric learning to the latest rows, which makes forecasts worse.
    if validation.is_temporal or (validation.is_shuffled and validation.duplicate_ids is None):
        return folds, []
    # The smallest training set, such as the earliest in time, may contain no split of the other folds.
    train = min((fold.train for fold in folds), key=len)
    if validation.can_split_subsets:
        with contextlib.suppress(ValueError):
            inner_folds = validation.create_subset_config(train).split(y_true.take(train))
            splits += [Fold(train[fold.train], train[fold.test_rows]) for fold in inner_folds]
    return folds, [(split.train, split.test_rows) for split in splits]


def _subsample_folds(folds: list[Fold], validation: CrossValidationConfig, output_count: int) -> list[Fold]:
    """Return only as many of `folds`, and as many test rows in each, as ensemble selection needs."""
    max_rows, rng = max(min(MAX_TRIAL_ROWS, MAX_TRIAL_OUTPUTS // output_count), 50), np.random.default_rng(0)
    if not validation.is_shuffled:  # Of temporal folds, the last are the most representative.
        folds, max_rows = folds[::-1], -(-max_rows // TRIAL_FOLDS)
    if validation.cv is None:
        folds = folds[:TRIAL_FOLDS]
    folds = [Fold(fold.train, sample_indices(max_rows, fold.test_rows, rng)) for fold in folds]
    return limit_folds(folds, TARGET_VALIDATION_ROWS) if validation.is_shuffled else folds
