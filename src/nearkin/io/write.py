"""Appending predictions to input rows, and streaming tables to CSV, xlsx, Parquet or JSON.

No input cell is ever written as a spreadsheet formula.
"""

import codecs
import io
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import polars as pl

from nearkin._atomic_file import check_writable, create_scratch_directory, open_atomic
from nearkin.io.csv import escape_formulas
from nearkin.io.excel import (
    PROBABILITY_FORMAT,
    ExcelColumnFormat,
    SheetHints,
    are_excel_dates,
    mask_missing_tokens,
    parse_excel_dates,
    select_column_format,
)
from nearkin.io.raw_table import can_cast_to_string
from nearkin.io.read import FileTable
from nearkin.preprocessing.column_names import normalize_name
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.parsing.numbers import LOSSLESS_CAST_PATTERNS

MAX_SHEET_ROWS, MAX_SHEET_COLUMNS, MAX_CELL_CHARACTERS = 1_048_576, 16_384, 32_767

# The number of cells that are in memory at once while the column formats of a sheet are selected.
FORMAT_BATCH_CELLS = 1 << 22

# float64 round-trips any decimal with this many significant digits, and Excel displays no more.
FLOAT64_DIGITS = 15

# The number of rows between progress updates, and the number of probabilities that are in memory at once.
BATCH_ROWS, BATCH_PROBABILITIES = 1 << 15, 1 << 22

_TEXT_SUFFIXES = ".csv", ".tsv", ".txt"
OUTPUT_SUFFIXES = *_TEXT_SUFFIXES, ".xlsx", ".parquet", ".json"

Chunks = Iterable[pl.DataFrame]
Converter = Callable[[pl.Series], pl.Series]  # Parses strings as numbers or dates, with null for any other cell.


class Dialect(NamedTuple):
    """The options for writing CSV."""

    separator: str = ","
    has_header: bool = True
    numeric_columns: Collection[str] = ()  # Columns parsed as numbers, in which a cell such as -$5 is not a formula.
    escapes_formulas: bool = True  # Whether to escape formulas. False only for a verbatim copy of delimited text.
    has_byte_order_mark: bool = True  # For files only. Without it, Excel decodes UTF-8 as a legacy encoding.


DEFAULT_DIALECT = Dialect()


def check_output_path(path: Path) -> None:
    """Raise an error if `path` is not writable or has an unsupported suffix. Call it before any expensive work."""
    check_writable(path)
    if path.suffix.lower() not in OUTPUT_SUFFIXES:
        raise ValueError(f"Cannot write {path}: its name must end in {', '.join(OUTPUT_SUFFIXES)}.")


def is_delimited(path: Path | None) -> bool:
    """Return whether output to `path`, or to stdout if it is None, is delimited text."""
    return path is None or path.suffix.lower() in _TEXT_SUFFIXES


def write_table(
    chunks: Chunks,
    path: Path,
    label_columns: Collection[str] = (),
    hints: SheetHints | None = None,
    dialect: Dialect = DEFAULT_DIALECT,
) -> None:
    """Write a table, and atomically replace any existing file.

    Parameters
    ----------
    chunks : iterable of polars.DataFrame
        The rows, in batches.
    path : pathlib.Path
        The output file. Its suffix selects the format.
    label_columns : collection of str
        Columns that are never cast to numbers. Except in CSV, any other string column is cast if that is lossless.
    hints : SheetHints, optional
        For xlsx, where a string column of dates is written as dates, and each column has a number format.
    dialect : Dialect
        For CSV. The suffixes .tsv and .txt override the separator with a tab.
    """
    check_output_path(path)
    suffix = path.suffix.lower()
    with open_atomic(path) as file:
        if is_delimited(path):
            if dialect.has_byte_order_mark:
                file.write(codecs.BOM_UTF8)
            dialect = dialect if suffix == ".csv" else dialect._replace(separator="\t")
            file.writelines(text.encode() for text in iter_csv_chunks(chunks, dialect))
            return
        with create_scratch_directory(path.resolve().parent) as directory, _translate_os_errors():
            frame = _spool_and_cast(chunks, directory, label_columns)
            if suffix == ".parquet":
                frame.sink_parquet(file)
            elif suffix == ".json":
                _write_json(frame, file)
            else:
                _write_xlsx(frame, file, directory, label_columns, hints or SheetHints())


@contextmanager
def _translate_os_errors() -> Iterator[None]:
    """Raise OSError for an exception whose message has an errno, which is how polars and XlsxWriter report ENOSPC."""
    try:
        yield
    except ValueError, OSError:
        raise
    except Exception as error:
        if match := re.search(r"(?:os error|Errno) (\d+)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1]))) from error
        raise


def iter_csv_chunks(chunks: Chunks, dialect: Dialect = DEFAULT_DIALECT) -> Iterator[str]:
    """Yield the header, and then each of `chunks`, as CSV text in `dialect`."""
    is_verbatim = not dialect.escapes_formulas
    for index, chunk in enumerate(chunks):
        if dialect.has_header and not index:
            names = _format_csv_column(pl.Series(chunk.columns, dtype=pl.String), is_verbatim)
            yield names.to_frame().transpose().write_csv(include_header=False, separator=dialect.separator)
        columns = [
            _format_csv_column(column, is_verbatim or column.name in dialect.numeric_columns) for column in chunk
        ]
        yield pl.DataFrame(columns).write_csv(include_header=False, separator=dialect.separator)


def _format_csv_column(column: pl.Series, is_verbatim: bool) -> pl.Series:
    """Convert a `column` that is not numeric or boolean to strings, and escape its formulas unless `is_verbatim`."""
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column
    cells = _cast_to_string(column.alias("")).replace("", None)  # polars treats a name such as ^x$ as a regex.
    return (cells if is_verbatim else escape_formulas(cells)).alias(column.name)


def _cast_to_string(column: pl.Series) -> pl.Series:
    if not can_cast_to_string(column):
        return pl.Series(column.name, [cell if cell is None else str(cell) for cell in column.to_list()], pl.String)
    return column.cast(pl.String)


def _spool_and_cast(chunks: Chunks, directory: Path, label_columns: Collection[str]) -> pl.LazyFrame:
    """Spool `chunks` to `directory`, and scan them with each entirely numeric string column cast to numbers."""
    paths: list[Path] = []
    dtypes: dict[int, type[pl.DataType]] = {}
    for chunk in chunks:
        for index, column in enumerate(chunk):
            if column.dtype == pl.String and column.name not in label_columns:
                dtypes[index] = _promote_dtype(dtypes.get(index, pl.Int64), column.alias(""))
        paths.append(directory / f"{len(paths)}.parquet")
        chunk.write_parquet(paths[-1], compression="lz4")
    casts = [pl.nth(index).cast(dtype, strict=False) for index, dtype in dtypes.items()]
    return pl.scan_parquet(paths, glob=False).with_columns(pl.col(pl.String).replace("", None)).with_columns(casts)


def _promote_dtype(dtype: type[pl.DataType], cells: pl.Series) -> type[pl.DataType]:
    """Return the first of Int64, Float64 and String, starting at `dtype`, that holds `cells` losslessly."""
    if dtype == pl.Int64 and cells.str.contains(LOSSLESS_CAST_PATTERNS[pl.Int64]).all():
        return pl.Int64
    return pl.Float64 if dtype != pl.String and _are_lossless_floats(cells) else pl.String


def _are_lossless_floats(cells: pl.Series) -> bool:
    """Return whether all `cells` are decimals that round-trip through float64 to their last digit."""
    if not cells.str.contains(LOSSLESS_CAST_PATTERNS[pl.Float64]).all():
        return False
    long_cells = cells.filter(cells.str.len_bytes() > FLOAT64_DIGITS)
    return all(map(_is_lossless_float, long_cells.filter(long_cells.cast(pl.Float64).cast(pl.String) != long_cells)))


def _is_lossless_float(text: str) -> bool:
    exact, value = Decimal(text), float(text)
    return exact in (Decimal(repr(value)), Decimal(f"{value:.{len(exact.as_tuple().digits) - 1}e}"))


def _write_json(frame: pl.LazyFrame, file: BinaryIO) -> None:
    """Write `frame` to `file` as an array of objects, one per line."""
    file.write(b"[\n")
    for index, batch in enumerate(frame.collect_batches()):
        columns = [_cast_to_string(column) if column.dtype == pl.Binary else column for column in batch]
        if index:
            file.write(b",\n")
        file.write(pl.DataFrame(columns).write_ndjson().rstrip("\n").replace("\n", ",\n").encode())
    file.write(b"\n]\n")


def _write_xlsx(
    frame: pl.LazyFrame, file: BinaryIO, directory: Path, label_columns: Collection[str], hints: SheetHints
) -> None:
    import xlsxwriter

    names, row_count = frame.collect_schema().names(), frame.select(pl.len()).collect().item()
    if row_count >= MAX_SHEET_ROWS or len(names) > MAX_SHEET_COLUMNS:
        raise ValueError(
            f"{row_count:,} rows of {len(names):,} columns do not fit an Excel sheet. Write CSV or Parquet."
        )
    options = {"constant_memory": True, "tmpdir": str(directory), "nan_inf_to_errors": True}
    # Excel has no time zones, so a zoned timestamp is written as text with its UTC offset.
    frame = frame.with_columns(pl.selectors.datetime(time_zone="*").dt.to_string("%F %T%.f%:z"))
    buffer = io.BytesIO()  # On a full disk, an unclosed zip file would print an error at interpreter exit.
    with xlsxwriter.Workbook(buffer, options | {"use_zip64": row_count * len(names) > 1e7}) as workbook:
        sheet = workbook.add_worksheet()
        for cell_type, handler in {str: _write_text, float: _write_float, Decimal: _write_float}.items():
            sheet.add_write_handler(cell_type, handler)
        sheet.freeze_panes(1, 0)
        converters, formats = zip(*_iter_column_formats(frame, row_count, label_columns, hints), strict=True)
        for index, format in enumerate(formats):
            sheet.set_column(index, index, format.width, workbook.add_format({"num_format": format.number_format}))
        sheet.write_row(0, 0, names, workbook.add_format({"bold": True}))
        batches = (map(_convert_to_excel_cells, batch, converters, strict=True) for batch in frame.collect_batches())
        for row_index, cells in enumerate(chain.from_iterable(zip(*batch, strict=True) for batch in batches), 1):
            sheet.write_row(row_index, 0, cells)
    file.write(buffer.getbuffer())


def _iter_column_formats(
    frame: pl.LazyFrame, row_count: int, label_columns: Collection[str], hints: SheetHints
) -> Iterator[tuple[Converter | None, ExcelColumnFormat]]:
    """Yield for each column of `frame` its converter, if it has strings of numbers or dates, and its format."""
    schema, batch_size = frame.collect_schema(), max(FORMAT_BATCH_CELLS // max(row_count, 1), 1)
    shared_indices = {
        index
        for index, (name, dtype) in enumerate(schema.items())
        if name in hints.shared_format_columns and dtype.is_float()
    }
    sample = (
        frame.select(pl.nth([*shared_indices])).head(max(FORMAT_BATCH_CELLS // len(shared_indices), 1)).collect()
        if shared_indices
        else None
    )
    reference = None if sample is None else pl.concat(column.alias("").cast(pl.Float64) for column in sample)
    for start in range(0, len(schema), batch_size):
        columns = frame.select(pl.nth(range(start, min(start + batch_size, len(schema))))).collect()
        for index, column in enumerate(columns, start):
            name, cells, convert = column.name, column.alias(""), None
            if cells.dtype == pl.String:
                convert = _build_converter(cells, name in label_columns, hints.get_date_order(name))
            format = select_column_format(
                name, convert(cells) if convert else cells, reference if index in shared_indices else None
            )
            is_probability = name in hints.probability_columns
            yield convert, format._replace(number_format=PROBABILITY_FORMAT) if is_probability else format


def _build_converter(text: pl.Series, is_label: bool, date_order: str | None) -> Converter | None:
    """Return a converter if `text` holds numbers or dates. Excel types each cell, so a token such as NA stays text."""
    distinct = mask_missing_tokens(text.unique()).drop_nulls()
    if not is_label and len(distinct) and (dtype := _promote_dtype(pl.Int64, distinct)) != pl.String:
        return partial(pl.Series.cast, dtype=dtype, strict=False)
    if (dates := parse_excel_dates(distinct, date_order)) is None:
        return None
    return partial(pl.Series.replace_strict, old=distinct, new=dates, default=None, return_dtype=dates.dtype)


def _write_text(sheet: Any, row: int, column: int, text: str, style: object) -> int:
    """Write `text` as a string, where XlsxWriter might infer a formula or a link. Return 0 to mark it as handled."""
    if text and sheet.write_string(row, column, text, style):
        raise ValueError(f"Row {row} has more than the {MAX_CELL_CHARACTERS:,} characters of an Excel cell. Write CSV.")
    return 0


def _write_float(sheet: Any, row: int, column: int, value: float, style: object) -> int:
    return 0 if math.isnan(value) else int(sheet.write_number(row, column, _RoundTripFloat(value), style))


class _RoundTripFloat(float):
    """A float that formats as its repr. XlsxWriter writes 16 significant digits, and a round trip may need 17."""

    def __format__(self, _: str) -> str:
        return repr(self).removesuffix(".0")


def _convert_to_excel_cells(column: pl.Series, convert: Converter | None = None) -> list[Any]:
    """Return the cells of `column`, as strings unless Excel represents all of them exactly."""
    column = column.alias("")
    if convert is not None:
        values = _convert_to_excel_cells(convert(mask_missing_tokens(column)))
        return [text if value is None else value for text, value in zip(column, values, strict=True)]
    is_exact = column.dtype.is_float() or column.dtype in (pl.Boolean, pl.Time)
    if column.dtype.is_integer():
        is_exact = column.cast(pl.Float64).abs().lt(10.0**FLOAT64_DIGITS).all()
    elif column.dtype == pl.Decimal:
        is_exact = _are_lossless_floats(column.drop_nulls().cast(pl.String))
    elif column.dtype in (pl.Date, pl.Datetime):
        is_exact = are_excel_dates(column)
    return (column if is_exact else _cast_to_string(column)).to_list()


def iter_prediction_batches(
    chunks: Iterable[tuple[FileTable, Dataset]],
    predict_batch: Callable[[Dataset], dict[str, Any]],
    output_count: int,
    label_columns: set[str],
    hints: SheetHints,
    report_progress: Callable[[float | None, int], None],
) -> Iterator[pl.DataFrame]:
    """Predict the chunks of a file in batches.

    Parameters
    ----------
    chunks : iterable
        The items of `iter_queries`.
    predict_batch : callable
        Maps a batch of queries to the result columns, by name.
    output_count : int
        The number of probabilities per query, which limits the batch size.
    label_columns : set of str
        Updated with the names of the columns that `write_table` must keep as strings.
    hints : SheetHints
        Updated with the names of the numeric result columns.
    report_progress : callable
        Called with the completed fraction of the file, or None if that is unknown, and the row count so far.

    Yields
    ------
    polars.DataFrame
        The input columns, and then the results. Their names get the prefix "new " if any collides with an input name.
    """
    previous_fraction, row_count, batch_size = 0.0, 0, min(BATCH_ROWS, BATCH_PROBABILITIES // output_count)
    for table, queries in chunks:
        inputs, fraction = pl.DataFrame(table.get_columns_by_name()), table.raw_table.fraction_read
        # Parquet declares its types. Types inferred from values would differ between the files of one table.
        label_columns.update(
            table.names if table.raw_table.format == "Parquet" else table.find_ambiguous_number_columns()
        )
        for start in range(0, len(table), batch_size):
            batch, prefix = inputs[start : start + batch_size], ""
            results = predict_batch(queries.take(slice(start, start + batch_size)))
            while {*map(normalize_name, table.names)} & {normalize_name(prefix + name) for name in results}:
                prefix += "new "
            label_columns.update(prefix + name for name in ("prediction", "set") if name in results)
            hints.shared_format_columns.update(
                prefix + name for name in ("prediction", "lower", "upper") if "lower" in results
            )
            hints.probability_columns.update(prefix + name for name in results if name.startswith("probability "))
            row_count += len(batch)
            report_progress(
                fraction and previous_fraction + (fraction - previous_fraction) * (start + len(batch)) / len(table),
                row_count,
            )
            yield batch.hstack([pl.Series(prefix + name, values) for name, values in results.items()])
        previous_fraction = fraction or 0.0
