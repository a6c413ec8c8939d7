"""The metric registry, and the coordinate mappings that reduce other metrics to a sum of squares.

`METRIC_REGISTRY` has one `MetricRecord` per built-in metric. Other code reads the record's fields and never compares
metric names, so a metric that uses an existing term needs only a record and, optionally, a mapping.

A mapping transforms each row independently, in float64 and in a fixed order of operations, so equal rows get equal
coordinates in any batch. A BLAS matrix product would not guarantee that.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

import numpy as np

from nearkin.runtime.jit import kernel, unsigned
from nearkin.runtime.parallel import BLOCK_ELEMENTS, run_blocks, run_row_blocks
from nearkin.search.distance import (
    FINISH_ARC,
    FINISH_HALF,
    FINISH_IDENTITY,
    FINISH_MEAN,
    FINISH_ROOT,
    FINISH_SQRT,
    TERM_ABSOLUTE,
    TERM_MAXIMUM,
    TERM_MISMATCH,
    TERM_POWER,
    TERM_SQUARED,
    DistanceFormula,
    ScaledMatrix,
    compute_reduced_distances,
)
from nearkin.search.results import UNBOUNDED, Floats, Matrix
from nearkin.search.validation import MAX_VALUE, get_storage_dtype, is_sparse

# Eigenvalues below this fraction of the largest are rounding noise, and whitening drops their directions.
MIN_RELATIVE_EIGENVALUE = 1e-13

# A squared norm below MIN_SQUARED_NORM is close to underflow, so it is recomputed with the row times UNDERFLOW_SCALE.
MIN_SQUARED_NORM, UNDERFLOW_SCALE = 1e-250, 2.0**600

EUCLIDEAN = DistanceFormula(TERM_SQUARED, FINISH_SQRT)

# The identity formula, for engines that compute final distances themselves.
PRECOMPUTED = DistanceFormula(TERM_ABSOLUTE, FINISH_IDENTITY)


@dataclass(frozen=True)
class L2Normalizer:
    """Scales rows to unit norm, where 1 - cosine is half the squared distance. A zero vector stays zero."""

    centered: bool  # subtract each row's mean first, for correlation

    def __call__(self, rows: Matrix, thread_count: int = 1) -> Matrix:
        if is_sparse(rows):
            return _normalize_sparse_rows(rows)
        (_, shifts, factors), normalized = self.create_scaled_matrix(rows, thread_count), np.empty(rows.shape)

        def process_block(start: int, stop: int) -> None:
            np.subtract(rows[start:stop], shifts[start:stop, None], out=normalized[start:stop])
            normalized[start:stop] *= factors[start:stop, None]

        run_row_blocks(process_block, rows.shape, thread_count)
        return normalized

    def create_scaled_matrix(self, rows: Matrix, thread_count: int) -> ScaledMatrix:
        """Return `rows` with the shifts and factors that normalize them, without making a float64 copy."""
        shifts, factors = np.zeros(len(rows)), np.ones(len(rows))

        def process_block(start: int, stop: int) -> None:
            values = np.require(rows[start:stop], get_storage_dtype(rows[start:stop]), ["C", "A", "W"])
            block = ScaledMatrix(values, shifts[start:stop], factors[start:stop])
            if self.centered:
                first_column = values[:, :1].astype(np.float64)
                block.shifts[:] = first_column[:, 0] + (values - first_column).mean(axis=1)  # exact for a constant row
            _normalize_factors(block.factors, lambda: _compute_squared_norms(block))

        run_blocks(process_block, len(rows), 4 * BLOCK_ELEMENTS // rows.shape[1], thread_count)
        return ScaledMatrix(rows, shifts, factors)

    def find_zero_vectors(self, rows: Matrix, thread_count: int) -> Matrix:
        """Return a mask of the `rows` that are all zeros or, if `centered`, constant."""
        if is_sparse(rows):
            return np.diff(rows.indptr) == 0
        is_zero = np.zeros(len(rows), bool)

        def process_block(start: int, stop: int) -> None:
            block = rows[start:stop]
            baseline = block[:, :1] if self.centered else np.zeros((len(block), 1), block.dtype)
            candidates = np.flatnonzero(block[:, rows.shape[1] // 2] == baseline[:, 0])  # one column rejects most rows
            is_zero[start + candidates] = (block[candidates] == baseline[candidates]).all(axis=1)

        run_row_blocks(process_block, rows.shape, thread_count)
        return is_zero


def _normalize_factors(factors: Floats, compute_squared_norms: Callable[[], Matrix]) -> None:
    """Replace `factors`, initially 1, with inverse norms. `compute_squared_norms` must apply the current `factors`."""
    squared_norms = compute_squared_norms()
    if (may_underflow := squared_norms < MIN_SQUARED_NORM).any():
        factors[may_underflow] = UNDERFLOW_SCALE
        squared_norms = compute_squared_norms()
    with np.errstate(divide="ignore", over="ignore"):
        factors[:] = np.where(squared_norms > 0, np.minimum(factors / np.sqrt(squared_norms), UNBOUNDED), 0)


def _compute_squared_norms(rows: ScaledMatrix) -> Floats:
    row_count, column_count = rows.values.shape
    return compute_reduced_distances(
        DistanceFormula(TERM_SQUARED, FINISH_IDENTITY), rows, np.zeros((1, column_count)), 0, row_count
    )[0, :row_count]


def _normalize_sparse_rows(rows: Matrix) -> Matrix:
    row_indices, factors = np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr)), np.ones(rows.shape[0])
    _normalize_factors(factors, lambda: np.bincount(row_indices, (rows.data * factors[row_indices]) ** 2, len(factors)))
    normalized = rows.copy()
    normalized.data *= factors[row_indices]
    return normalized


class LatitudeRangeError(ValueError):
    """A latitude exceeds pi / 2 in magnitude, so it is probably in degrees."""


def map_to_unit_sphere(rows: Matrix, thread_count: int = 1) -> Floats:
    """Map (latitude, longitude) `rows` in radians to 3D unit vectors, whose Euclidean distance is the chord length."""
    latitudes, longitudes = np.array(rows.T, np.float64, order="C")
    if len(out_of_range := latitudes[np.abs(latitudes) > np.pi / 2 * (1 + 1e-6)]):
        raise LatitudeRangeError(
            f"The haversine distance takes latitude, then longitude, in radians, but a latitude is "
            f"{out_of_range[0]:g}; multiply degrees by pi / 180"
        )
    cosines = np.cos(latitudes)
    return np.column_stack([cosines * np.cos(longitudes), cosines * np.sin(longitudes), np.sin(latitudes)])


@dataclass(frozen=True)
class AffineMapping:
    """Computes `(row - center) @ matrix`. A 1D `matrix` represents a diagonal matrix."""

    center: Floats
    matrix: Floats

    def __call__(self, rows: Matrix, thread_count: int = 1) -> Floats:
        mapped = np.zeros((len(rows), self.matrix.shape[-1]))

        def process_block(start: int, stop: int) -> None:
            centered = np.subtract(rows[start:stop], self.center, order="C")
            if self.matrix.ndim == 1:
                mapped[start:stop] = centered * self.matrix
            else:
                _multiply_matrices(centered, self.matrix, mapped[start:stop])

        run_row_blocks(process_block, rows.shape, thread_count)
        if mapped.size and not max(-mapped.min(), mapped.max()) <= MAX_VALUE:
            raise ValueError(f"Some rows are over {MAX_VALUE:g} standard deviations from the mean; check the variances")
        return mapped


@kernel
def _multiply_matrices(rows: Floats, matrix: Floats, products: Floats) -> None:
    for row in range(len(rows)):
        for column in range(len(matrix)):
            value, matrix_row, product = rows[row, column], matrix[column], products[row]
            for j in range(unsigned(len(matrix_row))):
                product[j] += value * matrix_row[j]


def _compute_mean(rows: Matrix) -> Floats:
    """Return the column means of `rows`. The mean of a constant column is exact."""
    return np.asarray(rows[0] + np.subtract(rows, rows[0], dtype=np.float64).mean(axis=0))


def _check_parameter(value: Any, name: str, shape: tuple[int, ...]) -> Floats:
    array = np.asarray(value, np.float64)
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(f"metric_params['{name}'] must be finite numbers of shape {shape}, not {array.shape}")
    return array


def _compute_inverse_std(variances: Floats, name: str) -> Floats:
    if (variances < 0).any():
        raise ValueError(f"metric_params['{name}'] gives a column a negative variance")
    return np.asarray(np.divide(1, np.sqrt(variances), out=np.zeros_like(variances), where=variances > 0))


def fit_standardization(rows: Matrix, variances: Any) -> AffineMapping:
    """Return the mapping for standardized Euclidean distance. If `variances` is None, estimate it from `rows`."""
    center = _compute_mean(rows)
    if variances is None:
        variances = ((rows - center) ** 2).sum(axis=0) / max(len(rows) - 1, 1)
    return AffineMapping(center, _compute_inverse_std(_check_parameter(variances, "V", center.shape), "V"))


def fit_whitening(rows: Matrix, covariance: Any, precision: Any) -> AffineMapping:
    """Return the mapping for Mahalanobis distance, from `precision`, else `covariance`, else that of `rows`."""
    center = _compute_mean(rows)
    if covariance is None and precision is None:
        centered = rows - center
        covariance = centered.T @ centered / max(len(rows) - 1, 1)
    name, exponent = ("V", -0.5) if precision is None else ("VI", 0.5)
    matrix = _check_parameter(covariance if precision is None else precision, name, center.shape * 2)
    # Scale to a unit diagonal, so that the columns' units do not decide which eigenvalues are noise.
    scales = _compute_inverse_std(np.diag(matrix), name)
    eigenvalues, eigenvectors = np.linalg.eigh((matrix + matrix.T) / 2 * scales * scales[:, None])
    if eigenvalues[0] < -1e-6 * eigenvalues[-1]:
        raise ValueError(f"metric_params['{name}'] must be positive semi-definite")
    keep_mask = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
    column_scales = scales if precision is None else np.sqrt(np.diag(matrix))
    whitening = column_scales[:, None] * eigenvectors[:, keep_mask] * eigenvalues[keep_mask] ** exponent
    return AffineMapping(center, np.ascontiguousarray(whitening) if keep_mask.any() else np.zeros((len(center), 1)))


@dataclass(frozen=True, kw_only=True)
class MetricRecord:
    """Everything that the package knows about a metric, independent of the data and of its parameters."""

    name: str
    formula: DistanceFormula
    engines: tuple[Literal["tree", "scan", "gpu", "sparse", "bits", "incomplete", "pairwise"], ...]
    aliases: tuple[str, ...] = ()
    scipy_name: str | None = None  # if it differs from `name`
    minkowski_p: float | None = None  # the p at which Minkowski distance equals this metric
    parameter_names: tuple[str, ...] = ()  # the keys that `metric_params` accepts
    mapping: Callable[..., Matrix] | None = None  # (rows, thread_count) to coordinates, if independent of the data
    fit_mapping: Callable[..., AffineMapping] | None = None  # takes the rows, then a value for each parameter name
    has_diagonal_mapping: bool = False  # `fit_mapping` uses variances, not a covariance matrix
    column_names: tuple[str, ...] = ()  # if the metric requires exactly these input columns
    coordinate_count: int | None = None  # the columns that `mapping` returns, if they differ from the input's
    requires_dense: bool = False  # Otherwise, without the "sparse" engine, sparse rows are densified block by block.
    is_directional: bool = False  # It ignores a row's norm, so zero vectors are a special case.
    is_boolean: bool = False  # It treats every nonzero value as true.
    is_scale_sensitive: bool = False  # It combines raw differences, so columns need a common scale.

    @property
    def allows_nan(self) -> bool:
        return "incomplete" in self.engines


_RECORDS = (
    MetricRecord(
        name="euclidean",
        formula=EUCLIDEAN,
        engines=("tree", "scan", "gpu", "sparse"),
        aliases=("l2",),
        minkowski_p=2,
        is_scale_sensitive=True,
    ),
    MetricRecord(
        name="sqeuclidean",
        formula=DistanceFormula(TERM_SQUARED, FINISH_IDENTITY),
        engines=("tree", "scan", "gpu", "sparse"),
        is_scale_sensitive=True,
    ),
    MetricRecord(
        name="manhattan",
        formula=DistanceFormula(TERM_ABSOLUTE, FINISH_IDENTITY),
        engines=("tree", "scan", "gpu", "sparse"),
        aliases=("l1", "cityblock"),
        scipy_name="cityblock",
        minkowski_p=1,
        is_scale_sensitive=True,
    ),
    MetricRecord(
        name="chebyshev",
        formula=DistanceFormula(TERM_MAXIMUM, FINISH_IDENTITY),
        engines=("tree", "scan", "sparse"),
        aliases=("infinity",),
        minkowski_p=np.inf,
        is_scale_sensitive=True,
    ),
    MetricRecord(
        name="minkowski",
        formula=DistanceFormula(TERM_POWER, FINISH_ROOT),
        engines=("tree", "scan", "sparse"),
        aliases=("p",),
        parameter_names=("p",),
        is_scale_sensitive=True,
    ),
    MetricRecord(
        name="cosine",
        formula=DistanceFormula(TERM_SQUARED, FINISH_HALF),
        engines=("tree", "scan", "gpu", "sparse"),
        mapping=L2Normalizer(centered=False),
        is_directional=True,
    ),
    MetricRecord(
        name="correlation",
        formula=DistanceFormula(TERM_SQUARED, FINISH_HALF),
        engines=("tree", "scan", "gpu"),
        mapping=L2Normalizer(centered=True),
        is_directional=True,
    ),
    MetricRecord(
        name="mahalanobis",
        formula=EUCLIDEAN,
        engines=("tree", "scan", "gpu"),
        parameter_names=("V", "VI"),
        fit_mapping=fit_whitening,
        requires_dense=True,
    ),
    MetricRecord(
        name="seuclidean",
        formula=EUCLIDEAN,
        engines=("tree", "scan", "gpu"),
        parameter_names=("V",),
        fit_mapping=fit_standardization,
        has_diagonal_mapping=True,
        requires_dense=True,
    ),
    MetricRecord(
        name="hamming", formula=DistanceFormula(TERM_MISMATCH, FINISH_MEAN), engines=("tree", "bits", "sparse")
    ),
    MetricRecord(name="jaccard", formula=PRECOMPUTED, engines=("bits",), is_boolean=True),
    MetricRecord(
        name="haversine",
        formula=DistanceFormula(TERM_SQUARED, FINISH_ARC),
        engines=("tree", "scan", "gpu"),
        mapping=map_to_unit_sphere,
        column_names=("latitude", "longitude"),
        coordinate_count=3,
        requires_dense=True,
    ),
    MetricRecord(name="nan_euclidean", formula=EUCLIDEAN, engines=("incomplete",), requires_dense=True),
)

METRIC_REGISTRY = {record.name: record for record in _RECORDS}
METRIC_ALIASES = {alias: record.name for record in _RECORDS for alias in record.aliases}
METRIC_NAME_BY_P = {record.minkowski_p: record.name for record in _RECORDS if record.minkowski_p}
SCALE_SENSITIVE_METRICS = tuple(record.name for record in _RECORDS if record.is_scale_sensitive)


@dataclass(frozen=True, kw_only=True)
class Metric:
    """A metric record with its parameters bound and its mapping fitted."""

    record: MetricRecord
    formula: DistanceFormula = PRECOMPUTED
    mapping: Callable[..., Matrix] | None = None  # (rows, thread_count) to coordinates; None is the identity
    scipy_metric: Any = None  # the name or function to pass to SciPy's `cdist`
    options: Mapping[str, Any] = field(default_factory=dict)  # keyword arguments for `cdist`

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def is_directional(self) -> bool:
        return self.record.is_directional

    @property
    def allows_nan(self) -> bool:
        return self.record.allows_nan

    @property
    def is_fitted(self) -> bool:
        """Whether the mapping depends on all the rows."""
        return isinstance(self.mapping, AffineMapping)

    @property
    def may_be_non_finite(self) -> bool:
        """Whether finite rows can have an infinite or undefined distance."""
        return self.scipy_metric is not None or self.formula.term == TERM_POWER

    def transform_rows(self, rows: Matrix, thread_count: int = 1) -> Matrix:
        """Map `rows` to the coordinates that `formula` applies to."""
        return self.mapping(rows, thread_count) if self.mapping else rows


def get_metric_record(metric: Any) -> MetricRecord | None:
    """Return the record whose name or alias is `metric`, in any case, or None if `metric` is not built in."""
    return METRIC_REGISTRY.get(METRIC_ALIASES.get(metric.lower(), metric.lower())) if isinstance(metric, str) else None


def copy_metric_params(metric_params: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `metric_params` as a new dict, with its arrays copied."""
    return {
        name: np.copy(value) if isinstance(value, np.ndarray) else value
        for name, value in (metric_params or {}).items()
    }


def resolve_metric(metric: Any, p: float | None, metric_params: Mapping[str, Any] | None, rows: Matrix) -> Metric:
    """Return the `Metric` for an index's `metric`, `p` and `metric_params`. Missing parameters are fitted to `rows`."""
    options = {key: value for key, value in copy_metric_params(metric_params).items() if value is not None}
    if callable(metric):
        return _create_scipy_metric(getattr(metric, "__name__", "callable"), metric, options)
    if not isinstance(metric, str):
        raise ValueError(f"metric must be a name or a function of two rows, not {metric!r}")
    record = get_metric_record(metric)
    if record and "p" in record.parameter_names:
        p = options.pop("p", 2 if p is None else p)
        if not isinstance(p, Real) or not float(p) > 0:
            raise ValueError(f"The Minkowski distance needs p above 0, not {p!r}")
        if float(p) in METRIC_NAME_BY_P:
            record = METRIC_REGISTRY[METRIC_NAME_BY_P[float(p)]]
        else:
            options["p"] = p
    elif p is not None:
        raise ValueError(f"p={p!r} requires metric='minkowski'; got metric={metric!r}")
    if record and "w" not in options:  # Only SciPy supports column weights.
        return _bind_record(record, options, rows)
    name = record.name if record else metric.lower()
    return _resolve_scipy_metric(name, (record and record.scipy_name) or name, options, rows.shape[1])


def _bind_record(record: MetricRecord, options: dict[str, Any], rows: Matrix) -> Metric:
    """Validate `rows` and `options` against `record`, set the formula's parameter, and fit the mapping."""
    name, column_count = record.name, rows.shape[1]
    if record.requires_dense and is_sparse(rows):
        raise ValueError(f"The {name} distance needs dense rows; call toarray() on them")
    if record.column_names and column_count != len(record.column_names):
        expected = f"{len(record.column_names)} columns, {' and '.join(record.column_names)}"
        raise ValueError(f"The {name} distance needs {expected}, not {column_count}")
    if unknown := [key for key in options if key not in record.parameter_names]:
        raise ValueError(f"The {name} distance has no parameter {', '.join(map(repr, unknown))}")
    parameter = column_count if record.formula.finish == FINISH_MEAN else options.get("p", record.formula.parameter)
    fit_mapping = record.fit_mapping
    mapping = fit_mapping(rows, *map(options.get, record.parameter_names)) if fit_mapping else record.mapping
    return Metric(record=record, formula=record.formula._replace(parameter=float(parameter)), mapping=mapping)


def _resolve_scipy_metric(name: str, scipy_name: str, options: dict[str, Any], column_count: int) -> Metric:
    """Return a metric that `cdist` computes, after checking that it accepts `scipy_name` and `options`."""
    from scipy.spatial.distance import cdist

    try:
        cdist(np.ones((1, column_count)), np.ones((1, column_count)), scipy_name, **options)
    except (TypeError, ValueError) as error:
        if "Unknown Distance Metric" in str(error):
            names = ", ".join(METRIC_REGISTRY)
            raise ValueError(f"Unknown metric {name!r}; use {names}, another SciPy metric, or a function") from None
        raise ValueError(f"The {name} distance cannot use {', '.join(options)}: {str(error).splitlines()[0]}") from None
    return _create_scipy_metric(name, scipy_name, options)


def _create_scipy_metric(name: str, scipy_metric: Any, options: dict[str, Any]) -> Metric:
    # SciPy's version of a directional metric, such as weighted cosine, treats zero vectors as the built-in one does.
    is_directional = name in METRIC_REGISTRY and METRIC_REGISTRY[name].is_directional
    record = MetricRecord(name=name, formula=PRECOMPUTED, engines=("pairwise",), is_directional=is_directional)
    return Metric(record=record, scipy_metric=scipy_metric, options=options)
