"""Grid search for the plain model, and the trial runner and result records that the default model also uses.

Candidates that differ only in their weighting share one neighbor search.
"""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product, takewhile
from typing import NamedTuple

import numpy as np

from nearkin.metrics.scorers import Scorer, resolve_scorer
from nearkin.model.conformal import TARGET_CALIBRATION_ROWS, CalibrationSet, build_calibration_set
from nearkin.model.ensemble import Model
from nearkin.model.importance import FoldModel, build_fold_model
from nearkin.model.member import CandidateConfig, EnsembleMember, MetricSpaceConfig, Queries
from nearkin.model.scenarios import Scenario
from nearkin.model_selection.ensemble_selection import EnsembleSelectionData
from nearkin.model_selection.search_space import SearchSpace
from nearkin.model_selection.split import CrossValidationConfig, Fold, TooFewRowsError, limit_folds
from nearkin.neighbors.weights import Weighting
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.target import Target
from nearkin.runtime.parallel import map_in_threads, resolve_thread_count, run_blocks

# The default folds stop at this many test rows, which measure an error rate to within a third of a percentage point.
TARGET_VALIDATION_ROWS = 20_000

# Up to this many dataset values, each thread runs whole folds. That scales better, but copies the rows per thread.
MAX_FOLD_PARALLEL_VALUES = 1 << 20

# Up to this many dataset values, the interpreter dominates the run time, and threads would only contend for the GIL.
MAX_SINGLE_THREAD_VALUES = 8000


@dataclass(frozen=True, kw_only=True)
class TuningConfig:
    """The search space, validation scheme, objective and resources of a tuning run."""

    search_space: SearchSpace = field(default_factory=SearchSpace)
    validation: CrossValidationConfig = field(default_factory=CrossValidationConfig)
    scoring: str | Scorer | None = None
    class_weight: Mapping[object, float] | str | None = None
    time_limit: float | None = None  # In seconds.
    engine: str = "auto"
    n_jobs: int | None = None
    progress: Callable[[float], None] = lambda fraction: None
    calibrate: bool = True  # Whether to build a calibration set.

    def __post_init__(self) -> None:
        if self.time_limit is not None and not self.time_limit > 0:
            raise ValueError(f"time_limit must be a number of seconds above 0, not {self.time_limit!r}.")

    def create_stage(self, start: float, stop: float) -> TuningConfig:
        """Return a copy that gets the fractions from `start` to `stop` of the time limit and of the progress."""
        limit = None if self.time_limit is None else self.time_limit * (stop - start)
        return replace(self, time_limit=limit, progress=lambda done: self.progress(start + done * (stop - start)))

    def compute_deadline(self, fraction: float = 1.0) -> float:
        """Return the `time.monotonic` value at which `fraction` of the time limit, counted from now, has elapsed."""
        return time.monotonic() + (np.inf if self.time_limit is None else fraction * self.time_limit)


class TuningData(NamedTuple):
    """The training data of a tuning run."""

    dataset: Dataset
    target: Target  # With class weights. It weights the neighbors.
    y_true: Target  # Without class weights. It weights the errors.


@dataclass(frozen=True, eq=False, kw_only=True)
class CVResults:
    """The candidates that were evaluated, and their validation losses."""

    candidates: list[CandidateConfig]
    scorer: Scorer
    fold_losses: np.ndarray  # Shape (candidates, folds).
    fold_sizes: np.ndarray  # The number of test rows in each fold.
    is_leave_one_out: bool = False  # Whether each test row was predicted from all other rows.
    # Set for an ensemble, unless there are too few test rows to split.
    selection_data: EnsembleSelectionData | None = None

    @property
    def row_count(self) -> int:
        return int(self.fold_sizes.sum())

    @property
    def mean_losses(self) -> np.ndarray:
        """The mean loss of each candidate over the folds where it is not NaN, weighted by fold size."""
        weights = self.fold_sizes * ~np.isnan(self.fold_losses)
        totals = (np.nan_to_num(self.fold_losses) * weights).sum(axis=1)
        if self.scorer.name == "accuracy":  # Equal error counts must tie, however they are distributed over folds.
            totals = totals.round(6)
        return np.asarray(totals / np.maximum(weights.sum(axis=1), 1))

    @property
    def best_candidate(self) -> CandidateConfig:
        """The first candidate with the lowest mean loss."""
        return self.candidates[int(self.mean_losses.argmin())]

    def get_errors_by_k(self, reference: CandidateConfig) -> dict[int, float]:
        """Return the error for each k, with the other hyperparameters equal to those of `reference`."""
        (space, (_, name)), losses = reference, dict(zip(self.candidates, self.mean_losses.tolist(), strict=True))
        matches = (candidate for candidate in losses if candidate.space == space and candidate.weighting.name == name)
        return {candidate.k: self.scorer.loss_to_error(losses[candidate]) for candidate in matches}


def run_trials[Result](
    run_trial: Callable[[MetricSpaceConfig, Fold], Result],
    spaces: Iterable[MetricSpaceConfig],
    folds: list[Fold],
    config: TuningConfig,
    min_trials: int,
) -> dict[MetricSpaceConfig, list[Result]]:
    """Call `run_trial` for each space and fold. After the first `min_trials`, none starts past the time limit.

    The result has the folds that the first space completed, and the spaces that completed all of those.
    """
    jobs, deadline, results = [*product(spaces, range(len(folds)))], config.compute_deadline(), {}

    def process_block(job_index: int, _: int) -> None:
        space, fold_index = jobs[job_index]
        if job_index < min_trials or time.monotonic() < deadline:
            results[space, fold_index] = run_trial(space, folds[fold_index])
            config.progress(len(results) / len(jobs))

    run_blocks(process_block, len(jobs), 1, resolve_thread_count(config.n_jobs))
    first_space_jobs = [*takewhile(results.__contains__, jobs[: len(folds)])]
    completed = (space for space in spaces if all((space, fold_index) in results for _, fold_index in first_space_jobs))
    return {space: [results[space, fold_index] for _, fold_index in first_space_jobs] for space in completed}


def calibrate_folds(
    data: TuningData, config: TuningConfig, fold_models: Sequence[FoldModel], outputs: Sequence[np.ndarray]
) -> CalibrationSet:
    """Return the calibration set of `outputs`, the predictions and dispersions of each of `fold_models`."""
    test_rows, validation = np.concatenate([fold.test for fold in fold_models]), config.validation
    return build_calibration_set(
        data.y_true,
        test_rows,
        outputs,
        baseline=data.y_true.compute_prior(),
        groups=validation.get_bootstrap_groups(test_rows),
        fold_models=fold_models,
        scoring=resolve_scorer(config.scoring, data.y_true),
        period_count=validation.period_count,
    )


def create_fold_member(
    data: TuningData, space: MetricSpaceConfig, train: np.ndarray, engine: str, n_jobs: int | None
) -> EnsembleMember:
    """Return an ensemble member on the row indices `train`, with no weighting and no embedding yet."""
    dataset, target = data.dataset.take(train), data.target.take(train)
    return EnsembleMember(
        dataset=dataset, target=target, space=space, ensemble_weights={}, n_jobs=n_jobs, engine=engine
    )


def create_single_model(data: TuningData, candidate: CandidateConfig, n_jobs: int | None) -> Model:
    """Return an uncalibrated model whose only predictor is `candidate`."""
    dataset, target, (space, weighting) = data.dataset, data.target, candidate
    if candidate.k > len(dataset):
        raise TooFewRowsError(f"k is {candidate.k}, but there are only {len(dataset)} training rows. Use a smaller k.")
    member = EnsembleMember(
        dataset=dataset, target=target, space=space, ensemble_weights={weighting: 1.0}, n_jobs=n_jobs
    )
    return Model(dataset=dataset, target=target, scenarios=(Scenario((member,)),))


def group_weightings_by_space(
    candidates: Sequence[CandidateConfig], max_k: int
) -> dict[MetricSpaceConfig, list[Weighting]]:
    """Return the weightings of the `candidates` whose k is at most `max_k`, by metric space."""
    weightings: dict[MetricSpaceConfig, list[Weighting]] = {}
    for candidate in candidates:
        if candidate.k <= max_k:
            weightings.setdefault(candidate.space, []).append(candidate.weighting)
    if not weightings:
        raise TooFewRowsError(
            f"k = {min(candidate.k for candidate in candidates)} is above the {max_k} rows available as neighbors "
            "in the smallest training fold. Use a smaller k, or more folds."
        )
    return weightings


def run_grid_search(
    data: TuningData, config: TuningConfig, candidates: Sequence[CandidateConfig], scorer: Scorer
) -> tuple[Model, CVResults]:
    """Return a model of the candidate with the lowest validation loss by `scorer`, and the losses of all."""
    folds = config.validation.split(data.y_true)
    if config.validation.is_default:
        folds = [
            Fold(fold.train, fold.test_rows[:: math.ceil(len(fold.test_rows) / TARGET_VALIDATION_ROWS)])
            for fold in limit_folds(folds, TARGET_VALIDATION_ROWS)
        ]
    space_weightings = group_weightings_by_space(candidates, min(fold.max_k for fold in folds))

    # Each fold's calibration rows use the candidate selected on the other folds. A single fold is split in half.
    first_half = config.validation.split_in_half(folds[0].test_rows) if len(folds) == 1 and config.calibrate else None
    halves = [] if first_half is None or first_half.all() else [first_half, ~first_half]
    outer_n_jobs, inner_n_jobs = _allocate_threads(data, config, len(folds) * len(space_weightings))

    def run_trial(space: MetricSpaceConfig, fold: Fold) -> list[list[float]]:
        """Return, for each weighting, the loss on `fold` followed by the loss on each of `halves`."""
        member = create_fold_member(data, space, fold.train, config.engine, inner_n_jobs)
        y_true, mixtures = data.y_true.take(fold.test_rows), [{weighting: 1.0} for weighting in space_weightings[space]]
        queries = _get_queries(data, fold, fold.test_rows)
        reduced_outputs = member.predict_outputs(
            queries, mixtures, lambda outputs, rows: scorer.reduce_outputs(outputs, y_true.take(rows))
        )
        return [
            [scorer.loss(reduced, y_true), *(scorer.loss(reduced[half], y_true.take(half)) for half in halves)]
            for reduced in reduced_outputs
        ]

    trials = run_trials(
        run_trial, space_weightings, folds, replace(config.create_stage(0, 0.8), n_jobs=outer_n_jobs), 1
    )
    losses = np.concatenate([*trials.values()], axis=1).T  # Shape (1 + len(halves), candidates, completed folds).
    folds = folds[: losses.shape[2]]
    evaluated = [CandidateConfig(space, weighting) for space in trials for weighting in space_weightings[space]]
    sizes = np.array([len(fold.test_rows) for fold in folds])
    cv_results = split_results = CVResults(candidates=evaluated, scorer=scorer, fold_losses=losses[0], fold_sizes=sizes)
    model = replace(
        create_single_model(data, cv_results.best_candidate, config.n_jobs),
        errors_by_k=cv_results.get_errors_by_k(cv_results.best_candidate),
    )
    if not config.calibrate:
        return model, cv_results
    splits = [(fold, fold.test_rows) for fold in folds]
    if halves:
        splits = [(folds[0], folds[0].test_rows[half]) for half in halves]
        if config.validation.is_leave_one_out and config.validation.duplicate_ids is not None:
            # Leave-one-out would leave a row's duplicates among its neighbors.
            splits = [(Fold(fold.get_train_rows(test), test), test) for fold, test in splits]
        split_results = replace(cv_results, fold_losses=losses[1:, :, 0].T, fold_sizes=np.sum(halves, axis=1))
    return model.replace_calibration_set(_calibrate_splits(data, config, split_results, splits)), cv_results


def _get_queries(data: TuningData, fold: Fold, rows: np.ndarray) -> Queries:
    """Return the queries for `rows`: the indices themselves in a leave-one-out `fold`, and otherwise their values."""
    return rows if fold.test is None else data.dataset.take(rows)


def _calibrate_splits(
    data: TuningData, config: TuningConfig, cv_results: CVResults, splits: list[tuple[Fold, np.ndarray]]
) -> CalibrationSet:
    """Predict a sample of the test rows of each of `splits`, with the candidate that is best on the other splits."""
    max_rows = TARGET_CALIBRATION_ROWS if config.validation.is_shuffled else TARGET_CALIBRATION_ROWS // len(splits) + 1
    samples = [np.sort(np.random.default_rng(0).permutation(test)[:max_rows]) for _, test in splits]

    def predict_split(index: int) -> tuple[FoldModel, np.ndarray]:
        (fold, _), other_sizes = splits[index], cv_results.fold_sizes.copy()
        if len(splits) > 1:
            other_sizes[index] = 0
        space, weighting = replace(cv_results, fold_sizes=other_sizes).best_candidate
        member = create_fold_member(data, space, fold.train, config.engine, inner_n_jobs)
        member = replace(member, ensemble_weights={weighting: 1.0})
        outputs = member.predict_with_dispersions(_get_queries(data, fold, samples[index]))
        return build_fold_model([member], fold.get_train_rows(samples[index]), samples[index]), outputs

    split_count = len(limit_folds([Fold(sample, None) for sample in samples], TARGET_CALIBRATION_ROWS))
    outer_n_jobs, inner_n_jobs = _allocate_threads(data, config, split_count)
    results = map_in_threads(predict_split, range(split_count), resolve_thread_count(outer_n_jobs))
    fold_models, outputs = zip(*results, strict=True)
    return calibrate_folds(data, config, fold_models, outputs)


def _allocate_threads(data: TuningData, config: TuningConfig, job_count: int) -> tuple[int | None, int | None]:
    """Return the `n_jobs` for running `job_count` jobs in parallel, and the `n_jobs` inside each job."""
    value_count = data.dataset.values.size
    if value_count <= MAX_SINGLE_THREAD_VALUES:
        return 1, 1
    return (config.n_jobs, 1) if value_count <= MAX_FOLD_PARALLEL_VALUES and job_count > 1 else (1, config.n_jobs)
