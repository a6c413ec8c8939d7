"""Significance tests for cycles and trends in date columns, which decide the date encoding and the validation scheme.

An uninformative cycle only adds noise to the distance. So each cycle must pass an F-test, in a harmonic regression of
the target's residuals on the other columns.
"""

from dataclasses import replace

import numpy as np
from scipy.special import fdtrc
from scipy.stats import rankdata

from nearkin._sampling import sample_indices
from nearkin.preprocessing.column_types.categorical import OneHotEncoder
from nearkin.preprocessing.column_types.datetime import (
    CYCLE_PERIODS,
    CyclicalDateEncoder,
    compute_phases,
    is_date,
    is_time_of_day,
)
from nearkin.preprocessing.column_types.numeric import NumericEncoder
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.encoder import fit_encoder
from nearkin.preprocessing.target import Target

# The false positive rate of the test for a cycle or a trend.
SIGNIFICANCE_LEVEL = 0.01

# The rows and the most frequent classes that are tested. More would detect effects too weak for k-NN to use.
MAX_SAMPLE_ROWS, MAX_TESTED_CLASSES = 10_000, 5

# The other columns are regressed out only if they have at most this many coordinates, and this many rows for each.
MAX_COVARIATES, MIN_ROWS_PER_COVARIATE = 500, 5

# The harmonics in the Fourier basis of a cycle. Three fit any weekday pattern.
HARMONIC_COUNT = 3

# The dates must span this fraction of a period. Over less, the cycle's coordinates are redundant with the trend.
MIN_PERIOD_FRACTION = 0.75

# The maximum linear segments of the trend that a cycle is tested against, and the segments of a tested trend.
MAX_TREND_SEGMENTS, TESTED_TREND_SEGMENTS = 40, 6

# Responses have a magnitude of at most about 1, so a smaller squared residual is rounding error.
EPSILON = 1e-12

# The Spearman correlation with time from which a column tracks it, as a delivery date tracks the order date.
MIN_TIME_CORRELATION = 0.95


def detect_cycles(dataset: Dataset, target: Target) -> CyclicalDateEncoder:
    """Return a date encoder with the cycles that are significant for `target`. A time-only column is always cyclic."""
    cycles = [(index, "time of day") for index, column in enumerate(dataset.schema) if is_time_of_day(column)]
    if date_columns := _find_date_columns(dataset):
        sample, responses = _sample_responses(dataset, target)
        residuals = _regress_out_covariates(sample, responses)
        for index in date_columns:
            cycles += [(index, cycle) for cycle in _find_significant_cycles(sample.values[:, index], residuals)]
    return CyclicalDateEncoder(tuple(cycles))


def detect_time_column(dataset: Dataset, target: Target) -> int | None:
    """Return the index of the date column for temporal validation, or None if no date is significant for `target`.

    Among several, it is the one with the latest median, which prefers an event date to a birth date.
    """
    date_columns = [index for index in _find_date_columns(dataset) if np.isnan(dataset.values[:, index]).mean() < 0.5]
    if not date_columns:
        return None
    date_columns.sort(key=lambda index: -np.nanmedian(dataset.values[:, index]))
    sample, responses = _sample_responses(dataset, target)
    residuals = _regress_out_covariates(sample, responses)
    for index in date_columns:
        days = sample.values[:, index]
        if _has_trend(days, np.hstack([responses, residuals])) or _find_significant_cycles(days, residuals):
            return index
    return None


def find_time_correlated_columns(dataset: Dataset, times: np.ndarray) -> tuple[int, ...]:
    """Return the indices of the columns that track `times`, so that later rows lie outside their range."""
    rows, column_indices = sample_indices(MAX_SAMPLE_ROWS, len(dataset)), []
    for index in dataset.find_encoded_columns(NumericEncoder).tolist():
        non_null = rows[~np.isnan(dataset.values[rows, index])]
        ranks = rankdata([dataset.values[non_null, index], times[non_null]], axis=1)
        if len(non_null) and np.ptp(ranks, axis=1).all() and abs(np.corrcoef(ranks)[0, 1]) >= MIN_TIME_CORRELATION:
            column_indices.append(index)
    return tuple(column_indices)


def _find_date_columns(dataset: Dataset) -> list[int]:
    return [index for index, column in enumerate(dataset.schema) if is_date(column)]


def _sample_responses(dataset: Dataset, target: Target) -> tuple[Dataset, np.ndarray]:
    """Return a row sample and its centered responses: the winsorized target, or an indicator per frequent class."""
    rows = sample_indices(MAX_SAMPLE_ROWS, len(dataset))
    values = target.values[rows]
    if target.classes is None:
        low, high = np.quantile(values, [0.005, 0.995])
        responses = (values.clip(low, high) / (max(abs(low), abs(high)) or 1))[:, None]
    else:
        classes = np.argsort(-np.bincount(values), kind="stable")[
            : min(MAX_TESTED_CLASSES, max(target.output_count - 1, 1))
        ]
        responses = (values[:, None] == classes).astype(np.float64)
    return dataset.take(rows), responses - responses.mean(axis=0)


def _regress_out_covariates(dataset: Dataset, responses: np.ndarray) -> np.ndarray:
    """Return the residuals of a linear regression of `responses` on the numeric and one-hot columns, except dates."""
    encoded = [*dataset.find_encoded_columns(NumericEncoder), *dataset.find_encoded_columns(OneHotEncoder)]
    indices = np.setdiff1d(encoded, _find_date_columns(dataset))
    if not len(indices):
        return responses
    dataset = replace(
        dataset, schema=tuple(dataset.schema[index] for index in indices), values=dataset.values[:, indices]
    )
    encoder = fit_encoder(dataset, "standard", "euclidean")
    if encoder.coordinate_count > min(MAX_COVARIATES, len(dataset) / MIN_ROWS_PER_COVARIATE):
        return responses
    design = encoder.encode(dataset).coordinates
    design = design - design.mean(axis=0)
    ridge = np.eye(encoder.coordinate_count) * 1e-3  # The one-hot coordinates of a column are collinear.
    return np.asarray(responses - design @ np.linalg.solve(design.T @ design + ridge, design.T @ responses))


def _find_significant_cycles(days: np.ndarray, responses: np.ndarray) -> list[str]:
    """Return the cycles that predict `responses`. Rows with equal `days` share noise, so their mean is one sample."""
    non_null = ~np.isnan(days)
    days, inverse, counts = np.unique(days[non_null], return_inverse=True, return_counts=True)
    if len(days) < 2:
        return []
    # A cycle whose effect has opposite signs for different rows appears in the absolute residuals.
    absolute_residuals = np.abs(_fit_least_squares(_build_spline_basis(days, 1)[inverse], responses[non_null])[0])
    responses = np.hstack([responses[non_null], absolute_residuals])
    means = np.column_stack([np.bincount(inverse, response) / counts for response in responses.T])
    span, step = np.ptp(days), np.diff(days).min()
    testable = [
        cycle for cycle, period in CYCLE_PERIODS.items() if step <= period / 2 and span >= MIN_PERIOD_FRACTION * period
    ]
    bases, significant = {cycle: _build_fourier_basis(days, cycle) for cycle in testable}, []
    for cycle in testable:
        # A trend whose segments are two periods long cannot fit the cycle.
        segment_count = int(np.clip(min(span / (2 * CYCLE_PERIODS[cycle]), len(days) / 10), 1, MAX_TREND_SEGMENTS))
        other_bases = (bases[other] for other in testable if other != cycle)
        null_terms = np.hstack([_build_spline_basis(days, segment_count), *other_bases])
        if _passes_f_test(*_prewhiten_series(null_terms, bases[cycle], means)):
            significant.append(cycle)
    return significant


def _has_trend(days: np.ndarray, responses: np.ndarray) -> bool:
    non_null = ~np.isnan(days)
    if len(np.unique(days[non_null])) < 2:
        return False
    trend_terms = _build_spline_basis(days[non_null], TESTED_TREND_SEGMENTS)
    return _passes_f_test(np.ones((non_null.sum(), 1)), trend_terms, responses[non_null])


def _build_fourier_basis(days: np.ndarray, cycle: str) -> np.ndarray:
    phases = np.outer(compute_phases(days, cycle), np.arange(1, HARMONIC_COUNT + 1))
    return np.hstack([np.cos(phases), np.sin(phases)])


def _build_spline_basis(days: np.ndarray, segment_count: int) -> np.ndarray:
    """Return a linear spline basis with knots at evenly spaced quantiles of `days`."""
    knots = np.unique(np.quantile(days, np.linspace(0, 1, segment_count + 1)))
    return np.column_stack([np.interp(days, knots, knot_values) for knot_values in np.eye(len(knots))])


def _prewhiten_series(null_terms: np.ndarray, test_terms: np.ndarray, responses: np.ndarray) -> list[np.ndarray]:
    """Remove lag-1 autocorrelation from each argument (Cochrane-Orcutt), or a random walk would test as seasonal."""
    residuals = _fit_least_squares(np.hstack([null_terms, test_terms]), responses)[0]
    correlations = (residuals[1:] * residuals[:-1]).sum(axis=0) / np.maximum((residuals**2).sum(axis=0), EPSILON)
    return [series[1:] - max(correlations.max(), 0) * series[:-1] for series in (null_terms, test_terms, responses)]


def _passes_f_test(null_terms: np.ndarray, test_terms: np.ndarray, responses: np.ndarray) -> bool:
    """Return whether adding `test_terms` to `null_terms` significantly improves any response (Bonferroni-corrected)."""
    fits = _fit_least_squares(null_terms, responses), _fit_least_squares(np.hstack([null_terms, test_terms]), responses)
    (null_rss, null_rank), (full_rss, full_rank) = (((residuals**2).sum(axis=0), rank) for residuals, rank in fits)
    test_dof, residual_dof = full_rank - null_rank, len(responses) - full_rank
    if test_dof < 1 or residual_dof < 1:
        return False
    f_values = (np.maximum(null_rss - full_rss, 0) / test_dof) / np.maximum(full_rss / residual_dof, EPSILON)
    return bool(fdtrc(test_dof, residual_dof, f_values.max()) * len(f_values) < SIGNIFICANCE_LEVEL)


def _fit_least_squares(terms: np.ndarray, responses: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the residuals of `responses` and the rank of `terms`. It solves the normal equations, for speed."""
    coefficients, _, rank, _ = np.linalg.lstsq(terms.T @ terms, terms.T @ responses, rcond=1e-12)
    return responses - terms @ coefficients, int(rank)
