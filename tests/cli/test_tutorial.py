"""The commands and outputs in the tutorial."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def read_code_blocks(file_name):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / file_name).read_text("utf-8"), re.DOTALL)


def test_tutorial_commands_print_documented_output(nearkin):
    Path("src").symlink_to(ROOT / "src")
    for language, text in read_code_blocks("tutorial.md"):
        if language == "sh":
            outcome = nearkin(text.removeprefix("nearkin "))
            assert outcome.exit_code == 0, outcome.stderr
        elif language == "text":
            assert re.fullmatch(".*".join(map(re.escape, text.split("...\n"))), outcome.stdout, re.DOTALL), (
                outcome.stdout
            )
        else:
            exec(text, {})
    assert Path("penguins.html").exists()
    assert Path("predictions.xlsx").exists()
    assert "far from all" in nearkin("explain penguins.nearkin --row Biscoe,47.5,17,208,43500,female").stdout


@pytest.mark.parametrize("file_name", ["tutorial.zh.md"])
def test_translated_tutorial_has_same_code_blocks(file_name):
    assert read_code_blocks(file_name) == read_code_blocks("tutorial.md")
