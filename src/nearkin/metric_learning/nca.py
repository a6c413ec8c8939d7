"""Neighborhood components analysis (NCA), with a piecewise linear transform instead of a linear one.

Adam minimizes the loss of a softmax-weighted vote among near rows. Each step uses a mini-batch of queries and reference
rows, so its cost does not grow with the row count.
"""

import math
import time
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.random import Generator

from nearkin.metric_learning.base import LearningSettings
from nearkin.metric_learning.piecewise_linear import (
    AT_FIRST_KNOT,
    SHARED_OUTPUTS,
    Knots,
    PiecewiseLinear,
    evaluate_splines,
    fit_knots,
    split_position,
)
from nearkin.preprocessing.target import Target
from nearkin.runtime.jit import inline, kernel, unsigned
from nearkin.search.results import Floats, Ints
from nearkin.search.topk import find_kth_upper_bound
from nearkin.simd.vector import (
    count_trailing_zeros,
    load8,
    load64,
    make_prefix_mask,
    maximum,
    minimum,
    scalar_min,
    store,
)

# No embedding is fitted to fewer rows.
MIN_TRAINING_ROWS = 8

# Each step predicts BATCH_QUERIES queries from half the training rows, up to MAX_REFERENCE_ROWS. Time grows with both.
BATCH_QUERIES, MAX_REFERENCE_ROWS = 192, 512

# The step count is STEPS_PER_SQRT_ROWS times sqrt(row count), and at least MIN_STEPS.
MIN_STEPS, STEPS_PER_SQRT_ROWS = 40, 8

# Reference rows that vote on a query. Farther ones would have almost no weight.
NEIGHBOR_COUNT = 48

# Added to the true class's probability before the logarithm, so that a mislabeled row cannot dominate the loss.
PROBABILITY_OFFSET = 0.05

# A pair of rows with a smaller gradient is skipped, which saves a pass over its coordinates.
MIN_PAIR_GRADIENT = 1e-4

# Each pair is for (a coordinate's own output, the shared outputs): the initial learning rate, and the L2 penalties at
# 1,000 rows on a spline's slope and on a segment's deviation from it. The penalties decay as row_count ** -1.5.
LEARNING_RATES, SLOPE_PENALTIES, DEVIATION_PENALTIES = (0.16, 0.07), (4e-4, 6e-4), (4e-4, 2.5e-3)

# Scales the log loss to about the size of a squared error, so that one set of penalties serves both.
LOG_LOSS_SCALE = 0.3


class TrainingData(NamedTuple):
    """All rows that an embedding is fitted to."""

    positions: np.ndarray  # from `Knots.locate_points`
    targets: np.ndarray  # standardized values, or class indices
    sample_weights: np.ndarray  # with mean 1
    is_classification: bool
    is_euclidean: bool  # otherwise Manhattan


class _Batch(NamedTuple):
    """An embedded mini-batch: `reference_count` reference rows, followed by the queries."""

    rows: np.ndarray  # indices into the training data
    reference_count: int
    embedded: np.ndarray  # padded with zeros to whole vectors
    tiles: np.ndarray  # the reference rows again, in float32: tiles x coordinates x 64
    gradients: np.ndarray  # of the loss with respect to `embedded`


class ColumnNCA(PiecewiseLinear):
    """A learned weight and monotone spline for each coordinate."""

    description: ClassVar[str] = "learned column weights"
    has_shared_outputs: ClassVar[bool] = False

    @classmethod
    def fit(cls, points: np.ndarray, target: Target, metric: str, settings: LearningSettings) -> Self | None:
        rng, all_rows = np.random.default_rng(settings.seed), np.arange(len(points))
        knots, lengths = fit_knots(points, settings.may_rescale, rng)
        if not len(knots.coordinates) or len(points) < MIN_TRAINING_ROWS:
            return None
        if settings.initial_weights is not None:
            weights = settings.initial_weights[knots.coordinates]
            lengths *= np.repeat(weights / np.sqrt(np.mean(weights**2)), np.diff(knots.starts))
        data = _build_training_data(knots.locate_points(points), target, metric)
        splits = settings.splits or [(all_rows, all_rows)]
        splines = _SplineParameters(knots, lengths, data, SHARED_OUTPUTS * cls.has_shared_outputs, rng)
        step_count = max(int(settings.iteration_fraction * STEPS_PER_SQRT_ROWS * np.sqrt(len(points))), MIN_STEPS)
        loss_scale = LOG_LOSS_SCALE if data.is_classification else 1
        for step in range(step_count):
            if time.monotonic() > settings.deadline:
                break
            train, test = splits[step % len(splits)]
            references = rng.choice(train, min(len(train) // 2 + 1, MAX_REFERENCE_ROWS), replace=False, shuffle=False)
            queries = test[rng.integers(len(test), size=BATCH_QUERIES)]
            own_gradient, shared_gradient = compute_gradient(data, references, queries, *splines.compute_heights())
            combined = np.vstack([own_gradient, shared_gradient.T]) if cls.has_shared_outputs else own_gradient[None]
            splines.apply_gradient(combined * (loss_scale / BATCH_QUERIES), rate_factor=1 - step / step_count)
        return cls(knots, *splines.compute_heights())


class SharedNCA(ColumnNCA):
    """`ColumnNCA` plus SHARED_OUTPUTS coordinates that each depend on all inputs."""

    description = "a learned map"
    has_shared_outputs = True


def _build_training_data(positions: np.ndarray, target: Target, metric: str) -> TrainingData:
    y, weights = target.standardize().values.astype(np.float64), target.sample_weights
    return TrainingData(
        positions=positions,
        targets=y,
        sample_weights=np.ones(len(y)) if weights is None else weights / weights.mean(),
        is_classification=target.classes is not None,
        is_euclidean=metric == "euclidean",
    )


class _SplineParameters:
    """The trainable parameters. Row 0 of each array is for the coordinates' own outputs, the others for shared outputs.

    A segment's slope is its spline's slope plus its own deviation. Row 0 exponentiates that sum, so that it increases.
    """

    def __init__(self, knots: Knots, lengths: Floats, data: TrainingData, shared_count: int, rng: Generator) -> None:
        spline_count, knot_counts = len(knots.coordinates), np.diff(knots.starts)
        self.knots, self.lengths, self.spline_ids = knots, lengths, np.repeat(np.arange(spline_count), knot_counts)
        self.first_knots, self.last_knots = knots.starts[self.spline_ids], knots.starts[self.spline_ids + 1] - 1
        self.is_nonlinear = knot_counts[self.spline_ids] > 2

        # Initially the nearest rows are a few units nearer than the others, for any number of columns.
        slopes = rng.normal(size=(1 + shared_count, spline_count)) * 0.3 / np.sqrt(spline_count)
        slopes[0] = np.log(2 / spline_count**0.25 if data.is_euclidean else 3 / np.sqrt(spline_count))
        self.slopes, self.deviations = _Adam(slopes), _Adam(np.zeros((1 + shared_count, len(lengths))))
        per_output = np.repeat([LEARNING_RATES, SLOPE_PENALTIES, DEVIATION_PENALTIES], [1, shared_count], axis=1)
        self.learning_rates, penalties = per_output[0, :, None], per_output[1:, :, None]
        self.slope_penalties, self.deviation_penalties = penalties * (1000 / len(data.targets)) ** 1.5

    def compute_heights(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the `heights` and `shared_heights` of `PiecewiseLinear`."""
        segment_slopes = self.slopes.values[:, self.spline_ids] + self.deviations.values
        segment_slopes[0] = np.exp(segment_slopes[0])
        self.increments = segment_slopes * self.lengths
        heights = np.cumsum(self.increments, axis=1) - self.increments
        heights -= heights[:, self.first_knots]
        return heights[0].copy(), heights[1:].T.copy() if len(heights) > 1 else np.empty((0, SHARED_OUTPUTS))

    def apply_gradient(self, height_gradients: np.ndarray, rate_factor: float) -> None:
        """Take one step, given the gradient at the latest `compute_heights` and a factor for the learning rates."""
        cumulative = np.cumsum(height_gradients, axis=1)
        segment_gradients = cumulative[:, self.last_knots] - cumulative  # a segment raises its spline's later knots
        segment_gradients[0] *= self.increments[0]
        segment_gradients[1:] *= self.lengths
        penalized_slopes = self.slopes.values.copy()
        penalized_slopes[0] -= penalized_slopes[0].mean()  # log weights shrink toward their mean, not toward 0
        spline_gradients = np.add.reduceat(segment_gradients, self.knots.starts[:-1], axis=1)
        rates = rate_factor * self.learning_rates
        self.slopes.step(spline_gradients + self.slope_penalties * penalized_slopes, rates)
        deviation_gradients = segment_gradients + self.deviation_penalties * self.deviations.values
        self.deviations.step(deviation_gradients * self.is_nonlinear, rates)


class _Adam:
    """The Adam optimizer of the array `values`, with beta1 = 0.9, beta2 = 0.99 and epsilon = 1e-4."""

    def __init__(self, values: np.ndarray) -> None:
        self.values, self.step_count = values, 0
        self.first_moment, self.second_moment = np.zeros_like(values), np.zeros_like(values)

    def step(self, gradients: np.ndarray, learning_rates: np.ndarray) -> None:
        self.step_count += 1
        self.first_moment += 0.1 * (gradients - self.first_moment)
        self.second_moment += 0.01 * (gradients * gradients - self.second_moment)
        rms = np.sqrt(self.second_moment / (1 - 0.99**self.step_count))
        self.values -= learning_rates / (1 - 0.9**self.step_count) * self.first_moment / (rms + 1e-4)


def compute_gradient(
    data: TrainingData, references: Ints, queries: Ints, heights: Floats, shared_heights: Floats
) -> tuple[Floats, Floats]:
    """Return the gradient of the loss of `queries` with respect to `heights` and `shared_heights`.

    Each of `references` votes with weight exp(-distance). The loss is the squared error for regression, and
    -log(probability of the true class + PROBABILITY_OFFSET) for classification.
    """
    rows = np.append(references, queries)
    dimension = -(-data.positions.shape[1] // 8) * 8 + SHARED_OUTPUTS * (len(shared_heights) > 0)
    embedded = np.zeros((len(rows), dimension))
    tiles = np.zeros((-(-len(references) // 64) * 64, dimension), np.float32)
    evaluate_splines(data.positions, rows, heights, shared_heights, embedded)
    tiles[: len(references)] = embedded[: len(references)]
    distances, neighbors = np.empty(len(tiles) + 8 * NEIGHBOR_COUNT + 8), np.empty(4 * NEIGHBOR_COUNT, np.int64)
    tiles = np.ascontiguousarray(tiles.reshape(-1, 64, dimension).transpose(0, 2, 1))
    batch = _Batch(
        rows=rows, reference_count=len(references), embedded=embedded, tiles=tiles, gradients=np.zeros_like(embedded)
    )
    gradients = np.zeros_like(heights), np.zeros_like(shared_heights)
    _backpropagate(data, batch, distances, neighbors, *gradients)
    return gradients


@kernel
def _backpropagate(
    data: TrainingData, batch: _Batch, distances: Floats, neighbors: Ints, own_gradient: Floats, shared_gradient: Floats
) -> None:
    """Propagate each query's loss to `batch.gradients`, and from there to `own_gradient` and `shared_gradient`.

    `distances` and `neighbors` are scratch space.
    """
    weights = distances[4 * NEIGHBOR_COUNT :]
    for query in range(batch.reference_count, len(batch.rows)):
        count = unsigned(_find_neighbors(batch, query, data.is_euclidean, distances, neighbors))
        row, min_distance, total, prediction = batch.rows[query], np.inf, 1e-300, 0.0
        for i in range(count):
            min_distance = scalar_min(distances[i], min_distance)
        for i in range(count):
            weights[i] = data.sample_weights[batch.rows[neighbors[i]]] * math.exp(min_distance - distances[i])
            total += weights[i]
            prediction += weights[i] * _get_vote(data, batch.rows[neighbors[i]], row)
        prediction /= total
        loss_derivative = (
            -1 / (prediction + PROBABILITY_OFFSET) if data.is_classification else 2 * (prediction - data.targets[row])
        )
        factor = data.sample_weights[row] * loss_derivative / total
        for i in range(count):
            derivative = factor * weights[i] * (prediction - _get_vote(data, batch.rows[neighbors[i]], row))
            if abs(derivative) > MIN_PAIR_GRADIENT:
                _add_pair_gradient(
                    batch, query, neighbors[i], derivative, 1 / (distances[i] + 1e-9) if data.is_euclidean else 1e30
                )
    for j in range(len(batch.rows)):
        positions = data.positions[batch.rows[j]]
        output_gradient = load8(batch.gradients, (j + 1) * batch.gradients.shape[1] - SHARED_OUTPUTS)
        for spline in range(unsigned(len(positions))):
            if positions[spline] == AT_FIRST_KNOT:
                continue
            knot, fraction = split_position(positions[spline])
            own_gradient[unsigned(knot)] += (1 - fraction) * batch.gradients[j, spline]
            own_gradient[unsigned(knot + 1)] += fraction * batch.gradients[j, spline]
            if len(shared_gradient):
                left, right = knot * SHARED_OUTPUTS, (knot + 1) * SHARED_OUTPUTS
                store(shared_gradient, left, load8(shared_gradient, left) + output_gradient * (1 - fraction))
                store(shared_gradient, right, load8(shared_gradient, right) + output_gradient * fraction)


@inline
def _find_neighbors(batch: _Batch, query: int, is_euclidean: bool, distances: Floats, neighbors: Ints) -> int:
    """Fill `neighbors` and `distances` with about NEIGHBOR_COUNT reference rows nearest `query`; return the count."""
    tiles, dimension = batch.tiles, batch.embedded.shape[1]
    for start in range(0, batch.reference_count, 64):
        sums = load64(tiles, 0) * 0.0
        for axis in range(dimension):
            differences = load64(tiles, start * dimension + 64 * axis) - batch.embedded[query, unsigned(axis)]
            sums += differences * differences if is_euclidean else abs(differences)
        store(distances, start, sums)
    limit, count = find_kth_upper_bound(distances, batch.reference_count, NEIGHBOR_COUNT, 1e30), 0
    for start in range(0, batch.reference_count, 8):
        mask = (load8(distances, start) <= limit) & make_prefix_mask(batch.reference_count - start)
        while mask and count < 4 * NEIGHBOR_COUNT:
            reference = unsigned(start + count_trailing_zeros(mask))
            mask &= mask - 1
            neighbors[unsigned(count)] = reference
            distances[unsigned(count)] = math.sqrt(distances[reference]) if is_euclidean else distances[reference]
            count += batch.rows[reference] != batch.rows[query]
    return count


@inline
def _get_vote(data: TrainingData, reference: int, query: int) -> Any:
    """Return the target of `reference` or, for classification, whether its class equals that of `query`."""
    return data.targets[reference] == data.targets[query] if data.is_classification else data.targets[reference]


@inline
def _add_pair_gradient(batch: _Batch, query: int, reference: int, derivative: float, scale: float) -> None:
    """Add to the gradients of `query` and `reference`, given the loss's `derivative` with respect to their distance.

    The distance's gradient is the coordinate difference times `scale`, clipped to [-1, 1]. For Euclidean distance
    `scale` is 1 / distance; for Manhattan it is huge, which gives the difference's sign.
    """
    dimension = batch.embedded.shape[1]
    for offset in range(0, dimension, 8):
        query_offset, reference_offset = query * dimension + offset, reference * dimension + offset
        delta = (load8(batch.embedded, query_offset) - load8(batch.embedded, reference_offset)) * scale
        delta = minimum(maximum(delta, -1.0), 1.0) * derivative
        store(batch.gradients, query_offset, load8(batch.gradients, query_offset) + delta)
        store(batch.gradients, reference_offset, load8(batch.gradients, reference_offset) - delta)
