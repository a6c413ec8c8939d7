"""Classifying the rows of a `RawTable` as titles, headers, data, totals and footnotes.

A row is skipped only if it cannot be data, and every skipped row is logged. A total is verified against the column
sums, because its label is insufficient: Total is also a brand, and Average a grade.

A *value* is a cell that looks like a number, a date or a numeric code. A *word* is any other non-missing cell.
`value_columns` are the indices of the columns that hold mostly values.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, groupby, pairwise

import numpy as np
import polars as pl

from nearkin._logging import Message, Option, format_list, log_warning, truncate_text
from nearkin.io.raw_table import RawTable
from nearkin.preprocessing.parsing.dates import STARTS_WITH_YEAR, looks_like_date
from nearkin.preprocessing.parsing.numbers import (
    DECIMAL_FRACTION_PATTERN,
    DECIMAL_MARKS,
    MISSING_TOKENS,
    NUMBER_WITH_UNIT,
    coerce_numbers,
    looks_like_number,
    parse_by_decimal_mark,
)

# The number of rows that are inspected at each end of a table.
EDGE_ROWS = 60

# The number of cells that are inspected to find the value columns. More would slow the reading of a wide table.
MAX_SAMPLE_CELLS = 20_000

# With fewer rows below it, a data row can differ from them by chance as much as a numeric header does.
MIN_ROWS_BELOW_AXIS = 10

# The number of rows below the header that may hold units, or a survey's questions and their IDs.
MAX_EXTRA_HEADER_ROWS = 2

# The relative tolerance between a total and its column's sum or mean. A labeled total allows for rounded cells.
EXACT_RTOL, ROUNDED_RTOL = 1e-6, 2e-3

# Short columns are parsed in batches of this many cells, because each call has a fixed cost of some milliseconds.
BATCH_CELLS = 100_000

# The number of columns that are summed first, to rule out an unlabeled total cheaply.
PRECHECK_COLUMNS = 8

_TOTAL_LABEL = re.compile(
    r"((grand |sub-?)?totals?|sum|summe|[合小]\s*计|总\s*计|總計|合計|汇总|average|mean|平均[值分]?)[:：]?",
    re.IGNORECASE,
)
_SUBTOTAL_KEYWORD = r"(?i)\b(sub-?)?total\b|\bsumme?\b|[合小总]\s*计|[總合]計|汇总"

# Digits with punctuation between them, such as a telephone number or a range.
_NUMERIC_CODE = re.compile(r"\d[-\d/.:+\s]*\d")

_FOOTNOTE = re.compile(
    r"[*#`]|(sources?|notes?|注|备注|说明|数据来源|来源|资料来源|[制填]表(人|日期)?)\s*[:：]",
    re.IGNORECASE,
)

Row = list[str]


def detect_header(
    table: RawTable,
    header: bool | None,
    detect_titles: bool,
    is_header: Callable[[Row], bool | None],
    has_user_names: bool,
) -> tuple[Row | None, int]:
    """Find the header and the first data row, and log the skipped rows.

    Parameters
    ----------
    table : RawTable
        The first chunk of a file.
    header : bool or None
        Whether the file has a header, or None to detect that.
    detect_titles : bool
        Whether to detect titles and extra header rows.
    is_header : callable
        Returns whether a row is the header, or None if the caller cannot determine that.
    has_user_names : bool
        Whether the user supplied the column names. If so, only words above values count as a header.

    Returns
    -------
    names : list of str or None
        The header, if there is one.
    start : int
        The index of the first data row.
    """
    rows, column_count = table.get_text_rows(slice(EDGE_ROWS)), len(table.columns)
    max_non_empty = max(map(_count_non_empty, _filter_by_length(rows, column_count)), default=0)
    if header is not False and (index := _find_short_header(table, rows)) is not None:
        log_warning(
            f"{table.format_location(index)} is one name short, so the first column has none, "
            "as when R writes row names."
        )
        rows[index] = ["", *rows[index]]
    first_index = 0
    while detect_titles and first_index + 1 < len(rows):
        if not _is_title(rows[first_index], column_count, max_non_empty) or is_header(rows[first_index]):
            break
        first_index += 1
    rows_below = _filter_by_length(rows[first_index + 1 :], column_count)
    value_columns = _find_value_columns(rows_below[len(rows_below) // 8 :])

    # An export's metadata rows may have more non-empty cells than a title, but fewer than the header below them.
    full_index = next(
        (index for index in range(first_index, len(rows) - 1) if _count_non_empty(rows[index]) >= max_non_empty),
        first_index,
    )
    is_full_header = len(rows[full_index]) == column_count and all(
        _is_word(rows[full_index][index]) for index in value_columns
    )
    has_evidence = len(value_columns) > 1 or (
        value_columns and 4 * _count_non_empty(rows[first_index]) <= 3 * max_non_empty
    )
    if detect_titles and header is not False and is_full_header and has_evidence:
        first_index = full_index

    names = rows[first_index]
    if header is None and has_user_names:
        header = _has_words_above_values(names, rows_below, value_columns)
    if header is None:
        header = is_header(names)
    if header is None:
        header = _infer_is_header(
            table, first_index, names, _filter_by_length(rows[first_index + 1 :], column_count), value_columns
        )
    if header is None:
        problem = f"{table.format_location(first_index)} could be column names, or data"
        if words := _select_words(names, value_columns):
            problem += f", with {truncate_text(words[min(words)])!r} as a bad cell in column {min(words) + 1}"
        raise ValueError(Message(t"{problem}. Say which, with {Option('header', True)} or {Option('header', False)}."))
    if not header:
        start = next(
            (index for index in range(first_index) if not _is_comment_row(rows[index], column_count, value_columns)),
            first_index,
        )
        _warn_skipped_rows(table, range(start), "a title", "skip")
        return None, start

    skipped = list(range(first_index))
    for extra_index in range(
        first_index + 1, min(first_index + 1 + MAX_EXTRA_HEADER_ROWS, len(rows) - 1) if detect_titles else 0
    ):
        rows_below = _filter_by_length(rows[extra_index + 1 :], column_count)
        if not _is_extra_header(table, extra_index, rows[extra_index], rows_below, value_columns):
            break
        if extra_index == first_index + 1 and len({"", *rows[extra_index]}) > len({"", *names}):
            # The first row names column groups.
            names = [lower or upper for upper, lower in zip(names, rows[extra_index], strict=False)]
            skipped.append(first_index)
        else:
            skipped.append(extra_index)
    _warn_skipped_rows(table, skipped, "a title or a second header", "skip")
    return names, len(skipped) + 1


def find_data_end(table: RawTable, iter_previous_chunks: Callable[[], Iterable[Mapping[int, pl.Series]]]) -> int:
    """Find the end of the data, and log the footnotes and totals below it.

    Parameters
    ----------
    table : RawTable
        The last chunk of a file.
    iter_previous_chunks : callable
        Returns the preceding chunks, each as its columns by index. It is called only to verify a total.

    Returns
    -------
    int
        The number of data rows in `table`.
    """
    offset, column_count = max(len(table) - EDGE_ROWS, 0), len(table.columns)
    rows = table.get_text_rows(slice(offset, None))
    value_columns = _find_value_columns(_filter_by_length(rows[: len(rows) * 2 // 3 + 1], column_count))

    def sum_above(stop: int, column_indices: list[int]) -> np.ndarray:
        last_chunk = {index: table.columns[index][: offset + stop] for index in column_indices}
        return _sum_columns(chain(iter_previous_chunks(), [last_chunk]), column_indices)

    while len(rows) > 1 and (
        _is_comment_row(rows[-1], column_count, value_columns) or _ends_with_total(rows, column_count, sum_above)
    ):
        rows.pop()
    end = offset + len(rows)
    _warn_skipped_rows(table, range(end, len(table)), "a footnote or a total", "skip_last")
    return end


def _warn_skipped_rows(table: RawTable, row_indices: Iterable[int], reason: str, option_name: str) -> None:
    for index in row_indices:
        text = truncate_text(" ".join(filter(None, *table.get_text_rows(slice(index, index + 1)))))
        log_warning(
            t"skipped {table.format_location(index)} as {reason}: {text!r} ({Option(option_name, 0)} keeps it)."
        )


# Cells and columns


def _count_non_empty(row: Row) -> int:
    return len(row) - row.count("")


def _filter_by_length(rows: list[Row], length: int) -> list[Row]:
    return [row for row in rows if len(row) == length]


def _is_value(cell: str) -> bool:
    return cell.isdecimal() or looks_like_number(cell) or looks_like_date(cell) or bool(_NUMERIC_CODE.fullmatch(cell))


def _is_word(cell: str) -> bool:
    return cell != "" and cell.lower() not in MISSING_TOKENS and not _is_value(cell)


def _select_words(row: Row, column_indices: Iterable[int]) -> dict[int, str]:
    return {index: row[index] for index in column_indices if index < len(row) and _is_word(row[index])}


def _select_values(row: Row, column_indices: Iterable[int]) -> dict[int, str]:
    return {index: row[index] for index in column_indices if index < len(row) and _is_value(row[index])}


def _drop_missing(cells: Iterable[str]) -> list[str]:
    return [cell for cell in cells if cell and cell.lower() not in MISSING_TOKENS]


def _find_value_columns(rows: list[Row]) -> list[int]:
    """Return the indices of the columns of `rows` that hold more values than words."""
    columns = zip(*rows[: max(MAX_SAMPLE_CELLS // len(rows[0]), 6)], strict=True) if rows else ()
    non_missing = map(_drop_missing, columns)
    return [index for index, cells in enumerate(non_missing) if 2 * sum(map(_is_value, cells)) > len(cells)]


def _find_categorical_columns(column_indices: Iterable[int], rows: list[Row]) -> list[int]:
    """Return those of `column_indices` that have at most half as many distinct cells as there are `rows`."""
    return [index for index in column_indices if 2 * len({row[index] for row in rows}) <= len(rows)]


def _count_recurring(table: RawTable, row_index: int, cells: dict[int, str]) -> int:
    """Count the `cells` of the row at `row_index` that recur below it in their column, or whose unit does."""

    def is_recurring(cell: str, column: pl.Series) -> bool:
        unit = re.match(NUMBER_WITH_UNIT, cell)
        return cell in column or (unit is not None and unit[1] in column.head(EDGE_ROWS).str.extract(NUMBER_WITH_UNIT))

    return sum(
        is_recurring(cell, table.columns[index][row_index + 1 :].str.strip_chars()) for index, cell in cells.items()
    )


# Titles, headers and footnotes


def _is_title(row: Row, column_count: int, max_non_empty: int) -> bool:
    """Return whether `row` is too sparse to be the header of rows that have up to `max_non_empty` non-empty cells."""
    is_sparse = 2 * _count_non_empty(row) <= max_non_empty
    if len(row) != column_count:
        return is_sparse or len(row) < column_count or bool(_FOOTNOTE.match(row[0]))
    return is_sparse and not (max_non_empty == column_count == 2 and row[-1])  # An unnamed index and one column.


def _is_comment_row(row: Row, column_count: int, value_columns: list[int]) -> bool:
    """Return whether `row` has only words, where a data row would have more cells or a value."""
    non_empty = [index for index, cell in enumerate(row) if cell]
    first_cell, values = row[non_empty[0]], _select_values(row, non_empty)
    if column_count == 1 or not _is_word(first_cell):
        return False
    if _FOOTNOTE.match(first_cell) and (len(row) != column_count or len(non_empty) == 1):
        return first_cell[0] not in "*#" or values.keys().isdisjoint(value_columns)
    is_short = len(row) < column_count or (len(non_empty) == 1 and column_count > 2)
    is_sparse = 2 * len(non_empty) <= column_count and is_short
    return len(row) == 1 or (is_sparse and non_empty[0] in value_columns and not values)


def _has_words_above_values(row: Row, rows_below: list[Row], value_columns: list[int]) -> bool:
    """Return whether `row` has words, and no values, in `value_columns` and in columns of cells such as 12 kg."""
    has_unit = re.compile(NUMBER_WITH_UNIT).match
    columns = map(_drop_missing, zip(*rows_below, strict=True))
    indices = value_columns + [index for index, cells in enumerate(columns) if cells and all(map(has_unit, cells))]
    words, values = _select_words(row, indices), _select_values(row, indices)
    return bool(words) and not values and not any(map(has_unit, words.values()))


def _find_short_header(table: RawTable, rows: list[Row]) -> int | None:
    """Return the index of a header directly above the data that clearly lacks only the first column's name."""
    column_count = len(table.columns)
    start = next((index for index, row in enumerate(rows) if len(row) == column_count), 0)
    if (
        column_count < 3
        or not start
        or not len(rows[start - 1]) == _count_non_empty(rows[start - 1]) == column_count - 1
    ):
        return None
    data = _filter_by_length(rows[start:], column_count)
    value_columns, first_cells = _find_value_columns(data), [row[0] for row in data]
    is_unique = len(set(first_cells)) == len(first_cells)
    are_row_names = is_unique and not any(re.match(DECIMAL_FRACTION_PATTERN, cell) for cell in first_cells)
    words = _select_words(["", *rows[start - 1]], range(column_count))
    if _FOOTNOTE.match(rows[start - 1][0]) or len(words) < column_count - 1:
        return None
    is_above_data = not _infer_is_header(table, start, data[0], data[1:], value_columns)
    return start - 1 if is_above_data and (are_row_names or value_columns == [*range(1, column_count)]) else None


def _is_extra_header(
    table: RawTable, row_index: int, row: Row, rows_below: list[Row], value_columns: list[int]
) -> bool:
    """Return whether `row` holds units or names: it has words in `value_columns`, and none of its words recurs.

    A single such word may be an invalid cell, so it must be alone in `row` or accompany two words in categorical
    columns. A row of only dashes underlines the header, or means that there are no units.
    """
    if re.fullmatch("[-–:]+", "".join(row)) and len(row) > 1:
        return True
    words, words_above_values = _select_words(row, range(len(table.columns))), _select_words(row, value_columns)
    if not words_above_values or _select_values(row, value_columns):
        return False
    is_empty_elsewhere = len(value_columns) >= 2 and all(
        index in value_columns for index, cell in enumerate(row) if cell
    )
    categorical_columns = _find_categorical_columns(words.keys() - value_columns, rows_below)
    has_evidence = len(words_above_values) > 1 or is_empty_elsewhere or len(categorical_columns) > 1
    return has_evidence and not _count_recurring(table, row_index, words)


def _infer_is_header(
    table: RawTable, row_index: int, row: Row, rows_below: list[Row], value_columns: list[int]
) -> bool | None:
    """Return whether `row` is a header, or None if that is ambiguous.

    A word in one of `value_columns` is evidence of a header. A cell that recurs in its column is evidence of data.
    """
    words, values = _select_words(row, value_columns), _select_values(row, value_columns)
    if words and not values:
        return True
    labels = {
        index: cell for index, cell in enumerate(row[: len(table.columns)]) if cell and index not in value_columns
    }
    recurring_count = _count_recurring(table, row_index, labels)
    if not value_columns:
        if not rows_below and any(map(_is_value, row)):
            return False
        return None if 0 < 2 * recurring_count < len(labels) else recurring_count == 0
    if not recurring_count:
        if value_columns == [0] and not row[0]:  # An unnamed index, and otherwise only text columns.
            return True
        if _are_sequential_names([*values.values()], has_words=bool(words)):
            could_be_data = not words and all(other[index].isdecimal() for other in rows_below for index in values)
            return None if could_be_data else True
        has_name = bool(words or _select_words(row, _find_categorical_columns(labels, rows_below)))
        if (is_numeric_axis := _is_numeric_axis(values, rows_below, has_name)) is not False:
            return is_numeric_axis
        if len(words) > len(values):
            return True
    return None if words else False


def _are_sequential_names(values: Sequence[str], has_words: bool) -> bool:
    """Return whether `values` are a sequence such as 0, 1, 2, or are years or dates in a row that `has_words`."""
    if has_words and all(re.fullmatch(STARTS_WITH_YEAR, value) for value in values):
        return len(values) > 1 or len(values[0]) <= 5
    if len(values) < (2 if has_words else 3) or not all(map(str.isdecimal, values)):
        return False
    steps = {int(current) - int(previous) for previous, current in pairwise(values)}
    return steps == {1} or (has_words and len(values) > 3 and len(steps) == 1 and steps != {0})


def _is_numeric_axis(values: dict[int, str], rows_below: list[Row], has_name: bool) -> bool | None:
    """Return whether `values` name their columns, as wavelengths or depths do, or None if that is ambiguous.

    They must be strictly monotonic, and differ from `rows_below` by two criteria, because a data row may meet one.
    """
    if len(values) < 3 or len(rows_below) < MIN_ROWS_BELOW_AXIS:
        return False
    axis = coerce_numbers(pl.Series(values.values())).to_numpy()
    if not ((np.diff(axis) > 0).all() or (np.diff(axis) < 0).all()):
        return False
    cells = pl.Series([row[index] for row in rows_below for index in values])
    matrix = coerce_numbers(cells).to_numpy().reshape(len(rows_below), -1)
    minima, maxima = np.fmin.reduce(matrix), np.fmax.reduce(matrix)
    is_outlier = ((axis < 2 * minima - maxima) | (axis > 2 * maxima - minima)).all() and (maxima > minima).any()
    steps = np.diff(np.vstack([axis, matrix]))
    is_uniform = np.isclose(steps, steps[:, :1]).all(axis=1) & (steps[:, 0] != 0)
    is_only_uniform_row = len(axis) > 3 and is_uniform[0] and not is_uniform[1:].any()
    if np.count_nonzero([is_outlier, is_only_uniform_row, has_name]) >= 2:
        return True
    return None if is_outlier else False


# Totals


def drop_subtotals(table: RawTable) -> RawTable:
    """Drop the rows of `table` that are labeled as totals and hold the sums of the rows since the previous label."""
    text_columns = [column for column in table.columns[:3] if column.dtype == pl.String]
    has_keyword = [column.str.contains(_SUBTOTAL_KEYWORD).fill_null(False) for column in text_columns]
    labeled_rows = np.flatnonzero(np.any(has_keyword, axis=0))
    interior_count = np.count_nonzero(labeled_rows < len(table) - 1)  # A label on only the last row is no subtotal.
    if not interior_count or 3 * interior_count > len(table):
        return table
    values = np.column_stack([coerce_numbers(column) for column in table.columns])
    subtotals = []
    for previous, index in pairwise([-1, *labeled_rows.tolist()]):
        group, is_number = values[previous + 1 : index], ~np.isnan(values[index])
        is_sum = np.isclose(np.nansum(group, axis=0), values[index], rtol=EXACT_RTOL) & (values[index] != 0)
        if len(group) and 2 * is_sum.sum() >= is_number.sum() > 0:  # The other cells may be means or rates.
            subtotals.append(index)
    if subtotals:
        location = f"{table.source}, {table.line_unit} {format_list(table.line_numbers[subtotals])}"
        log_warning(t"skipped {location} as a total of the rows above ({Option('skip_last', 0)} keeps it).")
    return table.drop_rows(subtotals)


def _ends_with_total(rows: list[Row], column_count: int, sum_above: Callable[[int, list[int]], np.ndarray]) -> bool:
    """Return whether the last of `rows` is a total. `sum_above(stop, indices)` sums columns up to `rows[stop]`."""
    *previous_rows, row = rows
    label, stop = _get_total_label(row), len(previous_rows)
    if len(row) != column_count or stop < (2 if label else 5) or (row[0] and not label):
        return False
    indices = coerce_numbers(pl.Series(row)).is_not_null().arg_true().to_list()
    cells = [row[index] for index in indices]
    if not label:
        # Every cell must be a sum, so the first few columns nearly always show that the row is data.
        return len(cells) == _count_non_empty(row) and all(
            _matches_sums(cells[:cell_count], sum_above(stop, indices[:cell_count]), has_label=False)
            for cell_count in sorted({min(PRECHECK_COLUMNS, len(cells)), len(cells)})
        )
    if label in map(_get_total_label, previous_rows):
        return False
    # A row of means may be between the data and its sums, or vice versa.
    stops = [stop, stop - 1] if _get_total_label(previous_rows[-1]) else [stop]
    if cells and any(_matches_sums(cells, sum_above(stop, indices), has_label=True) for stop in stops):
        return True
    log_warning(
        t"kept the last row, {label!r}, as data: no sums or means were found in it ({Option('skip_last', 1)} skips it)."
    )
    return False


def _get_total_label(row: Row) -> str | None:
    first_cell = next(filter(None, row), "")
    return first_cell if _TOTAL_LABEL.fullmatch(first_cell) else None


def _sum_columns(chunks: Iterable[Mapping[int, pl.Series]], column_indices: Sequence[int]) -> np.ndarray:
    """Return the sum, the count of numbers and the nonzero count, for each of `column_indices` and decimal mark."""
    sums = np.zeros((len(column_indices), len(DECIMAL_MARKS), 3))
    for chunk in chunks:
        columns = [(sum_index, chunk[index]) for sum_index, index in enumerate(column_indices) if index in chunk]
        for _, batch in groupby(columns, lambda item: (item[1].dtype, item[0] * len(item[1]) // BATCH_CELLS)):
            sum_indices, cells = map(list, zip(*batch, strict=True))
            values = (
                parse_by_decimal_mark(pl.concat(cells)).to_numpy().reshape(len(sum_indices), -1, len(DECIMAL_MARKS))
            )
            sums[sum_indices] += np.nansum(np.stack([values, ~np.isnan(values), np.abs(values) > 0], axis=-1), axis=1)
    return sums


def _matches_sums(cells: Sequence[str], sums: np.ndarray, has_label: bool) -> bool:
    """Return whether `cells` are a total of the columns that `sums`, from `_sum_columns`, describes.

    Without a label, all must be sums. With one, all must be sums or means, or half must be sums: the rest may be rates.
    """
    for mark_index, parsed in enumerate(parse_by_decimal_mark(pl.Series(cells, dtype=pl.String))):
        values, (totals, counts, nonzero_counts) = parsed.to_numpy(), sums[:, mark_index].T
        is_sum = np.isclose(totals, values, rtol=ROUNDED_RTOL if has_label else EXACT_RTOL, atol=0) & (values != 0)
        if has_label:
            is_mean = [*map(_rounds_to, totals / np.maximum(counts, 1), values, cells, strict=True)]
            if 2 * (is_sum & (nonzero_counts > 1)).sum() >= len(cells) or (is_sum | is_mean).all():
                return True
        elif (is_sum & (nonzero_counts > 2)).all():
            return True
    return False


def _rounds_to(exact: float, value: float, text: str) -> bool:
    """Return whether `exact` equals `value` to the number of decimals in `text`, from which `value` was parsed."""
    decimals = len(re.sub(r"^[^.,]*|\D", "", text)) + 2 * ("%" in text)
    return math.isclose(exact, value, rel_tol=ROUNDED_RTOL, abs_tol=0.51 * 0.1**decimals)
