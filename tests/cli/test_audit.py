"""`nearkin audit` on a table."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from nearkin.cli.options import EXAMPLE


def test_audit_reports_outlier_and_duplicate_added_to_clean_table(nearkin):
    assert nearkin("audit", EXAMPLE).stdout.count("No row") == 3
    lines = EXAMPLE.read_text().splitlines()
    lines[1] = lines[1].replace("39.1", "391")
    Path("t.csv").write_text("\n".join([*lines, lines[20]]))
    stdout = nearkin("audit t.csv -o a.csv").stdout
    assert re.search(r"1 row is unusually far.*line 2 +[\d.]+x +bill_length_mm = 391 +3\d[.\d]* to 4\d", stdout, re.S)
    assert re.search(r"1 row repeats an earlier row exactly\.\n.*line 346 +line 21\n", stdout, re.S)
    result = pl.read_csv("a.csv")
    assert len(result) == 345
    assert result.row(0)[:3] == (1, 2, True)
    assert result.drop_nulls("copy_of")["row", "copy_of"].rows() == [(345, 20)]


def test_audit_reports_misspelled_name_as_near_duplicate_by_id(nearkin):
    rng = np.random.default_rng(0)
    arguments = ["".join(rng.choice([*"abcdeiklmnoprstu"], 8)).title() for _ in range(400)]
    rows = [
        f"C{n},{arguments[n]} {arguments[200 + n]},{rng.integers(20, 80)},{rng.choice([*'NESW'])}" for n in range(200)
    ]
    rows += ["C200,Jonathan Whitaker,44,N", "C201,Jonathon Whitaker,44,N"]
    Path("t.csv").write_text("customer_id,name,age,region\n" + "\n".join(rows))
    stdout = nearkin("audit t.csv -o a.csv").stdout
    assert re.search(
        r"1 row looks like.*C201 \(line 203\) +C200 \(line 202\) +name = Jonathon Whitaker +Jonathan", stdout, re.S
    )
    assert pl.read_csv("a.csv").drop_nulls("near_duplicate_of")["id", "near_duplicate_of_id"].rows() == [
        ("C201", "C200")
    ]


def test_audit_attributes_duplicates_in_low_cardinality_table_to_chance(nearkin):
    values = np.random.default_rng(0).choice([*"xyz"], (200, 3))
    Path("t.csv").write_text("a,b,c\n" + "\n".join(map(",".join, values)))
    stdout = nearkin("audit t.csv").stdout
    assert "173 rows repeat an earlier row exactly. That may be chance" in stdout
    assert stdout.count("No row") == 2


def test_audit_lists_only_duplicate_with_same_id_in_low_cardinality_table(nearkin):
    rows = [f"P{n},{','.join(values)}" for n, values in enumerate(np.random.default_rng(0).choice([*"xyz"], (200, 3)))]
    Path("t.csv").write_text("id,a,b,c\n" + "\n".join([*rows, rows[150]]))
    stdout = nearkin("audit t.csv").stdout
    assert "174 rows repeat an earlier row exactly, apart from id. For 173 of them that may be chance" in stdout
    assert re.findall(r"P\d+ \(line \d+\)", stdout) == ["P150 (line 202)", "P150 (line 152)"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("fruit.csv -o fruit.csv", "would be lost"), ("none.csv", "none.csv"), ("m --ignore color", "own columns")],
)
def test_audit_reports_invalid_arguments_in_one_line(nearkin, arguments, message):
    nearkin("fit fruit.csv --plain --k 3 -o m")
    assert nearkin(f"audit {arguments}").is_single_error(message)
