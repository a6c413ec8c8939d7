"""Project weighted features to coordinates: `CountSketch` is unsupervised, and `RidgeProjection` is supervised."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from nearkin.preprocessing.feature_extraction.linalg import compute_principal_axes, cross_fit_ridge
from nearkin.preprocessing.feature_extraction.text import MAX_FEATURES, FeatureWeights, count_document_frequencies
from nearkin.preprocessing.target import Target
from nearkin.preprocessing.transform import StateDict, are_valid_indices, validate_state
from nearkin.search.results import find_in_sorted

# The buckets of a sketch. The cosine of two texts has an error of about 1 / sqrt of this, and more slow the search.
SKETCH_BUCKETS = 256

# The sample size for estimating the scale of a sketch. A ridge projection uses ten times as many rows.
SCALE_SAMPLE_ROWS = 500

# The SVD coordinates of a projection, and its maximum number of scores. More classes than that share the scores.
SVD_COMPONENTS, MAX_SCORES = 24, 32

# The initial weight of an SVD coordinate relative to a score, times the square root of the column count. With more,
# they dominate the other columns. With less, neighbors have only their scores in common.
INITIAL_SVD_WEIGHT = 0.3

# A projection keeps this many of the most frequent features. Each takes 4 bytes per coordinate in the model file.
MAX_PROJECTED_FEATURES = 1 << 16

# The folds of cross-fitting. Saved target encodings depend on it.
FOLD_COUNT = 5

# Scores are used only if their covariance with the target exceeds this many standard errors.
MIN_Z_SCORE = 2.0


@dataclass(frozen=True, eq=False, kw_only=True)
class CountSketch:
    """A count sketch, which approximately preserves distances; or the features themselves, if they are few or dense.

    Two random rows are at distance 1, like two categories. The last coordinate is a missing-value indicator.
    """

    weights: FeatureWeights
    bucket_count: int
    scales: tuple[float, ...] = (1.0, 1.0)  # The typical Manhattan and Euclidean distance between unscaled rows.

    @classmethod
    def fit(cls, matrix: Any, weights: FeatureWeights, is_dense: bool) -> Self:
        bucket_count = matrix.shape[1] if is_dense else min(matrix.shape[1], SKETCH_BUCKETS)
        sample = matrix[np.random.default_rng(0).permutation(matrix.shape[0])[:SCALE_SAMPLE_ROWS]]
        points = cls(weights=weights, bucket_count=bucket_count)._sketch_rows(sample)
        differences = np.abs(np.diff(points, axis=0))
        scales = (((differences**power).sum() / max(len(differences), 1)) ** (1 / power) or 1.0 for power in (1, 2))
        return cls(weights=weights, bucket_count=bucket_count, scales=tuple(scales))

    @property
    def coordinate_count(self) -> int:
        return self.bucket_count + 1

    def transform(self, matrix: Any, values: np.ndarray, power: int) -> np.ndarray:
        """Return the coordinates of the cells with the feature `matrix` and these `values`, for a metric's `power`."""
        indicator = np.isnan(values) * 0.5 ** (1 / power)
        return np.column_stack([self._sketch_rows(matrix) / self.scales[power - 1], indicator])

    def _sketch_rows(self, matrix: Any) -> np.ndarray:
        matrix, bucket_count = self.weights.transform(matrix), self.bucket_count
        if matrix.shape[1] > bucket_count:
            hashes = (matrix.indices.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)).astype(
                np.int64
            )
            hashes = hashes * 48271 % (2**31 - 1)  # This decorrelates the hashes of adjacent features.
            arrays = (
                np.where(hashes // bucket_count % 2, matrix.data, -matrix.data),
                hashes % bucket_count,
                matrix.indptr,
            )
            matrix = scipy.sparse.csr_array(arrays, (matrix.shape[0], bucket_count))
        return np.asarray(matrix.toarray(), np.float64)

    def to_dict(self) -> StateDict:
        return {"weights": self.weights.to_dict(), "slots": self.bucket_count, "spreads": self.scales}

    @classmethod
    def from_dict(cls, state: StateDict, feature_count: int, /) -> Self:
        manhattan, euclidean = scales = tuple(map(float, state["spreads"]))
        validate_state(state["slots"] in (feature_count, min(feature_count, SKETCH_BUCKETS)), "invalid sketch size")
        validate_state(1e-100 < euclidean < np.inf and 1e-100 < manhattan < np.inf, "invalid sketch scale")
        return cls(weights=FeatureWeights.from_dict(state["weights"]), bucket_count=int(state["slots"]), scales=scales)


class TrainingExamples(NamedTuple):
    """Training rows grouped by a key, such as an item index or a row hash. Each field has one entry per group."""

    keys: np.ndarray  # Sorted.
    outputs: np.ndarray  # The mean target of the group, minus that of all rows. Classes are one-hot encoded.
    weights: np.ndarray
    folds: np.ndarray

    @classmethod
    def from_rows(
        cls, keys: np.ndarray, target: Target, split_ids: np.ndarray | None, rng: np.random.Generator
    ) -> Self:
        """Group rows by `keys`. Rows with equal `keys` or `split_ids` share a fold, so they never score each other."""
        unique_keys, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        weights = np.ones(len(keys)) if target.sample_weights is None else target.sample_weights
        weights, outputs = weights / weights.mean(), _encode_outputs(target, rng)
        group_weights, sums = np.bincount(inverse, weights), np.zeros((len(unique_keys), outputs.shape[1]))
        np.add.at(sums, inverse, weights[:, None] * (outputs - np.average(outputs, 0, weights)))
        folds = rng.permutation(len(unique_keys)) if split_ids is None else split_ids[first_indices]
        means = (sums / np.maximum(group_weights, 1e-300)[:, None]).astype(np.float32)
        # The mean of a large group is more precise, but at full weight it would dominate the small groups.
        return cls(keys=unique_keys, outputs=means, weights=np.sqrt(group_weights), folds=folds % FOLD_COUNT)

    def compute_significant_covariance(self, scores: np.ndarray) -> float:
        """Return the weighted sum of the out-of-fold `scores` times `outputs`, or 0 if it is below `MIN_Z_SCORE`."""
        products = (scores * self.outputs).sum(axis=1) * self.weights
        return float(products.sum()) if products.sum() > MIN_Z_SCORE * np.sqrt(np.square(products).sum()) else 0.0


def _encode_outputs(target: Target, rng: np.random.Generator) -> np.ndarray:
    """Return `target` as rows by outputs: scaled numbers, one-hot classes, or random sign codes for many classes."""
    if target.classes is None:
        return (target.values / max(np.abs(target.values).max(), 1e-300))[:, None]
    if target.output_count > MAX_SCORES:
        return rng.choice([-1.0, 1.0], (target.output_count, MAX_SCORES))[target.values]
    return np.eye(target.output_count)[target.values, int(target.output_count == 2) :]


@dataclass(frozen=True, eq=False, kw_only=True)
class RidgeProjection:
    """The leading SVD coordinates, followed by the scores of a ridge regression of the target on the features.

    In-sample scores are overfitted, so a training item keeps its out-of-fold score.
    """

    weights: FeatureWeights
    feature_indices: np.ndarray  # The feature of each row of `components`.
    components: np.ndarray  # Features by coordinates.
    center: np.ndarray
    training_keys: np.ndarray  # The indices of the items that it was fitted on, sorted.
    out_of_fold_scores: np.ndarray  # Of those items.
    correlation: float = 1.0  # Of those scores with the target. Only metric learning needs it, so it is not saved.

    @classmethod
    def fit(
        cls,
        matrix: Any,
        weights: FeatureWeights,
        examples: TrainingExamples,
        rng: np.random.Generator,
        deadline: float,
        thread_count: int,
    ) -> Self:
        """Fit on `matrix`, the features of `examples`. If they do not predict the target, there are no coordinates."""
        frequencies = count_document_frequencies(matrix)
        feature_count = min(MAX_PROJECTED_FEATURES, np.count_nonzero(frequencies > 1))
        feature_indices = np.sort(np.argsort(-frequencies, kind="stable")[:feature_count])
        matrix = weights.transform(matrix)[:, feature_indices]
        coefficients, scores = cross_fit_ridge(
            matrix, examples.outputs, examples.weights, examples.folds, deadline, thread_count
        )
        if not (covariance := examples.compute_significant_covariance(scores)):
            return cls.create_empty()
        axes = compute_principal_axes(matrix, SVD_COMPONENTS, rng)
        axes /= np.sqrt((matrix[: SCALE_SAMPLE_ROWS * 10] @ axes).var(axis=0).sum())
        score_scale = np.sqrt(scores.var(axis=0).sum())
        components = np.hstack([axes, coefficients / score_scale])
        squared_norms = [
            (np.square(array).sum(axis=1) * examples.weights).sum() for array in (scores, examples.outputs)
        ]
        means = matrix.T @ np.full(matrix.shape[0], 1 / matrix.shape[0], np.float32)
        return cls(
            weights=weights,
            feature_indices=feature_indices.astype(np.int32),
            components=components,
            center=np.einsum("f,fc->c", means, components, dtype=np.float64),
            training_keys=examples.keys.astype(np.int32),
            out_of_fold_scores=scores / score_scale,
            correlation=covariance / np.sqrt(np.prod(squared_norms)),
        )

    @classmethod
    def create_empty(cls) -> Self:
        """Return a projection with no coordinates."""
        indices, matrix = np.empty(0, np.int32), np.empty((0, 0), np.float32)
        return cls(
            weights=FeatureWeights(feature_indices=indices, factors=matrix.ravel(), default_factor=0.0),
            feature_indices=indices,
            components=matrix,
            center=np.empty(0),
            training_keys=indices,
            out_of_fold_scores=matrix,
        )

    @property
    def coordinate_count(self) -> int:
        return len(self.center)

    def get_initial_weights(self, column_count: int) -> np.ndarray:
        """Return the weight of each coordinate at the start of metric learning, in a table of `column_count`."""
        is_score = np.arange(self.coordinate_count) >= self.coordinate_count - self.out_of_fold_scores.shape[1]
        return self.correlation * np.where(is_score, 1, INITIAL_SVD_WEIGHT / np.sqrt(column_count))

    @cached_property
    def _feature_to_row(self) -> np.ndarray:
        """The row of `components` for each feature, or -1."""
        rows = np.full(self.feature_indices.max() + 2, -1, np.int32)
        rows[self.feature_indices] = np.arange(len(self.feature_indices))
        return rows

    def transform(self, matrix: Any, values: np.ndarray, power: int) -> np.ndarray:
        """Return the coordinates of the cells with the feature `matrix` and these `values`. A missing cell is at 0."""
        if not self.coordinate_count:
            return np.empty((len(values), 0))
        matrix = self.weights.transform(matrix)
        rows = self._feature_to_row.take(matrix.indices, mode="clip")
        arrays = matrix.data * (rows >= 0), np.maximum(rows, 0), matrix.indptr
        points = (
            scipy.sparse.csr_array(arrays, shape=(len(values), len(self.components))) @ self.components - self.center
        )
        key_indices, is_training = find_in_sorted(values, self.training_keys)
        is_training &= np.diff(matrix.indptr) > 0  # A removed item has no features.
        points[is_training, -self.out_of_fold_scores.shape[1] :] = self.out_of_fold_scores[key_indices[is_training]]
        points[np.isnan(values)] = 0
        return np.asarray(points)

    def to_dict(self) -> StateDict:
        return {
            "weights": self.weights.to_dict(),
            "features": self.feature_indices,
            "axes": self.components,
            "center": self.center,
            "seen": self.training_keys,
            "held_out": self.out_of_fold_scores,
        }

    @classmethod
    def from_dict(cls, state: StateDict, feature_count: int, /) -> Self:
        if not len(center := np.asarray(state["center"], np.float64)):
            return cls.create_empty()
        indices, keys = (np.asarray(state[name], np.int32) for name in ("features", "seen"))
        components, scores = (np.asarray(state[name], np.float32) for name in ("axes", "held_out"))
        validate_state(indices.ndim == keys.ndim == center.ndim == 1 and scores.ndim == 2, "invalid projection shape")
        validate_state(
            len(indices) > 0 and are_valid_indices(indices, min(feature_count, MAX_FEATURES)), "invalid feature indices"
        )
        validate_state(components.shape == (len(indices), len(center)), "invalid shape of the projection axes")
        validate_state(
            0 < len(keys) == len(scores) and 0 < scores.shape[1] <= len(center), "invalid shape of the scores"
        )
        validate_state(keys[0] >= 0 and (np.diff(keys) > 0).all(), "the item indices are not sorted")
        validate_state(
            all(np.isfinite(array).all() for array in (components, center, scores)), "a projection is not finite"
        )
        return cls(
            weights=FeatureWeights.from_dict(state["weights"]),
            feature_indices=indices,
            components=components,
            center=center,
            training_keys=keys,
            out_of_fold_scores=scores,
        )
