"""Reading an Excel workbook into a `RawTable`, and choosing the types, number formats and widths of written columns."""

import io
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import polars as pl
from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum
from rich.cells import cell_len

from nearkin._formatting import MAX_FIXED_POINT_MAGNITUDE, choose_decimals
from nearkin._logging import Option, format_list, log_warning
from nearkin.io.raw_table import RawTable, build_raw_table, check_table_size
from nearkin.io.source import MAX_DECOMPRESSED_BYTES
from nearkin.preprocessing.column_names import find_column, normalize_name
from nearkin.preprocessing.parsing.dates import DATE_ORDERS, are_full_dates, parse_dates
from nearkin.preprocessing.parsing.numbers import MISSING_TOKENS, format_round_trip

# Excel has no dates before 1900, and spreadsheets disagree on those before its nonexistent 29 February 1900.
MIN_DATE, MAX_DATE = date(1900, 3, 1), date(9999, 12, 31)

# In characters. Longer text is clipped on the screen, but a number or a date always fits.
MIN_COLUMN_WIDTH, MAX_COLUMN_WIDTH = 8, 60

# A sheet with less than this fraction of the largest sheet's cells is assumed to hold notes, not data.
MIN_DATA_SHEET_FRACTION = 0.2

PROBABILITY_FORMAT = "0.0000"
_SCIENTIFIC_FORMAT = "0.000E+00"
_TEMPORAL_FORMATS = {pl.Date: "yyyy-mm-dd", pl.Datetime: "yyyy-mm-dd hh:mm:ss", pl.Time: "hh:mm:ss"}

_READ_ERRORS = CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError, EOFError, RuntimeError, OSError

_NON_EMPTY_CELL = re.compile(rb"""[<:]c [^>]{0,200}?\br=["']([A-Za-z]+)(\d+)["'][^>]{0,200}+(?<!/)>""")

# The reference, the attributes and the saved value, if any, of a cell with a formula. Tags may have a namespace prefix.
_FORMULA_CELL = re.compile(
    rb"""<(?:\w++:)?c(?=[^<>]*?\sr=["'](?P<reference>[A-Za-z]++(?P<row>\d++)))(?P<attributes>\s[^<>]*+)>\s*+"""
    rb"<(?:\w++:)?f\b[^<>]*+(?:(?<=/)>|>[^<]*+</[\w:]++>)\s*+(?:<(?:\w++:)?(?:v|is)\b[^<>]*+>(?P<value>[^<]*+))?"
)


def read_workbook(source: str, content: bytes, sheet_name: str | None) -> RawTable:
    """Read `sheet_name` from the `content` of an xlsx or xls file. None selects the first sheet that holds data."""
    try:
        if is_xlsx := content.startswith(b"PK"):
            _check_expanded_size(source, content)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheet = _select_sheet(source, workbook, sheet_name)
        cells = sheet.to_python(preserve_errors=True)
        formulas = _find_uncomputed_formulas(content, sheet.name) if is_xlsx else {}
    except _READ_ERRORS as error:
        raise ValueError(f"{source} is not a workbook, or is damaged or has a password ({error}).") from None
    top, left = sheet.start or (0, 0)
    # A vertically merged cell is copied to each of its rows.
    for (first_row, column), (last_row, last_column) in sheet.merged_cell_ranges or ():
        if column == last_column and first_row >= top and cells and 0 <= column - left < len(cells[0]):
            for row in cells[first_row - top + 1 : last_row - top + 1]:
                row[column - left] = cells[first_row - top][column - left]
    rows = [[cell if type(cell) is str else _format_cell(cell) for cell in row] for row in cells]
    # A row of uncomputed formulas gets a placeholder, so that it is not dropped as empty.
    column_count = len(rows[0]) if rows else 1
    rows += [[""] * column_count for _ in range(top + len(rows), max(formulas, default=0))]
    for row_number in formulas:
        if row_number > top and not any(rows[row_number - top - 1]):
            rows[row_number - top - 1][0] = "#N/A"
    errors = {
        row_number: f"the formula in cell {reference} has no saved value, since the program that wrote it does not "
        "compute formulas. Recalculate and save the workbook in Excel or LibreOffice."
        for row_number, reference in formulas.items()
    }
    table = build_raw_table(source, f"sheet {sheet.name}", rows, range(top + 1, top + 1 + len(rows)))
    floats = {_format_cell(cell) for row in cells for cell in row if isinstance(cell, float | timedelta)}
    return replace(table, line_unit="row", formatted_floats=floats, row_errors=errors)


def _find_uncomputed_formulas(content: bytes, sheet_name: str) -> dict[int, str]:
    """Map row numbers to the reference of their first formula with no saved value, which calamine reads as empty.

    openpyxl saves no value. XlsxWriter saves 0 for every formula, and sets fullCalcOnLoad.
    """
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        entries = {name.lower(): name for name in archive.namelist()}

        def read_entry(suffix: str) -> bytes:
            return next((archive.read(name) for key, name in entries.items() if key.endswith(suffix.lower())), b"")

        workbook = read_entry("workbook.xml")
        sheets = ElementTree.fromstring(workbook).iterfind(".//{*}sheet")
        attributes = (pair for sheet in sheets if sheet.get("name") == sheet_name for pair in sheet.items())
        relation_id = next((value for key, value in attributes if key.endswith("}id")), None)
        relations = ElementTree.fromstring(read_entry("workbook.xml.rels"))
        targets = (relation.get("Target", "") for relation in relations if relation.get("Id") == relation_id)
        xml = b"".join(read_entry(target.lstrip("./")) for target in targets)
    if not re.search(rb"f(?<=[<:]f)[\s>]", xml):
        return {}
    has_placeholders = re.search(rb"""fullCalcOnLoad=["'](1|true)""", workbook) and all(
        cell["value"] in (None, b"", b"0") for cell in _FORMULA_CELL.finditer(xml)
    )
    formulas: dict[int, str] = {}
    for cell in _FORMULA_CELL.finditer(xml):
        is_text = cell["value"] is not None and b"str" in cell["attributes"].lower()  # t="str" may be empty.
        if not is_text and (has_placeholders or not cell["value"]):
            formulas.setdefault(int(cell["row"]), cell["reference"].decode())
    return formulas


def _check_expanded_size(source: str, content: bytes) -> None:
    """Raise ValueError if the xlsx `content` expands beyond the limits on bytes or cells.

    calamine allocates a dense sheet, so one distant cell in a small file could exhaust memory and abort the process.
    """
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_DECOMPRESSED_BYTES:
            raise ValueError(
                f"{source} expands to more than {MAX_DECOMPRESSED_BYTES >> 30} GB. Save it as CSV or Parquet."
            )
        if not any(name.lower().endswith("workbook.xml") for name in archive.namelist()):
            raise ValueError(f"{source} is a zip file but no xlsx workbook. Unpack it, or save it as xlsx or CSV.")
        for entry in archive.infolist():
            if entry.header_offset < 0:
                raise zipfile.BadZipFile("its start is missing")
            row_count, column_count, overlap = 0, 0, b""
            with archive.open(entry) as stream:
                while chunk := stream.read(1 << 22):
                    references, overlap = _NON_EMPTY_CELL.findall(overlap + chunk), chunk[-500:]
                    row_count = max([row_count, *map(int, {digits for _, digits in references})])
                    column_count = max([column_count, *map(_parse_column_letters, {name for name, _ in references})])
                    check_table_size(source, column_count, row_count)


def _parse_column_letters(letters: bytes) -> int:
    """Return the 1-based number of the column that `letters` name, such as 28 for AB."""
    return sum((letter - ord("A") + 1) * 26**exponent for exponent, letter in enumerate(reversed(letters.upper())))


def _select_sheet(source: str, workbook: Any, sheet_name: str | None) -> Any:
    names = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if sheet_name is not None:
        try:
            return workbook.get_sheet_by_name(names[find_column(sheet_name, names)], load_merged_cells=True)
        except ValueError:
            raise ValueError(f"{source} has no sheet {sheet_name!r}. Its sheets are {format_list(names)}.") from None
    visible_names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    sheets = [workbook.get_sheet_by_name(name, load_merged_cells=True) for name in names if name in visible_names]
    sizes = [sheet.height * sheet.width * (1 if sheet.width > 1 else 0.01) for sheet in sheets]
    if not any(sizes):
        raise ValueError(f"{source} is empty.")
    min_size = MIN_DATA_SHEET_FRACTION * max(sizes)
    selected = next(sheet for sheet, size in zip(sheets, sizes, strict=True) if size >= min_size)
    if skipped := [sheet.name for sheet, size in zip(sheets, sizes, strict=True) if size and sheet is not selected]:
        log_warning(
            t"read the sheet {selected.name}, and not {format_list(skipped)} ({Option('sheet')} picks another)."
        )
    return selected


def _format_cell(cell: Any) -> str:
    """Format a typed `cell` as text that parses to the same value, so that workbooks and text files share a parser."""
    if isinstance(cell, float | timedelta):
        return format_round_trip(cell if isinstance(cell, float) else cell.total_seconds())
    if isinstance(cell, CellError):
        return str(cell.value)
    return str(cell).upper() if isinstance(cell, bool) else str(cell)


# Formatting written columns


@dataclass(kw_only=True)
class SheetHints:
    """Formatting metadata that the cells do not determine. The producer of a table's chunks may still update it."""

    # Numeric columns that are compared, and so share a number format.
    shared_format_columns: set[str] = field(default_factory=set)
    probability_columns: set[str] = field(default_factory=set)
    formats: Mapping[str, str] = field(default_factory=dict)  # By column name, the format that it was parsed in.
    date_order: str | None = None  # For the columns that are not in `formats`.

    def get_date_order(self, name: str) -> str | None:
        """Return the date order of the column `name`, or else `date_order`, or else the one that all others have."""
        orders = {normalize_name(column): order for column, order in self.formats.items() if order in DATE_ORDERS}
        distinct = {*orders.values()}
        return orders.get(normalize_name(name)) or self.date_order or (distinct.pop() if len(distinct) == 1 else None)


class ExcelColumnFormat(NamedTuple):
    number_format: str
    width: int


def mask_missing_tokens(text: pl.Series) -> pl.Series:
    """Return `text` with null for each of `MISSING_TOKENS`, such as NA."""
    return text.set(text.str.strip_chars().str.to_lowercase().is_in(MISSING_TOKENS).fill_null(False), None)


def parse_excel_dates(text: pl.Series, date_order: str | None) -> pl.Series | None:
    """Parse `text` as dates. Return None unless all are in Excel's range, and are unambiguous or match `date_order`."""
    cells = text.str.strip_chars()
    if cells.is_empty() or not (are_full_dates(cells.head(16)) and are_full_dates(cells)):
        return None
    by_order = {dates.name: dates for dates in parse_dates(cells).select(DATE_ORDERS) if not dates.has_nulls()}
    candidates = [by_order[date_order]] if date_order in by_order else [*by_order.values()]
    if not candidates or not all(map(candidates[0].equals, candidates)) or not are_excel_dates(dates := candidates[0]):
        return None
    return dates.dt.date() if (dates.dt.truncate("1d") == dates).all() else dates


def are_excel_dates(dates: pl.Series) -> bool:
    """Return whether all `dates` are between `MIN_DATE` and `MAX_DATE`."""
    return bool(dates.dt.date().is_between(MIN_DATE, MAX_DATE).all())


def select_column_format(name: str, cells: pl.Series, reference: pl.Series | None = None) -> ExcelColumnFormat:
    """Return the format of the column `name`. Floats get the decimals that `reference`, by default `cells`, needs."""
    number_format, width = "General", 0
    if cells.dtype.is_numeric():
        number_format, width = _select_number_format(cells, cells if reference is None else reference)
    elif cells.dtype.base_type() in _TEMPORAL_FORMATS:
        number_format = _TEMPORAL_FORMATS[cells.dtype.base_type()]
        width = len(number_format)
    elif cells.dtype in (pl.String, pl.Categorical, pl.Enum):
        text = cells.drop_nulls().cast(pl.String).str.head(MAX_COLUMN_WIDTH)
        width = max(map(cell_len, text.gather(text.str.len_bytes().arg_sort(descending=True).head(20))), default=0)
    return ExcelColumnFormat(number_format, min(max(width + 2, cell_len(name) + 2, MIN_COLUMN_WIDTH), MAX_COLUMN_WIDTH))


def _select_number_format(cells: pl.Series, reference: pl.Series) -> ExcelColumnFormat:
    """Return a format without a thousands separator, because an integer may be a year or a code."""
    values = cells.cast(pl.Float64).to_numpy()
    max_magnitude = np.abs(values[np.isfinite(values)]).max(initial=0)
    decimals = 0 if cells.dtype.is_integer() else choose_decimals(reference.cast(pl.Float64).to_numpy())
    if decimals is None or (cells.dtype.is_float() and max_magnitude >= MAX_FIXED_POINT_MAGNITUDE):
        return ExcelColumnFormat(_SCIENTIFIC_FORMAT, len(_SCIENTIFIC_FORMAT) + 2)
    return ExcelColumnFormat(f"{0:.{decimals}f}", len(f"-{max_magnitude:.{decimals}f}"))
