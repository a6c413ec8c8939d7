"""The grammar of spreadsheet-formatted numbers and their units: 1,234.5  1.234,5  1 234  12%  $3  (4)  12 kg  2.2万

Every number pattern is defined here, in the regex syntax that polars and Python's `re` share.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from string import ascii_lowercase
from typing import Literal

import numpy as np
import polars as pl

DecimalMark = Literal[".", ","]
DECIMAL_MARKS = ".", ","

# From this magnitude on, different integers may round to one float64.
FLOAT64_INTEGER_LIMIT = 2**53

# In a numeric column, words or other units in at most this fraction of the cells are typos.
MAX_TYPO_FRACTION = 0.05

# A mix of recurring numbers and words with at most this many distinct values is categorical: 2, 4, more.
MAX_MIXED_CATEGORIES = 12

# A column with at most this many distinct cells, some of them repeated, is categorical rather than text or quantities.
MAX_CATEGORIES = 64

# Up to this many distinct units in a column are an error to report. More are the words of labels.
MAX_DISTINCT_UNITS = 3

# The values of failed spreadsheet formulas, in English and then in other languages. They are missing in any column.
SPREADSHEET_ERRORS = [
    "#DIV/0!",
    "#VALUE!",
    "#REF!",
    "#NAME?",
    "#NUM!",
    "#NULL!",
    "#SPILL!",
    "#CALC!",
    "#ERROR!",
    "Err:502",
    "#WERT!",
    "#BEZUG!",
    "#ZAHL!",
    "#NV",
    "#VALEUR!",
    "#NOM?",
    "#NOMBRE!",
    "#N/D",
    "#VALOR!",
    "#¡VALOR!",
    "#¡DIV/0!",
    "#¡REF!",
    "#ДЕЛ/0!",
    "#ЗНАЧ!",
    "#Н/Д",
]

# Missing in a column of numbers or dates. In a column of labels, "NA" may be Namibia and "None" a real category.
MISSING_TOKENS = {"na", "n/a", "n.a.", "nan", "nat", "null", "none", "nil", "missing", "<na>", "#n/a", "\\n", "?", "？"}
MISSING_TOKENS |= {"-", "--", "—", "–", ".", "..", "*", "/", "-nan", "无", "空", "缺失", "未知"}
# Stata writes missing values as .a to .z.
MISSING_TOKENS |= {*map(str.lower, SPREADSHEET_ERRORS), *(f".{letter}" for letter in ascii_lowercase)}

# The power of ten that a magnitude, or a percent sign, stands for.
_POWERS = {"k": 3, "K": 3, "M": 6, "B": 9, "bn": 9, "million": 6, "billion": 9, "%": -2}
_POWERS |= {"万": 4, "萬": 4, "百万": 6, "千万": 7, "亿": 8, "億": 8, "万亿": 12}

_EXPONENT = "(?:[eE][-+]?[0-9]+)?"
_LAST_DIGIT = f"[0-9][.,]?{_EXPONENT}"
_CURRENCIES = "".join(sign for sign in map(chr, range(0x20D0)) if unicodedata.category(sign) == "Sc")

_CURRENCY = rf"[A-Z]{{0,3}}[{_CURRENCIES}]|USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|(?:Rs|Rp|kr)\.?"

# With a space before it, K is kelvin. With a letter after it, k starts a unit such as kg.
_MAGNITUDE = r"(?:[kKMB]|bn| [mb]illion)\b| ?(?:万亿|[百千]?万|[萬亿億])"

# Such as kg, °C, m2, km/h, 元/月 or sq ft. A letter is anything but an ASCII digit, symbol or control character.
_LETTER = r"[^\x00-\x40\x5b-\x60\x7b-\x7f]"
_UNIT = rf'(?:{_LETTER}|[/+"]|m[23])(?:{_LETTER}|[/.+]|m[23])*(?: [a-z]{{1,5}}\.?)?'

# Any number, with its sign, currency, magnitude and unit, including accounting parentheses and a dash for 0.
_NUMBER = (
    rf"^(?P<before>\(?[-+]?) ?(?P<currency>{_CURRENCY}|) {{0,20}}(?P<inside>[-(]?)"
    rf"(?P<digits>[0-9.,'’ ]*{_LAST_DIGIT}|-)(?P<magnitude>{_MAGNITUDE}|) ?"
    rf"(?:(?P<symbol>[%元{_CURRENCIES}]?)|(?P<word>{_UNIT}))(?P<after>[-)]?)$"
)

# Never numbers: seat and apartment codes such as 12A, ordinals, dates such as 12 Jan, and open ranges such as 65-.
_CODE = "^[0-9]+(?:[A-Fa-f]|st|nd|rd|th|[号號班路].*|[.,]?-|(?i: ?(?:jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)))$"

# A number or a label, since 5k is also a race and 3M a brand. The rest of the column decides.
_INTEGER_WITH_LETTER = "^[0-9]+[A-Za-z]$"

# By decimal mark: the thousands separators, and the valid digit groups. Indian notation has groups of two.
_THOUSANDS = {".": "[,'’ ]", ",": "[.'’ ]"}
_DIGITS = {
    mark: rf"^(?:[1-9][0-9]{{0,2}}(?:(?:,[0-9]{{2}})*{thousands}[0-9]{{3}})+|[0-9]*)(?:[{mark}][0-9]*)?{_EXPONENT}$"
    for mark, thousands in _THOUSANDS.items()
}

# Narrower patterns, to classify a cell without parsing it.
FLOAT = rf"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+){_EXPONENT}"  # A float literal.
BARE_NUMBER = f"[-+]?[0-9.,]*{_LAST_DIGIT}"  # With either decimal mark, and no space or unit.
COMMA_IN_NUMBER = "[0-9],[0-9]"
# A number whose point or comma cannot be a thousands separator.
DECIMAL_FRACTION_PATTERN = "^[-+]?((0|[0-9]{4,})?[.,][0-9]+|[0-9]+[.,]([0-9]{1,2}|[0-9]{4,}))$"
PADDED_INTEGER = r"^0*([0-9]+)(\.0+)?$"  # 007 and 7.0, with the 7 as group 1.
NUMBER_WITH_UNIT = f"^{BARE_NUMBER} ?([^0-9]{{1,8}})$"  # 12 kg

# Text that casts to a number without losing a digit, unlike 007 or a long ID. It may be empty.
_INTEGER = "-?(?:0|[1-9][0-9]{0,14})"
LOSSLESS_CAST_PATTERNS = {
    pl.Int64: f"^(?:{_INTEGER})?$",
    pl.Float64: rf"^(?:{_INTEGER}(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{{1,2}})?)?$",
}

_NUMBER_REGEX = re.compile(_NUMBER)
_AMBIGUOUS_POINT = re.compile(r"-?[0-9]{1,3}\.[0-9]{3}")


def looks_like_number(cell: str) -> bool:
    """Return whether `cell` is a number in any column. Only `parse_numbers` validates the digit groups."""
    groups = _NUMBER_REGEX.match(unicodedata.normalize("NFKC", cell).replace("−", "-"))
    if groups is None or groups["word"] or (groups["magnitude"] and re.match(_INTEGER_WITH_LETTER, cell)):
        return False
    return groups["digits"] != "-" or bool(groups["currency"] or groups["symbol"])


def parse_numbers(cells: pl.Series) -> pl.DataFrame:
    """Parse strings with each decimal mark.

    Parameters
    ----------
    cells : polars.Series
        Stripped strings.

    Returns
    -------
    polars.DataFrame
        The columns "." and "," have each cell's value with that mark, or null. "unit" has its currency or unit, or "".
        "has_letters" is whether it has letters that may make it a label instead: see `are_quantities`.
    """
    cells = cells.str.normalize("NFKC").str.replace("−", "-")
    groups = cells.set(cells.str.contains(_CODE), None).str.extract_groups(_NUMBER).struct.unnest()
    digits, signs = pl.col("digits"), pl.concat_str("before", "inside", "after")
    unit = pl.concat_str("currency", "symbol", "word", ignore_nulls=True)
    digits = pl.when(digits == "-", unit != "", pl.col("word").is_null()).then(pl.lit("0")).otherwise(digits)
    sign = signs.replace_strict({"": "", "+": "", "-": "-", "()": "-", "(-)": "-"}, default=None)
    # The magnitude becomes an exponent, so that 2.2万 is exactly 22,000.
    suffix = pl.concat_str("magnitude", "symbol", ignore_nulls=True).str.strip_chars(f" 元{_CURRENCIES}")
    exponent = suffix.replace_strict({"": ""} | {name: f"e{power}" for name, power in _POWERS.items()}, default=None)

    def parse_with_mark(mark: str) -> pl.Expr:
        literal = sign + digits.str.replace_all(_THOUSANDS[mark], "").str.replace(mark, ".", literal=True) + exponent
        value = literal.cast(pl.Float64, strict=False)
        return pl.when(digits.str.contains(_DIGITS[mark]), value.is_finite()).then(value).alias(mark)

    has_letters = pl.col("word").is_not_null() | pl.lit(cells.str.contains(_INTEGER_WITH_LETTER))
    parsed = groups.select(*map(parse_with_mark, DECIMAL_MARKS), unit=unit, has_letters=has_letters)
    is_number = pl.coalesce(DECIMAL_MARKS).is_not_null()
    return parsed.with_columns(
        unit=pl.when(is_number).then("unit").otherwise(pl.lit("")), has_letters=is_number & "has_letters"
    )


def is_valid_in_any(parsed: pl.DataFrame, formats: Sequence[str] = DECIMAL_MARKS) -> pl.Series:
    """Return a mask of the rows of `parsed` that have a value in any of the columns `formats`."""
    return parsed.select(pl.coalesce(formats).is_not_null()).to_series()


def try_cast_numbers(cells: pl.Series) -> pl.Series | None:
    """Cast `cells` to Int64, or else Float64, or return None if any fails. This is much faster than `parse_numbers`."""
    for dtype in pl.Int64, pl.Float64:
        if cells.head(16).cast(dtype, strict=False).null_count() == cells.head(16).null_count():
            values = cells.cast(dtype, strict=False)
            if values.null_count() == cells.null_count() and values.is_finite().all():
                return values
    return None


def parse_by_decimal_mark(cells: pl.Series) -> pl.DataFrame:
    """Convert `cells` of any dtype to one float column for each of `DECIMAL_MARKS`, with null for a non-number."""
    if cells.dtype.is_numeric():
        return pl.DataFrame(dict.fromkeys(DECIMAL_MARKS, cells.cast(pl.Float64)))
    return parse_numbers(cells.cast(pl.String).str.strip_chars()).select(DECIMAL_MARKS)


def coerce_numbers(cells: pl.Series) -> pl.Series:
    """Parse each of `cells` with the first decimal mark that is valid for it, or as null. For heuristics only."""
    converted = try_cast_numbers(cells) if cells.dtype == pl.String else None
    return (
        parse_by_decimal_mark(cells if converted is None else converted).select(pl.coalesce(DECIMAL_MARKS)).to_series()
    )


@cache
def parse_numeric_markers(markers: tuple[str, ...]) -> list[float]:
    """Return the values of those missing-value `markers` that are numbers."""
    return coerce_numbers(pl.Series(markers)).drop_nulls().to_list()


def format_round_trip(value: float) -> str:
    """Format `value` so that it round-trips, and its point cannot be parsed as a thousands separator."""
    text = str(int(value)) if value.is_integer() and abs(value) < 1e16 else repr(float(value))
    return text + "0" if _AMBIGUOUS_POINT.fullmatch(text) else text


def is_integer_valued(cells: pl.Series) -> bool:
    """Return whether all `cells` are integers. Floats count, because pandas converts integers with a missing value."""
    return bool((cells == cells.round()).all()) if cells.dtype.is_float() else cells.dtype.is_integer()


def are_exact_integers(*arrays: np.ndarray) -> bool:
    """Return whether every value of `arrays` is NaN or an integer below `FLOAT64_INTEGER_LIMIT` in magnitude."""
    values = np.concatenate(arrays)
    return bool((np.isnan(values) | ((values == np.floor(values)) & (np.abs(values) < FLOAT64_INTEGER_LIMIT))).all())


def may_be_rounded(values: np.ndarray) -> bool:
    """Return whether any of the float `values` is too large to identify the integer that it was converted from."""
    return bool((np.abs(values) >= FLOAT64_INTEGER_LIMIT).any())


def are_digit_codes(cells: pl.Series) -> bool:
    """Return whether `cells` are codes that a cast would corrupt: 01234 loses its zero, and a long ID its precision."""
    non_null = cells.drop_nulls()
    lengths = non_null.filter(non_null.str.contains("^(?:0[0-9]{3,}|[0-9]{17,}[xX]?)$")).str.len_bytes()
    if lengths.is_empty() or not non_null.str.contains("^[0-9]+[xX]?$").all():
        return False
    shorter_count = (non_null.str.len_bytes() < lengths.min()).sum()
    # A single 0950 is a typo, and so are a few among shorter numbers such as 12 and 7.
    is_typo = len(lengths) < min(2, len(non_null) / 4) or len(lengths) <= shorter_count
    return bool((lengths >= 17).any()) or not is_typo


# Units. In each function, `parsed` is `parse_numbers(cells)`.


def are_quantities(cells: pl.Series, parsed: pl.DataFrame) -> bool:
    """Return whether the `cells` with letters are numbers with a unit, such as 12 kg, and not labels, such as 5G."""
    suffixed, units = cells.filter(parsed["has_letters"]), parsed["unit"].filter(parsed["has_letters"])
    if 0 < 2 * (units != "").sum() < len(cells):  # Among bare numbers, a unit is a typo or a different unit.
        return False
    counts = _normalize_units(units).unique_counts().to_numpy()
    if len(counts) > 1 and suffixed.str.contains("^[0-9]+[A-Z]$").all():  # Such as the seats 12H and 12J.
        return False
    if (
        len(counts) == 1
        and is_valid_in_any(parsed).all()
        and cells.str.contains("[.,][0-9]+[^0-9.,]|[0-9] [^0-9]").any()
    ):
        return True  # A label has no fractional part, and no space before its letters.
    if suffixed.str.contains("^(?:19|20)[0-9]{2} ?[年년]$").all():  # Years are numbers, however few there are.
        return True
    distinct_count = suffixed.n_unique()
    has_mixed_units = counts.max() < (1 - MAX_TYPO_FRACTION) * len(suffixed)
    if has_mixed_units and distinct_count <= MAX_CATEGORIES and 2 * distinct_count <= len(suffixed):
        return False  # Such as 2 BHK and 4 Bedroom.
    is_mostly_distinct = (
        2 * distinct_count > len(suffixed) > 1 and not suffixed.str.contains(_INTEGER_WITH_LETTER).all()
    )
    has_common_unit = len(counts) <= MAX_DISTINCT_UNITS or 2 * counts.max() >= len(suffixed)
    return bool((distinct_count > MAX_MIXED_CATEGORIES or is_mostly_distinct) and has_common_unit)


def infer_unit(cells: pl.Series, parsed: pl.DataFrame, are_queries: bool) -> str:
    """Return the most frequent unit or currency of `cells`, or "".

    If `are_queries`, only a unit that the training rows may have implied counts: a workbook stores $3 as 3, and the
    column name weight_kg includes one.
    """
    units = parsed["unit"]
    is_in_name = units.str.to_lowercase().is_in(re.findall(r"[^\s_()\[\]]+", cells.name.lower())[-1:])
    eligible = units.filter((units != "") & (~parsed["has_letters"] | is_in_name | (not are_queries)))
    return eligible.filter(eligible.is_in(eligible.mode().to_list()))[0] if len(eligible) else ""


def matches_unit(cells: pl.Series, parsed: pl.DataFrame, unit: str) -> pl.Series:
    """Return a mask that is False for each number in another unit than `unit`. An unambiguous one may omit it."""
    units = parsed["unit"]
    may_omit = (parsed["."] == 0).fill_null(False) | ("%" not in units)  # 5 is ambiguous next to 6%.
    if re.fullmatch(r"\W*[kmb]", unit.lower()):  # 300K is ambiguous next to 310 K.
        may_omit &= ~cells.str.contains("[kKMB]$")
    is_same_unit = _normalize_units(units) == _normalize_units(pl.Series([unit]))
    return is_same_unit | ((units == "") & may_omit) | ~is_valid_in_any(parsed)


def _normalize_units(units: pl.Series) -> pl.Series:
    """Return keys for `units` that ignore case and a plural s, but distinguish the prefixes M (mega) and m (milli)."""
    keys = units.str.replace("^M(?:([a-z]?[A-Z])|$)", "mega${1}").str.to_lowercase()
    return keys.str.replace(r"([a-z]{2})s?\.?$", "${1}")
