"""Readers for the formats that declare their columns: Weka's ARFF, libsvm and npy.

No library reads all ARFF files in use: SciPy rejects sparse rows, strings and non-ASCII labels, and liac-arff rejects
dates and tabs.
"""

import io
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from tokenize import TokenError

import numpy as np
import polars as pl

from nearkin._logging import Message, Option, log_warning, truncate_text
from nearkin.io.raw_table import RawTable, build_raw_table, check_table_size
from nearkin.preprocessing.parsing.labels import is_missing_label
from nearkin.preprocessing.parsing.numbers import FLOAT

ARFF_PREFIX = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s*+%[^\r\n]*+)*+\s*@relation", re.IGNORECASE)

_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\{{|[^\s'\"]+)\s*(.*)", re.IGNORECASE)
_CELL = re.compile(rf"(?:^|,|\t\s*+,?)\s*({_QUOTED}|[^,\t]*)")
_SPARSE_ENTRY = re.compile(rf"(?:^|,)\s*(\d+\s+{_QUOTED}|[^,]*)")
_BEFORE_COMMENT = re.compile(rf"(?:(?<![^\s,{{]){_QUOTED}|[^%])*+")  # A quote opens only at the start of a value.

_KINDS = dict.fromkeys(["numeric", "real", "integer"], "number") | {"date": "date", "string": "string", "{": "nominal"}

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}

# Java's SimpleDateFormat to strptime. The key is a whole run of one letter, or else that letter.
_DIRECTIVES = {"yy": "%y", "y": "%Y", "MMMM": "%B", "MMM": "%b", "M": "%m", "d": "%d", "EEEE": "%A", "E": "%a"}
_DIRECTIVES |= {"H": "%H", "h": "%I", "m": "%M", "s": "%S", "S": "%f", "a": "%p", "Z": "%z", "X": "%z", "z": "%Z"}

_LIBSVM_LABELS = rf"(?:{FLOAT})?+(?:(?:,(?>{FLOAT}))++(?=\s++\d++:))?"
_LIBSVM_LINE = re.compile(rf"{_LIBSVM_LABELS}(?:\s++qid:\S++)?(?:\s*+\d++:(?>{FLOAT}))*+\s*+(?:#.*)?".encode())


def read_arff(source: str, text: str, missing: Sequence[str]) -> RawTable:
    """Parse the `text` of a dense or sparse ARFF file into columns of its declared types.

    `source` is the file name, for messages. `missing` holds the user's missing-value markers.
    """
    kinds: dict[str, str] = {}
    defaults: list[str] = []  # For the attributes that a sparse row omits.
    nominal_values: dict[str, set[str]] = {}
    date_formats: dict[int, str] = {}
    rows, line_numbers, weights, in_data_section = [], [], [], False
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        line = (_BEFORE_COMMENT.findall(line)[0] if "%" in line else line).strip()
        location = f"{source}, line {line_number}"
        if in_data_section and line:
            line, weight = _split_row_weight(line, location)
            row = _parse_sparse_row(line, defaults, location) if line.startswith("{") else _split_tokens(line)
            for index, format in date_formats.items():
                if index < len(row) and (cell := _unquote_token(row[index])) not in ("?", ""):
                    row[index] = _normalize_date(cell, format, location)
            rows.append(row)
            line_numbers.append(line_number)
            weights.append(weight)
            check_table_size(source, len(defaults), len(rows))
        elif attribute := _ATTRIBUTE.match(line):
            name, kind, arguments = _unquote_token(attribute[1]), attribute[2].lower(), attribute[3]
            if kind not in _KINDS or name in kinds:
                raise ValueError(f"{location}: the attribute {name!r} is repeated, or of an unknown type.")
            # The column parser handles an ISO date or a time alone, and faster than strptime.
            if kind == "date" and "y" in arguments and not _unquote_token(arguments).startswith("yyyy-MM-dd"):
                date_formats[len(kinds)] = _unquote_token(arguments)
            kinds[name] = _KINDS[kind]
            tokens = _split_tokens(arguments.strip("} ")) if kind == "{" else ["0"]
            defaults.append(tokens[0])
            if kind == "{":
                nominal_values[name] = {*map(_unquote_token, tokens)}
        elif line.lower().startswith("@data"):
            in_data_section = True
    table, columns = build_raw_table(source, "ARFF", rows, line_numbers, len(kinds)).validate_rows(), []
    floats: set[str] = set()
    for (name, kind), column in zip(kinds.items(), table.columns, strict=True):
        if kind == "number":
            columns.append(_validate_numbers(table, name, column, missing))
            floats.update(columns[-1].filter(columns[-1].str.contains(".", literal=True)).unique())
        else:
            cells = _parse_strings(table, name, column, missing, nominal_values.get(name))
            columns.append(cells if kind == "date" else cells.cast(pl.Categorical))
    if is_weighted := any(weight != 1 for weight in weights):
        log_warning(f"{source} has row weights. They are not a column, and only `nearkin fit` uses them.")
    return replace(
        table,
        columns=columns,
        names=list(kinds),
        declared_kinds={index: kind for index, kind in enumerate(kinds.values()) if kind in ("number", "date")},
        formatted_floats=floats,
        row_weights=np.array(weights) if is_weighted else None,
    )


def _validate_numbers(table: RawTable, name: str, tokens: pl.Series, missing: Sequence[str]) -> pl.Series:
    """Return the `tokens` of the numeric attribute `name` as plain numbers or null. As text they keep their digits."""
    cells = tokens.str.strip_chars("'\" ")
    non_numeric = cells.filter(cells.cast(pl.Float64, strict=False).is_finite().not_().fill_null(True))
    for cell in non_numeric.unique(maintain_order=True):
        if not (is_missing_label(cell) or cell in missing):
            message = Message(
                t"{table.format_location(cells.index_of(cell) or 0)}: {truncate_text(cell)!r} in the numeric "
                t"attribute {name!r} is not a finite number. Correct it, or give {Option('missing')} if it marks a "
                t"missing value."
            )
            raise ValueError(message)
    return cells.set(cells.is_in(non_numeric.implode()), None) if len(non_numeric) else cells


def _parse_strings(
    table: RawTable, name: str, tokens: pl.Series, missing: Sequence[str], nominal_values: set[str] | None
) -> pl.Series:
    """Unquote the `tokens` of the attribute `name`. As in Weka, a quoted '?' is a value and a bare one is missing."""
    values: dict[str, str | None] = {}
    undeclared = []
    for token in tokens.unique(maintain_order=True):
        value = _unquote_token(token)
        is_declared = nominal_values is None or value in nominal_values
        is_missing = token == "?" or value in ("", *missing) or (not is_declared and is_missing_label(value))
        values[token] = None if is_missing else value
        if not (is_declared or is_missing):
            undeclared.append(token)
    if undeclared:
        log_warning(
            f"{table.format_location(tokens.index_of(undeclared[0]) or 0)}: "
            f"{truncate_text(_unquote_token(undeclared[0]))!r} is not a declared value of {name!r}, "
            "so it is a label of its own."
        )
    return tokens.replace_strict(values, return_dtype=pl.String) if values else tokens


def _split_row_weight(line: str, location: str) -> tuple[str, float]:
    """Split a `line` such as `1,a,{5}` or `{0 1}, {5}` into its cells and its weight, which defaults to 1."""
    if not line.endswith("}"):
        return line, 1.0
    prefix, _, weight = line[:-1].rpartition("{")
    cells = prefix.rstrip().removesuffix(",").rstrip()
    if not (cells.endswith("}") if line.startswith("{") else cells != prefix):
        return line, 1.0
    if not (re.fullmatch(FLOAT, weight.strip()) and 0 <= float(weight) < math.inf):
        raise ValueError(f"{location}: the row weight {truncate_text(weight)!r} must be a finite number, 0 or more.")
    return cells, float(weight)


def _split_tokens(line: str) -> list[str]:
    return [token.strip() for token in _CELL.findall(line)]


def _unquote_token(token: str) -> str:
    if not (token[:1] in "'\"" and token[1:].endswith(token[:1])):
        return token
    return re.sub(r"\\(['\"\\%nrt])", lambda escape: _ESCAPES.get(escape[1], escape[1]), token[1:-1])


def _parse_sparse_row(line: str, defaults: list[str], location: str) -> list[str]:
    row = defaults.copy()
    for entry in filter(None, _SPARSE_ENTRY.findall(line.strip("{} "))):
        index, *value = entry.split(maxsplit=1)
        if not (value and index.isdecimal() and int(index) < len(row)):
            raise ValueError(f"{location}: {entry!r} is not an attribute's number and a value.")
        row[int(index)] = value[0].strip()
    return row


def _normalize_date(cell: str, format: str, location: str) -> str:
    """Rewrite `cell` from the Java `format` with a month name. A two-digit year is left for the column parser."""
    pattern = re.sub(r"'(.*?)'|([a-zA-Z])\2*", _translate_directive, format)
    try:
        timestamp = datetime.strptime(cell, pattern)
    except ValueError, re.error:
        raise ValueError(f"{location}: {cell!r} is not a date in the declared format {format}. Correct it.") from None
    return timestamp.strftime("%d %b %y %T.%f%z" if "%y" in pattern else "%d %b %Y %T.%f%z")


def _translate_directive(match: re.Match[str]) -> str:
    return match[1] or _DIRECTIVES.get(match[0]) or _DIRECTIVES.get(match[2], match[0])


def is_libsvm(prefix: bytes) -> bool:
    """Return whether the lines of a file's `prefix` are labels and index:value pairs, and not just times of day."""
    lines = prefix.splitlines()[:-1][:20] or [prefix.rstrip() if prefix.endswith(b"\n") else prefix.rpartition(b" ")[0]]
    pairs = re.findall(rf"(?<!\d)\d++:{FLOAT}".encode(), b" ".join(lines))
    are_times = all(re.fullmatch(rb"\d\d?:[0-5]\d", pair) for pair in pairs)
    return not are_times and 2 * sum(_LIBSVM_LINE.fullmatch(line) is not None for line in lines) > len(lines)


def read_libsvm(source: str, text: str) -> RawTable:
    """Parse libsvm or LETOR `text` into features, named by their indices, and then the label. Query IDs are dropped.

    scikit-learn's reader rejects rows without a label, reports no line numbers, and is slow to import.
    """
    tokens = pl.Series(text.split("\n")).str.replace_all(r"#.*|qid:\S+", "").str.extract_all(r"\S+")
    line_numbers = np.flatnonzero(tokens.list.len().to_numpy()) + 1
    tokens = tokens.gather(line_numbers - 1)
    labels = tokens.list.first()
    has_label = ~labels.str.contains(":")
    entries = pl.select(entry=pl.lit(tokens).list.slice(pl.lit(has_label).cast(int)))
    entries = entries.with_row_index().explode("entry").drop_nulls()
    index_text, value_text = entries["entry"].str.splitn(":", 2).struct.unnest()
    indices, values = index_text.cast(pl.UInt32, strict=False), value_text.cast(pl.Float64, strict=False)
    if (is_invalid := indices.is_null() | values.is_null()).any():
        row_index, entry = entries.filter(is_invalid).row(0)
        location = f"{source}, line {line_numbers[row_index]}"
        raise ValueError(f"{location}: {entry!r} is not a feature's number and value, such as 3:0.5.")
    min_index, max_index = 0 if 0 in indices else 1, int(indices.to_numpy().max(initial=0))
    check_table_size(source, max_index + 1 - min_index, len(line_numbers))
    matrix = np.zeros((max_index + 1, len(line_numbers)))
    matrix[indices, entries["index"]] = values
    label_column = _parse_libsvm_labels(source, labels.set(~has_label, None), line_numbers)
    names = [*(f"feature {index}" for index in range(min_index, max_index + 1)), "label"]
    return RawTable(
        source=source,
        format="libsvm",
        columns=[*map(pl.Series, matrix[min_index:]), label_column],
        line_numbers=line_numbers,
        names=names,
        declared_kinds={len(names) - 1: "number"},
        absent_is_zero=True,
    )


def _parse_libsvm_labels(source: str, labels: pl.Series, line_numbers: np.ndarray) -> pl.Series:
    """Return `labels` as floats, or as strings if all are integers, so that a class such as +1 keeps its sign."""
    if (index := labels.str.contains(f"^{FLOAT}$").index_of(False)) is not None:
        raise ValueError(
            f"{source}, line {line_numbers[index]}: the label {truncate_text(labels[index])!r} is not one number. "
            "Multi-label data is not supported; give each row one numeric label."
        )
    return labels if labels.str.contains("^[-+]?[0-9]+$").all() else labels.cast(pl.Float64)


def read_npy(source: str, content: bytes) -> RawTable:
    """Parse the `content` of an npy file that holds a vector, a matrix or a structured array."""
    try:
        array = np.load(io.BytesIO(content), allow_pickle=False)
    except (ValueError, EOFError, MemoryError, SyntaxError, TokenError) as error:
        raise ValueError(f"{source} is not a complete npy file of numbers or text ({error}).") from None
    names = array.dtype.names or ()
    if array.ndim not in ((1,) if names else (1, 2)) or array.dtype.kind == "c":
        raise ValueError(f"{source} holds {array.dtype} of shape {array.shape}, not rows by columns of real values.")
    check_table_size(source, len(names) or (*array.shape, 1)[1])
    arrays = [array[name] for name in names] or (array.T if array.ndim == 2 else [array])
    columns = [pl.Series(column.astype(_select_polars_dtype(column.dtype))) for column in arrays]
    row_numbers = np.arange(len(array)) + 1
    return RawTable(
        source=source, format="npy", columns=columns, line_numbers=row_numbers, line_unit="row", names=names
    )


def _select_polars_dtype(dtype: np.dtype) -> np.dtype:
    """Return the NumPy dtype to convert `dtype` to for polars, which needs native byte order and has few time units."""
    if dtype.kind in "mM" and dtype.name not in ("datetime64[D]", "datetime64[ns]", "timedelta64[ns]"):
        return np.dtype(f"{dtype.kind}8[us]")
    return np.dtype(str) if dtype.kind == "S" else dtype.newbyteorder("=")
