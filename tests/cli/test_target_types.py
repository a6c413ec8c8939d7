"""Targets that are long integer codes or durations."""

from datetime import timedelta

import polars as pl
import pytest

from nearkin import load

CODES = [18200000000000000001, 18200000000000000002, 18200000000000000003]


def build_table(targets):
    return pl.DataFrame({"amount": [1.5, 10.5, 20.5] * 4, "account": pl.concat([targets] * 4)})


@pytest.mark.parametrize("write", [pl.DataFrame.write_csv, pl.DataFrame.write_parquet])
def test_fit_keeps_twenty_digit_targets_as_distinct_classes(nearkin, write):
    write(build_table(pl.Series(CODES, dtype=pl.UInt64)), "table")
    assert nearkin("fit table --plain --k 1 -o model.nearkin").exit_code == 0
    assert load("model.nearkin").classes_.tolist() == [*map(str, CODES)]


def test_evaluate_does_not_match_long_code_to_adjacent_class(nearkin, caplog):
    build_table(pl.Series(CODES, dtype=pl.UInt64)).write_csv("train.csv")
    build_table(pl.Series([code + 3 for code in CODES], dtype=pl.UInt64)).write_csv("test.csv")
    nearkin("fit train.csv --plain --k 1 -o model.nearkin")
    assert "no class 18200000000000000004" in nearkin("evaluate model.nearkin test.csv").stderr + caplog.text


@pytest.mark.parametrize("options", ["", "--task regression"])
def test_fit_converts_duration_target_to_seconds(nearkin, options):
    build_table(pl.Series([timedelta(seconds=seconds) for seconds in (1.5, 60, 90)])).write_parquet("table")
    assert nearkin(f"fit table --plain --k 1 -o model.nearkin {options}").exit_code == 0
    assert load("model.nearkin").predict([[10.5]]).tolist() == [60]
