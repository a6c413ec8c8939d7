"""`nearkin explain`, and the outlier, novelty and leakage diagnostics of the other commands."""

import json
from pathlib import Path

import polars as pl
import pytest

LABEL_WITH_ESCAPES = "[bold]甜\x1b[31m"


@pytest.fixture
def saved_model(nearkin):
    rows = [f"{100 + n},red,{LABEL_WITH_ESCAPES if n != 5 else 'melon'}\n{200 + n},yellow,melon\n" for n in range(20)]
    Path("t.csv").write_text("Fruit of 2024\n\nweight,[red]color,fruit\n150,red,\n\n" + "".join(rows), "utf-8")
    assert nearkin("fit t.csv --plain --k 3 --weights distance --metric manhattan --scale minmax").exit_code == 0


def test_explain_prints_line_numbers_and_escapes_markup(nearkin, saved_model):
    stdout = nearkin("explain t.nearkin --row 100.2,yellow --top 2").stdout
    assert "[red]color" in stdout
    assert "\x1b" not in stdout
    assert "line 7" in stdout
    assert "The other 1 row counts for" in stdout
    assert "[bold]甜\\x1b[31m" in nearkin("explain t.nearkin --row 100.2,red").stdout


def test_explain_json_matches_table_output(nearkin, saved_model):
    Path("q.csv").write_text("weight,[red]color\n101.2,red\n9000,yellow\n")
    near_result, far_result = json.loads(nearkin("explain t.nearkin q.csv --json --top 2").stdout)
    assert [(row["line"], row["row"], row["weight (column)"]) for row in near_result["rows"]] == [
        (8, 4, 101),
        (10, 6, 102),
    ]
    assert sum(row["weight"] for row in near_result["rows"]) + near_result["rest"]["weight"] == pytest.approx(1)
    assert (near_result["far"], far_result["far"], far_result["outside"], far_result["rows"][0]["unlike"]) == (
        False,
        True,
        ["weight"],
        ["weight"],
    )
    assert nearkin("explain t.nearkin q.csv --top 2 -o why.parquet").exit_code == 0
    table = pl.read_parquet("why.parquet")
    assert table["query"].to_list() == [1, 1, 2, 2]
    assert table["line"].to_list() == [row["line"] for result in (near_result, far_result) for row in result["rows"]]


def test_audit_reports_line_of_mislabeled_row(nearkin, saved_model):
    outcome = nearkin("audit t.nearkin -o a.csv")
    assert "line 16" in outcome.stdout
    assert "\x1b" not in outcome.stdout
    assert pl.read_csv("a.csv").row(0)[:3] == (12, 16, "melon")


def test_predict_level_adds_interval(nearkin):
    nearkin("fit fruit.csv --target weight --task regression")
    lower, prediction, upper = pl.read_csv(nearkin("predict fruit.nearkin fruit.csv --level 0.8").stdout.encode())[
        "lower", "prediction", "upper"
    ]
    assert ((lower < prediction) & (prediction < upper)).all()
    assert nearkin("predict fruit.nearkin --row red,apple --level 90").is_single_error("between 0 and 1")


@pytest.mark.parametrize(
    ("options", "message"), [("--report fruit.csv", "must end in .html"), ("-o a.html --report a.html", "same file")]
)
def test_fit_report_does_not_replace_data_or_model(nearkin, options, message):
    assert nearkin(f"fit fruit.csv {options}").is_single_error(message)


def test_audit_output_does_not_replace_training_file(nearkin, saved_model):
    assert nearkin("audit t.nearkin -o t.csv").is_single_error("training file")


def test_predict_warns_with_line_numbers_of_far_queries(nearkin, saved_model, monkeypatch):
    monkeypatch.setattr("nearkin.io.queries.CHUNK_BYTES", 30_000)
    Path("q.csv").write_text("weight,[red]color\n9000,red\n" + "101.2,red\n" * 20_000 + "-9000,yellow\n")
    line, _ = nearkin("predict t.nearkin q.csv -o out.csv").stderr.splitlines()
    assert "2 of 20,002 queries are far" in line
    assert "line 2, 20003" in line
    assert "range in weight" in line
    assert "the answer is a guess" in nearkin("predict t.nearkin --row 9000,red").stderr
    assert not nearkin("predict t.nearkin --row 101,red").stderr


def test_fit_warns_about_serial_number_that_leaks_target(nearkin):
    rows = (f"{n * 37 % 101 / 10},{1000 + n},{n * 53 % 97 / 10},{'ab'[n // 100]}\n" for n in range(200))
    Path("t.csv").write_text("x0,specimen,x1,y\n" + "".join(rows))
    _, stdout, stderr = nearkin("fit t.csv --plain --k 3 --use specimen --json")
    assert "gives y away: specimen" in stderr
    assert json.loads(stdout)["leaks"] == ["specimen"]
    assert nearkin("fit t.csv --plain --k 3 --ignore specimen").stderr == ""


def test_explain_html_contains_only_top_rows(nearkin, saved_model):
    Path("q.csv").write_text("order_id,weight,[red]color\nA7,101.2,red\nA8,9000,yellow\n")
    assert nearkin("explain t.nearkin q.csv --top 2 --level 0.8 -o why.html").exit_code == 0
    html = Path("why.html").read_text("utf-8")
    assert "For A7 (line 2)" in html
    assert "line 8" in html
    assert "line 6" not in html
    assert "about 80%" in html
    assert html.count("<svg") == 2
    assert html.count("the answer is a guess") == 1
    assert "\x1b" not in html
    assert "<script" not in html
    assert len(html) < 20_000

    Path("q.csv").write_text("weight,[red]color\n" + "101,red\n" * 101)
    assert nearkin("explain t.nearkin q.csv -o why.html").is_single_error("at most 100")
    assert nearkin("explain t.nearkin q.csv -o why.html --level 90").is_single_error("between 0 and 1")
    assert nearkin("explain t.nearkin q.csv --level 0.8").is_single_error("-o FILE.html")
    assert nearkin("explain t.nearkin why.html -o why.html").is_single_error("would be lost")
    assert Path("why.html").read_text("utf-8") == html
