"""Detection of duplicated rows. Predicting a row from its duplicate underestimates the error on new rows.

Equal rows also arise by chance, and then new rows have exact matches too. By chance, a row is about as frequent as its
*adjacent rows*, which differ from it by one step in one column, whereas duplication creates no adjacent rows. So their
frequency predicts the number of singletons (rows that occur once). A significant deficit means *excess duplicates*.

Those are treated as leakage, unless an ID or a name column distinguishes the rows. No test is conclusive: a household
that buys the same product every week looks like a duplicated row. So `nearkin fit` reports the error for both cases.
"""

import numpy as np

from nearkin.preprocessing.dataset import MAX_VALUE_MAGNITUDE, Dataset
from nearkin.preprocessing.target import Target
from nearkin.search.engines.deduplicate import DuplicateGroups, group_duplicate_rows

# A smaller fraction of duplicates is ignored, since it changes no reported error.
MIN_DUPLICATE_FRACTION = 0.01

# With fewer distinct rows, any table must repeat them.
MIN_DISTINCT_ROWS = 20

# By chance, a row may be this many times as frequent as its adjacent rows. A larger ratio misses duplicates among
# frequent rows; a smaller one reports chance matches as duplicates.
MAX_FREQUENCY_RATIO = 1.25

# Chance matches that are expected for each row with equal features and a different target.
MATCHES_PER_CONFLICT = 3.0

# The singleton deficit, in standard deviations, that is significant.
MIN_Z_SCORE = 3.0

# Distinct rows that are sampled. They estimate the fraction of singletons to within one point; more take longer.
MAX_SAMPLE_ROWS = 5000

# The maximum copy count of one record is this quantile of the counts of rows that are unlikely to match by chance.
COPY_COUNT_QUANTILE = 0.9

_HASH_MULTIPLIER, _PREFIX_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(44)


def group_identical_rows(values: np.ndarray) -> DuplicateGroups:
    """Group the identical rows of `values`. Missing values are equal to each other."""
    return group_duplicate_rows(replace_nan_with_sentinel(values))


def replace_nan_with_sentinel(values: np.ndarray) -> np.ndarray:
    """Return `values` with NaN replaced by a sentinel above every valid value."""
    return np.where(is_missing, 2 * MAX_VALUE_MAGNITUDE, values) if (is_missing := np.isnan(values)).any() else values


def find_leaking_duplicates(dataset: Dataset, target: Target) -> DuplicateGroups | None:
    """Return the groups of rows that must not predict each other, or None if there are none."""
    return None if dataset.has_id_column else find_excess_duplicates(dataset, target)


def find_excess_duplicates(dataset: Dataset, target: Target) -> DuplicateGroups | None:
    """Return the groups of duplicates, or None if chance explains the rows with equal features and target."""
    feature_groups = group_identical_rows(dataset.values)
    if not MIN_DISTINCT_ROWS <= len(feature_groups.sizes) <= (1 - MIN_DUPLICATE_FRACTION) * len(dataset):
        return None
    groups = _group_pairs(feature_groups.group_ids, target.values)
    sample = np.random.default_rng(0).permutation(len(groups.sizes))[:MAX_SAMPLE_ROWS]
    sizes = groups.sizes[sample]
    if np.mean(sizes > 1) < MIN_DUPLICATE_FRACTION:
        return None

    columns = np.vstack(
        [
            replace_nan_with_sentinel(dataset.values[groups.representative_indices]).T,
            target.values[groups.representative_indices],
        ]
    )
    p_singleton = _compute_singleton_probabilities(_estimate_chance_counts(columns, groups.sizes, sample))
    deficit, std = p_singleton.sum() - np.sum(sizes == 1), np.sqrt(np.sum(p_singleton * (1 - p_singleton)) + 1)
    if deficit < max(MIN_Z_SCORE * std, MIN_DUPLICATE_FRACTION * len(sample)):
        return None

    max_copies = np.quantile(
        sizes[sizes > 1], COPY_COUNT_QUANTILE, weights=p_singleton[sizes > 1], method="inverted_cdf"
    )
    # Holding out only the matches with a row's own class would bias its remaining neighbors toward other classes.
    base_groups = groups if target.classes is None else feature_groups
    return _group_pairs(base_groups.group_ids, _assign_subgroups(groups, int(max_copies)))


def drop_repeated_rows(dataset: Dataset, target: Target, rows: np.ndarray) -> np.ndarray:
    """Return the `rows` to calibrate on under `skips_repeated_rows`. Saved models depend on every constant here.

    Repeated rows are dropped if independent columns would rarely produce them, unless too few rows would remain.
    """
    feature_groups = group_identical_rows(dataset.values)
    sample = replace_nan_with_sentinel(
        dataset.values[feature_groups.representative_indices[:: len(feature_groups.sizes) // 1000 + 1]]
    )
    if len(feature_groups.sizes) > 0.99 * len(dataset) or len(sample) < 20:
        return rows
    value_counts = (np.unique(values, return_counts=True)[1] for values in sample.T)
    p_match = np.prod([counts @ (counts - 1.0) / (len(sample) * (len(sample) - 1)) for counts in value_counts])
    groups = _group_pairs(feature_groups.group_ids, target.values)
    is_singleton = groups.sizes[groups.group_ids[rows]] == 1
    return rows if p_match * len(dataset) > 1e-3 or is_singleton.mean() < 0.2 else rows[is_singleton]


def _group_pairs(first: np.ndarray, second: np.ndarray) -> DuplicateGroups:
    """Group the rows that are equal in both `first` and `second`."""
    return group_duplicate_rows(np.column_stack([first, second]).astype(np.float64))


def _estimate_chance_counts(columns: np.ndarray, sizes: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Return how often each row in `sample` is expected to occur by chance.

    `columns` are those of the distinct rows, which occur `sizes` times. The last column is the target.
    """
    row_hashes = sum(hash_column(values, index) for index, values in enumerate(columns))
    densities = np.array(
        [
            _estimate_adjacent_density(values, row_hashes - hash_column(values, index), sizes, sample)
            for index, values in enumerate(columns)
        ]
    )
    # A column that the others determine has no adjacent rows at any frequency, so it gets no weight.
    column_weights = np.minimum(densities, 1).mean(axis=1)
    mean_density = column_weights @ densities / (column_weights.sum() or 1)
    # Rows with no adjacent rows may still recur, like a product in a table of sales. Then some targets conflict.
    isolation = np.exp(-densities[:-1].sum(axis=0))
    conflict_rate = isolation @ np.minimum(densities[-1], 1) / (isolation.sum() + 1)
    return np.asarray(np.maximum(MAX_FREQUENCY_RATIO * mean_density, MATCHES_PER_CONFLICT * conflict_rate))


def hash_column(values: np.ndarray, column_index: int) -> np.ndarray:
    """Return a 64-bit hash of each of a column's `values`. The sum over several columns is a hash of those columns."""
    bits = (values + 0.0).view(np.uint64) + np.uint64(column_index)  # Adding 0.0 converts -0.0 to 0.0.
    for _ in range(2):
        bits = (bits ^ (bits >> np.uint64(32))) * _HASH_MULTIPLIER
    return bits


def _estimate_adjacent_density(
    values: np.ndarray, other_hashes: np.ndarray, sizes: np.ndarray, sample: np.ndarray
) -> np.ndarray:
    """Return, for each `sample` row, the rows per step of the column `values` among rows with equal `other_hashes`."""
    prefixes = other_hashes >> _PREFIX_SHIFT  # Short enough for a lookup table, which avoids sorting every row.
    rows = np.flatnonzero(np.isin(prefixes, prefixes[sample]))
    rows = rows[np.lexsort([values[rows], other_hashes[rows]])]
    step = np.diff(np.unique(values[rows])).min(initial=np.inf)
    pair_starts = np.flatnonzero(np.diff(other_hashes[rows]) == 0)
    lower, upper = rows[pair_starts], rows[pair_starts + 1]
    inverse_distances = step / (values[upper] - values[lower])
    density = np.zeros(len(values))
    density[lower] += sizes[upper] * inverse_distances
    density[upper] += sizes[lower] * inverse_distances
    is_interior = (values[rows].min() < values[sample]) & (values[sample] < values[rows].max())
    return np.asarray(density[sample] / np.where(is_interior, 2, 1))


def _compute_singleton_probabilities(expected_counts: np.ndarray) -> np.ndarray:
    """Return P(count = 1 | count > 0) for Poisson counts whose means are `expected_counts`."""
    means = np.clip(expected_counts, 1e-12, 100)
    return np.asarray(means / np.expm1(means))


def _assign_subgroups(groups: DuplicateGroups, max_copies: int) -> np.ndarray:
    """Return each row's subgroup index. A group far larger than `max_copies` also has chance matches, so is split."""
    ranks = np.empty(len(groups.group_ids), np.int64)
    ranks[groups.members] = np.arange(len(ranks)) - np.repeat(groups.starts[:-1], groups.sizes)
    return np.asarray(ranks % np.maximum(groups.sizes // max_copies, 1)[groups.group_ids])
