"""Reading Parquet files, including the index and the extension types that pandas stores in them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from nearkin.io.raw_table import RawTable, check_table_size

# The suffixes of pandas' anchored frequencies, such as Q-MAR and W-SUN.
_MONTHS = ["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"]
_WEEKDAYS = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"]

# pandas frequency to NumPy unit. The uppercase aliases of times are those of pandas before 2.2.
_UNITS = {"D": "D", "h": "h", "min": "m", "s": "s", "ms": "ms", "us": "us", "ns": "ns"}
_UNITS |= {"H": "h", "T": "m", "S": "s", "L": "ms", "U": "us", "N": "ns"}


def read_parquet(source: str, file: Path | bytes, chunk_bytes: int | None) -> Iterator[RawTable]:
    """Read a path or the content of a Parquet `file`, in chunks of about `chunk_bytes`, or at once if None.

    A pandas index comes first, as in `DataFrame.to_csv`.
    """
    try:
        frame = pl.scan_parquet(file, glob=False)
        stored_names, row_count = frame.collect_schema().names(), frame.select(pl.len()).collect().item()
        check_table_size(source, len(stored_names))
        index = _read_pandas_index(source, file, stored_names, row_count)
        names = [*index, *(name for name in stored_names if name not in index)]
        chunk_rows = max(chunk_bytes // (8 * max(len(names), 1)) if chunk_bytes else row_count, 1)
        for start in range(0, max(row_count, 1), chunk_rows):
            row_indices = np.arange(start, min(start + chunk_rows, row_count))
            columns = frame.slice(start, chunk_rows).collect().to_dict()
            columns |= {
                name: pl.Series(level.start + level.step * row_indices) for name, level in index.items() if level
            }
            yield RawTable(
                source=source,
                format="Parquet",
                columns=[_decode_extension(source, columns[name]) for name in names],
                line_numbers=row_indices + 1,
                line_unit="row",
                names=names,
                index_column_count=len(index),
                fraction_read=min((start + chunk_rows) / max(row_count, 1), 1),
            )
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        if zone := re.search("unable to parse time zone: ('.*?')", str(error)):
            raise ValueError(
                f"{source} has the time zone {zone[1]}, which polars cannot read. Convert it to a named zone or UTC."
            ) from None
        raise ValueError(f"{source} is not a complete Parquet file ({str(error).splitlines()[0]}).") from None


def _read_pandas_index(source: str, file: Path | bytes, names: list[str], row_count: int) -> dict[str, range | None]:
    """Map the name of each index level to None if it is among `names`, or to its range if it is only in the metadata.

    An unnamed range is omitted. So is a level that no longer matches the file, as after another tool filtered it.
    """
    metadata = pl.read_parquet_metadata(file).get("pandas")
    index: dict[str, range | None] = {}
    try:
        for level in json.loads(metadata)["index_columns"] if metadata else ():
            if isinstance(level, str):
                if level in names:
                    index[level] = None
            elif level["name"] is not None and (name := str(level["name"])) not in names:
                level_range = range(level["start"], level["stop"], level["step"])
                if len(level_range) == row_count > 0:
                    index[name] = level_range
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise ValueError(f"{source} has invalid pandas metadata ({error}). Save it again.") from None
    return index


def _decode_extension(source: str, column: pl.Series) -> pl.Series:
    """Convert a pandas period to its start time, an interval to text, and other extension types to their storage."""
    if not isinstance(column.dtype, pl.BaseExtension):
        return column
    storage = column.ext.storage()
    metadata = column.dtype.ext_metadata() or ""
    if column.dtype.ext_name() == "pandas.interval" and storage.dtype == pl.Struct:
        opening = "[" if re.search('"(left|both)"', metadata) else "("
        closing = "]" if re.search('"(right|both)"', metadata) else ")"
        left, right = storage.struct.unnest().cast(pl.String)
        return opening + left + ", " + right + closing
    if column.dtype.ext_name() != "pandas.period":
        return storage
    try:
        starts = _compute_period_starts(storage.fill_null(0).to_numpy(), json.loads(metadata)["freq"])
    except ValueError, KeyError, TypeError:
        raise ValueError(
            f"The column {column.name!r} of {source} has periods of an unknown frequency, {metadata}. "
            "Convert it with to_timestamp()."
        ) from None
    return pl.Series(starts).set(storage.is_null(), None)


def _compute_period_starts(ordinals: np.ndarray, frequency: str) -> np.ndarray:
    """Return the start of each period. An ordinal counts base units from 1970, whatever the frequency's multiple."""
    unit, _, anchor = re.sub(r"^\d+", "", frequency).partition("-")
    if month_count := {"Y": 12, "A": 12, "Q": 3, "M": 1}.get(unit):
        months = month_count * ordinals + _MONTHS.index(anchor or "DEC") - 11  # the anchor ends the fiscal year
        return months.astype("M8[M]").astype("M8[D]")
    if unit == "W":  # W-SUN ordinal 0 starts on Monday, 22 December 1969
        return (7 * ordinals + _WEEKDAYS.index(anchor or "SUN") - 10).astype("M8[D]")
    if unit == "B":
        return np.asarray(np.busday_offset(np.datetime64("1970-01-01"), ordinals))
    starts = ordinals.astype(f"M8[{_UNITS[unit]}]")
    return starts.astype("M8[us]") if _UNITS[unit] in ("h", "m", "s") else starts  # polars lacks these units
