"""Engine selection: from the rows, the engines in the metric's record, and the user's `engine` argument."""

from dataclasses import replace
from enum import Enum
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from nearkin.search.distance import ScaledMatrix
from nearkin.search.engines.base import Engine
from nearkin.search.engines.brute_force import LazyEngine
from nearkin.search.engines.deduplicate import DeduplicatingEngine, group_duplicate_rows, has_many_duplicates
from nearkin.search.engines.ivf.engine import IVFEngine, LazyIVFEngine, train_lists_if_faster
from nearkin.search.engines.ivf.recall import Recall
from nearkin.search.engines.kdtree.cost_model import MAX_LOW_DIMENSION_COLUMNS, is_tree_always_faster, tree_is_faster
from nearkin.search.engines.kdtree.engine import TreeEngine, TreeWithScanFallback
from nearkin.search.engines.quantized.engine import ScanEngine
from nearkin.search.engines.quantized.partitions import InvertedLists
from nearkin.search.engines.zero_vectors import ZeroVectorEngine
from nearkin.search.metrics import L2Normalizer, Metric
from nearkin.search.results import Matrix, iter_batches
from nearkin.search.validation import copy_for_storage, is_sparse
from nearkin.simd.targets import MAX_QUANTIZED_COLUMNS

EngineName = Literal["auto", "tree", "scan", "gpu"]
ENGINE_NAMES = get_args(EngineName)

# The lazy engine is built immediately for at most this many values, where deferring the build saves little.
MAX_EAGER_BUILD_VALUES = 1 << 20

# Far below the column count at which the GPU's 32-bit accumulators overflow.
MAX_GPU_COLUMNS = 1 << 16


class _InternalEngine(Enum):
    """Engine options that are not strings, so that a user's `engine` argument cannot select one."""

    # Like "auto", but built only once the queries amortize it. It does not copy the rows, so it is only for a model's
    # own immutable float64 coordinates.
    LAZY = "deferred"


LAZY_ENGINE: Any = _InternalEngine.LAZY


class SavedRows(NamedTuple):
    """The distinct rows of a segment in an index file, and their inverted lists if any."""

    rows: ScaledMatrix
    lists: InvertedLists | None


def build_engine(
    rows: Matrix, metric: Metric, requested_engine: str, thread_count: int, recall: Recall | None = None
) -> Engine:
    """Build an engine that has its own copy of `rows`."""
    if requested_engine == LAZY_ENGINE:
        build = partial(build_engine, rows, metric, "auto", thread_count, recall)
        if rows.size <= MAX_EAGER_BUILD_VALUES or metric.mapping or metric.allows_nan:
            return build()
        return LazyEngine(LAZY_ENGINE.value, ScaledMatrix(np.ascontiguousarray(rows)), metric.formula, build)
    _check_requested_engine(rows, metric, requested_engine)
    if is_sparse(rows) and not uses_sparse_engine(rows, metric):
        from nearkin.search.engines.pairwise import DensifyingEngine

        return DensifyingEngine(rows, metric, requested_engine, build_engine)
    if not metric.is_directional:
        return _build_deduplicated(rows, metric, requested_engine, thread_count, recall)
    normalizer = metric.mapping if isinstance(metric.mapping, L2Normalizer) else L2Normalizer(centered=False)
    is_zero = normalizer.find_zero_vectors(rows, thread_count)
    nonzero = rows[~is_zero] if is_zero.any() else rows
    engine = None if is_zero.all() else _build_deduplicated(nonzero, metric, requested_engine, thread_count, recall)
    return ZeroVectorEngine(engine, is_zero, create_zero_row(rows.shape[1], is_sparse(rows)))


def restore_engine(
    saved: SavedRows, metric: Metric, requested_engine: str, thread_count: int, recall: Recall | None
) -> Engine:
    """Build an engine on `saved`. A scan does not copy the rows, and a tree is built lazily."""
    _check_requested_engine(saved.rows.values, metric, requested_engine)
    return _build_dense(saved.rows.values, metric, requested_engine, thread_count, recall, saved)


def uses_sparse_engine(rows: Matrix, metric: Metric) -> bool:
    """Return whether `rows` and queries stay sparse. That needs a metric in which two zeros contribute nothing."""
    return is_sparse(rows) and "sparse" in metric.record.engines


def create_zero_row(column_count: int, sparse: bool) -> Matrix:
    """Return a matrix of zeros of shape (1, `column_count`)."""
    if not sparse:
        return np.zeros((1, column_count))
    from scipy.sparse import csr_array

    return csr_array((1, column_count))


def _build_deduplicated(
    rows: Matrix, metric: Metric, requested_engine: str, thread_count: int, recall: Recall | None
) -> Engine:
    if is_sparse(rows):
        from nearkin.search.engines.sparse import SparseEngine

        return SparseEngine(metric.transform_rows(rows), metric.formula)
    if not metric.is_directional or rows.shape[1] <= MAX_LOW_DIMENSION_COLUMNS:
        rows, metric = metric.transform_rows(rows), replace(metric, mapping=None)
    if not has_many_duplicates(rows):
        return _build_dense(rows, metric, requested_engine, thread_count, recall)
    groups = group_duplicate_rows(rows, thread_count)
    return DeduplicatingEngine(
        _build_dense(rows[groups.representative_indices], metric, requested_engine, thread_count, recall), groups
    )


def _build_dense(
    rows: Matrix,
    metric: Metric,
    requested_engine: str,
    thread_count: int,
    recall: Recall | None,
    saved: SavedRows | None = None,
) -> Engine:
    """Build the best engine for dense `rows` among those that support `metric`."""
    engines = metric.record.engines
    if "pairwise" in engines:
        from nearkin.search.engines.pairwise import PairwiseEngine

        return PairwiseEngine(copy_for_storage(rows, thread_count), metric)
    if "incomplete" in engines:
        from nearkin.search.engines.nan_euclidean import NanEuclideanEngine

        return NanEuclideanEngine(rows, thread_count)
    if "bits" in engines and (metric.record.is_boolean or (requested_engine != "tree" and _is_binary(rows))):
        from nearkin.search.engines.binary import BinaryEngine

        return BinaryEngine(rows, metric.formula, metric.record.is_boolean, thread_count)
    can_scan = "scan" in engines and rows.shape[1] <= MAX_QUANTIZED_COLUMNS
    requires_tree = not can_scan or requested_engine == "tree"
    if "tree" in engines and (
        requires_tree or (requested_engine == "auto" and tree_is_faster(rows, metric.transform_rows, metric.formula))
    ):
        tree_class = TreeEngine if requires_tree or is_tree_always_faster(rows) else TreeWithScanFallback
        build_tree = partial(_build_tree, tree_class, rows, metric, thread_count)
        return build_tree() if saved is None else LazyEngine(TreeEngine.name, saved.rows, metric.formula, build_tree)
    if not can_scan:
        raise ValueError(f"None of the engines {engines} of metric={metric.name!r} supports rows of shape {rows.shape}")
    scaled = saved.rows if saved else _copy_as_scaled_matrix(rows, metric, thread_count)
    if requested_engine == "gpu":
        from nearkin.search.engines.gpu.engine import GpuEngine

        return GpuEngine(scaled, metric.formula)
    is_eager = requested_engine == "scan" and saved is None
    if recall and (
        lists := saved.lists if saved else train_lists_if_faster(scaled, metric.formula, recall.target, thread_count)
    ):
        return (IVFEngine if is_eager else LazyIVFEngine)(scaled, metric.formula, lists, recall)
    build_scan = partial(ScanEngine, scaled, metric.formula)
    return build_scan() if is_eager else LazyEngine(ScanEngine.name, scaled, metric.formula, build_scan)


def _build_tree(tree_class: type[TreeEngine], rows: Matrix, metric: Metric, thread_count: int) -> Engine:
    return tree_class(metric.transform_rows(rows), metric.formula, thread_count)


def _copy_as_scaled_matrix(rows: Matrix, metric: Metric, thread_count: int) -> ScaledMatrix:
    copy, mapping = copy_for_storage(rows, thread_count), metric.mapping
    return mapping.create_scaled_matrix(copy, thread_count) if isinstance(mapping, L2Normalizer) else ScaledMatrix(copy)


def _check_requested_engine(rows: Matrix, metric: Metric, requested_engine: str) -> None:
    if requested_engine not in ENGINE_NAMES:
        raise ValueError(f"engine must be one of {', '.join(map(repr, ENGINE_NAMES))}, not {requested_engine!r}")
    if requested_engine != "gpu":
        return
    if "gpu" not in metric.record.engines or is_sparse(rows) or rows.shape[1] > MAX_GPU_COLUMNS:
        raise ValueError(
            f'engine="gpu" takes dense rows of up to {MAX_GPU_COLUMNS:,} columns, under Euclidean, cosine or Manhattan '
            f'distance, or one that maps to Euclidean; got metric={metric.name!r}. Use engine="auto"'
        )
    if missing := [name for name in ("torch", "triton") if find_spec(name) is None]:
        raise ImportError(
            f'engine="gpu" needs {" and ".join(missing)}. In a clone of nearkin, run: pip install ".[gpu]"'
        )


def _is_binary(rows: Matrix) -> bool:
    return rows.dtype == bool or all(((block == 0) | (block == 1)).all() for block in iter_batches(rows, 1024))
