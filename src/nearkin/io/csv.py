"""Parsing delimited text into a `RawTable`, detecting its separator, and escaping spreadsheet formulas.

polars is twenty times faster than the csv module, but it silently pads short rows, accepts malformed quotes and reports
no line numbers. It is therefore a fast path, for text that byte counts prove regular. The csv module parses the rest.
"""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import polars as pl

from nearkin._logging import Message, Option
from nearkin.io.raw_table import MAX_COLUMNS, RawTable, build_raw_table, check_table_size
from nearkin.io.source import MAX_ROW_BYTES, check_row_size, report_invalid_utf8
from nearkin.preprocessing.parsing.numbers import BARE_NUMBER, COMMA_IN_NUMBER, FLOAT, LOSSLESS_CAST_PATTERNS

WHITESPACE = " "  # As a separator, any run of spaces and tabs.
SEPARATORS = {",": "comma", "\t": "tab", ";": "semicolon", "|": "bar", "，": "full-width comma", WHITESPACE: "space"}

# The sample size for separator detection, whose time is superlinear in it.
SAMPLE_BYTES = 16_384

# The csv module always parses about this much, which includes any titles and the header. polars may parse the rest.
HEAD_BYTES, HEAD_ROWS = 1 << 17, 24

# The bytes that are compared at a time, few enough for the result to stay in the CPU cache.
BLOCK_BYTES = 1 << 18

# If more than this fraction of the tokens have letters, the text is names or sentences. A table has more numbers.
MIN_WORD_FRACTION = 0.85

_QUOTE, _NEWLINE = ord('"'), ord("\n")

# The first bytes of gzip, zlib and zstd. polars would try to decompress text with such a prefix, as in x^2.
_COMPRESSION_PREFIXES = b"\x1f", b"x", b"("

# One space may be a thousands separator, so after it only a number with a decimal point is certainly a new number.
_MULTIPLE_NUMBERS = re.compile(rf" *{FLOAT}(( {{2,}}| (?=[-+]?\d*\.)){FLOAT})+ *")

# A spreadsheet evaluates a cell with this prefix, unless it is a number or a sign alone. Such a cell is escaped even
# if it already has leading apostrophes, so that removing one always restores it.
_FORMULA_PREFIX, _NUMBER_OR_SIGN = r"^'*(?:\s*[=+\-@＝＋－＠]|[\t\r])", f"^(?:{BARE_NUMBER}|[-+])%?$"

# Matches in any UTF-8 text that has an escaped cell. For most files it saves a pass over each column.
_POSSIBLE_ESCAPE = re.compile(rb"'[-=+@\s\x80-\xff]")


class ParsedRows(NamedTuple):
    """The output of the csv module for some text. Line indices start at 0."""

    rows: dict[int, list[str]]  # By line index: the rows with a non-empty cell.
    empty_rows: dict[int, int]  # By line index: the cell count of each other row, which is 0 for a blank line.
    error_line: int | None = None  # The line index of the row at which parsing failed.
    error: str = ""  # The csv module's message.


def resolve_separator(name: str) -> str:
    """Return the separator character for `name`, which is a character or a word such as "tab"."""
    separator = {word: character for character, word in SEPARATORS.items()}.get(name.lower(), name.replace("\\t", "\t"))
    if len(separator) != 1 or separator in '"\r\n':
        raise ValueError(f"The separator must be one character, or tab or space, not {name!r}.")
    return separator


def read_delimited(
    source: str, chunks: Iterable[bytes], separator: str | None, skip: int, infer_dtypes: bool, keep_empty_rows: bool
) -> Iterator[tuple[RawTable, int]]:
    """Split delimited text into cells.

    Parameters
    ----------
    source : str
        The file name, for messages.
    chunks : iterable of bytes
        The text, in UTF-8.
    separator : str or None
        The separator, or None to detect it.
    skip : int
        The number of leading lines to skip.
    infer_dtypes : bool
        Whether a column of plain numbers may have a numeric dtype, in every table but the first.
    keep_empty_rows : bool
        As for `parse_csv`. If False, a table may still have some empty rows.

    Yields
    ------
    table : RawTable
        The next rows.
    bytes_read : int
        The number of bytes through the end of those rows.
    """
    chunks = iter(chunks)
    first_chunk = next(chunks, b"")
    separator = separator or _detect_separator(_skip_lines(first_chunk, skip))
    line_number, head, bytes_read, text, start = 1 + skip, None, 0, b"", 0
    for chunk, is_last in _align_chunks_to_rows(source, chain([first_chunk], chunks), separator):
        # The previous chunk's lines are counted lazily, because most files have only one chunk.
        line_number += _count_byte(text, _NEWLINE, start) or text.count(b"\r", start)
        text = _skip_lines(chunk, skip) if head is None else chunk
        if b"\0" in text:
            line_number += text.count(b"\n", 0, text.index(b"\0"))
            advice = t"Remove it, or give {Option('encoding')}."
            raise ValueError(Message(t"{source}, line {line_number} holds a NUL character. {advice}"))
        start = 0
        if head is None:
            start = _find_head_end(text)
            head_text, ends_file = text[:start], is_last and start == len(text)
            head = parse_csv(source, head_text, separator, line_number, None, keep_empty_rows, ends_file)
            line_number += len(head_text.splitlines())
            yield _unescape_formulas(head, head_text), start
        if start < len(text):
            table = _try_fast_path(head, text, start, separator, line_number, infer_dtypes)
            if table is None:
                column_count = len(head.columns)
                table = parse_csv(source, text[start:], separator, line_number, column_count, keep_empty_rows, is_last)
            yield _unescape_formulas(table, text), bytes_read + len(text)
        bytes_read += len(text)


def _skip_lines(text: bytes, line_count: int) -> bytes:
    starts = chain([0], (line_end.end() for line_end in re.finditer(rb"\r\n?|\n", text)))
    return text[next((start for index, start in enumerate(starts) if index == line_count), len(text)) :]


def _find_head_end(text: bytes) -> int:
    """Return a row boundary after enough rows to show the table's layout, or `len(text)` if little would remain."""
    end = text.find(b"\n", max(HEAD_BYTES, HEAD_ROWS * text.find(b"\n"))) + 1
    quote_count = text.count(b'"', 0, end)
    while 0 < end < len(text) and quote_count % 2:
        end, previous_end = text.find(b"\n", text.find(b'"', end)) + 1, end
        quote_count += text.count(b'"', previous_end, end)
    return end if 0 < 2 * end < len(text) else len(text)


def _align_chunks_to_rows(source: str, chunks: Iterable[bytes], separator: str) -> Iterator[tuple[bytes, bool]]:
    """Yield each of `chunks`, with an incomplete last row moved to the next one, and whether it is the last."""
    pending = b""
    for chunk in chunks:
        if end := _find_last_row_end(source, pending, separator):
            yield pending[:end], False
            pending = pending[end:]
        pending = pending + chunk if pending else chunk
    yield pending, True


def _find_last_row_end(source: str, text: bytes, separator: str) -> int:
    """Return an offset at which `text` can be split between rows, or 0 if more input is needed."""
    end = text.rfind(b"\n") + 1 or text.rfind(b"\r", 0, -1) + 1
    if text.count(b'"', 0, end) % 2 == 0:
        return end
    if len(text) <= MAX_ROW_BYTES:
        return 0
    # The unpaired quote may open a cell or be literal, as in 5" disk. Only the csv module can distinguish them.
    with report_invalid_utf8(source):
        parsed = _parse_rows(text[:end], separator, strict=True)
    if parsed.error_line is None or "unexpected end" not in parsed.error:
        return end  # `parse_csv` reports any other error.
    unfinished_bytes = len(_skip_lines(text, parsed.error_line))
    check_row_size(source, "row", unfinished_bytes)
    return len(text) - unfinished_bytes


# Parsing with the csv module


def parse_csv(
    source: str,
    text: bytes,
    separator: str,
    first_line: int = 1,
    column_count: int | None = None,
    keep_empty_rows: bool = False,
    ends_file: bool = True,
) -> RawTable:
    """Parse `text`, which starts at `first_line` of `source`. `column_count` is as for `build_raw_table`.

    With `keep_empty_rows`, a line of separators is a row of nulls. In a one-column table so is a blank line, except at
    the end of a text that `ends_file`.
    """
    with report_invalid_utf8(source):
        rows, empty_rows, error_line, error = _parse_rows(text, separator, True, keep_empty_rows)
    check_table_size(source, len(next(reversed(rows.values()), ())))
    if error_line is not None:
        location = f"{source}, line {first_line + error_line}"
        if "field limit" in error:
            raise ValueError(
                f"{location} has a cell of more than {csv.field_size_limit():,} characters, which is the limit. "
                "Shorten it, or close its quote if one is open."
            )
        column_number = _find_malformed_column(next(islice(_iter_lines(text), error_line, None)), separator)
        raise ValueError(
            f"{location}, column {column_number} has a quote that is not closed where the cell "
            'ends. Close it, or write a quote inside a cell as "".'
        )
    format = f"{SEPARATORS.get(separator, repr(separator))}-separated"
    table = build_raw_table(source, format, [*rows.values()], [first_line + line for line in rows], column_count)
    if not keep_empty_rows:
        return table
    if len(table.columns) != 1:
        return table.insert_empty_rows([first_line + line for line, cell_count in empty_rows.items() if cell_count > 1])
    if b"\r\r\n" in text:  # One line terminator, as the csv module writes it to a text-mode file on Windows.
        empty_rows = {line: cell_count for line, cell_count in empty_rows.items() if cell_count}
    last_line = max(chain(rows, filter(empty_rows.get, empty_rows)), default=-1) if ends_file else math.inf
    return table.insert_empty_rows([first_line + line for line in empty_rows if line <= last_line])


def _iter_lines(text: str | bytes) -> Iterator[str]:
    """Iterate over the lines of `text`. Bytes are decoded lazily, so an early error costs no copy of a large text."""
    if isinstance(text, str):
        return io.StringIO(text, newline="")
    return io.TextIOWrapper(io.BytesIO(text), "utf-8", newline="")


def _parse_rows(text: str | bytes, separator: str, strict: bool = False, keep_empty_rows: bool = False) -> ParsedRows:
    """Parse `text` up to its first error, or through its first row of more than `MAX_COLUMNS` cells."""
    lines = _iter_lines(text)
    if separator == WHITESPACE:
        lines = (line.replace("\t", " ").replace("\u3000", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    rows, empty_rows, line_index = {}, {}, 0
    try:
        for row in reader:
            if any(map(str.strip, row)):
                rows[line_index] = row
                if len(row) > MAX_COLUMNS:
                    break
            elif keep_empty_rows:
                empty_rows[line_index] = len(row)
            line_index = reader.line_num
    except csv.Error as error:
        return ParsedRows(rows=rows, empty_rows=empty_rows, error_line=line_index, error=str(error))
    return ParsedRows(rows=rows, empty_rows=empty_rows)


def _find_malformed_column(line: str, separator: str) -> int:
    """Return the 1-based number of the first cell of `line` whose quotes are malformed."""
    escaped = re.escape(separator)
    valid = re.match(rf'(?: *(?:"(?:[^"]|"")*"|(?:[^" {escaped}][^{escaped}]*)?){escaped}+?)*+', line)
    return max(len(next(csv.reader([valid[0] if valid else ""], delimiter=separator, skipinitialspace=True), [])), 1)


# The polars fast path


def _try_fast_path(
    head: RawTable, text: bytes, start: int, separator: str, first_line: int, infer_dtypes: bool
) -> RawTable | None:
    """Parse `text[start:]` with polars into the columns of `head`. Return None if the text is not regular."""
    if separator == WHITESPACE or not separator.isascii() or not head.columns:
        return None
    schemas: list[list[type[pl.DataType]]] = [[pl.String] * len(head.columns)]
    if infer_dtypes and separator != ";":
        schemas.insert(0, _infer_dtypes([column[len(head) // 4 :] for column in head.columns]))
    for dtypes in schemas:
        if result := parse_regular_text(text, start, separator, dtypes):
            return replace(head, columns=result[0], line_numbers=first_line + result[1], ragged_rows={})
    return None


def _infer_dtypes(sample: Sequence[pl.Series]) -> list[type[pl.DataType]]:
    """Return for each column of `sample` the numeric dtype that holds all its cells losslessly, or else String."""
    cells = pl.concat(sample)
    dtypes = np.full(len(sample), pl.String)
    if not cells.str.contains(COMMA_IN_NUMBER).any():  # Otherwise a point may be a thousands separator.
        for dtype, pattern in (
            (pl.Float64, LOSSLESS_CAST_PATTERNS[pl.Float64]),
            (pl.Int64, LOSSLESS_CAST_PATTERNS[pl.Int64]),
            (pl.String, "^$"),
        ):
            dtypes[cells.str.contains(pattern).to_numpy().reshape(len(sample), -1).all(axis=1)] = dtype
    return list(dtypes)


def parse_regular_text(
    text: bytes, start: int, separator: str, dtypes: Sequence[type[pl.DataType]]
) -> tuple[list[pl.Series], np.ndarray] | None:
    """Parse `text` with polars, if it is regular.

    Parameters
    ----------
    text : bytes
        The text, in UTF-8.
    start : int
        The offset of the first row to parse.
    separator : str
        One ASCII character.
    dtypes : sequence of polars data types
        The dtype of each column.

    Returns
    -------
    tuple or None
        The columns, and each row's 0-based line index. Blank lines are skipped. None unless the quotes are well formed,
        every row matches `dtypes`, and no cell has more bytes than the csv module's limit on characters.
    """
    content = np.frombuffer(text, np.uint8)[start:]
    quote_offsets = _find_byte(content, _QUOTE) if text.find(b'"', start) >= 0 else np.empty(0, np.int64)
    has_bare_return = text.find(b"\r", start) >= 0 and _has_bare_carriage_return(content)
    if len(dtypes) < 2 or has_bare_return or not _has_valid_quotes(quote_offsets, content, separator):
        return None
    schema = {str(index): dtype for index, dtype in enumerate(dtypes)}
    padding = b"\n" if text.startswith(_COMPRESSION_PREFIXES) else b""
    skip_lines = len(padding) + text.count(b"\n", 0, start)
    try:
        frame = pl.read_csv(padding + text, has_header=False, separator=separator, schema=schema, skip_lines=skip_lines)
    except pl.exceptions.PolarsError:
        return None

    line_indices = np.arange(_count_byte(text, _NEWLINE, start) + (content[-1] != _NEWLINE))
    # polars rejects a long row, and gives a short or blank row a null in its last column.
    missing_separators = 0
    if frame[:, -1].has_nulls():
        separator_count = _count_separators(text, start, separator, frame, quote_offsets)
        missing_separators = (frame.width - 1) * len(frame) - separator_count
    if len(line_indices) != len(frame) or missing_separators:
        # Blank lines, or line breaks inside quotes, may explain the difference.
        line_ends = _find_byte(content, _NEWLINE)[: len(line_indices) - 1]
        line_indices = np.append(0, 1 + np.flatnonzero(np.searchsorted(quote_offsets, line_ends) % 2 == 0))
        is_blank = np.isin(content[np.append(0, line_ends + 1)[line_indices]], list(b"\r\n"))
        if len(line_indices) != len(frame) or missing_separators != (frame.width - 1) * is_blank.sum():
            return None
        if is_blank.any():
            frame, line_indices = frame.filter(~is_blank), line_indices[~is_blank]
    is_within_limit = pl.col(pl.String).str.len_bytes() <= csv.field_size_limit()
    is_valid = frame.select(pl.col(pl.Float64).is_finite().all(), is_within_limit.all())
    return (frame.get_columns(), line_indices) if is_valid.to_numpy().all() else None


def _count_byte(text: bytes, byte: int, start: int = 0) -> int:
    """Count the occurrences of `byte` in `text[start:]`, several times faster than `bytes.count`."""
    return sum(int(np.count_nonzero(block == byte)) for _, block in _iter_blocks(np.frombuffer(text, np.uint8)[start:]))


def _find_byte(content: np.ndarray, byte: int) -> np.ndarray:
    return np.concatenate([offset + np.flatnonzero(block == byte) for offset, block in _iter_blocks(content)])


def _iter_blocks(content: np.ndarray, overlap: int = 0) -> Iterator[tuple[int, np.ndarray]]:
    return ((start, content[start : start + BLOCK_BYTES + overlap]) for start in range(0, len(content), BLOCK_BYTES))


def _count_separators(text: bytes, start: int, separator: str, frame: pl.DataFrame, quote_offsets: np.ndarray) -> int:
    """Count the separators in `text[start:]` that are not inside a quoted cell of `frame`."""
    in_cells = pl.col(pl.String).str.count_matches(separator, literal=True).sum()
    quoted_counts = frame.select(in_cells) if len(quote_offsets) else ()
    return _count_byte(text, ord(separator), start) - sum(count.item() for count in quoted_counts)


def _has_bare_carriage_return(content: np.ndarray) -> bool:
    blocks = _iter_blocks(content, overlap=1)
    return any(((block[:-1] == ord("\r")) & (block[1:] != _NEWLINE)).any() for _, block in blocks)


def _has_valid_quotes(offsets: np.ndarray, content: np.ndarray, separator: str) -> bool:
    """Return whether each quote at `offsets` opens a cell, closes one, or is half of an escaped quote."""
    is_boundary = np.zeros(256, bool)
    is_boundary[list(f'{separator}"\r\n'.encode())] = True
    before, after = content[np.maximum(offsets[::2] - 1, 0)], content[np.minimum(offsets[1::2] + 1, len(content) - 1)]
    return len(offsets) % 2 == 0 and bool(is_boundary[before].all() and is_boundary[after].all())


# Separator detection


def _detect_separator(text: bytes) -> str:
    end = len(text) if len(text) <= SAMPLE_BYTES else text.rfind(b"\n", 0, SAMPLE_BYTES) + 1 or SAMPLE_BYTES
    sample = text[:end].decode(errors="ignore").replace("\0", "")  # `read_delimited` reports a NUL with its line.
    separator = _find_unambiguous_separator(sample) or _sniff_separator(sample)
    return "," if _is_single_text_column(sample, separator) else separator


def _find_unambiguous_separator(sample: str) -> str | None:
    """Return a comma, semicolon or bar if it is the first line's only separator and gives rows of equal length."""
    candidates = SEPARATORS.keys() & set(sample.partition("\n")[0])
    if len(candidates) != 1 or (separator := candidates.pop()) not in ",;|":
        return None
    parsed = _parse_rows(sample, separator, strict=True)
    row_lengths = {*map(len, parsed.rows.values())}
    return separator if parsed.error_line is None and len(row_lengths) == 1 and row_lengths != {1} else None


def _is_single_text_column(sample: str, separator: str) -> bool:
    """Return whether `sample` is one column name above lines of words, in which `separator` is only punctuation."""
    header, *rows = [*_parse_rows(sample, separator).rows.values()] or [[]]
    if len(header) != 1 or separator in ",\t":
        return False
    cells = [cell for row in rows for cell in row]
    are_words = sum(any(map(str.isalpha, cell)) for cell in cells) > MIN_WORD_FRACTION * len(cells)
    return are_words and (separator == WHITESPACE or len({*map(len, rows)}) > 1)


def _sniff_separator(sample: str) -> str:
    import clevercsv  # Its import is as slow as Numba's, and an inline row does not need it.

    dialect = clevercsv.Detector().detect(sample, delimiters=list(SEPARATORS))
    separator = dialect and dialect.delimiter
    if separator not in (None, "", "\t", WHITESPACE):
        return str(separator)
    # Visually aligned columns mix and repeat spaces and tabs.
    space_rows, tab_rows = (_parse_rows(sample, candidate).rows.values() for candidate in (WHITESPACE, "\t"))
    space_score, tab_score = _count_uniform_rows([*map(len, space_rows)]), _count_uniform_rows([*map(len, tab_rows)])
    has_unsplit_numbers = any(_MULTIPLE_NUMBERS.fullmatch(cell) for row in tab_rows for cell in row)
    title_count = sum(len(row) == 1 for row in tab_rows) if tab_score else 0
    if space_score > tab_score + title_count or (space_score and has_unsplit_numbers):
        return WHITESPACE
    return "\t" if tab_score else ","


def _count_uniform_rows(row_lengths: list[int]) -> int:
    """Return the frequency of the most common of `row_lengths` above 1, or 0 if it is not a majority."""
    row_count = max(Counter(length for length in row_lengths if length > 1).values(), default=0)
    return row_count if 2 * row_count > len(row_lengths) else 0


# Formula escaping


def escape_formulas(cells: pl.Series) -> pl.Series:
    """Prefix an apostrophe to each of `cells` that a spreadsheet would evaluate as a formula."""
    is_formula = _find_formulas(cells)
    return ("'" + cells).zip_with(is_formula, cells) if is_formula.any() else cells


def _unescape_formulas(table: RawTable, text: bytes) -> RawTable:
    """Undo `escape_formulas` in a `table` that was parsed from `text`."""
    if b"'" not in text or not _POSSIBLE_ESCAPE.search(text):
        return table
    columns, has_escapes = table.columns.copy(), False
    for index, cells in enumerate(columns):
        if cells.dtype == pl.String and (has_apostrophe := cells.str.starts_with("'").fill_null(False)).any():
            unescaped = cells.str.slice(1)
            is_escaped = has_apostrophe & _find_formulas(unescaped)
            columns[index] = unescaped.zip_with(is_escaped, cells)
            has_escapes |= is_escaped.any()
    return replace(table, columns=columns, has_escapes=has_escapes)


def _find_formulas(cells: pl.Series) -> pl.Series:
    return (cells.str.contains(_FORMULA_PREFIX) & ~cells.str.contains(_NUMBER_OR_SIGN)).fill_null(False)
