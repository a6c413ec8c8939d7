"""Seeded subsampling and fold assignment. Saved models depend on the exact random draws."""

import numpy as np


def sample_indices(max_count: int, indices: np.ndarray | int, rng: np.random.Generator | int = 0) -> np.ndarray:
    """Return `indices` or, if there are more than `max_count`, a sorted random sample of that size.

    An integer `indices` means `np.arange(indices)`, and an integer `rng` is a seed.
    """
    indices = indices if isinstance(indices, np.ndarray) else np.arange(indices)
    if len(indices) <= max_count:
        return indices
    return np.sort(np.random.default_rng(rng).choice(indices, max_count, replace=False))


def assign_folds(group_ids: np.ndarray, fold_count: int) -> np.ndarray:
    """Return a random fold index below `fold_count` for each row. Rows with equal `group_ids` share a fold."""
    distinct_ids, inverse = np.unique(group_ids, return_inverse=True)
    return np.random.default_rng(0).permutation(len(distinct_ids))[inverse] % fold_count
