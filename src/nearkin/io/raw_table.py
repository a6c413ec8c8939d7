"""The unparsed cells of a file, with the line number of each row."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from nearkin._logging import Message, Option, format_count

# Four times Excel's limit. Each column has a fixed Python overhead, regardless of the row count.
MAX_COLUMNS = 65_536

# The maximum cell count that a compressed or sparse file may expand to: a few gigabytes in memory.
MAX_EXPANDED_CELLS = 100_000_000


@dataclass(frozen=True, eq=False, kw_only=True)
class RawTable:
    """Columns of unparsed cells, and the metadata that the file format provides."""

    source: str  # The file name, for messages.
    format: str  # For messages, such as "comma-separated".
    columns: list[pl.Series]  # Strings, unless the format has types.
    line_numbers: np.ndarray  # The 1-based line number at which each row starts.
    line_unit: str = "line"  # What the line numbers count: "line", "row", or "" to omit them from messages.
    ragged_rows: Mapping[int, Sequence[str]] = field(default_factory=dict)  # By line number: rows of another length.
    names: Sequence[str] | None = None  # The format's own column names. Empty if it has none; None if a header may.
    declared_kinds: Mapping[int, str] = field(default_factory=dict)  # By string column index: "number" or "date".
    index_column_count: int = 0  # The number of leading columns that are a pandas index.
    row_weights: np.ndarray | None = None  # For all rows of the file, if the format has weights.
    row_errors: Mapping[int, str] = field(default_factory=dict)  # By line number: the error if that row is data.
    formatted_floats: Collection[str] = ()  # The cells that the file stores as floats and the reader made strings.
    absent_is_zero: bool = False  # Whether a column that is absent from the file is all zeros, as in libsvm.
    is_utf8_without_bom: bool = False  # Whether the file is delimited UTF-8 text without a byte-order mark.
    has_escapes: bool = False  # Whether any cell had the apostrophe that escapes a formula.
    fraction_read: float | None = 1.0  # The fraction of the file that has been read through these rows, if known.

    def __len__(self) -> int:
        return len(self.line_numbers)

    @property
    def is_delimited(self) -> bool:
        return self.format.endswith("-separated")

    @property
    def column_kinds(self) -> dict[int, str]:
        """The kinds that the format declares, by column index. Type inference skips these columns."""
        typed_columns = () if self.names is None else enumerate(self.columns)
        numeric_kinds = {index: "number" for index, column in typed_columns if column.dtype.is_numeric()}
        return numeric_kinds | dict(self.declared_kinds)

    def format_location(self, row_index: int) -> str:
        """Return the file name and line number of `row_index`, for a message."""
        return f"{self.source}, {self.line_unit} {self.line_numbers[row_index]}" if self.line_unit else self.source

    def select_rows(self, rows: slice | np.ndarray) -> RawTable:
        """Return a table of `rows`, a slice or an index array."""
        return replace(self, columns=[column[rows] for column in self.columns], line_numbers=self.line_numbers[rows])

    def drop_rows(self, row_indices: Sequence[int] | np.ndarray) -> RawTable:
        """Return the table without `row_indices`."""
        return self.select_rows(np.delete(np.arange(len(self)), row_indices)) if len(row_indices) else self

    def find_empty_rows(self) -> np.ndarray:
        """Return the indices of the rows in which every cell is empty."""
        indices = np.arange(len(self))
        for column in sorted(self.columns, key=lambda column: column.dtype == pl.String):  # Numbers test fastest.
            cells = column if len(indices) == len(self) else column[indices]
            is_empty = cells.str.strip_chars().fill_null("") == "" if cells.dtype == pl.String else cells.is_null()
            indices = indices[is_empty.to_numpy()]
            if not len(indices):
                return indices
        return indices[~np.isin(self.line_numbers[indices], list(self.ragged_rows))]

    def drop_empty_rows(self) -> RawTable:
        """Return the table without the rows in which every cell is empty."""
        return self.drop_rows(self.find_empty_rows())

    def insert_empty_rows(self, line_numbers: Sequence[int]) -> RawTable:
        """Return the table with a row of nulls at each of `line_numbers`."""
        if not line_numbers:
            return self
        columns = [column.extend_constant(None, len(line_numbers)) for column in self.columns]
        extended = replace(self, columns=columns, line_numbers=np.append(self.line_numbers, line_numbers))
        return extended.select_rows(np.argsort(extended.line_numbers))

    def select_lines(self, after: float = 0, through: float = np.inf) -> RawTable:
        """Return the rows whose line number is greater than `after` and at most `through`."""
        return self.select_rows(slice(*self.line_numbers.searchsorted([after, through], side="right").tolist()))

    def validate_rows(self) -> RawTable:
        """Return the table, or raise ValueError if it still has a row that is in `row_errors` or `ragged_rows`."""
        if self.row_errors and len(indices := np.flatnonzero(np.isin(self.line_numbers, list(self.row_errors)))):
            raise ValueError(f"{self.source}: {self.row_errors[self.line_numbers[indices[0]]]}")
        if self.ragged_rows and len(indices := np.flatnonzero(np.isin(self.line_numbers, list(self.ragged_rows)))):
            raise self.build_ragged_error(indices[0], len(self.ragged_rows[self.line_numbers[indices[0]]]))
        return self

    def build_ragged_error(self, row_index: int, cell_count: int) -> ValueError:
        """Return the error for the row at `row_index`, whose `cell_count` differs from the column count."""
        expected = len(self.columns)
        problem = f"{cell_count + 1} is missing" if cell_count < expected else f"{expected + 1} is one too many"
        message = Message(
            t"{self.format_location(row_index)} has {format_count(cell_count, 'cell')} where the other rows have "
            t"{expected}, so column {problem}. Correct the row; or, if the file is not {self.format} or the row is no "
            t"data, give {Option('separator')}, {Option('skip')} or {Option('skip_last')}."
        )
        return ValueError(message)

    def get_text_rows(self, rows: slice) -> list[list[str]]:
        """Return `rows` as stripped strings, with "" for null. A ragged row has its original length."""
        padded = zip(*(column[rows].to_list() for column in self.columns), strict=True)
        originals = map(self.ragged_rows.get, self.line_numbers[rows].tolist(), padded, strict=True)
        return [["" if cell is None else str(cell).strip() for cell in row] for row in originals]


def concatenate_tables(tables: Sequence[RawTable]) -> RawTable:
    """Stack `tables`. A column that is numeric in some stays numeric if its strings in the others cast losslessly."""
    if len(tables) == 1:
        return tables[0]
    frames = [pl.DataFrame({str(index): column for index, column in enumerate(table.columns)}) for table in tables]
    dtypes = {name: dtype for frame in frames for name, dtype in frame.schema.items() if dtype != pl.String}
    for frame in frames:
        string_names = [name for name, dtype in frame.schema.items() if dtype == pl.String and name in dtypes]
        can_cast = frame.select(_can_parse_as(pl.col(name), dtypes[name]) for name in string_names)
        dtypes |= {column.name: pl.String() for column in can_cast if not column.item()}
    stacked = pl.concat([frame.cast(dtypes, strict=False) for frame in frames])  # type: ignore[arg-type]
    line_numbers = np.concatenate([table.line_numbers for table in tables])
    has_escapes = any(table.has_escapes for table in tables)
    return replace(tables[-1], columns=stacked.get_columns(), line_numbers=line_numbers, has_escapes=has_escapes)


def _can_parse_as(text: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    return (text.cast(dtype, strict=False).is_finite().fill_null(False) | (text == "")).all()


def can_cast_to_string(column: pl.Series) -> bool:
    """Return whether polars can cast the dtype of `column` to String."""
    return not (column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration))


def check_table_size(source: str, column_count: int, expanded_row_count: int = 0) -> None:
    """Raise ValueError above `MAX_COLUMNS`, or if expanding to `expanded_row_count` exceeds `MAX_EXPANDED_CELLS`."""
    if column_count > MAX_COLUMNS:
        raise ValueError(f"{source} has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}.")
    if column_count * expanded_row_count > MAX_EXPANDED_CELLS:
        raise ValueError(
            f"{source} would expand to {expanded_row_count:,} rows of {column_count:,} cells, and the limit is "
            f"{MAX_EXPANDED_CELLS:,} cells. Remove stray cells, or save it as CSV or Parquet."
        )


def _get_trimmed_length(row: list[str]) -> int:
    """Return the length of `row` without its trailing empty cells."""
    length = len(row)
    while length and not row[length - 1].strip():
        length -= 1
    return length


def build_raw_table(
    source: str, format: str, rows: list[list[str]], line_numbers: Sequence[int], column_count: int | None = None
) -> RawTable:
    """Transpose `rows` into a table. `column_count` defaults to the row length that accounts for the most cells."""
    if column_count is None:
        column_count = max(Counter(map(len, rows)).items(), key=lambda item: item[0] * item[1], default=(0, 0))[0]
    check_table_size(source, column_count)
    ragged = {line: row for line, row in zip(line_numbers, rows, strict=True) if len(row) != column_count}
    if ragged:
        # Only some rows may have a trailing separator. But an empty last cell can also hide an extra cell in the row.
        lengths = {_get_trimmed_length(row) for row in rows if len(row) == column_count}
        candidates = (line for line, row in ragged.items() if len(row) == _get_trimmed_length(row) or len(lengths) == 1)
        for line in [line for line in candidates if _get_trimmed_length(ragged[line]) == max(lengths, default=None)]:
            del ragged[line]
        rows = [row if len(row) == column_count else (row + [""] * column_count)[:column_count] for row in rows]
    transposed = zip(*rows, strict=True) if rows else [()] * column_count
    columns = [pl.Series(cells, dtype=pl.String) for cells in transposed]
    lines = np.array(line_numbers, np.int64)
    return RawTable(source=source, format=format, columns=columns, line_numbers=lines, ragged_rows=ragged)
