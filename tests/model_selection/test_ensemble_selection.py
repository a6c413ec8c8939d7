"""Ensemble selection on sparse predictions, compared with a dense reference implementation."""

from collections import Counter

import numpy as np
import pytest

from nearkin.metrics.scorers import resolve_scorer
from nearkin.model.member import CandidateConfig, MetricSpaceConfig
from nearkin.model_selection.ensemble_selection import SELECTION_ROUNDS, OutOfFoldPredictions, select_ensemble_weights
from nearkin.neighbors.weights import Weighting
from nearkin.preprocessing.target import Target


@pytest.mark.parametrize("class_count", [None, 2, 40])
def test_select_ensemble_weights_matches_dense_squared_error_oracle(class_count):
    rng = np.random.default_rng(0)
    weights, row_mask = rng.uniform(0.5, 2, 50), rng.random(50) < 0.7
    if class_count is None:
        y_true = Target(1e9 + rng.normal(size=50), sample_weights=weights)
        expected_outputs = y_true.values[:, None]
        dense = expected_outputs + rng.normal(size=(12, 50, 1))
    else:
        y_true = Target(rng.integers(class_count, size=50), np.arange(class_count), sample_weights=weights)
        expected_outputs = np.eye(class_count)[y_true.values]
        dense = (np.eye(class_count)[rng.integers(class_count, size=(12, 50, 3))]).mean(axis=2)
    predictions = OutOfFoldPredictions.concatenate_rows(
        [OutOfFoldPredictions.from_dense(dense[:, :20]), OutOfFoldPredictions.from_dense(dense[:, 20:])]
    )
    np.testing.assert_array_equal(list(predictions), dense)
    assert predictions.matrix.nnz <= 12 * 50 * 3

    selected = []
    for _ in range(SELECTION_ROUNDS):
        errors = [(dense[[*selected, index]] - expected_outputs).mean(axis=0) for index in range(12)]
        selected.append(np.argmin([(error**2).sum(axis=1) @ (weights * row_mask) for error in errors]))
    space = MetricSpaceConfig(metric="manhattan", scale="standard", ties="fair")
    candidates = [CandidateConfig(space, Weighting(k + 1, "uniform")) for k in range(12)]
    ensemble_weights = select_ensemble_weights(candidates, predictions, y_true, row_mask, resolve_scorer(None, y_true))
    assert ensemble_weights == {
        candidates[index]: count / SELECTION_ROUNDS for index, count in Counter(selected).items()
    }
