"""Control characters in user data are escaped on stdout and stderr, even in a pipe."""

import re
from pathlib import Path

import pytest

ESCAPES = "\x1b[2J\x9b2J\x07"
CONTROL_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@pytest.fixture
def fit_outcome(nearkin):
    rows = "".join(f"{n % 17}.5,c{ESCAPES}{n % 2},y{ESCAPES}{n % 2}\n" for n in range(40))
    Path(f"t{ESCAPES}.csv").write_text(f"a{ESCAPES},b{ESCAPES},y{ESCAPES}\n{rows}", "utf-8")
    Path("q.csv").write_text(
        f"a{ESCAPES},b{ESCAPES},y{ESCAPES}\n900,new{ESCAPES},z{ESCAPES}\n1,c{ESCAPES}1,y{ESCAPES}1\n", "utf-8"
    )
    return nearkin(f"fit t{ESCAPES}.csv --plain --k 3 --scoring f1 -o m")


@pytest.mark.parametrize(
    "arguments",
    [
        "predict m q.csv --proba --level 0.8",
        "predict m --row 1,x --proba --level 0.8",
        f"predict m --row {ESCAPES},x",
        f"predict m q.csv -o {ESCAPES}.csv",
        f"predict {ESCAPES}",
        f"predict m --{ESCAPES}",
        "explain m q.csv",
        "explain m q.csv --json",
        "evaluate m q.csv",
        "evaluate m q.csv --json",
        "audit m",
        "neighbors q.csv",
    ],
    ids=ascii,
)
def test_commands_escape_control_characters(nearkin, fit_outcome, arguments):
    assert fit_outcome.exit_code == 0
    assert not CONTROL_PATTERN.search(fit_outcome.stdout + fit_outcome.stderr)
    _, stdout, stderr = nearkin(arguments)
    assert "[2J" in stdout + stderr
    assert not CONTROL_PATTERN.search(stdout + stderr)


def test_file_output_keeps_control_characters_and_pipe_keeps_whitespace(nearkin):
    nearkin("fit fruit.csv --plain --k 3 -o m")
    row = '101,red,"a\tb\r\nc\u202e{}",apple\n'
    Path("q.csv").write_bytes(("weight,color,text,fruit\n" + row.format(ESCAPES)).encode())
    _, stdout, stderr = nearkin("predict m q.csv")
    assert row.format(ascii(ESCAPES)[1:-1]).strip() in stdout
    assert "-o keeps" in stderr
    nearkin("predict m q.csv -o out.csv")
    assert ESCAPES in Path("out.csv").read_text("utf-8")
