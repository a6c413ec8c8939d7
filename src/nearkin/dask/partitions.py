"""Convert Dask collections, and rows on the client, into the inputs of tasks.

Queries are split into batches of bounded size. Each training partition is aligned by position with its targets and
weights (`LabeledPartition`), sampled for tuning, and parsed into `ShardData`.
"""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.array.utils import meta_from_array
from dask.dataframe.utils import make_meta
from dask.delayed import Delayed, delayed
from dask.optimization import cull
from distributed import default_client

from nearkin.estimators._validation import (
    get_missing_target_mask,
    parse_text_target,
    validate_sample_weight,
    validate_target,
)
from nearkin.model.metadata import RowMetadata, is_default_index
from nearkin.preprocessing.column_names import find_column
from nearkin.preprocessing.column_types.feature import get_feature_columns
from nearkin.preprocessing.dataframes import read_query_dataset, read_training_ids, to_target_array
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.row_ids import to_id_array
from nearkin.preprocessing.schema_inference import ColumnOverrides
from nearkin.preprocessing.target import Target, concatenate_targets
from nearkin.search.validation import is_sparse

# The number of query values and neighbors per batch. Larger batches amortize the task overhead, but take more memory.
MAX_BATCH_VALUES = 1 << 21

# Smaller batches are not worth distributing.
MIN_BATCH_QUERIES = 256

# A list or an array of numbers, as Python and NumPy convert it to a string.
_STRINGIFIED_VECTOR = re.compile(r"\[\s*(?:(?:np\.\w+\()?[-+\d.][-+\d.e]*\)?(?:[,\s]+|(?=\]))){2,}\]")


class Chunk(NamedTuple):
    """Lazy consecutive rows: a training partition or a batch of queries."""

    data: Delayed
    size: int


def to_blocks(collection: Any) -> list[Delayed]:
    """Return each row chunk or partition of `collection`, with all its columns."""
    if not isinstance(collection, da.Array):
        return list(collection.to_delayed())
    if collection.ndim > 1 and len(collection.chunks[1]) > 1:
        collection = collection.rechunk({1: -1})
    return list(collection.to_delayed().ravel())


def _zip_partitions(frame: Any, *series_list: Any) -> list[Delayed]:
    """Return a lazy tuple per partition of `frame` and `series_list`, such that their shared tasks run once.

    Dask's own joins align rows by index. Its optimizer skips unused columns, but it also merges narrow partitions,
    which keeps the collections aligned only if they come from the same partitions of the same source.
    """
    if all(_find_root_tasks(series) == _find_root_tasks(frame) for series in series_list):
        others = (series.clear_divisions() for series in series_list)
        options = {"meta": make_meta(frame), "enforce_metadata": False}
        return to_blocks(frame.clear_divisions().map_partitions(lambda *blocks: blocks, *others, **options))
    blocks = (collection.to_delayed(optimize_graph=False) for collection in (frame, *series_list))
    return [*map(delayed, zip(*blocks, strict=True))]


def _find_root_tasks(collection: Any) -> list[set[Any]]:
    """Return the tasks with no dependencies from which the first and the last partition of `collection` derive."""
    graph, keys = dict(collection.__dask_graph__()), collection.__dask_keys__()
    return [{task for task, inputs in cull(graph, [keys[index]])[1].items() if not inputs} for index in (0, -1)]


def _compute_block_sizes(collection: Any, blocks: Sequence[Delayed]) -> list[int]:
    if isinstance(collection, da.Array) and not np.isnan(collection.shape[0]):
        return list(collection.chunks[0])
    return list(dask.compute(*map(delayed(len), blocks)))


def make_batches(queries: Any, values_per_query: int, tasks_per_batch: int = 1) -> list[Chunk]:
    """Split `queries`, in order, into batches within `MAX_BATCH_VALUES`, and enough of them to occupy all threads."""
    if dask.is_dask_collection(queries):
        blocks = to_blocks(queries)
        chunks = [*map(Chunk, blocks, _compute_block_sizes(queries, blocks), strict=True)]
        return split_chunks(chunks, values_per_query, tasks_per_batch)
    query_count = len(queries) if isinstance(queries, list | tuple) else queries.shape[0]
    (ranges,) = _plan_batches([query_count], values_per_query, tasks_per_batch)
    return [Chunk(to_task(_slice_rows(queries, start, stop)), stop - start) for start, stop in ranges]


def split_chunks(chunks: Sequence[Chunk], values_per_query: int, tasks_per_batch: int = 1) -> list[Chunk]:
    """Split `chunks` of queries into batches, as `make_batches` does."""
    ranges_by_chunk = _plan_batches([chunk.size for chunk in chunks], values_per_query, tasks_per_batch)
    return [
        Chunk(delayed(_slice_rows)(chunk.data, start, stop), stop - start)
        for chunk, ranges in zip(chunks, ranges_by_chunk, strict=True)
        for start, stop in ranges
    ]


def _plan_batches(sizes: Sequence[int], values_per_query: int, tasks_per_batch: int) -> list[list[tuple[int, int]]]:
    """Return the (start, stop) of the batches of each chunk, given the chunks' `sizes`."""
    balanced_size = max(-(-sum(sizes) * tasks_per_batch // (2 * _count_cluster_threads())), MIN_BATCH_QUERIES)
    batch_size = max(min(MAX_BATCH_VALUES // values_per_query, balanced_size), 1)
    return [[(start, min(start + batch_size, size)) for start in range(0, size, batch_size)] for size in sizes]


def _slice_rows(block: Any, start: int, stop: int) -> Any:
    return getattr(block, "iloc", block)[start:stop]


def to_task(value: Any) -> Delayed:
    """Wrap `value` in a task. The scheduler stores it, so it survives the loss of any worker."""
    return delayed(value, traverse=False, pure=False)


def compute_in_groups(tasks: Iterator[Delayed]) -> list[Any]:
    """Compute `tasks` a few per thread at a time, because the client's queries pass through the scheduler's memory."""
    results: list[Any] = []
    while group := list(islice(tasks, 8 * _count_cluster_threads())):
        results += call_without_graph_warning(dask.compute, *group)
    return results


def call_without_graph_warning(submit: Callable[..., Any], *tasks: Any) -> Any:
    """Return `submit(*tasks)` without Dask's advice to scatter large values, which would be lost with their worker."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return submit(*tasks)


def _count_cluster_threads() -> int:
    try:
        return max(sum(default_client().nthreads().values()), 1)
    except ValueError:  # There is no client, so Dask uses a local scheduler.
        return int(dask.system.CPU_COUNT)


def get_worker_addresses() -> list[str]:
    """Return the sorted addresses of the workers, or an empty list for a local scheduler."""
    try:
        return sorted(default_client().nthreads())
    except ValueError:
        return []


def concatenate_blocks(
    blocks: Sequence[Delayed], sizes: Sequence[float], row_shape: tuple[int, ...], dtype: Any
) -> da.Array:
    """Return a Dask array of `blocks`, where block i has the shape `(sizes[i], *row_shape)`."""
    arrays = [da.from_delayed(block, (size, *row_shape), dtype) for block, size in zip(blocks, sizes, strict=True)]
    return da.concatenate(arrays) if arrays else da.empty((0, *row_shape), dtype=dtype)


@dataclass(frozen=True, eq=False, kw_only=True)
class ShardData:
    """Parsed training rows, with all that is needed to index, explain and save them."""

    dataset: Dataset
    target: Target  # It has the sample weights, but not the class weights.
    metadata: RowMetadata  # Its row numbers are global, over all partitions.
    has_custom_ids: bool = False  # Whether the IDs are more than a row counter.

    def __len__(self) -> int:
        return len(self.dataset)

    def __sizeof__(self) -> int:
        """Return the approximate bytes of the values, the texts and embeddings, and the per-row metadata."""
        item_bytes = sum(sum(map(len, column.items)) for column in get_feature_columns(self.dataset).values())
        return int(self.dataset.values.nbytes + item_bytes + 32 * len(self))

    def subset_and_prune(self, row_indices: np.ndarray) -> ShardData:
        """Return the rows `row_indices`, without the texts and embeddings of the other rows."""
        dataset, target = self.dataset.subset_and_prune(row_indices), self.target.take(row_indices)
        return replace(self, dataset=dataset, target=target, metadata=self.metadata.select_rows(row_indices))


def merge_shard_data(reference: Dataset, *parts: ShardData) -> ShardData:
    """Return the union of `parts`, sorted by row number. All were parsed with the schema of `reference`.

    Each partition assigns its own codes to new texts and embeddings, so those are encoded again.
    """
    row_numbers, first_indices = np.unique(np.concatenate([part.metadata.numbers for part in parts]), return_index=True)
    values, schema = np.concatenate([part.dataset.values for part in parts]), [*reference.schema]
    for index, column in get_feature_columns(reference).items():
        items_by_part = (
            get_feature_columns(part.dataset)[index].decode_items(part.dataset.values[:, index]) for part in parts
        )
        values[:, index], extended = column.encode_items([item for items in items_by_part for item in items])
        schema[index] = extended.with_items(extended.items)
    if ids := parts[0].metadata.ids:
        id_values = [value for part in parts if part.metadata.ids for value in part.metadata.ids.values.tolist()]
        ids = ids._replace(values=to_id_array(id_values)).take(first_indices)
    return ShardData(
        dataset=replace(reference, schema=tuple(schema), values=values[first_indices]),
        target=concatenate_targets([part.target for part in parts]).take(first_indices),
        metadata=RowMetadata(row_numbers, max(part.metadata.input_row_count for part in parts), ids=ids),
    )


class LabeledPartition(NamedTuple):
    """One unparsed partition of the training rows, with its targets and weights."""

    X: Any
    y: Any
    weights: np.ndarray | None
    start: int  # The global number of its first row.

    @property
    def has_positive_weight(self) -> np.ndarray:
        return np.ones(len(self.y), bool) if self.weights is None else self.weights > 0


def align_partitions(X: Any, y: Any, sample_weight: Any) -> list[Chunk]:
    """Return a lazy `LabeledPartition` per nonempty partition of `X`, with `y` and `sample_weight` by position."""
    if is_sparse(meta_from_array(X) if isinstance(X, da.Array) else X):
        raise ValueError("X is sparse, but the Dask estimators accept no sparse rows. Use nearkin's local estimators.")
    if not isinstance(X, da.Array | dd.DataFrame):
        raise ValueError("X must be a Dask array or data frame. For rows in memory, use nearkin's local estimators.")
    arguments = {"y": y} if sample_weight is None else {"y": y, "sample_weight": sample_weight}
    column_names = {
        key: value for key, value in arguments.items() if (np.isscalar(y) if key == "y" else isinstance(value, str))
    }
    for key, name in column_names.items():
        if name not in getattr(X, "columns", ()):
            raise ValueError(f"{key}={name!r} must name a column, but X has no column {name!r}.")
    related_series = {key: value for key, value in arguments.items() if _shares_source(X, value)}
    blocks, sizes, aligned = _read_jointly(X, related_series)
    if not sum(sizes):
        raise ValueError("X is empty: it needs at least one row and one column.")
    for key in arguments.keys() - column_names.keys() - aligned.keys():
        aligned[key] = _rechunk_argument(sizes, key, arguments[key])
    starts, build = np.cumsum([0, *sizes]).tolist(), delayed(_build_labeled_partition)
    return [
        Chunk(build(block, starts[index], column_names, {key: aligned[key][index] for key in aligned}), sizes[index])
        for index, block in enumerate(blocks)
        if sizes[index]
    ]


def count_weighted_rows(partitions: list[Chunk]) -> int:
    """Count the rows of `partitions` that have a positive weight, and raise ValueError if there is none."""
    if not (row_count := int(sum(dask.compute(*(chunk.data.has_positive_weight.sum() for chunk in partitions))))):
        raise ValueError("Every sample_weight is zero. At least one row must have a positive weight.")
    return row_count


def _shares_source(X: Any, series: Any) -> bool:
    """Return whether `X` and `series` derive from the same data frame, so that their partitions may be aligned."""
    if not (isinstance(X, dd.DataFrame) and isinstance(series, dd.Series) and X.npartitions == series.npartitions):
        return False
    return not set(X.__dask_graph__()).isdisjoint(series.__dask_graph__())


def _read_jointly(X: Any, series: dict[str, Any]) -> tuple[list[Delayed], list[int], dict[str, list[Delayed]]]:
    """Return the partitions of `X`, their sizes, and the partitions of each of `series` if all sizes match.

    Collections from the same data frame are read in one task, since its row order may differ between reads.
    """
    if series:
        blocks = _zip_partitions(X, *series.values())
        all_lengths = dask.compute(*(delayed(_get_lengths)(block) for block in blocks))
        if any(map(max, all_lengths)) and all(min(lengths) == max(lengths) for lengths in all_lengths):
            aligned = {key: [block[index] for block in blocks] for index, key in enumerate(series, 1)}
            return [block[0] for block in blocks], [lengths[0] for lengths in all_lengths], aligned
    blocks = to_blocks(X)
    return blocks, _compute_block_sizes(X, blocks), {}


def _get_lengths(blocks: Sequence[Any]) -> list[int]:
    return [*map(len, blocks)]


def _rechunk_argument(sizes: list[int], name: str, values: Any) -> list[Delayed]:
    """Split `values`, which is the argument `name` of `fit` or `score`, into blocks of `sizes` rows."""
    if np.isscalar(values):
        values = da.full(sum(sizes), values, chunks=(tuple(sizes),))
    values = values.optimize().to_dask_array(lengths=True) if isinstance(values, dd.Series) else values
    values = values if isinstance(values, da.Array) else da.from_array(np.asarray(values), -1)
    values = values.copy().compute_chunk_sizes() if np.isnan(values.size) else values
    if values.shape != (sum(sizes),):
        noun = "target" if name == "y" else "weight"
        raise ValueError(f"X has {sum(sizes)} rows but {name} has shape {values.shape}. Give one {noun} for each row.")
    return to_blocks(values.rechunk((tuple(sizes),)))


def _build_labeled_partition(
    X: Any, start: int, column_names: dict[str, Any], arguments: dict[str, Any]
) -> LabeledPartition:
    """Take "y" and "sample_weight" from `arguments`, or from the columns of `X` that `column_names` maps them to."""
    arguments = arguments | {key: X[name] for key, name in column_names.items()}
    try:
        weights = validate_sample_weight(arguments.get("sample_weight"), len(X), allow_all_zero=True)
    except TypeError, ValueError:
        raise ValueError(
            f"sample_weight must be finite numbers, and none negative. See rows {start:,} to {start + len(X) - 1:,}."
        ) from None
    X = X.drop(columns=[*column_names.values()]) if column_names else X
    return LabeledPartition(X=X, y=arguments["y"], weights=weights, start=start)


def sample_partitions(partitions: list[Chunk], fraction: float) -> tuple[Any, Any, np.ndarray | None]:
    """Return X, y and the weights for a random `fraction` of the rows of `partitions` that have a positive weight."""
    tasks = (delayed(_sample_partition)(chunk.data, fraction, seed) for seed, chunk in enumerate(partitions))
    X, y, weights = map(_concatenate_parts, zip(*dask.compute(*tasks), strict=True))
    # The sample may lack a rare label that is not a boolean, so all partitions must confirm it.
    checks = (delayed(_are_stringified_booleans)(chunk.data.y) for chunk in partitions)
    if _are_stringified_booleans(y) and (fraction >= 1 or all(dask.compute(*checks))):
        y = _restore_booleans(y)
    return X, y, weights


def _sample_partition(partition: LabeledPartition, fraction: float, seed: int) -> list[Any]:
    is_sampled = np.random.default_rng(seed).random(len(partition.y)) < fraction
    rows, fields = np.flatnonzero(is_sampled & partition.has_positive_weight), partition[:3]
    return [None if field is None else getattr(field, "iloc", field)[rows] for field in fields]


def _are_stringified_booleans(y: Any) -> bool:
    """Return whether `y` is what Dask's `dataframe.convert-string` makes of booleans with missing values."""
    is_converted = isinstance(y.dtype, pd.StringDtype) and y.dtype.na_value is pd.NA
    return is_converted and bool(y.dropna().isin(["True", "False"]).all())


def _restore_booleans(y: pd.Series) -> pd.Series:
    return (y == "True").astype(object).where(y.notna(), None)


def restore_labels(y: Any, classes: np.ndarray | None) -> Any:
    """Convert `y` back to booleans if the model's `classes` are booleans and Dask converted `y` to strings."""
    is_boolean = classes is not None and classes.dtype == bool
    return _restore_booleans(y) if is_boolean and isinstance(y, pd.Series) and _are_stringified_booleans(y) else y


def gather_scoring_inputs(partitions: list[Chunk], predictions: list[Delayed]) -> list[Any]:
    """Return `predictions`, and the targets and weights of `partitions`. One read keeps all three aligned."""
    tasks = predictions, [chunk.data.y for chunk in partitions], [chunk.data.weights for chunk in partitions]
    y_pred, y_true, weights = map(_concatenate_parts, dask.compute(*tasks))
    return [y_pred, restore_labels(y_true, y_pred), weights]


def _concatenate_parts(parts: Any) -> Any:
    """Concatenate `parts`, which are arrays, series or data frames. Return None if they are None."""
    if parts[0] is None:
        return None
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    result = pd.concat(parts, ignore_index=True)
    if result.ndim == 1:
        return result
    # pandas drops the categorical dtype if the partitions have different categories.
    return result.astype(
        {name: "category" for name, dtype in parts[0].dtypes.items() if dtype == "category" != result[name].dtype}
    )


def reject_stringified_vectors(X: Any, overrides: ColumnOverrides) -> None:
    """Raise ValueError if a column of `X` holds vectors as strings, unless `overrides` sets its type or ignores it.

    By default Dask converts Python objects to strings, which loses digits and the middle of a long array.
    """
    if not isinstance(X, pd.DataFrame):
        return
    names = tuple(map(str, X.columns))
    exempt = {find_column(name, names) for name in (*overrides.ignore, *overrides.categorical, *overrides.text)}
    for index, (name, column) in enumerate(X.items()):
        values = column.dropna()[:100] if isinstance(column.dtype, pd.StringDtype) and index not in exempt else ()
        if len(values) and all(map(_STRINGIFIED_VECTOR.fullmatch, values)):
            raise ValueError(
                f"The column {name!r} holds lists of numbers as text, to which Dask converts embeddings by default. "
                'Call dask.config.set({"dataframe.convert-string": False}) before creating the data frame. If the '
                "column is text, list it in `text` or `categorical`."
            )


def parse_partition(
    estimator: Any, sample_target: Target, reference: Dataset, partition: LabeledPartition
) -> ShardData | None:
    """Parse the rows of `partition` that have a target and a positive weight, or return None if there is none.

    `reference` gives the schema. `sample_target` gives the number format, and its classes help to decide whether "NA"
    is a label.
    """
    (X, y, weights, start), classes = partition, sample_target.classes
    y, _ = parse_text_target(estimator, restore_labels(y, classes), sample_target)
    labels = to_target_array(y) if classes is None else np.append(to_target_array(y), classes)
    rows = np.flatnonzero(~get_missing_target_mask(labels)[: len(y)] & partition.has_positive_weight)
    if not len(rows):
        return None
    target = validate_target(estimator, y, len(y), rows if len(rows) < len(y) else None)
    target = replace(target, name=sample_target.name, format=sample_target.format, unit=sample_target.unit)
    ids = read_training_ids(X, reference)
    return ShardData(
        dataset=read_query_dataset(X, reference).take(rows),
        target=replace(target, sample_weights=None if weights is None else weights[rows]),
        metadata=RowMetadata(start + rows, start + len(y), ids=ids and ids.take(rows)),
        has_custom_ids=ids is not None and not is_default_index(ids, start),
    )
