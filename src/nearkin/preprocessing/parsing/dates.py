"""Parsing dates and times: 2024-01-31  2024年1月31日  31/01/2024  Jan 31, 2024 2:05 PM  14:05

One pattern splits a cell into up to three fields of a date, and a time. `DATE_FORMATS` then assigns the fields.
"""

import re
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from nearkin.preprocessing.parsing.numbers import is_integer_valued

DateOrder = Literal["dmy", "mdy", "ymd"]
DATE_ORDERS = "dmy", "mdy", "ymd"

# By default, a two-digit year is in the 100-year window that starts at this year. Its column may shift the window.
DEFAULT_CENTURY_START = 1950

# The range of the integers that may be YYYYMMDD dates.
MIN_COMPACT_DATE, MAX_COMPACT_DATE = 1900_01_01, 2100_12_31

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:size]: str(number) for number, name in enumerate(_MONTHS, 1) for size in (None, 4, 3)}

_FIELD = "|".join(["[0-9]{1,4}", *_MONTH_NUMBERS])
_DATE = (
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<first>{_FIELD})(?:st|nd|rd|th)?(?P<separator>[-/. 年]) ?(?P<second>{_FIELD})(?:st|nd|rd|th)?"
    r"(?:(?:[-/. 月]|, ) ?(?P<third>[0-9]{1,4})[日号]?|月)?"
)
_TIME = (
    r"(?P<meridiem_prefix>上午|下午)? ?"
    r"(?P<hours>[0-9]{1,2}):(?P<minutes>[0-5][0-9])(?::(?P<seconds>[0-5][0-9](?:\.[0-9]+)?))?"
    r" ?(?P<meridiem_suffix>[ap]m)? ?"
    r"(?:(?P<utc>z|utc|gmt)|(?P<zone>[-+][0-9]{2}):?(?P<zone_minutes>[0-9]{2})?)?"
)
_DATE_AND_TIME = rf"^(?:{_DATE}(?:$|t|,? ))?(?:{_TIME})?$"
_DATE_AND_TIME_REGEX = re.compile(_DATE_AND_TIME)

# A year alone, or a date that starts with it, as in a column name.
STARTS_WITH_YEAR = "(19|20)[0-9]{2}([-/年].*)?"


class DateFormat(NamedTuple):
    """A date layout and the meaning of its fields."""

    shape: str  # A pattern with 9 for each digit and M for a month name. The second separator is always -.
    fields: str  # The order of year, month and day. The day defaults to 1.
    orders: tuple[str, ...] = DATE_ORDERS  # The date orders in which it is valid.


# The first match applies.
DATE_FORMATS = [
    DateFormat("9999[-/年](9+|M)", "ym"),  # 2024-01
    DateFormat("M.(9999|99)", "my"),  # Jan 2024, Jan-24
    DateFormat("(9999[-/.]9+|9999.M|9+年(9+|M))-9+", "ymd"),  # 2024-01-31, 2024 Jan 31, 24年1月31日
    DateFormat("M.9+-9+", "mdy"),  # Jan 31, 2024
    DateFormat("9+.M-9+", "dmy"),  # 31 Jan 2024
    DateFormat(r"9+\.9+-9999|99\.99-99", "dmy", ("dmy",)),  # 31.01.24; but 1.2.10 is a version
    *(DateFormat("9+[-/]9+-9+", order, (order,)) for order in DATE_ORDERS),  # 01/02/03
]

# Patterns and replacements that normalize other lowercase formats to one above. They apply in this order.
_MONTH = "|".join(_MONTH_NUMBERS)
_REWRITE_RULES = [
    (r" ?\(?(星期|周)[一二三四五六日天]\)?", ""),  # a Chinese weekday
    ("[时点]([0-9]{2})分$", ":${1}"),  # 14时05分
    ("[时点]([0-9]{2})分([0-9]{2})秒$", ":${1}:${2}"),
    ("([日号])([0-9上下])", "${1} ${2}"),  # 31日14:05
    (r"^([0-9]{4})년 ?([0-9]+)월 ?([0-9]+)일|^([0-9]{4})\. ?([0-9]+)\. ?([0-9]+)\.", "${1}${4}-${2}${5}-${3}${6}"),
    (r"(^| )([0-9]{1,2}) ?([ap]m)$", "${1}${2}:00${3}"),  # 5 pm
    (rf"^([0-9]{{1,2}})({_MONTH})([0-9]+)(?:$|[: ])", "${1} ${2} ${3} "),  # 31JAN2024:14:05:00, from SAS and Stata
    (rf"^({_MONTH})(?:,? ?|\.? ?['’])([0-9]{{2}}|[0-9]{{4}})$", "${1} ${2}"),  # Jan2024; January, 2024; Jan '24
    (r"^([a-z]+ [a-z]+) +([0-9]+) ([0-9]+:.+) ([0-9]{4})$", "${1} ${2} ${4} ${3}"),  # Wed Jan 31 14:05:00 2024
    ("^([0-9]{4})([0-9]{2})([0-9]{2})[t ]([0-9]{2}):?([0-9]{2}):?([0-9]{2})", "${1}-${2}-${3} ${4}:${5}:${6}"),
    ("^([0-9]{1,2}|q[1-4])[-/ ]((?:19|20)[0-9]{2})$", "${2}-${1}"),  # 01/2024, Q1 2024
    ("^([0-9]{4})[- ]?(?:m([0-9]{1,2})|(q[1-4]))$", "${1}-${2}${3}"),  # 2024M01, 2024Q1
]
_WORD_REPLACEMENTS = {" of ": " ", " at ": " ", "a.m.": "am", "p.m.": "pm"}
_QUARTERS = {"-q1": "-01", "-q2": "-04", "-q3": "-07", "-q4": "-10"}

# The ISO formats, by string length. polars parses them directly, many times faster.
_ISO_FORMATS = {10: ("%Y-%m-%d", pl.Date), 19: ("%Y-%m-%d %H:%M:%S", pl.Datetime("us"))}


def looks_like_date(cell: str) -> bool:
    """Return whether `cell` has the syntax of a date or time. Only `parse_dates` checks that the date exists."""
    return _DATE_AND_TIME_REGEX.match(cell.lower()) is not None and any(map(str.isdigit, cell))


def are_full_dates(cells: pl.Series) -> bool:
    """Return whether all `cells` have a day, a month and a four-digit year, and no UTC offset."""
    groups = _normalize_text(cells).str.extract_groups(_DATE_AND_TIME).struct.unnest()
    has_year = groups["first"].str.contains("^[0-9]{4}$") | groups["third"].str.contains("^[0-9]{4}$")
    return bool((has_year & groups["third"].is_not_null() & groups["zone"].is_null()).fill_null(False).all())


def are_date_like_labels(cells: pl.Series) -> bool:
    """Return whether `cells`, which each parse as a month, are labels when considered as a column."""
    return _are_days_without_year(cells) or _are_year_ranges(cells)


def _are_year_ranges(cells: pl.Series) -> bool:
    """Return whether `cells` are seasons or school years, such as 2010-11 and 2011-12."""
    first, second = cells.str.extract_groups("^([0-9]{4})[-/]([0-9]{2})$").struct.unnest().cast(pl.Int64)
    return first.n_unique() > 1 and bool(((first + 1) % 100 == second).fill_null(False).all())


def _are_days_without_year(cells: pl.Series) -> bool:
    """Return whether the numbers in `cells` such as Jan 24 are days: one has a single digit, or they span two weeks."""
    months, digits = cells.str.extract_groups("^([A-Za-z]+)[-/. ]*([0-9]{1,2})$").struct.unnest().drop_nulls()
    if digits.is_empty():
        return False
    numbers = digits.cast(pl.Int64).to_numpy()
    are_days = numbers.min() + 14 <= numbers.max() <= 31 and (numbers.max() >= 29 or months.n_unique() <= 3)
    return bool(are_days or (digits.str.len_bytes() == 1).any())


def try_parse_iso_dates(cells: pl.Series) -> pl.Series | None:
    """Parse `cells` as dates if all have the same ISO format, or else return None."""
    lengths = cells.str.len_bytes()
    if lengths.min() != lengths.max() or lengths.min() not in _ISO_FORMATS:
        return None
    format, dtype = _ISO_FORMATS[lengths.drop_nulls()[0]]
    dates = cells.str.strptime(dtype, format, strict=False, cache=False)  # type: ignore[arg-type]
    return dates if dates.null_count() == cells.null_count() else None


def try_parse_compact_dates(numbers: pl.Series) -> pl.Series | None:
    """Parse `numbers` such as 20240131, with null for invalid dates. Return None unless nearly all are valid."""
    if not (numbers.dtype.is_numeric() and numbers.count()):
        return None
    if numbers[0] is not None and not MIN_COMPACT_DATE <= float(numbers[0]) <= MAX_COMPACT_DATE:  # A cheap early exit.
        return None
    if not (
        numbers.cast(pl.Float64).is_between(MIN_COMPACT_DATE, MAX_COMPACT_DATE).all() and is_integer_valued(numbers)
    ):
        return None
    dates = numbers.cast(pl.Int64).cast(pl.String).str.to_date("%Y%m%d", strict=False)
    return dates if dates.count() >= 0.8 * numbers.count() else None


def parse_dates(cells: pl.Series, century_start: int | None = DEFAULT_CENTURY_START) -> pl.DataFrame:
    """Parse strings in each date order.

    Parameters
    ----------
    cells : polars.Series
        Stripped strings.
    century_start : int or None
        The start of the 100-year window for two-digit years. None selects the window that minimizes their range.

    Returns
    -------
    polars.DataFrame
        In a column for each of `DATE_ORDERS`, each cell's date and time, or null. A time with a zone becomes UTC.
        In "is_time", whether the cell is a time alone. Its date is then 1 January 1970.
        In "utc_offset", its offset from UTC in minutes, or null if it has no zone.
    """
    groups = _normalize_text(cells).str.extract_groups(_DATE_AND_TIME).struct.unnest()
    date = pl.concat_str("first", "separator", "second", "-" + pl.col("third"), ignore_nulls=True)
    shapes = groups.select(date.str.replace_many(list("012345678"), ["9"]).str.replace_all("[a-z]+", "M")).to_series()
    is_time = groups["first"].is_null() & groups["hours"].is_not_null()
    format_masks = {
        format: mask for format in DATE_FORMATS if (mask := shapes.str.contains(f"^(?:{format.shape})$")).any()
    }

    def parse_in_order(order: str) -> pl.Expr:
        branches = [pl.when(is_time).then(pl.struct(y=pl.lit("1970"), m=pl.lit("1"), d=pl.lit("1")))]
        for format, mask in format_masks.items():
            if order in format.orders:
                field = dict(zip(format.fields, ("first", "second", "third"), strict=False))
                branches.append(
                    pl.when(mask).then(pl.struct(y=field["y"], m=field["m"], d=field.get("d", pl.lit("1"))))
                )
        days = _build_dates(groups.select(pl.coalesce(branches)).to_series().struct.unnest(), century_start)
        return (pl.lit(days).cast(pl.Datetime("us")) + _parse_time_of_day()).alias(order)

    return groups.select(*map(parse_in_order, DATE_ORDERS), is_time=is_time, utc_offset=_parse_utc_offset())


def _normalize_text(cells: pl.Series) -> pl.Series:
    text = pl.lit(cells).str.normalize("NFKC").str.to_lowercase().str.replace_many(_WORD_REPLACEMENTS)
    for pattern, replacement in _REWRITE_RULES:
        text = text.str.replace(pattern, replacement)
    return pl.select(text.str.replace_many(_QUARTERS).str.strip_chars_end()).to_series()


def _build_dates(fields: pl.DataFrame, century_start: int | None) -> pl.Series:
    digit_counts, years = fields["y"].str.len_bytes(), fields["y"].cast(pl.Int64, strict=False)
    if century_start is None:
        century_start = _infer_century_start(years.filter(digit_counts == 2))
    full_years = ((years - century_start) % 100 + century_start).cast(pl.String).str.zfill(4)
    year = pl.when(digit_counts == 2).then(full_years).when(digit_counts == 4).then("y")
    date = year + "-" + pl.col("m").replace(_MONTH_NUMBERS) + "-" + pl.col("d")
    return fields.select(date.str.to_date("%Y-%m-%d", strict=False)).to_series()


def _infer_century_start(short_years: pl.Series) -> int:
    """Return the window start that minimizes the range of `short_years`, with their midpoint in the default window."""
    years = np.unique((short_years.drop_nulls().to_numpy() - DEFAULT_CENTURY_START) % 100)
    if not len(years):
        return DEFAULT_CENTURY_START
    # Modulo 100, the years start after the largest gap.
    gaps = np.diff(years, prepend=years[-1] - 100)
    earliest, span = int(years[gaps.argmax()]), 100 - gaps.max()
    return DEFAULT_CENTURY_START + (earliest if earliest + span / 2 < 100 else earliest - 100)


def _parse_utc_offset() -> pl.Expr:
    """Return the offset from UTC in minutes, or null where the time has no zone."""
    magnitude = 60 * pl.col("zone").cast(pl.Float64).abs() + pl.col("zone_minutes").cast(pl.Float64).fill_null(0)
    signed = pl.when(pl.col("zone").str.starts_with("-")).then(-magnitude).otherwise(magnitude)
    return pl.when(pl.col("utc").is_null()).then(signed).otherwise(0)


def _parse_time_of_day() -> pl.Expr:
    hours, minutes, seconds = (pl.col(name).cast(pl.Float64).fill_null(0) for name in ("hours", "minutes", "seconds"))
    meridiem = pl.coalesce("meridiem_suffix", "meridiem_prefix")
    hours = (
        pl.when(meridiem.is_null())
        .then(hours)
        .otherwise(hours % 12 + 12 * meridiem.is_in(["pm", "下午"]).cast(pl.Float64))
    )
    utc_offset = _parse_utc_offset().fill_null(0)
    total_seconds = pl.when(hours < 24).then(3600 * hours + 60 * (minutes - utc_offset) + seconds)
    return (total_seconds * 1e6).round().cast(pl.Int64).cast(pl.Duration("us"))
