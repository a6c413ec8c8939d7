"""Adversarial rows with missing values, and a reference implementation of the `nan_euclidean` distance."""

import numpy as np


def compute_reference_distances(queries, rows):
    """Return the queries x rows distance matrix, with NaN where two rows share no column."""
    sums, shared_counts = np.zeros((2, len(queries), len(rows)))
    for column in range(rows.shape[1]):
        differences = rows[:, column].astype(float) - queries[:, column, None].astype(float)
        sums += np.where(np.isnan(differences), 0, differences * differences)
        shared_counts += ~np.isnan(differences)
    with np.errstate(invalid="ignore"):
        return np.sqrt(sums / shared_counts * rows.shape[1])


def _generate_tight_clusters(rng, shape):
    """Return clusters far from the median, whose rows differ by about one float32 ULP."""
    return rng.integers(3, size=(shape[0], 1)) + rng.normal(size=shape) * 10.0 ** rng.uniform(-9, -5)


DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "float32": lambda rng, shape: rng.standard_normal(shape, np.float32),
    "ties": lambda rng, shape: rng.integers(3, size=shape) * 1.0,
    "tenths": lambda rng, shape: rng.integers(9, size=shape) / 10,
    "duplicates": lambda rng, shape: rng.normal(size=(4, shape[1]))[rng.integers(4, size=shape[0])],
    "offset": lambda rng, shape: rng.normal(size=shape) + 1e15,
    "tight clusters": _generate_tight_clusters,
    "huge": lambda rng, shape: rng.uniform(-1e150, 1e150, shape),
    "tiny": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.uniform(-165, -155),
    "mixed column scales": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.integers(-30, 30, shape[1]),
    "mixed row scales": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.integers(-99, 99, (shape[0], 1)),
}


def generate_case(distribution, seed):
    """Return (rows, queries, k) from `distribution`. Some queries equal rows, and some of both are entirely NaN."""
    rng = np.random.default_rng(seed)
    row_count, column_count = rng.choice([2, 63, 64, 65, 300, 900]), rng.choice([1, 2, 3, 7, 20, 70])
    matrix = DISTRIBUTIONS[distribution](rng, (row_count + 30, column_count))
    matrix[rng.random(matrix.shape) < rng.choice([0, 0.1, 0.5, 0.9])] = np.nan
    matrix[rng.random(len(matrix)) < rng.choice([0, 0.95, 1]), rng.integers(1, 9) :: 8] = np.nan
    matrix[rng.random(len(matrix)) < 0.03] = np.nan
    return matrix[:row_count], matrix[-40:], min(int(rng.choice([1, 3, 5, 40])), row_count - 1)
