"""Seeded searches that stress the engines' bounds. `python tests/search_cases.py START STOP` runs a range of seeds."""

import sys

import numpy as np
from search_oracle import assert_matches_oracle

from nearkin import Index


def _generate_outliers(rng, shape):
    return rng.normal(size=shape) * np.where(rng.random(shape) < 0.002, 10.0 ** rng.integers(3, 30), 1)


def _generate_clusters(rng, shape):
    centers = rng.normal(size=(rng.integers(2, 40), shape[1])) * 10.0 ** rng.integers(0, 9)
    return centers[rng.integers(len(centers), size=shape[0])] + rng.normal(size=shape)


def _generate_low_rank(rng, shape):
    rank = rng.integers(1, 12)
    noise = rng.normal(size=shape) * 10.0 ** rng.integers(-9, 0)
    return rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1])) + noise


def _generate_duplicates(rng, shape):
    distinct = rng.normal(size=(rng.integers(1, 60), shape[1]))
    return distinct[rng.integers(len(distinct), size=shape[0])]


def _generate_one_hot(rng, shape):
    noise = rng.choice([0, 1e-4]) * rng.normal(size=shape)
    return (rng.integers(shape[1], size=(shape[0], 1)) == np.arange(shape[1])) + noise


DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "heavy tails": lambda rng, shape: rng.standard_cauchy(shape),
    "large offset": lambda rng, shape: 1.7e9 + rng.integers(0, 50, shape),
    "ulp differences": lambda rng, shape: 1 + rng.integers(0, 9, shape) * 2.0**-52,
    "tenths": lambda rng, shape: rng.integers(0, 4, shape) / 10,
    "signs": lambda rng, shape: rng.choice([-1.0, 1.0], shape),
    "near-constant rows": lambda rng, shape: rng.normal(size=(shape[0], 1)) + 0.01 * rng.normal(size=shape),
    "mixed column scales": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.uniform(-6, 6, shape[1]),
    "mixed row scales": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.uniform(-12, 12, (shape[0], 1)),
    "extreme scale": lambda rng, shape: rng.normal(size=shape) * 10.0 ** rng.choice([-200, -155, -35, 35, 140]),
    "mostly zeros": lambda rng, shape: rng.integers(1, 4, shape) * (rng.random(shape) < 0.04) * 1.0,
    "outliers": _generate_outliers,
    "clusters": _generate_clusters,
    "low rank": _generate_low_rank,
    "duplicates": _generate_duplicates,
    "one-hot": _generate_one_hot,
}

METRICS = ["euclidean"] * 4 + ["manhattan"] * 2 + ["cosine", "cosine", "chebyshev", "minkowski", "correlation"]


def run_case(seed, small=False):
    """Assert that the tree and the scan are bit-identical and match the oracle, on the data that `seed` generates."""
    rng = np.random.default_rng(seed)
    row_count = rng.choice([1, 2, 15, 17, 33, 65, 129, 300] if small else [1, 2, 15, 17, 65, 300, 1100, 2600, 5000])
    column_count = rng.choice([1, 2, 3, 7, 8, 9, 16, 33, 64, 65, 129, 270][: 10 if small else None])
    query_count = rng.choice([1, 2, 3, 5, 40, 420][: 4 if small else None])
    distribution = rng.choice(list(DISTRIBUTIONS))
    data = DISTRIBUTIONS[distribution](rng, (row_count + query_count, column_count))
    metric = str(rng.choice(METRICS))
    p = rng.choice([0.5, 1.3, 3, 4.5, 9]) if metric == "minkowski" else None
    if p:  # High powers of extreme values overflow or underflow float64.
        data = np.clip(data, -1e20, 1e20) * (np.abs(data) > 1e-20)
    rows, queries = data[:row_count], data[row_count:]
    if rng.random() < 0.4 and np.abs(rows).max() < 1e38:
        rows = rows.astype(np.float32)
    if rng.random() < 0.2:
        queries = rows[rng.integers(row_count, size=query_count)]
    elif rng.random() < 0.2 and not p:
        queries = np.clip(DISTRIBUTIONS[rng.choice(list(DISTRIBUTIONS))](rng, queries.shape), -1e149, 1e149)
    k = int(min(row_count, rng.choice([1, 2, 5, 10, 33, 150, 700])))
    tree_result, scan_result = (
        Index(rows, metric, p=p, engine=engine, n_jobs=int(rng.integers(1, 4))).query(queries, k)
        for engine in ("tree", "scan")
    )
    np.testing.assert_array_equal(scan_result[1], tree_result[1])
    np.testing.assert_array_equal(scan_result[0], tree_result[0])
    # Correlation is ill-conditioned if a row's values differ by a few ulps, since its mean is rounded by as much.
    has_near_constant_row = any(
        (np.ptp(matrix, axis=1) < 1e-14 * np.abs(matrix).max(axis=1)).any() for matrix in (rows, queries[:3])
    )
    if not (metric == "correlation" and has_near_constant_row):
        assert_matches_oracle(rows, queries[:3], (tree_result[0][:3], tree_result[1][:3]), metric, p)


if __name__ == "__main__":
    failed_seeds = []
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            run_case(seed, small=seed % 30 > 0)  # Most cases are small, so that 100,000 take minutes.
        except (AssertionError, ValueError) as error:
            failed_seeds.append(seed)
            print(f"Seed {seed}: {str(error)[:300]}", flush=True)
    sys.exit(f"{len(failed_seeds)} mismatches" if failed_seeds else print("No mismatch"))
