"""Reading a file into a table of named, typed columns."""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice, pairwise
from os import PathLike
from pathlib import Path
from string.templatelib import Template

import polars as pl

from nearkin._fork_safety import require_polars
from nearkin._logging import ColumnErrors, Message, Option, format_count, format_list, log_warning
from nearkin.io.csv import read_delimited, resolve_separator
from nearkin.io.formats import ARFF_PREFIX, is_libsvm, read_arff, read_libsvm, read_npy
from nearkin.io.header_detection import detect_header, drop_subtotals, find_data_end
from nearkin.io.parquet import read_parquet
from nearkin.io.raw_table import RawTable, concatenate_tables
from nearkin.io.source import STDIN, Source, iter_utf8_chunks, open_source, report_invalid_utf8
from nearkin.preprocessing.column_names import (
    deduplicate_names,
    escape_series_name,
    find_column,
    generate_default_names,
    get_column_name,
    to_column_tuple,
)
from nearkin.preprocessing.parsing.dates import DateOrder
from nearkin.preprocessing.parsing.numbers import DecimalMark
from nearkin.preprocessing.parsing.parser import CellOptions, ColumnParser
from nearkin.runtime.parallel import run_blocks

# Above this many cells, columns are parsed on several threads.
PARALLEL_CELL_THRESHOLD = 1 << 20

# The chunk size for a file that is streamed.
CHUNK_BYTES = 1 << 23


class NoRowsError(ValueError):
    """The file is empty, or has only a header."""


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """The user's options for reading a file, as `read_table` describes them. None selects detection."""

    header: bool | None = None
    names: Sequence[str] = ()
    separator: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    skip: int | None = None
    skip_last: int | None = None
    cells: CellOptions = field(default_factory=CellOptions)


@dataclass(eq=False, kw_only=True)
class FileTable:
    """The data rows of a file or of one chunk. `columns` holds the unparsed cells, and `parser` parses them."""

    raw_table: RawTable
    names: Sequence[str]
    has_names: bool  # False if `names` are generated defaults.
    cell_options: CellOptions
    has_header: bool = False
    trimmed_column_count: int = 0  # The number of trailing empty columns that were dropped.
    inferred: dict[tuple[str, str], str] = field(default_factory=dict)  # Shared by the parsers of all chunks.

    def __post_init__(self) -> None:
        raw = self.raw_table
        self.columns = [
            column.alias(escape_series_name(name)) for column, name in zip(raw.columns, self.names, strict=True)
        ]
        self.parser = ColumnParser(
            self.columns,
            format_location=raw.format_location,
            options=self.cell_options,
            declared_kinds={self.names[index]: kind for index, kind in raw.column_kinds.items()},
            formatted_floats=raw.formatted_floats,
            is_file=True,
            # Semicolons are used in locales where 1.234 may mean 1234.
            default_decimal=None if raw.format.startswith("semicolon") else ".",
            inferred=self.inferred,
        )

    def __len__(self) -> int:
        return len(self.raw_table)

    def get_columns_by_name(self) -> dict[str, pl.Series]:
        return dict(zip(self.names, self.columns, strict=True))

    def warn_empty_rows(self) -> bool:
        """Log the first row in which every cell is empty, and return whether there is one."""
        if len(indices := self.raw_table.find_empty_rows()):
            log_warning(
                f"{self.raw_table.format_location(indices[0])} has no value in any cell. "
                "Such rows are kept, with every cell missing."
            )
        return len(indices) > 0

    def find_ambiguous_number_columns(self) -> set[str]:
        """Return the names of the columns in which 1.234 may mean 1234, which must therefore be written as text."""
        columns = [] if self.parser.has_decimal_point else self.columns
        return {
            get_column_name(column)
            for column in columns
            if column.dtype == pl.String and column.str.contains(r"\.").any()
        }


def read_table(
    path: str | PathLike[str],
    *,
    header: bool | None = None,
    names: Sequence[str] = (),
    separator: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    skip: int | None = None,
    skip_last: int | None = None,
    decimal: DecimalMark | None = None,
    date_order: DateOrder | None = None,
    missing: str | Collection[str] = (),
    exact_labels: bool = False,
    categorical: str | Collection[str | int] = (),
) -> pl.DataFrame:
    """Read a table from a file and infer its column types, as the command line does.

    Each option that is left as None is detected. Skipped rows and merged labels are reported on the logger "nearkin".

    Parameters
    ----------
    path : str or path-like
        Delimited text, xlsx, xls, Parquet, npy, ARFF or libsvm, gzipped or not. "-" is standard input.
    header : bool, optional
        Whether the first row holds the names of the columns.
    names : sequence of str, optional
        The names of all the columns, for a file with no header. With `header=True`, they replace the header's.
    separator : str, optional
        One character, "tab", or "space" for any run of spaces.
    encoding : str, optional
        Any of Python's text encodings.
    sheet : str, optional
        A workbook's sheet: its name, or its number from "1".
    skip : int, optional
        The number of lines above the table.
    skip_last : int, optional
        The number of rows below the table. Giving it also keeps subtotals.
    decimal : {".", ","}, optional
        The decimal mark.
    date_order : {"dmy", "mdy", "ymd"}, optional
        The field order of a date such as 01/02/03.
    missing : str or collection of str, optional
        Additional missing-value markers. A number matches by value, so "-200" covers -200,0.
    exact_labels : bool, default=False
        Whether to distinguish labels that differ in case or spacing, and to keep NA and null as labels.
    categorical : str, or collection of str or int, optional
        Columns to read as categories, each by its name or its 0-based index.

    Returns
    -------
    polars.DataFrame
        The file's columns under their names, or "column 1" and so on if it has no header. Text becomes Int64, Float64,
        Date, Datetime, Time or Boolean, or stays String. Columns in `categorical` are Categorical, and so are the
        nominal and string attributes of an ARFF file. Those of a Parquet or npy file that are not text keep their
        types. A missing value is null.

    Raises
    ------
    ValueError
        For a ragged row, a malformed quote, or an invalid or ambiguous cell. It names the line and the column.
        If several columns have such cells, it has a line for each.
    OSError
        If the file cannot be opened.
    RuntimeError
        In a process that was forked after polars was used.

    Examples
    --------
    >>> from pathlib import Path
    >>> from tempfile import TemporaryDirectory
    >>> from nearkin import read_table
    >>> with TemporaryDirectory() as directory:
    ...     path = Path(directory, "prices.csv")
    ...     _ = path.write_text("item;price\\ntea;1.234,50\\nrice;NA\\n")
    ...     frame = read_table(path)
    >>> frame.rows()
    [('tea', 1234.5), ('rice', None)]
    """
    require_polars("read_table")
    cell_options = CellOptions(
        decimal=decimal, date_order=date_order, missing=to_column_tuple(missing), exact_labels=exact_labels
    )
    options = FileOptions(
        header=header,
        names=to_column_tuple(names),
        separator=separator,
        encoding=encoding,
        sheet=sheet,
        skip=skip,
        skip_last=skip_last,
        cells=cell_options,
    )
    table = read_file_table(Path(path), options)
    categorical_indices = {find_column(column, table.names) for column in to_column_tuple(categorical)}
    frame = pl.DataFrame(dict(zip(table.names, _parse_columns(table, categorical_indices), strict=True)))
    return frame.with_columns(pl.nth([*categorical_indices]).cast(pl.String).cast(pl.Categorical))


def _parse_columns(table: FileTable, categorical_indices: set[int]) -> list[pl.Series]:
    column_count, parsed = len(table.names), {}

    def try_parse_column(index: int, _: int) -> None:
        with suppress(ValueError):
            parsed[index] = table.parser.parse_column(index, index in categorical_indices)

    if len(table) * column_count > PARALLEL_CELL_THRESHOLD:
        run_blocks(try_parse_column, column_count, 1, pl.thread_pool_size())
    # A failed column is parsed again here, so that the order of the errors does not depend on thread scheduling.
    errors = ColumnErrors()
    for index in sorted(set(range(column_count)) - parsed.keys()):
        with errors.collect_errors():
            parsed[index] = table.parser.parse_column(index, index in categorical_indices)
    errors.raise_if_any()
    return [parsed[index] for index in range(column_count)]


def read_file_table(
    path: Path, options: FileOptions, preserve_text: bool = False, keep_empty_rows: bool = False
) -> FileTable:
    """Read all rows of the file at `path` with `options`.

    `preserve_text` preserves cells such as 1.50 by streaming the file, since streamed chunks are never cast to numbers.
    `keep_empty_rows` is as for `iter_table_chunks`.
    """
    chunks = list(
        iter_table_chunks(path, options, CHUNK_BYTES if preserve_text else None, keep_empty_rows=keep_empty_rows)
    )
    return replace(chunks[0], raw_table=concatenate_tables([chunk.raw_table for chunk in chunks]))


def iter_table_chunks(
    path: Path,
    options: FileOptions,
    chunk_bytes: int | None,
    is_header: Callable[[list[str]], bool | None] = lambda row: None,
    keep_empty_rows: bool = False,
) -> Generator[FileTable]:
    """Read a file in chunks.

    Parameters
    ----------
    path : pathlib.Path
        The file, or `STDIN`.
    options : FileOptions
        The user's options.
    chunk_bytes : int or None
        The approximate chunk size, if the format can be streamed. None reads the file at once.
    is_header : callable
        Returns whether a row is the header, or None if the caller cannot determine that.
    keep_empty_rows : bool
        Whether to keep the rows of a text file or sheet in which every cell is empty, so that output rows can match
        input rows. Those above the header or next to a skipped title or footer are never kept.

    Yields
    ------
    FileTable
    """
    with open_source(path) as source:
        raw_chunks = _iter_raw_tables(source, path, options, chunk_bytes, keep_empty_rows)
        first_chunk = next(raw_chunks)
        if first_chunk.names is not None:
            names = _resolve_names(
                first_chunk, first_chunk.names or generate_default_names(len(first_chunk.columns)), options.names
            )
            has_names = bool(first_chunk.names or options.names)
            table = FileTable(
                raw_table=_require_rows(first_chunk), names=names, has_names=has_names, cell_options=options.cells
            )
            for chunk in chain([first_chunk], raw_chunks):
                yield replace(table, raw_table=chunk.validate_rows())
            return

        first_chunk = first_chunk.select_lines(after=options.skip or 0)
        head = _require_rows(first_chunk.drop_empty_rows())
        header, start = detect_header(head, options.header, options.skip is None, is_header, bool(options.names))
        column_indices, names = _find_data_columns(head, header, start, len(options.names))
        if not keep_empty_rows:
            first_chunk, raw_chunks = head.select_rows(slice(start, None)), map(RawTable.drop_empty_rows, raw_chunks)
        elif start:
            first_chunk = first_chunk.select_lines(
                after=head.line_numbers[start] - 1 if header is None else head.line_numbers[start - 1]
            )
        table = FileTable(
            raw_table=_select_columns(first_chunk.select_rows(slice(0)), column_indices),
            names=_resolve_names(first_chunk, names, options.names),
            has_names=header is not None or bool(options.names),
            has_header=header is not None,
            cell_options=options.cells,
            trimmed_column_count=len(first_chunk.columns) - column_indices[-1] - 1,
        )
        previous_chunks: list[FileTable | None] = []

        def iter_previous_chunks() -> Iterator[dict[int, pl.Series]]:
            """Yield the chunks so far. Streamed chunks are not retained, so they are reread, except from a pipe."""
            should_reread = chunk_bytes is not None and path != STDIN and path.is_file()
            reread = iter_table_chunks(path, options, chunk_bytes, is_header, keep_empty_rows)
            for previous in islice(reread, len(previous_chunks)) if should_reread else previous_chunks:
                yield dict(zip(column_indices, previous.columns, strict=True)) if previous else {}

        for chunk, next_chunk in pairwise(chain([first_chunk], filter(len, raw_chunks), [first_chunk])):
            if options.skip_last is None:
                chunk = drop_subtotals(chunk)
            if next_chunk is first_chunk:  # The end-of-file sentinel.
                tail, skip_last = chunk.drop_empty_rows() if keep_empty_rows else chunk, options.skip_last
                end = find_data_end(tail, iter_previous_chunks) if skip_last is None else len(tail) - skip_last
                if end < len(tail):
                    chunk = chunk.select_lines(through=tail.line_numbers[end - 1] if end > 0 else 0)
                chunk = replace(chunk, fraction_read=1.0)
                _require_rows(chunk, t"has column names but no rows. If they are data, give {Option('header', False)}.")
            table = replace(table, raw_table=_select_columns(chunk.validate_rows(), column_indices))
            previous_chunks.append(table if chunk_bytes is None else None)
            yield table


def _iter_raw_tables(
    source: Source, path: Path, options: FileOptions, chunk_bytes: int | None, keep_empty_rows: bool
) -> Iterator[RawTable]:
    """Detect the format from the prefix of `source`, so that any file name and standard input work, and parse it."""
    name, prefix = source.name, source.prefix
    if prefix.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        from nearkin.io.excel import read_workbook

        yield read_workbook(name, source.read_all(), options.sheet)
    elif prefix.startswith(b"PAR1") and b"\0" in prefix:
        yield from read_parquet(name, path.absolute() if source.size_bytes else source.read_all(), chunk_bytes)
    elif prefix.startswith(b"\x93NUMPY"):
        yield read_npy(name, source.read_all())
    elif options.separator is None and (ARFF_PREFIX.match(prefix) or is_libsvm(prefix)):
        with report_invalid_utf8(name):
            text = b"".join(iter_utf8_chunks(source, options.encoding, None)).decode()
        yield read_arff(name, text, options.cells.missing) if ARFF_PREFIX.match(prefix) else read_libsvm(name, text)
    else:
        separator = None if options.separator is None else resolve_separator(options.separator)
        chunks, skip = iter_utf8_chunks(source, options.encoding, chunk_bytes), options.skip or 0
        infer_dtypes = chunk_bytes is None and not options.cells.missing and options.cells.decimal != ","
        for table, bytes_read in read_delimited(name, chunks, separator, skip, infer_dtypes, keep_empty_rows):
            fraction = min(bytes_read / source.size_bytes, 1) if source.size_bytes else None
            yield replace(table, fraction_read=fraction, is_utf8_without_bom=source.is_utf8_without_bom)


def _require_rows(table: RawTable, problem: Template = t"is empty.") -> RawTable:
    if not (len(table) and table.columns):
        raise NoRowsError(Message(t"{table.source} {problem}"))
    return table


def _find_data_columns(
    table: RawTable, header: list[str] | None, start: int, user_name_count: int
) -> tuple[list[int], list[str]]:
    """Return the indices and names of the columns, except empty unnamed ones such as a trailing separator creates.

    `start` is the index of the first data row. `user_name_count` is the length of the `names` option.
    """
    column_count = len(table.columns)
    names = {index: " ".join(name.split()) for index, name in enumerate(header or ()) if name}
    indices = [
        index
        for index, column in enumerate(table.columns)
        if index in names or _find_first_non_empty(column[start:]) is not None
    ]
    if header is None:  # Only its index identifies a column, so only leading and trailing ones may be dropped.
        first = indices[0] if table.line_unit == "row" else 0  # A sheet may have a left margin.
        end = column_count if len(table) == 1 and not user_name_count else indices[-1] + 1
        indices = list(range(first, max(end, min(first + user_name_count, column_count))))
    elif any(header[column_count:]) or len(header) <= max(indices):
        raise table.build_ragged_error(start - 1, len(header))
    return indices, [*map(names.get, indices, generate_default_names(len(indices)), strict=True)]


def _find_first_non_empty(column: pl.Series) -> int | None:
    for cells in column.head(8), column:
        if (is_non_empty := cells.cast(pl.String).str.strip_chars() != "").any():
            return is_non_empty.arg_true()[0]
    return None


def _select_columns(table: RawTable, column_indices: list[int]) -> RawTable:
    """Return `table` with only `column_indices`. Raise ValueError if another column has a non-empty cell."""
    for index in sorted(set(range(len(table.columns))).difference(column_indices)):
        if (row_index := _find_first_non_empty(table.columns[index])) is not None:
            location = table.format_location(row_index)
            raise ValueError(f"{location} has a cell in column {index + 1}, which has no name. Name the column.")
    return replace(table, columns=[table.columns[index] for index in column_indices])


def _resolve_names(table: RawTable, file_names: Sequence[str], user_names: Sequence[str]) -> list[str]:
    """Return `user_names`, or else `file_names`, with a numeric suffix on each duplicate."""
    if user_names and len(user_names) != len(file_names):
        problem = t"has {format_count(len(file_names), 'column')}, but {Option('names')} gives {len(user_names):,}"
        raise ValueError(Message(t"{table.source} {problem}. Give a name for each."))
    names = [name or default for name, default in zip(user_names or file_names, file_names, strict=True)]
    unique_names = deduplicate_names(names)
    if renamed := [new for new, old in zip(unique_names, names, strict=True) if new != old]:
        log_warning(
            f"some columns of {table.source} have the same name, so the later ones are called {format_list(renamed)}."
        )
    return unique_names
