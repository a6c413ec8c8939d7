"""Ensemble selection (Caruana et al., 2004), and the gain of the selected ensemble over a plain k-NN baseline.

Both use only the out-of-fold predictions that tuning has already computed.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from nearkin.metrics.evaluation import Evaluation
from nearkin.metrics.scorers import Scorer
from nearkin.metrics.thresholds import predict_classes_out_of_fold, should_tune_threshold
from nearkin.model.member import CandidateConfig, MetricSpaceConfig
from nearkin.neighbors.weights import Weighting
from nearkin.preprocessing.target import Target

# Rounds of greedy selection with replacement. More rounds give finer ensemble weights, and take longer.
SELECTION_ROUNDS = 20

# Each metric space costs one search per prediction, so only a few with a large total weight are retained.
MAX_SPACES, MIN_SPACE_WEIGHT = 3, 0.1

# The weight of the class prior in each predicted probability. It keeps the log-loss of a confident error finite.
PRIOR_SMOOTHING = 0.003

# Maps the indices selected so far to the loss, up to a constant, of adding each candidate next.
LossFunction = Callable[[list[int]], np.ndarray]


@dataclass(frozen=True, eq=False)
class OutOfFoldPredictions:
    """The predictions of several candidates for the same rows. Sparse, since k neighbors have at most k classes."""

    matrix: sparse.csr_array  # Shape (candidates, rows * output_count).
    output_count: int

    @classmethod
    def from_dense(cls, by_candidate: Sequence[np.ndarray]) -> Self:
        """Build from one dense array of shape (rows, output_count) per candidate."""
        return cls(sparse.csr_array(np.reshape(by_candidate, (len(by_candidate), -1))), by_candidate[0].shape[1])

    @classmethod
    def concatenate_candidates(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `parts`, which have the same rows and different candidates."""
        return cls(sparse.vstack([part.matrix for part in parts], "csr"), parts[0].output_count)

    @classmethod
    def concatenate_rows(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `parts`, which have the same candidates and different rows."""
        return cls(sparse.hstack([part.matrix for part in parts], "csr"), parts[0].output_count)

    def __getitem__(self, index: int) -> np.ndarray:
        dense, entries = np.zeros(self.matrix.shape[1]), slice(*self.matrix.indptr[index : index + 2])
        dense[self.matrix.indices[entries]] = self.matrix.data[entries]
        return dense.reshape(-1, self.output_count)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(self.matrix.shape[0]))


def select_ensemble_weights(
    candidates: list[CandidateConfig],
    predictions: OutOfFoldPredictions,
    y_true: Target,
    row_mask: np.ndarray,
    scorer: Scorer,
) -> dict[CandidateConfig, float]:
    """Return ensemble weights, by greedily adding the candidate that most reduces the loss on the rows in `row_mask`.

    Metric spaces with a small weight are then excluded, and the selection is repeated. A discontinuous `scorer`, such
    as accuracy, would overfit, so the Brier score replaces it.
    """
    row_weights = row_mask * (1.0 if y_true.sample_weights is None else y_true.sample_weights)
    if scorer.name in ("log_loss", "mae"):
        compute_losses = _build_scorer_loss(predictions, y_true, row_weights, scorer)
    else:
        compute_losses = _build_squared_loss(predictions, y_true, row_weights)
    eligible = np.arange(len(candidates))
    while True:
        selected: list[int] = []
        for _ in range(SELECTION_ROUNDS):
            selected.append(int(eligible[compute_losses(selected)[eligible].argmin()]))
        space_counts = Counter(candidates[index].space for index in selected)
        min_count = MIN_SPACE_WEIGHT * SELECTION_ROUNDS
        retained = [space for space, count in space_counts.most_common(MAX_SPACES) if count >= min_count]
        retained = retained or [next(iter(space_counts))]
        if len(retained) == len(space_counts):
            return {candidates[index]: count / SELECTION_ROUNDS for index, count in Counter(selected).most_common()}
        eligible = np.flatnonzero([candidate.space in retained for candidate in candidates])


def _build_scorer_loss(
    predictions: OutOfFoldPredictions, y_true: Target, row_weights: np.ndarray, scorer: Scorer
) -> LossFunction:
    """Return the loss function for `scorer`, which is the log-loss or the mean absolute error."""
    row_mask, epsilon = row_weights > 0, PRIOR_SMOOTHING / y_true.output_count
    reduced = np.array([scorer.reduce_outputs(outputs, y_true)[row_mask] for outputs in predictions])

    def compute_losses(selected: list[int]) -> np.ndarray:
        means = (reduced[selected].sum(axis=0) + reduced) / (len(selected) + 1)
        row_losses = np.abs(means - y_true.values[row_mask]) if scorer.name == "mae" else -np.log(means + epsilon)
        return np.asarray(np.einsum("cr,r->c", row_losses, row_weights[row_mask]))

    return compute_losses


def _build_squared_loss(predictions: OutOfFoldPredictions, y_true: Target, row_weights: np.ndarray) -> LossFunction:
    """Return the squared-error loss function.

    Adding residuals r to the sum s of the selected candidates' residuals increases |s|^2 by |r|^2 + 2 r.s.
    """
    expected = (
        y_true.values if y_true.classes is None else (y_true.values[:, None] == np.arange(y_true.output_count)).ravel()
    )
    tiled_expected = sparse.csr_array(expected[None].astype(np.float64))[np.zeros(predictions.matrix.shape[0], np.intp)]
    residuals, weights = (
        OutOfFoldPredictions(predictions.matrix - tiled_expected, y_true.output_count),
        np.repeat(row_weights, y_true.output_count),
    )
    squared_norms = residuals.matrix.power(2) @ weights
    compute_dot_products = cache(lambda index: residuals.matrix @ (weights * residuals[index].ravel()))
    return lambda selected: squared_norms + 2 * sum(map(compute_dot_products, selected))


class EnsembleGain(NamedTuple):
    """The scores of the baseline and of the ensemble on the same rows. `value` is the ensemble's improvement."""

    baseline_score: float
    ensemble_score: float
    value: float
    standard_error: float


class EnsembleSelectionData(NamedTuple):
    """The inputs of ensemble selection, retained to compare the ensemble with the baseline."""

    candidates: list[CandidateConfig]
    predictions: OutOfFoldPredictions
    y_true: Target
    split_ids: np.ndarray  # The split of each row. A split is predicted by what is selected on the other splits.
    groups: np.ndarray | None  # As in `Evaluation`.
    # Maps a row mask to ensemble weights.
    select_mixtures: Callable[[np.ndarray], Mapping[MetricSpaceConfig, Mapping[Weighting, float]]]
    smoothing: np.ndarray  # The prior's contribution to each prediction of an ensemble.
    scorer: Scorer  # The scorer that the user requested.

    def compute_gain(self, selection_scorer: Scorer) -> EnsembleGain:
        """Return the ensemble's gain over the baseline candidate that is best by `selection_scorer`.

        Both are selected without the rows that score them, since the minimum validation loss over k is optimistic.
        """
        baselines = np.array([self.predictions[index] for index in find_baseline_candidates(self.candidates)])
        # The baseline's output, then the ensemble's.
        pairs = np.zeros((len(self.split_ids), 2, self.y_true.output_count))
        for split_id in np.unique(self.split_ids):
            is_test, is_train = self.split_ids == split_id, self.split_ids != split_id
            losses = [
                selection_scorer.compute_loss(outputs[is_train], self.y_true.take(is_train)) for outputs in baselines
            ]
            pairs[is_test, 0] = baselines[np.nan_to_num(losses, nan=np.inf).argmin(), is_test]
            pairs[is_test, 1] = self._predict_ensemble(is_train)[is_test]
        order, scorer = np.argsort(self.split_ids, kind="stable"), self.scorer  # The row order of the calibration set.
        pairs, y_true = pairs[order], self.y_true.take(order)
        groups = None if self.groups is None else self.groups[order]
        if should_tune_threshold(scorer, y_true):
            for side in (0, 1):
                pairs[:, side] = np.eye(2)[predict_classes_out_of_fold(pairs[:, side], y_true, scorer, groups)]
        evaluation = Evaluation(y_true=y_true, outputs=pairs, baseline=self.smoothing, groups=groups)
        value, standard_error, _ = evaluation.estimate_score(_build_difference_scorer(scorer))
        baseline_score, ensemble_score = (
            scorer.loss_to_value(scorer.compute_loss(pairs[:, side], y_true)) for side in (0, 1)
        )
        return EnsembleGain(
            baseline_score=baseline_score, ensemble_score=ensemble_score, value=value, standard_error=standard_error
        )

    def _predict_ensemble(self, selection_mask: np.ndarray) -> np.ndarray:
        """Return, for all rows, the predictions of the ensemble selected on the rows in `selection_mask`."""
        terms = (
            weight * self.predictions[self.candidates.index(CandidateConfig(space, weighting))]
            for space, mixture in self.select_mixtures(selection_mask).items()
            for weighting, weight in mixture.items()
        )
        return np.asarray(sum(terms, self.smoothing))


def find_baseline_candidates(candidates: list[CandidateConfig]) -> list[int]:
    """Return the indices of the `candidates` without a learned metric: those with uniform weights, if there are any."""
    unlearned = [index for index, candidate in enumerate(candidates) if candidate.space.learned == "none"]
    return [index for index in unlearned if candidates[index].weighting.name == "uniform"] or unlearned


def _build_difference_scorer(scorer: Scorer) -> Scorer:
    """Return a scorer of two predictions per row, the first's error minus the second's, for a paired bootstrap."""

    def reduce_outputs(pairs: np.ndarray, y_true: Target) -> np.ndarray:
        return np.stack([scorer.reduce_outputs(pairs[:, side], y_true) for side in (0, 1)], axis=1)

    def compute_loss(reduced: np.ndarray, y_true: Target) -> float:
        return scorer.loss_to_error(scorer.loss(reduced[:, 0], y_true)) - scorer.loss_to_error(
            scorer.loss(reduced[:, 1], y_true)
        )

    return Scorer("gain", "gain", reduce_outputs, compute_loss, float)
