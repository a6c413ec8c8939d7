"""Format numbers for display. Numbers that are displayed together get the same number of decimals."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

# Values within both limits are assumed to be entered or rounded by a person, and are displayed exactly.
MAX_EXACT_DECIMALS, MAX_EXACT_DIGITS = 7, 13

# Significant digits, relative to `_estimate_scale`: for unrounded values, and the minimum for averages of any values.
UNROUNDED_DIGITS, AVERAGE_DIGITS = 4, 3

# Beyond either limit, numbers are displayed in scientific notation.
MAX_FIXED_POINT_DECIMALS, MAX_FIXED_POINT_MAGNITUDE = 10, 1e15


def choose_decimals(values: ArrayLike, averaged: bool = False) -> int | None:
    """Return the number of decimals for displaying `values`, or None for scientific notation.

    With `averaged`, the precision also suffices for averages of `values`, such as predictions.
    """
    numbers = np.asarray(values, np.float64)
    numbers = numbers[np.isfinite(numbers)]
    if not numbers.any():
        return 0
    decimals = _find_exact_decimals(numbers)
    if decimals is None or averaged:
        digits = UNROUNDED_DIGITS if decimals is None else AVERAGE_DIGITS
        decimals = max(decimals or 0, digits - 1 - math.floor(math.log10(_estimate_scale(numbers))))
    return (
        decimals
        if decimals <= MAX_FIXED_POINT_DECIMALS and np.median(np.abs(numbers)) < MAX_FIXED_POINT_MAGNITUDE
        else None
    )


def _find_exact_decimals(numbers: np.ndarray) -> int | None:
    """Return the fewest decimals that represent `numbers` exactly (in float32, if all are float32 values), or None."""
    max_magnitude = np.abs(numbers).max()
    if max_magnitude >= 10.0**MAX_EXACT_DIGITS:
        return 0 if (numbers == numbers.round()).all() else None
    are_float32 = (numbers.astype(np.float32) == numbers).all()
    for decimals in range(MAX_EXACT_DECIMALS + 1):
        if max_magnitude * 10**decimals >= 10.0**MAX_EXACT_DIGITS:
            break
        rounded = numbers.round(decimals)
        if (rounded == numbers).all():
            return decimals
        if are_float32 and max_magnitude * 10**decimals < 1e6 and (rounded.astype(np.float32) == numbers).all():
            return decimals
    return None


def _estimate_scale(numbers: np.ndarray) -> float:
    """Return the magnitude that the display must resolve: the lower quartile of `abs(numbers)`, or a smaller spread.

    Magnitudes and spreads that are small enough to be rounding noise are ignored.
    """
    magnitudes = np.abs(numbers[numbers != 0])
    low_magnitude = max(float(np.quantile(magnitudes, 0.25)), float(np.median(magnitudes)) / 1000)
    spread = float(np.ptp(np.quantile(numbers, [0.05, 0.95])))
    return spread if 1e-9 * low_magnitude < spread < low_magnitude else low_magnitude


def make_number_formatter(
    values: ArrayLike, averaged: bool = False, thousands_separator: str = ""
) -> Callable[[float], str]:
    """Return a function that formats any number with `choose_decimals(values, averaged)` decimals.

    `thousands_separator` is "," or "".
    """
    decimals = choose_decimals(values, averaged)

    def format_number(number: float) -> str:
        if math.isnan(number):
            return "undefined"
        if decimals is None or abs(number) >= MAX_FIXED_POINT_MAGNITUDE:
            return f"{number:.{UNROUNDED_DIGITS - 1}e}"
        return f"{number:z{thousands_separator}.{decimals}f}"

    return format_number
