"""`nearkin fit`: options, inferred settings, printed estimates and errors."""

import json
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest

from nearkin import load

PLAIN_FIT_COMMAND = "fit --plain --scale minmax --metric euclidean --weights uniform --k 3..9 --no-shuffle --json -o m"


@pytest.mark.parametrize(
    ("validation", "rows", "error_counts"),
    [("--holdout 0.1", 100, [5, 4, 5, 5, 4, 5, 5]), ("--folds 5", 1000, [59, 55, 50, 53, 52, 53, 55])],
)
def test_fit_reproduces_reference_validation_curve_on_dating_table(nearkin, data, validation, rows, error_counts):
    result = json.loads(nearkin(f"{PLAIN_FIT_COMMAND} {validation}", data / "files" / "datingTestSet.txt").stdout)
    assert result["by_k"] == [{"k": k, "error": count / rows} for k, count in enumerate(error_counts, 3)]
    assert (result["task"], result["rows"]) == ("classification", 1000)
    assert nearkin("predict m --row 20000,1.0,0.5").stdout == "smallDoses\n"


@pytest.mark.parametrize(
    ("name", "task", "max_error"),
    [
        ("files/datingTestSet.txt", "classification", 0.07),
        ("files/datingTestSet2.txt", "classification", 0.07),
        ("tables/concrete.csv.gz", "regression", 9),
    ],
)
def test_fit_infers_task_and_meets_error_bound_on_real_tables(nearkin, data, name, task, max_error):
    result = json.loads(nearkin("fit --json", data / name).stdout)
    assert result["task"] == task
    assert 0 < result["error"] < max_error


def test_fit_example_prints_schema_selection_and_model_path(nearkin):
    exit_code, stdout, _ = nearkin("fit --example")
    assert exit_code == 0
    for expected_text in (
        "344 rows of 7 columns",
        "species (--target",
        "classification",
        "<- best",
        "The best textbook k-NN has k = ",
        "always guessing",
        "penguins.nearkin",
    ):
        assert expected_text in stdout
    assert load("penguins.nearkin").predict([["Biscoe", 47.5, 15, 218, 4950, "female"]]) == ["Gentoo"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--target weight", {"task": "regression", "columns": ["color", "fruit"]}),
        ("--target 2", {"target": "color", "classes": ["red", "yellow"]}),
        ("--target weight --task classification", {"task": "classification"}),
        ("--group weight --folds 4", {"columns": ["color"], "error_rows": 20}),
        ("--time weight --folds 3", {"columns": ["weight", "color"], "error_rows": 15}),
        (
            "--sample-weight weight --scoring auc",
            {"score": {"name": "AUC", "value": 1, "standard_error": 0, "baseline": pytest.approx(0.5, abs=0.2)}},
        ),
        ("--ignore color", {"columns": ["weight"]}),
        ("--folds loo", {"validation_rows": 20, "error": 0}),
        ("--holdout 0.25", {"validation_rows": 5, "error_rows": 5}),
        ("--plain --k 1,3..4 --metric manhattan,cosine", {"by_k": [{"k": k, "error": 0} for k in (1, 3, 4)]}),
    ],
)
def test_fit_options_change_summary(nearkin, options, expected):
    result = json.loads(nearkin(f"fit fruit.csv --json {options}").stdout)
    assert {key: result[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("labels", "classes"), [("10 2 10 2", [2, 10]), ("01 02 01 02", ["01", "02"]), ("1 1.0 2 2", [1, 2])]
)
def test_fit_preserves_text_of_numeric_class_labels(nearkin, labels, classes):
    Path("t.csv").write_text("x,y\n" + "".join(f"{x},{y}\n" for x, y in enumerate(labels.split())))
    assert json.loads(nearkin("fit t.csv --json").stdout)["classes"] == classes


def test_fit_counts_rows_without_target(nearkin):
    Path("fruit.csv").write_text(Path("fruit.csv").read_text() + "150,red,\n")
    _, stdout, stderr = nearkin("fit fruit.csv --json")
    assert (json.loads(stdout)["rows"], json.loads(stdout)["rows_without_target"]) == (20, 1)
    assert "1 row with no target, at line 22" in stderr


def test_fit_escapes_control_characters_in_labels(nearkin):
    Path("t.csv").write_text("x,y\n1,\x1b[31m[bold]\n2,b\n3,b\n")
    stdout = nearkin("fit t.csv --encoding utf-8").stdout
    assert r"\x1b[31m[bold]" in stdout
    assert "\x1b" not in stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit", "DATA file or --example"),
        ("fit absent.csv", "absent.csv"),
        ("fit . -o m", "Error"),
        ("fit fruit.csv --target taste", "no column 'taste'"),
        ("fit fruit.csv --task regression", "line 2: 'apple'"),
        ("fit fruit.csv --task guess", "--task must be one of"),
        ("fit fruit.csv --k many", "--k takes"),
        ("fit fruit.csv --k 9..3", "ascending range"),
        ("fit fruit.csv --k 0", "1 or more"),
        ("fit fruit.csv --k 50", "smaller k"),
        ("fit fruit.csv --metric taxi", "metric must be one of"),
        ("fit fruit.csv --folds 2 --holdout 0.5", "not both"),
        ("fit fruit.csv --folds 1", "2 or more"),
        ("fit fruit.csv --holdout 10", "between 0 and 1"),
        ("fit fruit.csv --holdout half", "--holdout"),
        ("fit fruit.csv --ignore 1 --ignore 2", "No column is left"),
        ("fit fruit.csv --encoding morse", "morse"),
        ("fit fruit.csv --colour", "--colour"),
        ("fit fruit.csv -o ./fruit.csv", "would be lost"),
        ("fit fruit.csv -o nowhere/m", "does not exist"),
        ("train", "train"),
    ],
)
def test_fit_reports_invalid_arguments_in_one_line_and_writes_nothing(nearkin, arguments, message):
    original_bytes = Path("fruit.csv").read_bytes()
    outcome = nearkin(arguments)
    assert outcome.is_single_error(message), outcome
    assert [path.read_bytes() for path in Path().iterdir()] == [original_bytes]


def test_fit_suggests_separator_for_single_column_file(nearkin):
    Path("t.txt").write_text("1^2^a\n3^4^b\n")
    assert nearkin("fit t.txt").is_single_error("--separator")


@pytest.mark.parametrize(
    ("name", "target", "rows", "dropped_columns"),
    [
        ("Real estate valuation data set.xlsx", None, 414, ["No"]),
        ("auto-mpg.data", "mpg", 398, ["car_name"]),
        ("breast-cancer-wisconsin.data", None, 699, ["column 1"]),
        ("datingTestSet.txt", None, 1000, []),
        ("ecoli.data", None, 336, ["column 1"]),
        ("heart_scale", None, 270, []),
        ("labor.arff", None, 57, []),
        ("penguins-raw.csv", "species", 344, ["Region", "Stage", "Individual ID"]),
        ("titanic.csv", "Survived", 891, ["PassengerId", "Name", "Ticket", "Cabin"]),
        ("watermelon_gbk_id.csv", None, 17, ["编号"]),
        ("watermelon_utf8_bom.csv", None, 17, []),
        ("winequality-red.csv", None, 1599, []),
        ("西瓜数据集3.0.csv", None, 17, []),
    ],
)
def test_fit_and_predict_accept_real_files(nearkin, data, name, target, rows, dropped_columns):
    fixed_options = "--plain --k 3 --scale standard --metric euclidean --weights uniform"
    result = json.loads(
        nearkin(f"fit --json -o m {fixed_options} {f'--target {target}' * bool(target)}", data / "files" / name).stdout
    )
    assert (result["rows"], list(result["left_out"])) == (rows, dropped_columns)
    assert nearkin("predict m", data / "files" / name).stdout.count("\n") == 1 + rows + result["rows_without_target"]


def test_fit_reports_task_inferred_from_integer_target(nearkin):
    Path("t.csv").write_text("x,y\n" + "".join(f"{x}.5,{x % 3}\n" for x in range(30)))
    assert "assumed the whole numbers are classes; --task regression" in nearkin("fit t.csv").stdout


def test_fit_infers_regression_for_mostly_unique_integer_target(nearkin):
    Path("t.csv").write_text("x,y\n" + "".join(f"{x}.5,{x % 13 * 1000}\n" for x in range(14)))
    assert json.loads(nearkin("fit t.csv --plain --k 1 --json").stdout)["task"] == "regression"


def test_fit_ordered_option_encodes_category_order(nearkin):
    Path("t.csv").write_text("size,y\n" + "S,1.5\nXL,9.5\n" * 3)
    nearkin("fit t.csv --ordered size=S,M,L,XL --plain --k 1 -o m")
    assert [nearkin(f"predict m --row {size}").stdout for size in "ML"] == ["1.50\n", "9.50\n"]
    assert nearkin("fit t.csv --ordered size=S,M").is_single_error("lacks 'XL'")


def test_fit_rejects_too_many_classes(nearkin):
    Path("t.csv").write_text("x,y\n" + "".join(f"{x}.5,c{x}\n" for x in range(10_001)))
    assert nearkin("fit t.csv --task classification").is_single_error("10,001 classes")


@pytest.mark.parametrize(("label", "cause"), [("name{}", "names, IDs or free text"), ("{}-99", "numbers that cannot")])
def test_fit_rejects_mostly_unique_labels_with_likely_cause(nearkin, label, cause):
    Path("t.csv").write_text("x,y\n" + "".join(f"{x}.5,{label.format(x % 25)}\n" for x in range(30)))
    assert nearkin("fit t.csv").is_single_error("25 classes in 30 rows")
    assert cause in nearkin("fit t.csv").stderr
    assert nearkin("fit t.csv --task classification --plain --k 1").exit_code == 0


def is_value_printed(value, prefix, stdout):
    """Return whether the number after `prefix` in `stdout` is `value`, to at least three significant digits."""
    printed_value = stdout.partition(prefix)[2].split()[0].rstrip(",")
    return printed_value == f"{value:.{len(printed_value.partition('.')[2])}f}" and float(
        printed_value
    ) == pytest.approx(value, rel=5e-3)


def test_fit_prints_error_and_importances_of_saved_model(nearkin):
    X = np.random.default_rng(0).normal(size=(200, 3))
    np.savetxt("t.csv", np.column_stack([X, 2 * X[:, 1]]), "%.3f", ",", header="a,b,c,y", comments="")
    summary, model = json.loads(nearkin("fit t.csv --json").stdout), load("t.nearkin")
    assert (summary["error"], summary["column_importances"]) == (model.expected_error_, model.column_importances_)
    assert is_value_printed(
        model.column_importances_["b"], "rise in RMSE when shuffled: b +", nearkin("fit t.csv").stdout
    )


@pytest.mark.parametrize("has_ids", [False, True])
def test_fit_reports_both_errors_for_duplicate_rows(nearkin, has_ids):
    rows = np.tile(np.random.default_rng(0).normal(size=(100, 3)), (3, 1))
    table = np.column_stack([7 * np.arange(300) * has_ids, rows])
    np.savetxt("t.csv", table, "%g", ",", header="id,a,b,noise", comments="")
    command = "fit t.csv --plain --k 1 --metric euclidean --scale none"
    summary = json.loads(nearkin(f"{command} --json").stdout)
    alternative_key, absent_key = ("error_if_copies", "error_if_recurring")[:: 1 if has_ids else -1]
    recurring_error, copies_error = (summary["error"], summary[alternative_key]["value"])[:: 1 if has_ids else -1]
    assert recurring_error < 0.5
    assert copies_error > 1.1
    assert summary[absent_key] is None
    assert is_value_printed(summary[alternative_key]["value"], "expect RMSE: ", nearkin(command).stdout)


def test_fit_reports_temporal_error_for_predictive_date_column(nearkin):
    rows = [f"{date(2024, 1, 1) + timedelta(day)},{day / 10 + 5 * (day % 7 >= 5):.1f}\n" for day in range(70)]
    Path("past.csv").write_text("day,sales\n" + "".join(rows[:60]))
    Path("next.csv").write_text("day,sales\n" + "".join(rows[55:]))
    stdout = nearkin("fit past.csv --k 1,3").stdout
    assert "That holds for rows with day up to 2024-02-29" in stdout
    assert "30 rows, predicted up to 10 days" in stdout
    summary = json.loads(nearkin("fit past.csv --k 1,3 --json").stdout)
    temporal = summary["forward"]
    assert (temporal["column"], temporal["after"], temporal["horizon_days"]) == ("day", "2024-02-29", 10)
    assert is_value_printed(temporal["error"], "Expected RMSE after 2024-02-29: ", stdout)
    assert temporal["error"] > summary["error"]
    assert "For the 10 rows after 2024-02-29" in nearkin("evaluate past.nearkin next.csv").stdout
    default_prediction = nearkin("predict past.nearkin --row 2024-03-09").stdout
    assert json.loads(nearkin("fit past.csv --k 1,3 --time day --json").stdout)["forward"] is None
    assert nearkin("predict past.nearkin --row 2024-03-09").stdout == default_prediction


def test_fit_error_quotes_invalid_time_limit(nearkin):
    assert nearkin("fit fruit.csv --time-limit -1").is_single_error("above 0, not -1.0.")


def test_fit_error_suggests_time_format_for_invalid_time(nearkin):
    Path("t.csv").write_text("at,y\n" + "".join(f"10:{10 + n},{n % 2}\n" for n in range(30)) + "9.12,1\n")
    assert nearkin("fit t.csv").is_single_error("is not a time, as the others are. Write it like 14:30")


def test_fit_drops_class_with_only_zero_weights(nearkin):
    rows = "".join(f"{n}.5,{min(n % 3, 1)},{'abc'[n % 3]}\n" for n in range(30))
    Path("t.csv").write_text("x,w,y\n" + rows)
    assert json.loads(nearkin("fit t.csv --plain --k 1 --sample-weight w --json").stdout)["classes"] == ["b", "c"]
    assert load("t.nearkin").predict_proba([[1.5], [2.5]]).round().tolist() == [[1, 0], [0, 1]]


def test_fit_excludes_zero_weight_rows_from_schema_inference(nearkin):
    rows = "".join(f"{n % 7}.5,{1.5 if n % 3 else n},{min(n % 3, 1)},{'ab'[n % 2]}\n" for n in range(30))
    Path("t.csv").write_text("x,flat,w,y\n" + rows)
    result = json.loads(nearkin("fit t.csv --plain --k 1 --sample-weight w --json").stdout)
    assert (result["columns"], result["rows"], result["rows_without_target"]) == (["x"], 20, 0)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ("0,0,0,0", "has weight 0"),
        ("1,-1,1,1", "finite and 0 or more"),
        ("1,,1,1", "line 3 has a missing value in 'w'"),
    ],
)
def test_fit_rejects_invalid_sample_weights(nearkin, weights, message):
    rows = (f"{n}.5,{weight},{'ab'[n % 2]}\n" for n, weight in enumerate(weights.split(",")))
    Path("t.csv").write_text("x,w,y\n" + "".join(rows))
    assert nearkin("fit t.csv --plain --k 1 --sample-weight w").is_single_error(message)
