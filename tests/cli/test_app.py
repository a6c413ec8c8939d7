"""Command-line parsing of repeated options."""

import json

import pytest
from typer.main import get_command

from nearkin.cli.app import app

SINGLE_VALUED_OPTIONS = [
    pytest.param(name, option, id=f"{name} {option.opts[0]}")
    for name, command in get_command(app).commands.items()
    for option in command.params
    if option.param_type_name == "option" and not option.multiple
]


@pytest.mark.parametrize(("command", "option"), SINGLE_VALUED_OPTIONS)
def test_command_rejects_repeated_single_valued_option(nearkin, command, option):
    flags, value = [*option.opts, *option.secondary_opts], "" if option.is_flag else "1"
    outcome = nearkin(f"{command} {flags[0]} {value} {flags[-1]} {value}")
    assert outcome.is_single_error(f"{'/'.join(flags)} was given 2 times")
    assert outcome.exit_code == 2


def test_repeatable_option_accumulates(nearkin):
    outcome = nearkin("fit --example --plain --k 1 --json --ignore island --ignore sex")
    assert {"island", "sex"} <= json.loads(outcome.stdout)["left_out"].keys()


def test_option_value_equal_to_flag_is_not_repetition(nearkin):
    assert nearkin("fit fruit.csv --plain --k=1 --missing --k").exit_code == 0


def test_ordered_option_rejects_repeated_column(nearkin):
    outcome = nearkin("fit fruit.csv --ordered color=red,yellow --ordered color=yellow,red")
    assert outcome.is_single_error("--ordered was given more than once for the column 'color'")
