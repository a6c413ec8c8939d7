"""The interface of a learned embedding, and the settings for fitting one."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol, Self

import numpy as np

from nearkin.preprocessing.column_types.base import ProjectionCache
from nearkin.preprocessing.target import Target
from nearkin.preprocessing.transform import Transform

# Pairs of (train indices, test indices).
Splits = Sequence[tuple[np.ndarray, np.ndarray]]


class LearningSettings(NamedTuple):
    may_rescale: bool  # False if the user chose the scaling, which must then stay linear in each coordinate.
    splits: Splits  # If empty, any row may predict any other.
    seed: int
    deadline: float  # On the `time.monotonic` clock.
    projections: ProjectionCache | None = None
    iteration_fraction: float = 1.0  # The fraction of the default iteration count. Less is faster and less accurate.
    initial_weights: np.ndarray | None = None  # The initial weight of each coordinate. By default, all are equal.

    def get_test_fold_ids(self, row_indices: np.ndarray) -> np.ndarray | None:
        """Return a consecutive ID for the first test fold that contains each of `row_indices`.

        Return None if the folds are unbalanced: one ID has more than 60% of the rows.
        """
        fold_ids = np.full(len(row_indices), len(self.splits))
        for fold_index, (_, test) in reversed([*enumerate(self.splits)]):
            fold_ids[np.isin(row_indices, test)] = fold_index
        _, fold_ids, sizes = np.unique(fold_ids, return_inverse=True, return_counts=True)
        return fold_ids if sizes.max() <= 0.6 * len(row_indices) else None

    def select_rows(self, row_indices: np.ndarray) -> LearningSettings:
        """Return the settings for fitting on the ascending `row_indices` only."""
        splits = [[np.flatnonzero(np.isin(row_indices, indices)) for indices in split] for split in self.splits]
        return self._replace(splits=[(train, test) for train, test in splits if len(train) and len(test)])


class Embedding(Transform[int], Protocol):
    """A fitted transform of points. `from_dict` takes the number of input coordinates."""

    description: ClassVar[str]

    @classmethod
    def fit(cls, points: np.ndarray, target: Target, metric: str, settings: LearningSettings) -> Self | None:
        """Fit an embedding of `points` that predicts `target` under `metric`. Return None if the data cannot."""

    @property
    def coordinate_count(self) -> int:
        """The number of output coordinates."""

    def transform(self, points: np.ndarray) -> np.ndarray:
        """Return the embedded `points`."""
