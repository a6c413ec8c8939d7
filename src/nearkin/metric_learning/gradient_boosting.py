"""An embedding of learned column weights plus the scores of gradient-boosted trees, which capture interactions.

The scores are cross-fitted, with one booster per fold. A training point gets the score of the booster that held it out,
so it has no advantage over a query. Any other point gets the mean of all boosters. Training points are recognized by
their hashes. A group of rows is held out as a whole, because a query's group is unseen too.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from nearkin.metric_learning.base import LearningSettings
from nearkin.metric_learning.nca import ColumnNCA
from nearkin.metric_learning.trees import TreeEnsemble
from nearkin.preprocessing.target import Target
from nearkin.preprocessing.transform import StateDict, are_valid_indices, validate_state
from nearkin.search.engines.deduplicate import hash_rows
from nearkin.search.results import find_in_sorted

# With more folds each booster trains on more rows, and both fitting and prediction are proportionally slower.
FOLD_COUNT = 4

# With fewer rows the gain does not justify the time. With more, adding or removing rows is slow, as it rescores all.
MIN_TRAINING_ROWS, MAX_TRAINING_ROWS = 200, 100_000

# Each class needs its own trees.
MAX_CLASSES = 8

# The distance between two scores that differ by the target's noise, in units of the weighted columns. With a larger
# value, predictions follow the trees more closely, and neighbors resemble the query less.
SCORE_WEIGHT = 4.0

# Points are rounded to this step before hashing, so that another CPU's rounding errors do not change their hashes.
# Saved models contain the hashes, so it must never change.
HASH_STEP = 2.0**-10


@dataclass(frozen=True, eq=False, kw_only=True)
class BoostedScores:
    description: ClassVar[str] = "learned column weights and boosted scores"

    column_embedding: ColumnNCA
    base_scores: np.ndarray  # folds x (classes, or 1)
    trees: TreeEnsemble  # Their outputs index the flattened `base_scores`.
    train_hashes: np.ndarray  # Of the distinct training points, ascending.
    train_folds: np.ndarray  # The fold that held out each of those points.
    score_weight: float

    @staticmethod
    def supports_target(target: Target) -> bool:
        """Return whether the row and class counts of `target` are within this embedding's limits."""
        return MIN_TRAINING_ROWS <= len(target.values) <= MAX_TRAINING_ROWS and target.output_count <= MAX_CLASSES

    @classmethod
    def fit(cls, points: np.ndarray, target: Target, metric: str, settings: LearningSettings) -> Self | None:
        from nearkin.metric_learning._booster_training import train_booster

        # `partial_fit` may have added classes since `supports_target` was checked.
        if target.output_count > MAX_CLASSES:
            return None
        # The column weights get fewer iterations, because the scores compensate for their inaccuracy.
        column_embedding = ColumnNCA.fit(
            points, target, metric, settings._replace(iteration_fraction=settings.iteration_fraction / 3)
        )
        if column_embedding is None:
            return None
        hashes, representatives, inverse = np.unique(_hash_points(points), return_index=True, return_inverse=True)
        fold_ids = settings.get_test_fold_ids(np.arange(len(points)))
        folds = (hashes if fold_ids is None else fold_ids[representatives].astype(np.int32)) % FOLD_COUNT
        target, base_scores, trees = target.standardize(), [], []
        for fold in range(folds.max() + 1):
            fold_settings = settings._replace(seed=settings.seed + fold)
            fold_scores, fold_trees = train_booster(points, target, folds[inverse] == fold, fold_settings)
            base_scores.append(fold_scores)
            trees += [tree._replace(outputs=tree.outputs + fold * target.output_count) for tree in fold_trees]
        embedding = cls(
            column_embedding=column_embedding,
            base_scores=np.array(base_scores),
            trees=TreeEnsemble.concatenate(trees),
            train_hashes=hashes,
            train_folds=folds,
            score_weight=SCORE_WEIGHT,
        )
        if target.classes is not None:
            return embedding
        residual_std = float(np.std(embedding.compute_scores(points)[:, 0] - target.values))
        return replace(embedding, score_weight=SCORE_WEIGHT / max(residual_std, 1e-3))

    @property
    def coordinate_count(self) -> int:
        return self.column_embedding.coordinate_count + self.base_scores.shape[1]

    def compute_scores(self, points: np.ndarray) -> np.ndarray:
        """Return, for each of `points`, a logit per class or a standardized prediction."""
        fold_scores = np.tile(self.base_scores, (len(points), 1, 1))
        self.trees.add_scores(fold_scores.reshape(len(points), self.base_scores.size), points)
        scores, (indices, is_train) = fold_scores.mean(axis=1), find_in_sorted(_hash_points(points), self.train_hashes)
        scores[is_train] = fold_scores[is_train, self.train_folds[indices[is_train]]]
        return np.asarray(scores)

    def transform(self, points: np.ndarray) -> np.ndarray:
        scores = self.compute_scores(points)
        if scores.shape[1] > 1:  # 2 sqrt(p) stabilizes the variance: its noise is about 1, however small p is.
            exponentials = np.exp(scores - scores.max(axis=1, keepdims=True))
            scores = 2 * np.sqrt(exponentials / exponentials.sum(axis=1, keepdims=True))
        return np.hstack([self.column_embedding.transform(points), scores * self.score_weight])

    def to_dict(self) -> StateDict:
        return {
            "columns": self.column_embedding.to_dict(),
            "trees": self.trees.to_dict(),
            "first_scores": self.base_scores,
            "seen": self.train_hashes,
            "bags": self.train_folds,
            "weight": self.score_weight,
        }

    @classmethod
    def from_dict(cls, saved: StateDict, input_count: int, /) -> Self:
        base_scores = np.array(saved["first_scores"], np.float64)
        hashes, folds = (np.array(saved[key], np.int32) for key in ("seen", "bags"))
        validate_state(
            base_scores.ndim == 2 and 0 < base_scores.size <= FOLD_COUNT * MAX_CLASSES, "invalid base score shape"
        )
        validate_state((np.abs(base_scores) < 1e6).all() and 0 < saved["weight"] < 1e6, "a score is out of range")
        validate_state(
            hashes.ndim == 1 and len(hashes) > 0 and (np.diff(hashes) > 0).all(), "the hashes are not ascending"
        )
        validate_state(
            folds.shape == hashes.shape and are_valid_indices(folds, len(base_scores)), "a hash has no valid fold"
        )
        return cls(
            column_embedding=ColumnNCA.from_dict(saved["columns"], input_count),
            base_scores=base_scores,
            trees=TreeEnsemble.from_dict(saved["trees"], input_count, base_scores.size),
            train_hashes=hashes,
            train_folds=folds,
            score_weight=float(saved["weight"]),
        )


def _hash_points(points: np.ndarray) -> np.ndarray:
    return hash_rows(np.rint(points / HASH_STEP))
