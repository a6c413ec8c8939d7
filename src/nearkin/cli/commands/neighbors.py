"""`nearkin neighbors`: list the nearest rows of a table, or of a model under its learned distance."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from nearkin._logging import format_list, truncate_text
from nearkin.cli.input import build_row_metadata, read_query_ids, read_table_ids
from nearkin.cli.output import check_table_output, get_label_columns, open_model, write_output
from nearkin.cli.terminal import print_renderables, print_schema, print_stderr
from nearkin.inspection.column_profile import build_id_series, build_result_frame, format_series
from nearkin.inspection.explanation_view import create_text_table, to_plain_text
from nearkin.io.queries import iter_queries, read_query_names
from nearkin.io.read import FileOptions, read_file_table
from nearkin.model.ensemble import MAX_BATCH_VALUES, Model, get_table_index
from nearkin.model.member import check_choice
from nearkin.model.metadata import RowMetadata
from nearkin.model.serialization.read import is_model_file
from nearkin.neighbors.table_index import TableIndex, build_table_index
from nearkin.preprocessing.column_names import find_column, is_id_name, match_names
from nearkin.preprocessing.column_types import TextColumn
from nearkin.preprocessing.column_types.geo import EARTH_RADIUS_KILOMETERS, find_location_columns
from nearkin.preprocessing.column_types.numeric import NumericEncoder
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.encoder import Points
from nearkin.preprocessing.row_ids import RowIds, select_id_column
from nearkin.preprocessing.scaling import SCALES
from nearkin.preprocessing.schema_inference import NAMES_OR_CODES_REASON, ROW_ID_REASON, ColumnOverrides, fit_dataset

# Larger batches amortize the cost of each search and write, but use more memory.
NEIGHBORS_PER_BATCH = 1 << 20

DEFAULT_K = 10

# The number of a neighbor's leading columns that a terminal shows by default. More would not fit on a line.
PREVIEW_COLUMN_COUNT = 5


class SearchOptions(NamedTuple):
    """The options that define the search. None, or 0 for `k`, selects the default."""

    k: int
    radius: float | None
    recall: float | None
    metric: str | None
    p: float | None
    scale: str | None


class ColumnSelection(NamedTuple):
    """The neighbor's columns to include in the output."""

    include_all: bool | None  # --cells/--no-cells
    requested_names: Sequence[str]  # --show

    def select_names(self, available_names: Sequence[str], is_terminal: bool) -> Sequence[str]:
        if self.requested_names and not self.include_all:
            return [available_names[find_column(name, available_names)] for name in self.requested_names]
        if self.include_all is None and is_terminal:
            return available_names[:PREVIEW_COLUMN_COUNT]
        return available_names if self.include_all else []


class SearchTable(NamedTuple):
    """An index over the rows to search, with their metadata and the values to display."""

    table_index: TableIndex
    metadata: RowMetadata
    display_columns: Mapping[str, pl.Series]
    target_index: int | None = None
    distance_factor: float = 1.0  # Converts the metric's distances to the unit of --radius and of the output.


class _HaversineIndex(TableIndex):
    """An index whose points are the latitude and longitude in radians."""

    def encode_points(self, queries: Dataset) -> Points:
        degrees = queries.values[:, find_location_columns(queries)[0]]
        if np.isnan(degrees).any():
            raise ValueError("A row has no latitude or no longitude. --place requires both in every row.")
        return Points(np.radians(degrees))


def run_neighbors(
    source_path: Path,
    queries_path: Path | None,
    row: str | None,
    search: SearchOptions,
    selection: ColumnSelection,
    output_path: Path | None,
    overrides: ColumnOverrides,
    file_options: FileOptions,
) -> None:
    """Search the model or table at `source_path`. Without `queries_path` or `row`, each of its rows is a query."""
    if queries_path is not None and row is not None:
        raise ValueError("Give either QUERIES or --row, not both.")
    if search.k and search.radius is not None:
        raise ValueError("Give either --k or --radius, not both.")
    if search.radius is not None and not search.radius >= 0:
        raise ValueError(f"--radius must be 0 or more, not {search.radius:g}.")
    if search.recall is not None and not 0 < search.recall <= 1:
        raise ValueError(f"--recall must be above 0 and at most 1, such as 0.95, not {search.recall:g}.")
    if is_model_file(source_path):
        search_table = _build_model_search_table(open_model(source_path, output_path, queries_path), search, overrides)
    else:
        check_table_output(output_path, source_path, queries_path)
        search_table = _build_file_search_table(source_path, search, overrides, file_options, queries_path, row)
    search_table = search_table._replace(table_index=replace(search_table.table_index, recall=search.recall))
    dataset, ids, row_numbers = (
        search_table.table_index.dataset,
        search_table.metadata.ids,
        search_table.metadata.numbers,
    )
    is_self_query = queries_path is None and row is None
    search = search._replace(k=search.k or max(min(DEFAULT_K, len(dataset) - is_self_query), 1))
    is_terminal, previews = output_path is None and sys.stdout.isatty(), _build_text_previews(dataset)
    names = selection.select_names([*search_table.display_columns], is_terminal)
    selected = {name: search_table.display_columns[name] for name in names if ids is None or name != ids.name}
    neighbor_columns = _build_output_columns(
        "neighbor", row_numbers, ids, selected | previews if is_terminal else previews | selected
    )

    def iter_results() -> Iterator[pl.DataFrame]:
        if is_self_query:
            query_columns = _build_output_columns("query", row_numbers, ids, previews)
            yield _search_batch(search_table, None, search, query_columns, neighbor_columns)
            return
        # Points with more coordinates than this are stored as sparse.
        values_per_point = min(search_table.table_index.encoder.coordinate_count, max(len(dataset.schema), 1024))
        query_offset, batch_size = 0, max(min(NEIGHBORS_PER_BATCH // search.k, MAX_BATCH_VALUES // values_per_point), 1)
        for table, queries in iter_queries(
            dataset, search_table.target_index, queries_path, row, file_options, row_source="--row"
        ):
            query_ids = read_query_ids(table, dataset, None if ids is None else ids.name)
            query_numbers = query_offset + np.arange(len(queries))
            query_columns = _build_output_columns("query", query_numbers, query_ids, _build_text_previews(queries))
            for batch in (slice(start, start + batch_size) for start in range(0, len(queries), batch_size)):
                yield _search_batch(search_table, queries.take(batch), search, query_columns[batch], neighbor_columns)
            query_offset += len(queries)

    frames = (
        iter_results()
        if search.recall is None
        else _iter_with_recall_report(iter_results(), search_table.table_index, search)
    )
    if row is not None and is_terminal:
        _print_neighbor_table(pl.concat(frames), search_table.metadata)
        return
    label_columns = [
        f"{prefix} {name}" for name in ["id", *get_label_columns(dataset)] for prefix in ("query", "neighbor")
    ]
    write_output(frames, output_path, "neighbour", label_columns)


def _build_model_search_table(model: Model, search: SearchOptions, overrides: ColumnOverrides) -> SearchTable:
    if any(vars(overrides).values()) or (search.metric, search.p, search.scale) != (None, None, None):
        raise ValueError("A model has its own columns, scale and metric. To set those, give the table instead.")
    target, pairs = model.target, zip(model.dataset.schema, model.dataset.values.T, strict=True)
    features = {column.name: column.decode_values(values, values) for column, values in pairs}
    targets = pl.Series(target.values if target.classes is None else target.classes[target.values].tolist())
    return SearchTable(
        table_index=get_table_index(model),
        metadata=model.row_metadata,
        display_columns={target.name: targets} | features,
        target_index=target.column_index,
    )


def _build_file_search_table(
    data_path: Path,
    search: SearchOptions,
    overrides: ColumnOverrides,
    file_options: FileOptions,
    queries_path: Path | None,
    row: str | None,
) -> SearchTable:
    """Index the table at `data_path` on the columns that the queries have, and print the inferred settings."""
    table = read_file_table(data_path, file_options)
    if overrides.geo_columns:
        overrides = _restrict_to_location(overrides.resolve_names(table.names), table.names, search)
    scale = search.scale and check_choice("--scale", search.scale, SCALES)
    if scale is None and search.radius is not None:  # The user can only choose a radius in the original units.
        scale = "none"
    dataset = fit_dataset(table.parser, overrides, has_names=table.has_names, keep_constants=scale == "none")
    ids = read_table_ids(table, overrides, dataset)
    query_header = (
        read_query_names(table.names, queries_path, row, file_options, row_source="--row") if table.has_names else []
    )
    if omitted := _find_omitted_columns(dataset, query_header, overrides.resolve_names(table.names)):
        text_names = [
            name
            for name, reason in dataset.dropped_columns.items()
            if reason == NAMES_OR_CODES_REASON and name not in omitted
        ]
        overrides = replace(overrides, ignore=[*overrides.ignore, *omitted], text=[*overrides.text, *text_names])
        dataset = fit_dataset(table.parser, overrides, has_names=True, keep_constants=scale == "none")
        drop_reasons = {name: reason for name, reason in dataset.dropped_columns.items() if name not in omitted}
        dataset = replace(dataset, dropped_columns=drop_reasons)
        print_stderr(f"Not asked:  {format_list(omitted)}, which the queries lack")
    index = build_table_index(dataset, scale, search.metric or "euclidean", p=search.p)
    print_schema(replace(index.dataset, dropped_columns={}) if overrides.geo_columns else index.dataset, print_stderr)
    display_columns = {
        name: values for name, values in table.get_columns_by_name().items() if not values.dtype.is_nested()
    }
    search_table = SearchTable(index, build_row_metadata(table, ids), display_columns)
    if overrides.geo_columns:
        print_stderr("Distance:   kilometres along the Earth's surface; no other column counts")
        haversine_index = _HaversineIndex(
            dataset=index.dataset, encoder=index.encoder, scale="none", metric="haversine"
        )
        return search_table._replace(table_index=haversine_index, distance_factor=EARTH_RADIUS_KILOMETERS)
    if len(dataset.find_encoded_columns(NumericEncoder)) and search.scale is None:
        unscaled_text = f"none, so columns{' and --radius' * (search.radius is not None)} count in their own units"
        scale_text = unscaled_text if index.scale == "none" else "standard, so columns count in standard deviations"
        print_stderr(f"Scale:      {scale_text} (--scale changes it)")
    return search_table


def _find_omitted_columns(dataset: Dataset, query_header: Sequence[str], overrides: ColumnOverrides) -> list[str]:
    """Return the columns of `dataset` to exclude from the distance because `query_header` has only a subset.

    If `query_header` also has an unknown name, which may be a typo, return none, so that an absent column is an error.
    """
    matches = dict(zip(dataset.input_names, match_names(dataset.input_names, query_header), strict=True))
    unknown = [
        name for index, name in enumerate(query_header) if index not in matches.values() and not is_id_name(name)
    ]
    absent = [
        name for name, index in matches.items() if index is None and dataset.dropped_columns.get(name) != ROW_ID_REASON
    ]
    has_usable_column = any(
        index is not None and dataset.dropped_columns.get(name, NAMES_OR_CODES_REASON) == NAMES_OR_CODES_REASON
        for name, index in matches.items()
    )
    lacks_feature = not set(absent).isdisjoint(dataset.names)
    return (
        absent
        if has_usable_column and lacks_feature and not unknown and overrides.forced_columns.isdisjoint(absent)
        else []
    )


def _restrict_to_location(overrides: ColumnOverrides, names: Sequence[str], search: SearchOptions) -> ColumnOverrides:
    """Return overrides that ignore all `names` except the --place pair, and that keep the ID column."""
    is_compatible = search.metric in (None, "euclidean", "haversine") and search.scale in (None, "none")
    if len(overrides.geo_columns) > 1 or not is_compatible or search.p is not None:
        raise ValueError("--place uses great-circle distance. Give one --place, and no metric or scale.")
    ignored = [name for name in names if name not in overrides.geo_columns[0]]
    id_name = overrides.id or select_id_column(
        name for name in ignored if is_id_name(name) and name not in overrides.ignore
    )
    return ColumnOverrides(ignore=ignored, geo_columns=overrides.geo_columns, id=id_name)


def _build_text_previews(dataset: Dataset) -> dict[str, pl.Series]:
    """Return the truncated values of each text column of `dataset`."""
    return {
        column.name: pl.Series([text and truncate_text(text) for text in column.decode_items(values)], dtype=pl.String)
        for column, values in zip(dataset.schema, dataset.values.T, strict=True)
        if isinstance(column, TextColumn)
    }


def _build_output_columns(
    prefix: str, row_numbers: np.ndarray, ids: RowIds | None, columns: Mapping[str, pl.Series]
) -> pl.DataFrame:
    """Return the output columns for the queries or the neighbors. Rows are numbered from 1, without the header."""
    id_texts = ids and build_id_series(ids, np.arange(len(row_numbers))).cast(pl.String)
    prefixed_columns = [values.alias(f"{prefix} {name}") for name, values in columns.items()]
    return build_result_frame({prefix: row_numbers + 1, f"{prefix} id": id_texts}, prefixed_columns)


def _search_batch(
    search_table: SearchTable,
    queries: Dataset | None,
    search: SearchOptions,
    query_columns: pl.DataFrame,
    neighbor_columns: pl.DataFrame,
) -> pl.DataFrame:
    """Return a frame with one row per neighbor of `queries`, or of the indexed rows if `queries` is None."""
    if search.radius is None:
        distances, row_indices = search_table.table_index.query(queries, search.k)
        offsets = np.arange(0, row_indices.size + 1, search.k)
    else:
        # The margin covers the division's rounding error.
        radius = search.radius / search_table.distance_factor * (1 + 1e-12)
        offsets, distances, row_indices = search_table.table_index.query_radius(queries, radius)
    query_indices = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
    query_number, *query_details = query_columns[query_indices].get_columns()
    neighbor_number, *neighbor_details = neighbor_columns[row_indices.ravel()].get_columns()
    rank = pl.Series("rank", np.arange(len(query_indices)) - offsets[query_indices] + 1)
    distance = pl.Series("distance", distances.ravel() * search_table.distance_factor)
    result = pl.DataFrame([query_number, rank, neighbor_number, distance, *query_details, *neighbor_details])
    return result if search.radius is None else result.filter(distance <= search.radius)


def _iter_with_recall_report(
    frames: Iterator[pl.DataFrame], table_index: TableIndex, search: SearchOptions
) -> Iterator[pl.DataFrame]:
    """Yield `frames` unchanged, and then print their mean recall, weighted by length."""
    neighbor_count, missed_count = 0, 0.0
    for frame in frames:
        if search.radius is None and (recall := table_index.index.recall_) is not None:
            neighbor_count, missed_count = neighbor_count + len(frame), missed_count + len(frame) * (1 - recall)
        yield frame
    if missed_count:
        mean_recall = min(1 - missed_count / neighbor_count, 0.999)
        print_stderr(f"Recall:     {mean_recall:.3f}, measured on a sample of the queries")
    elif search.radius is None:
        print_stderr("Recall:     1, since the search was exact or missed nothing in a sample of the queries")
    else:
        print_stderr("Recall:     1, since a search by --radius is always exact")


def _print_neighbor_table(result: pl.DataFrame, metadata: RowMetadata) -> None:
    """Print one query's neighbors as an aligned table, identified by line number as in `explain` and `audit`."""
    row_indices = np.searchsorted(metadata.numbers, result["neighbor"].to_numpy() - 1)
    row_labels = [metadata.format_line(index) or metadata.format_short_label(index) for index in row_indices]
    result = result.with_columns(neighbor=pl.Series(row_labels, dtype=pl.String))
    columns = [column for column in result.get_columns() if not column.name.startswith(("query", "rank"))]
    table = create_text_table(*(column.name.removeprefix("neighbor ") for column in columns))
    for row in zip(*map(format_series, columns), strict=True):
        table.add_row(*map(to_plain_text, row))
    print_renderables([table])
