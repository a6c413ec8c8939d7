import numpy as np
import pytest

from nearkin.metric_learning.nca import PROBABILITY_OFFSET, TrainingData, compute_gradient
from nearkin.metric_learning.piecewise_linear import SHARED_OUTPUTS, Knots, evaluate_splines


@pytest.mark.parametrize("is_classification", [False, True])
@pytest.mark.parametrize("is_euclidean", [False, True])
def test_compute_gradient_matches_finite_difference(is_classification, is_euclidean):
    rng = np.random.default_rng(0)
    knots = Knots(np.arange(3), np.array([0, 3, 5, 9]), np.array([-3, 0, 3, -3, 3, -3, -1, 1, 3.0]))
    positions, rows = knots.locate_points(rng.normal(size=(30, 3))), np.arange(30)
    y, sample_weights = rng.integers(3, size=30) if is_classification else rng.normal(size=30), rng.random(30) + 0.5
    heights, shared_heights = rng.normal(size=9), 0.3 * rng.normal(size=(9, SHARED_OUTPUTS))
    direction, shared_direction = rng.normal(size=9), rng.normal(size=(9, SHARED_OUTPUTS))
    for array in heights, shared_heights, direction, shared_direction:
        array[knots.starts[:-1]] = 0

    def compute_loss(step):
        points = np.zeros((30, 16))
        evaluate_splines(positions, rows, heights + step * direction, shared_heights + step * shared_direction, points)
        weights = sample_weights[:20] * np.exp(
            -np.linalg.norm(points[20:, None] - points[:20], 1 + is_euclidean, axis=2)
        )
        predictions = (weights * (y[20:, None] == y[:20] if is_classification else y[:20])).sum(1) / weights.sum(1)
        losses = -np.log(predictions + PROBABILITY_OFFSET) if is_classification else (predictions - y[20:]) ** 2
        return sample_weights[20:] @ losses

    data = TrainingData(
        positions=positions,
        targets=y.astype(float),
        sample_weights=sample_weights,
        is_classification=is_classification,
        is_euclidean=is_euclidean,
    )
    own_gradient, shared_gradient = compute_gradient(data, rows[:20], rows[20:], heights, shared_heights)
    expected = (compute_loss(1e-6) - compute_loss(0)) / 1e-6
    assert own_gradient @ direction + np.sum(shared_gradient * shared_direction) == pytest.approx(expected, rel=5e-3)
