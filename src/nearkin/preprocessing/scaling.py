"""Feature scaling of numeric columns, and the mergeable moments that it is fitted from."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from nearkin.preprocessing.transform import StateDict, validate_state

# A column whose range is at most this many ULPs is constant: scaling it would only magnify rounding error.
MAX_CONSTANT_ULPS = 2

# The knots of quantile scaling, which interpolates linearly between them. More are more exact, and enlarge the model.
MAX_QUANTILES = 1000


class Moments(NamedTuple):
    """Statistics of the non-missing values. Each field has one element per column."""

    present_count: np.ndarray
    missing_count: np.ndarray
    mean: np.ndarray
    sum_of_squares: np.ndarray  # Of the deviations from the mean.
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_values(cls, values: np.ndarray) -> Moments:
        """Compute the moments of `values`, which is rows by columns with NaN for a missing value."""
        mean, count = values.mean(axis=0), np.full(values.shape[1], len(values))
        if np.isnan(mean).any():
            count -= np.isnan(values).sum(axis=0)
            mean = np.nansum(values, axis=0) / np.maximum(count, 1)
            sum_of_squares = np.nansum((values - mean) ** 2, axis=0)
        else:
            deviations = values - mean
            sum_of_squares = np.einsum("ij,ij->j", deviations, deviations)
        return cls(
            present_count=count,
            missing_count=len(values) - count,
            mean=mean,
            sum_of_squares=sum_of_squares,
            low=np.fmin.reduce(values),
            high=np.fmax.reduce(values),
        )

    def merge(self, other: Moments) -> Moments:
        """Return the moments of these rows and those of `other` combined, by Chan's parallel update."""
        count, delta = self.present_count + other.present_count, other.mean - self.mean
        fraction = other.present_count / np.maximum(count, 1)
        return Moments(
            present_count=count,
            missing_count=self.missing_count + other.missing_count,
            mean=self.mean + delta * fraction,
            sum_of_squares=self.sum_of_squares + other.sum_of_squares + delta * delta * self.present_count * fraction,
            low=np.fmin(self.low, other.low),
            high=np.fmax(self.high, other.high),
        )

    def take(self, column_indices: np.ndarray) -> Moments:
        """Return the moments of the columns at `column_indices`."""
        return Moments(*(statistic[column_indices] for statistic in self))


class Scaler(NamedTuple):
    """A `Transform` of each column to (value - center) / scale, or to its quantile rank."""

    center: np.ndarray
    scale: np.ndarray  # Infinite for a constant column, which then scales to 0.
    quantiles: Sequence[tuple[np.ndarray, np.ndarray]] = ()  # For quantile scaling: each column's knots and ranks.

    def transform(self, values: np.ndarray) -> np.ndarray:
        """Return a scaled copy of `values`, which is one row, or rows by columns."""
        scaled = values - self.center
        for column_index, (knots, ranks) in enumerate(self.quantiles):
            column = values[..., column_index]
            scaled[..., column_index] = np.where(np.isnan(column), np.nan, np.interp(column, knots, ranks))
        scaled /= self.scale
        return scaled

    def to_dict(self) -> StateDict:
        return {"center": self.center, "spread": np.nan_to_num(self.scale, posinf=0), "ranks": self.quantiles}

    @classmethod
    def from_dict(cls, state: StateDict, column_count: int, /) -> Scaler:
        center, scale = parameters = np.array([state["center"], state["spread"]], np.float64)
        quantiles = [(knots, ranks) for knots, ranks in (np.array(pair, np.float64) for pair in state["ranks"])]
        has_valid_shape = center.shape == (column_count,) and len(quantiles) in (0, column_count)
        validate_state(has_valid_shape and np.isfinite(parameters).all(), "invalid scaler parameters")
        return cls(center, np.where(scale > 0, scale, np.inf), quantiles)


def _fit_minmax(values: np.ndarray, moments: Moments) -> Scaler:
    return Scaler(moments.low, moments.high - moments.low)


def _fit_standard(values: np.ndarray, moments: Moments) -> Scaler:
    return Scaler(moments.mean, np.sqrt(moments.sum_of_squares / moments.present_count))


def _fit_robust(values: np.ndarray, moments: Moments) -> Scaler:
    percentile = np.nanpercentile if np.isnan(values).any() else np.percentile  # nanpercentile loops over the columns.
    low, median, high = percentile(values, [25, 50, 75], axis=0).reshape(3, -1)
    # A column that is mostly one value has an interquartile range of 0, and still needs a scale in its own unit.
    return Scaler(median, np.where(_is_constant(low, high), _fit_standard(values, moments).scale, high - low))


def _fit_quantile(values: np.ndarray, moments: Moments) -> Scaler:
    """Fit a map from each of `values` to its rank in [0, 1]. Tied values get their average rank."""
    quantiles = []
    for column in np.sort(values.T):
        column = column[: np.searchsorted(column, np.nan)]
        knots = np.unique(column[np.linspace(0, len(column) - 1, min(len(column), MAX_QUANTILES)).round().astype(int)])
        ranks = (np.searchsorted(column, knots) + np.searchsorted(column, knots, "right") - 1) / 2
        quantiles.append((knots, (ranks - ranks[0]) / max(ranks[-1] - ranks[0], 0.5)))
    return _fit_identity(values, moments)._replace(quantiles=quantiles)


def _fit_identity(values: np.ndarray, moments: Moments) -> Scaler:
    return Scaler(np.zeros(values.shape[1]), np.ones(values.shape[1]))


ScaleName = Literal["minmax", "standard", "robust", "quantile", "none"]
SCALES: dict[str, Callable[[np.ndarray, Moments], Scaler]] = {
    "minmax": _fit_minmax,
    "standard": _fit_standard,
    "robust": _fit_robust,
    "quantile": _fit_quantile,
    "none": _fit_identity,
}


def fit_scaler(scale: str, values: np.ndarray, moments: Moments, keep_constants: bool = False) -> Scaler:
    """Fit a scaler on all rows or on a sample of them.

    Parameters
    ----------
    scale : {"minmax", "standard", "robust", "quantile", "none"}
        A key of `SCALES`.
    values : numpy.ndarray
        Rows by columns, with at least one value in each column. Only medians and quantiles are computed from these.
    moments : Moments
        The moments of all rows.
    keep_constants : bool
        Whether a query's value in a constant column contributes to distances. Only `scale="none"` allows that.

    Returns
    -------
    Scaler
    """
    scaler = SCALES[scale](values, moments)
    if keep_constants:
        return scaler
    is_constant = _is_constant(moments.low, moments.high) | (scaler.scale == 0)
    return scaler._replace(scale=np.where(is_constant, np.inf, scaler.scale))


def _is_constant(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return high - low <= MAX_CONSTANT_ULPS * np.spacing(np.maximum(np.abs(low), np.abs(high)))
