"""A piecewise linear transform of encoded points, and the placement of its knots.

Each non-constant coordinate passes through its own increasing linear spline, which stretches the ranges where the
target changes and compresses the others. SHARED_OUTPUTS more coordinates may follow, each a sum of one linear spline
per input coordinate.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from nearkin.preprocessing.transform import StateDict, are_valid_indices, validate_state
from nearkin.runtime.jit import inline, kernel, unsigned
from nearkin.search.results import Floats, Ints
from nearkin.simd.vector import count_set_bits, load8, make_prefix_mask, splat8, store

# Quantile segments per spline. More follow finer changes in the target, and overfit sooner.
SEGMENT_COUNT = 12

# Rows sampled to place the knots.
KNOT_SAMPLE_ROWS = 4096

# A coordinate that varies in less than this fraction of the rows, such as a rare category's, gets no spline.
MIN_VARYING_FRACTION = 0.005

# The limit on a segment's initial length in standard deviations, which bounds the influence of outliers.
MAX_SEGMENT_LENGTH = 2

# The width of one SIMD vector.
SHARED_OUTPUTS = 8

# The knot position of a value at or below the first knot. Every spline is 0 there, so kernels skip such values, which
# are the majority in one-hot columns.
AT_FIRST_KNOT = -1.0


class Knots(NamedTuple):
    """The knots of all splines. The spline of `coordinates[j]` has the two or more knots `starts[j]:starts[j + 1]`."""

    coordinates: np.ndarray
    starts: np.ndarray
    locations: np.ndarray

    def locate_points(self, points: np.ndarray) -> np.ndarray:
        """Return each value's *knot position*: a knot index plus the fraction of the segment after that knot.

        Splines are constant beyond their end knots.
        """
        positions = np.empty((len(points), len(self.coordinates)))
        padded = self._replace(locations=np.concatenate([self.locations, np.zeros(8)]))
        _fill_knot_positions(padded, np.require(points, np.float64, ["C", "A", "W"]), positions)
        return positions


def fit_knots(points: np.ndarray, nonlinear: bool, rng: np.random.Generator) -> tuple[Knots, np.ndarray]:
    """Return knots for `points`, and the initial length of the segment after each knot, 0 after a spline's last.

    Unless `nonlinear`, each spline has a single segment.
    """
    is_small = len(points) <= KNOT_SAMPLE_ROWS
    sample = points if is_small else points[rng.choice(len(points), KNOT_SAMPLE_ROWS, replace=False)]
    columns = np.sort(sample.T)
    columns[:, 0], columns[:, -1] = points.min(axis=0), points.max(axis=0)
    trim_count = int(MIN_VARYING_FRACTION * len(sample))
    coordinates = np.flatnonzero(columns[:, trim_count] < columns[:, -1 - trim_count])
    stds = np.maximum(columns[coordinates].std(axis=1), 1e-300)
    median_std, locations, lengths = np.median(stds) if len(stds) else 1.0, [], []
    for values, std in zip(columns[coordinates], stds, strict=True):
        knots, segment_lengths = (
            _fit_quantile_knots(values, std) if nonlinear else (values[[0, -1]], (values[-1] - values[0]) / median_std)
        )
        locations.append(knots)
        lengths.append(np.append(segment_lengths, 0))
    starts = np.cumsum([0, *map(len, locations)])
    return Knots(coordinates, starts, np.concatenate([[], *locations])), np.concatenate([[], *lengths])


def _fit_quantile_knots(values: np.ndarray, std: float) -> tuple[np.ndarray, np.ndarray]:
    """Return knots at quantiles of the sorted `values` and of their distinct values, and the segment lengths.

    The lengths are the mean of those under standard scaling and under quantile scaling.
    """
    knots = values[np.append(True, np.diff(values) > 0)]
    if len(knots) == 2:
        return knots, np.minimum(np.diff(knots), MAX_SEGMENT_LENGTH)
    if len(knots) > 2 * SEGMENT_COUNT:
        fractions = np.linspace(0, 1, SEGMENT_COUNT + 1)
        quantiles = values[(fractions * (len(values) - 1)).astype(int)]
        knots = np.union1d(quantiles, knots[(fractions[::2] * (len(knots) - 1)).astype(int)])
    ranks = (np.searchsorted(values, knots) + np.searchsorted(values, knots, "right")) / (2 * len(values))
    return knots, (np.minimum(np.diff(knots) / std, MAX_SEGMENT_LENGTH) + np.diff(ranks) * np.sqrt(12)) / 2


@dataclass(frozen=True, eq=False)
class PiecewiseLinear:
    knots: Knots
    heights: np.ndarray  # per knot, the value of its coordinate's own spline
    shared_heights: np.ndarray  # knots x SHARED_OUTPUTS; 0 x SHARED_OUTPUTS if there are no shared outputs

    @property
    def coordinate_count(self) -> int:
        return len(self.knots.coordinates) + SHARED_OUTPUTS * (len(self.shared_heights) > 0)

    def transform(self, points: np.ndarray) -> np.ndarray:
        embedded, positions = np.zeros((len(points), self.coordinate_count)), self.knots.locate_points(points)
        evaluate_splines(positions, np.arange(len(points)), self.heights, self.shared_heights, embedded)
        return embedded

    def to_dict(self) -> StateDict:
        return {
            "coordinates": self.knots.coordinates,
            "starts": self.knots.starts,
            "places": self.knots.locations,
            "own": self.heights,
            "shared": self.shared_heights,
        }

    @classmethod
    def from_dict(cls, saved: StateDict, input_count: int, /) -> Self:
        coordinates, starts = (np.array(saved[key], np.int64).ravel() for key in ("coordinates", "starts"))
        locations, heights, shared = (np.array(saved[key], np.float64).ravel() for key in ("places", "own", "shared"))
        validate_state(len(starts) == len(coordinates) + 1 > 1, "the spline count is invalid")
        validate_state(are_valid_indices(coordinates, input_count), "a spline's coordinate is out of range")
        validate_state((np.diff(coordinates) > 0).all(), "the splines' coordinates are not ascending")
        validate_state(
            starts[0] == 0 and starts[-1] == len(locations) == len(heights), "the knot arrays differ in length"
        )
        validate_state(
            are_valid_indices(starts, len(locations) + 1) and (np.diff(starts) >= 2).all(),
            "a spline has fewer than 2 knots",
        )
        validate_state(
            len(shared) in (0, SHARED_OUTPUTS * len(heights)), "the shared heights do not match the knot count"
        )
        validate_state(
            (np.delete(np.diff(locations), starts[1:-1] - 1) > 0).all(), "a spline's knots are not ascending"
        )
        validate_state(np.isfinite(np.concatenate([locations, heights, shared])).all(), "a spline is not finite")
        return cls(Knots(coordinates, starts, locations), heights, shared.reshape(-1, SHARED_OUTPUTS))


@kernel
def _fill_knot_positions(knots: Knots, points: np.ndarray, positions: np.ndarray) -> None:
    """Implement `locate_points`. `knots.locations` must end with one vector of padding."""
    coordinates, starts, locations = knots
    for row in range(len(points)):
        for spline in range(unsigned(len(coordinates))):
            value = points[row, unsigned(coordinates[spline])]
            first, last = starts[spline], starts[spline + unsigned(1)] - 1
            knot = first
            for offset in range(first + 1, last, 8):  # counting the knots below `value` avoids branch mispredictions
                knot += count_set_bits((load8(locations, offset) <= value) & make_prefix_mask(last - offset))
            fraction = (value - locations[unsigned(knot)]) / (locations[unsigned(knot + 1)] - locations[unsigned(knot)])
            position = knot + (fraction if fraction < 1 - 1e-9 else 1 - 1e-9)
            positions[row, spline] = position if value > locations[unsigned(first)] else AT_FIRST_KNOT


@inline
def split_position(position: float) -> tuple[int, float]:
    """Return the knot index and the segment fraction of a knot `position`."""
    knot = np.int64(position)
    return knot, position - knot  # type: ignore[return-value]


@kernel
def evaluate_splines(
    positions: Floats, row_indices: Ints, heights: Floats, shared_heights: Floats, embedded: Floats
) -> None:
    """Embed the rows `row_indices` of `positions` into the zeroed `embedded`. Any shared outputs come last."""
    for i in range(len(row_indices)):
        sums, row = splat8(0.0), positions[row_indices[i]]
        for spline in range(unsigned(len(row))):
            if row[spline] == AT_FIRST_KNOT:
                continue
            knot, fraction = split_position(row[spline])
            embedded[i, spline] = heights[unsigned(knot)] + fraction * (
                heights[unsigned(knot + 1)] - heights[unsigned(knot)]
            )
            if len(shared_heights):
                left = load8(shared_heights, knot * SHARED_OUTPUTS)
                sums += left + (load8(shared_heights, (knot + 1) * SHARED_OUTPUTS) - left) * fraction
        if len(shared_heights):
            store(embedded, (i + 1) * embedded.shape[1] - SHARED_OUTPUTS, sums)
