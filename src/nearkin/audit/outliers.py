"""Unsupervised k-NN outlier detection, and the cells that make each outlier anomalous.

A row's *k-NN distance* is its mean distance to the k nearest distinct rows, after whitening. Its outlier score is the
*relative k-NN distance*: that distance divided by its median over the table.

After standard scaling, a tall and light person is as near to the others as a tall and heavy one. Whitening expands the
directions of low variance, so that Euclidean distances become Mahalanobis distances. All statistics are robust to a few
extreme values. A rare or missing value alone must not make an outlier, so a missing number is imputed by its
conditional mean, and a rare category is replaced by that of the nearest row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from nearkin._logging import truncate_text
from nearkin._sampling import sample_indices
from nearkin.audit import spill_tree
from nearkin.inspection.column_profile import format_distinct_values
from nearkin.model.duplicate_leakage import group_identical_rows, replace_nan_with_sentinel
from nearkin.model.ensemble import MAX_BATCH_VALUES
from nearkin.preprocessing.column_types import NumberColumn
from nearkin.preprocessing.column_types.feature import get_feature_columns
from nearkin.preprocessing.column_types.numeric import NumericEncoder
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.encoder import Encoder, fit_encoder
from nearkin.preprocessing.scaling import Scaler
from nearkin.search import Index
from nearkin.search.factory import EngineName

# The sample size for the scales and the covariance.
MAX_WHITENING_ROWS = 5000

# The variance added in every direction. With less, rounding errors in a collinear column become outliers.
RIDGE = 0.02

# The fraction of extreme rows that a scale or the covariance excludes, and how often the covariance selects them again.
TRIM_FRACTION, TRIM_ITERATIONS = 0.02, 3

# Above this many coordinates, none is whitened: that takes cubic time, and more rows than the sample has.
MAX_WHITENED_COORDINATES = 512

# A category is rare below a frequency of 1%, or below 5% if it also has at most `MAX_RARE_COUNT` rows.
RARE_FREQUENCY_BOUNDS, MAX_RARE_COUNT = (0.01, 0.05), 20

# A column with a larger fraction of rare values holds names, so it has no typical value and is ignored.
MAX_RARE_FRACTION = 0.25

# The conjugate gradient method converges in one iteration per unknown, and comes close in far fewer.
CONJUGATE_GRADIENT_ITERATIONS = 8

# Scaled coordinates are clipped to this, so that their squares do not overflow. They remain outliers.
MAX_COORDINATE = 1e9

# k for the outlier score. A smaller k misses clusters of outliers; a larger k flags small valid clusters.
MAX_NEIGHBORS = 20

# An outlier's k-NN distance exceeds this multiple of the 95th percentile.
OUTLIER_DISTANCE_FACTOR = 2.0

# It also exceeds this. A rare category adds 1 to the squared distance, and must not make an outlier on its own.
MIN_OUTLIER_DISTANCE = 1.5

# The sample size for the median and the 95th percentile of the k-NN distance.
MAX_REFERENCE_ROWS = 2000

# Cells are reported until the k-NN distance without them is within this multiple of the 95th percentile. A smaller
# factor reports normal cells by chance.
MAX_ANOMALOUS_CELLS, INLIER_DISTANCE_FACTOR = 3, 1.5

# An anomalous category occurs in at most this fraction of the neighbors. An anomalous number is outside the neighbors'
# range by this fraction of that range.
ANOMALY_MARGIN = 0.1


@dataclass(frozen=True, eq=False, kw_only=True)
class Whitening:
    """Robust whitening in two steps: `encode_rows` scales and imputes rows, and `whiten_points` decorrelates them."""

    encoder: Encoder
    arcsinh_scales: dict[int, float]  # Per long-tailed column, the magnitude above which it is scaled logarithmically.
    frequent_values: dict[int, np.ndarray]  # Per categorical or binary column, the values that are not rare.
    is_rarely_missing: np.ndarray  # Per column.
    is_ignored: np.ndarray  # Per column, whether it exceeds `MAX_RARE_FRACTION`.
    whitened_indices: np.ndarray  # The coordinates that are whitened, which excludes those of texts and vectors.
    matrix: np.ndarray  # The inverse square root of their covariance.
    center: np.ndarray
    donors: np.ndarray  # The encoded sample rows that have no rare value.

    @classmethod
    def fit(cls, dataset: Dataset, sample_rows: np.ndarray) -> Self:
        """Fit on `dataset`. `sample_rows` holds up to `MAX_WHITENING_ROWS` row indices."""
        sample, features = dataset.take(sample_rows), get_feature_columns(dataset)
        numeric_indices = (index for index, column in enumerate(dataset.schema) if type(column) is NumberColumn)
        scales = {index: scale for index in numeric_indices if (scale := _fit_arcsinh_scale(sample.values[:, index]))}
        min_count = np.clip(MAX_RARE_COUNT + 1, *np.multiply(RARE_FREQUENCY_BOUNDS, len(sample)))
        frequent_values = {}
        for index, column_values in enumerate(replace_nan_with_sentinel(sample.values).T):
            values, counts = np.unique(column_values, return_counts=True)
            if index not in features and (dataset.schema[index].is_nominal or len(values) == 2):
                frequent_values[index] = values[counts >= min_count]
        encoder = _fit_robust_encoder(_compress_tails(dataset, scales), sample_rows)
        whitened = np.flatnonzero(~np.isin(encoder.coordinate_to_column, [*features]))
        whitened = whitened if len(whitened) <= MAX_WHITENED_COORDINATES else whitened[:0]
        result = cls(
            encoder=encoder,
            arcsinh_scales=scales,
            frequent_values=frequent_values,
            is_rarely_missing=np.isnan(sample.values).sum(axis=0) < min_count,
            is_ignored=np.zeros(len(dataset.schema), bool),
            whitened_indices=whitened,
            matrix=np.eye(len(whitened)),
            center=np.zeros(encoder.coordinate_count),
            donors=np.empty((0, encoder.coordinate_count)),
        )
        result = replace(result, is_ignored=result.find_rare_cells(sample).mean(axis=0) > MAX_RARE_FRACTION)
        result = replace(result, donors=result.encode_rows(sample)[~result.find_rare_cells(sample).any(axis=1)])
        for _ in range(TRIM_ITERATIONS if len(whitened) and len(sample) > 1 else 0):
            points = result.encode_rows(sample)
            squared_norms = np.square(result.whiten_points(points - result.center)[:, whitened]).sum(axis=1)
            inliers = points[squared_norms <= np.quantile(squared_norms, 1 - TRIM_FRACTION, method="higher")]
            variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(inliers[:, whitened].T)))
            ridge = RIDGE + len(whitened) / len(sample) / 2  # A small sample has spurious zero-variance directions.
            matrix = axes / np.sqrt(variances.clip(0) + ridge) @ axes.T
            result = replace(result, matrix=matrix, center=inliers.mean(axis=0))
        return result

    def find_rare_cells(self, dataset: Dataset) -> np.ndarray:
        """Return a mask of the rare or unseen categories in `dataset`, and of missing cells where those are rare."""
        is_rare = np.isnan(dataset.values) & self.is_rarely_missing
        for index, values in self.frequent_values.items():
            if dataset.schema[index].is_nominal or len(values) == 1:
                is_rare[:, index] = ~np.isin(replace_nan_with_sentinel(dataset.values[:, index]), values)
        return np.asarray(is_rare & ~self.is_ignored)

    def encode_rows(self, dataset: Dataset) -> np.ndarray:
        """Return the scaled points of `dataset`, with rare categories and missing numbers imputed."""
        column_indices = self.encoder.coordinate_to_column
        points = self.encoder.encode(_compress_tails(dataset, self.arcsinh_scales)).coordinates
        points = points.clip(-MAX_COORDINATE, MAX_COORDINATE) * ~self.is_ignored[column_indices]
        is_numeric = np.isin(np.arange(len(dataset.schema)), dataset.find_encoded_columns(NumericEncoder))
        is_missing = np.isnan(dataset.values) & is_numeric
        # A number that is far from both values of a binary column is extreme, not just rare, so it is not replaced.
        is_replaced = (self.find_rare_cells(dataset) & ~is_missing)[:, column_indices] & (np.abs(points) <= 1)
        if len(self.donors) and len(rows := np.flatnonzero(is_replaced.any(axis=1))):
            queries = np.where(is_replaced[rows], self.donors.mean(axis=0), points[rows])
            nearest = self.donors[self._donor_index.query(queries)[1][:, 0]]
            points[rows] = np.where(is_replaced[rows], nearest, points[rows])
        rows = np.flatnonzero(is_missing.any(axis=1))
        points[rows] = self.center + self.minimize_norm(points[rows] - self.center, is_missing[rows][:, column_indices])
        return np.asarray(points)

    def whiten_points(self, points: np.ndarray) -> np.ndarray:
        """Return a copy of `points` with the coordinates `whitened_indices` multiplied by `matrix`."""
        whitened = points.copy()
        whitened[:, self.whitened_indices] = points[:, self.whitened_indices] @ self.matrix
        return whitened

    def minimize_norm(self, differences: np.ndarray, is_free: np.ndarray) -> np.ndarray:
        """Return `differences` with the `is_free` coordinates set to minimize each row's Mahalanobis norm."""
        solution = np.where(is_free, 0, differences)
        residual = direction = -self._apply_precision(solution) * is_free
        for _ in range(CONJUGATE_GRADIENT_ITERATIONS):  # Vectorized over all rows.
            product, squared_residual = self._apply_precision(direction) * is_free, _dot_rows(residual, residual)
            step = squared_residual / np.maximum(_dot_rows(direction, product), 1e-30)
            solution, residual = solution + step * direction, residual - step * product
            direction = residual + _dot_rows(residual, residual) / np.maximum(squared_residual, 1e-30) * direction
        return solution

    def compute_contributions(self, differences: np.ndarray) -> np.ndarray:
        """Return, per row of `differences` and per column, the drop in squared norm from minimizing over the column."""
        column_indices, gradients = self.encoder.coordinate_to_column, self._apply_precision(differences)
        contributions = np.zeros((len(differences), len(self.is_ignored)))
        np.add.at(contributions.T, column_indices, np.square(gradients.T))
        for index in np.unique(column_indices[self.whitened_indices]):
            in_column = column_indices[self.whitened_indices] == index
            gradient = gradients[:, self.whitened_indices[in_column]]
            precision = self.matrix[in_column] @ self.matrix[:, in_column]
            contributions[:, index] = _dot_rows(gradient, np.linalg.solve(precision, gradient.T).T)[:, 0]
        return contributions

    def _apply_precision(self, differences: np.ndarray) -> np.ndarray:
        """Multiply `differences` by the precision matrix, which gives half the gradient of the squared norm."""
        return self.whiten_points(self.whiten_points(differences))

    @cached_property
    def _donor_index(self) -> Index:
        return Index(self.donors, n_jobs=1)


def _dot_rows(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the row-wise dot products of `left` and `right`, as a column vector."""
    return np.asarray(np.einsum("ij,ij->i", left, right)[:, None])


def _fit_arcsinh_scale(values: np.ndarray) -> float:
    """Return the arcsinh scale of `values` if they are non-negative and long-tailed, and otherwise 0.

    Without that transform, all the largest values of a column such as income would be outliers.
    """
    values = values[~np.isnan(values)]
    if len(np.unique(values)) < 3:
        return 0.0
    low, median, high = np.quantile(values, [0.05, 0.5, 0.95])
    return float(np.median(values[values > 0]) / 5) if low >= 0 and high - median > 2 * (median - low) else 0.0


def _compress_tails(dataset: Dataset, scales: dict[int, float]) -> Dataset:
    """Return `dataset` with arcsinh(value / scale) applied to each column in `scales`."""
    values = dataset.values.copy()
    values[:, [*scales]] = np.arcsinh(values[:, [*scales]] / np.maximum([*scales.values()], 1e-150))
    return replace(dataset, values=values)


def _fit_robust_encoder(dataset: Dataset, sample_rows: np.ndarray) -> Encoder:
    """Fit an encoder on `dataset` that has robust scales from `sample_rows`, and no missing-value indicators."""
    encoder = fit_encoder(dataset, "standard", "euclidean", compact=True)

    def refit_scaler(numeric: NumericEncoder) -> NumericEncoder:
        by_column = [_fit_robust_scale(values, sample_rows) for values in numeric.training_values.T]
        centers, scales = np.reshape(by_column, (-1, 2)).T
        return replace(
            numeric,
            scaler=Scaler(centers, np.where(np.isinf(numeric.scaler.scale), 1.0, scales)),
            has_indicator=np.zeros_like(numeric.has_indicator),
            training_values=centers[None],
        )

    encodings = (
        refit_scaler(encoding) if isinstance(encoding, NumericEncoder) else encoding for encoding in encoder.encodings
    )
    return replace(encoder, encodings=tuple(encodings))


def _fit_robust_scale(values: np.ndarray, sample_rows: np.ndarray) -> tuple[float, float]:
    """Return the median and the winsorized standard deviation of a sample of `values`."""
    observed = values[~np.isnan(values)]
    is_complete = len(observed) == len(values)
    sample = values[sample_rows] if is_complete else observed[:: len(observed) // MAX_WHITENING_ROWS + 1]
    low = np.quantile(sample, TRIM_FRACTION, method="higher")
    high = np.quantile(sample, 1 - TRIM_FRACTION, method="lower")
    center, winsorized = np.quantile(sample, 0.5, method="lower"), sample.clip(low, high)
    if len(distinct := np.unique(sample)) == 2:  # Binary values are as far apart as two categories.
        return center, np.ptp(distinct)
    if low < high:
        return center, max(winsorized.std(), 1e-150)
    # The column is nearly constant. Scale it so that the median nonzero deviation is 1 after whitening.
    deviations = np.abs(observed[observed != center] - center)
    return center, np.median(deviations) / np.sqrt(RIDGE) if len(deviations) else 1.0


class AnomalousCell(NamedTuple):
    column: str
    value: str
    expected: str  # The neighbors' range or most frequent category in that column.


class OutlierScores(NamedTuple):
    relative_knn_distance: np.ndarray  # The k-NN distance divided by its median: the output column "remoteness".
    is_outlier: np.ndarray
    is_estimated: np.ndarray  # Whether the row was searched only in its spill tree leaf.


class OutlierScorer:
    """Outlier scores relative to `dataset`. Methods take `rows` as indices into it, or as a dataset of new rows."""

    def __init__(self, dataset: Dataset, engine: EngineName = "auto", n_jobs: int | None = None) -> None:
        shuffled = np.random.default_rng(0).permutation(len(dataset))
        self.dataset, self.whitening = dataset, Whitening.fit(dataset, np.sort(shuffled[:MAX_WHITENING_ROWS]))
        points = np.empty((len(dataset), self.whitening.encoder.coordinate_count))
        for batch in self._iter_batches(len(dataset)):
            points[batch] = self.whitening.whiten_points(self.whitening.encode_rows(dataset.take(batch)))
        # Group by the input values, since rounding can give duplicate rows different points.
        groups = group_identical_rows(dataset.values)
        self.representatives, self.group_ids = groups.representative_indices, groups.group_ids
        self.points = points[self.representatives]
        self.index, self.engine, self.n_jobs = Index(self.points, engine=engine, n_jobs=n_jobs), engine, n_jobs
        self.k = min(max(len(self.index) // 10, 3), MAX_NEIGHBORS, len(self.index) - 1)
        self.reference_rows = np.sort(shuffled[:MAX_REFERENCE_ROWS])
        distances = self.reference_distances = self._compute_distances(self.reference_rows)
        distances = distances[distances > 0] if distances.any() else np.ones(1)
        self.median_distance, self.p95_distance = np.quantile(distances, [0.5, 0.95], method="lower")

    def score_rows(self, rows: np.ndarray | Dataset, exact_indices: np.ndarray | None = None) -> OutlierScores:
        """Score `rows`. Many training rows get estimates, except for the top-scoring ones and `rows[exact_indices]`."""
        is_estimated, (group_count, dimension_count) = np.zeros(len(rows), bool), self.points.shape
        distinct_count = min(len(rows), group_count)
        if isinstance(rows, Dataset) or not spill_tree.should_use_spill_tree(distinct_count, dimension_count):
            distances = self._compute_distances(rows)
        else:
            distances, is_estimated = self._estimate_distances()[rows], ~is_estimated
            rescored = spill_tree.select_rescore_candidates(distances)
            rescored = rescored if exact_indices is None else np.union1d(rescored, exact_indices)
            distances[rescored], is_estimated[rescored] = self._compute_distances(rows[rescored]), False
        threshold = max(OUTLIER_DISTANCE_FACTOR * self.p95_distance, MIN_OUTLIER_DISTANCE)
        return OutlierScores(distances / self.median_distance, distances > threshold, is_estimated)

    def fit_subsample(self, excluded_rows: np.ndarray) -> OutlierScorer:
        """Return a scorer for a sample without `excluded_rows`, in which their anomalous cells are fast to find."""
        candidates = np.delete(self.representatives, self.group_ids[excluded_rows])
        sample_rows = sample_indices(spill_tree.MAX_EXACT_SEARCH_ROWS, candidates)
        return OutlierScorer(self.dataset.take(sample_rows), self.engine, self.n_jobs)

    def find_anomalous_cells(self, rows: np.ndarray | Dataset) -> list[list[AnomalousCell]]:
        """Return, for each of `rows`, the cells that contribute most to its k-NN distance, in descending order."""
        cells: list[list[AnomalousCell]] = []
        for batch in self._iter_batches(len(rows), (self.k + 1) * 4):
            self_groups = None if isinstance(rows, Dataset) else self.group_ids[rows[batch]]
            queries = rows.take(batch) if isinstance(rows, Dataset) else self.dataset.take(rows[batch])
            columns_and_neighbors = zip(*self._select_anomalous_columns(queries, self_groups), strict=True)
            cells += [[*self._describe_cells(queries, row, *pair)] for row, pair in enumerate(columns_and_neighbors)]
        return cells

    def _compute_distances(self, rows: np.ndarray | Dataset) -> np.ndarray:
        """Return the exact k-NN distance of each of `rows`."""
        if isinstance(rows, Dataset):
            queries, means = rows, np.empty(len(rows))
            for batch in self._iter_batches(len(rows)):
                points = self.whitening.whiten_points(self.whitening.encode_rows(rows.take(batch)))
                means[batch] = self._find_neighbors(points, None)[0].mean(axis=1)
        else:
            queries, (groups, inverse) = self.dataset.take(rows), np.unique(self.group_ids[rows], return_inverse=True)
            result = self.index.search_all_pairs(self.k + 1) if len(rows) == len(self.dataset) else None
            distances = result.distances if result else self.index.query(self.points[groups], self.k + 1)[0]
            means = distances.sum(axis=1)[inverse] / max(self.k, 1)  # Each row is its own first neighbor, at 0.
        return self._add_rare_cell_penalty(means, queries)

    def _estimate_distances(self) -> np.ndarray:
        """Estimate all k-NN distances. A leaf lacks some neighbors, so the reference rows calibrate that bias."""
        means = np.empty(len(self.points))
        for rows, distances, _ in spill_tree.iter_leaf_neighbors(self.points, self.k, self.n_jobs):
            means[rows] = distances.mean(axis=1)
        estimates = self._add_rare_cell_penalty(means[self.group_ids], self.dataset)
        ratios = np.maximum(estimates[self.reference_rows], 1e-150) / np.maximum(self.reference_distances, 1e-150)
        return np.asarray(estimates / np.median(ratios))

    def _add_rare_cell_penalty(self, distances: np.ndarray, queries: Dataset) -> np.ndarray:
        """Return `distances` with 1 added to their squares for each rare cell of `queries`."""
        return np.asarray(np.sqrt(distances**2 + self.whitening.find_rare_cells(queries).sum(axis=1)))

    def _find_neighbors(self, points: np.ndarray, self_groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and row indices of the neighbors of `points`, without each one's `self_groups` entry."""
        if self_groups is None or not self.k:
            distances, groups = self.index.query(points, max(self.k, 1))
        else:
            distances, groups = spill_tree.drop_self_neighbors(*self.index.query(points, self.k + 1), self_groups)
        return distances, self.representatives[groups]

    def _select_anomalous_columns(
        self, queries: Dataset, self_groups: np.ndarray | None
    ) -> tuple[list[list[int]], np.ndarray]:
        """Greedily impute cells until each of `queries` is an inlier. Return their columns, and the final neighbors."""
        whitening, rows = self.whitening, np.arange(len(queries))
        points, is_rare = whitening.encode_rows(queries), whitening.find_rare_cells(queries)
        selected_columns: list[list[int]] = [[] for _ in rows]
        is_imputed, is_outlier = np.isnan(queries.values) & ~is_rare, np.ones(len(queries), bool)
        neighbors = self._find_neighbors(whitening.whiten_points(points), self_groups)[1]
        for _ in range(MAX_ANOMALOUS_CELLS):
            contributions = whitening.compute_contributions(points - self._compute_centroids(neighbors)) + is_rare
            top_columns = np.where(is_imputed, -1, contributions).argmax(axis=1)
            for row in np.flatnonzero(is_outlier & ~is_imputed[rows, top_columns]):
                selected_columns[row].append(int(top_columns[row]))
            is_imputed[rows[is_outlier], top_columns[is_outlier]] = True
            for _ in range(2):  # The anomalous cell biased the first neighbors, so repeat with the new ones.
                centroids = self._compute_centroids(neighbors)
                is_free = is_imputed[:, whitening.encoder.coordinate_to_column]
                points = centroids + whitening.minimize_norm(points - centroids, is_free)
                distances, neighbors = self._find_neighbors(whitening.whiten_points(points), self_groups)
            is_outlier &= distances.mean(axis=1) > max(INLIER_DISTANCE_FACTOR * self.p95_distance, 1)
        return selected_columns, neighbors

    def _compute_centroids(self, neighbors: np.ndarray) -> np.ndarray:
        """Return the mean encoded point of each query's `neighbors`."""
        points = self.whitening.encode_rows(self.dataset.take(neighbors.ravel()))
        return np.asarray(points.reshape(*neighbors.shape, -1).mean(axis=1))

    def _describe_cells(
        self, queries: Dataset, row: int, column_indices: list[int], neighbors: np.ndarray
    ) -> Iterator[AnomalousCell]:
        """Yield the cells of `row` in `column_indices` that differ from its `neighbors` by `ANOMALY_MARGIN`."""
        for index in column_indices:
            column, value = queries.schema[index], queries.values[row, index]
            neighbor_values = self.dataset.values[neighbors, index]
            observed = neighbor_values[~np.isnan(neighbor_values)]
            compared = neighbor_values if column.is_nominal or not len(observed) else observed
            values, counts = np.unique(compared, return_counts=True)
            if column.is_nominal:
                expected, is_anomalous = values[[counts.argmax()]], np.mean(neighbor_values == value) <= ANOMALY_MARGIN
            else:
                expected, margin = np.unique(values[[0, -1]]), ANOMALY_MARGIN * np.ptp(values)
                is_anomalous = not values[0] - margin <= value <= values[-1] + margin
            if is_anomalous and not np.array_equal(expected, [value], equal_nan=True):
                value_text, *expected_texts = map(
                    truncate_text, format_distinct_values(column, np.append(value, expected))
                )
                frequency = f" ({counts.max()} of {len(neighbors)})" if column.is_nominal and len(values) > 1 else ""
                yield AnomalousCell(column.name, value_text, " to ".join(expected_texts) + frequency)

    def _iter_batches(self, row_count: int, points_per_row: int = 1) -> Iterator[slice]:
        """Yield slices of `row_count` rows that bound memory use, if each row needs `points_per_row` points."""
        batch_size = max(MAX_BATCH_VALUES // (self.whitening.encoder.coordinate_count * points_per_row), 1)
        return (slice(start, start + batch_size) for start in range(0, row_count, batch_size))
