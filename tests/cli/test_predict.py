"""`nearkin predict`: input matching, streaming, output and lazy imports."""

import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest


@pytest.fixture
def nearkin_with_model(nearkin):
    assert nearkin("fit fruit.csv --plain --k 3 -o m").exit_code == 0
    return nearkin


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("weight,color\n101,red\n", "weight,color,prediction\n101,red,apple\n"),
        ("id\tcolor\tweight\n007\tyellow\t\n", "id,color,weight,prediction\n007,yellow,,melon\n"),
        ("101,red\n", "column 1,column 2,prediction\n101,red,apple\n"),
        ("205,yellow,apple\n", "column 1,column 2,column 3,prediction\n205,yellow,apple,melon\n"),
        ("weight,color,prediction\n101,red,x\n", "weight,color,prediction,new prediction\n101,red,x,apple\n"),
    ],
)
def test_predict_appends_prediction_to_each_row(nearkin_with_model, text, expected):
    Path("q.csv").write_text(text)
    assert nearkin_with_model("predict m q.csv").stdout == expected


def test_predict_accepts_headerless_file_with_target_at_training_index(nearkin):
    Path("t.csv").write_text("a,1,10\na,2,11\nb,8,90\nb,9,91\n")
    nearkin("fit t.csv --target 1 --k 1 -o m")
    assert [line[-1] for line in nearkin("predict m t.csv").stdout.splitlines()[1:]] == list("aabb")


def test_predict_reports_matching_by_position(nearkin_with_model):
    Path("q.csv").write_text("101,red\n")
    assert "by position: column 1 as weight, column 2 as color" in nearkin_with_model("predict m q.csv").stderr


def test_predict_preserves_passthrough_values(nearkin_with_model):
    Path("q.csv").write_text("weight;color;price\n101,5;red;1.250\n205;;980\n")
    nearkin_with_model("predict m q.csv -o out.parquet")
    assert pl.read_parquet("out.parquet").select("color", "price").rows() == [("red", "1.250"), (None, "980")]


def test_predict_prints_probabilities_for_named_row(nearkin_with_model):
    assert (
        nearkin_with_model("predict m --row COLOR=Red,weight=101,extra=1 --proba").stdout
        == "apple\n 100.0%  apple\n   0.0%  melon\n"
    )


def test_predict_streams_large_file_in_chunks(nearkin_with_model, monkeypatch):
    monkeypatch.setattr("nearkin.io.queries.CHUNK_BYTES", 30_000)
    monkeypatch.setattr("nearkin.io.write.BATCH_ROWS", 700)
    Path("q.csv").write_text("n,weight,color\n" + "".join(f"{n},{100 * (1 + n % 2)},pink\n" for n in range(20_000)))
    assert nearkin_with_model("predict m q.csv --proba -o out.parquet").stderr.count("pink") == 1
    result = pl.read_parquet("out.parquet")
    assert result["n"].to_list() == list(range(20_000))
    assert result["prediction"].to_list() == ["apple", "melon"] * 10_000
    assert result["probability apple"].to_list() == [1, 0] * 10_000

    Path("q.csv").write_text(Path("q.csv").read_text() + "1,heavy,red\n")
    assert "line 20002: 'heavy'" in nearkin_with_model("predict m q.csv -o out.parquet").stderr
    assert pl.read_parquet("out.parquet").equals(result)


def test_predict_applies_saved_missing_markers(nearkin):
    Path("t.csv").write_text("x,y\n" + "1.5,low\n9.5,high\n-999.0,unknown\n" * 3)
    nearkin("fit t.csv --missing -999 --plain --k 1 -o m")
    assert [nearkin(f"predict m --row {x}").stdout for x in ("-999", "NA", "-998")] == [
        "unknown\n",
        "unknown\n",
        "low\n",
    ]


def test_predict_warns_about_unseen_category(nearkin_with_model):
    _, stdout, stderr = nearkin_with_model("predict m --row 205,green")
    assert stdout == "melon\n"
    assert "green in color" in stderr


def test_predict_escapes_formulas_in_csv_output(nearkin_with_model):
    Path("q.csv").write_text("weight,color,=note\n-5,red,=1+1\n101,red,@西瓜\n", encoding="utf-8")
    assert nearkin_with_model("predict m q.csv -o out.csv").stdout == ""
    expected = "\ufeffweight,color,'=note,prediction\n-5,red,'=1+1,apple\n101,red,'@西瓜,apple\n"
    assert Path("out.csv").read_text(encoding="utf-8") == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict m", "either a DATA file or --row"),
        ("predict m fruit.csv --row 1,red", "either a DATA file or --row"),
        ("predict m --row 1", "needs 2: weight, color"),
        ("predict m --row 1,5,red", "needs 2"),
        ("predict m --row heavy,red", "'heavy' in the column 'weight'"),
        ("predict m q.csv", "lacks the column 'color'"),
        ("predict m --row weight=1", "lacks the column 'color'"),
        ("predict m --row weight=1,red", "mixes name=value"),
        ("predict absent --row 1,red", "absent"),
        ("predict fruit.csv m", "not a nearkin model"),
        ("predict m fruit.csv -o fruit.csv", "would be lost"),
        ("predict m fruit.csv -o m", "would be lost"),
        ("predict m fruit.csv -o out.pdf", "must end in .csv"),
    ],
)
def test_predict_reports_invalid_arguments_in_one_line(nearkin_with_model, arguments, message):
    Path("q.csv").write_text("weight,colour\n101,red\n")
    outcome = nearkin_with_model(arguments)
    assert outcome.is_single_error(message), outcome


@pytest.mark.parametrize(
    ("arguments", "expected_output", "forbidden_module"),
    [("predict m --row 101,red", "apple", "sklearn"), ("--help", "predict", "numpy")],
)
def test_commands_import_lazily(nearkin_with_model, arguments, expected_output, forbidden_module):
    command = [sys.executable, "-X", "importtime", "-m", "nearkin", *arguments.split()]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert expected_output in process.stdout
    assert forbidden_module not in process.stderr


def test_predict_treats_empty_last_column_as_missing_or_rejects_ambiguity(nearkin):
    nearkin("fit fruit.csv --plain")
    Path("q.csv").write_text("101,\n205,\n")
    assert nearkin("predict fruit.nearkin q.csv").stdout.splitlines()[1:] == ["101,apple", "205,melon"]
    Path("t.csv").write_text("id,a,b,y\n" + "".join(f"{n},{n % 7},{n % 5},{'pq'[n % 2]}\n" for n in range(30)))
    nearkin("fit t.csv --plain")
    Path("q.csv").write_text("1,3,\n2,4,\n")
    assert nearkin("predict t.nearkin q.csv").is_single_error("Add a header")


def test_predict_rejects_time_of_day_in_date_column(nearkin):
    Path("t.csv").write_text("day,y\n" + "".join(f"2024-01-{n},{'pq'[n // 20]}\n" for n in range(10, 30)))
    nearkin("fit t.csv --plain")
    assert nearkin("predict t.nearkin --row 14:05").is_single_error("the training rows hold dates")


def test_predict_keeps_parquet_string_dtype(nearkin_with_model):
    pl.DataFrame({"weight": [101], "color": ["red"], "code": ["12"]}).write_parquet("q.parquet")
    nearkin_with_model("predict m q.parquet -o out.parquet")
    assert pl.read_parquet("out.parquet")["code"].to_list() == ["12"]
