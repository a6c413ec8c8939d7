"""Row IDs in the output of each command."""

import json
from pathlib import Path

import openpyxl
import polars as pl
import pytest

FIXED_OPTIONS = "--plain --k 3 --metric euclidean --scale none --weights uniform"
IDS = ["007", "=1+1", "<b>\x1b[31m", *(str(900 + n) for n in range(3, 20))]


@pytest.fixture
def saved_model(nearkin):
    rows = [f"{n * n},{row_id},{'ab'[n > 9 or n == 2]}\n" for n, row_id in enumerate(IDS)]
    Path("t.csv").write_text("x,ref,y\n5,none,\n" + "".join(rows) + "361,twin,a\n")
    assert "Row names:  ref" in nearkin(f"fit t.csv --id REF {FIXED_OPTIONS}").stdout


def test_explain_identifies_rows_and_queries_by_id(nearkin, saved_model):
    stdout = nearkin("explain t.nearkin --row 0").stdout
    assert "ref 007" in stdout
    assert "<b>\\x1b[31m" in stdout
    assert "\x1b" not in stdout
    assert [row["id"] for row in json.loads(nearkin("explain t.nearkin --row 0 --json").stdout)[0]["rows"]] == IDS[:3]
    Path("q.csv").write_text("ref,x\n12,100\n")
    assert "For ref 12 (line 2)" in nearkin("explain t.nearkin q.csv").stdout
    nearkin("explain t.nearkin q.csv --top 1 -o why.parquet")
    assert pl.read_parquet("why.parquet")["query id", "id"].rows() == [("12", "910")]


def test_audit_and_report_write_ids_as_text(nearkin, saved_model):
    assert "twin (line 23)" in nearkin("audit t.nearkin -o a.xlsx").stdout
    header, *rows = openpyxl.load_workbook("a.xlsx").active.iter_rows()
    records = [dict(zip((cell.value for cell in header), row, strict=True)) for row in rows]
    assert {"007", "=1+1", "903"} < {row["id"].value for row in records if row["id"].data_type == "s"}
    assert {row["conflicts_with_id"].value for row in records} == {None, "twin", "919"}
    nearkin("report t.nearkin")
    html = Path("t.html").read_text("utf-8")
    assert "twin (line 23)" in html
    assert "<b>\\x1b" not in html


@pytest.mark.parametrize("options", ["", "--place lat,lon"])
def test_neighbors_outputs_query_and_neighbor_ids(nearkin, options):
    Path("shops.csv").write_text("shop_id,lat,lon\n01,1,1\n02,5,5\n03,6,6\n")
    Path("q.csv").write_text("lat,lon,customer_id\n4.9,5,77\n")
    nearkin(f"neighbors shops.csv q.csv --k 1 -o out.parquet {options}")
    assert pl.read_parquet("out.parquet")["query id", "neighbor id"].rows() == [("77", "02")]
    assert nearkin(f"neighbors shops.csv --k 1 {options}").stdout.splitlines()[-1].endswith(",03,02")


@pytest.mark.parametrize(("name", "message"), [("fruit", "both the target and the ID"), ("nope", "no column 'nope'")])
def test_fit_rejects_invalid_id_column(nearkin, name, message):
    assert nearkin(f"fit fruit.csv --id {name}").is_single_error(message)
