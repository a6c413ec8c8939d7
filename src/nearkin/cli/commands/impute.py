"""`nearkin impute`: write a table with its missing values imputed, and report each column's imputation error."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import polars as pl

from nearkin._logging import Progress, format_count, format_significant
from nearkin.cli.output import check_table_output, write_output
from nearkin.cli.terminal import print_stderr, print_stdout
from nearkin.impute.formatting import build_cell_formatter, update_polars_series
from nearkin.impute.imputer import (
    ImputationErrors,
    Imputer,
    cross_validate_imputation,
    find_missing_rows,
    find_skipped_columns,
    prepare_for_imputation,
)
from nearkin.io.excel import SheetHints
from nearkin.io.raw_table import can_cast_to_string
from nearkin.io.read import FileOptions, FileTable, read_file_table
from nearkin.io.write import Dialect, is_delimited
from nearkin.preprocessing.column_types import Column, DateColumn, NumberColumn, OrderedColumn
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.parsing.labels import is_missing_label
from nearkin.preprocessing.schema_inference import ColumnOverrides, fit_dataset

# The fraction of the run time that imputation takes, for the progress display. Cross-validation takes the rest.
IMPUTATION_TIME_FRACTION = 0.3


def run_impute(
    data_path: Path, output_path: Path | None, overrides: ColumnOverrides, file_options: FileOptions
) -> None:
    """Impute the table at `data_path`, and write it to `output_path` or stdout."""
    check_table_output(output_path, data_path)
    table = read_file_table(data_path, file_options, preserve_text=True, keep_empty_rows=True)
    table.warn_empty_rows()
    dataset = prepare_for_imputation(
        fit_dataset(table.parser, overrides, has_names=table.has_names, for_imputation=True)
    )
    skip_reasons = find_skipped_columns(dataset, overrides.resolve_names(table.names).forced_columns)
    missing_rows, formatters = find_missing_rows(dataset, skip_reasons), {}
    series = table.get_columns_by_name()
    imputer = Imputer(dataset)
    with Progress("Filling") as progress:
        points = imputer.encode_queries(dataset) if missing_rows else np.empty(0)
        for column_index, row_indices in missing_rows.items():
            column = dataset.schema[column_index]
            formatters[column_index] = build_cell_formatter(
                column, dataset.values[:, column_index], series[column.name]
            )
            imputed_cells = (
                formatters[column_index].format_values(imputer.predict_column(column_index, points[row_indices])).cells
            )
            series[column.name] = update_polars_series(series[column.name], row_indices, imputed_cells)
            progress.update(IMPUTATION_TIME_FRACTION * len(formatters) / len(missing_rows))
        errors = cross_validate_imputation(
            dataset,
            formatters,
            lambda fraction: progress.update(IMPUTATION_TIME_FRACTION + (1 - IMPUTATION_TIME_FRACTION) * fraction),
        )
    print_line = print_stderr if output_path is None else print_stdout
    _print_imputation_summary(dataset, missing_rows, errors, print_line)
    for name, reason in skip_reasons.items():
        if missing_count := _count_missing(table, series[name]):
            print_line(f"Left {format_count(missing_count, 'cell')} missing in {name}: {reason}.")
    _write_imputed_table(pl.DataFrame(series), table, dataset, output_path)


def _print_imputation_summary(
    dataset: Dataset,
    missing_rows: Mapping[int, np.ndarray],
    errors: Mapping[int, ImputationErrors],
    print_line: Callable[[str], None],
) -> None:
    """Print each imputed column's cell count and error. `missing_rows` and `errors` are keyed by column index."""
    if not missing_rows:
        print_line("There is no cell to fill.")
        return
    total_text = format_count(sum(map(len, missing_rows.values())), "cell")
    print_line(f"Filled {total_text}. Each error is of known cells that were hidden and filled again.")
    for index, row_indices in missing_rows.items():
        column = dataset.schema[index]
        error_text = _format_errors(errors[index], column) if index in errors else "too few values to test"
        print_line(f"  {column.name}: {format_count(len(row_indices), 'cell')}; {error_text}")


def _format_errors(errors: ImputationErrors, column: Column) -> str:
    suffix = f"({errors.test_cell_count:,} tested)"
    if errors.is_categorical:
        return (
            f"{errors.imputation_error:.1%} wrong, against {errors.baseline_error:.1%} for the commonest value {suffix}"
        )
    factor, unit = 1, " steps" if isinstance(column, OrderedColumn) else ""
    if isinstance(column, DateColumn):
        factor, unit = (24, " hours") if column.is_time_only else (1, " days")
    rmse, baseline_rmse = (
        format_significant(factor * error, 3) + unit for error in (errors.imputation_error, errors.baseline_error)
    )
    return f"RMSE {rmse}, against {baseline_rmse} for the mean {suffix}"


def _count_missing(table: FileTable, values: pl.Series) -> int:
    if not can_cast_to_string(values):
        return values.null_count()
    return sum(text is None or is_missing_label(text) for text in table.parser.parse_text(values))


def _write_imputed_table(frame: pl.DataFrame, table: FileTable, dataset: Dataset, output_path: Path | None) -> None:
    """Write `frame` in the dialect and formats of `table`, so that it reads back with the same column types."""
    label_columns = {
        column.name for column in dataset.schema if column.categories
    } | table.find_ambiguous_number_columns()
    hints = SheetHints(
        formats={column.name: column.format for column in dataset.schema if column.format},
        date_order=table.cell_options.date_order,
    )
    is_delimited_copy = table.raw_table.is_delimited and is_delimited(output_path)
    dialect = Dialect(
        separator=";" if table.raw_table.format.startswith("semicolon") else ",",
        has_header=table.has_names,
        numeric_columns={column.name for column in dataset.schema if isinstance(column, NumberColumn)},
        escapes_formulas=not is_delimited_copy or table.raw_table.has_escapes,
        has_byte_order_mark=not table.raw_table.is_utf8_without_bom,
    )
    write_output([frame], output_path, "row", label_columns, hints, dialect)
