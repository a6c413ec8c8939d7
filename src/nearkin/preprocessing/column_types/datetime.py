"""Columns of dates, timestamps and times of day, and their cyclical encoding."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import polars as pl

from nearkin.preprocessing.column_names import get_column_name
from nearkin.preprocessing.column_types.base import Column, DatasetLike
from nearkin.preprocessing.column_types.numeric import NumericEncoder
from nearkin.preprocessing.parsing.dates import DATE_ORDERS, DEFAULT_CENTURY_START
from nearkin.preprocessing.parsing.numbers import are_exact_integers
from nearkin.preprocessing.parsing.parser import ColumnParser, ParseCandidates
from nearkin.preprocessing.transform import StateDict, are_valid_indices, validate_state

SECONDS_PER_DAY = 86_400
MILLISECONDS_PER_DAY = 1000 * SECONDS_PER_DAY

# The period of each cycle, in days.
CYCLE_PERIODS = {"time of day": 1.0, "weekday": 7.0, "season": 365.2425}


@dataclass(frozen=True)
class DateColumn(Column):
    """Days since 1970. A time of day is a fraction of day 0. `format` is the order of year, month and day.

    The day count is the *trend* of a date. `CyclicalDateEncoder` can add its weekday, season and time of day.
    """

    kind = "date"
    heading = "Dates"
    encoding = NumericEncoder

    century_start: int = DEFAULT_CENTURY_START  # The start of the 100-year window for two-digit years.
    is_time_only: bool | None = None  # Whether the training cells were times without a date. None if all were missing.
    requires_zone: bool = False  # Whether they had a time zone other than UTC, so that a naive query is ambiguous.

    @classmethod
    def accepts(cls, parsed: pl.Series) -> bool:
        return parsed.dtype.is_temporal() and parsed.dtype != pl.Duration

    @classmethod
    def fit(cls, parsed: pl.Series, raw: pl.Series, parser: ColumnParser) -> Self:
        days = _to_days(parsed.drop_nulls())
        return cls(
            get_column_name(raw),
            format=parser.get_date_order(raw),
            century_start=_choose_century_start(days),
            is_time_only=parsed.dtype == pl.Time if len(days) else None,
            requires_zone=parser.has_local_zone(raw),
        )

    def parse(self, raw: pl.Series, parser: ColumnParser, detected_format: str | None) -> pl.Series | ParseCandidates:
        return parser.parse_date_candidates(raw, self.century_start, self.requires_zone)

    def to_values(self, parsed: pl.Series) -> tuple[np.ndarray, Self]:
        if parsed.count() and self.is_time_only not in (None, parsed.dtype == pl.Time):
            expected, actual = ("times of day", "dates") if self.is_time_only else ("dates", "times of day")
            raise ValueError(
                f"The column {self.name!r} holds {actual}, but the training rows hold {expected}. Use {expected}."
            )
        return _to_days(parsed), self

    def decode_values(self, values: np.ndarray, training_values: np.ndarray) -> pl.Series:
        milliseconds = pl.Series(values * MILLISECONDS_PER_DAY, nan_to_null=True).round()
        timestamps = milliseconds.cast(pl.Int64, strict=False).cast(pl.Datetime("ms"))
        if self.is_time_only:
            return timestamps.dt.time()
        return timestamps.dt.date() if are_exact_integers(values, training_values) else timestamps

    def to_dict(self) -> StateDict:
        state = {"first_year": self.century_start, "are_times": self.is_time_only, "requires_zone": self.requires_zone}
        return super().to_dict() | state

    @classmethod
    def from_dict(cls, state: StateDict, values: np.ndarray, /) -> Self:
        validate_state(state["format"] in (None, *DATE_ORDERS), "unknown date format")
        validate_state(state["first_year"] in range(1, 9901), "first_year is out of range")
        validate_state(
            isinstance(requires_zone := state.get("requires_zone", False), bool), "requires_zone is not a boolean"
        )
        days = values[~np.isnan(values)]  # Format 1 lacks "are_times", so it is inferred from these.
        is_time_only = state.get("are_times", bool(((days >= 0) & (days < 1)).all()) if len(days) else None)
        column = super().from_dict(state, values)
        return replace(
            column, century_start=state["first_year"], is_time_only=is_time_only, requires_zone=requires_zone
        )


def is_date(column: Column) -> bool:
    """Return whether `column` holds dates or timestamps."""
    return isinstance(column, DateColumn) and column.is_time_only is False


def is_time_of_day(column: Column) -> bool:
    """Return whether `column` holds times without a date."""
    return isinstance(column, DateColumn) and column.is_time_only is True


def find_last_day(days: np.ndarray) -> float:
    """Return the maximum of `days` without outliers, or NaN if all are missing.

    An outlier, such as 9999-12-31 or a mistyped year, exceeds the 99th percentile by more than that exceeds the 1st.
    """
    if np.isnan(days).all():
        return np.nan
    low, high = np.nanquantile(days, [0.01, 0.99], method="lower")
    return float(days[days <= high + (high - low)].max())


def _to_days(parsed: pl.Series) -> np.ndarray:
    if parsed.dtype == pl.Time:
        return (parsed.cast(pl.Int64) / (1e6 * MILLISECONDS_PER_DAY)).to_numpy()
    return (parsed.dt.epoch("us") / (1e3 * MILLISECONDS_PER_DAY)).to_numpy()


def _choose_century_start(days: np.ndarray) -> int:
    """Return the start of the 100 years centered on the median of `days`, shifted to include all if possible."""
    if not len(days):
        return DEFAULT_CENTURY_START
    dates = np.floor([days.min(), np.median(days), days.max()]).astype(np.int64).astype("M8[D]")
    min_year, median_year, max_year = dates.astype("M8[Y]").astype(np.int64) + 1970
    start = median_year - 50
    if max_year - min_year < 100:
        start = np.clip(start, max_year - 99, min_year)
    return int(np.clip(start, 1, 9900))


def compute_phases(days: np.ndarray, cycle: str) -> np.ndarray:
    """Return the phase of `days` in `cycle`, in radians. Equal times of day, or equal weekdays, get equal phases."""
    if cycle == "time of day":
        return np.asarray(2 * np.pi * (np.round(days * SECONDS_PER_DAY) % SECONDS_PER_DAY) / SECONDS_PER_DAY)
    return np.asarray(2 * np.pi * (np.floor(days) % CYCLE_PERIODS[cycle]) / CYCLE_PERIODS[cycle])


@dataclass(frozen=True)
class CyclicalDateEncoder:
    """An `Encoding` of each cycle as a cosine and a sine, so that December is next to January. A missing date is 0, 0.

    Such a pair has the variance of one standardized number. With the default fields, a date is only a day count.
    """

    name: ClassVar[str] = "calendar"

    cycles: tuple[tuple[int, str], ...] = ()  # Pairs of a column index and a key of `CYCLE_PERIODS`.
    no_trend_columns: tuple[int, ...] = ()  # The indices of the columns whose day count is ignored.

    @cached_property
    def coordinate_to_column(self) -> np.ndarray:
        return np.repeat(np.array([column_index for column_index, _ in self.cycles], np.int64), 2)

    def encode(self, dataset: DatasetLike, power: int) -> tuple[np.ndarray, float]:
        coordinates = np.empty((len(dataset), len(self.cycles), 2))
        for cycle_index, (column_index, cycle) in enumerate(self.cycles):
            phases = compute_phases(dataset.values[:, column_index], cycle)
            coordinates[:, cycle_index, 0], coordinates[:, cycle_index, 1] = np.cos(phases), np.sin(phases)
        return np.nan_to_num(coordinates.reshape(len(dataset), len(self.coordinate_to_column))), 0.0

    @property
    def cycle_names(self) -> list[str]:
        return [cycle for cycle in CYCLE_PERIODS if any(cycle == name for _, name in self.cycles)]

    def get_disabled_columns(self, dataset: DatasetLike) -> list[int]:
        """Return the indices of the columns whose day count is ignored. A time of day is encoded only as its phase."""
        return [*self.no_trend_columns, *(index for index, _ in self.cycles if is_time_of_day(dataset.schema[index]))]

    def to_dict(self) -> StateDict:
        return {"cycles": self.cycles, "trendless": self.no_trend_columns}

    @classmethod
    def from_dict(cls, state: StateDict, dataset: DatasetLike, /) -> Self:
        cycles = tuple((int(column_index), str(cycle)) for column_index, cycle in state["cycles"])
        no_trend_columns = tuple(map(int, state["trendless"]))
        validate_state(
            all(cycle in CYCLE_PERIODS for _, cycle in cycles) and len(set(cycles)) == len(cycles),
            "invalid date cycles",
        )
        column_indices = np.array([*dict(cycles), *no_trend_columns], float)
        validate_state(are_valid_indices(column_indices, len(dataset.schema)), "a date column index is out of range")
        return cls(cycles, no_trend_columns)
