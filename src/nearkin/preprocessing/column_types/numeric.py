"""Numeric and boolean columns, and the encoding of every column type whose values are ordered."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from nearkin.preprocessing.column_names import get_column_name
from nearkin.preprocessing.column_types.base import Column, ColumnEncoding, DatasetLike, EncoderSettings
from nearkin.preprocessing.parsing.numbers import DECIMAL_MARKS, are_exact_integers
from nearkin.preprocessing.parsing.parser import ColumnParser, ParseCandidates, convert_durations
from nearkin.preprocessing.scaling import Moments, Scaler, fit_scaler
from nearkin.preprocessing.transform import StateDict, are_valid_indices, validate_state

# The format of a column whose training cells had no decimal mark. Then 1.250 is a decimal, and 1,250 is ambiguous.
NO_DECIMAL_MARK = ""


@dataclass(frozen=True, eq=False, kw_only=True)
class NumericEncoder:
    """An `Encoding` with a scaled coordinate per column, and then an indicator per column that has missing values.

    A missing value is imputed with the median and sets the indicator, so it is at least 1 from every number.
    """

    name: ClassVar[str] = "scaled"

    column_indices: np.ndarray  # Excludes columns whose values are all missing.
    scaler: Scaler
    has_indicator: np.ndarray  # One boolean per column.
    training_values: np.ndarray  # Kept to compute `medians` lazily, since most tables never need them.

    @classmethod
    def fit(cls, dataset: DatasetLike, settings: EncoderSettings) -> Self:
        indices = dataset.find_encoded_columns(cls)
        indices = indices[~np.isnan(dataset.values).all(axis=0)[indices]]
        values, statistics = _select_columns(dataset.values, indices), settings.statistics
        moments = Moments.from_values(values) if statistics is None else statistics.moments.take(indices)
        scaler = fit_scaler(settings.scale, values, moments, settings.keep_constants)
        return cls(
            column_indices=indices, scaler=scaler, has_indicator=moments.missing_count > 0, training_values=values
        )

    @property
    def coordinate_to_column(self) -> np.ndarray:
        return np.append(self.column_indices, self.column_indices[self.has_indicator])

    @cached_property
    def medians(self) -> np.ndarray:
        """The median of each column, by sorting, because `np.nanmedian` is slow on a wide table."""
        ordered, counts = np.sort(self.training_values.T), np.count_nonzero(~np.isnan(self.training_values), axis=0)
        return np.asarray(np.take_along_axis(ordered, np.column_stack([counts - 1, counts]) // 2, axis=1).mean(axis=1))

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, training_values=self.medians[None]))  # A pickle must not contain a removed row.

    def disable_columns(self, column_indices: list[int]) -> Self:
        """Return a copy that scales the columns at `column_indices` to 0, so that only their missingness counts."""
        scale = np.where(np.isin(self.column_indices, column_indices), np.inf, self.scaler.scale)
        return replace(self, scaler=self.scaler._replace(scale=scale))

    def encode(self, dataset: DatasetLike, power: int) -> tuple[np.ndarray, np.ndarray | float]:
        scaled = self.scaler.transform(_select_columns(dataset.values, self.column_indices))
        is_missing = np.isnan(scaled)
        offsets: np.ndarray | float = 0.0
        if is_missing.any():
            np.copyto(scaled, self.scaler.transform(self.medians), where=is_missing)
            offsets = is_missing[:, ~self.has_indicator].sum(axis=1)
        if self.has_indicator.any():
            return np.hstack([scaled, is_missing[:, self.has_indicator]]), offsets
        return scaled, offsets

    def to_dict(self) -> StateDict:
        state = {"numbers": self.column_indices, "flagged": self.has_indicator, "medians": self.medians}
        return state | self.scaler.to_dict()

    @classmethod
    def from_dict(cls, state: StateDict, dataset: DatasetLike, /) -> Self:
        table = np.array([state["numbers"], state["flagged"], state["medians"]], np.float64)
        indices, indicators, medians = table
        validate_state(
            table.ndim == 2 and np.isfinite(table).all() and (np.diff(indices) > 0).all(), "invalid numeric encoder"
        )
        validate_state(are_valid_indices(indices, len(dataset.schema)), "a scaled column index is out of range")
        scaler, indices = Scaler.from_dict(state, len(indices)), indices.astype(np.int64)
        return cls(column_indices=indices, scaler=scaler, has_indicator=indicators > 0, training_values=medians[None])


def _select_columns(values: np.ndarray, column_indices: np.ndarray) -> np.ndarray:
    return values if len(column_indices) == values.shape[1] else values.take(column_indices, axis=1)


@dataclass(frozen=True)
class NumberColumn(Column):
    """Numbers, and durations in seconds. `format` is the decimal mark."""

    kind = "number"
    heading = "Numbers"
    encoding: ClassVar[type[ColumnEncoding]] = NumericEncoder

    format: str | None = NO_DECIMAL_MARK
    unit: str = ""  # The unit or currency of the training cells.

    @classmethod
    def accepts(cls, parsed: pl.Series) -> bool:
        return not parsed.dtype.is_nested() and parsed.dtype not in (pl.Binary, pl.Object)

    @classmethod
    def fit(cls, parsed: pl.Series, raw: pl.Series, parser: ColumnParser) -> Self:
        decimal_mark = parser.get_decimal_mark(raw) if raw.dtype == pl.String else None
        return cls(get_column_name(raw), format=decimal_mark or NO_DECIMAL_MARK, unit=parser.get_unit(raw))

    @property
    def default_format(self) -> str | None:
        return "." if self.format == NO_DECIMAL_MARK else self.format

    def parse(self, raw: pl.Series, parser: ColumnParser, detected_format: str | None) -> pl.Series | ParseCandidates:
        if self.format is None or raw.dtype != pl.String:
            return parser.parse_numbers(raw, "Correct it.", self.unit)
        decimal_mark = detected_format or (parser.decimal if self.default_format == "." else None)
        return parser.parse_number_candidates(raw, "Correct it.", has_decimal_point=decimal_mark == ".", unit=self.unit)

    def to_values(self, parsed: pl.Series) -> tuple[np.ndarray, Self]:
        return super().to_values(convert_durations(parsed))

    def try_fast_conversion(self, cells: Any) -> np.ndarray | None:
        return cells if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf" else None

    def decode_values(self, values: np.ndarray, training_values: np.ndarray) -> pl.Series:
        dtype = pl.Int64 if are_exact_integers(values, training_values) else pl.Float64
        return pl.Series(values, nan_to_null=True).cast(dtype)

    def to_dict(self) -> StateDict:
        return super().to_dict() | {"unit": self.unit}

    @classmethod
    def from_dict(cls, state: StateDict, values: np.ndarray, /) -> Self:
        validate_state(state["format"] in (None, NO_DECIMAL_MARK, *DECIMAL_MARKS), "unknown number format")
        validate_state(isinstance(state["unit"], str), "a unit is not a string")
        return replace(super().from_dict(state, values), unit=state["unit"])


class BooleanColumn(Column):
    """Booleans, as 0 and 1."""

    kind = "boolean"
    heading = "Yes or no"
    encoding = NumericEncoder
    levels = ("no", "yes")

    @classmethod
    def accepts(cls, parsed: pl.Series) -> bool:
        return parsed.dtype == pl.Boolean

    def parse(self, raw: pl.Series, parser: ColumnParser, detected_format: str | None) -> pl.Series:
        return raw if self.accepts(raw) else parser.parse_booleans(raw)

    def try_fast_conversion(self, cells: Any) -> np.ndarray | None:
        return np.array(cells, np.float64) if isinstance(cells, list) and {*cells} <= {False, True, None} else None

    def decode_values(self, values: np.ndarray, training_values: np.ndarray) -> pl.Series:
        return pl.Series(values, nan_to_null=True).cast(pl.Boolean)
