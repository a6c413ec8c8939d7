"""Generating column names, matching them approximately, and recognizing the names of ID columns."""

import re
import unicodedata
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import polars as pl

from nearkin._logging import format_list

_ID = re.compile(
    r"(?i:^(id|uu?id|row[ _]?(number|names?)|unnamed: ?0|__index_level_0__)$)"
    r"|(?i:[ _.-](uu)?id$|^id[ _.-])|[a-z](Id|ID)$|[^\x00-\x7f](?i:id)$"
    r"|(编号|編號|序号|序號|学号|工号|单号|卡号|账号|证号|证号码|手机号|电话)$"
)

# These can name IDs too, but NO is also a gas, and an index or a key may be a measurement.
_AMBIGUOUS_ID = re.compile(r"no\.?|nr\.?|#|idx|index|key|row", re.IGNORECASE)

# Row counters, and the default names of pandas' unnamed index.
_COUNTER = re.compile(r"row[ _]?number|unnamed: ?0|__index_level_0__|(column 1)?|序号|序號", re.IGNORECASE)

# Numbers of cards, accounts, identity documents and phones.
_PRIVATE = re.compile(r"(卡号|账号|证号|证号码|手机号|电话)$")


def escape_series_name(name: str) -> str:
    """Escape `name` for a polars series, whose methods treat ^x$ as a regex. `get_column_name` is the inverse."""
    return name + "\0" if name.startswith("^") and name.endswith("$") else name


def get_column_name(series: pl.Series) -> str:
    """Return the unescaped name of `series`."""
    return series.name.removesuffix("\0")


def generate_default_names(column_count: int) -> tuple[str, ...]:
    """Return the default names of `column_count` columns: "column 1", "column 2" and so on."""
    return tuple(f"column {number}" for number in range(1, column_count + 1))


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Return `names` with a numeric suffix on each duplicate: x, x (2), x (3)."""
    suffixes: dict[str, int] = {}
    reserved, unique_names = set(names), []
    for name in names:
        candidate = name
        while name in suffixes and candidate in reserved:
            suffixes[name] += 1
            candidate = f"{name} ({suffixes[name]})"
        suffixes.setdefault(name, 1)
        unique_names.append(candidate)
    return unique_names


def to_column_tuple(columns: Any) -> tuple[Any, ...]:
    """Convert `columns`, which is None, one name or index, or an iterable of them, to a tuple."""
    if columns is None:
        return ()
    return (columns,) if isinstance(columns, str | Integral) else tuple(columns)


def is_id_name(name: str) -> bool:
    """Return whether `name` unambiguously names an ID column."""
    return _ID.search(name) is not None


def is_pandas_index_name(name: str) -> bool:
    """Return whether `name` is the one that Parquet files give to an unnamed level of a pandas index."""
    return re.fullmatch(r"__index_level_\d+__", name) is not None


def may_be_id_name(name: str) -> bool:
    """Return whether `name` names an ID column, or is a word such as "key" that may."""
    return is_id_name(name) or _AMBIGUOUS_ID.fullmatch(name) is not None


def is_quantity_name(name: str) -> bool:
    """Return whether the ambiguous `name` has the case of a measured quantity: NO is nitric oxide."""
    return name == "NO"


def is_counter_name(name: str) -> bool:
    """Return whether `name` names a row counter."""
    return (_COUNTER.fullmatch(name) or _AMBIGUOUS_ID.fullmatch(name)) is not None


def is_private_name(name: str) -> bool:
    """Return whether `name` names a confidential ID, such as an account number."""
    return _PRIVATE.search(name) is not None


def normalize_name(name: str) -> str:
    """Return a key for `name` that ignores case, spaces, underscores and character width."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def match_names(requested: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Return the index in `names` of each of `requested`: by exact match, or else by `normalize_name`, or else None."""
    indices = {name: index for index, name in enumerate(names)}
    if all(name in indices for name in requested):
        return [indices[name] for name in requested]
    indices_by_key: dict[str, list[int]] = {}
    for name in indices.keys() - set(requested):
        indices_by_key.setdefault(normalize_name(name), []).append(indices[name])
    matches = []
    for name in requested:
        candidates = [indices[name]] if name in indices else indices_by_key.pop(normalize_name(name), [])
        if len(candidates) > 1:
            conflicting = format_list(names[index] for index in sorted(candidates))
            raise ValueError(f"The columns {conflicting} all match {name!r}. Rename one.")
        matches.append(candidates[0] if candidates else None)
    return matches


def find_column(column: str | int, names: Sequence[str]) -> int:
    """Return the index in `names` of `column`: a name, a 1-based number as a string, or a 0-based integer."""
    index = match_names([column], names)[0] if isinstance(column, str) else column
    if index is None and str(column).isdecimal():
        index = int(column) - 1
    if index is None or not 0 <= index < len(names):
        raise ValueError(f"There is no column {column!r}. The columns are {format_list(names)}.")
    return index
