"""Parsing string columns into typed columns. A cell that is invalid for its column's type is an error."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal, cast

import numpy as np
import polars as pl

from nearkin._logging import Message, Option, log_warning, truncate_text
from nearkin.preprocessing.column_names import get_column_name, is_id_name, may_be_id_name
from nearkin.preprocessing.parsing import dates, labels, numbers
from nearkin.preprocessing.parsing.dates import DATE_ORDERS
from nearkin.preprocessing.parsing.numbers import (
    DECIMAL_MARKS,
    MAX_MIXED_CATEGORIES,
    MAX_TYPO_FRACTION,
    is_valid_in_any,
)

# The rows per column, and the cells in total, that are sampled to infer a table's number and date formats.
SAMPLE_ROWS, SAMPLE_CELLS = 2000, 100_000

# Among integers, this many distinct codes such as A or 12B make the column categorical. Two may be missing markers.
MIN_DISTINCT_CODES = 3

# The names of the time zones whose offset from UTC is always 0.
UTC_NAMES = "UTC", "Etc/UTC", "GMT", "Etc/GMT", "+00:00"

# The zone of a text column that has a nonzero offset from UTC. An offset does not identify a named zone.
UTC_OFFSETS = "offsets"

# By `ParseCandidates.kind`, the options that select a format.
FORMAT_OPTIONS = {
    "number": Message(t"{Option('decimal', '.')} or {Option('decimal', ',')}"),
    "date": Message(Option("date_order", DATE_ORDERS)),
}
_CATEGORICAL_ADVICE = t"or give {Option('categorical')} if the column holds categories."


@dataclass(frozen=True, kw_only=True)
class CellOptions:
    """The user's options for parsing cells, as `read_table` describes them."""

    decimal: str | None = None
    date_order: str | None = None
    missing: Sequence[str] = ()
    exact_labels: bool = False

    def __post_init__(self) -> None:
        if self.decimal not in (None, *DECIMAL_MARKS):
            raise ValueError(f"The decimal mark must be '.' or ',', not {self.decimal!r}.")
        if self.date_order not in (None, *DATE_ORDERS):
            raise ValueError(f"The date order must be one of {', '.join(DATE_ORDERS)}, not {self.date_order!r}.")


@dataclass(frozen=True, kw_only=True)
class ParseCandidates:
    """A column's values under each format: 1.250 depends on the decimal mark, and 03/04/2024 on the date order."""

    kind: Literal["number", "date"]
    cells: pl.Series
    distinct: pl.Series
    values: pl.DataFrame  # Of `distinct`, with one column per format. Null where a cell is invalid in that format.
    describe_cell: Callable[[pl.Series, int], str]  # Identifies one of `cells` in an error message.
    advice: str  # Ends the error for a cell that is invalid in every format.
    cell_errors: Mapping[str, str] = field(default_factory=dict)  # By such a cell, the specific problem, if known.

    def get_valid_formats(self) -> list[str]:
        """Return the formats in which every cell is valid."""
        return [values.name for values in self.values if not values.has_nulls()]

    def validate_format(self, format: str) -> None:
        """Raise ValueError if any cell is invalid in `format`."""
        if (values := self.values[format]).has_nulls():
            cell = self._describe_distinct(index := values.index_of(None) or 0)
            if self.get_valid_formats():
                advice = t"Correct it, or give {FORMAT_OPTIONS[self.kind]}."
                raise ValueError(Message(t"{cell} is not in the format that the rows above were read in. {advice}"))
            problem = self.cell_errors.get(self.distinct[index], f"is not a {self.kind}")
            raise ValueError(Message(t"{cell} {problem}. {self.advice}"))

    def describe_ambiguity(self, format: str, other_format: str) -> str | None:
        """Describe the first cell that has different values in `format` and `other_format`, or return None."""
        if format == other_format or not {format, other_format} <= {*self.values.columns}:
            return None
        first, second = self.values[format], self.values[other_format]
        index = (first != second).index_of(True)
        return None if index is None else f"{self._describe_distinct(index)} could be {first[index]} or {second[index]}"

    def apply_format(self, format: str) -> pl.Series:
        """Return the column parsed in `format`, narrowed to Int64 or Date if that is lossless."""
        self.validate_format(format)
        values = self.values[format]
        if values.dtype.is_float() and numbers.are_exact_integers(values.to_numpy()):
            values = values.cast(pl.Int64)
        elif values.dtype == pl.Datetime and (values.dt.truncate("1d") == values).all():
            values = values.dt.date()
        return self.cells.replace_strict(self.distinct, values, default=None, return_dtype=values.dtype)

    def _describe_distinct(self, index: int) -> str:
        return self.describe_cell(self.cells, self.cells.index_of(self.distinct[index]) or 0)


@dataclass(eq=False)
class ColumnParser:
    """Parses the columns of one table or chunk, and uses the other columns to resolve an ambiguous format.

    Parameters
    ----------
    columns : sequence of polars.Series
        The cells, as strings or already typed. Each series has its column's name.
    format_location : callable
        Maps a row index to its location, for an error message.
    options : CellOptions
        The user's options.
    declared_kinds : mapping
        By column name, "number", "date" or "category", if the file format declares it.
    formatted_floats : collection of str
        The cells that were floats in the input and were converted to strings. They are no evidence of a decimal mark.
    is_file : bool
        Whether the table is a file, and not a data frame.
    default_decimal : "." or None
        The decimal mark of a cell such as 1.234 when there is no other evidence.
    inferred : dict
        By kind and column name, the formats, units and time zones inferred so far. The chunks of a file share it.

    Examples
    --------
    >>> ColumnParser([pl.Series("price", ["1.234,5", "NA"])]).parse_column(0).to_list()
    [1234.5, None]
    """

    columns: Sequence[pl.Series]
    format_location: Callable[[int], str] = "Row {}".format
    options: CellOptions = field(default_factory=CellOptions)
    declared_kinds: Mapping[str, str] = field(default_factory=dict)
    formatted_floats: Collection[str] = ()
    is_file: bool = False
    default_decimal: str | None = "."
    inferred: dict[tuple[str, str], str] = field(default_factory=dict)

    def parse_column(self, index: int, as_labels: bool = False) -> pl.Series:
        """Parse the column at `index` as labels if `as_labels`, or else as its declared or inferred type."""
        column = self.columns[index]
        kind = "category" if as_labels else self.declared_kinds.get(get_column_name(column))
        if kind == "category":
            return self.parse_labels(column).cast(pl.Categorical) if column.dtype == pl.String else column
        if kind == "date":
            return self._parse_dates(column)
        return self.parse_numbers(column) if kind == "number" else self._parse_inferred_type(column)

    def _parse_inferred_type(self, column: pl.Series) -> pl.Series:
        """Parse `column` as the type of most of its cells."""
        if column.dtype != pl.String:
            return self._convert_if_compact_dates(self.mask_missing(column))
        if (converted := self._try_cast_numbers(column)) is not None and converted.count():
            if numbers.are_digit_codes(_sample_cells(column)):
                return self.parse_text(column)
            return self._convert_if_compact_dates(converted)

        sample = self._mask_missing_tokens(_sample_cells(column)).drop_nulls()
        if len(sample) < SAMPLE_ROWS / 20 < len(column):  # Mostly missing, so sample only the other cells.
            sample = _sample_cells(self._mask_missing_tokens(column).drop_nulls())
        if sample.is_empty() or numbers.are_digit_codes(sample):
            parsed = self.parse_labels(column)
            return parsed if parsed.count() else parsed.cast(pl.Float64)
        if sample.str.to_lowercase().is_in(["true", "false"]).all():
            with suppress(ValueError):  # The column may have other labels outside the sample.
                return self.parse_booleans(column)
        if _are_ids(sample):
            converted = self._try_cast_numbers(self._mask_missing_tokens(column))
            return self.parse_labels(column) if converted is None else converted
        if sample.str.contains("[0-9０-９]").any():
            is_date = is_valid_in_any(dates.parse_dates(sample), DATE_ORDERS)
            if _is_majority(sample, is_date) and not dates.are_date_like_labels(sample):
                return self._parse_dates(column)
            if _is_numeric_column(sample):
                return self._convert_if_compact_dates(self.parse_numbers(column))
        return self.parse_labels(column, merge_variants=not labels.is_free_text(column))

    def mask_missing(self, column: pl.Series, extra_markers: Sequence[str] = ()) -> pl.Series:
        """Return `column` with null for the markers in `options.missing` and `extra_markers`."""
        markers = (*self.options.missing, *extra_markers)
        if markers and column.dtype == pl.Categorical:
            return _set_null(column, column.cast(pl.String).is_in(markers))
        if not markers or not (column.dtype == pl.String or column.dtype.is_numeric()):
            return column
        matches_value = column.cast(pl.Float64, strict=False).is_in(numbers.parse_numeric_markers(markers))
        return _set_null(column, matches_value | column.cast(pl.String).str.strip_chars().is_in(markers))

    def parse_text(self, column: pl.Series) -> pl.Series:
        """Return `column` as stripped strings, with null for empty cells and for `options.missing`."""
        cells = self.mask_missing(convert_durations(column)).cast(pl.String).str.strip_chars()
        return _set_null(cells, cells == "")

    def _mask_missing_tokens(self, column: pl.Series) -> pl.Series:
        cells = self.parse_text(column)
        is_missing = cells.str.to_lowercase().is_in(numbers.MISSING_TOKENS)
        self._warn_spreadsheet_errors(cells.filter(is_missing))
        return _set_null(cells, is_missing)

    def _warn_spreadsheet_errors(self, cells: pl.Series) -> None:
        key = "error", cells.name
        if (
            len(cells)
            and key not in self.inferred
            and len(errors := cells.filter(cells.is_in(numbers.SPREADSHEET_ERRORS)))
        ):
            self.inferred[key] = errors[0]
            log_warning(f"in {get_column_name(cells)}, read spreadsheet errors such as {errors[0]} as missing values.")

    def parse_labels(self, column: pl.Series, merge_variants: bool = True) -> pl.Series:
        """Parse a string `column` as labels. `merge_variants` replaces each by its most frequent variant."""
        may_be_unique = len(column) > 100 * SAMPLE_ROWS and _sample_cells(column).n_unique() > 0.98 * SAMPLE_ROWS
        if may_be_unique and cast(int, column.approx_n_unique()) > len(column) / 2:  # Names or IDs, which are dropped.
            return self.parse_text(column)
        original, counts = column.drop_nulls().alias("label").value_counts()
        cleaned = self.parse_text(original).str.normalize("NFC")
        self._warn_spreadsheet_errors(cleaned.alias(column.name))
        cleaned = _set_null(cleaned, cleaned.is_in(labels.ALWAYS_MISSING))
        if not self.options.exact_labels:
            if cleaned.is_in(labels.USUALLY_MISSING).any():
                cleaned = _set_null(cleaned, cleaned.is_in([*labels.find_missing_labels(set(cleaned.drop_nulls()))]))
            if merge_variants:
                cleaned = labels.merge_label_variants(cleaned.alias(column.name), counts, self.is_file)
        is_changed = original.ne_missing(cleaned)
        return column.replace(original.filter(is_changed), cleaned.filter(is_changed)) if is_changed.any() else column

    def parse_booleans(self, column: pl.Series) -> pl.Series:
        """Parse `column` as true and false, yes and no, or 1 and 0. Raise ValueError for any other cell."""
        cells = self._mask_missing_tokens(column)
        parsed = cells.str.to_lowercase().replace_strict(labels.BOOLEANS, default=None, return_dtype=pl.Boolean)
        return self._require_parsed(cells, parsed, "true or false")

    def parse_numbers(self, column: pl.Series, advice: str | None = None, unit: str | None = None) -> pl.Series:
        """Parse `column` as numbers. `advice` ends the error for any other cell. `unit` is the training data's."""
        remedy = t"give {Option('missing')}" if self.is_file else "empty it"
        advice = advice or Message(t"Correct it, or {remedy} if it marks a missing value, {_CATEGORICAL_ADVICE}")
        return self.mask_missing(self._resolve_format(self.parse_number_candidates(column, advice, unit=unit)))

    def parse_number_candidates(
        self, column: pl.Series, advice: str, has_decimal_point: bool | None = None, unit: str | None = None
    ) -> pl.Series | ParseCandidates:
        """Return the numbers if the decimal mark is irrelevant or known to be a point, or else the candidates.

        `has_decimal_point` overrides the property of that name.
        For queries, `unit` is that of the training rows, or "" if they had none.
        """
        if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Duration):
            return convert_durations(column)
        if column.dtype == pl.String and (converted := self._try_cast_numbers(column, has_decimal_point)) is not None:
            return converted
        cells = self._mask_missing_tokens(column)
        if (converted := self._try_cast_numbers(cells, has_decimal_point)) is not None:
            return converted
        distinct = cells.drop_nulls().unique(maintain_order=True)
        parsed = numbers.parse_numbers(distinct)
        parsed = parsed.with_columns(
            parsed["."].zip_with(distinct.is_in([*self.formatted_floats]), parsed[","]).alias(",")
        )
        if unit is None and parsed["has_letters"].any() and not parsed["has_letters"].all():
            sample = _sample_cells(cells.drop_nulls())
            if not numbers.are_quantities(sample, numbers.parse_numbers(sample)):
                parsed = numbers.parse_numbers(_set_null(distinct, parsed["has_letters"]))
        is_valid, cell_errors = self._check_units(distinct, parsed, unit)
        return ParseCandidates(
            kind="number",
            cells=cells,
            distinct=distinct,
            values=parsed.select(pl.when(is_valid).then(pl.col(self.options.decimal or DECIMAL_MARKS))),
            describe_cell=self._describe_cell,
            advice=advice,
            cell_errors=cell_errors,
        )

    def _check_units(
        self, cells: pl.Series, parsed: pl.DataFrame, training_unit: str | None
    ) -> tuple[pl.Series, dict[str, str]]:
        """Return a mask of the `cells` that have the column's unit or none, and the error for the first other cell."""
        unit = training_unit or self.get_unit(cells) or numbers.infer_unit(cells, parsed, training_unit is not None)
        self.inferred["unit", cells.name] = unit
        is_valid = numbers.matches_unit(cells, parsed, unit)
        if (index := is_valid.index_of(False)) is None:
            return is_valid, {}
        actual, expected = (f"the unit {name!r}" if name else "no unit" for name in (parsed["unit"][index], unit))
        reference = "the training rows" if training_unit == unit else "other cells"
        return is_valid, {cells[index]: f"has {actual}, but {reference} have {expected}"}

    def get_unit(self, column: pl.Series) -> str:
        """Return the currency or unit that was inferred when `column` was parsed, or ""."""
        return self.inferred.get(("unit", column.name), "")

    def _try_cast_numbers(self, cells: pl.Series, has_decimal_point: bool | None = None) -> pl.Series | None:
        """Apply `try_cast_numbers`, unless `cells` have a missing marker or a point may be a thousands separator."""
        if self.mask_missing(cells).null_count() > cells.null_count():
            return None
        converted = numbers.try_cast_numbers(cells)
        if converted is None or converted.dtype.is_integer():
            return converted
        return converted if (self.has_decimal_point if has_decimal_point is None else has_decimal_point) else None

    def _parse_dates(self, column: pl.Series) -> pl.Series:
        """Parse `column` as dates. If its text has time zones, the timestamps have the zone UTC."""
        parsed = self._resolve_format(self.parse_date_candidates(column))
        if column.dtype.is_temporal() or parsed.dtype == pl.Time or ("zone", column.name) not in self.inferred:
            return parsed
        return parsed.cast(pl.Datetime("us")).dt.replace_time_zone("UTC")

    def has_local_zone(self, column: pl.Series) -> bool:
        """Return whether `column`, which has been parsed, has a time zone other than UTC."""
        zone = self.inferred.get(("zone", column.name)) or getattr(column.dtype, "time_zone", None)
        return zone is not None and zone not in UTC_NAMES

    def _check_zones(self, cells: pl.Series, is_naive: pl.Series, other_rows: str) -> None:
        """Raise ValueError for the first of `cells` that `is_naive`, since its instant is unknown."""
        if (index := is_naive.index_of(True)) is not None:
            raise ValueError(
                f"{self._describe_cell(cells, index)} has no time zone, but {other_rows} have one. Add the zone or the "
                "offset from UTC, as in 2024-01-31 14:30-05:00."
            )

    def parse_date_candidates(
        self, column: pl.Series, century_start: int | None = None, requires_zone: bool | None = None
    ) -> pl.Series | ParseCandidates:
        """Return the dates if their order is unambiguous, or else the candidates.

        `century_start` is as for `parse_dates`. If `requires_zone`, a cell without a time zone is an error. None
        requires one if any cell has a nonzero offset.
        """
        converted = column if column.dtype.is_temporal() else None
        if column.dtype == pl.String and not self.options.missing:
            converted = dates.try_parse_iso_dates(column)
        if converted is None:
            cells = self._mask_missing_tokens(column)
            numeric = numbers.try_cast_numbers(cells)
            converted = dates.try_parse_iso_dates(cells) if numeric is None else self._try_parse_compact_dates(numeric)
        if converted is not None:
            if requires_zone and not getattr(converted.dtype, "time_zone", None):
                self._check_zones(column, converted.is_not_null(), "the training rows")
            return converted
        distinct = cells.drop_nulls().unique(maintain_order=True)
        parsed = dates.parse_dates(distinct, century_start)
        if (offsets := parsed["utc_offset"]).count():
            self.inferred["zone", column.name] = UTC_OFFSETS if (offsets != 0).any() else "UTC"
        if requires_zone or (requires_zone is None and self.has_local_zone(column)):
            naive = distinct.filter(offsets.is_null() & is_valid_in_any(parsed, DATE_ORDERS))
            self._check_zones(cells, cells.is_in(naive.implode()), "the training rows" if requires_zone else "others")
        are_times = 2 * parsed["is_time"].sum() > len(parsed)
        timestamps = pl.when(pl.col("is_time") == are_times).then(pl.col(self.options.date_order or DATE_ORDERS))
        return ParseCandidates(
            kind="date",
            cells=cells,
            distinct=distinct,
            values=parsed.select(timestamps.dt.time() if are_times else timestamps),
            describe_cell=self._describe_cell,
            advice=Message(t"Write it like {'14:30' if are_times else '2024-01-31'}, {_CATEGORICAL_ADVICE}"),
            cell_errors=dict.fromkeys(distinct, "is not a time, as the others are") if are_times else {},
        )

    def _try_parse_compact_dates(self, column: pl.Series) -> pl.Series | None:
        parsed = dates.try_parse_compact_dates(column)
        return None if parsed is None else self._require_parsed(column, parsed, "a date, as the others are")

    def _require_parsed(self, cells: pl.Series, parsed: pl.Series, expected: str) -> pl.Series:
        if len(indices := _find_unparsed_rows(cells, parsed)):
            raise ValueError(f"{self._describe_cell(cells, indices[0])} is not {expected}. Correct it.")
        return parsed

    def _convert_if_compact_dates(self, column: pl.Series) -> pl.Series:
        parsed = None if may_be_id_name(column.name) else self._try_parse_compact_dates(column)
        return column if parsed is None else parsed

    def _resolve_format(self, result: pl.Series | ParseCandidates) -> pl.Series:
        return result.apply_format(self.infer_format(result)) if isinstance(result, ParseCandidates) else result

    def infer_format(self, candidates: ParseCandidates) -> str:
        """Return the format in which all cells of `candidates` are valid. The table's format breaks a tie."""
        values, kind, key = candidates.values, candidates.kind, (candidates.kind, candidates.cells.name)
        default = self._date_order if kind == "date" else self.decimal
        if default is None and kind == "number" and not candidates.distinct.str.contains(",").any():
            default = self.default_decimal
        default = self.inferred.get(key, default)
        best = min(values.columns, key=lambda format: (values[format].null_count(), format != default))
        candidates.validate_format(best)
        for other in candidates.get_valid_formats():
            if best != default and (ambiguity := candidates.describe_ambiguity(best, other)):
                advice = t"Say which, with {FORMAT_OPTIONS[kind]}" if self.is_file else f"Convert the column to {kind}s"
                raise ValueError(Message(t"{ambiguity}. {advice}."))
        if not all(values[best].equals(other) for other in values):
            self.inferred[key] = best
        return best

    def get_decimal_mark(self, column: pl.Series) -> str | None:
        """Return the decimal mark that was inferred when `column` was parsed, or else the table's."""
        return self.inferred.get(("number", column.name)) or self.decimal

    def get_date_order(self, column: pl.Series) -> str | None:
        """Return the date order that was inferred for `column`, or else the user's, or else that of all others."""
        orders = {order for (kind, _), order in self.inferred.items() if kind == "date"}
        common_order = orders.pop() if len(orders) == 1 else None
        return self.inferred.get(("date", column.name)) or self.options.date_order or common_order

    @property
    def has_decimal_point(self) -> bool:
        """Whether the point in a cell such as 1.234 is known not to be a thousands separator."""
        return (self.decimal or self.default_decimal) == "."

    @cached_property
    def decimal(self) -> str | None:
        """The user's decimal mark, or else that of the table's unambiguous cells, if nearly all of them agree."""
        if self.options.decimal:
            return self.options.decimal
        cells = self._table_sample
        if not cells.str.contains(numbers.COMMA_IN_NUMBER).any():
            return (
                "." if (cells.str.contains(numbers.DECIMAL_FRACTION_PATTERN) & ~cells.str.contains(",")).any() else None
            )
        # A name such as 1.6 TDI has a point in every locale.
        point, comma, *_ = numbers.parse_numbers(cells).filter(~pl.col("has_letters") | pl.col(".").is_null())
        point_count, comma_count = len(_find_unparsed_rows(point, comma)), len(_find_unparsed_rows(comma, point))
        if point_count > 10 * comma_count:
            return "."
        return "," if comma_count > 10 * point_count else None

    @cached_property
    def _date_order(self) -> str | None:
        """The order in which the most dates of the table are valid, or None for a tie."""
        parsed = dates.parse_dates(self._table_sample)
        best, second, _ = sorted(DATE_ORDERS, key=lambda order: parsed[order].null_count())
        return best if parsed[best].null_count() < parsed[second].null_count() else None

    @cached_property
    def _table_sample(self) -> pl.Series:
        columns = [column for column in self.columns if column.dtype == pl.String]
        size = max(min(SAMPLE_ROWS, SAMPLE_CELLS // max(len(columns), 1)), 4)
        samples = [_sample_cells(column, size).alias("") for column in columns] or [pl.Series("", [], pl.String)]
        cells = pl.concat(samples).drop_nulls().str.strip_chars().unique()
        return cells.filter([cell not in self.formatted_floats for cell in cells]) if self.formatted_floats else cells

    def _describe_cell(self, cells: pl.Series, index: int) -> str:
        cell = truncate_text(str(cells[index]))
        return f"{self.format_location(index)}: {cell!r} in the column {get_column_name(cells)!r}"


def convert_durations(cells: pl.Series) -> pl.Series:
    """Convert a Duration column to seconds. Return any other column unchanged."""
    return cells.dt.total_microseconds() / 1e6 if cells.dtype == pl.Duration else cells


def _set_null(cells: pl.Series, mask: pl.Series) -> pl.Series:
    return cells.set(mask.fill_null(False), None) if mask.any() else cells


def _find_unparsed_rows(cells: pl.Series, parsed: pl.Series) -> pl.Series:
    return (cells.is_not_null() & parsed.is_null()).arg_true()


def _sample_cells(cells: pl.Series, size: int = SAMPLE_ROWS) -> pl.Series:
    return cells if len(cells) <= size else cells.gather(_sample_row_indices(len(cells), size))


@lru_cache(8)
def _sample_row_indices(row_count: int, size: int) -> pl.Series:
    return pl.Series(np.random.default_rng(0).choice(row_count, size, replace=False), dtype=pl.UInt32)


def _is_majority(cells: pl.Series, mask: pl.Series) -> bool:
    """Return whether `mask` selects at least half of `cells`, or most of their distinct values."""
    return bool(mask.any()) and (2 * mask.sum() >= len(cells) or 2 * cells.filter(mask).n_unique() > cells.n_unique())


def _are_ids(cells: pl.Series) -> bool:
    """Return whether `cells` have an ID name and are not mostly fractions. IDs may mix numbers and words."""
    has_id_name = is_id_name(cells.name) or (may_be_id_name(cells.name) and cells.n_unique() == len(cells))
    return has_id_name and not _is_majority(cells, cells.str.contains(numbers.DECIMAL_FRACTION_PATTERN))


def _is_numeric_column(cells: pl.Series) -> bool:
    """Return whether the non-numeric `cells` are errors, as opposed to the numeric ones being categories or codes."""
    parsed = numbers.parse_numbers(cells)
    is_number = is_valid_in_any(parsed)
    if parsed["has_letters"].any() and not numbers.are_quantities(cells, parsed):
        is_number &= ~parsed["has_letters"]
    if not _is_majority(cells, is_number):
        return False
    words = cells.filter(~is_number)
    if len(words) <= MAX_TYPO_FRACTION * len(cells):
        return True
    if cells.n_unique() <= MAX_MIXED_CATEGORIES and (words.is_duplicated().all() or 2 * len(words) >= len(cells)):
        return False
    code_count = words.filter(words.str.contains("^[A-Za-z].*[0-9]|^[0-9]*[A-Za-z]$")).n_unique()
    return code_count < (
        MAX_MIXED_CATEGORIES if cells.str.contains(numbers.DECIMAL_FRACTION_PATTERN).any() else MIN_DISTINCT_CODES
    )
