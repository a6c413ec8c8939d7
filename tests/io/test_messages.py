"""Tests that option references stay data when a message is logged, collected, pickled or wrapped."""

import pickle

import pytest

from nearkin import read_table
from nearkin._logging import ColumnErrors, Message, Option, log_warning


def render_names(source):
    return Message(source).render(lambda option: f"<{option.name}>")


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        (Option("encoding"), "encoding="),
        (Option("skip_last", 0), "skip_last=0"),
        (Option("header", False), "header=False"),
        (Option("decimal", ","), 'decimal=","'),
        (Option("date_order", ("dmy", "mdy", "ymd")), 'date_order="dmy", "mdy" or "ymd"'),
    ],
)
def test_message_renders_option_as_keyword_argument(option, expected):
    assert str(ValueError(Message(t"Give {option}."))) == f"Give {expected}."


def test_message_applies_conversions_and_format_specs():
    assert Message(t"{'a'!r} {1200:,} {None}") == "'a' 1,200 None"


def test_message_keeps_options_of_wrapped_error():
    error = ValueError(Message(t"give {Option('skip')}"))
    assert render_names(ValueError(Message(t"Failed ({error})."))) == "Failed (give <skip>)."


def test_column_errors_keep_options_when_nested_and_pickled(tmp_path):
    (tmp_path / "t.csv").write_text("x;y\n1,234;01/02/2024\n2,345;03/04/2024\n")
    errors = ColumnErrors()
    with errors.collect_errors():
        read_table(tmp_path / "t.csv")
    lines = render_names(pickle.loads(pickle.dumps(errors))).splitlines()
    assert [line.partition("with ")[2] for line in lines] == ["<decimal> or <decimal>.", "<date_order>."]


def test_log_warning_keeps_options_and_escapes_text(caplog):
    text = "100%s skip=1 \x1b"
    log_warning(t"{text} {Option('skip', 0)}")
    assert render_names(pickle.loads(pickle.dumps(caplog.records[0]))) == "Note: 100%s skip=1 \\x1b <skip>"
