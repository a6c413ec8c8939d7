"""The precision of the numbers that commands print."""

import re
from pathlib import Path

import numpy as np
import pytest

from nearkin._formatting import make_number_formatter


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([17, 14.25, -0.0], ["17.00", "14.25", "0.00"]),
        ([1234567.89, 5], ["1234567.89", "5.00"]),
        (np.float32([0.1, 2.5]), ["0.1", "2.5"]),
        ([100 / 3, 200 / 3, np.inf, np.nan], ["33.33", "66.67", "inf", "undefined"]),
        ([1000 + 1 / 3, 1000 + 2 / 3], ["1000.3333", "1000.6667"]),
        ([40, 46.1 + 1 / 300, 46.1 + 1 / 300, 46.11, 60], ["40.00", "46.10", "46.10", "46.11", "60.00"]),
        ([1e-20, 3e-20], ["1.000e-20", "3.000e-20"]),
        ([1, 2, 1e100], ["1", "2", "1.000e+100"]),
    ],
)
def test_number_formatter_uses_same_decimals_for_all_values(values, expected):
    assert [*map(make_number_formatter(values), map(float, values))] == expected


def test_number_formatter_round_trips_rounded_values_of_any_magnitude():
    rng = np.random.default_rng(0)
    for decimals in range(7):
        for magnitude in 10.0 ** np.arange(-2, 6):
            values = (rng.normal(size=20) * magnitude).round(decimals)
            assert [float(make_number_formatter(values)(value)) for value in values] == values.tolist()


def test_number_formatter_adds_decimals_to_mean_of_integers():
    assert make_number_formatter([1, 2, 3, 4, 5], averaged=True)(10 / 3) == "3.33"


def find_decimal_counts(text):
    return {len(fraction) for fraction in re.findall(r"(?<![\w.])-?\d[\d,]*(?:\.(\d+))?(?![\d.]*%)", text)}


def test_commands_print_target_with_consistent_decimals(nearkin):
    rows = "".join(f"{n / 4},{50 if n == 30 else n / 5 + n % 3:g}\n" for n in range(60))
    Path("t.csv").write_text("x,y\n" + rows)
    nearkin("fit t.csv --plain --k 3 --weights distance -o m")
    predicted = nearkin("predict m --row 3.1 --level 0.8").stdout
    assert find_decimal_counts(predicted) == {2}

    lines = nearkin("explain m --row 3.1").stdout.splitlines()
    assert lines[0] == "y: " + predicted.splitlines()[0]
    assert find_decimal_counts(" ".join(line for line in lines if line.startswith(("x ", "y ")))) == {2}

    assert re.search(r"line 32 +50\.00 +\d\.\d\d ", nearkin("audit m").stdout)
    Path("q.csv").write_text("x,y\n3.1,2\n7.3,90\n9.9,10\n")
    _, *score_lines, r_squared = nearkin("evaluate m q.csv").stdout.splitlines()
    assert len(find_decimal_counts(" ".join(score_lines))) == 1
    assert "R squared" in r_squared
