"""Parsing queries with the column types and formats of the training data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from nearkin._logging import ColumnErrors, format_list, log_warning
from nearkin.preprocessing.column_types import Column
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.parsing.parser import FORMAT_OPTIONS, ColumnParser, ParseCandidates

ParsedColumns = list[tuple[Column, pl.Series | ParseCandidates]]


class QueryReader:
    """Parses one data frame, or the chunks of one file. Each column keeps one format throughout.

    An ambiguous cell is parsed in the training format, unless other queries contradict it. A file is then parsed in its
    own format, with a warning if the training data had another. A data frame raises ValueError: its rows may be an
    arbitrary batch, and must not affect each other's values.

    Parameters
    ----------
    training : Dataset
        The model's training data.
    """

    def __init__(self, training: Dataset) -> None:
        self.training = training
        self.formats: dict[str, str] = {}  # By column name, once its cells determine it or have been parsed in it.
        self._query_formats: dict[str, str] = {}  # Maps a training format to the one that the queries use instead.
        self._reported_kinds: set[str] = set()

    def read(self, raw_columns: Sequence[pl.Series], parser: ColumnParser) -> Dataset:
        """Apply `parse_columns` and then `build_dataset` to `raw_columns`."""
        return self.build_dataset(self.parse_columns(raw_columns, parser), parser)

    def parse_columns(self, raw_columns: Sequence[pl.Series], parser: ColumnParser) -> ParsedColumns:
        """Parse `raw_columns`, one per training column, and defer any choice of format."""
        parsed, errors = [], ColumnErrors()
        for column, cells in zip(self.training.schema, raw_columns, strict=True):
            with errors.collect_errors():
                parsed.append((column, self._parse_column(column, cells, parser)))
        if errors.args:
            with errors.collect_errors():
                self.build_dataset(parsed, parser)
        errors.raise_if_any()
        return parsed

    def read_target(self, column: Column, cells: pl.Series, parser: ColumnParser) -> np.ndarray:
        """Return the values of the target `cells`, parsed by the same rules as the queries."""
        return self._encode_values(column, self._parse_column(column, cells, parser), parser)[0]

    def _parse_column(self, column: Column, cells: pl.Series, parser: ColumnParser) -> pl.Series | ParseCandidates:
        result = column.parse(
            parser.mask_missing(cells, self.training.missing_markers), parser, self.formats.get(column.name)
        )
        if isinstance(result, ParseCandidates):
            valid_formats = result.get_valid_formats()
        else:  # Strings are parsed directly to floats only if they have a decimal point.
            valid_formats = ["."] if cells.dtype == pl.String and result.dtype.is_float() else []
        if len(valid_formats) == 1 and (default := column.default_format):
            # One column's format applies to all columns that had the same format in training.
            self.formats.setdefault(column.name, valid_formats[0])
            if self._query_formats.get(default, default) == default:
                self._query_formats[default] = valid_formats[0]
        return result

    def is_ambiguous(self, parsed: ParsedColumns) -> bool:
        """Return whether `parsed` has a cell whose value depends on a format that is still undetermined."""
        return any(
            result.describe_ambiguity(default, format)
            for column, result in parsed
            if isinstance(result, ParseCandidates)
            and (default := column.default_format)
            and default not in self._query_formats
            for format in result.get_valid_formats()
        )

    def build_dataset(self, parsed: ParsedColumns, parser: ColumnParser) -> Dataset:
        """Select the formats that `parse_columns` deferred, and return the values of `parsed`."""
        schema, values = [], np.empty((len(parser.columns[0]), len(parsed)))
        errors = ColumnErrors()
        for index, (column, result) in enumerate(parsed):
            with errors.collect_errors():
                values[:, index], extended_column = self._encode_values(column, result, parser)
                schema.append(extended_column)
        errors.raise_if_any()
        return replace(self.training, schema=tuple(schema), values=values).validate_magnitude()

    def _encode_values(
        self, column: Column, result: pl.Series | ParseCandidates, parser: ColumnParser
    ) -> tuple[np.ndarray, Column]:
        if isinstance(result, ParseCandidates):
            format = self._select_format(column, result, parser)
            result = parser.mask_missing(result.apply_format(format), self.training.missing_markers)
        return column.to_values(result)

    def _select_format(self, column: Column, candidates: ParseCandidates, parser: ColumnParser) -> str:
        if (default := column.default_format) is None:
            return parser.infer_format(candidates)
        format = self.formats.get(column.name)
        if format is None:
            prior = self._query_formats.get(default, column.format)
            format = prior if prior and prior in candidates.get_valid_formats() else parser.infer_format(candidates)
        candidates.validate_format(format)
        if any(candidates.describe_ambiguity(format, other) for other in candidates.values.columns):
            self.formats[column.name] = format

        ambiguity = candidates.describe_ambiguity(default, format)
        if ambiguity and not parser.is_file:
            reason = "the training rows have the first format" if column.format else "alone it would be the first"
            raise ValueError(
                f"{ambiguity}: {reason}, and other queries show the second. "
                f"Write all in one format, or convert the column to {candidates.kind}s."
            )
        if ambiguity and column.format and candidates.kind not in self._reported_kinds:
            self._reported_kinds.add(candidates.kind)
            log_warning(
                t"{ambiguity}. The training rows have the first format, but this file shows the second, so it is read "
                t"in that ({FORMAT_OPTIONS[candidates.kind]} overrides it)."
            )
        return format


def warn_unseen_categories(training: Dataset, queries: Dataset, reported_columns: set[str]) -> None:
    """Log the categories of `queries` that `training` lacks, once per column, and update `reported_columns`."""
    for column, query_column in zip(training.schema, queries.schema, strict=True):
        unseen = query_column is not column and query_column.categories[len(column.categories) :]
        if unseen and column.name not in reported_columns:
            log_warning(f"no training row has {format_list(unseen)} in {column.name}; it matches no category.")
            reported_columns.add(column.name)
