"""Parsing of missing markers, decimal marks, units and column names, in commands and in Python."""

import json
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pytest

from nearkin import AutoKNNClassifier, load, read_table

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "io/reported"


def test_read_table_matches_missing_marker_by_numeric_value():
    assert read_table(FIXTURE_DIRECTORY / "missing_comma.csv", missing="-200")["a"].to_list() == [1.5, None, None, 2.5]


def test_fit_warns_about_sentinel_values(nearkin, caplog):
    def get_warnings(options):
        caplog.clear()
        outcome = nearkin(f"fit --plain --k 3 {options}", FIXTURE_DIRECTORY / "sentinel.csv")
        assert outcome.exit_code == 0
        return outcome.stderr + caplog.text

    warnings = get_warnings("")
    assert "in temp, -200 looks like a mark" in warnings
    assert "in humidity, -200 looks like a mark" in warnings
    assert "looks like" not in get_warnings("--missing=-200")


def test_fit_treats_na_target_as_missing(nearkin):
    assert nearkin("fit --plain --k 3 -o m", FIXTURE_DIRECTORY / "r_na_target.csv").exit_code == 0
    assert load("m").classes_.tolist() == ["hi", "lo"]


def test_predict_parses_row_in_training_file_format(nearkin):
    Path("t.csv").write_text("price;day;y\n1,5;03.04.2024;low\n1.300,5;25.04.2024;high\n")
    assert nearkin("fit t.csv --plain --k 1 --ignore day -o m").exit_code == 0
    assert nearkin("predict m --row 1.250").stdout == "high\n"


@pytest.mark.parametrize("name", ["^x.*$", "^($"])
def test_commands_do_not_treat_column_name_as_regex(nearkin, name):
    names = [name, "x1", "^day$", "^n$", "^y$"]
    rows = (f"{'=a' if n % 2 else 'b'},{n % 7},{n % 28 + 1}/3/2024,{n * 7 % 11}.5,{'uv'[n % 2]}\n" for n in range(40))
    Path("t.csv").write_text(",".join(names) + "\n" + "".join(rows))
    frame = read_table("t.csv")
    assert frame.columns == names
    model = AutoKNNClassifier(k=1).fit(frame[:, :4], frame[:, 4])
    assert model.predict(frame).tolist() == frame[:, 4].to_list()
    assert name in model.audit().columns
    outputs = [f"predict m t.csv -o p.{suffix}" for suffix in ("csv", "xlsx", "json", "parquet")]
    for arguments in (
        "fit t.csv --plain --k 3 -o m",
        *outputs,
        "evaluate m t.csv",
        "explain m t.csv -o e.csv",
        "audit m",
    ):
        outcome = nearkin(arguments)
        assert outcome.exit_code == 0, arguments
        assert "\\x00" not in outcome.stdout + outcome.stderr, arguments
    assert pl.read_parquet("p.parquet").columns == read_table("p.csv").columns == [*names, "prediction"]


def test_evaluate_parses_target_with_training_decimal_mark(nearkin):
    Path("t.csv").write_text("size;price\n1;1.250\n9;2.300,50\n")
    Path("q.tsv").write_text("size\tprice\n1\t1.250\n")
    assert nearkin("fit t.csv --plain --k 1 -o m").exit_code == 0
    assert json.loads(nearkin("evaluate m q.tsv --json").stdout)["error"] == 0


def test_evaluate_prefers_decimal_mark_inferred_from_query_file(nearkin):
    Path("t.csv").write_text("size,price\n1.5,1250.0\n9.5,2300.5\n")
    Path("q.csv").write_text("size;price\n1,5;1.250\n")
    assert nearkin("fit t.csv --plain --k 1 -o m").exit_code == 0
    assert json.loads(nearkin("evaluate m q.csv --json").stdout)["error"] == 0


def test_model_saves_feature_and_target_units(nearkin):
    Path("t.csv").write_text("engine,price\n800 CC,$8.5k\n2400 CC,$21k\n")
    assert nearkin("fit t.csv --plain --k 1 -o m").exit_code == 0
    assert nearkin("predict m --row 900cc").stdout == nearkin("predict m --row 900").stdout == "8500\n"
    assert nearkin("predict m --row 0.9L").is_single_error("'L', but the training rows have the unit 'CC'")
    assert json.loads(nearkin("evaluate m t.csv --json").stdout)["error"] == 0
    Path("q.csv").write_text("engine,price\n800,€8500\n")
    assert nearkin("evaluate m q.csv").is_single_error("'€', but the training rows have the unit '$'")


def test_fit_parses_target_with_magnitude_suffixes_as_numeric(nearkin):
    assert (
        json.loads(nearkin("fit --plain --k 3 --json --target 1", FIXTURE_DIRECTORY / "wan_yi.csv").stdout)["classes"]
        is None
    )


def test_commands_report_all_unparsable_columns_in_one_run(nearkin):
    rows = "a,b,c,y\n" + "".join(f"{n}.5,{n % 7},2024-01-{n + 10},{n}.25\n" for n in range(20))
    Path("good.csv").write_text(rows)
    Path("bad.csv").write_text(rows + "oops,1,2024-13-45,much\n")

    def get_error_columns(arguments):
        return [line.split("in the column ")[1][1] for line in nearkin(arguments).stderr.splitlines()]

    assert nearkin("fit good.csv --plain --k 1 -o m").exit_code == 0
    assert (
        get_error_columns("fit bad.csv")
        == ["y", "a", "c"]
        == get_error_columns("neighbors bad.csv")[-1:] + get_error_columns("predict m bad.csv")
    )


def test_names_option_names_columns_of_headerless_file(nearkin):
    Path("t.csv").write_text(Path("fruit.csv").read_text().partition("\n")[2])
    stdout = nearkin("fit t.csv --names grams,skin,kind --plain --k 1 -o m").stdout
    assert "20 rows" in stdout
    assert "no header" in stdout
    assert "Target:     kind" in stdout
    assert nearkin("predict m --row skin=red,grams=100").stdout == "apple\n"
    Path("q.csv").write_text("yellow,205,\n")
    assert nearkin("predict m q.csv --names skin,grams,kind").stdout.splitlines()[1] == "yellow,205,,melon"
    assert nearkin("fit t.csv --names a,b").is_single_error("has 3 columns, but --names gives 2")
    assert read_table("fruit.csv", names=["a", "b", "c"]).equals(read_table("t.csv", names=["a", "b", "c"]))


def save_workbook(*rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save("t.xlsx")


def test_fit_infers_no_decimal_mark_from_numeric_workbook_cells(nearkin):
    save_workbook(["price", "y"], [1.5, "low"], ["NA", "none"], [1300.5, "high"])
    assert nearkin("fit t.xlsx --plain --k 1 -o m").exit_code == 0
    for cell in "1.250", "1,250":
        Path("q.csv").write_text(f"price;z\n{cell};1\n")
        assert "could be" in nearkin("predict m q.csv").stderr


def test_read_table_parses_numeric_and_text_workbook_cells_independently(nearkin):
    save_workbook(["a", "b", "c"], [1.5, "1.250", 1.251], [2.25, "2,5", "7,5"])
    assert (
        read_table("t.xlsx").rows()
        == read_table("t.xlsx", decimal=",").rows()
        == [(1.5, 1250, 1.251), (2.25, 2.5, 7.5)]
    )
    save_workbook(["a", "b"], [1.5, "1,250"])
    with pytest.raises(ValueError, match="could be"):
        read_table("t.xlsx")


@pytest.mark.parametrize("container", [list, np.array, pl.Series])
@pytest.mark.parametrize(("labels", "classes"), [("hi lo NA ?", "hi lo"), ("DE US NA null", "DE NA US")])
def test_estimator_and_fit_command_infer_same_classes(nearkin, container, labels, classes):
    y = labels.split() * 3
    pl.DataFrame({"x": np.arange(12) % 5, "y": y}).write_csv("t.csv")
    assert nearkin("fit t.csv --plain --k 1 -o m").exit_code == 0
    model = AutoKNNClassifier(k=1, plain=True).fit(np.arange(12)[:, None], container(y))
    assert model.classes_.tolist() == load("m").classes_.tolist() == classes.split()


def test_estimator_sentinel_warning_omits_cli_flag_and_ignores_zero(caplog):
    values = [*range(1000, 1030)]
    frame = pl.DataFrame({"depth": [0] * 3 + values, "heat": [-999] * 3 + values})
    AutoKNNClassifier(k=1, plain=True).fit(frame, np.arange(33) % 2)
    assert "in heat, -999 looks like" in caplog.text
    assert "depth" not in caplog.text
    assert "--missing" not in caplog.text
