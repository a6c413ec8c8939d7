"""Write and read index files.

Writing extracts the rows from the engines, one block at a time. Reading treats the file as untrusted input, validates
it, and builds new engines on its rows. The string keys are part of the file format.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nearkin._atomic_file import open_atomic
from nearkin.search.distance import ScaledMatrix
from nearkin.search.engines.base import Engine
from nearkin.search.engines.deduplicate import DeduplicatingEngine, DuplicateGroups
from nearkin.search.engines.ivf.engine import IVFEngine, LazyIVFEngine
from nearkin.search.engines.ivf.inverted_lists import MAX_NLIST
from nearkin.search.engines.ivf.recall import Recall
from nearkin.search.engines.kdtree.engine import TreeEngine
from nearkin.search.engines.quantized.matmul import gather_rows
from nearkin.search.engines.quantized.partitions import InvertedLists
from nearkin.search.engines.zero_vectors import ZeroVectorEngine
from nearkin.search.factory import SavedRows, build_engine, create_zero_row, restore_engine
from nearkin.search.metrics import AffineMapping, Metric, resolve_metric
from nearkin.search.results import NO_ROW, UNBOUNDED, Ints, Matrix, iter_batches, iter_index_batches
from nearkin.search.segments import Segment
from nearkin.search.serialization.container import ContainerReader, ContainerWriter, NewerFormatError, check_format
from nearkin.search.validation import MAX_ROWS, MAX_VALUE, as_matrix, check_recall

# The values that are copied out of an engine per block, which limits the memory that saving needs.
BLOCK_VALUES = 1 << 18

# The maximum sample size for recomputing a centroid. A larger sample is more accurate and slower.
MAX_CENTROID_ROWS = 256

ROW_DTYPES = "uint8 float32 float64"

# The exceptions that json, NumPy and the checks below raise on a corrupt file.
_CORRUPTION_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

# A segment's distinct nonzero rows, if any, and the index of each of its rows among them, or None for the identity.
_DenseSegment = tuple[SavedRows | None, Ints | None]


class IndexState(NamedTuple):
    """The part of an index that a file stores."""

    metric_arguments: tuple[Any, float | None, dict[str, Any]]  # `metric`, `p` and `metric_params`
    metric: Metric
    column_count: int
    is_sparse: bool
    next_row_number: int
    row_bytes: float  # the mean size of an input row
    recall: Recall | None
    segments: list[Segment]  # each with an engine


def write_index(state: IndexState, path: Path) -> None:
    """Write `state` to `path` atomically."""
    name, p, metric_params = state.metric_arguments
    if not isinstance(name, str):
        raise ValueError(
            "An index whose metric is a function cannot be saved, since the file contains no code. "
            "Use a named metric, or pickle the index"
        )
    metric_params = {key: np.asarray(value, np.float64) for key, value in metric_params.items() if value is not None}
    metric_params |= {} if p is None or "p" in metric_params else {"p": np.asarray(p, np.float64)}
    mapping = state.metric.mapping if state.segments else None  # An empty index's mapping would leak removed rows.
    with open_atomic(path) as file:
        writer = ContainerWriter(file)
        content = {
            "metric": name,
            "metric_params": {
                key: {"array": writer.write_array(value.ravel()), "shape": value.shape}
                for key, value in metric_params.items()
            },
            "columns": state.column_count,
            "sparse": state.is_sparse,
            "recall": state.recall and state.recall.target,
            "next": state.next_row_number,
            "row_bytes": state.row_bytes,
            "segments": [_write_segment(writer, segment, state.is_sparse) for segment in state.segments],
        }
        if isinstance(mapping, AffineMapping):
            content["linear"] = _write_arrays(writer, {"center": mapping.center, "matrix": mapping.matrix})
        writer.write_metadata(content)


def _write_arrays(writer: ContainerWriter, arrays: dict[str, Matrix]) -> dict[str, int]:
    return {key: writer.write_array(array) for key, array in arrays.items()}


def _write_segment(writer: ContainerWriter, segment: Segment, is_sparse: bool) -> dict[str, Any]:
    """Write the live rows of `segment`, and return its metadata entry."""
    live_indices, raw_rows = np.flatnonzero(segment.is_live), segment.rows
    entry: dict[str, Any] = {"rows": len(live_indices)}
    if segment.numbers[live_indices[-1]] != len(live_indices) - 1:
        entry["numbers"] = writer.write_array(segment.numbers[live_indices])
    if raw_rows is not None and is_sparse:
        sizes = np.diff(raw_rows.indptr)[live_indices]
        blocks = list(_iter_blocks(live_indices, int(sizes.mean())))
        return entry | {
            "starts": writer.write_array(np.append(0, np.cumsum(sizes, dtype=np.int64))),
            "indices": writer.write_blocks(raw_rows[block].indices.astype(np.int64) for block in blocks),
            "data": writer.write_blocks(raw_rows[block].data for block in blocks),
        }
    if raw_rows is not None:
        dtype = raw_rows.dtype if raw_rows.dtype in (np.uint8, np.float32) else np.float64
        entry["given"] = writer.write_blocks(
            raw_rows[block].astype(dtype) for block in _iter_blocks(live_indices, raw_rows.shape[1])
        )
    assert segment.engine is not None
    engine, engine_indices = _unwrap_engine(segment.engine, len(segment.numbers))
    distinct_indices, inverse = _factorize_indices(engine_indices[live_indices])
    if not np.array_equal(inverse, np.arange(len(live_indices))):
        entry["places"] = writer.write_array(inverse)
    return entry | _write_rows(writer, engine, distinct_indices) if len(distinct_indices) else entry


def _unwrap_engine(engine: Engine | None, row_count: int) -> tuple[Any, Ints]:
    """Return the inner engine that stores the distinct nonzero rows, and each row's index in it, or NO_ROW if zero."""
    if isinstance(engine, ZeroVectorEngine):
        indices, nonzero_indices = np.full(row_count, NO_ROW), np.delete(np.arange(row_count), engine.zero_indices)
        inner_engine, indices[nonzero_indices] = _unwrap_engine(engine.engine, len(nonzero_indices))
        return inner_engine, indices
    indices = np.arange(row_count)
    if isinstance(engine, DeduplicatingEngine):
        indices[engine.members] = np.repeat(np.arange(len(engine.starts) - 1), np.diff(engine.starts))
        return engine.engine, indices
    return engine, indices


def _factorize_indices(indices: Ints) -> tuple[Ints, Ints]:
    """Return the distinct `indices` in order of first occurrence, and the inverse mapping, which preserves NO_ROW."""
    is_valid = indices != NO_ROW
    distinct, first_occurrences, sorted_inverse = np.unique(indices[is_valid], return_index=True, return_inverse=True)
    order, inverse = np.argsort(first_occurrences, kind="stable"), indices.copy()
    inverse[is_valid] = np.argsort(order, kind="stable")[sorted_inverse]
    return distinct[order], inverse


def _write_rows(writer: ContainerWriter, engine: Any, indices: Ints) -> dict[str, Any]:
    """Write the rows `indices` of `engine`, with their scaling and inverted lists, and return the array IDs."""
    get_rows = _create_row_getter(engine)
    entry = {"values": writer.write_blocks(map(get_rows, _iter_blocks(indices, get_rows(indices[:1]).shape[1])))}
    if isinstance(rows := getattr(engine, "rows", None), ScaledMatrix) and len(rows.factors):
        entry |= _write_arrays(writer, {"shifts": rows.shifts[indices], "factors": rows.factors[indices]})
    if isinstance(engine, IVFEngine | LazyIVFEngine):
        centroids, variances, list_ids = _subset_lists(engine.lists, engine.rows, indices)
        arrays = {"centroids": centroids, "variances": variances, "lists": list_ids.astype(np.int64)}
        entry |= _write_arrays(writer, arrays)
    return entry


def _subset_lists(lists: InvertedLists, rows: ScaledMatrix, indices: Ints) -> InvertedLists:
    """Restrict `lists` to the rows `indices`. A list that lost a row gets a new centroid: the old may be that row."""
    retained_ids, list_ids, sizes = np.unique(lists.list_ids[indices], return_inverse=True, return_counts=True)
    centroids, variances = lists.centroids[retained_ids], lists.variances[retained_ids]
    members = np.split(indices[np.argsort(list_ids, kind="stable")], sizes.cumsum()[:-1])
    for list_id in np.flatnonzero(sizes < np.bincount(lists.list_ids)[retained_ids]):
        sample = gather_rows(rows, members[list_id][:: sizes[list_id] // MAX_CENTROID_ROWS + 1])
        centroids[list_id], variances[list_id] = sample.mean(axis=0), sample.var(axis=0).sum()
    return InvertedLists(centroids, variances, list_ids.astype(np.uint16))


def _create_row_getter(engine: Any) -> Callable[[Ints], Matrix]:
    """Return a function from row indices in `engine` to those rows, in its storage dtype."""
    from nearkin.search.engines.binary import BinaryEngine
    from nearkin.search.engines.nan_euclidean import NanEuclideanEngine

    if isinstance(engine, TreeEngine):
        tree_positions = np.empty(engine.row_count, np.int32)
        tree_positions[engine.tree.order[: engine.row_count]] = np.arange(engine.row_count)
        return lambda indices: engine.tree.values[:, tree_positions[indices]].T
    if isinstance(engine, BinaryEngine):
        return engine.unpack_rows
    if isinstance(engine, NanEuclideanEngine):
        return lambda indices: engine.strips.get_values(indices, slice(None))
    values = engine.rows.values if isinstance(engine.rows, ScaledMatrix) else engine.rows
    return lambda indices: values[indices]


def _iter_blocks(indices: Ints, column_count: int) -> Iterator[Ints]:
    return iter_batches(indices, BLOCK_VALUES // (column_count + 1) + 1)


def read_index(path: Path, requested_engine: str, thread_count: int) -> IndexState:
    """Read and validate the index file at `path`, and build an engine for each segment."""
    with path.open("rb") as file:
        try:
            state, dense_segments = _read_state(ContainerReader(file, thread_count), thread_count)
        except NewerFormatError as error:
            raise ValueError(f"{path} {error}. Upgrade nearkin.") from None
        except MemoryError as error:
            raise ValueError(f"{path} is damaged, or needs more memory than is available ({error}).") from None
        except _CORRUPTION_ERRORS as error:
            raise ValueError(f"{path} is not a nearkin index, or is damaged ({error}). Rebuild the index.") from None
    segments = [
        segment._replace(
            engine=build_engine(segment.rows, state.metric, requested_engine, thread_count)
            if state.is_sparse
            else _restore_dense_engine(dense_segment, state, requested_engine, thread_count)
        )
        for segment, dense_segment in zip(state.segments, dense_segments, strict=True)
    ]
    return state._replace(segments=segments)


def _read_state(reader: ContainerReader, thread_count: int) -> tuple[IndexState, list[_DenseSegment]]:
    """Return the validated state, whose segments have no engines yet, and the dense rows of each segment."""
    content = reader.content
    column_count, next_row_number, is_sparse, entries = (
        content[key] for key in ("columns", "next", "sparse", "segments")
    )
    row_counts = [entry["rows"] for entry in entries]
    sizes = column_count, next_row_number, *row_counts
    check_format(all(type(size) is int and 0 < size < 2**62 for size in sizes), "a size is invalid")
    check_format(type(is_sparse) is bool and sum(row_counts) <= min(MAX_ROWS, next_row_number), "too many rows")
    check_format(0 <= content["row_bytes"] <= 16 * column_count, "'row_bytes' is out of range")
    metric_params = {
        key: reader.get_array(entry["array"], "float64", (None,), np.inf).reshape(entry["shape"]).copy()[()]
        for key, entry in content["metric_params"].items()
    }
    metric_arguments = content["metric"], None, metric_params
    metric, coordinate_count = _read_metric(reader, metric_arguments, column_count, is_sparse)
    segments, dense_segments, last_number = [], list[_DenseSegment](), -1
    for entry, row_count in zip(entries, row_counts, strict=True):
        shape = row_count, column_count
        if is_sparse:
            raw_rows = _read_sparse_rows(reader, entry, shape, thread_count)
            dense_segments.append((None, None))
        else:
            raw_rows = reader.get_array(entry["given"], ROW_DTYPES, shape) if metric.is_fitted else None
            dense_segments.append(_read_dense_rows(reader, entry, metric, coordinate_count, thread_count))
        if "numbers" in entry:
            numbers = reader.get_array(entry["numbers"], "int64", (row_count,)).copy()
        else:
            numbers = np.arange(row_count)
        is_ascending = last_number < numbers[0] and numbers[-1] < next_row_number and (numbers[:-1] < numbers[1:]).all()
        check_format(is_ascending, "the row numbers are out of order")
        segments.append(Segment.from_rows(numbers, None, raw_rows))
        last_number = numbers[-1]
    state = IndexState(
        metric_arguments=metric_arguments,
        metric=metric,
        column_count=column_count,
        is_sparse=is_sparse,
        next_row_number=next_row_number,
        row_bytes=float(content["row_bytes"]),
        recall=Recall(target_recall) if (target_recall := check_recall(content["recall"])) < 1 else None,
        segments=segments,
    )
    return state, dense_segments


def _read_metric(
    reader: ContainerReader, metric_arguments: tuple[Any, None, Any], column_count: int, is_sparse: bool
) -> tuple[Metric, int]:
    """Return the metric and its coordinate count."""
    content = reader.content
    if "linear" in content:  # This validates `column_count` first, since fitting takes quadratic time and memory.
        center = reader.get_array(content["linear"]["center"], "float64", (column_count,), UNBOUNDED)
    metric = resolve_metric(*metric_arguments, create_zero_row(column_count, is_sparse))
    if not (metric.is_fitted and content["segments"]):
        return metric, metric.record.coordinate_count or column_count
    # The mapping is loaded instead of refitted, since another machine's LAPACK may round differently.
    shape = (column_count,) if metric.record.has_diagonal_mapping else (column_count, None)
    matrix = reader.get_array(content["linear"]["matrix"], "float64", shape, UNBOUNDED)
    check_format(matrix.size, "the metric's matrix is empty")
    return replace(metric, mapping=AffineMapping(center.copy(), matrix.copy())), matrix.shape[-1]


def _read_sparse_rows(
    reader: ContainerReader, entry: dict[str, Any], shape: tuple[int, int], thread_count: int
) -> Matrix:
    from scipy.sparse import csr_array

    data = reader.get_array(entry["data"], "float64", (None,))
    indptr = reader.get_array(entry["starts"], "int64", (None,))
    is_valid = indptr[0] == 0 and indptr[-1] == len(data) and (indptr[:-1] <= indptr[1:]).all()
    check_format(is_valid, "'starts' is not a valid CSR index pointer")
    indices = reader.get_array(entry["indices"], "int64", data.shape)
    return as_matrix(csr_array((data, indices, indptr), shape), "rows", thread_count)


def _read_dense_rows(
    reader: ContainerReader, entry: dict[str, Any], metric: Metric, coordinate_count: int, thread_count: int
) -> _DenseSegment:
    inverse, row_count = None, entry["rows"]
    if "places" in entry:
        inverse = reader.get_array(entry["places"], "int64", (row_count,), row_count)
        running_max = np.maximum.accumulate(np.append(NO_ROW, inverse))
        check_format(inverse.min() >= (NO_ROW if metric.is_directional else 0), "'places' has a negative index")
        check_format((np.diff(running_max) <= 1).all(), "'places' is out of order")
        row_count = int(running_max[-1]) + 1
    if not row_count:
        return None, inverse
    limit = np.inf if metric.allows_nan else MAX_VALUE
    values = reader.get_array(entry["values"], ROW_DTYPES, (row_count, coordinate_count), limit)
    if metric.allows_nan:
        as_matrix(values, "rows", thread_count, allow_nan=True)
    lists = _read_lists(reader, entry, row_count, coordinate_count) if "lists" in entry else None
    if "factors" not in entry:
        return SavedRows(ScaledMatrix(values), lists), inverse
    check_format(metric.is_directional and metric.mapping, "the metric does not use 'factors'")
    shifts, factors = (
        reader.get_array(entry[key], "float64", (row_count,), UNBOUNDED) for key in ("shifts", "factors")
    )
    rows = ScaledMatrix(values, shifts, factors)
    max_value, max_shift, max_factor = (reader.max_magnitudes[entry[key]] for key in ("values", "shifts", "factors"))
    if (max_value + max_shift) * max_factor > MAX_VALUE:
        with np.errstate(over="ignore", invalid="ignore"):
            for indices in iter_index_batches(row_count, 1024):
                check_format(np.abs(gather_rows(rows, indices)).max() <= MAX_VALUE, "a factor is out of range")
    return SavedRows(rows, lists), inverse


def _read_lists(reader: ContainerReader, entry: dict[str, Any], row_count: int, coordinate_count: int) -> InvertedLists:
    centroids = reader.get_array(entry["centroids"], "float64", (None, coordinate_count), 2 * MAX_VALUE)
    variances = reader.get_array(entry["variances"], "float64", (len(centroids),), UNBOUNDED)
    list_ids = reader.get_array(entry["lists"], "int64", (row_count,), min(len(centroids), MAX_NLIST) - 1)
    check_format(list_ids.min() >= 0 and np.bincount(list_ids, minlength=len(centroids)).all(), "a list is empty")
    check_format(variances.min() >= 0, "a list has a negative variance")
    return InvertedLists(centroids.copy(), variances.copy(), list_ids.astype(np.uint16))


def _restore_dense_engine(
    dense_segment: _DenseSegment, state: IndexState, requested_engine: str, thread_count: int
) -> Engine:
    """Build an engine on `dense_segment`, wrapped to handle its duplicates and zero vectors."""
    (saved, inverse), metric, engine = dense_segment, state.metric, None
    if saved is not None:
        engine_metric = metric if len(saved.rows.factors) else replace(metric, mapping=None)
        engine = restore_engine(saved, engine_metric, requested_engine, thread_count, state.recall)
        if inverse is not None and len(group_ids := inverse[inverse != NO_ROW]) > len(saved.rows.values):
            starts = np.append(0, np.cumsum(np.bincount(group_ids)))
            engine = DeduplicatingEngine(
                engine, DuplicateGroups(group_ids, starts, np.argsort(group_ids, kind="stable"))
            )
    if metric.is_directional:
        is_zero = np.zeros(0, bool) if inverse is None else inverse == NO_ROW
        return ZeroVectorEngine(engine, is_zero, create_zero_row(state.column_count, sparse=False))
    assert engine is not None
    return engine
