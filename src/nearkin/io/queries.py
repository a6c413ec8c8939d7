"""Reading queries from a file or an inline row, and matching their columns to a model's."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import polars as pl

from nearkin._logging import format_count, format_list, log_warning
from nearkin.io.csv import parse_csv
from nearkin.io.raw_table import build_raw_table
from nearkin.io.read import CHUNK_BYTES, FileOptions, FileTable, iter_table_chunks
from nearkin.io.source import STDIN
from nearkin.preprocessing.column_names import deduplicate_names, match_names
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.queries import ParsedColumns, QueryReader, warn_unseen_categories

# The maximum number of chunks that are buffered until a later one disambiguates the decimal mark or date order.
MAX_PENDING_CHUNKS = 8


def iter_queries(
    training: Dataset,
    target_index: int | None,
    path: Path | None,
    row: str | None,
    options: FileOptions,
    reader: QueryReader | None = None,
    row_source: str = "row",
) -> Iterator[tuple[FileTable, Dataset]]:
    """Read the queries in `path` or `row`, and log the categories that are absent from `training`.

    Parameters
    ----------
    training : Dataset
        The model's training data.
    target_index : int or None
        The target's column index in the training file, so that a file with the same layout needs no header.
    path : pathlib.Path or None
        A file of queries.
    row : str or None
        Alternatively, one query: its values in the model's column order, or as name=value.
    options : FileOptions
        The user's options for the file.
    reader : QueryReader, optional
        The reader to use, if the caller also reads the file's target.
    row_source : str
        The name of `row` in messages, where a file has its path.

    Yields
    ------
    table : FileTable
        A chunk of the file, with all its columns unparsed.
    queries : Dataset
        Its rows, in the schema of `training`.
    """
    if (path is None) == (row is None):
        raise ValueError(f"Give either a DATA file or {row_source}.")
    chunks = (
        _iter_file_queries(path, reader or QueryReader(training), target_index, options)
        if path
        else [_read_inline_query(row or "", row_source, training, options)]
    )
    reported_columns: set[str] = set()
    for table, queries in chunks:
        warn_unseen_categories(training, queries, reported_columns)
        yield table, queries


def read_query_names(
    training_names: Sequence[str], path: Path | None, row: str | None, options: FileOptions, row_source: str = "row"
) -> Sequence[str]:
    """Return the column names of the queries in `path` or `row`. A pipe can be read only once, so it gives none."""
    if row is not None:
        return [cell.split("=")[0].strip() for cell in _split_inline_row(row, row_source)] if "=" in row else []
    if path is None or path == STDIN or not path.is_file():
        return []

    def is_header(cells: list[str]) -> bool | None:
        return any(index is not None for index in match_names(training_names, deduplicate_names(cells))) or None

    with closing(iter_table_chunks(path, options, CHUNK_BYTES, is_header, keep_empty_rows=True)) as chunks:
        table = next(chunks)
    return table.names if table.has_names and not table.raw_table.absent_is_zero else []


def _iter_file_queries(
    path: Path, reader: QueryReader, target_index: int | None, options: FileOptions
) -> Iterator[tuple[FileTable, Dataset]]:
    training = reader.training
    pending: list[tuple[FileTable, ParsedColumns]] = []
    has_empty_rows = False

    def flush_pending() -> Iterator[tuple[FileTable, Dataset]]:
        while pending:
            table, parsed = pending.pop(0)
            yield table, reader.build_dataset(parsed, table.parser)

    is_header = partial(_is_query_header, training=training, target_index=target_index)
    for table in iter_table_chunks(path, options, CHUNK_BYTES, is_header, keep_empty_rows=True):
        has_empty_rows = has_empty_rows or table.warn_empty_rows()
        zeros, nulls = pl.zeros(len(table), eager=True), pl.Series(dtype=pl.String).clear(len(table))
        columns = table.columns + [nulls] * table.trimmed_column_count
        cells = [zeros if index is None else columns[index] for index in _match_columns(table, training, target_index)]
        pending.append((table, reader.parse_columns(cells, table.parser)))
        if len(pending) == MAX_PENDING_CHUNKS or not any(reader.is_ambiguous(parsed) for _, parsed in pending):
            yield from flush_pending()
    yield from flush_pending()


def _split_inline_row(row: str, source: str) -> list[str]:
    table = parse_csv(source, (row if "," in row else row.replace("，", ",")).encode(errors="surrogateescape"), ",")
    if len(table) > 1:
        raise ValueError(f"{source} takes one line. Put several rows in a file.")
    return table.get_text_rows(slice(1))[0] if len(table) else [""] * (row.count(",") + 1)


def _read_inline_query(row: str, source: str, training: Dataset, options: FileOptions) -> tuple[FileTable, Dataset]:
    cells = _split_inline_row(row, source)
    pairs = [cell.split("=", 1) for cell in cells]
    names = [pair[0].strip() for pair in pairs]
    if "=" in row and any(index is not None for index in match_names(training.input_names, names)):
        if unnamed := [cell for cell in cells if "=" not in cell]:
            raise ValueError(
                f'{source} mixes name=value with {unnamed[0]!r}. Name every value, and quote "a=1,5" whole.'
            )
        if len(set(names)) < len(names):
            raise ValueError(f"{source} gives a column twice.")
        indices = training.match_by_name(names, source)
        cells = [value.strip().strip('"') for _, value in pairs]
    else:
        # One extra value is more likely a decimal comma than the target, so the target is not accepted.
        indices = training.match_by_position(len(cells)) or _raise_column_count_error(source, len(cells), training)
        names = [*(training.names if len(indices) == len(cells) else training.input_names)]
    raw = replace(build_raw_table(source, "", [cells], [1]), line_unit="")
    table = FileTable(raw_table=raw, names=names, has_names=True, cell_options=options.cells)
    return table, QueryReader(training).read([table.columns[index] for index in indices], table.parser)


def _is_query_header(row: list[str], training: Dataset, target_index: int | None) -> bool | None:
    """Classify `row` by the names and categories of `training`, even in a one-row file. Return None if inconclusive."""
    match_count = sum(index is not None for index in match_names(training.names, deduplicate_names(row)))
    if 2 * match_count > len(training.names):
        return True
    pairs = zip(training.match_by_position(len(row), target_index) or (), training.schema, strict=False)
    has_category = any(row[index] in column.categories for index, column in pairs)
    return False if has_category and not match_count else None


def _match_columns(table: FileTable, training: Dataset, target_index: int | None) -> Sequence[int | None]:
    """Return the index in `table` of each column of `training`, or None for an implicit column of zeros."""
    source, offset = table.raw_table.source, table.raw_table.index_column_count
    if table.has_names and training.has_names:
        return training.match_by_name(table.names, source, allow_absent=table.raw_table.absent_is_zero)
    if table.has_names and None not in (by_name := match_names(training.names, table.names)):
        return by_name
    column_count = len(table.names) - offset
    indices = training.match_by_position(column_count, target_index)
    untrimmed_indices = training.match_by_position(column_count + table.trimmed_column_count, target_index)
    if not table.has_names and untrimmed_indices and untrimmed_indices != indices:
        if indices:
            raise ValueError(
                f"The last column of {source} is empty, so it may be a missing value or a stray separator, and the "
                "model's columns fit both ways. Add a header."
            )
        return untrimmed_indices
    indices = [offset + index for index in indices or _raise_column_count_error(source, column_count, training)]
    if table.has_names or training.has_names or training.dropped_columns:
        pairs = (f"{table.names[index]} as {name}" for index, name in zip(indices, training.names, strict=True))
        log_warning(f"matched the columns of {source} by position: {format_list(pairs)}.")
    return indices


def _raise_column_count_error(source: str, column_count: int, training: Dataset) -> NoReturn:
    expected = f"{len(training.names)}: {format_list(training.names)}"
    raise ValueError(f"{source} has {format_count(column_count, 'value')} in a row, but the model needs {expected}.")
