"""Commands never overwrite an input, a training file or a file of another type."""

import os
from pathlib import Path

import pandas as pd
import pytest

from nearkin import AutoKNNClassifier, load
from nearkin.report import write_report

MODEL_COMMANDS = ["predict m q.csv", "explain m q.csv", "audit m", "neighbors m q.csv"]
TABLE_COMMANDS = ["audit fruit.csv", "neighbors fruit.csv", "impute fruit.csv"]
HTML_COMMANDS = ["report m -o", "explain m q.csv -o", "fit q.csv --plain --k 1 -o m2 --report"]


@pytest.fixture(autouse=True)
def fit_model(nearkin):
    nearkin("fit fruit.csv --plain --k 1 -o m")
    Path("q.csv").write_text("weight,color\n101,red\n102,red\n205,yellow\n206,yellow\n")


def read_files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def assert_rejected(nearkin, command, message):
    files = read_files()
    outcome = nearkin(command)
    assert outcome.is_single_error(message), outcome
    assert outcome.stdout == ""
    assert read_files() == files


@pytest.mark.parametrize("create_alias", [Path.symlink_to, Path.hardlink_to, lambda alias, path: path.copy(alias)])
@pytest.mark.parametrize("command", MODEL_COMMANDS)
def test_training_file_is_protected_under_any_name(nearkin, command, create_alias):
    create_alias(Path("out.csv"), Path("fruit.csv"))
    assert_rejected(nearkin, f"{command} -o out.csv", "training file")


def test_training_file_name_is_protected_through_symlink(nearkin):
    Path("fruit.csv").write_text("other,columns\n1,2\n")
    Path("out.csv").symlink_to("fruit.csv")
    assert_rejected(nearkin, "predict m q.csv -o out.csv", "training file")


@pytest.mark.parametrize(("header", "suffix"), [(True, "csv"), (False, "csv"), (True, "parquet"), (True, "xlsx")])
def test_training_file_of_model_fitted_in_python_is_protected(nearkin, header, suffix):
    frame = pd.read_csv("fruit.csv")
    AutoKNNClassifier(plain=True, k=1).fit(frame[["weight", "color"]], frame["fruit"]).save("m")
    nearkin(f"impute fruit.csv -o train.{suffix}")
    if not header:
        frame.to_csv("train.csv", header=False, index=False)
    assert_rejected(nearkin, f"predict m q.csv -o train.{suffix}", "training file")


def test_training_file_with_result_column_is_protected(nearkin):
    Path("t.csv").write_text(Path("fruit.csv").read_text().replace("fruit", "prediction"))
    nearkin("fit t.csv --plain --k 1 -o m")
    assert_rejected(nearkin, "predict m q.csv -o t.csv", "training file")
    assert [nearkin("predict m q.csv -o out.csv").exit_code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("command", TABLE_COMMANDS)
def test_input_is_protected_through_symlink(nearkin, command):
    Path("out.csv").symlink_to("fruit.csv")
    assert_rejected(nearkin, f"{command} -o out.csv", "is an input")


@pytest.mark.parametrize("name", ["other.csv", "notes", "page.html"])
def test_model_does_not_replace_other_file_type(nearkin, name):
    Path(name).write_text("a,b\n1,2\n")
    assert_rejected(nearkin, f"fit fruit.csv -o {name}", "is not a model")


def test_default_model_path_does_not_follow_symlink_to_table(nearkin):
    Path("fruit.nearkin").symlink_to("q.csv")
    assert_rejected(nearkin, "fit fruit.csv", "is not a model")


@pytest.mark.parametrize("command", MODEL_COMMANDS + TABLE_COMMANDS)
def test_table_does_not_replace_model(nearkin, command):
    Path("m").copy("out.csv")
    assert_rejected(nearkin, f"{command} -o out.csv", "is not a table")


@pytest.mark.parametrize("command", HTML_COMMANDS)
def test_html_output_does_not_replace_table(nearkin, command):
    Path("other.csv").write_text("a,b\n1,2\n")
    Path("out.html").symlink_to("other.csv")
    assert_rejected(nearkin, f"{command} out.html", "is not an HTML page")


def test_write_report_does_not_replace_table():
    with pytest.raises(ValueError, match="is not an HTML page"):
        write_report(load("m"), "q.csv")


def test_two_outputs_cannot_share_file(nearkin):
    Path("link").symlink_to("out.html")
    assert_rejected(nearkin, "fit fruit.csv -o link --report out.html", "same file")


@pytest.mark.parametrize("suffix", ["csv", "tsv", "txt", "xlsx", "parquet", "json"])
@pytest.mark.parametrize("command", MODEL_COMMANDS + TABLE_COMMANDS)
def test_command_replaces_its_earlier_table(nearkin, command, suffix):
    first, second = (nearkin(f"{command} -o out.{suffix}") for _ in range(2))
    assert first.exit_code == 0
    assert second == first


@pytest.mark.parametrize(
    "command", [*(f"{command} out.html" for command in HTML_COMMANDS), "fit fruit.csv --plain -o m"]
)
def test_command_replaces_its_earlier_html_or_model(nearkin, command):
    assert [nearkin(command).exit_code for _ in range(2)] == [0, 0]


def test_earlier_output_with_name_of_training_file_is_replaced(nearkin):
    Path("out").mkdir()
    assert [nearkin("predict m q.csv -o out/fruit.csv").exit_code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(("name", "content"), [("empty", b""), ("damaged.nearkin", b"\0\0")])
def test_model_replaces_empty_file_or_damaged_model(nearkin, name, content):
    Path(name).write_bytes(content)
    assert nearkin(f"fit fruit.csv --plain --k 1 -o {name}").exit_code == 0


def test_unrelated_table_is_replaced_without_warnings_about_its_content(nearkin):
    Path("out.csv").write_text("Title\n\na,b,c,d\n" + "1,2,3,4\n" * 5)
    assert nearkin("predict m q.csv -o out.csv").stderr == "Wrote 4 predictions to out.csv\n"


def test_unwritable_directory_is_rejected_before_fitting(nearkin, monkeypatch):
    monkeypatch.setattr("os.access", lambda _, mode: not mode & os.W_OK)  # The superuser ignores permission bits.
    assert_rejected(nearkin, "fit fruit.csv", "is not writable")
