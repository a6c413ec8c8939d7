"""Predict whether the kd-tree or the scan is faster. That depends on intrinsic dimension, not only on column count.

Costs are nanoseconds per query on one Zen 5 core, fitted to synthetic and real tables, and include 1/5000 of the build
time. Only their ratio matters.
"""

import math
from collections.abc import Callable

import numpy as np

from nearkin.search.distance import TERM_POWER, TERM_SQUARED, DistanceFormula
from nearkin.search.engines.kdtree.build import LEAF_ROWS, Tree, build_tree
from nearkin.search.engines.kdtree.query import NO_SELF_INDICES, TreeQueries, allocate_traversal, search_tree
from nearkin.search.engines.quantized.partitions import MIN_PARTITION_ROWS, MIN_PARTITIONS
from nearkin.search.results import UNBOUNDED, Floats, KnnResult, Matrix
from nearkin.simd.targets import TARGET

# Up to this many columns, the tree is faster on any data.
MAX_LOW_DIMENSION_COLUMNS = 6

# Above this many columns, the scan is chosen without a trial.
MAX_TRIAL_COLUMNS = 256

# Up to this many matrix elements, even a tree that prunes nothing takes microseconds, which saves compiling the scan.
MAX_SMALL_MATRIX_SIZE = 1 << 14

# Leaves that a query visits even on the most favorable data.
MIN_LEAF_VISITS = 6

# The trial tree holds a quarter of the rows, within these limits on its rows and matrix elements.
MIN_TRIAL_ROWS, MAX_TRIAL_VALUES = 256, 1 << 19

# The number of held-out rows that query the trial tree, and their k.
TRIAL_QUERIES, TRIAL_K = 24, 8

# If even the nearest of MIN_TRIAL_ROWS rows is at this fraction of the median squared distance, boxes prune little.
CONCENTRATION_RATIO = 0.4

# A tree that is already built yields to the scan only if its estimated cost is this many times the scan's.
FALLBACK_COST_RATIO = 1.25


def is_tree_always_faster(rows: Matrix) -> bool:
    """Return whether the shape of `rows` alone selects the tree."""
    return bool(
        rows.shape[1] <= MAX_LOW_DIMENSION_COLUMNS
        or rows.size <= MAX_SMALL_MATRIX_SIZE
        or len(rows) <= 2 * TRIAL_QUERIES
    )


def tree_is_faster(rows: Matrix, transform: Callable[[Matrix], Matrix], formula: DistanceFormula) -> bool:
    """Compare the engines' costs, by counting leaf visits in a tree over a sample of `rows`.

    `transform` maps rows to the metric's coordinates.
    """
    row_count, column_count = rows.shape
    if is_tree_always_faster(rows):
        return True
    scan_cost = _estimate_scan_cost(row_count, column_count, formula)
    min_tree_cost = _estimate_tree_cost(MIN_LEAF_VISITS, rows.size, column_count, formula)
    if column_count > MAX_TRIAL_COLUMNS or scan_cost < min_tree_cost:
        return False
    trial_size = min(
        max(row_count // 4, MIN_TRIAL_ROWS), MAX_TRIAL_VALUES // max(column_count, 64), row_count - TRIAL_QUERIES
    )
    sample = np.random.default_rng(0).choice(row_count, TRIAL_QUERIES + trial_size, replace=False)
    queries, trial_indices = (
        np.array(transform(rows[sample[:TRIAL_QUERIES]]), np.float64, order="C"),
        sample[TRIAL_QUERIES:],
    )
    if column_count > 16 and _are_distances_concentrated(transform(rows[trial_indices[:MIN_TRIAL_ROWS]]), queries):
        return False
    tree = build_tree(transform(rows[trial_indices]), 1)
    batch = TreeQueries(queries, np.full(TRIAL_QUERIES, UNBOUNDED), NO_SELF_INDICES)
    result = KnnResult.empty(TRIAL_QUERIES, TRIAL_K)
    for trial_count in (TRIAL_QUERIES // 6, TRIAL_QUERIES):  # a few queries decide most cases
        state = allocate_traversal(tree, TRIAL_K)
        query_count, leaf_count = search_tree(tree, formula, batch, np.arange(trial_count), state, result)
        # Visits grow as a power of the row count. The exponent rises with tree coverage and intrinsic dimension.
        coverage = min(math.log(max(leaf_count / query_count, 1)) / math.log(1.5 * trial_size / LEAF_ROWS + 1), 1)
        dimension = _estimate_intrinsic_dimension(result.distances[:query_count])
        exponent = (0.1 + 0.7 * coverage**4 + min(max(dimension - 3, 0) / 18, 1)) / 2
        visits = leaf_count / query_count * (row_count / trial_size) ** exponent
        cost_ratio = _estimate_tree_cost(visits, rows.size, column_count, formula) / scan_cost
        if not 0.25 < cost_ratio < 2.5:
            break
    return cost_ratio < 1


def should_use_scan(
    tree: Tree, formula: DistanceFormula, queries: Floats, bounds: Floats, k: int, batch_size: int
) -> bool:
    """Return whether a sample of `queries` visits so much of `tree` that a scan of `batch_size` is clearly faster.

    An inner node costs about as much as a leaf. One-hot columns give a deep tree, where a query enters more nodes.
    """
    column_count, row_count = tree.values.shape
    sample = np.linspace(0, len(queries) - 1, TRIAL_QUERIES // 3).astype(np.int64)
    batch, result = TreeQueries(queries[sample], bounds[sample], NO_SELF_INDICES), KnnResult.empty(len(sample), k)
    state = allocate_traversal(tree, k)
    query_count, leaf_count = search_tree(tree, formula, batch, np.arange(len(sample)), state, result)
    visits = (leaf_count + state.visited_node_count[0]) / query_count
    quantization_cost = row_count * (50 + 2 * column_count) / batch_size
    scan_cost = _estimate_scan_cost(row_count, column_count, formula) + k * (40 + column_count) + quantization_cost
    return bool(_estimate_tree_cost(visits, tree.values.size, column_count, formula) > FALLBACK_COST_RATIO * scan_cost)


def _estimate_intrinsic_dimension(distances: Matrix) -> float:
    """Return the median maximum-likelihood estimate of local dimension, from each query's sorted `distances`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        log_ratios = np.nan_to_num(np.log(distances[:, -1:] / distances[:, :-1]), nan=9, posinf=9).mean(axis=1)
    return 1 / max(float(np.sort(log_ratios)[len(log_ratios) // 2]), 0.01)


def _are_distances_concentrated(sample: Matrix, queries: Matrix) -> bool:
    """Return whether, for most `queries`, the nearest row of `sample` is almost as far as the median row."""
    sample, queries = sample - queries[0], queries - queries[0]
    squares = np.einsum("ij,ij->i", sample, sample) + np.einsum("ij,ij->i", queries, queries)[:, None]
    squares = np.sort(squares - 2 * np.einsum("ik,jk->ij", queries, sample), axis=1)
    return bool(np.mean(squares[:, 0] > CONCENTRATION_RATIO * squares[:, len(sample) // 2]) > 0.75)


def _estimate_tree_cost(visits: float, value_count: int, column_count: int, formula: DistanceFormula) -> float:
    cache_miss_factor = 1 + min(value_count / 6e6, 1.5)
    visit_cost = visits * (15 + 3 * column_count) * cache_miss_factor * _get_term_cost(formula)
    return 500 + 30 * column_count + 0.0016 * value_count + visit_cost


def _estimate_scan_cost(row_count: int, column_count: int, formula: DistanceFormula) -> float:
    row_cost = 0.05 + 0.0033 * column_count if formula.term == TERM_SQUARED else 0.08 + 0.0045 * column_count
    fixed_cost = 3300 if row_count >= MIN_PARTITIONS * MIN_PARTITION_ROWS else 1600  # more if rows are partitioned
    return (
        fixed_cost + 10 * column_count * _get_term_cost(formula) ** 2 + row_count * row_cost * TARGET.relative_scan_cost
    )


def _get_term_cost(formula: DistanceFormula) -> float:
    """Return the cost of one distance term, relative to a square."""
    return 1 if formula.term != TERM_POWER else 3 if formula.parameter.is_integer() else 12
