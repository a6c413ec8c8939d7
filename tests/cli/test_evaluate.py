"""`nearkin evaluate`: scores, and detection of training rows."""

import json
from pathlib import Path

import pytest


def test_evaluate_reports_per_class_scores(nearkin):
    nearkin("fit fruit.csv --plain --k 3 -o m")
    Path("t.csv").write_text("FRUIT,weight,color\nApple,101,red\nmelon,102,red\nmelon,205,yellow\nfig,1,red\n,2,red\n")
    _, stdout, stderr = nearkin("evaluate m t.csv --json")
    result = json.loads(stdout)
    assert (result["rows"], result["error"], result["scores"]["balanced_accuracy"]["value"]) == (4, 0.5, 0.5)
    assert [list(record.values()) for record in result["classes"]] == [
        ["apple", 1, pytest.approx(1 / 3), 1, 0.5],
        ["melon", 2, 1, 0.5, pytest.approx(2 / 3)],
        ["fig", 1, None, 0, 0],
    ]
    assert "no class fig" in stderr
    assert "1 row with no target" in stderr
    assert "always guessing: 75.00%" in nearkin("evaluate m t.csv").stdout


def test_evaluate_reports_regression_scores_for_headerless_file(nearkin):
    Path("t.csv").write_text("1.5,10\n2.5,20\n3.5,30\n4.5,40\n")
    nearkin("fit t.csv --target 1 --plain --k 1 -o m")
    Path("t.csv").write_text("2.5,10\n2.5,20\n3.5,30\n1.5,40\n")
    result = json.loads(nearkin("evaluate m t.csv --json").stdout)
    assert (result["error"], result["scores"]["mae"]["value"]) == (pytest.approx(2.5**0.5), 1)
    assert (result["residuals"]["lowest"], result["residuals"]["mean"]) == (-3, -0.5)
    assert "R squared" in nearkin("evaluate m t.csv").stdout
    Path("t.csv").write_text("0.1,10\n0.1,20\n0.1,30\n")  # Rounding error makes the variance nonzero.
    assert json.loads(nearkin("evaluate m t.csv --json").stdout)["r2"] is None


def test_evaluate_rejects_file_without_target(nearkin):
    nearkin("fit fruit.csv --plain -o m")
    Path("t.csv").write_text("weight,color\n1,red\n")
    assert nearkin("evaluate m t.csv").is_single_error("lacks the target column 'fruit'")


@pytest.mark.parametrize(("minority_class", "majority_class"), [("bad", "good"), ("yes", "no")])
def test_f1_uses_minority_class_of_training_data(nearkin, minority_class, majority_class):
    Path("t.csv").write_text(
        "x,y\n" + "".join(f"{n}.5,{majority_class if n % 10 else minority_class}\n" for n in range(100))
    )
    fit_output = nearkin("fit t.csv --plain --k 9 --weights uniform --scoring f1 --threshold 0.5 -o m").stdout
    assert f"Expected F1 of {minority_class}: 0.0000 " in fit_output
    assert f"Validation F1 of {minority_class} " in fit_output
    Path("t.csv").write_text(
        "x,y\n" + "".join(f"{n}.7,{minority_class if n % 10 else majority_class}\n" for n in range(100))
    )
    assert [f"F1 of {minority_class} 0.0000"] == [
        " ".join(line.split()[:4]) for line in nearkin("evaluate m t.csv").stdout.splitlines() if "F1 of" in line
    ]
    f1 = json.loads(nearkin("evaluate m t.csv --json").stdout)["scores"]["f1"]
    assert (f1["value"], f1["class"]) == (0, minority_class)


def test_large_scores_print_without_exponent(nearkin):
    Path("t.csv").write_text("size,age,price\n" + "".join(f"{n / 4},{n % 7},{n * n * 9001}\n" for n in range(60)))
    stdout = nearkin("fit t.csv --plain --k 3").stdout + nearkin("evaluate t.nearkin t.csv").stdout
    assert "size +" in stdout
    assert "lowest" in stdout
    assert "e+0" not in stdout


def test_evaluate_counts_training_rows_regardless_of_file_name_and_column_order(nearkin):
    nearkin("fit fruit.csv --plain --k 1 -o m")
    Path("t.csv").write_text(
        "fruit,color,weight\napple,red,101\nmelon,yellow,203\nmelon,red,102\napple,red,150\n,red,103\n"
    )
    outcome = nearkin("evaluate m t.csv --json")
    assert json.loads(outcome.stdout)["rows_in_training"] == 2
    assert "found 2 of 4 rows among the training rows" in outcome.stderr


def test_evaluate_counts_training_rows_with_text_dates_and_missing_values(nearkin):
    rows = (f"{n / 7 if n % 5 else ''},2024-01-{n + 1:02},memo {n * n} of {n},{n % 7 / 3}\n" for n in range(30))
    Path("t.csv").write_text("x,day,memo,y\n" + "".join(rows))
    nearkin("fit t.csv --plain --k 1 --text memo -o m")
    assert "found 30 of 30 rows" in nearkin("evaluate m t.csv").stderr


def test_evaluate_does_not_warn_about_overlap_for_new_rows(nearkin):
    nearkin("fit fruit.csv --plain --k 1 -o m")
    Path("t.csv").write_text("weight,color,fruit\n101.5,red,apple\n203.5,yellow,melon\n")
    assert nearkin("evaluate m t.csv").stderr == ""


def test_evaluate_warns_about_overlap_of_discrete_rows_only_for_training_file(nearkin):
    for name, row_count in ("train.csv", 60), ("test.csv", 25):
        rows = (f"{'pq'[n % 2]},{'rst'[n % 3]},{'ab'[n % 2]}\n" for n in range(row_count))
        Path(name).write_text("u,v,y\n" + "".join(rows))
    nearkin("fit train.csv --plain --k 1 -o m")
    assert nearkin("evaluate m test.csv").stderr == ""
    assert "found 60 of 60 rows" in nearkin("evaluate m train.csv").stderr
