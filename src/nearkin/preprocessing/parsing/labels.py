"""Merging and matching variants of a label, and distinguishing free text from categories, names and codes."""

import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, time

import numpy as np
import polars as pl

from nearkin._logging import Option, format_list, log_warning
from nearkin.preprocessing.column_names import get_column_name
from nearkin.preprocessing.parsing.numbers import (
    FLOAT64_INTEGER_LIMIT,
    MAX_CATEGORIES,
    PADDED_INTEGER,
    SPREADSHEET_ERRORS,
)

# The accepted values of a column that is known to be boolean.
BOOLEANS = dict.fromkeys(["true", "1", "1.0", "yes", "y", "t", "是"], True)
BOOLEANS |= dict.fromkeys(["false", "0", "0.0", "no", "n", "f", "否"], False)

# Tokens that are missing in any column, and conventional ones that `exact_labels` keeps as labels.
ALWAYS_MISSING = ("?", "#N/A", "\\N", *SPREADSHEET_ERRORS)
USUALLY_MISSING = ("NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>")
_MISSING = {"", *ALWAYS_MISSING, *USUALLY_MISSING}

# In codes up to this length, case may be significant, as in the genotypes AA, Aa and aa.
MAX_CASE_SENSITIVE_LENGTH = 2

# A label's case variants are typos if they are at most this fraction of its cells.
MAX_VARIANT_FRACTION = 0.25

# A number as Python, polars or a spreadsheet formats it. A code such as 1E2 is not one.
_FORMATTED_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+][0-9]+)?")

# The scripts that put no spaces between words: Thai, Lao, Burmese, Khmer, Japanese and Chinese.
UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"

# The minimum mean word count of free text: for cells that are often unique, for those under a header such as "name",
# and for cells that nearly all recur. Personal names have 2 words, or up to 4 with titles.
MIN_TITLE_WORDS, MIN_NAME_WORDS, MIN_SENTENCE_WORDS = 2.5, 5, 8

# Cells are often unique if more than this fraction occur once. It estimates the fraction of queries in no category.
MIN_SINGLETON_FRACTION = 0.1

# A shorter column is never free text. The mean word count is estimated from a sample, for speed.
MIN_TEXT_ROWS, WORD_SAMPLE_ROWS = 10, 1000

_NAME = re.compile(r"(?i:name|nom(bre|e)?\b|author|address)|姓名|名字|地址")
_WORD = r"\S*\p{L}\S*"


def _normalize_labels(labels: pl.Series, keep_case: bool = False) -> pl.Series:
    """Return keys for `labels` that ignore case, spacing, character width, curly apostrophes and a final period."""
    keys = labels.str.normalize("NFKC").str.replace_all(r"[\s\u200b\ufeff]", "")
    keys = keys if keep_case else keys.str.to_lowercase()
    return keys.str.replace_all("[‘’]", "'").str.replace(r"([^.。])[.。]$", "${1}")


def is_missing_label(label: str) -> bool:
    """Return whether `label`, if it matches no category, is a missing value and not a new category."""
    return label.strip() in _MISSING


def find_missing_labels(labels: set[str]) -> set[str]:
    """Return those of a column's `labels` that are missing. Among uppercase codes, NA is Namibia or North America."""
    missing = set(filter(is_missing_label, labels))
    are_codes = missing != labels and all(re.fullmatch("[A-Z]{2,4}", label) for label in labels - missing)
    return missing - {"NA"} if are_codes else missing


def merge_label_variants(labels: pl.Series, row_counts: pl.Series, is_file: bool) -> pl.Series:
    """Replace each of `labels` by its most frequent variant according to `row_counts`, and log the replacements."""
    variants = pl.DataFrame({"label": labels, "count": row_counts}).drop_nulls().group_by("label").sum()
    variants = variants.sort("count", "label", descending=[True, False])
    variants = variants.with_columns(key=_normalize_labels(variants["label"]))
    if not variants["key"].is_duplicated().any():
        return labels
    variants = variants.with_columns(cased_key=_normalize_labels(variants["label"], keep_case=True))
    label, merge_key = pl.col("label"), "cased_key" if _is_case_sensitive(variants) else "key"
    variants = variants.with_columns(canonical=label.first().over(merge_key), similar=label.first().over("key"))
    merged = variants.filter(label != pl.col("canonical"))
    unmerged = variants.filter(label == pl.col("canonical"), label != pl.col("similar"))
    if len(unmerged):
        pairs = format_list(f"{variant!r} and {similar!r}" for variant, similar in unmerged["label", "similar"].rows())
        log_warning(f"in {get_column_name(labels)}, kept apart {pairs}. If they are the same, spell them alike.")
    if len(merged):
        pairs = format_list(
            f"{variant!r} as {canonical!r}" for variant, canonical in merged["label", "canonical"].rows()
        )
        advice = t" ({Option('exact_labels', True)} keeps them apart)" if is_file else ""
        log_warning(t"in {get_column_name(labels)}, read {pairs}{advice}.")
    return labels.replace(merged["label"], merged["canonical"])


def _is_case_sensitive(variants: pl.DataFrame) -> bool:
    """Return whether codes such as Aa or AaBb vary in case too often for typos, or `variants` differ only in case."""
    if variants["key"].n_unique() == 1 and variants["cased_key"].n_unique() > 2:
        return True
    label, count = pl.col("label"), pl.col("count")
    variant_fraction = count.filter(pl.col("cased_key") != pl.col("cased_key").first()).sum() / count.sum()
    keys = variants.group_by("key").agg(
        varies=variant_fraction > MAX_VARIANT_FRACTION, has_inner_capital=label.str.contains(r"\p{Ll}\p{Lu}").any()
    )
    varying = keys.filter("varies")
    # A short label is a word if it is a boolean, or if longer words also vary in case, as with Up and Down.
    are_short_codes = varying["key"].str.contains(f"^[a-z]{{1,{MAX_CASE_SENSITIVE_LENGTH}}}$").all()
    return varying["has_inner_capital"].any() or (are_short_codes and not varying["key"].is_in([*BOOLEANS]).all())


def match_labels(labels: Sequence[str], categories: Sequence[str], column_name: str) -> list[int | None]:
    """Return the index of each of `labels` in `categories`: by exact match, or else by a unique key or value.

    Raise ValueError, naming `column_name`, for a float that several integer `categories` round to.
    """
    by_label = {label: index for index, label in enumerate(categories)}
    if all(label in by_label for label in labels):
        return [by_label[label] for label in labels]
    # Excel saves the code 007 as 7, and pandas saves it as 7.0 if its column has a missing value.
    all_labels = pl.Series([*categories, *labels], dtype=pl.String)
    keys = _normalize_labels(all_labels).str.replace(PADDED_INTEGER, "$1").to_list()
    by_key: dict[str, int | None] = {}
    for index, key in enumerate(keys[: len(categories)]):
        by_key[key] = None if key in by_key else index
    pairs = zip(labels, keys[len(categories) :], strict=True)
    indices = [by_label.get(label, by_label.get(label.strip(), by_key.get(key))) for label, key in pairs]
    values = {
        label_index: value
        for label_index, label in enumerate(labels)
        if label not in by_label and (value := _parse_label(label)) is not None
        if indices[label_index] is None or _is_rounded(label, value)
    }
    if not values:
        return indices
    by_value: dict[Hashable, list[int]] = {}
    for index, label in enumerate(categories):
        by_value.setdefault(_parse_label(label), []).append(index)
    for label_index, value in values.items():
        label, candidates = labels[label_index], by_value.get(value, [])
        if _is_rounded(label, value) and len(candidates) > 1:
            raise ValueError(
                f"In column {column_name!r}, {label} is a float that {len(candidates)} categories round to: "
                f"{format_list(categories[index] for index in candidates)}. Give the column as integers or text."
            )
        if _is_integer(label):  # Two different integers never match, even if float64 merges them.
            candidates = [index for index in candidates if not _is_integer(categories[index])]
        if isinstance(value, datetime) and value.tzinfo and not candidates:
            candidates = by_value.get(value.replace(tzinfo=None), [])
        indices[label_index] = candidates[0] if len(candidates) == 1 else None
    return indices


def normalize_interval(text: str) -> str:
    """Format (0.0, 5.0] as (0, 5]. A missing value converts the integer bounds of pandas' intervals to floats."""
    return re.sub(r"\.0\b", "", text)


def _is_integer(label: str) -> bool:
    return label.strip().lstrip("+-").isdecimal()


def _is_rounded(label: str, value: Hashable) -> bool:
    """Return whether `label`, parsed as `value`, is a float that is too large to identify an integer."""
    return isinstance(value, float) and abs(value) >= FLOAT64_INTEGER_LIMIT and not _is_integer(label)


def _parse_label(label: str) -> Hashable:
    """Return the number, boolean, interval, timestamp or time that `label` was formatted from, or None.

    Libraries format one value differently, as in 1e-07 and 1e-7. As in Python, True equals 1.
    """
    label = label.strip()
    if label.lower() in ("true", "false"):
        return label.lower() == "true"
    if _FORMATTED_NUMBER.fullmatch(label):
        number = float(label)
        is_float32 = abs(number) < FLOAT64_INTEGER_LIMIT and number % 1 and float(np.float32(number)) == number
        return float(str(np.float32(number))) if is_float32 else number  # 0.10000000149011612 is the float32 0.1
    if re.fullmatch(r"[(\[][^,]+, [^,]+[)\]]", label):
        return normalize_interval(label)
    with suppress(ValueError, OverflowError):
        if re.match("[0-9]{2}:", label):
            return time.fromisoformat(label)
        if re.fullmatch("[0-9]{4}-[0-9]{2}", label):  # Parquet holds a month as its first day.
            return datetime.fromisoformat(f"{label}-01")
        if re.match("[0-9]{4}-[0-9]{2}-", label):
            timestamp = datetime.fromisoformat(label)
            return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp
    return None


def is_free_text(cells: pl.Series) -> bool:
    """Return whether `cells` are strings that hold titles, sentences or longer text."""
    cells = cells.filter(cells != "") if cells.dtype == pl.String else cells.clear()
    if len(cells) < MIN_TEXT_ROWS or (word_count := _estimate_mean_word_count(cells)) < MIN_TITLE_WORDS:
        return False
    distinct_count = cells.n_unique()
    if distinct_count <= MAX_CATEGORIES and distinct_count < 0.9 * len(cells):
        return False
    if cells.is_unique().sum() <= MIN_SINGLETON_FRACTION * len(cells):
        return word_count >= MIN_SENTENCE_WORDS
    return word_count >= MIN_NAME_WORDS or not _NAME.search(cells.name)


def _estimate_mean_word_count(cells: pl.Series) -> float:
    """Return the mean word count of a sample of `cells`. Two characters of an unspaced script count as one word."""
    sample = cells.gather(np.linspace(0, len(cells) - 1, min(len(cells), WORD_SAMPLE_ROWS)).astype(np.int64))
    spaced_word_count = sample.str.replace_all(f"[{UNSPACED_SCRIPTS}]", " ").str.count_matches(_WORD).sum()
    return (int(spaced_word_count) + int(sample.str.count_matches(f"[{UNSPACED_SCRIPTS}]").sum()) / 2) / len(sample)
